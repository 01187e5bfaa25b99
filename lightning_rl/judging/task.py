"""The env that each policy is judged in.

All policies face one task: the same env, with the same arguments, step limit and opponents. Each meets it as it was
trained to, through its own wrappers, frame stack, action repeat and parts of the observation.
"""

import functools
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym

from lightning_rl.arguments import to_plain, to_plain_with_secrets
from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.data.evaluation import Evaluator
from lightning_rl.data.rollout_makers import rollout_makers
from lightning_rl.envs.episodes import as_info_keys
from lightning_rl.envs.lookup import WrapperLike, find_wrapper
from lightning_rl.envs.making import EnvMaker
from lightning_rl.envs.wrappers import layers, unstack
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.judging.candidates import Candidate
from lightning_rl.policy.wrappers import apply_wrappers, describe_wrappers, name_wrapper
from lightning_rl.settings.played_env import NO_ENV, UnknownEnvError, played_env
from lightning_rl.settings.saved import Withheld, saved_settings
from lightning_rl.spaces import Group, Spaces

# Gymnasium's wrappers that change the task. Its others change only how a policy sees the env and acts on it.
TASK_WRAPPERS = ("TimeLimit", "StickyAction")
VIEWS = (gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper)


def maker_for(maker: EnvMaker, spaces: Spaces | None) -> EnvMaker:
    """Return the env as a policy with these spaces plays in it. The user's own code has none, and gets all of it."""
    stack = spaces.groups[0].frame_stack if spaces else 1
    wrappers = list(maker.wrappers)
    if spaces and stack > 1 and maker.stepping != "envpool":
        wrappers.append(functools.partial(_unstacked, spaces.groups[0]))
    return replace(
        maker,
        wrappers=wrappers,
        frame_stack=stack,
        action_repeat=spaces.action_repeat if spaces else 1,
        privileged=spaces.privileged if spaces else (),
        already_trained=True,
        _shared=[],  # A ready env needs another backend for each policy.
    )


