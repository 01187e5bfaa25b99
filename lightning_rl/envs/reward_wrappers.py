"""Gymnasium's reward wrappers: which of them only shape rewards, the task's reward, and the statistics they gather.

Gymnasium's clipping and normalising shape rewards, and so does a reward wrapper that is given in `wrappers`. Any other
is part of the task, and counts in a logged return.
"""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorRewardWrapper
from gymnasium.wrappers import ClipReward, NormalizeReward, TransformReward
from gymnasium.wrappers import vector as vector_wrappers

from lightning_rl.envs.wrappers import Info, Layer, Step, as_float, layers

# The key in `info` of a step's reward without any shaping.
RAW_REWARD = "lightning_rl/raw_reward"
# The attribute that says whether a wrapper or a transform came from the `wrappers` argument.
IS_GIVEN = "lightning_rl_is_given"
NORMALIZERS = (NormalizeReward, vector_wrappers.NormalizeReward)
REWARD_WRAPPERS = (gym.RewardWrapper, VectorRewardWrapper, *NORMALIZERS)

# For each `NormalizeReward` around one env: the mean, variance and count of returns, then the running returns.
Statistics = list[list[float]]
VectorStep = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]


def _shapes(layer: Any) -> bool:
    if not isinstance(layer, REWARD_WRAPPERS):
        return False
    single = layer.wrapper if isinstance(layer, vector_wrappers.VectorizeTransformReward) else layer
    return vars(layer).get(IS_GIVEN) or isinstance(single, (ClipReward, *NORMALIZERS)) or _clips_normalized(layer)


def _clips_normalized(layer: Any) -> bool:
    """Whether this is a `TransformReward` that only clips what `NormalizeReward` gives, as PPO's usual set-up does."""
    transforms = isinstance(layer, TransformReward | vector_wrappers.TransformReward)
    if not (transforms and isinstance(layer.env, NORMALIZERS)):
        return False
    shape = layer.num_envs if isinstance(layer, VectorEnv) else ()
    low, high, large, larger = (np.max(layer.func(np.full(shape, reward))) for reward in (-0.5, 0.5, 1e5, 1e6))
    return low == -0.5 and high == 0.5 and large == larger


def _task_layers(env: Layer, beneath: Layer) -> list[Any]:
    """Return the task's own reward wrappers between an env and one of its layers, from the innermost outwards."""
    found = layers(env)
    above = found[: found.index(beneath)]
    return [layer for layer in reversed(above) if isinstance(layer, REWARD_WRAPPERS) and not _shapes(layer)]


def task_wrappers(env: Layer) -> tuple[str, ...]:
    """Return the names of the task's own reward wrappers."""
    return tuple(type(layer).__name__ for layer in _task_layers(env, layers(env)[-1]))


def _beneath_shaping(env: Layer) -> Layer | None:
    shaping: list[Any] = [layer for layer in layers(env) if _shapes(layer)]
    return shaping[-1].env if shaping else None


def _through_the_task(task_layers: Sequence[Any], reward: Any) -> Any:
    """Apply wrappers that lie above some shaping to a reward from beneath it. Copies do it, so no count moves twice."""
    for layer in task_layers:
        twin = copy.copy(layer)
        for name, value in vars(layer).items():
            if isinstance(value, dict | list | set | np.ndarray):
                setattr(twin, name, copy.copy(value))
        reward = twin.rewards(copy.deepcopy(reward)) if isinstance(layer, VectorEnv) else twin.reward(reward)
    return reward


class _RawReward:
    """Sums the task's rewards during one step of `outer`, which may be several of `inner`, and puts them in `info`."""

    def __init__(self, outer: gym.Env, inner: gym.Env) -> None:
        self.outer_step = outer.step
        self.inner_step = inner.step
        self.task_layers = _task_layers(outer, inner)
        self.total: float | np.ndarray = 0.0
        vars(outer)["step"] = self.report
        vars(inner)["step"] = self.record

    def record(self, action: object) -> Step:
        result = self.inner_step(action)
        reward = _through_the_task(self.task_layers, result[1])
        one_for_each = isinstance(reward, list | tuple) or (isinstance(reward, np.ndarray) and reward.size > 1)
        self.total = self.total + (np.asarray(reward, np.float64) if one_for_each else as_float(reward))
        return result

    def report(self, action: object) -> Step:
        self.total = 0.0
        observation, reward, terminated, truncated, info = self.outer_step(action)
        return observation, reward, terminated, truncated, {**info, RAW_REWARD: self.total}


def report_raw_reward(env: gym.Env) -> bool:
    """If wrappers shape the rewards of `env`, have its `info` hold the task's reward, and return True."""
    if (inner := _beneath_shaping(env)) is not None:
        _RawReward(env, inner)
    return inner is not None


class RawVectorRewards:
    """Sums the task's rewards in a vector env, without its own shaping or that of the envs in it."""

    def __init__(self, outer: VectorEnv, inner: VectorEnv) -> None:
        self.inner_step = inner.step
        self.total = np.zeros(inner.num_envs)
        self.task_layers = _task_layers(outer, inner)
        vars(inner)["step"] = self.record

    @classmethod
    def of(cls, env: VectorEnv, members_report: bool) -> "RawVectorRewards | None":
        """Start summing, unless nothing shapes rewards. `members_report` says that the envs inside do."""
        inner = env.unwrapped if members_report else _beneath_shaping(env)
        return None if inner is None else cls(env, inner)

    def record(self, actions: object) -> VectorStep:
        result = self.inner_step(actions)
        rewards = result[1]
        infos = result[4]
        for source in (infos, infos.get("final_info", {})) if isinstance(infos, dict) else ():
            if RAW_REWARD in source:
                rewards = np.where(source[f"_{RAW_REWARD}"], source[RAW_REWARD], rewards)
        self.total += np.asarray(_through_the_task(self.task_layers, rewards))
        return result

    def take(self) -> np.ndarray:
        """Return each env's sum since the last call."""
        total = self.total
        self.total = np.zeros_like(self.total)
        return total


def _normalizers(env: Layer) -> list[NormalizeReward | vector_wrappers.NormalizeReward]:
    return [layer for layer in layers(env) if isinstance(layer, NORMALIZERS) and layer.update_running_mean]


def _running_returns(layer: NormalizeReward | vector_wrappers.NormalizeReward) -> np.ndarray:
    return layer.discounted_reward if isinstance(layer, NormalizeReward) else layer.accumulated_reward


def statistics_of(env: Layer) -> Statistics:
    """Return what the reward wrappers around `env` have gathered."""
    return [
        np.hstack(
            [layer.return_rms.mean, layer.return_rms.var, layer.return_rms.count, _running_returns(layer)]
        ).tolist()
        for layer in _normalizers(env)
    ]


def load_statistics(env: Layer, statistics: Sequence[Sequence[float]]) -> None:
    """Undo `statistics_of`."""
    for layer, (mean, variance, count, *returns) in zip(_normalizers(env), statistics, strict=False):
        moments = layer.return_rms
        moments.mean = np.array(mean)
        moments.var = np.array(variance)
        moments.count = count
        if len(returns) == len(running := _running_returns(layer)):
            running[:] = returns
