"""The replay: a ring of steps for each env, sampled as transitions or as windows."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.envs.goals import KEY_PREFIX
from lightning_rl.replay.rows import RowSampler
from lightning_rl.replay.sampler import Window
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, Key, Tensors, as_arrays, flatten, move, send

# The entries that say where episodes start and end, which the host keeps track of.
FLAGS = ("is_init", "mask", "done")


class Replay(RowSampler):
    """Stores each observation once. TorchRL's buffer costs five to ten times as much to extend and sample.

    The newest row of each env holds only an observation, as an episode's last row does. So the write head looks like
    a time limit to whatever reaches it.

    Args:
        storage: Zeroed rows with the entries of `replay_layout`; a whole number of them for each env.
        prioritized: Whether to sample in proportion to what `set_priorities` is given.
    """

    def __init__(
        self, spaces: Spaces, storage: TensorDict, num_envs: int, window: Window, prioritized: bool = False
    ) -> None:
        super().__init__(spaces, len(storage), window, prioritized, flatten(storage), num_envs)
        self.storage, self._rows = storage, flatten(storage)
        self.device = self._rows[self._observed[0]].device
        # On the CPU, numpy's indexing has less overhead than torch's.
        self._views = as_arrays(self._rows) if self.device.type == "cpu" else {}
        self._infos = [key for key in self._rows if key[0].startswith(KEY_PREFIX)]
        self._envs = np.arange(num_envs)[:, None]
        self._heads = np.full(num_envs, -1)
        # Starts this close after the head would look back at rows that have been overwritten.
        self.look_back = self._stack + window.burn_in + bool(window.length)
        self._margin = np.arange(self.look_back)

    def extend(self, rollout: TensorDict) -> None:
        """Add a rollout of `[envs, time]`."""
        flat: dict[Key, Any] = flatten(rollout)
        if self._views:
            flat = flags = as_arrays(flat)
        else:
            flags = as_arrays({key: values for key, values in flat.items() if key[-1] in FLAGS})
            flat = move(flat, self.device)
        is_init, time = flags["is_init",][..., 0], np.arange(rollout.shape[1])
        if self.groups[0].agents:
            is_init = is_init | self._all_are_new(flags)
        if self._heads[0] < 0:
            is_init = is_init | (time == 0)
        times = self._heads[:, None] + is_init.cumsum(1) + time
        rows = self._shift(self._envs, times)
        after = self._shift(rows, 1)
        ages = time - np.maximum.accumulate(np.where(is_init, time, -self._ages[rows[:, :1]]), 1)
        self._write(flat, rows, after)
        acted = flags["mask",][..., 0] if ("mask",) in flags else True
        self._acted[after], self._starts[after], self._ages[after] = False, False, ages + 1
        self._acted[rows], self._ages[rows], self._cut[rows] = acted, ages, self._anyone_ended(flags)
        self._starts[rows] = acted & (ages % self.window.length == 0) if self.window.length else acted
        self._heads = times[:, -1] + 1
        self.filled = min(self.size, (max(self._heads.tolist()) + 1) * self.num_envs)
        unusable = self._shift(after[:, -1:], self._margin)
        self._starts[unusable] = False
        if self._tree is not None:
            changed = np.concatenate([rows, after, unusable], 1).ravel()
            self._tree.set(changed, self._starts[changed] * self._top_priority)

    def _write(self, flat: dict[Key, Any], rows: np.ndarray, after: np.ndarray) -> None:
        final = {key: flat["next", *key] for key in self._observed}
        flat |= {key: flat["next", *key] for key in self._infos}
        for group in self.groups:
            mask = flat["next", *group.key("mask")] if group.agents else ~flat["next", "terminated"]
            flat[group.key("reward")], flat[group.key("continues")] = flat["next", *group.key("reward")], mask
            if self._memories:
                final[group.key("is_init")] = mask & ~(flat[group.key("mask")] if group.agents else mask)
        for entries, where in ((final, after), ({key: flat[key] for key in self._rows}, rows)):
            storage: Any = self._views or self._rows
            index = where if self._views else send(where, self.device)
            for key, values in entries.items():
                storage[key][index] = values[:, :, -1] if self._stack > 1 and key[0] == "observation" else values

    def _all_are_new(self, flat: Arrays) -> np.ndarray:
        """Return the steps at which every agent starts a life. What the step before led to needs a row of its own."""
        going_on = [(flat[group.key("mask")] & ~flat[group.key("is_init")]).any((2, 3)) for group in self.groups]
        return ~np.any(going_on, 0)

    def _anyone_ended(self, flat: Arrays) -> np.ndarray:
        ended = flat["next", "done"][..., 0]
        for group in self.groups:
            if group.agents:
                ended = ended | (flat["next", *group.key("done")] & flat[group.key("mask")]).any((2, 3))
        return ended

    def steps_left(self, starts: np.ndarray) -> np.ndarray:
        times, envs = np.divmod(starts, self.num_envs)
        to_head, ages = (self._heads[envs] - times) % (self.size // self.num_envs), self._ages[starts]

        def same_episode(ahead: np.ndarray | int) -> np.ndarray:
            return (ahead <= to_head) & (self._ages[self._shift(starts, ahead)] == ages + ahead)

        stride, left = 1, np.zeros_like(starts)
        while same_episode(8 * stride).any():
            stride *= 8
        for halved in 4 * stride >> np.arange((4 * stride).bit_length()):  # A binary search for the final observation.
            left += halved * same_episode(left + halved)
        return left

    def _gather(self, keys: list[Key], rows: np.ndarray) -> Tensors:
        if self._views:
            return {key: torch.from_numpy(self._views[key].take(rows, 0)) for key in keys}
        index = send(rows, self.device)
        return {key: self._rows[key][index] for key in keys}

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {"acted": self._acted, "cut": self._cut, "starts": self._starts, "ages": self._ages}
        return arrays if self._tree is None else arrays | {"priorities": self._tree.weights}

    def state_dict(self) -> State:
        """Return the filled rows, without copying them."""
        filled = self.filled
        # Through numpy, because torch.save would write the whole storage of a slice.
        return {
            "rows": {key: torch.from_numpy(rows[:filled].cpu().numpy()) for key, rows in self._rows.items()},
            "arrays": {name: torch.from_numpy(array[:filled]) for name, array in self._arrays().items()},
            "heads": self._heads.tolist(),
            "size": self.size,
            **self._priority_state(),
        }

    def fits(self, state: State) -> bool:
        """Whether `state` is of a replay laid out like this one. It may hold other entries of `info`."""
        same = (state.get("size"), len(state.get("heads", ()))) == (self.size, self.num_envs)
        if not same or state["arrays"].keys() != self._arrays().keys():
            return False
        return all(key[0].startswith(KEY_PREFIX) for key in state["rows"].keys() ^ self._rows.keys())

    def load_state_dict(self, state: State) -> None:
        """Take back a saved replay. This one must be empty."""
        self._heads = np.array(state["heads"])
        self.filled = filled = len(state["arrays"]["acted"])
        for key, rows in self._rows.items():
            rows[:filled] = state["rows"].get(key, np.nan)
        for name, array in self._arrays().items():
            array[:filled] = state["arrays"][name].numpy()
        self._load_priority_state(state)
