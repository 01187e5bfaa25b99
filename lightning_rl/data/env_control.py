"""Reaching a DataModule's envs: `call`, `get_attr` and `set_attr`, and the env that answers for goals."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.envs.access import Access, JoinedAccess, LocalAccess, Values, WorkerAccess, dealt
from lightning_rl.envs.attributes import Attributes, can_be_saved, from_saved, to_saved
from lightning_rl.envs.batch import Envs
from lightning_rl.envs.episodes import SUCCESS, info_metrics
from lightning_rl.envs.goals import METHODS, GoalInfos, GoalMethod, Goals, InfoTrial, goal_parts, show_info
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import UsageError
from lightning_rl.policy.actors import Acting, Actors, RandomActor
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

# So many steps are taken to see the `info` of an env whose goal reward reads it.
TRIAL_STEPS = 20


class EnvControl:
    """Reaches the training envs or the evaluation envs, as a Gymnasium vector env reaches its own.

    Args:
        reach: Returns the access to the envs. With false, it returns None where there are none in use.

    Attributes:
        values: What has been set. Envs that are made later get it before their first episode.
    """

    def __init__(self, reach: Callable[[bool], Access | None]) -> None:
        self._reach = reach
        self._restored: set[str] = set()
        self.values: Values = {}

    def _access(self) -> Access:
        access = self._reach(True)
        assert access is not None
        return access

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of each env, and return the results. A resumed run does not repeat the call."""
        return self._access().call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each env."""
        return self._access().get_attr(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of each env, also in a resumed run. A list or a tuple has one value for each env."""
        own = list(values) if isinstance(values, list | tuple) else [values]
        if (access := self._reach(False)) is not None:
            _check_length(name, own, access.count, isinstance(values, list | tuple))
            access.set_attr(name, dealt(own, access.count))
        if not own:
            raise UsageError(f"set_attr got no value for {name!r}. To give every env an empty list, pass [[]].")
        if not can_be_saved(name, own):
            warnings.warn(
                f"A checkpoint cannot hold this value of {name!r}, so set it again on a resume.", stacklevel=1
            )
        self.values[name] = own
        self._restored.discard(name)

    def check_count(self, count: int) -> None:
        """Refuse lists that were given before there were envs, unless they have a value for each."""
        for name, own in self.values.items():
            if name not in self._restored:
                _check_length(name, own, count, len(own) > 1)
            elif len(own) not in (1, count):
                warnings.warn(f"The {len(own)} saved values of {name!r} are dealt out to {count} envs.", stacklevel=1)

    def state_dict(self) -> State:
        """Return the values that a checkpoint can hold."""
        return {name: list(map(to_saved, own)) for name, own in self.values.items() if can_be_saved(name, own)}

    def load_state_dict(self, state: State) -> None:
        """Take saved values, in place of any that were set before under their names."""
        self.values |= {name: [from_saved(value) for value in own] for name, own in state.items()}
        self._restored |= state.keys()


def _check_length(name: str, values: list[Any], count: int, one_for_each: bool) -> None:
    if one_for_each and len(values) not in (1, count):
        raise UsageError(
            f"set_attr takes a list or a tuple as one value for each env, but {name!r} has {len(values)} for {count} "
            "envs. To give every env the whole of it, put it in a list of its own: [value]."
        )


def open_goals(
    maker: EnvMaker,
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
        infos = find_goal_infos(maker, spaces, attributes) if infos is None else infos
        return Goals(maker.name, spaces, _methods(maker, access, attributes, cleanup), infos, shape_rewards)


def find_goal_infos(maker: EnvMaker, spaces: Spaces, attributes: Values) -> GoalInfos:
    """Return the entries of `info` to store: `info_keys`, and those that an env's goal methods read in a trial."""
    achieved = goal_parts(spaces)[0]
    with isolated(0), ExitStack() as cleanup:
        envs = cleanup.enter_context(closing(replace(maker, stepping="sync").open(1, seed=0, attributes=attributes)))
        trial = InfoTrial(functools.partial(show_info, _methods(maker, envs.attributes, attributes, cleanup), achieved))
        if trial.read:
            acting = Acting(Actors(map(RandomActor, envs.spaces.groups)), envs.num_envs, "cpu", explore=True)
            watched = Envs(envs.backend, watcher=trial)
            watched.start(0)
            for _ in range(TRIAL_STEPS):
                watched.step(acting(watched.seen))
    return trial.result([metric.key for metric in info_metrics(maker.info_keys) if metric.key != SUCCESS])


def _methods(maker: EnvMaker, access: Access, attributes: Values, cleanup: ExitStack) -> dict[str, GoalMethod]:
    # Envs in other processes would be asked for every reward, so a copy here stands in for them.
    live = isinstance(access, Attributes) and not isinstance(access.backend.access(), JoinedAccess)
    if not (live and isinstance(access, Attributes)):
        access = cleanup.enter_context(closing(replace(maker, stepping="sync").open(1, seed=0))).attributes
    if access.backend.traits.shapes_rewards or access.backend.traits.reward_wrappers:
        raise UsageError(
            f"hindsight_goals takes its rewards from compute_reward, which the reward wrappers around {maker.name}"
            " do not change. Remove them, and use the DataModule's reward_scale, reward_shift or reward_fn."
        )
    first = access.backend.access()
    if isinstance(first, LocalAccess):
        first = LocalAccess(first.name, first.envs[:1])
    elif isinstance(first, WorkerAccess) and not maker.is_instance:
        env = cleanup.enter_context(closing(first.vector.env_fns[0]()))
        env.reset(seed=0)
        first = LocalAccess(first.name, [env])
        live = False
    asked = _FirstEnv(first, {} if live else attributes)
    return {name: functools.partial(asked.call, name) for name in METHODS if asked.has(name)}


class _FirstEnv:
    """Calls the methods of an env, once it has been given those of `attributes` that are new."""

    def __init__(self, access: Access, attributes: Values) -> None:
        self.access = access
        self.attributes = attributes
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
