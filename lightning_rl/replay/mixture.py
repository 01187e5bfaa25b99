"""Batches that take a fixed share from a log and the rest from a replay, as in RLPD (Ball et al., 2023)."""

import numpy as np
import torch
from torch import Tensor

from lightning_rl.replay.sampler import Sampler
from lightning_rl.tensors import Tensors, move


class Mixture(Sampler):
    """A batch starts with the items of `main`, and has its entries. Each sampler keeps its own priorities.

    Args:
        share: The share of each batch that comes from `added`. It is rounded so that each gives at least one item.
    """

    def __init__(self, main: Sampler, added: Sampler, share: float) -> None:
        self.main, self.added, self.share = main, added, share
        self.window, self.device = main.window, main.device

    def _from_main(self, count: int) -> int:
        return count - min(max(round(self.share * count), 1), count - 1)

    def draw(self, count: int, rng: np.random.Generator, beta: float = 1.0) -> Tensors:
        first = self._from_main(count)
        main = move(self.main.draw(first, rng, beta), self.device)
        added = move(self.added.draw(count - first, rng, beta), self.device)
        return {key: torch.cat([values, added[key]]) for key, values in main.items()}

    def set_priorities(self, index: Tensor, priorities: Tensor) -> None:
        first = self._from_main(len(index))
        self.main.set_priorities(index[:first], priorities[:first])
        self.added.set_priorities(index[first:], priorities[first:])
