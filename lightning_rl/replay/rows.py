"""Transitions, windows and priorities over episodes that lie in rows, wherever those are stored.

A batch is made in three steps. On the host, `draw_starts` picks its items and `locate` works out the rows that they
read. `gather` then reads those rows with tensor operations alone, so it can be traced.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.replay.sampler import Sampler, Window
from lightning_rl.replay.storage import observed_layout
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Key, Tensors, as_arrays, move, send

# Priorities on a device are fetched for this many batches at once, so that an update does not wait for them.
PRIORITY_BATCHES = 16
# The children of each node of a `SumTree`.
FAN_OUT = 32


class RowSampler(Sampler):
    """An episode of T steps takes T + 1 rows: the last holds only its final observation.

    Row `time * num_envs + env` belongs to `env`. A subclass marks its rows, and gives their entries in `_read`.

    Args:
        prioritized: Whether to sample in proportion to what `set_priorities` is given.
        keys: The entries of a row, as in `replay_layout`.

    Attributes:
        filled: The number of leading rows that are in use.
    """

    def __init__(
        self, spaces: Spaces, size: int, window: Window, prioritized: bool, keys: Iterable[Key], num_envs: int = 1
    ) -> None:
        self.groups = spaces.groups
        self.size = size
        self.window = window
        self.num_envs = num_envs
        self.filled = 0
        self._observed = list(observed_layout(spaces))
        self._memories = [key for key in keys if key[-1].endswith("_state") and key not in self._observed]
        self._action_keys = [group.key("action") for group in self.groups]
        self._reward_keys = [group.key("reward") for group in self.groups]
        self._continues_keys = [group.key("continues") for group in self.groups]
        self._stack = 1 if spaces.multi_agent else spaces.groups[0].frame_stack
        self._acted = np.zeros(size, bool)  # The row is a step, not a final observation.
        self._cut = np.zeros(size, bool)  # An agent ended here, so an n-step sum stops.
        self._starts = np.zeros(size, bool)  # A sample may start here.
        self._ages = np.zeros(size, np.int32)  # The step's number in its episode.
        self._tree = SumTree(size) if prioritized else None
        self._top_priority = 1.0  # The highest so far, which new steps get.
        self._unfetched: list[tuple[Tensor, Tensor]] = []  # The indices and priorities that are still on a device.

    @abstractmethod
    def _read(self, keys: list[Key], rows: Tensor) -> Tensors:
        """Return copies of some entries, each `[*rows.shape, ...]`."""

    def _shift(self, rows: np.ndarray, steps: Any) -> np.ndarray:
        return (rows + steps * self.num_envs) % self.size

    @abstractmethod
    def steps_left(self, starts: np.ndarray) -> np.ndarray:
        """Return the number of stored steps from each start, which counts, to the end of its episode."""

    def entries(self, keys: list[Key], starts: np.ndarray, ahead: np.ndarray) -> Tensors:
        """Return entries of the steps that lie `ahead`, `[starts, any]`, of each start. Frames are not stacked."""
        return self._read(keys, send(self._shift(starts[:, None], ahead), self.device))

    def led_to(self, key: Key, starts: np.ndarray, ahead: np.ndarray) -> Tensor:
        """Return one part of the observations that followed those steps."""
        return self.entries([key], starts, ahead + 1)[key]

    def draw(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Tensors:
        return self.items_at(self.draw_starts(count, rng), beta)

    def items_at(self, starts: np.ndarray, beta: float = 1.0) -> Tensors:
        """Return the transitions or windows that start at these rows, as `draw` does."""
        batch = self.gather(self.locate(starts))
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

    # Which rows a batch reads.

    def locate(self, starts: np.ndarray) -> dict[str, Tensor]:
        """Return all that `gather` needs to know of the items that start at these rows, on the sampler's device."""
        found = self._locate_windows(starts) if self.window.length else self._locate_transitions(starts)
        places = {name: torch.from_numpy(values) for name, values in found.items()}
        return places if self.device.type == "cpu" else move(places, self.device)

    def _locate_transitions(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Follow each row for up to `n_steps`, to its "last" step and the "next" observation after that."""
        window = self.window
        found = {"step": rows}
        last = rows
        steps = np.ones(rows.shape, np.int64)
        for ahead in range(1, window.n_steps):
            following = self._shift(last, 1)
            going = self._acted[following] & self._acted[last] & ~self._cut[last]
            last = np.where(going, following, last)
            steps += going
            found[f"step_{ahead}"] = last
            found[f"factor_{ahead}"] = (going * window.gamma**ahead).astype(np.float32)
        if window.length:
            found["steps_ahead"] = steps
        if window.n_steps > 1:
            found["discount"] = (window.gamma**steps).astype(np.float32)
        found["last"] = last
        found["next"] = self._shift(last, 1)
        if window.next_action:
            found["next_acted"] = self._acted[found["next"]][..., None]
        if self._stack > 1:
            found["step_frames"] = self._frames(rows)
            found["next_frames"] = self._frames(found["next"])
        return found

    def _locate_windows(self, starts: np.ndarray) -> dict[str, np.ndarray]:
        length = self.window.length
        burn_in = self.window.burn_in
        starts = starts[:, None]
        offsets = np.arange(-burn_in, length + self.window.n_steps)
        remaining = self._acted[self._shift(starts, offsets[burn_in:])].cumprod(1).sum(1, keepdims=True)
        found = self._locate_transitions(self._shift(starts, np.minimum(np.arange(length), remaining - 1)))
        found["inside"] = np.arange(length) < remaining
        # Padding repeats the episode's first row, where the memory is reset, or its final observation.
        found["window"] = self._shift(starts, np.clip(offsets, -self._ages[starts], remaining))
        found["before_window"] = self._shift(found["window"], -1)
        if self._stack > 1:
            found["window_frames"] = self._frames(found["window"])
        return found

    def _frames(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows of each one's stack of frames. An episode's first frame stands in for those before it."""
        back = np.minimum(np.arange(self._stack)[::-1], self._ages[rows][..., None])
        return self._shift(rows[..., None], -back)

    # Reading those rows.

    def gather(self, places: Mapping[str, Tensor]) -> Tensors:
        """Return the transitions or windows at what `locate` gave."""
        batch = self._observations(places, "step") | self._read(self._action_keys, places["step"])
        for key, values in self._outcomes(places).items():
            batch["next", *key] = values
        if self.window.length:
            for group in self.groups:
                inside = _spread(places["inside"], batch["next", *group.key("reward")])
                batch[group.key("mask")] = batch.get(group.key("mask"), inside) & inside
            batch["steps_ahead",] = places["steps_ahead"]
            for key, values in self._window_steps(places).items():
                batch["window", *key] = values
        return batch

    def _outcomes(self, places: Mapping[str, Tensor]) -> Tensors:
        """Return the entries under "next"."""
        sums = self._read(self._reward_keys, places["step"])
        for ahead in range(1, self.window.n_steps):
            for key, reward in self._read(self._reward_keys, places[f"step_{ahead}"]).items():
                sums[key] += _spread(places[f"factor_{ahead}"], reward) * reward
        outcome = self._next_observations(places) | sums
        if self.window.next_action:
            outcome |= self._read(self._action_keys, places["next"])
            outcome["acted",] = places["next_acted"]
        for key, continues in self._read(self._continues_keys, places["last"]).items():
            group = key[:-1]
            discount = _spread(places["discount"], continues) if self.window.n_steps > 1 else self.window.gamma
            outcome[*group, "discount"] = continues * discount
            if self.groups[0].agents:
                outcome[*group, "mask"] = continues
        return outcome

    def _window_steps(self, places: Mapping[str, Tensor]) -> Tensors:
        """Return the entries under "window"."""
        steps = self._observations(places, "window")
        steps |= self._read([group.key("is_init") for group in self.groups], places["window"])
        steps |= self._read(self._memories, places["window"][:, 0])
        for key, action in self._read(self._action_keys, places["before_window"]).items():
            steps[*key[:-1], "previous_action"] = action
        return steps

    def _observations(self, places: Mapping[str, Tensor], name: str) -> Tensors:
        if self._stack == 1:
            return self._read(self._observed, places[name])
        stacked = [key for key in self._observed if key[0] == "observation"]
        others = [key for key in self._observed if key not in stacked]
        return self._read(stacked, places[f"{name}_frames"]) | self._read(others, places[name])

    def _next_observations(self, places: Mapping[str, Tensor]) -> Tensors:
        return self._observations(places, "next")

    # Priorities.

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
        self._top_priority = state["top_priority"]
        self._unfetched = list(state["unfetched"])
        if self._tree is not None:
            self._tree.set(np.arange(self.filled), self._tree.weights[: self.filled].copy())


def _spread(values: Tensor, like: Tensor) -> Tensor:
    """Let one number per row broadcast over the trailing axes of `like`."""
    return values.view(*values.shape, *[1] * (like.ndim - values.ndim))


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
