"""Gymnasium's vector envs, and envpool's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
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
from lightning_rl.envs.backends.base import Backend, BackendSettings, Buffers
from lightning_rl.envs.backends.gym_list import check_reset
from lightning_rl.envs.episodes import Start, as_number, locate
from lightning_rl.envs.gym_spaces import MASK, describe_agent, find_mask
from lightning_rl.envs.members import GET_STATISTICS, LOAD_STATISTICS, Findings, prepare_members, unreachable_wrappers
from lightning_rl.envs.processes import Workers, deal, take_over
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


class GymVectorBackend(Backend):
    """A vector env in any autoreset mode. No transition ever runs from one episode into the next.

    Gymnasium's own vector envs and envpool can reset single envs, and are asked to. Any other that resets on the next
    step spends that step on it, and the row is masked. If one resets in the same step and gives no final observation,
    the one before stands in.
    """

    def __init__(self, settings: BackendSettings, env: VectorEnv, step_limit: int | None) -> None:
        vector = env.unwrapped
        self.env = env
        self._name = settings.name
        self._workers: Workers | None = None
        if isinstance(vector, AsyncVectorEnv):
            self._workers = Workers(vector, settings.name, deal(env.num_envs, env.num_envs))
        self._watched: AbstractContextManager[None] = self._workers or nullcontext()
        self._statistics: list[Statistics] = []
        self._takes_tensors: bool | None = None
        self._latest: tuple[object, Info] = (None, {})
        self._everyone = np.arange(env.num_envs)
        self._present = np.ones(env.num_envs, bool)  # False where the coming step only resets the env.
        untouched = settings.user_owned and self._workers is not None  # Preparing would make its envs again.
        try:
            with self._watched:
                self._adopt(env, untouched)
                observations, self._infos = check_reset(self._first_reset(), settings.name)
            self._is_declared = _declared_mode(self.env) is not None
            self._mode = _mode_to_use(self.env)
            observed = settings.dropped.kept(env.single_observation_space, settings.name)
            self._group = describe_agent(observed, env.single_action_space, MASK in self._infos, settings.name)
            self.traits = settings.traits(
                Spaces((self._group,)),
                env.num_envs,
                step_limit=step_limit,
                device=_device_of(observations),
                replayable=self._mode == AutoresetMode.DISABLED and not is_envpool(self.env),
                steps_as_a_batch=True,
                resets_take_a_step=self._mode == AutoresetMode.NEXT_STEP,
                shapes_rewards=self._raw is not None,
                normalizes_rewards=self._members.normalizes_rewards or bool(statistics_of(self.env)),
                reward_wrappers=self._members.task_wrappers + task_wrappers(self.env),
                faults=tuple(self._faults(untouched)),
            )
            self.buffers = Buffers(self.traits)
        except BaseException:
            self._release()
            raise

    def _adopt(self, env: VectorEnv, untouched: bool = False) -> None:
        self.env = env = env.env if type(env) is DictInfoToList else env
        self._members = Findings() if untouched else prepare_members(env)
        if self._workers is not None:
            take_over(env.unwrapped, self._workers)  # type: ignore[arg-type]
        self._raw = RawVectorRewards.of(env, self._members.wraps_rewards)

    def _first_reset(self) -> object:
        return self.env.reset(seed=0)

    def _faults(self, untouched: bool) -> Iterator[str]:
        name = self._name
        if not self._is_declared:
            yield f"{name} does not say when it resets. {DECLARE_MODE}"
        yield from self._members.faults(name, self._group.masked)
        if normalizes_observations(self.env):
            yield drifting_observations("NormalizeObservation", name)
        if untouched and (names := unreachable_wrappers(self.env)):
            yield (
                f"The processes of the ready {name} hold {' and '.join(names)}, which cannot be reached there, so "
                "logged returns or a saved policy would be wrong. Pass a function that makes the vector env."
            )

    def _write(self, observations: object, infos: Info, rows: np.ndarray, whole: bool = True) -> None:
        """Write `rows` of the frame, from arrays over all envs, or over just those rows."""
        if self.traits.device is not None:
            return self._write_tensors(observations, infos, self.buffers.rows(rows))
        source = rows if whole else np.arange(len(rows))
        for part in self._group.observation:
            values = part.read(observations, self._name, (self.traits.num_envs if whole else len(rows),))
            frame = self.buffers.frame[self._group.key("observation", part.name)]
            if rows is self._everyone:  # Picking rows would copy them once more.
                frame[...] = values
            else:
                frame[rows] = values[source]
        masks: Any = find_mask(self._group, observations, infos, self._name)
        if self._group.masked:
            given = infos.get(f"_{MASK}", np.full(self.traits.num_envs, masks is not None))
            for row, index in zip(rows, source, strict=True):
                mask = mask_row(masks, index) if given[index] else None
                self.buffers.frame[MASK,][row] = self._group.read_mask(mask, self._name)
        return None

    def _write_tensors(self, observations: Any, infos: Info, rows: Tensor) -> None:
        for part in self._group.observation:
            key = self._group.key("observation", part.name)
            self._put(key, rows, reduce(getitem, part.path, observations), f"observation {part.name}".strip())
        if self._group.masked:
            masks: Any = find_mask(self._group, observations, infos, self._name)
            if isinstance(masks, dict):
                masks = tuple(reduce(getitem, leaf.path, masks) for leaf in self._group.action.leaves if leaf.choices)
            masks = torch.cat([x for x in masks if x is not None], -1) if isinstance(masks, tuple) else masks
            self._put(
                (MASK,), rows, np.ones(self.buffers.frame[MASK,].shape, bool) if masks is None else masks, "action mask"
            )

    def _put(self, key: Key, rows: Tensor, values: Array, what: str) -> None:
        frame = self.buffers.frame[key]
        values = self.buffers.arrays.of(values)
        if values.shape != frame.shape and not values.numel() == frame.numel() == self.traits.num_envs:
            raise UsageError(
                f"The {what} of {self._name} has shape {tuple(values.shape)}, but its declared space needs "
                f"{tuple(frame.shape)}. Correct the one or the other."
            )
        self.buffers.arrays.put(frame, rows, values.reshape(frame.shape))

    def reset(self, indices: np.ndarray, starts: Iterable[Start]) -> None:
        with self._watched:
            self._reset_rows(indices, [start.seed for start in starts])
        if self.traits.resets_take_a_step:
            self.buffers.frame["mask",][:] = self._present[:] = True

    def _reset_rows(self, indices: np.ndarray, seeds: list[int]) -> None:
        if self._mode != AutoresetMode.DISABLED:
            self._write(*self.env.reset(seed=seeds[0]), self._everyone)
        else:
            chosen = np.zeros(self.traits.num_envs, bool)
            chosen[indices] = True
            seed_of = dict(zip(indices.tolist(), seeds, strict=True))
            each: Any = [seed_of.get(index) for index in range(self.traits.num_envs)]
            if not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
                each = seeds[0] if chosen.all() else None
            options = None if chosen.all() else {"reset_mask": self.buffers.arrays.of(chosen)}
            self._write(*self.env.reset(seed=each, options=options), indices)

    def step(self, actions: list[Array], active: np.ndarray) -> None:
        with self._watched:
            observations, reward, terminated, truncated, self._infos = self._send(actions[0])
        if self._raw is not None:
            self.buffers.raw_rewards[self._group.name][:, 0] = self.buffers.arrays.of(self._raw.take())
        for name, values in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            self.buffers.results[name,][:, 0] = self.buffers.arrays.of(values)
        self._latest = (observations, self._infos)
        if not self._is_declared:
            self._check_resets_on_next_step()
        if self._mode == AutoresetMode.SAME_STEP:
            self._write_same_step(observations)
        else:
            self._write(observations, self._infos, self._everyone)

    def _check_resets_on_next_step(self) -> None:
        """Refuse an env that a trained policy is let into unchecked, once it shows that it resets in the same step."""
        paid = as_numpy(self.buffers.task_reward(self._group))[~self._present]
        if paid.any() or _final_observations(self._infos) is not None:
            raise UsageError(f"{self._name} resets in the step that ends an episode, and must say so. {DECLARE_MODE}")

    def _write_same_step(self, observations: object) -> None:
        """Write a step's observations. For the envs that ended, those are already the next episode's."""
        ended = (self.buffers.results["terminated",] | self.buffers.results["truncated",])[:, 0]
        if self.traits.device is None:
            self._write(observations, self._infos, np.flatnonzero(~ended))
        else:
            self._write_tensors(observations, self._infos, ~ended)
        finals = _final_observations(self._infos)
        if finals is None:
            return
        if self.traits.device is not None and not isinstance(finals, np.ndarray | list):
            self._write_tensors(finals, self._infos.get("final_info", {}), ended)
        else:  # Gymnasium's own form, with an object for each env that ended.
            for index in np.flatnonzero(ended.tolist()).tolist():
                self._write_final(index, mask_row(finals, index) if isinstance(finals, Mapping) else finals[index])

    def _send(self, actions: Array) -> tuple[Any, ...]:
        """Step the env. One that returns tensors gets tensors, unless its first step shows that it wants arrays."""
        structured = self._group.action.structured
        if self.traits.device is not None and self._takes_tensors is None:
            try:
                self._takes_tensors = True
                return self.env.step(structured(actions))
            except (TypeError, AttributeError):  # If arrays fail too, the traceback shows both errors.
                self._takes_tensors = False
                return self.env.step(structured(as_numpy(actions)))
        return self.env.step(structured(actions if self._takes_tensors else as_numpy(actions)))

    def _write_final(self, index: int, final: object) -> None:
        values = {
            self._group.key("observation", part.name): part.read(final, self._name) for part in self._group.observation
        }
        if self._group.masked:
            info = {MASK: as_numpy(self.info(index, MASK))}
            values[MASK,] = self._group.read_mask(find_mask(self._group, final, info, self._name), self._name)
        for key, own in values.items():
            self.buffers.frame[key][index] = self.buffers.arrays.of(own)

    def real_endings(self, ended: np.ndarray) -> np.ndarray:
        return ended[self._present[ended]]

    def hides_final_observation(self) -> bool:
        return self._mode == AutoresetMode.SAME_STEP and _final_observations(self._infos) is None

    def restart(self, ended: np.ndarray, starts: Iterable[Start]) -> None:
        if self._mode == AutoresetMode.DISABLED:
            self.reset(ended, starts)
        elif self._mode == AutoresetMode.SAME_STEP:
            self._write(*self._latest, ended)
        else:  # The step that resets is a masked episode of its own.
            self._present[ended] = ~self._present[ended]
            self.buffers.frame["mask",][:, 0] = self.buffers.arrays.of(self._present)

    def info(self, index: int, key: str) -> object:
        infos: Mapping[str, Any] = self._infos
        ended = infos.get("_final_info")
        goes_on = isinstance(ended, np.ndarray) and not ended[index]
        if self._mode == AutoresetMode.SAME_STEP and not goes_on:  # Beside "final_info" is the next episode's.
            infos = infos.get("final_info", {} if key == MASK else infos)
        infos, key = locate(infos, key)
        if key not in infos:
            return None
        if isinstance(infos[key], int | float | Mapping) or getattr(infos[key], "ndim", None) == 0:  # For all envs.
            return infos[key]
        value = infos[key][index]
        given = infos[f"_{key}"][index] if f"_{key}" in infos else True
        return torch.where(given, value.float(), np.nan) if isinstance(given, Tensor) else value if given else None

    def info_column(self, key: str) -> Array:
        column = self._column_of(self._infos, key)
        if self._mode != AutoresetMode.SAME_STEP or "final_info" not in self._infos:
            return column
        ended = (self.buffers.results["terminated",] | self.buffers.results["truncated",])[:, 0]
        return self.buffers.arrays.xp.where(ended, self._column_of(self._infos["final_info"], key), column)

    def _column_of(self, infos: Info, key: str) -> Array:
        holder, name = locate(infos, key)
        values = holder.get(name)
        if isinstance(values, Tensor):
            column = (
                self.buffers.arrays.of(values).float().reshape(self.traits.num_envs if values.ndim else 1, -1).mean(1)
            )
        else:
            each = values if isinstance(values, np.ndarray | list | tuple) and np.ndim(values) else [values]
            column = self.buffers.arrays.of(
                np.array([as_number(value) for value in each], "f8" if self.traits.device is None else "f4")
            )
        given = self.buffers.arrays.of(holder.get(f"_{name}", np.ones(self.traits.num_envs, bool)))
        return self.buffers.arrays.xp.where(given, column, np.nan)

    def access(self) -> Access:
        vector = self.env.unwrapped
        if isinstance(vector, AsyncVectorEnv):
            return WorkerAccess(self._name, vector, self._watched)
        if isinstance(vector, SyncVectorEnv):
            return LocalAccess(self._name, vector.envs)
        return LocalAccess(self._name, [self.env], hides_envs=True)

    def reward_statistics(self) -> list[Statistics]:
        """Return the vector wrappers' statistics, then each env's. For ended workers, the last ones known."""
        if not self.traits.normalizes_rewards:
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

    def close(self) -> None:
        if self._workers is not None:
            self.reward_statistics()
        self._release()

    def _release(self) -> None:
        if self._workers is not None:
            if isinstance(self.env, VectorWrapper) and self._workers.usable:
                with suppress(ActorDiedError), self._watched:  # A wrapper may need the workers to finish its work.
                    self.env.close()
                    return
            self._workers.kill()
        self.env.close()


class EnvPoolBackend(GymVectorBackend):
    """envpool's envs, which take their seed only when they are made. To start again, they are made again.

    Args:
        make: Makes the pool from a seed. Without it, the pool goes on from where it is.
    """

    def __init__(
        self, settings: BackendSettings, env: VectorEnv, step_limit: int | None, make: Callable[[int], VectorEnv] | None
    ) -> None:
        super().__init__(settings, env, step_limit)
        self._make = make
        self._started = False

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
            self._write(*self.env.reset(), self._everyone)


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


def _mode_to_use(env: VectorEnv) -> AutoresetMode:
    """Return how an env's episodes are restarted. One that can reset single envs is asked to, and spends no step."""
    mode = _declared_mode(env) or AutoresetMode.NEXT_STEP
    resets_singly = type(env) in (SyncVectorEnv, AsyncVectorEnv) or is_envpool(env)
    return AutoresetMode.DISABLED if mode == AutoresetMode.NEXT_STEP and resets_singly else mode


def _device_of(observations: object) -> torch.device | None:
    """Return the device of observations that are tensors."""
    devices: list[torch.device] = []
    apply_to_collection(observations, Tensor, lambda tensor: devices.append(tensor.device))
    return devices[0] if devices else None
