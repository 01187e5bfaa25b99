"""Transitions, windows and priorities over episodes that lie in rows, wherever those are stored."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.replay.sampler import Sampler, Window
from lightning_rl.replay.storage import observed_layout
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Key, Tensors, as_arrays, send

# Priorities on a device are fetched for this many batches at once, so that an update does not wait for them.
PRIORITY_BATCHES = 16


class RowSampler(Sampler):
    """An episode of T steps takes T + 1 rows: the last holds only its final observation.

    Row `time * num_envs + env` belongs to `env`. A subclass marks its rows, and gives their entries in `_gather`.

    Args:
        prioritized: Whether to sample in proportion to what `set_priorities` is given.
        keys: The entries of a row, as in `replay_layout`.

    Attributes:
        filled: The number of leading rows that are in use.
    """

    def __init__(
        self, spaces: Spaces, size: int, window: Window, prioritized: bool, keys: Iterable[Key], num_envs: int = 1
    ) -> None:
        self.groups, self.size, self.window, self.num_envs = spaces.groups, size, window, num_envs
        self.filled = 0
        self._observed = list(observed_layout(spaces))
        self._memories = [key for key in keys if key[-1].endswith("_state") and key not in self._observed]
        self._stack = 1 if spaces.multi_agent else spaces.groups[0].frame_stack
        self._acted = np.zeros(size, bool)  # The row is a step, not a final observation.
        self._cut = np.zeros(size, bool)  # An agent ended here, so an n-step sum stops.
        self._starts = np.zeros(size, bool)  # A sample may start here.
        self._ages = np.zeros(size, np.int32)  # The step's number in its episode.
        self._tree = SumTree(size) if prioritized else None
        self._top_priority = 1.0  # The highest so far, which new steps get.
        self._unfetched: list[tuple[Tensor, Tensor]] = []  # The indices and priorities that are still on a device.

    @abstractmethod
    def _gather(self, keys: list[Key], rows: np.ndarray) -> Tensors:
        """Return copies of some entries, each `[*rows.shape, ...]`."""

    def _shift(self, rows: np.ndarray, steps: Any) -> np.ndarray:
        return (rows + steps * self.num_envs) % self.size

    @abstractmethod
    def steps_left(self, starts: np.ndarray) -> np.ndarray:
        """Return the number of stored steps from each start, which counts, to the end of its episode."""

    def entries(self, keys: list[Key], starts: np.ndarray, ahead: np.ndarray) -> Tensors:
        """Return entries of the steps that lie `ahead`, `[starts, any]`, of each start. Frames are not stacked."""
        return self._gather(keys, self._shift(starts[:, None], ahead))

    def led_to(self, key: Key, starts: np.ndarray, ahead: np.ndarray) -> Tensor:
        """Return one part of the observations that followed those steps."""
        return self.entries([key], starts, ahead + 1)[key]

    def draw(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Tensors:
        return self.items_at(self.draw_starts(count, rng), beta)

    def items_at(self, starts: np.ndarray, beta: float = 1.0) -> Tensors:
        """Return the transitions or windows that start at these rows, as `draw` does."""
        batch = self._windows(starts) if self.window.length else self._transitions(starts)[0]
        if self._tree is not None:
            priorities = self._tree.weights[starts]
            batch["index",] = torch.from_numpy(starts)
            batch["weight",] = torch.from_numpy((priorities / priorities.min()) ** -beta).float()
        return batch

    def draw_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the rows at which items start."""
        if self._tree is not None:
            return self._tree.sample(count, rng)
        found: list[np.ndarray] = []
        while sum(map(len, found)) < count:
            draws = rng.random(2 * count * (self.window.length or 1))  # `integers` is slower to call.
            rows = (draws * self.filled).astype(np.int64)
            found.append(rows[self._starts[rows]])
        return (found[0] if len(found) == 1 else np.concatenate(found))[:count]

    def _observations(self, rows: np.ndarray) -> Tensors:
        if self._stack == 1:
            return self._gather(self._observed, rows)
        back = np.minimum(np.arange(self._stack)[::-1], self._ages[rows][..., None])
        frames = [key for key in self._observed if key[0] == "observation"]
        others = [key for key in self._observed if key not in frames]
        return self._gather(frames, self._shift(rows[..., None], -back)) | self._gather(others, rows)

    def _observations_after(self, rows: np.ndarray) -> Tensors:
        return self._observations(self._shift(rows, 1))

    def _transitions(self, rows: np.ndarray) -> tuple[Tensors, np.ndarray]:
        """Return the n-step transitions from `rows`, and each one's number of steps."""
        gamma, rewards = self.window.gamma, [group.key("reward") for group in self.groups]
        sums, last, steps = self._gather(rewards, rows), rows, np.ones(rows.shape, np.int64)
        several = self.window.n_steps > 1
        for ahead in range(1, self.window.n_steps):
            following = self._shift(last, 1)
            going = self._acted[following] & self._acted[last] & ~self._cut[last]
            last, steps = np.where(going, following, last), steps + going
            for key, reward in self._gather(rewards, last).items():
                sums[key] += self._spread(going * gamma**ahead, reward) * reward
        outcome = self._observations_after(last) | sums
        if self.window.next_action:
            following = self._shift(last, 1)
            outcome |= self._gather([group.key("action") for group in self.groups], following)
            outcome["acted",] = torch.from_numpy(self._acted[following][..., None])
        for group in self.groups:
            (continues,) = self._gather([group.key("continues")], last).values()
            outcome[group.key("discount")] = continues * (self._spread(gamma**steps, continues) if several else gamma)
            if group.agents:
                outcome[group.key("mask")] = continues
        batch = self._observations(rows) | self._gather([group.key("action") for group in self.groups], rows)
        return batch | {("next", *key): values for key, values in outcome.items()}, steps

    def _spread(self, values: np.ndarray, like: Tensor) -> Tensor:
        """Return one number per row as a tensor that broadcasts over the trailing axes of `like`."""
        values = values.astype(np.float32).reshape(values.shape + (1,) * (like.ndim - values.ndim))
        return send(values, self.device)

    def _windows(self, starts: np.ndarray) -> Tensors:
        length, burn_in, starts = self.window.length, self.window.burn_in, starts[:, None]
        offsets = np.arange(-burn_in, length + self.window.n_steps)
        remaining = self._acted[self._shift(starts, offsets[burn_in:])].cumprod(1).sum(1, keepdims=True)
        # Padding repeats the episode's first row, where the memory is reset, or its final observation.
        rows = self._shift(starts, np.clip(offsets, -self._ages[starts], remaining))
        batch, steps = self._transitions(self._shift(starts, np.minimum(np.arange(length), remaining - 1)))
        window = self._observations(rows) | self._gather([group.key("is_init") for group in self.groups], rows)
        window |= self._gather(self._memories, rows[:, 0])
        earlier = self._gather([group.key("action") for group in self.groups], self._shift(rows, -1))
        for group in self.groups:
            window[group.key("previous_action")] = earlier[group.key("action")]
            inside = self._spread(np.arange(length) < remaining, batch["next", *group.key("reward")]).bool()
            batch[group.key("mask")] = batch.get(group.key("mask"), inside) & inside
        batch["steps_ahead",] = torch.from_numpy(steps)
        return batch | {("window", *key): values for key, values in window.items()}

    def set_priorities(self, index: Tensor, priorities: Tensor) -> None:
        assert self._tree is not None
        self._unfetched.append((index, priorities))
        if not priorities.is_cpu and len(self._unfetched) < PRIORITY_BATCHES:
            return
        index, priorities = (torch.cat([x.to(index.device) for x in own]) for own in zip(*self._unfetched, strict=True))
        rows, values = as_arrays({("index",): index, ("priorities",): priorities}).values()
        self._unfetched.clear()
        values = np.where(np.isfinite(values), values.astype(np.float64), self._top_priority)
        self._tree.set(rows, values * self._starts[rows])
        self._top_priority = max(self._top_priority, float(values.max()))

    def _priority_state(self) -> State:
        unfetched = [(index.cpu(), priorities.cpu()) for index, priorities in self._unfetched]
        return {"top_priority": self._top_priority, "unfetched": unfetched}

    def _load_priority_state(self, state: State) -> None:
        """Undo `_priority_state`, once the tree has its weights back."""
        self._top_priority, self._unfetched = state["top_priority"], list(state.get("unfetched", ()))
        if self._tree is not None:
            self._tree.set(np.arange(self.filled), self._tree.weights[: self.filled].copy())


FAN_OUT = 32


class SumTree:
    """A weight for each of `size` items. The tree is wide, so a million items take four vectorised steps."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while size > 1 or not self._levels:
            size = -(-size // FAN_OUT)
            self._levels.append(np.zeros((size, FAN_OUT)))
        self.weights = self._levels[0].reshape(-1)

    def set(self, items: np.ndarray, weights: np.ndarray | float) -> None:
        """Replace some weights. Sums are taken anew, so rounding errors do not build up."""
        self.weights[items] = weights
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            items = np.unique(items // FAN_OUT)
            above.reshape(-1)[items] = level[items].sum(1)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw items with replacement. One of weight 0 is never drawn."""
        items = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            sums = level[items].cumsum(1)
            points = rng.random((count, 1)) * (1 - 1e-12) * sums[:, -1:]
            items = items * FAN_OUT + (sums > points).argmax(1)
        return items
