"""A list of Gymnasium envs, stepped in this process."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.access import Access, LocalAccess
from lightning_rl.envs.backends.base import Backend, BackendSettings, Buffers
from lightning_rl.envs.episodes import Start, find
from lightning_rl.envs.gym_spaces import MASK, describe_agent, find_mask
from lightning_rl.envs.members import prepare_all
from lightning_rl.envs.reward_wrappers import RAW_REWARD, Statistics, load_statistics, statistics_of
from lightning_rl.envs.wrappers import Info, Step
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Spaces


class GymListBackend(Backend):
    """Separate envs, stepped one after another, or on `threads` threads."""

    def __init__(
        self, settings: BackendSettings, envs: list[gym.Env], step_limit: int | None, threads: int = 1
    ) -> None:
        name = settings.name
        findings = prepare_all(envs)
        _, info = check_reset(envs[0].reset(seed=0), name)
        observed = settings.dropped.kept(envs[0].observation_space, name)
        group = describe_agent(observed, envs[0].action_space, MASK in info, name)
        self.envs = envs
        self.traits = settings.traits(
            Spaces((group,)),
            len(envs),
            step_limit=step_limit and math.ceil(step_limit / settings.action_repeat),
            shapes_rewards=findings.wraps_rewards,
            normalizes_rewards=findings.normalizes_rewards,
            reward_wrappers=findings.task_wrappers,
            faults=tuple(findings.faults(name, group.masked)),
        )
        self.buffers = Buffers(self.traits)
        self._name = name
        self._group = group
        self._parts = [(part, self.buffers.frame[group.key("observation", part.name)]) for part in group.observation]
        self._columns = [self.buffers.results[key,][:, 0] for key in ("reward", "terminated", "truncated")]
        self._raw_rewards = self.buffers.raw_rewards.get(group.name)
        self._infos: list[Info] = [{}] * len(envs)
        self._observations: list[object] = [None] * len(envs)
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads - 1) if threads > 1 else None

    def reset(self, indices: np.ndarray, starts: Iterable[Start]) -> None:
        for index, start in zip(indices.tolist(), starts, strict=True):
            self._write(index, *self.envs[index].reset(seed=start.seed))

    def step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        indices = active.tolist()
        if self._pool is None:
            self._step_some(actions[0], indices)
            return
        shares = [indices[thread :: self._threads] for thread in range(self._threads)]
        others = [self._pool.submit(self._step_some, actions[0], share) for share in shares[1:]]
        self._step_some(actions[0], shares[0])
        for other in others:
            other.result()

    def _step_some(self, actions: np.ndarray, indices: list[int]) -> None:
        rewards, terminations, truncations = self._columns
        for index in indices:
            result = self.envs[index].step(actions[index])
            try:
                observation, rewards[index], terminations[index], truncations[index], info = result
            except ValueError:
                observation, rewards[index], terminations[index], truncations[index], info = _mended(result, self._name)
            self._write(index, observation, info)
            if self._raw_rewards is not None:
                self._raw_rewards[index] = info.get(RAW_REWARD, rewards[index])

    def _write(self, index: int, observation: object, info: Info) -> None:
        for part, rows in self._parts:
            rows[index] = part.read(observation, self._name)
        if self._group.masked or MASK in info:
            mask = find_mask(self._group, observation, info, self._name)
            if self._group.masked:
                self.buffers.frame[MASK,][index] = self._group.read_mask(mask, self._name)
        self._infos[index] = info
        self._observations[index] = observation

    def raw(self, index: int, agent: str) -> tuple[object, object]:
        return self._observations[index], self._infos[index]

    def info(self, index: int, key: str) -> object:
        return find(self._infos[index], key)

    def access(self) -> Access:
        return LocalAccess(self._name, self.envs)

    def reward_statistics(self) -> list[Statistics]:
        return [statistics_of(env) for env in self.envs] if self.traits.normalizes_rewards else []

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        for env, own in zip(self.envs, statistics, strict=False):
            load_statistics(env, own)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        for env in self.envs:
            env.close()


def _mended(result: tuple[Any, ...], name: str) -> Step:
    """Return a step whose reward or flags came as arrays of one element, with numbers in their place."""
    if len(result) != 5:
        raise UsageError(f"{name}.step() must return (observation, reward, terminated, truncated, info).")
    observation, *numbers, info = result
    reward, terminated, truncated = (_scalar(number, name) for number in numbers)
    return observation, reward, bool(terminated), bool(truncated), info


def _scalar(value: object, name: str) -> float:
    if np.asarray(value).size != 1:
        raise UsageError(
            f"{name}.step() must return one reward and one of each flag, not {value!r}. If it has several agents, give "
            "it Tuple spaces with a place for each, and their number as n_agents."
        )
    return np.asarray(value).item()


def check_reset(result: object, name: str) -> tuple[object, Info]:
    """Return what `reset()` gave, if it is an observation and an `info`."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise UsageError(f"{name}.reset() must return (observation, info), as Gymnasium envs do.")
    return result
