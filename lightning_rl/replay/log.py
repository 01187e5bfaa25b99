"""Logged episodes, sampled as a replay is, or as the windows that a policy has seen."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.datasets import LoggedActions
from lightning_rl.datasets.container import MASK, Parts, Trajectories
from lightning_rl.datasets.selection import require_order, require_transitions, rows_of
from lightning_rl.datasets.windows import Windows
from lightning_rl.errors import UsageError
from lightning_rl.replay.rows import RowSampler
from lightning_rl.replay.sampler import Sampler, Window
from lightning_rl.replay.storage import replay_layout, row_bytes
from lightning_rl.spaces import Group, Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, Key, Tensors, as_tensors, move, nest, to_tensordict

BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class TrainingSplit:
    """The episodes that a run trains on, and all that it may take statistics from.

    Attributes:
        delayed: Whether each episode's reward was moved to its last step.
        share: The share of each batch that they make up. Envs give the rest.
    """

    data: Trajectories
    episodes: np.ndarray
    group: Group
    delayed: bool
    share: float = 1.0

    def outcomes(self) -> tuple[Tensor, Tensor]:
        """Return the reward of each step and whether it terminated, each as `[steps, 1]`."""
        data = self.data
        assert data.rewards is not None
        rows = rows_of(data, self.episodes)
        terminated = np.zeros(data.steps, bool)
        terminated[data.last_rows] = data.terminated | self.delayed
        return torch.tensor(data.rewards[rows, None], dtype=torch.float32), torch.tensor(terminated[rows, None])

    def every_window(self, length: int, device: torch.device) -> Iterator[TensorDict]:
        """Yield each window once, in large batches."""
        windows = Windows(self.data, self.episodes, self.group, length, returns=False)
        size = max(1, 2**20 // (length * sum(part.size for part in self.group.observation)))
        for start in range(0, len(windows), size):
            indices = np.arange(start, min(start + size, len(windows)))
            yield _window_batch(as_tensors(windows[indices]), device)


class WindowSampler(Sampler):
    """Gives the `Windows` of logged episodes, as batches of `[count, length]`. They have no "next" and no priorities.

    Args:
        returns: Whether a batch has "return_to_go".
    """

    def __init__(self, data: Trajectories, episodes: np.ndarray, group: Group, length: int, returns: bool) -> None:
        self.windows = Windows(data, episodes, group, length, returns)
        self.window = Window(gamma=1.0, length=length)

    def sample(
        self, count: int, rng: np.random.Generator, device: torch.device | str = "cpu", beta: float = 1.0
    ) -> TensorDict:
        return _window_batch(self.draw(count, rng), device)

    def draw(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Tensors:
        return as_tensors(self.windows.sample(count, rng))

    def set_priorities(self, index: Tensor, priorities: Tensor) -> None:
        raise NotImplementedError("Windows of a log are drawn uniformly.")

    def spread_evenly(self, batch_size: int, batches: int | None, device: torch.device) -> Iterator[TensorDict]:
        """Yield as many windows as fit in so many batches, from all over the log. With None, yield every window."""
        total = len(self.windows)
        count = total if batches is None else min(total, batches * batch_size)
        if not count:
            return
        indices = np.arange(count) * total // count
        for part in np.array_split(indices, math.ceil(count / batch_size)):
            yield _window_batch(as_tensors(self.windows[part]), device)


def _window_batch(windows: Tensors, device: torch.device | str) -> TensorDict:
    return to_tensordict(move(windows, device), windows["mask",].shape[:2])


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
        self.data = data
        self._rewards = data.rewards
        self._layout = replay_layout(spaces, memories or {})
        self._episodes = episodes
        self._lengths = data.usable_lengths[episodes]
        finals = np.cumsum(self._lengths + 1) - 1
        super().__init__(spaces, int(finals[-1]) + 1, window, prioritized, self._layout)
        self._finals = finals
        group = self.groups[0]
        self._actions = LoggedActions(data, group.action)
        self._acted[:] = True
        self._acted[finals] = False
        self._ages[1:] = 1
        self._ages[finals[:-1] + 1] = -self._lengths[:-1]
        np.cumsum(self._ages, dtype=np.int32, out=self._ages)
        self._starts = self._acted & (self._ages % window.length == 0) if window.length else self._acted
        self._stride = window.length or 1
        self._starts_before = np.concatenate([[0], np.cumsum(-(-self._lengths // self._stride))])  # For each episode.
        if self._tree is not None:
            self._tree.set_first(self._starts)
        self._paths = {group.key("observation", part.name): part.path for part in group.observation}
        self._paths |= {part.key("state"): part.path for part in group.privileged}
        # A policy that will act without masks must learn about every action.
        if data.masks is not None and not group.action.continuous and (group.masked or not data.checked):
            self._paths[MASK] = MASK
            self._layout[MASK] = ((group.action.mask_size,), np.dtype(bool))
            self._observed = list(dict.fromkeys([*self._observed, MASK]))
        if data.observations[group.observation[0].path][0].size > group.observation[0].size:  # It logs whole stacks.
            if group.privileged:
                raise UsageError(f"{data.source}: privileged parts cannot be read from stacks. Log single frames.")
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

    @property
    def filled(self) -> int:
        return self.size

    def _uniform_starts(self, shares: np.ndarray) -> np.ndarray:
        numbers = (shares * self._starts_before[-1]).astype(np.int64)
        place = np.searchsorted(self._starts_before, numbers, side="right") - 1
        return self._finals[place] - self._lengths[place] + (numbers - self._starts_before[place]) * self._stride

    def _in_log(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's episode, and the log's row of its step. A final observation has the last step's."""
        place = np.searchsorted(self._finals, rows)
        episode = self._episodes[place]
        age = np.minimum(self._ages[rows], self._lengths[place] - 1)
        return episode, self.data.starts[episode] + np.maximum(age, 0)

    def _read(self, keys: list[Key], rows: Tensor) -> Tensors:
        data = self.data
        flat = rows.numpy().ravel()
        episode, steps = self._in_log(flat)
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

    def _next_observations(self, places: Mapping[str, Tensor]) -> Tensors:
        if self._stack > 1:
            return super()._next_observations(places)
        last = places["last"].numpy()
        parts = self.data.next_observations(self._in_log(last.ravel())[1])  # They need not be those of the row below.
        return self._shaped(self._by_key(parts), self._observed, last.shape)

    def steps_left(self, starts: np.ndarray) -> np.ndarray:
        return self._finals[np.searchsorted(self._finals, starts)] - starts

    def led_to(self, key: Key, starts: np.ndarray, ahead: np.ndarray) -> Tensor:
        parts = self.data.next_observations(self._in_log((starts[:, None] + ahead).ravel())[1])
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

    def every_step(self, device: torch.device) -> Iterator[dict[str, Any]]:
        """Yield the "observation" and any "state" of each step once, in large batches, as an `Encoder` takes them."""
        block = max(1, BLOCK_BYTES // (self._stack * row_bytes(self._layout)))
        for start in range(0, self.size, block):
            if len(rows := start + np.flatnonzero(self._acted[start : start + block])):
                places = {"step": torch.from_numpy(rows), "step_frames": torch.from_numpy(self._frames(rows))}
                yield nest(move(self._observations(places, "step"), device))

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
