"""The replay: a ring of steps for each env, sampled as transitions or as windows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.envs.goals import KEY_PREFIX
from lightning_rl.networks.modes import TRACING
from lightning_rl.replay.arrays import SharedArray, array_module, running_maximum
from lightning_rl.replay.rows import RowSampler
from lightning_rl.replay.sampler import Choice, Window
from lightning_rl.replay.storage import read_rows, write_rows
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Array, Key, Tensors, as_arrays, flatten, move, send

# The entries that say where episodes start and end, which the host keeps track of.
FLAGS = ("is_init", "mask", "done")
POINTS = ("points",)
BETA = ("beta",)


class Replay(RowSampler):
    """Stores each observation once. TorchRL's buffer costs five to ten times as much to extend and sample.

    The newest row of each env holds only an observation, as an episode's last row does. So the write head looks like
    a time limit to whatever reaches it.

    Args:
        storage: Zeroed rows with the entries of `replay_layout`; a whole number of them for each env.
        prioritized: Whether to sample in proportion to what `set_priorities` is given.
    """

    _heads = SharedArray()  # The time of each env's newest row, or -1.

    def __init__(
        self, spaces: Spaces, storage: TensorDict, num_envs: int, window: Window, prioritized: bool = False
    ) -> None:
        self.storage = storage
        self._columns = flatten(storage)
        super().__init__(spaces, len(storage), window, prioritized, self._columns, num_envs)
        self.device = self._columns[self._observed[0]].device
        # On the CPU, numpy's indexing has less overhead than torch's.
        self._views = as_arrays(self._columns) if self.device.type == "cpu" else {}
        self._heads = np.full(num_envs, -1)
        # Starts this close after the head would look back at rows that have been overwritten.
        self.look_back = self._stack + window.burn_in + bool(window.length)
        self._start_list = _StartList(self.size, num_envs)
        # The entry of a rollout that each column takes, for a step's row and for the row after it.
        self._step_sources = {key: _source(key, spaces) for key in self._columns}
        self._after_sources = {key: ("next", *key) for key in self._observed}

    @property
    def filled(self) -> int:
        return min(self.size, (max(self._heads.tolist()) + 1) * self.num_envs)

    def reward_range(self) -> tuple[float, ...]:
        """Return the lowest and the highest reward of the stored steps, and 0 if one of them is terminal."""
        acted = torch.from_numpy(self._acted)
        found: list[float] = []
        for group in self.groups if acted.any() else ():
            rewards, continues = (self._columns[group.key(name)].cpu()[acted] for name in ("reward", "continues"))
            found += [rewards.min().item(), rewards.max().item()] + [0.0] * (not continues.all())
        return tuple(found)

    def extend(self, rollout: TensorDict) -> None:
        """Add a rollout of `[envs, time]`. On a CPU this can be traced."""
        steps = flatten(rollout)
        if TRACING.get():
            self.write(self._columns, *self.reserve(steps), steps)
        elif self._views:
            arrays = as_arrays(steps)
            self.write(self._views, *self.reserve(arrays), arrays)
        else:
            flags = as_arrays({key: values for key, values in steps.items() if key[-1] in FLAGS})
            rows, after = self.reserve(flags)
            self.write(self._columns, send(rows, self.device), send(after, self.device), move(steps, self.device))

    def reserve(self, flags: Mapping[Key, Array]) -> tuple[Array, Array]:
        """Do the bookkeeping for a rollout, given its `FLAGS`. Return each step's row, and the row after it."""
        xp = array_module()
        is_init = flags["is_init",][..., 0]
        ended = flags["next", "done"][..., 0]
        if self.groups[0].agents:
            is_init = is_init | self._all_are_new(flags)
            ended = ended | self._an_agent_ended(flags)
        time = xp.arange(is_init.shape[1])
        heads = self._heads[:, None]
        is_init = is_init | ((heads < 0) & (time == 0))
        times = heads + is_init.cumsum(1) + time
        rows = self._shift(xp.arange(self.num_envs)[:, None], times)
        after = self._shift(rows, 1)
        ages = time - running_maximum(xp.where(is_init, time, -self._ages[rows[:, :1]]))
        ages = xp.asarray(ages, dtype=xp.int32)
        acted = flags["mask",][..., 0] if ("mask",) in flags else xp.ones_like(is_init)
        starts = acted & (ages % self.window.length == 0) if self.window.length else acted

        cleared, lost = self._clear_starts(times)
        self._starts[rows] = starts
        self._start_list.update(rows, starts, lost)
        if self._tree is not None:
            self._tree.set(cleared.ravel(), self._starts[cleared.ravel()] * self._top_priority)
        # Within an episode the row after a step is the next step's, so the steps are marked last.
        self._acted[after] = False
        self._ages[after] = ages + 1
        self._acted[rows] = acted
        self._ages[rows] = ages
        self._cut[rows] = ended
        self._heads[:] = times[:, -1] + 1
        return rows, after

    def _clear_starts(self, times: Array) -> tuple[Array, Array]:
        """Unmark the rows that steps at these times overwrite, and those that would look back at them.

        Return those rows, of which the last may repeat, and how many starts each env has lost.
        """
        xp = array_module()
        most = 2 * times.shape[1] + self.look_back  # Each step may take two rows.
        reached = self._heads[:, None].clip(0) + xp.arange(most)
        last = times[:, -1:] + self.look_back
        rows = self._shift(xp.arange(self.num_envs)[:, None], xp.minimum(reached, last))
        lost = (self._starts[rows] & (reached <= last)).sum(1)
        self._starts[rows] = False
        return rows, lost

    def write(self, columns: Mapping[Key, Any], rows: Any, after: Any, rollout: Mapping[Key, Any]) -> None:
        """Put a flat rollout into the storage's columns, at what `reserve` gave.

        All are tensors, or all are arrays.
        """
        steps = {key: rollout[source] for key, source in self._step_sources.items()}
        final = {key: rollout[source] for key, source in self._after_sources.items()}
        if not self.groups[0].agents:
            steps["continues",] = ~steps["continues",]
        if self._memories:
            for group in self.groups:
                continues = steps[group.key("continues")]
                present = rollout[group.key("mask")] if group.agents else continues
                final[group.key("is_init")] = continues & ~present  # An agent that joins.
        if self._stack > 1:
            steps = _newest_frames(steps)
            final = _newest_frames(final)
        write_rows(columns, after, final)
        write_rows(columns, rows, steps)

    def _all_are_new(self, flat: Mapping[Key, Array]) -> Array:
        """Return the steps at which every agent starts a life. What the step before led to needs a row of its own."""
        going_on = [(flat[group.key("mask")] & ~flat[group.key("is_init")]).any((2, 3)) for group in self.groups]
        return ~array_module().stack(going_on).any(0)

    def _an_agent_ended(self, flat: Mapping[Key, Array]) -> Array:
        ended = [(flat["next", *group.key("done")] & flat[group.key("mask")]).any((2, 3)) for group in self.groups]
        return array_module().stack(ended).any(0)

    def choose(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Choice:
        points = self.draw_points(count, rng)
        return {POINTS: points} if self._tree is None else {POINTS: points, BETA: np.array(beta)}

    def read(self, choice: Choice) -> Tensors:
        return self.items_at(self.starts_at(choice[POINTS]), choice.get(BETA))

    def _uniform_starts(self, shares: Array) -> Array:
        return self._start_list.at(shares)

    def steps_left(self, starts: np.ndarray) -> np.ndarray:
        times, envs = np.divmod(starts, self.num_envs)
        to_head = (self._heads[envs] - times) % (self.size // self.num_envs)
        ages = self._ages[starts]

        def same_episode(ahead: np.ndarray | int) -> np.ndarray:
            return (ahead <= to_head) & (self._ages[self._shift(starts, ahead)] == ages + ahead)

        stride = 1
        left = np.zeros_like(starts)
        while same_episode(8 * stride).any():
            stride *= 8
        for halved in 4 * stride >> np.arange((4 * stride).bit_length()):  # A binary search for the final observation.
            left += halved * same_episode(left + halved)
        return left

    def _read(self, keys: list[Key], rows: Tensor) -> Tensors:
        return read_rows(self._columns, keys, rows)

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {"acted": self._acted, "cut": self._cut, "starts": self._starts, "ages": self._ages}
        return arrays if self._tree is None else arrays | {"priorities": self._tree.weights}

    def state_dict(self) -> State:
        """Return the filled rows, without copying them."""
        filled = self.filled
        # Through numpy, because torch.save would write the whole storage of a slice.
        return {
            "rows": {key: torch.from_numpy(rows[:filled].cpu().numpy()) for key, rows in self._columns.items()},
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
        return all(key[0].startswith(KEY_PREFIX) for key in state["rows"].keys() ^ self._columns.keys())

    def load_state_dict(self, state: State) -> None:
        """Take back a saved replay. This one must be empty."""
        self._heads[:] = state["heads"]
        filled = len(state["arrays"]["acted"])
        for key, rows in self._columns.items():
            rows[:filled] = state["rows"].get(key, np.nan)
        for name, array in self._arrays().items():
            array[:filled] = state["arrays"][name].numpy()
        self._load_priority_state(state)
        for env, head in enumerate(self._heads.tolist()):
            oldest = max(0, head + 1 - self.size // self.num_envs)
            own = self._shift(env, np.arange(oldest, head))
            self._start_list.restore(env, own[self._starts[own]])


class _StartList:
    """Each env's starts from the oldest to the newest, in a ring. So a draw is never in vain, and needs no branch."""

    _rows = SharedArray()  # Laid out as the replay's rows are, with a spare one after them.
    _added = SharedArray()  # How many each env has had in all.
    _counts = SharedArray()  # How many of those it still has.

    def __init__(self, size: int, num_envs: int) -> None:
        self._size = size
        self._num_envs = num_envs
        self._rows = np.zeros(size + 1, np.int64)
        self._added = np.zeros(num_envs, np.int64)
        self._counts = np.zeros(num_envs, np.int64)

    def _places(self, envs: Array, numbers: Array) -> Array:
        return (numbers * self._num_envs + envs) % self._size

    def update(self, rows: Array, are_starts: Array, lost: Array) -> None:
        """Add those of `[envs, time]` rows that are starts, and drop so many of each env's oldest."""
        xp = array_module()
        so_far = are_starts.cumsum(1)
        places = self._places(xp.arange(self._num_envs)[:, None], self._added[:, None] + so_far - 1)
        self._rows[xp.where(are_starts, places, self._size)] = rows
        self._added[:] = self._added + so_far[:, -1]
        self._counts[:] = self._counts + so_far[:, -1] - lost

    def at(self, shares: Array) -> Array:
        """Return the starts at these shares of all envs' lists, laid end to end."""
        xp = array_module()
        ends = self._counts.cumsum(0)
        numbers = xp.asarray(shares * ends[-1], dtype=xp.int64)
        envs = xp.searchsorted(ends, numbers, side="right")
        return self._rows[self._places(envs, (self._added - ends)[envs] + numbers)]

    def restore(self, env: int, rows: np.ndarray) -> None:
        """Set an env's starts."""
        self._rows[self._places(env, np.arange(len(rows)))] = rows
        self._added[env] = len(rows)
        self._counts[env] = len(rows)


def _source(key: Key, spaces: Spaces) -> Key:
    """Return the entry of a rollout that a column is made from. A single agent continues unless it "terminated"."""
    for group in spaces.groups:
        if key == group.key("reward"):
            return ("next", *key)
        if key == group.key("continues"):
            return ("next", *group.key("mask" if group.agents else "terminated"))
    return ("next", *key) if key == ("cost",) or key[0].startswith(KEY_PREFIX) else key


def _newest_frames(entries: dict[Key, Any]) -> dict[Key, Any]:
    return {key: values[:, :, -1] if key[0] == "observation" else values for key, values in entries.items()}