@dataclass(frozen=True)
class Task:
    """What the user says about the env. `lightning_rl.evaluate` explains the fields.

    Attributes:
        config: Files that are laid over the runs' settings.
        from_command: Whether the command asks. Its `--env` keeps the runs' arguments and wrappers.
    """

    env: Any = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperLike] | Mapping[str, Sequence[WrapperLike]] | None = None
    max_episode_steps: int | None = None
    drop_observations: Sequence[str] | None = None
    info_keys: Sequence[str] = ()
    fixed_agents: dict[str, Any] | None = None
    cost: str | None = None
    config: Sequence[str] = ()
    from_command: bool = False

    def makers(self, candidates: Sequence[Candidate]) -> list[EnvMaker]:
        """Return each policy's env."""
        self._check_wrappers([each.name for each in candidates])
        runs = self._runs(candidates)
        self._check_one_task(runs)
        self._check_wrappers_are_views(candidates, runs)
        shared = replace(next(iter(runs.values())), wrappers=()) if runs else self._given()
        keys = [key for maker in (shared, *runs.values()) for key in maker.info_keys]
        cost = self._cost([shared.cost, *(each.spaces.cost for each in candidates if each.spaces)])
        common: dict[str, Any] = {"info_keys": list(dict.fromkeys([*keys, *as_info_keys(self.info_keys)]))}
        if len({maker.stepping for maker in runs.values()}) > 1:  # envpool plays other episodes than the rest.
            common["stepping"] = "sync"
        dropped = {each.name: self._dropped_for(each, runs.get(each.name, shared)) for each in candidates}
        makers = []
        for each in candidates:
            maker = replace(runs.get(each.name, shared), **common, drop_observations=dropped[each.name]).with_cost(cost)
            maker = maker_for(self._wrapped(maker, each, is_own_run=each.name in runs), each.spaces)
            if each.spaces is None:
                maker = _with_all_parts(maker, next(filter(None, dropped.values()), ()))
            elif each.name not in runs:
                maker = _without_unread_parts(maker, each.spaces)
            makers.append(maker)
        return makers

    def _cost(self, trained: Sequence[str]) -> str:
        """Return the key of the one cost that all policies are judged by, or ""."""
        names = list(dict.fromkeys(filter(None, trained))) if self.cost is None else [self.cost]
        if len(names) > 1:
            raise UsageError(
                f"The policies were trained with the costs {' and '.join(map(repr, names))}. Choose one for all with "
                f"{self._option('cost')}."
            )
        return names[0] if names else ""

    def _runs(self, candidates: Sequence[Candidate]) -> dict[str, EnvMaker]:
        """Return the envs that the checkpoints name, by policy. In Python, an env that is given stands for itself."""
        if self.env is not None and not self.from_command:
            for each in candidates:
                self._warn_of_lost_arguments(each)
            return {}
        runs = {}
        for each in (each for each in candidates if each.checkpoint):
            try:
                runs[each.name] = self._saved(each.checkpoint, self._wrappers_for(each.name))
            except UnknownEnvError as error:
                if error.cause == NO_ENV:  # It learned from a log, and plays in the env of the others.
                    continue
                advice = f"{error.cause} Give evaluate the env, or the run's DataModule, as its second argument."
                raise UsageError(f"{each.name}: {error if self.from_command else advice}") from None
        return runs

    def _warn_of_lost_arguments(self, candidate: Candidate) -> None:
        """Warn if the env that is given is a run's own, but lacks arguments that it had there."""
        saved = _saved_data(candidate)
        lost = [name for name in saved.get("env_kwargs") or {} if name not in self.env_kwargs]
        then = saved.get("env")
        then = then.value if isinstance(then, Withheld) else then
        if lost and isinstance(self.env, str | type) and _class_name(to_plain(self.env)) == _class_name(then):
            warnings.warn(
                f"{candidate.name} was trained with env_kwargs for {', '.join(lost)}, and plays here without them. To "
                "play its own env, give them as env_kwargs, or give the run's DataModule as the env.",
                stacklevel=1,
            )

    def _saved(self, checkpoint: str | None, wrappers: Sequence[WrapperLike] | None) -> EnvMaker:
        maker = played_env(checkpoint, self.config, self.env, dict(self.env_kwargs), self.fixed_agents, wrappers)
        return self._with_step_limit(maker)

    def _given(self) -> EnvMaker:
        """Return the env where no checkpoint has a say in it."""
        if self.from_command:
            return self._saved(None, None)
        if self.env is None:
            raise UsageError(f"{NO_ENV} Give evaluate one as its second argument, such as 'Pendulum-v1' or a class.")
        evaluator = getattr(self.env, "evaluator", None)
        maker = evaluator.maker if isinstance(evaluator, Evaluator) else rollout_makers(self.env)[1]
        if maker is None:
            raise UsageError("The DataModule has no env to evaluate in. Give evaluate the env itself.")
        roles = maker.roles if self.fixed_agents is None else replace(maker.roles, eval_fixed_agents=self.fixed_agents)
        return self._with_step_limit(replace(maker, kwargs={**maker.kwargs, **self.env_kwargs}, roles=roles))

    def _with_step_limit(self, maker: EnvMaker) -> EnvMaker:
        return maker if self.max_episode_steps is None else replace(maker, max_episode_steps=self.max_episode_steps)

    def _option(self, name: str) -> str:
        return f"--{name}" if self.from_command else name

    def _check_one_task(self, runs: Mapping[str, EnvMaker]) -> None:
        """Refuse runs whose envs differ in more than how their policies meet them."""
        tasks = {name: _task_settings(maker) for name, maker in runs.items()}
        first = next(iter(tasks), "")
        for name, task in tasks.items():
            for key in {**tasks[first], **task}:
                if task.get(key) != tasks[first].get(key):
                    option = self._option(key.partition(".")[0])
                    also = f" or {self._option('grid')}" if "." in key else ""
                    raise UsageError(
                        f"The runs of {first} and {name} differ in {key}, so their returns would not compare. Choose "
                        f"it for all with {option}{also}."
                    )

    def _wrappers_for(self, name: str) -> Sequence[WrapperLike] | None:
        """Return the wrappers that the user has chosen for a policy, if any."""
        return self.wrappers.get(name) if isinstance(self.wrappers, Mapping) else self.wrappers

    def _check_wrappers(self, names: Sequence[str]) -> None:
        by_policy = self.wrappers if isinstance(self.wrappers, Mapping) else {}
        for name in by_policy.keys() - set(names):
            raise UsageError(
                f"{self._option('wrappers')} names {name!r}, which is none of the policies."
                f"{suggestion(str(name), names)} Give a list for all, or a list under a policy's name."
            )
        if not all(isinstance(self._wrappers_for(name), list | tuple | None) for name in names):
            raise UsageError(f"{self._option('wrappers')} must be a list, or have a list under a policy's name.")

    def _check_wrappers_are_views(self, candidates: Sequence[Candidate], runs: Mapping[str, EnvMaker]) -> None:
        """Refuse to guess whether a wrapper that only some policies have is a part of the task."""
        undecided = [each for each in candidates if self._wrappers_for(each.name) is None]
        doubtful = {}
        for each in undecided:
            own = runs[each.name].wrappers if each.name in runs else ()
            doubtful[each.name] = list(map(name_wrapper, describe_wrappers([x for x in own if not _is_a_view(x)])))
            if self.config and each.spaces and each.name in runs and _differ(own, each.spaces.wrappers):
                raise UsageError(
                    f"--config gives {each.name} other wrappers than it was trained under. Choose them with "
                    "--wrappers, as a list for all or a list under each policy's name."
                )
        for name, own in doubtful.items():
            for other, theirs in doubtful.items():
                for wrapper in (wrapper for wrapper in own if wrapper not in theirs):
                    raise UsageError(
                        f"{name} has the wrapper {wrapper}, which may change the task, and {other} does not. Give "
                        f"{self._option('wrappers')} a list for all policies, or {{{other!r}: []}} if it needs none."
                    )

    def _wrapped(self, maker: EnvMaker, candidate: Candidate, is_own_run: bool) -> EnvMaker:
        chosen = self._wrappers_for(candidate.name)
        if chosen is not None:
            return replace(maker, wrappers=chosen)
        if is_own_run or not (candidate.spaces and candidate.spaces.wrappers):
            return maker
        recorded = candidate.spaces.wrappers
        given = describe_wrappers(maker.wrappers)
        if recorded[: len(given)] == given:
            recorded = recorded[len(given) :]
        needed = [wrapper for wrapper in recorded if _class_name(wrapper) not in TASK_WRAPPERS]
        restore = functools.partial(_under_wrappers, needed, candidate.name, self._option("wrappers"))
        return replace(maker, wrappers=[*maker.wrappers, restore]) if needed else maker

    def _dropped_for(self, candidate: Candidate, maker: EnvMaker) -> Sequence[str]:
        if self.drop_observations is not None:
            return self.drop_observations
        saved = maker.drop_observations or _saved_data(candidate).get("drop_observations")
        return saved if isinstance(saved, list | tuple | str) else ()


