"""The processes that train one model together."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. The default is a process on its own, where nothing is sent.

    Every rank must make the same calls in the same order, so any branch before one has to be agreed on.
    """

    rank: int = 0
    size: int = 1
    device: str = "cpu"

    def sum(self, values: Tensor) -> Tensor:
        """Add `values` over the ranks."""
        if self.size == 1:
            return values
        total = values.detach().to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(values.device)

    def total(self, count: int) -> int:
        """Add a whole number over the ranks."""
        return count if self.size == 1 else int(self.sum(torch.tensor(count)))

    def mean(self, value: Tensor) -> Tensor:
        """Average `value` over the ranks."""
        return self.sum(value) / self.size

    def stack(self, values: Tensor) -> Tensor:
        """Return every rank's `values` along a new first axis."""
        if self.size == 1:
            return values[None]
        every = values.new_zeros(self.size, *values.shape)
        every[self.rank] = values
        return self.sum(every)

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values
