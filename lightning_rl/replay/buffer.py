"""The replay: a ring of steps for each env, sampled as transitions or as windows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.replay.priorities import SumTree
from lightning_rl.replay.storage import Layout
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, Key, Tensors, as_arrays, flatten, move, send, to_tensordict

# The entries that say where episodes start and end, which the host keeps track of.
FLAGS = ("is_init", "mask", "done")
# Priorities on a device are fetched for this many batches at once, so that an update does not wait for them.
PRIORITY_BATCHES = 16
BOOL, FLOAT, INT = np.dtype(bool), np.dtype("float32"), np.dtype("int64")


@dataclass(frozen=True)
class Window:
    """What a sample is.

    Attributes:
        n_steps: Rewards are summed over up to this many steps, and "next" is the step after those.
        length: The steps to learn from, or 0 for single transitions. Windows start at multiples of it in an episode.
        burn_in: The steps before them, which only warm up the memory.
    """

    gamma: float
    n_steps: int = 1
    length: int = 0
    burn_in: int = 0


def observed_layout(spaces: Spaces) -> Layout:
    """Return the entries that a final observation has too. With one agent, a stack is stored as its newest frame."""
    layout: Layout = {p.key("state"): (p.shape, p.stored_dtype) for p in spaces.state}
    for group in spaces.groups:
        agents = group.agent_shape
        stack = (group.frame_stack,) if agents and group.frame_stack > 1 else ()
        for part in group.observation:
            layout[group.key("observation", part.name)] = ((*agents, *stack, *part.shape), part.stored_dtype)
        if group.masked:
            layout[group.key("action_mask")] = ((*agents, group.action.width), BOOL)
        if agents:
            layout[group.key("mask")] = ((*agents, 1), BOOL)
    return layout


def replay_layout(spaces: Spaces, memories: dict[Key, tuple[int, ...]]) -> Layout:
    """Return all entries of a row, given the keys and shapes of the recurrent states."""
    layout = observed_layout(spaces) | {key: (shape, FLOAT) for key, shape in memories.items()}
    for group in spaces.groups:
        agents = group.agent_shape
        layout[group.key("action")] = ((*agents, group.action.size), FLOAT if group.action.continuous else INT)
        layout[group.key("reward")] = ((*agents, 1), FLOAT)
        layout[group.key("continues")] = ((*agents, 1), BOOL)
        if memories:
            layout[group.key("is_init")] = ((*agents, 1), BOOL)
    return layout


class Replay:
    """Stores each observation once. TorchRL's buffer costs five to ten times as much to extend and sample.

    An episode of T steps takes T + 1 rows: the last holds only its final observation. So does the newest row of each
    env, which makes the write head look like a time limit to whatever reaches it. Row `time * num_envs + env` of
    `storage` belongs to `env`.

    Args:
        storage: Zeroed rows with the entries of `replay_layout`; a whole number of them for each env.
        prioritized: Whether to sample in proportion to what `set_priorities` is given.
    """

    def __init__(
        self, spaces: Spaces, storage: TensorDict, num_envs: int, window: Window, prioritized: bool = False
    ) -> None:
        self.groups, self.storage, self.num_envs, self.window = spaces.groups, storage, num_envs, window
        self.size, self._rows = len(storage), flatten(storage)
        self._observed = list(observed_layout(spaces))
        self._memories = [key for key in self._rows if key[-1].endswith("_state") and key not in self._observed]
        self._stack = 1 if spaces.multi_agent else spaces.groups[0].frame_stack
        self._device = self._rows[self._observed[0]].device
        # On the CPU, numpy's indexing has less overhead than torch's.
        self._views = as_arrays(self._rows) if self._device.type == "cpu" else {}
        self._envs = np.arange(num_envs)[:, None]
        self.filled = 0  # The number of leading rows that have been written to.
        self._heads = np.full(num_envs, -1)
        self._acted = np.zeros(self.size, bool)  # The row is a step, not a final observation.
        self._cut = np.zeros(self.size, bool)  # An agent ended here, so an n-step sum stops.
        self._starts = np.zeros(self.size, bool)  # A sample may start here.
        self._ages = np.zeros(self.size, np.int32)  # The step's number in its episode.
        self._tree = SumTree(self.size) if prioritized else None
        self._top_priority = 1.0
        self._unfetched: list[tuple[Tensor, Tensor]] = []  # The indices and priorities that are still on a device.
        # Starts this close after the head would look back at rows that have been overwritten.
        self._margin = np.arange(1, self._stack + window.burn_in + bool(window.length) + 1) - 1

    def _shift(self, rows: np.ndarray, steps: Any) -> np.ndarray:
        return (rows + steps * self.num_envs) % self.size

    def extend(self, rollout: TensorDict) -> None:
        """Add a rollout of `[envs, time]`."""
        flat: dict[Key, Any] = flatten(rollout)
        if self._views:
            flat = flags = as_arrays(flat)
        else:
            flags = as_arrays({key: values for key, values in flat.items() if key[-1] in FLAGS})
            flat = move(flat, self._device)
        is_init, time = flags["is_init",][..., 0], np.arange(rollout.shape[1])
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
        for group in self.groups:
            mask = flat["next", *group.key("mask")] if group.agents else ~flat["next", "terminated"]
            flat[group.key("reward")], flat[group.key("continues")] = flat["next", *group.key("reward")], mask
            if self._memories:
                final[group.key("is_init")] = mask & ~(flat[group.key("mask")] if group.agents else mask)
        for entries, where in ((final, after), ({key: flat[key] for key in self._rows}, rows)):
            storage: Any = self._views or self._rows
            index = where if self._views else send(where, self._device)
            for key, values in entries.items():
                storage[key][index] = values[:, :, -1] if self._stack > 1 and key[0] == "observation" else values

    def _anyone_ended(self, flat: Arrays) -> np.ndarray:
        ended = flat["next", "done"][..., 0]
        for group in self.groups:
            if group.agents:
                ended = ended | (flat["next", *group.key("done")] & flat[group.key("mask")]).any((2, 3))
        return ended

    def sample(
        self, count: int, rng: np.random.Generator, device: torch.device | str = "cpu", beta: float = 1.0
    ) -> TensorDict:
        """Return `count` transitions, `[count, ...]`, or windows, `[count, length, ...]`.

        Under "next" are the observation up to `n_steps` later, the discounted "reward" until then, and the "discount"
        for its value, which is 0 after a termination. A window also has "mask", false past its episode's end; "window",
        every step from the burn-in to the last next observation, with the states from before the first; and
        "steps_ahead", how much later each next observation is.

        With priorities there are "index", for `set_priorities`, and "weight", `(probability / smallest) ** -beta`.
        """
        starts = self._draw(count, rng)
        batch = self._windows(starts) if self.window.length else self._transitions(starts)[0]
        if self._tree is not None:
            priorities = self._tree.weights[starts]
            batch["index",] = torch.from_numpy(starts)
            batch["weight",] = torch.from_numpy((priorities / priorities.min()) ** -beta).float()
        return to_tensordict(move(batch, device), [count])

    def _draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if self._tree is not None:
            return self._tree.sample(count, rng)
        found: list[np.ndarray] = []
        while sum(map(len, found)) < count:
            draws = rng.random(2 * count * (self.window.length or 1))  # `integers` is slower to call.
            rows = (draws * self.filled).astype(np.int64)
            found.append(rows[self._starts[rows]])
        return (found[0] if len(found) == 1 else np.concatenate(found))[:count]

    def _gather(self, keys: list[Key], rows: np.ndarray) -> Tensors:
        if self._views:
            return {key: torch.from_numpy(self._views[key].take(rows, 0)) for key in keys}
        index = send(rows, self._device)
        return {key: self._rows[key][index] for key in keys}

    def _observations(self, rows: np.ndarray) -> Tensors:
        if self._stack == 1:
            return self._gather(self._observed, rows)
        back = np.minimum(np.arange(self._stack)[::-1], self._ages[rows][..., None])
        frames = [key for key in self._observed if key[0] == "observation"]
        others = [key for key in self._observed if key not in frames]
        return self._gather(frames, self._shift(rows[..., None], -back)) | self._gather(others, rows)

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
        outcome = self._observations(self._shift(last, 1)) | sums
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
        return send(values, self._device)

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
        """Replace the priorities of a batch's items. New steps get the highest seen so far."""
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
            "top_priority": self._top_priority,
            "unfetched": [(index.cpu(), priorities.cpu()) for index, priorities in self._unfetched],
        }

    def fits(self, state: State) -> bool:
        """Whether `state` is of a replay laid out like this one."""
        same = (state["size"], len(state["heads"])) == (self.size, self.num_envs)
        return same and state["rows"].keys() == self._rows.keys() and state["arrays"].keys() == self._arrays().keys()

    def load_state_dict(self, state: State) -> None:
        """Take back a saved replay. This one must be empty."""
        self._heads, self._top_priority = np.array(state["heads"]), state["top_priority"]
        self._unfetched = list(state.get("unfetched", ()))
        self.filled = filled = len(state["arrays"]["acted"])
        for key, rows in self._rows.items():
            rows[:filled] = state["rows"][key]
        for name, array in self._arrays().items():
            array[:filled] = state["arrays"][name].numpy()
        if self._tree is not None:
            self._tree.set(np.arange(filled), self._tree.weights[:filled].copy())
