"""A TorchRL collector with a tight loop, and its variant for an env of which there is only one."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from lightning_rl.compile.acting import CompiledActing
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
from lightning_rl.tensors import Arrays, Key, Tensors, as_tensors, to_tensordict


class TightCollector(BaseCollector):
    """Yields rollouts of `[envs, time]` without end, acting with the live weights.

    TorchRL's own loop builds several TensorDicts a step, which costs several times the simulator. This one copies
    between arrays and builds one per rollout. Each step's entries hold the memory from before that step.

    Args:
        device: Where the actors are. Of a rollout, only the memory is there.
        precision: Returns the autocast for the actors. It stays off for the envs, which may simulate in torch.
        compile: Whether to act through a graph where that is possible.
    """

    def __init__(
        self,
        envs: Envs,
        actors: Actors,
        size: RolloutSize,
        device: torch.device | str = "cpu",
        precision: Callable[[], AbstractContextManager[object]] = nullcontext,
        compile: bool = False,
    ) -> None:
        check_rollout_fits(Probe.of(envs), envs.num_envs, size.steps)
        self.envs = envs
        self.size = size
        self.precision = precision
        self.acting = Acting(actors, envs.num_envs, device, explore=True)
        self.history = History(envs)
        self._in_tensors = envs.traits.device is not None
        self._modules = list(actors.modules())
        self._to_compile = compile and not self._in_tensors
        self._compiled: CompiledActing | None = None
        self._graph: CompiledActing | None = None  # The same, in a rollout that it can take.
        self._next = {("next", *key): values for key, values in envs.outcome.items()}
        self._layout = {key: (x.shape[1:], as_numpy(x).dtype) for key, x in (envs.seen | self._next).items()}
        for group in envs.spaces.groups:
            self._layout[group.key("action")] = ((*group.agent_shape, group.action.size), group.action.policy_dtype)

    def collect(self) -> TensorDict:
        """Return the next rollout."""
        return self._rollout(self.size)

    def _rollout(self, size: RolloutSize) -> TensorDict:
        if self._to_compile:
            self._to_compile = False
            with suppress(NotCompilableError):  # Eager acting gives the same actions.
                self._compiled = CompiledActing(self.acting, self.envs.seen, self.precision)
        self._graph = self._compiled if self._compiled is not None and self._compiled.ready() else None
        with evaluating(() if self._graph else self._modules):
            if size.episodes:
                arrays, memories = self._whole_episodes(size.episodes)
            else:
                arrays = self._allocate(size.steps)
                memories = [self._step(arrays, time) for time in range(size.steps)]
        rollout = as_tensors(arrays)
        for key in memories[0]:
            rollout[key] = torch.stack([memory[key] for memory in memories], 1)
        return to_tensordict(rollout, rollout["is_init",].shape[:2])

    def _allocate(self, steps: int) -> Arrays:
        leading = (self.envs.num_envs, steps)
        return {key: np.empty(leading + shape, dtype) for key, (shape, dtype) in self._layout.items()}

    def _step(self, arrays: Arrays, time: int, active: np.ndarray | None = None) -> Tensors:
        """Take one step, write it at `time`, and return the memory from before."""
        memory = self.acting.memory
        if self._graph is not None:
            actions = self._graph()
        else:
            with self.precision(), torch.inference_mode():
                actions = self.acting(self.envs.seen)
        self._write(arrays, time, self.envs.seen | actions)
        self.envs.step(actions, active)
        self.history.add(actions)
        self._write(arrays, time, self._next)
        return memory

    def _write(self, arrays: Arrays, time: int, entries: Mapping[Key, Array]) -> None:
        place = (slice(None), time)
        for key, values in entries.items():
            arrays[key][place] = as_numpy(values) if self._in_tensors else values

    def _whole_episodes(self, count: int) -> tuple[Arrays, list[Tensors]]:
        """Play `count` episodes in each env. Envs that finish early are padded, and "mask" says where."""
        envs = self.envs
        under_way = envs.progress.lengths.any() or (envs.traits.gaps and not envs.seen["mask",].all())
        if under_way:
            envs.reset()
        rows = []
        memories = []
        left = np.full(envs.num_envs, count)
        counted = len(envs.statistics.finished)
        while left.any():
            check_episode_length(envs.progress.lengths[left > 0].max(), envs.name)
            row = self._allocate(1)
            memories.append(self._step(row, 0, np.flatnonzero(left)))
            row["mask",] = row.get(("mask",), True) & (left > 0).reshape(-1, 1, 1)
            row["next", *DONE] |= ~row["mask",]
            rows.append(row)
            for episode in envs.statistics.finished[counted:]:
                left[episode.env] -= 1
            counted = len(envs.statistics.finished)
        envs.reset()
        return {key: np.concatenate([row[key] for row in rows], 1) for key in rows[0]}, memories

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
            return self._rollout(self.size)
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
    return {"envs": history.state_dict(), "memory": {key: values.cpu() for key, values in memory.items()}}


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
