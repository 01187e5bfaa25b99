"""Windows of consecutive steps, gathered a batch at a time."""

import numpy as np

from lightning_rl.datasets.actions import LoggedActions
from lightning_rl.datasets.container import MASK, Trajectories
from lightning_rl.datasets.fitting import logged_shape
from lightning_rl.datasets.selection import require_episodes, require_order
from lightning_rl.spaces import Group

WindowArrays = dict[tuple[str, ...], np.ndarray]


class Windows:
    """The windows of some episodes: one ending at each step, so episodes are weighted by their length.

    A window is what a policy has seen when it acts at that step. Before an episode's start it is padded on the left,
    where `mask` is false and the other entries repeat the episode's first step.
    """

    def __init__(self, data: Trajectories, episodes: np.ndarray, group: Group, length: int, returns: bool) -> None:
        if returns:
            require_episodes(data, "learning from returns")
        if length > 1:
            require_order(data, "a policy with memory or a context_length")
        self.data = data
        self.group = group
        self.returns = returns
        self._actions = LoggedActions(data, group.action)
        self._starts = data.starts[episodes]
        self._lengths = data.lengths[episodes]
        self._ends = np.cumsum(self._lengths)
        self._offsets = np.arange(1 - length, 1)

    def __len__(self) -> int:
        return int(self._lengths.sum())

    def sample(self, count: int, generator: np.random.Generator) -> WindowArrays:
        """Draw `count` windows uniformly, with replacement."""
        return self[generator.integers(len(self), size=count)]

    def __getitem__(self, indices: np.ndarray) -> WindowArrays:
        """Return `[len(indices), length, ...]` arrays. Actions are in policy units, and returns-to-go are raw."""
        episode = np.searchsorted(self._ends, indices, side="right")
        timestep = (indices - self._ends[episode] + self._lengths[episode])[:, None] + self._offsets
        mask = timestep[..., None] >= 0
        timestep = np.maximum(timestep, 0)
        rows = self._starts[episode][:, None] + timestep
        window: WindowArrays = {("mask",): mask, ("timestep",): timestep[..., None], ("action",): self._actions[rows]}
        for part in self.group.observation:
            values = (
                self.data.observations[part.path]
                .take(rows, axis=0)
                .reshape(rows.shape + logged_shape(self.group, part))
            )
            window[self.group.key("observation", part.name)] = values.astype(part.stored_dtype, copy=False)
        if self.group.masked and self.data.checked and self.data.masks is not None:
            window[MASK] = self.data.masks.take(rows, axis=0).reshape(*rows.shape, -1) != 0
        if self.returns:
            window["return_to_go",] = self.data.returns_to_go.take(rows)[..., None]
        return window