def _saved_data(candidate: Candidate) -> dict[str, Any]:
    """Return the arguments of the DataModule that a checkpoint was trained with."""
    if candidate.checkpoint is None:
        return {}
    return saved_settings(read_checkpoint(candidate.checkpoint)).get("data", {}).get("init_args", {})


def _task_settings(maker: EnvMaker) -> dict[str, object]:
    """Return what all policies must have in common, by the option that sets it."""
    kwargs = to_plain_with_secrets({"env_kwargs": maker.kwargs})["env_kwargs"]
    return {
        "env": maker.env,
        "max_episode_steps": maker.max_episode_steps,
        "fixed_agents": {**maker.roles.fixed_agents, **maker.roles.eval_fixed_agents},
        **{f"env_kwargs.{key}": [value] for key, value in kwargs.items()},  # In a list, None is not a missing value.
    }


def _is_a_view(wrapper: WrapperLike) -> bool:
    """Whether a wrapper changes only observations, actions or the rewards that are learned from."""
    found = find_wrapper(wrapper)
    cls = found.func if isinstance(found, functools.partial) else found
    if not isinstance(cls, type):
        return False
    is_stock = cls.__module__.startswith("gymnasium.wrappers.")
    return cls.__name__ not in TASK_WRAPPERS if is_stock else issubclass(cls, VIEWS)


def _class_name(recorded: object) -> str:
    """Return the bare name of a wrapper as `Spaces` holds it."""
    return re.split("[.:]", name_wrapper(recorded).partition("(")[0].strip())[-1]


def _differ(wrappers: Sequence[WrapperLike], recorded: Sequence[object]) -> bool:
    """Whether wrappers are others than a policy's record names. A class and its import path are the same."""

    def calls(described: Sequence[object]) -> list[tuple[str, str]]:
        return [(_class_name(each), name_wrapper(each).partition("(")[2]) for each in described]

    return calls(describe_wrappers(wrappers)) != calls(recorded)


def _under_wrappers(recorded: Sequence[object], name: str, option: str, env: Any) -> Any:
    """Put an env under the wrappers that a policy was trained under, less the first ones if it comes with those."""
    wanted = list(map(_class_name, recorded))
    present = [type(layer).__name__ for layer in reversed(layers(env))]
    done = max(count for count in range(len(wanted) + 1) if count == 0 or present[-count:] == wanted[:count])
    try:
        return apply_wrappers(env, recorded[done:], ())
    except UsageError:
        raise UsageError(
            f"{name} was trained under {', '.join(map(name_wrapper, recorded))}, which cannot be made from its record. "
            f"Give them as {option}: a list for all policies, or a list under its name. An empty list says that the "
            "env has them."
        ) from None


def _unstacked(group: Group, env: Any) -> Any:
    """Take off an env's own frame stack if it is the one that the policy has, and which `frame_stack` makes again."""
    if not isinstance(env, gym.Env):
        return env
    inner, depth = unstack(env)
    return inner if (depth, inner.observation_space.shape) == (group.frame_stack, group.observation[0].shape) else env


def _spaces_of(maker: EnvMaker) -> Spaces:
    with closing(replace(maker, _shared=[]).open(1, seed=0)) as envs:
        return envs.spaces


def _with_all_parts(maker: EnvMaker, dropped: Sequence[str]) -> EnvMaker:
    """Leave parts out only if the env cannot be opened with them, as with text. A rule is shown them all the same."""
    whole = replace(maker, drop_observations=())
    if dropped:
        try:
            _spaces_of(whole)
        except UsageError:
            return replace(maker, drop_observations=dropped)
    return whole


def _without_unread_parts(maker: EnvMaker, spaces: Spaces) -> EnvMaker:
    """Leave out the parts of the env's observation that the policy was trained without."""
    read = {part.name for group in spaces.groups for part in group.observation}
    if read == {""}:
        return maker
    offered = dict.fromkeys(part.name for group in _spaces_of(maker).groups for part in group.observation)
    if not read <= offered.keys():
        return maker  # The spaces differ, and are refused as they are.
    return replace(maker, drop_observations=[*maker.drop_observations, *(x for x in offered if x not in read)])
