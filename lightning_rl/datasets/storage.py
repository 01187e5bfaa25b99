"""Building and scanning arrays a block at a time, in memory or, for a large source, in memory-mapped files."""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import numpy as np

BLOCK_ELEMENTS = 2**20

_folder: ContextVar[Path | None] = ContextVar("folder", default=None)


@contextmanager
def on_disk(folder: Path | None) -> Iterator[None]:
    """Within this, a `Growing` array lies in a nameless file in `folder`. With None it lies in memory."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def is_on_disk() -> bool:
    """Whether arrays are now built in files."""
    return _folder.get() is not None


class ReadsBlocks(ABC):
    """An array in a file that cannot be sliced, but gives its rows in order."""

    @abstractmethod
    def read_blocks(self, rows: int) -> Iterator[np.ndarray]:
        """Yield so many rows at a time."""


class Growing:
    """An array to which rows are added. Blocks of different types give their common one, and reals are not widened."""

    def __init__(self) -> None:
        self.rows = 0
        self.nbytes = 0
        self._folder = _folder.get()
        self._blocks = list[np.ndarray]()
        self._file: IO[bytes] | None = None
        self._empty = np.zeros(0)

    def add(self, block: np.ndarray) -> None:
        """Append rows."""
        if not self.rows:
            self._empty = np.empty((0, *block.shape[1:]), block.dtype)
        elif block.dtype != self._empty.dtype:
            types = (self._empty.dtype, block.dtype)
            common = np.dtype(np.float32) if np.float32 in types else np.result_type(*types)
            if common != self._empty.dtype:
                for earlier in row_blocks(self.finish()):
                    self.add(earlier.astype(common))
            block = block.astype(common, copy=False)
        self.rows = self.rows + len(block)
        self.nbytes = self.nbytes + block.nbytes
        if self._folder is None:
            self._blocks.append(block)
        elif block.size:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.write(np.ascontiguousarray(block).data)

    def finish(self) -> np.ndarray:
        """Return the array, and start again with no rows."""
        end = self.rows
        shape = (self.rows, *self._empty.shape[1:])
        file = self._file
        self._file = None
        self.rows = 0
        self.nbytes = 0
        if file is not None:
            with file:
                file.flush()
                return np.asarray(np.memmap(file, self._empty.dtype, "r", shape=shape))
        if len(self._blocks) == 1:
            return self._blocks.pop()
        joined = np.empty(shape, self._empty.dtype)
        while self._blocks:  # Memory is freed as the copy grows.
            block = self._blocks.pop()
            joined[end - len(block) : end] = block
            end -= len(block)
        return joined


def join(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Lay blocks of rows end to end."""
    array = Growing()
    for block in blocks:
        array.add(block)
    return array.finish()


def block_rows(array: Any) -> int:
    """Return how many of an array's rows make a block."""
    return max(1, BLOCK_ELEMENTS // max(1, math.prod(array.shape[1:])))


def row_blocks(array: Any) -> Iterator[np.ndarray]:
    """Yield the rows of an array, which may lie in a file, a block at a time. There is always a first block."""
    rows = block_rows(array)
    if isinstance(array, ReadsBlocks):
        yield from array.read_blocks(rows)
    else:
        yield from (np.asarray(array[start : start + rows]) for start in range(0, len(array) or 1, rows))


def by_blocks(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Apply a function of rows to arrays of equal length, with no temporary array larger than a block."""
    rows = min(map(block_rows, arrays))
    return join(function(*(array[at : at + rows] for array in arrays)) for at in range(0, len(arrays[0]) or 1, rows))


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return those rows of an array."""
    size = block_rows(array)
    return join(array[rows[start : start + size]] for start in range(0, len(rows) or 1, size))


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the first row and a `[rows, size]` view of each stretch of about a million elements."""
    size = math.prod(array.shape[1:])
    rows = block_rows(array)
    for start in range(0, len(array), rows):
        yield start, array[start : start + rows].reshape(-1, size)


def row_hashes(*arrays: np.ndarray, elements: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return a number for each row of some arrays, which is the same where those `elements` of the rows are."""
    hashes = np.zeros(len(arrays[0]), np.uint64)
    for seed, array in enumerate(arrays):
        for start, block in blocks(array):
            bits = (block[:, elements].astype(np.float32) + np.float32(0)).view(np.uint32)  # The sum turns -0 into 0.
            factors = np.random.default_rng(seed).integers(2**64, size=bits.shape[1], dtype=np.uint64)
            hashes[start : start + len(block)] += (bits * factors).sum(axis=1)
    return hashes


def extremes(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest value of each element of a row."""
    pairs = [(columns.min(axis=1), columns.max(axis=1)) for columns in (x.T.copy() for _, x in blocks(array))]
    return np.min([low for low, _ in pairs], axis=0), np.max([high for _, high in pairs], axis=0)
