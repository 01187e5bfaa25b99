"""Bookkeeping that is written once, and runs in numpy or is traced as tensors.

On a few numbers numpy is several times as quick as torch, but only torch can be traced. So the samplers keep to the
operations that both have, under the same names.
"""

from typing import Any

import numpy as np
import torch

from lightning_rl.networks.modes import TRACING
from lightning_rl.tensors import Array


def array_module() -> Any:
    """Return torch while a graph is traced, and otherwise numpy."""
    return torch if TRACING.get() else np


class SharedArray:
    """An attribute that is given an array once. While a graph is traced it is a tensor with the same memory."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, owner: object, array: np.ndarray) -> None:
        vars(owner)[self._name] = (array, torch.from_numpy(array))

    def __get__(self, owner: object, kind: type) -> Array:
        return self if owner is None else vars(owner)[self._name][TRACING.get()]


def running_maximum(values: Array) -> Array:
    """Return the largest value so far along the second axis."""
    return values.cummax(1).values if TRACING.get() else np.maximum.accumulate(values, 1)
