"""Gymnasium's vector envs, and envpool's."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_rl.envs.access import Access, LocalAccess, WorkerAccess
from lightning_rl.envs.arrays import Array, as_numpy
from lightning_rl.envs.backends.gym_list import check_reset
from lightning_rl.envs.batch import DONE, Envs
from lightning_rl.envs.episodes import as_number, locate
from lightning_rl.envs.gym_spaces import MASK, DroppedParts, describe_agent, find_mask
from lightning_rl.envs.members import GET_STATISTICS, LOAD_STATISTICS, Findings, prepare_members
from lightning_rl.envs.processes import EnvProcesses, OutlastOnArrival, Workers
from lightning_rl.envs.reward_wrappers import (
    RawVectorRewards,
    Statistics,
    load_statistics,
    statistics_of,
    task_wrappers,
)
from lightning_rl.envs.wrappers import Info, drifting_observations, normalizes_observations
from lightning_rl.errors import ActorDiedError, UsageError
from lightning_rl.spaces import Spaces, mask_row
from lightning_rl.tensors import Key

DECLARE_MODE = (
    'Give it metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP} if it resets in the step that '
    "ends an episode, as most simulators do, or NEXT_STEP if the step after that only resets it."
)


def _final_observations(infos: Info) -> Any:
    """Return what an env that resets in the same step saw last, under Gymnasium's present name or its earlier one."""
    return infos.get("final_obs", infos.get("final_observation"))


def is_envpool(env: VectorEnv) -> bool:
    """Whether `env` is one of envpool's, with no wrapper around it."""
    return type(env).__name__.endswith("EnvPool")


def _declared_mode(env: VectorEnv) -> AutoresetMode | None:
    """Return when an env says that it resets. Its attribute comes first, since envs of one class share metadata."""
    inner = env.unwrapped
    mode = env.metadata.get("autoreset_mode")
    if mode == inner.metadata.get("autoreset_mode"):
        mode = getattr(inner, "autoreset_mode", mode)
    return None if mode is None else AutoresetMode(mode)


def _device_of(observations: object) -> torch.device | None:
    """Return the device of observations that are tensors."""
    devices: list[torch.device] = []
    apply_to_collection(observations, Tensor, lambda tensor: devices.append(tensor.device))
    return devices[0] if devices else None


