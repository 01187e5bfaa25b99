"""A TorchRL collector with a tight loop, and its variant for an env of which there is only one."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from lightning_rl.compile.acting import CompiledActing
from lightning_rl.compile.parts import CompiledParts
from lightning_rl.data.learner import RolloutSize
from lightning_rl.data.playing import LONGEST_UNLIMITED_EPISODE
from lightning_rl.distributed import World
from lightning_rl.envs.access import Access
from lightning_rl.envs.arrays import Array, as_numpy
from lightning_rl.envs.batch import Envs, Probe
from lightning_rl.envs.episodes import Episode
from lightning_rl.envs.history import LONGEST_EPISODE, History
from lightning_rl.envs.stages import DONE
from lightning_rl.errors import NotCompilableError, RunError, UsageError
from lightning_rl.memory import require_memory
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.actors import Acting, Actors
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, Tensors, as_tensors, to_tensordict


class _Rollout:
    """Room for `[envs, steps]` steps: arrays for what the envs give and take, and tensors for the actors' memory."""

    def __init__(self, envs: Envs, memory: Tensors, steps: int) -> None:
        self._shape = leading = (envs.num_envs, steps)
        self._in_tensors = envs.traits.device is not None
        outcome = {("next", *key): values for key, values in envs.outcome.items()}
        self.arrays: Arrays = {
            key: np.empty(leading + values.shape[1:], as_numpy(values).dtype)
            for key, values in (envs.seen | outcome).items()
        }
        for group in envs.spaces.groups:
            shape = (*leading, *group.agent_shape, group.action.size)
            self.arrays[group.key("action")] = np.empty(shape, group.action.policy_dtype)
        self.memories = {key: values.new_empty(leading + values.shape[1:]) for key, values in memory.items()}
        self._by_time = {key: values.swapaxes(0, 1) for key, values in self.arrays.items()}
        self._seen = [(self._by_time[key], values) for key, values in envs.seen.items()]
        self._outcome = [(self._by_time[key], values) for key, values in outcome.items()]

    @cached_property
    def tensordict(self) -> TensorDict:
        """A view of all the steps."""
        return to_tensordict(as_tensors(self.arrays) | self.memories, self._shape)

    def write_memory(self, time: int, memory: Tensors) -> None:
        """Copy what the actors remember before a step."""
        for key, values in memory.items():
            self.memories[key].select(1, time).copy_(values)

    def write_before(self, time: int, actions: Arrays) -> None:
        """Copy what the agents see now, and what they do."""
        self._write(time, self._seen)
        self._write(time, [(self._by_time[key], values) for key, values in actions.items()])

    def write_after(self, time: int) -> None:
        """Copy what the last step led to."""
        self._write(time, self._outcome)

    def _write(self, time: int, entries: list[tuple[np.ndarray, Array]]) -> None:
        for steps, values in entries:
            steps[time] = as_numpy(values) if self._in_tensors else values


