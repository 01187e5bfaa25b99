"""Logged episodes, sampled as a replay is."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.datasets.arrays import LoggedActions
from lightning_rl.datasets.container import MASK, Parts, Trajectories
from lightning_rl.datasets.selection import require_order, require_transitions
from lightning_rl.replay.rows import RowSampler
from lightning_rl.replay.sampler import Window
from lightning_rl.replay.storage import replay_layout, row_bytes
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, Key, Tensors, as_tensors, move, nest

BLOCK_BYTES = 2**22


class LogSampler(RowSampler):
    """Reads each batch from the log's own arrays, so a memory-mapped log stays on disk.

    A log has no recurrent states. Each window starts from an empty one, which its burn-in then warms up.

    Args:
        episodes: The indices of the episodes to sample from.
        memories: The key and shape of each recurrent state that a batch must have.
    """

    def __init__(
        self,
        spaces: Spaces,
        data: Trajectories,
        episodes: np.ndarray,
        window: Window,
        memories: Mapping[Key, tuple[int, ...]] | None = None,
        prioritized: bool = False,
    ) -> None:
        require_transitions(data, episodes)
        assert data.rewards is not None
        self.data, self._rewards, self._layout = data, data.rewards, replay_layout(spaces, dict(memories or {}))
        self._episodes, self._lengths = episodes, data.usable_lengths[episodes]
        finals = np.cumsum(self._lengths + 1) - 1
        super().__init__(spaces, int(finals[-1]) + 1, window, prioritized, self._layout)
        self.filled, self._finals, group = self.size, finals, self.groups[0]
        self._actions = LoggedActions(data, group.action)
        self._acted[:], self._ages[1:] = True, 1
        self._acted[finals], self._ages[finals[:-1] + 1] = False, -self._lengths[:-1]
        np.cumsum(self._ages, dtype=np.int32, out=self._ages)
        self._starts = self._acted & (self._ages % window.length == 0) if window.length else self._acted
        if self._tree is not None:
            self._tree.set(np.arange(self.size), self._starts.astype(np.float64))
        self._paths = {group.key("observation", part.name): part.path for part in group.observation}
        # A policy that will act without masks must learn about every action.
        if data.masks is not None and not group.action.continuous and (group.masked or not data.checked):
            self._paths[MASK], self._layout[MASK] = MASK, ((group.action.mask_size,), np.dtype(bool))
            self._observed = list(dict.fromkeys([*self._observed, MASK]))
        if data.observations[group.observation[0].path][0].size > group.observation[0].size:  # It logs whole stacks.
            for key in self._paths.keys() - {MASK}:
                self._layout[key] = ((self._stack, *self._layout[key][0]), self._layout[key][1])
            self._stack = 1
        for user, wanted in (
            (f"n_steps={window.n_steps}, unlike n_steps=1,", window.n_steps > 1),
            ("a network with memory", window.length > 0),
            ("critic_penalty", window.next_action),
            ("frame_stack", self._stack > 1),
        ):
            if wanted:
                require_order(data, user)

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's episode, and the log's row of its step. A final observation has the last step's."""
        place = np.searchsorted(self._finals, rows)
        episode, age = self._episodes[place], np.minimum(self._ages[rows], self._lengths[place] - 1)
        return episode, self.data.starts[episode] + np.maximum(age, 0)

    def _gather(self, keys: list[Key], rows: np.ndarray) -> Tensors:
        data, flat = self.data, rows.ravel()
        episode, steps = self._locate(flat)
        found: Arrays = {}
        if any(key in self._paths for key in keys):
            parts = {path: part.take(steps, 0) for path, part in data.observations.items()}
            if (final := ~self._acted[flat]).any():
                for path, part in data.next_observations(steps[final]).items():
                    parts[path][final] = part
            found = self._by_key(parts)
        if ("action",) in keys:
            found["action",] = self._actions[steps]
        if ("reward",) in keys:
            found["reward",] = self._rewards.take(steps)
        if ("continues",) in keys:
            found["continues",] = ~(data.terminated[episode] & (steps == data.last_rows[episode]))
        if ("is_init",) in keys:
            found["is_init",] = self._ages[flat] == 0
        return self._shaped(found, keys, rows.shape)

    def _observations_after(self, rows: np.ndarray) -> Tensors:
        if self._stack > 1:
            return super()._observations_after(rows)
        parts = self.data.next_observations(self._locate(rows.ravel())[1])  # They need not be those of the row below.
        return self._shaped(self._by_key(parts), self._observed, rows.shape)

    def steps_left(self, starts: np.ndarray) -> np.ndarray:
        return self._finals[np.searchsorted(self._finals, starts)] - starts

    def led_to(self, key: Key, starts: np.ndarray, ahead: np.ndarray) -> Tensor:
        parts = self.data.next_observations(self._locate((starts[:, None] + ahead).ravel())[1])
        return self._shaped(self._by_key(parts), [key], ahead.shape)[key]

    def _by_key(self, parts: Parts) -> Arrays:
        return {key: parts[path] for key, path in self._paths.items()}

    def _shaped(self, found: Arrays, keys: list[Key], leading: tuple[int, ...]) -> Tensors:
        """Give entries the shapes and types of a replay's. Without them, states are empty and all actions legal."""
        entries = {}
        for key in keys:
            shape, dtype = self._layout[key]
            values = found[key] if key in found else np.full((*leading, *shape), key == MASK)
            entries[key] = np.asarray(values, dtype).reshape(*leading, *shape)
        return as_tensors(entries)

    def every_observation(self, device: torch.device) -> Iterator[Any]:
        """Yield the observation of each step once, in large batches, as an `Encoder` takes them."""
        block = max(1, BLOCK_BYTES // (self._stack * row_bytes(self._layout)))
        for start in range(0, self.size, block):
            if len(rows := start + np.flatnonzero(self._acted[start : start + block])):
                yield nest(move(self._observations(rows), device))["observation"]

    def state_dict(self) -> State | None:
        """Return the priorities, if there are any. Nothing else changes during a run."""
        if self._tree is None:
            return None
        return {"priorities": torch.from_numpy(self._tree.weights), **self._priority_state()}

    def load_state_dict(self, state: State | None) -> bool:
        """Take back `state_dict`, and return whether all is as it was. Priorities of another log are not taken."""
        if self._tree is None:
            return True
        if state is None or state["priorities"].shape != self._tree.weights.shape:
            return False
        saved = state["priorities"].numpy()
        if ((saved > 0) != (self._tree.weights > 0)).any():
            return False
        self._tree.weights[:] = saved
        self._load_priority_state(state)
        return True
