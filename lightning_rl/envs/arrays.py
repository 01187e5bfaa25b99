"""The few operations on a batch of envs that differ between numpy arrays and tensors on a device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from lightning_rl.policy.graph import EnvUnits
from lightning_rl.spaces import Composite, Space
from lightning_rl.tensors import send

Array = Any  # A numpy array or a tensor. Their operators and indexing agree, but their types do not say so.


def as_numpy(values: Array) -> Array:
    """Return a tensor as a numpy array, and anything else as it is."""
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def as_index(indices: np.ndarray) -> int | np.ndarray:
    """Return what picks these rows for writing. numpy takes a number ten times as fast as an array of one."""
    return indices.item() if len(indices) == 1 else indices


class NumpyArrays:
    """For envs that live in numpy.

    Attributes:
        xp: The module that has the functions for these arrays.
    """

    xp: Any = np

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Make an array."""
        return np.zeros(shape, dtype)

    def of(self, values: Array) -> Array:
        """Return a numpy array or a tensor as an array of this kind."""
        return as_numpy(values)

    def rows(self, indices: np.ndarray, count: int) -> Array:
        """Return what `put` takes for these of `count` rows."""
        return as_index(indices)

    def put(self, array: Array, rows: Array, values: Array) -> None:
        """Copy `values`, an array or one number, into `array`: at `rows`, which may be flags over its leading axes."""
        array[rows] = values[rows] if isinstance(values, np.ndarray) else values

    def to_env(self, space: Space, actions: Array) -> Array:
        """Do as `Space.to_env` does."""
        return space.to_env(actions)


class TensorArrays(NumpyArrays):
    """For envs that live in tensors. No operation makes the host wait for the device."""

    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._units: dict[Space, EnvUnits] = {}

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        name = np.dtype(dtype).name
        name = "float32" if (name, self.device.type) == ("float64", "mps") else name
        return torch.zeros(shape, dtype=getattr(torch, name), device=self.device)

    def of(self, values: Array) -> Tensor:
        return values.detach().to(self.device) if isinstance(values, Tensor) else send(np.array(values), self.device)

    def rows(self, indices: np.ndarray, count: int) -> Tensor:
        chosen = np.zeros(count, bool)
        chosen[indices] = True
        return self.of(chosen)

    def put(self, array: Tensor, rows: Tensor, values: Array) -> None:
        rows = rows.view(*rows.shape, *[1] * (array.ndim - rows.ndim))
        if isinstance(values, Tensor):
            array.copy_(torch.where(rows, values.to(array.dtype), array))
        else:
            array.masked_fill_(rows, values)

    def to_env(self, space: Space, actions: Array) -> Tensor:
        if space not in self._units:
            self._units[space] = EnvUnits(space).to(self.device)
        sent = self._units[space](self.of(actions))
        return sent if isinstance(space, Composite) else sent.to(getattr(torch, space.dtype))