class TightCollector(BaseCollector):
    """Yields rollouts of `[envs, time]` without end, acting with the live weights.

    TorchRL's own loop builds several TensorDicts a step, which costs several times the simulator. This one copies
    between arrays and builds one per rollout. Each step's entries hold the memory from before that step.

    Args:
        device: Where the actors are. Of a rollout, only the memory is there.
        precision: Returns the autocast for the actors. It stays off for the envs, which may simulate in torch.
        parts: Says whether to act through a graph.
        refills: Whether every rollout of `size` is the same TensorDict, overwritten.
    """

    def __init__(
        self,
        envs: Envs,
        actors: Actors,
        size: RolloutSize,
        device: torch.device | str = "cpu",
        precision: Callable[[], AbstractContextManager[object]] = nullcontext,
        parts: CompiledParts | None = None,
        refills: bool = False,
    ) -> None:
        check_rollout_fits(Probe.of(envs), envs.num_envs, size.steps)
        self.envs = envs
        self.size = size
        self.precision = precision
        self.acting = Acting(actors, envs.num_envs, device, explore=True)
        self.history = History(envs)
        self._modules = list(actors.modules())
        self._parts = parts if parts is not None and envs.traits.device is None else CompiledParts()
        self._compiled: CompiledActing | None = None
        self._refilled = _Rollout(envs, self.acting.memory, size.steps) if refills and size.steps else None

    def collect(self) -> TensorDict:
        """Return the next rollout."""
        return self._rollout(self.size, self._refilled)

    def _rollout(self, size: RolloutSize, refilled: _Rollout | None = None) -> TensorDict:
        if (graph := self._ready_graph()) is not None:
            return self._play(graph, size, refilled)
        with evaluating(self._modules):
            return self._play(self._act_eagerly, size, refilled)

    def _ready_graph(self) -> CompiledActing | None:
        """Return the graph, if it is to take the coming rollout's steps."""
        if "acting" not in self._parts.in_use:
            return None
        try:
            self._compiled = self._compiled or CompiledActing(self.acting, self.envs.seen, self.precision)
            return self._compiled if self._compiled.ready() else None
        except NotCompilableError:  # Eager acting gives the same actions.
            self._parts.give_up("acting")
            return None

    def _act_eagerly(self) -> Arrays:
        with self.precision(), torch.inference_mode():
            return self.acting(self.envs.seen)

    def _play(self, act: Callable[[], Arrays], size: RolloutSize, refilled: _Rollout | None) -> TensorDict:
        if size.episodes:
            return self._whole_episodes(act, size.episodes)
        rollout = refilled or _Rollout(self.envs, self.acting.memory, size.steps)
        for time in range(size.steps):
            self._step(act, rollout, time)
        return rollout.tensordict

    def _step(self, act: Callable[[], Arrays], rollout: _Rollout, time: int, active: Array = None) -> None:
        """Take one step, and write it at `time`."""
        rollout.write_memory(time, self.acting.memory)
        actions = act()
        rollout.write_before(time, actions)
        self.envs.step(actions, active)
        self.history.add(actions)
        rollout.write_after(time)

    def _whole_episodes(self, act: Callable[[], Arrays], count: int) -> TensorDict:
        """Play `count` episodes in each env. Envs that finish early are padded, and "mask" says where."""
        envs = self.envs
        under_way = envs.progress.lengths.any() or (envs.traits.gaps and not envs.seen["mask",].all())
        if under_way:
            envs.reset()
        step = _Rollout(envs, self.acting.memory, 1)
        rows = []
        memories = []
        left = np.full(envs.num_envs, count)
        counted = len(envs.statistics.finished)
        while left.any():
            check_episode_length(envs.progress.lengths[left > 0].max(), envs.name)
            self._step(act, step, 0, np.flatnonzero(left))
            row = {key: values.copy() for key, values in step.arrays.items()}
            row["mask",] = row.get(("mask",), True) & (left > 0).reshape(-1, 1, 1)
            row["next", *DONE] |= ~row["mask",]
            rows.append(row)
            memories.append({key: values.clone() for key, values in step.memories.items()})
            for episode in envs.statistics.finished[counted:]:
                left[episode.env] -= 1
            counted = len(envs.statistics.finished)
        envs.reset()
        rollout = as_tensors({key: np.concatenate([row[key] for row in rows], 1) for key in rows[0]})
        rollout |= {key: torch.cat([memory[key] for memory in memories], 1) for key in step.memories}
        return to_tensordict(rollout, (envs.num_envs, len(rows)))

    def access(self) -> Access:
        """Return the way to the envs' attributes and methods."""
        return self.envs.attributes

    def take_episodes(self) -> list[Episode]:
        """Return the episodes that ended since the last call."""
        return self.envs.statistics.take_finished()

    def running_episodes(self) -> list[Episode]:
        """Return the episodes in progress, as far as they have come."""
        return self.envs.statistics.running()

    def iterator(self) -> Iterator[TensorDict]:
        while True:
            yield self.collect()

    def __len__(self) -> int:
        raise TypeError("A TightCollector has no end.")

    def __bool__(self) -> bool:
        return True

    def update_policy_weights_(self, *args: object, **kwargs: object) -> None:
        """Do nothing: the collector acts with the weights that are being trained."""

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.envs.start(seed)
        return seed

    def state_dict(self) -> OrderedDict:
        return OrderedDict(save_progress(self.history, self.acting.memory))

    def load_state_dict(self, state_dict: OrderedDict) -> bool:
        """Go on with the saved episodes. Return False if new ones had to be started."""
        return load_progress(state_dict, self.history, self.acting.memory)

    def shutdown(self, *args: object, **kwargs: object) -> None:
        self.envs.close()


