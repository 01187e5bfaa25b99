"""Observations that hold the index of each word, and give its one-hot code for the rows that are asked for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from lightning_rl.datasets.container import Parts, Trajectories


class OneHot(NDArrayOperatorsMixin):
    """Stands for a float32 array of `[rows, width]`. Only choosing rows, by index or `take`, does not build it whole.

    Args:
        codes: `[rows, elements]` numbers, and indices of words.
        counts: For each element, the words that it chooses among, or 0 if it is a number.
    """

    ndim = 2
    dtype = np.dtype(np.float32)

    def __init__(self, codes: np.ndarray, counts: Sequence[int]) -> None:
        self.codes = codes
        widths = np.maximum(counts, 1)
        self.shape = (len(codes), int(widths.sum()))
        self.size = math.prod(self.shape)
        self.base = codes.base
        self.nbytes = codes.nbytes
        self._starts = np.cumsum(widths) - widths
        self._is_word = np.array(counts) > 0

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> np.ndarray:
        if not isinstance(index, tuple):
            return self._expanded(self.codes[index])
        return np.asarray(self)[index]

    def take(self, rows: np.ndarray, axis: int | None = None) -> np.ndarray:
        """As an array's."""
        return self[np.asarray(rows)] if axis == 0 else np.asarray(self).take(rows, axis)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._expanded(self.codes), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def _expanded(self, codes: np.ndarray) -> np.ndarray:
        values = np.zeros((*codes.shape[:-1], self.shape[1]), np.float32)
        values[..., self._starts[~self._is_word]] = codes[..., ~self._is_word]
        np.put_along_axis(values, self._starts[self._is_word] + codes[..., self._is_word].astype(np.intp), 1, axis=-1)
        return values


def stored(array: Any) -> np.ndarray:
    """Return an array as it is held, with one element for each column of words."""
    return array.codes if isinstance(array, OneHot) else array


def with_one_hot(data: Trajectories) -> Trajectories:
    """Return episodes that were just read, whose observations hold the indices of words, as networks see them."""
    names = data.observation_names or ()
    if data.categories.keys().isdisjoint(names):
        return data
    counts = np.repeat([len(data.categories.get(x, ())) for x in names], [data.widths[x] for x in names]).tolist()

    def wrapped(parts: Parts) -> dict[Any, Any]:
        return {path: part if path else OneHot(part, counts) for path, part in parts.items()}

    return replace(data, observations=wrapped(data.observations), jump_observations=wrapped(data.jump_observations))


def with_codes(data: Trajectories) -> Trajectories:
    """Undo `with_one_hot`."""
    observations = {path: stored(part) for path, part in data.observations.items()}
    jump_observations = {path: stored(part) for path, part in data.jump_observations.items()}
    return replace(data, observations=observations, jump_observations=jump_observations)
