"""Gymnasium's vector envs, and envpool's."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from lightning_rl.envs.base import Envs
from lightning_rl.envs.gym_envs import check_reset
from lightning_rl.envs.gym_spaces import MASK, describe_agent, find_mask
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Spaces


class GymVectorEnvs(Envs):
    """A vector env in any autoreset mode. No transition ever runs from one episode into the next.

    Gymnasium's own vector envs and envpool can reset single envs, and are asked to. Any other that resets on the next
    step spends that step on it, and the row is masked.
    """

    def __init__(self, name: str, env: VectorEnv, step_limit: int | None, frame_stack: int, action_repeat: int) -> None:
        self.env = env
        self._is_envpool = type(env).__name__.endswith("EnvPool")
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if type(env) in (SyncVectorEnv, AsyncVectorEnv):
            self.mode = env.autoreset_mode  # type: ignore[attr-defined]  # Envs of one class share their metadata.
        resets_singly = self._is_envpool or type(env) in (SyncVectorEnv, AsyncVectorEnv)
        if self.mode == AutoresetMode.NEXT_STEP and resets_singly:
            self.mode = AutoresetMode.DISABLED
        self.replayable = self.mode == AutoresetMode.DISABLED and not self._is_envpool
        self._infos = check_reset(env.reset() if self._is_envpool else env.reset(seed=0), name)[1]
        group = describe_agent(env.single_observation_space, env.single_action_space, MASK in self._infos, name)
        self.group = replace(group, frame_stack=frame_stack)
        spaces = Spaces((self.group,), action_repeat=action_repeat)
        limit = step_limit and math.ceil(step_limit / action_repeat)
        super().__init__(name, spaces, env.num_envs, limit, gaps=self.mode == AutoresetMode.NEXT_STEP)
        self._latest: tuple[Any, Mapping[str, Any]] = (None, {})

    def _write(self, observations: Any, infos: Mapping[str, Any], rows: np.ndarray, whole: bool = True) -> None:
        """Write `rows` of the frame, from arrays over all envs, or over just those rows."""
        source = rows if whole else np.arange(len(rows))
        for part in self.group.observation:
            values = part.read(observations, self.name, (self.num_envs if whole else len(rows),))
            self.frame[self.group.key("observation", part.name)][rows] = values[source]
        masks = find_mask(self.group, observations, infos, self.name)
        if self.group.masked:
            given = infos.get(f"_{MASK}", np.full(self.num_envs, masks is not None))
            for row, index in zip(rows, source, strict=True):
                mask = (
                    tuple(part[index] for part in masks) if isinstance(masks, tuple) else given[index] and masks[index]
                )
                self.frame[MASK,][row] = self.group.read_mask(mask if given[index] else None, self.name)

    def _reset(self, indices: np.ndarray, seeds: list[int]) -> None:
        if self._is_envpool:
            pool: Any = self.env
            observations, infos = pool.reset(indices.astype(np.int32))
            self._write(observations, infos, indices, whole=False)
        elif self.mode != AutoresetMode.DISABLED:
            self._write(*self.env.reset(seed=seeds[0]), self.everyone)
        else:
            chosen, seed_of = np.isin(self.everyone, indices), dict(zip(indices.tolist(), seeds, strict=True))
            each: Any = [seed_of.get(index) for index in range(self.num_envs)]
            if not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
                each = seeds[0] if chosen.all() else None
            self._write(*self.env.reset(seed=each, options=None if chosen.all() else {"reset_mask": chosen}), indices)
        if self.gaps:
            self.frame["mask",][:] = True

    def _step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        observations, reward, terminated, truncated, self._infos = self.env.step(actions[0])
        for name, values in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            self.outcome[name,][:, 0] = values
        self._latest = (observations, self._infos)
        self._write(observations, self._infos, self.everyone)
        if self.mode == AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
                self._write_final(index)

    def _write_final(self, index: int) -> None:
        if "final_obs" not in self._infos:
            raise UsageError(f"{self.name} resets in the same step, so it must put info['final_obs'] at each ending.")
        final = self._infos["final_obs"][index]
        for part in self.group.observation:
            self.frame[self.group.key("observation", part.name)][index] = part.read(final, self.name)
        if self.group.masked:
            info = {MASK: self._info(index, MASK)}
            self.frame[MASK,][index] = self.group.read_mask(find_mask(self.group, final, info, self.name), self.name)

    def _finish(self, ended: np.ndarray, active: np.ndarray) -> None:
        if self.mode != AutoresetMode.NEXT_STEP:
            return super()._finish(ended, active)
        present = self.frame["mask",][:, 0]  # Still as it was before this step.
        real, resetting = ended[present[ended]], ended[~present[ended]]
        for index in np.intersect1d(real, active):
            self.record(int(index))
        self._begin(ended)  # The step that resets is a masked episode of its own.
        present[real], present[resetting] = False, True
        self.seen["mask",][:, 0] = present
        return None

    def _restart(self, ended: np.ndarray, active: np.ndarray) -> None:
        if self.mode == AutoresetMode.DISABLED:
            self.reset(ended)
        else:
            self._write(*self._latest, ended)
            self._begin(ended)

    def _info(self, index: int, key: str) -> Any:
        infos = self._infos.get("final_info", {}) if self.mode == AutoresetMode.SAME_STEP else self._infos
        return infos[key][index] if key in infos and infos.get(f"_{key}", self.everyone >= 0)[index] else None

    def close(self) -> None:
        if not isinstance(self.env, AsyncVectorEnv):
            self.env.close()
        elif not self.env.closed:
            self.env.close(terminate=True)
            for process in self.env.processes:
                process.close()  # An ended process keeps two pipes open.
