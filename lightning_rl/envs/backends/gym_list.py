"""A list of Gymnasium envs, stepped in this process."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gymnasium as gym
import numpy as np

from lightning_rl.envs.access import Access, LocalAccess
from lightning_rl.envs.batch import Envs
from lightning_rl.envs.episodes import find
from lightning_rl.envs.gym_spaces import MASK, DroppedParts, describe_agent, find_mask
from lightning_rl.envs.members import prepare_all
from lightning_rl.envs.reward_wrappers import RAW_REWARD, Statistics, load_statistics, statistics_of
from lightning_rl.envs.wrappers import Info
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Spaces


class GymEnvs(Envs):
    """Separate envs, stepped one after another, or on `threads` threads."""

    def __init__(
        self,
        name: str,
        envs: list[gym.Env],
        step_limit: int | None,
        frame_stack: int,
        action_repeat: int,
        dropped: DroppedParts,
        threads: int = 1,
    ) -> None:
        self.envs, findings = envs, prepare_all(envs)
        info = check_reset(envs[0].reset(seed=0), name)[1]
        group = describe_agent(dropped.kept(envs[0].observation_space, name), envs[0].action_space, MASK in info, name)
        self.group = replace(group, frame_stack=frame_stack)
        limit = step_limit and math.ceil(step_limit / action_repeat)
        super().__init__(name, Spaces((self.group,), action_repeat=action_repeat), len(envs), limit)
        self.normalizes_rewards = findings.normalizes_rewards
        self.faults += findings.faults(name, group.masked)
        self.reward_wrappers = findings.task_wrappers
        if findings.wraps_rewards:
            self._keep_raw_rewards()
        self._parts = [(part, self.frame[group.key("observation", part.name)]) for part in group.observation]
        self._columns = [self.outcome[name,][:, 0] for name in ("reward", "terminated", "truncated")]
        self._infos: list[Info] = [{}] * len(envs)
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads - 1) if threads > 1 else None

    def _write(self, index: int, observation: object, info: Info) -> None:
        for part, rows in self._parts:
            rows[index] = part.read(observation, self.name)
        if self.group.masked or MASK in info:
            mask = find_mask(self.group, observation, info, self.name)
            if self.group.masked:
                self.frame[MASK,][index] = self.group.read_mask(mask, self.name)
        self._infos[index] = info

    def _reset(self, indices: np.ndarray, seeds: list[int]) -> None:
        for index, seed in zip(indices, seeds, strict=True):
            self._write(index, *self.envs[index].reset(seed=seed))

    def _step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        indices = active.tolist()
        if self._pool is None:
            return self._step_some(actions[0], indices)
        shares = [indices[thread :: self._threads] for thread in range(self._threads)]
        others = [self._pool.submit(self._step_some, actions[0], share) for share in shares[1:]]
        self._step_some(actions[0], shares[0])
        for other in others:
            other.result()
        return None

    def _step_some(self, actions: np.ndarray, indices: list[int]) -> None:
        reward, terminated, truncated = self._columns
        for index in indices:
            result = self.envs[index].step(actions[index])
            if len(result) != 5:
                raise UsageError(f"{self.name}.step() must return (observation, reward, terminated, truncated, info).")
            try:
                reward[index], terminated[index], truncated[index] = result[1:4]
            except ValueError:
                reward[index], terminated[index], truncated[index] = (_scalar(x, self.name) for x in result[1:4])
            self._write(index, result[0], result[4])
            if self.raw_rewards:
                self.raw_rewards[self.group.name][index] = result[4].get(RAW_REWARD, reward[index])

    def _info(self, index: int, key: str) -> object:
        return find(self._infos[index], key)

    def access(self) -> Access:
        return LocalAccess(self.name, self.envs)

    def reward_statistics(self) -> list[Statistics]:
        return [statistics_of(env) for env in self.envs] if self.normalizes_rewards else []

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        for env, own in zip(self.envs, statistics, strict=False):
            load_statistics(env, own)

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        for env in self.envs:
            env.close()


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