class AsVectorEnv(VectorEnv):
    """A simulator that is a `gymnasium.Env` with a vector env's attributes, as Isaac Lab's are."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.metadata = env.metadata
        self.num_envs = env.unwrapped.num_envs
        self.single_observation_space = env.get_wrapper_attr("single_observation_space")
        self.single_action_space = env.get_wrapper_attr("single_action_space")

    def reset(self, **kwargs: Any) -> Any:
        return self.env.reset(**kwargs)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()


class GymVectorEnvs(Envs):
    """A vector env in any autoreset mode. No transition ever runs from one episode into the next.

    Gymnasium's own vector envs and envpool can reset single envs, and are asked to. Any other that resets on the next
    step spends that step on it, and the row is masked. If one resets in the same step and gives no final observation,
    the one before stands in.

    Args:
        findings: What preparing the envs inside found, if they have been prepared.
    """

    steps_as_a_batch = True
    _takes_tensors: bool | None = None

    def __init__(
        self,
        name: str,
        env: VectorEnv,
        step_limit: int | None,
        frame_stack: int,
        action_repeat: int,
        dropped: DroppedParts,
        findings: Findings | None = None,
    ) -> None:
        self.name, self._dropped, self._statistics = name, dropped, list[Statistics]()
        vector = env.unwrapped
        self._workers = Workers(vector, name) if isinstance(vector, AsyncVectorEnv) else None
        self._watched: AbstractContextManager[None] = self._workers or nullcontext()
        self.env = env
        try:
            with self._watched:
                self._adopt(env, findings)
                observations, self._infos = check_reset(self._first_reset(), name)
            self._describe(step_limit, frame_stack, action_repeat, _device_of(observations))
        except BaseException:
            self.normalizes_rewards = False
            self.close()
            raise

    def _adopt(self, env: VectorEnv, findings: Findings | None = None) -> None:
        self.env = env = env.env if type(env) is DictInfoToList else env
        self._members = prepare_members(env) if findings is None else findings
        if self._workers is not None:
            self._workers.take_over_errors()
            if not isinstance(env, EnvProcesses):
                self._workers.vector.set_attr("lightning_rl_signals", OutlastOnArrival())
        self._raw = RawVectorRewards.of(env, self._members.wraps_rewards)
        self.normalizes_rewards = self._members.normalizes_rewards or bool(statistics_of(env))

    def _first_reset(self) -> object:
        return self.env.reset(seed=0)

    def _describe(
        self, step_limit: int | None, frame_stack: int, action_repeat: int, device: torch.device | None
    ) -> None:
        env, name = self.env, self.name
        declared = _declared_mode(env)
        self._is_declared = declared is not None
        self.mode = declared or AutoresetMode.NEXT_STEP
        plain = type(env) in (SyncVectorEnv, AsyncVectorEnv, EnvProcesses)
        if self.mode == AutoresetMode.NEXT_STEP and (plain or is_envpool(env)):
            self.mode = AutoresetMode.DISABLED
        self.replayable = self.mode == AutoresetMode.DISABLED and not is_envpool(env)
        observed = self._dropped.kept(env.single_observation_space, name)
        group = describe_agent(observed, env.single_action_space, MASK in self._infos, name)
        self.group = replace(group, frame_stack=frame_stack)
        spaces = Spaces((self.group,), action_repeat=action_repeat)
        limit = step_limit and math.ceil(step_limit / action_repeat)
        super().__init__(name, spaces, env.num_envs, limit, self.mode == AutoresetMode.NEXT_STEP, device)
        if not self._is_declared:
            self.faults.append(f"{name} does not say when it resets. {DECLARE_MODE}")
        self.faults += self._members.faults(name, group.masked)
        if normalizes_observations(env):
            self.faults.append(drifting_observations("NormalizeObservation", name))
        self.reward_wrappers = self._members.task_wrappers + task_wrappers(env)
        self._present = np.ones(self.num_envs, bool)  # False where the coming step only resets the env.
        self._latest: tuple[object, Info] = (None, {})
        if self._raw is not None:
            self._keep_raw_rewards()

    def _write(self, observations: object, infos: Info, rows: np.ndarray, whole: bool = True) -> None:
        """Write `rows` of the frame, from arrays over all envs, or over just those rows."""
        if self.device is not None:
            return self._write_tensors(observations, infos, self.flags(rows))
        source = rows if whole else np.arange(len(rows))
        for part in self.group.observation:
            values = part.read(observations, self.name, (self.num_envs if whole else len(rows),))
            self.frame[self.group.key("observation", part.name)][rows] = values[source]
        masks: Any = find_mask(self.group, observations, infos, self.name)
        if self.group.masked:
            given = infos.get(f"_{MASK}", np.full(self.num_envs, masks is not None))
            for row, index in zip(rows, source, strict=True):
                mask = mask_row(masks, index) if given[index] else None
                self.frame[MASK,][row] = self.group.read_mask(mask, self.name)
        return None

    def _write_tensors(self, observations: Any, infos: Info, rows: Tensor) -> None:
        for part in self.group.observation:
            key = self.group.key("observation", part.name)
            self._put(key, rows, reduce(getitem, part.path, observations), f"observation {part.name}".strip())
        if self.group.masked:
            masks: Any = find_mask(self.group, observations, infos, self.name)
            if isinstance(masks, dict):
                masks = tuple(reduce(getitem, leaf.path, masks) for leaf in self.group.action.leaves if leaf.choices)
            masks = torch.cat([x for x in masks if x is not None], -1) if isinstance(masks, tuple) else masks
            self._put((MASK,), rows, np.ones(self.frame[MASK,].shape, bool) if masks is None else masks, "action mask")

    def _put(self, key: Key, rows: Tensor, values: Array, what: str) -> None:
        frame, values = self.frame[key], self.arrays.of(values)
        if values.shape != frame.shape and not values.numel() == frame.numel() == self.num_envs:
            raise UsageError(
                f"The {what} of {self.name} has shape {tuple(values.shape)}, but its declared space needs "
                f"{tuple(frame.shape)}. Correct the one or the other."
            )
        self.arrays.put(frame, rows, values.reshape(frame.shape))

    def _reset(self, indices: np.ndarray, seeds: list[int]) -> None:
        with self._watched:
            self._reset_rows(indices, seeds)
        if self.gaps:
            self.frame["mask",][:] = self._present[:] = True

    def _reset_rows(self, indices: np.ndarray, seeds: list[int]) -> None:
        if self.mode != AutoresetMode.DISABLED:
            self._write(*self.env.reset(seed=seeds[0]), self.everyone)
        else:
            chosen, seed_of = np.isin(self.everyone, indices), dict(zip(indices.tolist(), seeds, strict=True))
            each: Any = [seed_of.get(index) for index in range(self.num_envs)]
            if not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
                each = seeds[0] if chosen.all() else None
            options = None if chosen.all() else {"reset_mask": self.arrays.of(chosen)}
            self._write(*self.env.reset(seed=each, options=options), indices)

    def _step(self, actions: list[Array], active: np.ndarray) -> None:
        with self._watched:
            observations, reward, terminated, truncated, self._infos = self._send(actions[0])
        if self._raw is not None:
            self.raw_rewards[self.spaces.groups[0].name][:, 0] = self.arrays.of(self._raw.take())
        for name, values in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            self.outcome[name,][:, 0] = self.arrays.of(values)
        self._latest = (observations, self._infos)
        if not self._is_declared:
            self._check_resets_on_next_step()
        if self.mode == AutoresetMode.SAME_STEP:
            self._write_same_step(observations)
        else:
            self._write(observations, self._infos, self.everyone)

    def _check_resets_on_next_step(self) -> None:
        """Refuse an env that a trained policy is let into unchecked, once it shows that it resets in the same step."""
        paid = as_numpy(self.raw_rewards.get(self.group.name, self.outcome["reward",]))[~self._present]
        if paid.any() or _final_observations(self._infos) is not None:
            raise UsageError(f"{self.name} resets in the step that ends an episode, and must say so. {DECLARE_MODE}")

    def _write_same_step(self, observations: object) -> None:
        """Write a step's observations. For the envs that ended, those are already the next episode's."""
        ended = (self.outcome["terminated",] | self.outcome["truncated",])[:, 0]
        if self.device is None:
            self._write(observations, self._infos, np.flatnonzero(~ended))
        else:
            self._write_tensors(observations, self._infos, ~ended)
        finals = _final_observations(self._infos)
        if finals is None:
            return
        if self.device is not None and not isinstance(finals, np.ndarray | list):
            self._write_tensors(finals, self._infos.get("final_info", {}), ended)
        else:  # Gymnasium's own form, with an object for each env that ended.
            for index in np.flatnonzero(ended.tolist()).tolist():
                self._write_final(index, mask_row(finals, index) if isinstance(finals, Mapping) else finals[index])

    def _send(self, actions: Array) -> tuple[Any, ...]:
        """Step the env. One that returns tensors gets tensors, unless its first step shows that it wants arrays."""
        structured = self.group.action.structured
        if self.device is not None and self._takes_tensors is None:
            try:
                self._takes_tensors = True
                return self.env.step(structured(actions))
            except (TypeError, AttributeError):  # If arrays fail too, the traceback shows both errors.
                self._takes_tensors = False
                return self.env.step(structured(as_numpy(actions)))
        return self.env.step(structured(actions if self._takes_tensors else as_numpy(actions)))

    def _write_final(self, index: int, final: object) -> None:
        values = {
            self.group.key("observation", part.name): part.read(final, self.name) for part in self.group.observation
        }
        if self.group.masked:
            info = {MASK: as_numpy(self._info(index, MASK))}
            values[MASK,] = self.group.read_mask(find_mask(self.group, final, info, self.name), self.name)
        for key, own in values.items():
            self.frame[key][index] = self.arrays.of(own)

    def _finish(self, ended: np.ndarray, active: np.ndarray) -> None:
        if self.mode != AutoresetMode.NEXT_STEP:
            return super()._finish(ended, active)
        present = self._present
        real, resetting = ended[present[ended]], ended[~present[ended]]
        self.record(np.intersect1d(real, active))
        self._begin(ended)  # The step that resets is a masked episode of its own.
        present[real], present[resetting] = False, True
        self.frame["mask",][:, 0] = self.seen["mask",][:, 0] = self.arrays.of(present)
        return None

    def lacks_final_observation(self) -> bool:
        hidden = self.mode == AutoresetMode.SAME_STEP and _final_observations(self._infos) is None
        return hidden and bool(self.outcome[DONE].any())

    def _restart(self, ended: np.ndarray, active: np.ndarray) -> None:
        if self.mode == AutoresetMode.DISABLED:
            self.reset(ended)
        else:
            self._write(*self._latest, ended)
            self._begin(ended)

    def _info(self, index: int, key: str) -> object:
        infos: Mapping[str, Any] = self._infos
        ended = infos.get("_final_info")
        goes_on = isinstance(ended, np.ndarray) and not ended[index]
        if self.mode == AutoresetMode.SAME_STEP and not goes_on:  # Beside "final_info" is the next episode's.
            infos = infos.get("final_info", {} if key == MASK else infos)
        infos, key = locate(infos, key)
        if key not in infos:
            return None
        if isinstance(infos[key], int | float | Mapping) or getattr(infos[key], "ndim", None) == 0:  # For all envs.
            return infos[key]
        value, given = infos[key][index], infos[f"_{key}"][index] if f"_{key}" in infos else True
        return torch.where(given, value.float(), np.nan) if isinstance(given, Tensor) else value if given else None

    def _info_column(self, key: str) -> Array:
        column = self._column_of(self._infos, key)
        if self.mode != AutoresetMode.SAME_STEP or "final_info" not in self._infos:
            return column
        ended = (self.outcome["terminated",] | self.outcome["truncated",])[:, 0]
        return self.arrays.xp.where(ended, self._column_of(self._infos["final_info"], key), column)

    def _column_of(self, infos: Info, key: str) -> Array:
        holder, name = locate(infos, key)
        values = holder.get(name)
        if isinstance(values, Tensor):
            column = self.arrays.of(values).float().reshape(self.num_envs if values.ndim else 1, -1).mean(1)
        else:
            each = values if isinstance(values, np.ndarray | list | tuple) and np.ndim(values) else [values]
            column = self.arrays.of(
                np.array([as_number(value) for value in each], "f8" if self.device is None else "f4")
            )
        given = self.arrays.of(holder.get(f"_{name}", np.ones(self.num_envs, bool)))
        return self.arrays.xp.where(given, column, np.nan)

    def access(self) -> Access:
        vector = self.env.unwrapped
        if isinstance(vector, AsyncVectorEnv):
            return WorkerAccess(self.name, vector, self._watched)
        if isinstance(vector, SyncVectorEnv):
            return LocalAccess(self.name, vector.envs)
        return LocalAccess(self.name, [self.env], hides_envs=True)

    def reward_statistics(self) -> list[Statistics]:
        """Return the vector wrappers' statistics, then each env's. For ended workers, the last ones known."""
        if not self.normalizes_rewards:
            return []
        if self._workers is None or self._workers.usable:
            with suppress(ActorDiedError):  # The next step raises it again.
                self._statistics = self._call_members(GET_STATISTICS)
        return [statistics_of(self.env), *self._statistics]

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        if statistics:
            load_statistics(self.env, statistics[0])
            self._statistics = statistics[1:]
            self._call_members(LOAD_STATISTICS, self._statistics)

    def _call_members(self, method: str, *arguments: object) -> list[Statistics]:
        vector = self.env.unwrapped
        if not (self._members.normalizes_rewards and isinstance(vector, SyncVectorEnv | AsyncVectorEnv)):
            return []
        with self._watched:
            return list(vector.call(method, *arguments)) if all(vector.call("has_wrapper_attr", method)) else []

    def _close(self) -> None:
        if self._workers is not None:
            self.reward_statistics()
            if isinstance(self.env, VectorWrapper) and self._workers.usable:
                with suppress(ActorDiedError), self._watched:  # A wrapper may need the workers to finish its work.
                    self.env.close()
                    return
            self._workers.kill()
        self.env.close()


class EnvPoolEnvs(GymVectorEnvs):
    """envpool's envs, which take their seed only when they are made. To start again, they are made again.

    Args:
        make: Makes the pool from a seed. Without it, the pool goes on from where it is.
    """

    def __init__(
        self,
        name: str,
        env: VectorEnv,
        make: Callable[[int], VectorEnv] | None,
        step_limit: int | None,
        frame_stack: int,
        dropped: DroppedParts,
    ) -> None:
        super().__init__(name, env, step_limit, frame_stack, 1, dropped)
        self._make, self._started = make, False

    def _first_reset(self) -> object:
        return self.env.reset()

    def reseed(self, seed: int) -> None:
        if self._started and self._make is not None:
            self.env.close()
            self._adopt(self._make(seed))
            for _ in range(2):  # A pool that has just been opened has been through as many.
                self.env.reset()
        self._started = True

    def _reset_rows(self, indices: np.ndarray, seeds: list[int]) -> None:
        if is_envpool(self.env):
            pool: Any = self.env
            observations, infos = pool.reset(indices.astype(np.int32))
            self._write(observations, infos, indices, whole=False)
        else:
            self._write(*self.env.reset(), self.everyone)
