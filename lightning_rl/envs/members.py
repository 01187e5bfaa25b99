"""Preparing each single env of a batch, also inside one of Gymnasium's vector envs."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from lightning_rl.envs.reward_wrappers import (
    Statistics,
    load_statistics,
    report_raw_reward,
    statistics_of,
    task_wrappers,
)
from lightning_rl.envs.simulators import mend_resets
from lightning_rl.envs.wrappers import copy_repeated_actions, drifting_observations, layers, normalizes_observations

# The methods that each prepared env gets, for a vector env's `call`.
GET_STATISTICS, LOAD_STATISTICS = "lightning_rl_reward_statistics", "lightning_rl_load_reward_statistics"
# An env in another process with none of these attributes has nothing to prepare.
SIGNS = ("reward", "return_rms", "obs_rms", "num_repeats", "ale", "game")


@dataclass(frozen=True)
class Findings:
    """What preparing some envs found in any of them."""

    changed: bool = False
    wraps_rewards: bool = False
    normalizes_rewards: bool = False
    normalizes_observations: bool = False
    task_wrappers: tuple[str, ...] = ()
    holds_actions: bool = False

    def faults(self, name: str, masked: bool) -> list[str]:
        """Return why a new run must not train in these envs."""
        faults = []
        if self.normalizes_observations:
            faults.append(drifting_observations("NormalizeObservation", name))
        if self.holds_actions and masked:
            faults.append(
                f"RepeatAction would hold an action after the mask of {name} has forbidden it. Remove it, and give a "
                "single env with action_repeat."
            )
        return faults

    def __or__(self, other: "Findings") -> "Findings":
        return Findings(
            *(ours or theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def prepare(env: gym.Env, index: int = 0) -> Findings:
    """Mend an env's resets, guard its repeated actions and have it report raw rewards, all in place."""
    mended, repeats, wraps_rewards = mend_resets(env), copy_repeated_actions(env), report_raw_reward(env)
    if isinstance(env, gym.Wrapper):
        setattr(env, GET_STATISTICS, functools.partial(statistics_of, env))
        setattr(env, LOAD_STATISTICS, functools.partial(_load_own, env, index))
    return Findings(
        changed=mended or repeats or wraps_rewards,
        wraps_rewards=wraps_rewards,
        normalizes_rewards=bool(statistics_of(env)),
        normalizes_observations=normalizes_observations(env),
        task_wrappers=task_wrappers(env),
        holds_actions=any(type(layer).__name__ == "RepeatAction" for layer in layers(env)),
    )


def _load_own(env: gym.Env, index: int, statistics: Sequence[Statistics]) -> None:
    load_statistics(env, statistics[index] if index < len(statistics) else [])


def prepare_all(envs: Sequence[gym.Env]) -> Findings:
    """Prepare the envs of a batch."""
    return functools.reduce(Findings.__or__, (prepare(env, index) for index, env in enumerate(envs)))


def make_prepared(make: Callable[[], gym.Env], index: int) -> gym.Env:
    """Make and prepare the env at `index` of a batch."""
    env = make()
    prepare(env, index)
    return env


def prepare_members(env: VectorEnv) -> Findings:
    """Prepare the envs inside a user's vector env, if it is one of Gymnasium's two."""
    vector = env.unwrapped
    if isinstance(vector, SyncVectorEnv):
        return prepare_all(vector.envs)
    if not isinstance(vector, AsyncVectorEnv):
        return Findings()
    signs = zip(*(vector.call("has_wrapper_attr", name) for name in SIGNS), strict=True)
    findings = Findings()
    for shown, make in dict(zip(signs, vector.env_fns, strict=True)).items():  # One env of each sort is looked at.
        if any(shown):
            with closing(make()) as sample:
                findings |= prepare(sample)
    if findings.changed:
        _start_again(vector)
    return findings


def unreachable_wrappers(env: VectorEnv) -> list[str]:
    """Return the wrappers in a running `AsyncVectorEnv` that would need preparing or looking into."""
    described = "".join(env.unwrapped.call("__str__"))  # type: ignore[attr-defined]
    return [name for name in ("ClipReward", "NormalizeReward", "NormalizeObservation") if f"<{name}<" in described]


def _start_again(vector: AsyncVectorEnv) -> None:
    """Replace the workers by ones with prepared envs. Gymnasium cannot hand a running worker's env to a function."""
    names = inspect.signature(AsyncVectorEnv).parameters
    arguments = {name: getattr(vector, name) for name in names if hasattr(vector, name)}
    arguments["env_fns"] = [functools.partial(make_prepared, make, index) for index, make in enumerate(vector.env_fns)]
    vector.close()
    vector.closed = False
    AsyncVectorEnv.__init__(vector, **arguments)
