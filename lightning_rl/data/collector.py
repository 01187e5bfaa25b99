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
from lightning_rl.envs.arrays import as_numpy
from lightning_rl.envs.batch import Envs, Probe
from lightning_rl.envs.episodes import Episode
from lightning_rl.envs.history import LONGEST_EPISODE, History
from lightning_rl.envs.stages import DONE
from lightning_rl.errors import NotCompilableError, RunError, UsageError
from lightning_rl.memory import require_memory
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.actors import Acting, Actors
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, Tensors, as_tensors, move, to_tensordict


class TightCollector(BaseCollector):
    """Yields rollouts of `[envs, time]` without end, acting with the live weights.

    TorchRL's own loop builds several TensorDicts a step, which costs several times the simulator. This one copies
    between arrays and builds one per rollout. Each step's entries hold the memory from before that step.

    Args:
        precision: Returns the autocast for the actors. It stays off for the envs, which may simulate in torch.
        send_rollouts: Whether rollouts go to `device`. If not, only the memory is there.
        compile: Whether to act through a graph where that is possible.
    """

    def __init__(
        self,
        envs: Envs,
        actors: Actors,
        size: RolloutSize,
        device: torch.device | str = "cpu",
        precision: Callable[[], AbstractContextManager[object]] = nullcontext,
        send_rollouts: bool = True,
        compile: bool = False,
    ) -> None:
        self.envs, self.size, self.device = envs, size, torch.device(device)
        self.acting = Acting(actors, envs.num_envs, device, explore=True)
        self.precision, self.send_rollouts = precision, send_rollouts
        self.history = History(envs)
        self._modules = list(actors.modules())
        self._to_compile = compile and envs.traits.device is None
        self._compiled: CompiledActing | None = None
        self._graph: CompiledActing | None = None  # The same, in a rollout that it can take.
        self._outcome = [(("next", *key), values) for key, values in envs.outcome.items()]
        self._layout = {key: (x.shape[1:], as_numpy(x).dtype) for key, x in (*envs.seen.items(), *self._outcome)}
        for group in envs.spaces.groups:
            self._layout[group.key("action")] = ((*group.agent_shape, group.action.size), group.action.policy_dtype)
        check_rollout_fits(Probe.of(envs), envs.num_envs, size.steps)

    def collect(self) -> TensorDict:
        """Return the next rollout."""
        if self._to_compile:
            self._to_compile = False
            with suppress(NotCompilableError):  # Eager acting gives the same actions.
                self._compiled = CompiledActing(self.acting, self.envs.seen, self.precision)
        self._graph = self._compiled if self._compiled is not None and self._compiled.ready() else None
        with evaluating(() if self._graph else self._modules):
            arrays, memories = self._whole_episodes() if self.size.episodes else self._steps()
        rollout = as_tensors(arrays) | {key: torch.stack([each[key] for each in memories], 1) for key in memories[0]}
        if self.send_rollouts and self.device.type != "cpu":
            rollout = move(rollout, self.device)
        return to_tensordict(rollout, rollout["is_init",].shape[:2])

    def _step(self, arrays: Arrays, time: int, active: np.ndarray | None = None) -> Tensors:
        """Take one step, write it at `time`, and return the memory from before."""
        memory = self.acting.memory
        if self._graph is not None:
            actions = self._graph()
        else:
            with self.precision(), torch.inference_mode():
                actions = self.acting(self.envs.seen)
        for key, values in (*self.envs.seen.items(), *actions.items()):
            arrays[key][:, time] = values if self.envs.traits.device is None else as_numpy(values)
        self.envs.step(actions, active)
        self.history.add(actions)
        for key, values in self._outcome:
            arrays[key][:, time] = values if self.envs.traits.device is None else as_numpy(values)
        return memory

    def _allocate(self, steps: int) -> Arrays:
        return {
            key: np.empty((self.envs.num_envs, steps, *shape), dtype) for key, (shape, dtype) in self._layout.items()
        }

    def _steps(self) -> tuple[Arrays, list[Tensors]]:
        arrays = self._allocate(self.size.steps)
        return arrays, [self._step(arrays, time) for time in range(self.size.steps)]

    def _whole_episodes(self) -> tuple[Arrays, list[Tensors]]:
        """Play the set number of episodes in each env. Envs that finish early are padded, and "mask" says where."""
        envs, rows, memories = self.envs, [], []
        if envs.progress.lengths.any() or (envs.traits.gaps and not envs.seen["mask",].all()):
            envs.reset()
        left, counted = np.full(envs.num_envs, self.size.episodes), len(envs.statistics.finished)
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
        parts, self._held = self._held[:count], self._held[count:]
        missing = self.size.steps - len(parts)
        return torch.cat([*parts, self._collect(missing)] if missing > 0 else parts, 1)

    def _collect(self, steps: int) -> TensorDict:
        size, self.size = self.size, RolloutSize(steps=steps)
        try:
            return super().collect()
        finally:
            self.size = size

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
            self._held.append(self._collect(1))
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
