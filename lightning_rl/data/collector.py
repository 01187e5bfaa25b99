"""A TorchRL collector with a tight loop."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from lightning_rl.data.learner import RolloutSize
from lightning_rl.envs.base import DONE, Envs, Episode
from lightning_rl.envs.history import LONGEST_EPISODE, History
from lightning_rl.errors import RunError
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.acting import Acting
from lightning_rl.policy.actors import Actors
from lightning_rl.tensors import Arrays, Tensors, as_tensors, to_tensordict


class TightCollector(BaseCollector):
    """Yields rollouts of `[envs, time]` without end, acting with the live weights.

    TorchRL's own loop builds several TensorDicts a step, which costs several times the simulator. This one copies
    between arrays and builds one per rollout. Each step's entries hold the memory from before that step.
    """

    def __init__(self, envs: Envs, actors: Actors, size: RolloutSize, device: torch.device | str = "cpu") -> None:
        self.envs, self.size, self.device = envs, size, torch.device(device)
        self.acting = Acting(actors, envs.num_envs, device, explore=True)
        self.history = History(envs)
        self._modules = list(actors.modules())

    def collect(self) -> TensorDict:
        """Return the next rollout."""
        with evaluating(self._modules):
            rollout = self._whole_episodes() if self.size.episodes else self._steps()
        if self.device.type != "cpu":
            rollout = {key: values.to(self.device) for key, values in rollout.items()}
        return to_tensordict(rollout, rollout["is_init",].shape[:2])

    def _step(self, row: Arrays, active: np.ndarray | None = None) -> Tensors:
        """Take one step, fill `row` with it, and return the memory from before."""
        memory = self.acting.memory
        actions = self.acting(self.envs.seen)
        for key, values in (*self.envs.seen.items(), *actions.items()):
            row[key][...] = values
        self.envs.step(actions, active)
        self.history.add(actions)
        for key, values in self.envs.outcome.items():
            row["next", *key][...] = values
        return memory

    def _allocate(self, steps: int) -> Arrays:
        envs = self.envs
        like = {**envs.seen, **{("next", *key): values for key, values in envs.outcome.items()}}
        arrays = {
            key: np.empty((envs.num_envs, steps, *values.shape[1:]), values.dtype) for key, values in like.items()
        }
        for group in envs.spaces.groups:
            shape = (envs.num_envs, steps, *group.agent_shape, group.action.size)
            arrays[group.key("action")] = np.empty(shape, np.float32 if group.action.continuous else np.int64)
        return arrays

    def _steps(self) -> Tensors:
        arrays = self._allocate(self.size.steps)
        memories = [self._step({key: values[:, t] for key, values in arrays.items()}) for t in range(self.size.steps)]
        return as_tensors(arrays) | _stack(memories)

    def _whole_episodes(self) -> Tensors:
        """Play the set number of episodes in each env. Envs that finish early are padded, and "mask" says where."""
        envs, rows, memories = self.envs, [], []
        if envs.lengths.any() or (envs.gaps and not envs.seen["mask",].all()):
            envs.reset(np.arange(envs.num_envs))
        left, counted = np.full(envs.num_envs, self.size.episodes), len(envs.finished)
        while left.any():
            if envs.lengths[left > 0].max() >= LONGEST_EPISODE:
                raise RunError(f"An episode of {envs.name} passed {LONGEST_EPISODE} steps. Set max_episode_steps.")
            row = self._allocate(1)
            memories.append(self._step({key: values[:, 0] for key, values in row.items()}, np.flatnonzero(left)))
            row["mask",] = row.get(("mask",), True) & (left > 0).reshape(-1, 1, 1)
            row["next", *DONE] |= ~row["mask",]
            rows.append(row)
            for episode in envs.finished[counted:]:
                left[episode.env] -= 1
            counted = len(envs.finished)
        envs.reset(np.arange(envs.num_envs))
        return as_tensors({key: np.concatenate([row[key] for row in rows], 1) for key in rows[0]}) | _stack(memories)

    def take_episodes(self) -> list[Episode]:
        """Return the episodes that ended since the last call."""
        finished, self.envs.finished = self.envs.finished, []
        return finished

    def iterator(self) -> Iterator[TensorDict]:
        while True:
            yield self.collect()

    def __len__(self) -> int:
        raise TypeError("A TightCollector has no end.")

    def __bool__(self) -> bool:
        return True

    def update_policy_weights_(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the collector acts with the weights that are being trained."""

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.envs.start(seed)
        return seed

    def state_dict(self) -> OrderedDict:
        memory = {key: values.cpu() for key, values in self.acting.memory.items()}
        return OrderedDict(envs=self.history.state_dict(), memory=memory)

    def load_state_dict(self, state_dict: OrderedDict) -> bool:
        """Go on with the saved episodes. Return False if new ones had to be started."""
        saved = state_dict["memory"]  # Another kind of noise may have more or less to remember.
        self.acting.memory = {key: saved.get(key, fresh).to(self.device) for key, fresh in self.acting.memory.items()}
        return self.history.restore(state_dict["envs"])

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        self.envs.close()


def _stack(memories: list[Tensors]) -> Tensors:
    return {key: torch.stack([memory[key] for memory in memories], 1) for key in memories[0]}
