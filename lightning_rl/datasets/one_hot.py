"""Observations that hold the index of each category, and give its one-hot code for the rows that are asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.datasets.container import Parts, Trajectories
from lightning_rl.datasets.storage import by_blocks, join, on_disk, row_blocks

LARGEST_EXPANDED = 2**24  # In elements. Up to this the codes are expanded once, which makes batches quicker.


class OneHot:
    """Stands for a float32 array of `[rows, width]`. Only choosing rows, by index or `take`, does not build it whole.

    Args:
        codes: `[rows, elements]` numbers, and indices of categories.
        counts: For each element, the categories that it chooses among, or 0 if it is a number.
    """

    ndim = 2
    dtype = np.dtype(np.float32)

    def __init__(self, codes: np.ndarray, counts: Sequence[int]) -> None:
        self.codes = codes
        widths = np.maximum(counts, 1)
        self.shape = (len(codes), int(widths.sum()))
        self.size = math.prod(self.shape)
        self.nbytes = codes.nbytes
        self._starts = np.cumsum(widths) - widths
        self._is_category = np.array(counts) > 0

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

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def _expanded(self, codes: np.ndarray) -> np.ndarray:
        values = np.zeros((*codes.shape[:-1], self.shape[1]), np.float32)
        values[..., self._starts[~self._is_category]] = codes[..., ~self._is_category]
        np.put_along_axis(
            values, self._starts[self._is_category] + codes[..., self._is_category].astype(np.intp), 1, axis=-1
        )
        return values


def stored(array: Any) -> np.ndarray:
    """Return an array as it is held: a `OneHot` has one element for each column of categories."""
    return array.codes if isinstance(array, OneHot) else array


def with_one_hot(data: Trajectories) -> Trajectories:
    """Return episodes that were just read, whose observations hold the indices of categories, as networks see them."""

    def expanded(codes: np.ndarray, counts: list[int]) -> Any:
        array = OneHot(codes, counts)
        if array.size > LARGEST_EXPANDED:
            return array
        with on_disk(data.folder and data.folder.parent):
            return join(row_blocks(array))

    return _converted(data, expanded)


def with_codes(data: Trajectories) -> Trajectories:
    """Undo `with_one_hot`."""
    return _converted(data, _as_codes)


def _as_codes(array: Any, counts: list[int]) -> np.ndarray:
    """Return observations with one element for each column of categories, which holds the index."""
    if isinstance(array, OneHot):
        return array.codes
    widths = np.maximum(counts, 1)
    weights = np.concatenate([np.arange(count) if count else [1] for count in counts], dtype=np.float32)
    return by_blocks(lambda block: np.add.reduceat(block * weights, np.cumsum(widths) - widths, axis=1), array)


def _converted(data: Trajectories, convert: Callable[[Any, list[int]], Any]) -> Trajectories:
    names = data.observation_names or ()
    if data.categories.keys().isdisjoint(names):
        return data
    counts = np.repeat([len(data.categories.get(x, ())) for x in names], [data.widths[x] for x in names]).tolist()

    def each(parts: Parts) -> Parts:
        return {path: part if path else convert(part, counts) for path, part in parts.items()}

    return replace(data, observations=each(data.observations), jump_observations=each(data.jump_observations))
