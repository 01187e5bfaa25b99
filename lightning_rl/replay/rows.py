"""Transitions, windows and priorities over episodes that lie in rows, wherever those are stored.

A batch is made in four steps. `draw_points` takes random numbers, `starts_at` turns them into the rows at which its
items start, `locate` works out all the rows that those read, and `gather` reads them. The last three can be traced.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.networks.modes import TRACING
from lightning_rl.replay.arrays import SharedArray, array_module
from lightning_rl.replay.priorities import SumTree
from lightning_rl.replay.sampler import Sampler, Window
from lightning_rl.replay.storage import observed_layout
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Array, Key, Tensors, as_arrays, move, send

# Priorities on a device are fetched for this many batches at once, so that an update does not wait for them.
PRIORITY_BATCHES = 16


class RowSampler(Sampler):
    """An episode of T steps takes T + 1 rows: the last holds only its final observation.

    Row `time * num_envs + env` belongs to `env`. A subclass marks its rows, and gives their entries in `_read`.

    Args:
        prioritized: Whether to sample in proportion to what `set_priorities` is given.
        keys: The entries of a row, as in `replay_layout`.
    """

    _acted = SharedArray()  # The row is a step, not a final observation.
    _cut = SharedArray()  # An agent ended here, so an n-step sum stops.
    _starts = SharedArray()  # A sample may start here.
    _ages = SharedArray()  # The step's number in its episode.
    _top_priority = SharedArray()  # The highest so far, which new steps get.

    def __init__(
        self, spaces: Spaces, size: int, window: Window, prioritized: bool, keys: Iterable[Key], num_envs: int = 1
    ) -> None:
        self.groups = spaces.groups
        self.size = size
        self.window = window
        self.num_envs = num_envs
        self._observed = list(observed_layout(spaces))
        self._memories = [key for key in keys if key[-1].endswith("_state") and key not in self._observed]
        self._action_keys = [group.key("action") for group in self.groups]
        self._summed_keys = [group.key("reward") for group in self.groups] + ([("cost",)] if spaces.cost else [])
        self._continues_keys = [group.key("continues") for group in self.groups]
        self._stack = 1 if spaces.multi_agent else spaces.groups[0].frame_stack
        self._acted = np.zeros(size, bool)
        self._cut = np.zeros(size, bool)
        self._starts = np.zeros(size, bool)
        self._ages = np.zeros(size, np.int32)
        self._tree = SumTree(size) if prioritized else None
        self._top_priority = np.ones(1)
        self._unfetched: list[tuple[Tensor, Tensor]] = []  # The indices and priorities that are still on a device.

    @property
    @abstractmethod
    def filled(self) -> int:
        """The number of leading rows that are in use."""

    @abstractmethod
    def _read(self, keys: list[Key], rows: Tensor) -> Tensors:
        """Return copies of some entries, each `[*rows.shape, ...]`."""

    def _shift(self, rows: Array, steps: Any) -> Array:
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

    def items_at(self, starts: Array, beta: Array = 1.0) -> Tensors:
        """Return the transitions or windows that start at these rows, as `draw` does."""
        batch = self.gather(self.locate(starts))
        if self._tree is not None:
            priorities = self._tree.weights[starts]
            batch["index",] = torch.as_tensor(starts)
            batch["weight",] = torch.as_tensor((priorities / priorities.min()) ** -beta).float()
        return batch

    # Where a batch's items start.

    def draw_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the rows at which items start."""
        return self.starts_at(self.draw_points(count, rng))

    def draw_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the uniform numbers that pick so many items."""
        return rng.random(count if self._tree is None else (self._tree.depth, count))

    def starts_at(self, points: Array) -> Array:
        """Return the starts that `draw_points` has picked."""
        return self._uniform_starts(points) if self._tree is None else self._tree.items_at(points)

    @abstractmethod
    def _uniform_starts(self, shares: Array) -> Array:
        """Return the starts that lie at these shares of a list of them all."""

    # Which rows a batch reads.

    def locate(self, starts: Array) -> dict[str, Tensor]:
        """Return all that `gather` needs to know of the items that start at these rows, on the sampler's device."""
        found = self._locate_windows(starts) if self.window.length else self._locate_transitions(starts)
        places = {name: torch.as_tensor(values) for name, values in found.items()}
        return places if self.device.type == "cpu" else move(places, self.device)

    def _locate_transitions(self, rows: Array) -> dict[str, Array]:
        """Follow each row for up to `n_steps`, to its "last" step and the "next" observation after that."""
        xp = array_module()
        window = self.window
        found = {"step": rows}
        last = rows
        steps = xp.ones_like(rows)
        for ahead in range(1, window.n_steps):
            following = self._shift(last, 1)
            going = self._acted[following] & self._acted[last] & ~self._cut[last]
            last = xp.where(going, following, last)
            steps = steps + going
            found[f"step_{ahead}"] = last
            found[f"factor_{ahead}"] = xp.asarray(going * window.gamma**ahead, dtype=xp.float32)
        if window.length:
            found["steps_ahead"] = steps
        if window.n_steps > 1:
            found["discount"] = xp.asarray(window.gamma**steps, dtype=xp.float32)
        found["last"] = last
        found["next"] = self._shift(last, 1)
        if window.next_action:
            found["next_acted"] = self._acted[found["next"]][..., None]
        if self._stack > 1:
            found["step_frames"] = self._frames(rows)
            found["next_frames"] = self._frames(found["next"])
        return found

    def _locate_windows(self, starts: Array) -> dict[str, Array]:
        xp = array_module()
        length = self.window.length
        burn_in = self.window.burn_in
        starts = starts[:, None]
        offsets = xp.arange(-burn_in, length + self.window.n_steps)
        remaining = self._acted[self._shift(starts, offsets[burn_in:])].cumprod(1).sum(1)[:, None]
        found = self._locate_transitions(self._shift(starts, xp.minimum(xp.arange(length), remaining - 1)))
        found["inside"] = xp.arange(length) < remaining
        # Padding repeats the episode's first row, where the memory is reset, or its final observation.
        found["window"] = self._shift(starts, xp.minimum(xp.maximum(offsets, -self._ages[starts]), remaining))
        found["before_window"] = self._shift(found["window"], -1)
        if self._stack > 1:
            found["window_frames"] = self._frames(found["window"])
        return found

    def _frames(self, rows: Array) -> Array:
        """Return the rows of each one's stack of frames. An episode's first frame stands in for those before it."""
        xp = array_module()
        back = xp.minimum(xp.arange(self._stack - 1, -1, -1), self._ages[rows][..., None])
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
        sums = self._read(self._summed_keys, places["step"])
        for ahead in range(1, self.window.n_steps):
            for key, reward in self._read(self._summed_keys, places[f"step_{ahead}"]).items():
                sums[key] += _spread(places[f"factor_{ahead}"], reward) * reward
        if ("cost",) in sums:
            factors = [places[f"factor_{ahead}"].unsqueeze(-1) for ahead in range(1, self.window.n_steps)]
            sums["steps",] = sum(factors, torch.ones_like(sums["cost",]))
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
        if TRACING.get():
            self._set_priorities(index, priorities)
            return
        self._unfetched.append((index, priorities))
        if not priorities.is_cpu and len(self._unfetched) < PRIORITY_BATCHES:
            return
        index, priorities = (torch.cat([x.to(index.device) for x in own]) for own in zip(*self._unfetched, strict=True))
        self._unfetched.clear()
        self._set_priorities(*as_arrays({("index",): index, ("priorities",): priorities}).values())

    def _set_priorities(self, rows: Array, priorities: Array) -> None:
        assert self._tree is not None
        xp = array_module()
        priorities = xp.where(xp.isfinite(priorities), priorities, self._top_priority)
        self._tree.set(rows, priorities * self._starts[rows])
        self._top_priority[:] = xp.maximum(self._top_priority, priorities.max())

    def _priority_state(self) -> State:
        unfetched = [(index.cpu(), priorities.cpu()) for index, priorities in self._unfetched]
        return {"top_priority": self._top_priority.item(), "unfetched": unfetched}

    def _load_priority_state(self, state: State) -> None:
        """Undo `_priority_state`, once the tree has its weights back."""
        self._top_priority[:] = state["top_priority"]
        self._unfetched = list(state["unfetched"])
        if self._tree is not None:
            self._tree.set_first(self._tree.weights[: self.filled])


def _spread(values: Tensor, like: Tensor) -> Tensor:
    """Let one number per row broadcast over the trailing axes of `like`."""
    return values.view(*values.shape, *[1] * (like.ndim - values.ndim))
