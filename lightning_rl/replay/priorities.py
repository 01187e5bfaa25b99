"""Drawing rows in proportion to their priorities."""

import numpy as np

from lightning_rl.replay.arrays import SharedArray, array_module
from lightning_rl.tensors import Array

# The children of each node of a `SumTree`.
FAN_OUT = 32


class _Level:
    sums = SharedArray()

    def __init__(self, parents: int) -> None:
        self.sums = np.zeros(parents * FAN_OUT)

    def children_of(self, parents: Array) -> Array:
        return self.sums.reshape(-1, FAN_OUT)[parents]


class SumTree:
    """A weight for each of `size` items. The tree is wide, so a million items take four vectorised steps.

    Sums are taken anew at each change, so rounding errors do not build up.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[_Level] = []
        while size > 1 or not self._levels:
            size = -(-size // FAN_OUT)
            self._levels.append(_Level(size))

    @property
    def depth(self) -> int:
        """The random numbers that it takes to draw one item."""
        return len(self._levels)

    @property
    def weights(self) -> Array:
        """Each item's weight, and then some zeros."""
        return self._levels[0].sums

    def set(self, items: Array, weights: Array) -> None:
        """Replace some weights."""
        self.weights[items] = weights
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            items = items // FAN_OUT
            above.sums[items] = level.children_of(items).sum(1)

    def set_first(self, weights: np.ndarray) -> None:
        """Replace the weights of the leading items, which may be millions."""
        self.weights[: len(weights)] = weights
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            parents = level.sums.reshape(-1, FAN_OUT).sum(1)
            above.sums[: len(parents)] = parents

    def items_at(self, points: Array) -> Array:
        """Turn `[depth, count]` uniform numbers in [0, 1) into items. One of weight 0 is never drawn."""
        xp = array_module()
        items = xp.zeros(points.shape[1], dtype=xp.int64)
        for level, shares in zip(reversed(self._levels), points, strict=True):
            sums = level.children_of(items).cumsum(1)
            passed = sums <= shares[:, None] * (1 - 1e-12) * sums[:, -1:]
            items = items * FAN_OUT + passed.sum(1)
        return items