class InstanceCollector(TightCollector):
    """Lends its env to an evaluation between two training episodes.

    To get there it plays the running episode to its end, and those steps open the next rollout.

    Args:
        holds_steps: Whether held steps may wait through an update. If not, the next rollout grows to take them all.
    """

    def __init__(self, *args: Any, holds_steps: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.holds_steps = holds_steps
        self._held: list[TensorDict] = []

    def collect(self) -> TensorDict:
        if not self._held:
            return super().collect()
        count = self.size.steps if self.holds_steps else len(self._held)
        parts = self._held[:count]
        del self._held[:count]
        missing = self.size.steps - len(parts)
        if missing > 0:
            parts.append(self._rollout(RolloutSize(steps=missing)))
        return torch.cat(parts, 1)

    def _reach_an_end(self) -> str:
        """Play until no episode is running. Return why that cannot be done, or ""."""
        envs = self.envs
        if envs.num_envs > 1:
            return "the episodes of its envs do not end together"
        if envs.progress.lengths.any() and envs.traits.step_limit is None and envs.progress.counts[0] <= 1:
            return "its episode has no step limit, and none has ended yet"
        longest = (
            envs.traits.step_limit or LONGEST_UNLIMITED_EPISODE
        ) * envs.spaces.action_repeat  # A repeat may stop early.
        while envs.progress.lengths.any() and len(self._held) < longest:
            self._held.append(self._rollout(RolloutSize(steps=1)))
        return "its episode has not ended" if envs.progress.lengths.any() else ""

    @contextmanager
    def lent(self) -> Iterator[bool]:
        """Return a context that says whether the env is free. After it, training goes on with a new episode."""
        envs = self.envs
        if obstacle := self._reach_an_end():
            warnings.warn(
                f"There is only one {envs.name}, which is evaluated between training episodes, but {obstacle}. The "
                "evaluation is skipped. Give eval_episodes=0 to train without any, and use trainer.test afterwards.",
                stacklevel=1,
            )
            yield False
            return
        statistics = envs.backend.reward_statistics()
        yield True
        envs.start_again("after evaluation", statistics)


def check_rollout_fits(probe: Probe, num_envs: int, steps: int) -> None:
    """Refuse rollouts that do not fit in memory, for `num_envs` envs of a kind."""
    needed = 2 * steps * num_envs * probe.step_bytes  # Batches are made from a copy.
    require_memory(needed, f"rollout_steps={steps:,} in {num_envs:,} envs", "Lower rollout_steps.")


def check_episode_length(length: int, env_name: str) -> None:
    """Stop waiting for the end of an episode that seems to have none."""
    if length >= LONGEST_EPISODE:
        raise RunError(f"An episode of {env_name} passed {LONGEST_EPISODE} steps. Set max_episode_steps.")


def save_progress(history: History, memory: Tensors) -> State:
    """Return the episodes in progress, and what the actors remember of them."""
    return {"envs": history.state_dict(), "memory": {key: values.cpu().clone() for key, values in memory.items()}}


def load_progress(state: State, history: History, memory: Tensors) -> bool:
    """Undo `save_progress`. Return False if the envs start new episodes."""
    if not state:
        return False
    # Another kind of noise may have more or less to remember.
    memory.update({key: state["memory"].get(key, fresh).to(fresh.device) for key, fresh in memory.items()})
    return history.restore(state["envs"])


def check_one_instance(env_name: str, world: World, arguments: Mapping[str, object]) -> None:
    """Refuse a run that would need a second env, given the DataModule's arguments."""
    if world.size > 1:
        raise UsageError(f"{world.size} processes cannot share the one {env_name}. Use devices=1.")
    for name in ("eval_env_kwargs", "eval_max_episode_steps"):
        if arguments.get(name):
            raise UsageError(f"{name} needs an env of its own, and there is only one {env_name}. Leave it out.")
