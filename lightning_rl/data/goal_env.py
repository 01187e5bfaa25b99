"""Finding the env that answers for `hindsight_goals`."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np

from lightning_rl.data.env_control import Values, set_all
from lightning_rl.envs.access import Access, LocalAccess, WorkerAccess
from lightning_rl.envs.attributes import Attributes
from lightning_rl.envs.goal_infos import GoalInfos, InfoTrial
from lightning_rl.envs.goals import METHODS, GoalMethod, Goals, goal_parts, show_info
from lightning_rl.envs.infos import SUCCESS, info_metrics
from lightning_rl.envs.recipe import EnvRecipe
from lightning_rl.errors import UsageError
from lightning_rl.policy.acting import Acting
from lightning_rl.policy.actors import Actors, RandomActor
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces

# So many steps are taken to see the `info` of an env whose goal reward reads it.
TRIAL_STEPS = 20


def open_goals(
    recipe: EnvRecipe,
    spaces: Spaces,
    access: Access,
    attributes: Values,
    cleanup: ExitStack,
    shape_rewards: Callable[[np.ndarray], np.ndarray] | None = None,
    infos: GoalInfos | None = None,
) -> Goals:
    """Ask the first of some envs. If it lives in another process, one more is made here, which is never stepped.

    Args:
        access: The way to those envs.
        attributes: What `set_attr` has given them, which stays up to date. The extra env follows it.
        cleanup: Closes the extra env.
        infos: What `find_goal_infos` gave for them.
    """
    goal_parts(spaces)  # Before any env is made.
    with isolated():
        infos = find_goal_infos(recipe, spaces, attributes) if infos is None else infos
        return Goals(recipe.name, spaces, _methods(recipe, access, attributes, cleanup), infos, shape_rewards)


def find_goal_infos(recipe: EnvRecipe, spaces: Spaces, attributes: Values) -> GoalInfos:
    """Return the entries of `info` to store: `info_keys`, and those that an env's goal methods read in a trial."""
    achieved = goal_parts(spaces)[0]
    with isolated(0), ExitStack() as cleanup:
        envs = cleanup.enter_context(closing(replace(recipe, stepping="sync").open(1, seed=0)))
        set_all(envs.attributes, attributes)
        trial = InfoTrial(
            functools.partial(show_info, _methods(recipe, envs.attributes, attributes, cleanup), achieved)
        )
        if trial.read:
            acting = Acting(Actors(map(RandomActor, envs.spaces.groups)), envs.num_envs, "cpu", explore=True)
            envs.start(0)
            envs.watch_steps(trial.note)
            cleanup.callback(envs.watch_steps, None)
            for _ in range(TRIAL_STEPS):
                envs.step(acting(envs.seen))
    return trial.result([metric.key for metric in info_metrics(recipe.info_keys) if metric.key != SUCCESS])


def _methods(recipe: EnvRecipe, access: Access, attributes: Values, cleanup: ExitStack) -> dict[str, GoalMethod]:
    live = isinstance(access, Attributes)
    if not isinstance(access, Attributes):
        access = cleanup.enter_context(closing(replace(recipe, stepping="sync").open(1, seed=0))).attributes
    if access.envs.raw_rewards or access.envs.reward_wrappers:
        raise UsageError(
            f"hindsight_goals takes its rewards from compute_reward, which the reward wrappers around {recipe.name}"
            " do not change. Remove them, and use the DataModule's reward_scale, reward_shift or reward_fn."
        )
    first = access.envs.access()
    if isinstance(first, LocalAccess):
        first = LocalAccess(first.name, first.envs[:1])
    elif isinstance(first, WorkerAccess) and not recipe.is_instance:
        env = cleanup.enter_context(closing(first.vector.env_fns[0]()))
        env.reset(seed=0)
        first, live = LocalAccess(first.name, [env]), False
    asked = _FirstEnv(first, {} if live else attributes)
    return {name: functools.partial(asked.call, name) for name in METHODS if asked.has(name)}


class _FirstEnv:
    """Calls the methods of an env, once it has been given those of `attributes` that are new."""

    def __init__(self, access: Access, attributes: Values) -> None:
        self.access, self.attributes = access, attributes
        self._given: Values = {}
        self._methods: dict[str, Callable[..., np.ndarray]] = {}

    def has(self, name: str) -> bool:
        """Look a method up, and return whether the env has it."""
        with suppress(UsageError):
            if isinstance(self.access, LocalAccess):
                self._methods[name] = self.access.get_attr(name)[0]
            elif self.access.call("has_wrapper_attr", [name], {})[0]:
                self._methods[name] = lambda *arguments: self.access.call(name, arguments, {})[0]
        return name in self._methods

    def call(self, name: str, *arguments: object) -> np.ndarray:
        """Return what a method gives."""
        for attribute, values in self.attributes.items():
            if self._given.get(attribute) is not values:
                with warnings.catch_warnings(action="ignore"):  # Setting it on the other envs has warned already.
                    self.access.set_attr(attribute, values[:1])
                self._given[attribute] = values
        return self._methods[name](*arguments)
