"""Gymnasium's reward wrappers: the reward from beneath them, and the statistics that they gather."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorRewardWrapper
from gymnasium.wrappers import NormalizeReward
from gymnasium.wrappers import vector as vector_wrappers

from lightning_rl.envs.wrappers import Info, Layer, Step, as_float, layers

# The key in `info` of a step's reward before any reward wrapper changed it.
RAW_REWARD = "lightning_rl/raw_reward"
NORMALIZERS = (NormalizeReward, vector_wrappers.NormalizeReward)

# For each `NormalizeReward` around one env: the mean, variance and count of returns, then the running returns.
Statistics = list[list[float]]
VectorStep = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]


def _beneath_reward_wrappers(env: Layer) -> Layer | None:
    found = layers(env)
    kinds = (gym.RewardWrapper, VectorRewardWrapper, *NORMALIZERS)
    depths = [depth for depth, layer in enumerate(found) if isinstance(layer, kinds)]
    return found[depths[-1] + 1] if depths else None


class _RawReward:
    """Sums the rewards that `inner` gives during one step of `outer`, which may be several, and puts them in `info`."""

    def __init__(self, outer: gym.Env, inner: gym.Env) -> None:
        self.outer_step, self.inner_step = outer.step, inner.step
        self.total: float | np.ndarray = 0.0
        vars(outer)["step"], vars(inner)["step"] = self.report, self.record

    def record(self, action: object) -> Step:
        result = self.inner_step(action)
        reward: Any = result[1]
        one_for_each = isinstance(reward, list | tuple) or (isinstance(reward, np.ndarray) and reward.size > 1)
        self.total = self.total + (np.asarray(reward, np.float64) if one_for_each else as_float(reward))
        return result

    def report(self, action: object) -> Step:
        self.total = 0.0
        observation, reward, terminated, truncated, info = self.outer_step(action)
        return observation, reward, terminated, truncated, {**info, RAW_REWARD: self.total}


def report_raw_reward(env: gym.Env) -> bool:
    """If `env` has reward wrappers, have its `info` hold the raw reward, and return True."""
    if (inner := _beneath_reward_wrappers(env)) is not None:
        _RawReward(env, inner)
    return inner is not None


class RawVectorRewards:
    """Sums a vector env's raw rewards, from beneath its own reward wrappers and those of the envs in it."""

    def __init__(self, inner: VectorEnv) -> None:
        self.inner_step, self.total = inner.step, np.zeros(inner.num_envs)
        vars(inner)["step"] = self.record

    @classmethod
    def of(cls, env: VectorEnv, members_report: bool) -> "RawVectorRewards | None":
        """Start summing, unless there are no reward wrappers. `members_report` says that the envs inside have some."""
        inner = env.unwrapped if members_report else _beneath_reward_wrappers(env)
        return None if inner is None else cls(inner)

    def record(self, actions: object) -> VectorStep:
        result = self.inner_step(actions)
        rewards, infos = result[1], result[4]
        for source in (infos, infos.get("final_info", {})) if isinstance(infos, dict) else ():
            if RAW_REWARD in source:
                rewards = np.where(source[f"_{RAW_REWARD}"], source[RAW_REWARD], rewards)
        self.total += np.asarray(rewards)
        return result

    def take(self) -> np.ndarray:
        """Return each env's sum since the last call."""
        total, self.total = self.total, np.zeros_like(self.total)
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
        moments.mean, moments.var, moments.count = np.array(mean), np.array(variance), count
        if len(returns) == len(running := _running_returns(layer)):
            running[:] = returns
