"""Sampling in proportion to priorities. TorchRL's prioritised samplers need a C++ extension that may not load."""

import numpy as np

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
