"""Turning what a file or a user holds into checked numeric arrays."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_rl.datasets.container import PartPath, Unreadable
from lightning_rl.datasets.storage import block_rows, by_blocks, is_on_disk, join, row_blocks

_MAX_DEPTH = 16


def declared_size(value: object, depth: int = 0) -> int:
    """Return the bytes that `value` takes once it is loaded as arrays, without loading it."""
    if depth > _MAX_DEPTH:
        raise Unreadable(f"its containers are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return sum(declared_size(part, depth + 1) for part in value.values())
    if isinstance(value, list | tuple):
        return len(value) and len(value) * declared_size(value[0], depth + 1)
    if hasattr(value, "shape"):
        return math.prod(value.shape or ()) * getattr(getattr(value, "dtype", None), "itemsize", 8)
    return 8


def as_numbers(value: object, name: str) -> np.ndarray:
    """Return `value` as an array with a row for each step. Real numbers become float32."""
    if is_on_disk() and getattr(value, "shape", None) and getattr(value, "dtype", np.dtype("O")).kind in "biuf":
        return join(_converted(block, name) for block in row_blocks(value))
    return _converted(value, name)


def _converted(value: object, name: str) -> np.ndarray:
    try:
        # HDF5 converts as it reads, so a float64 copy never exists.
        array = np.asarray(value, np.float32 if getattr(getattr(value, "dtype", None), "kind", "") == "f" else None)
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except ValueError:
        raise Unreadable(f"the rows of {name} differ in length") from None
    if array.dtype.kind not in "biuf":
        raise Unreadable(f"{name} holds {'text' if array.dtype.kind in 'SU' else 'values that are not numbers'}")
    if array.ndim == 0:
        raise Unreadable(f"{name} is one number, not one row for each step")
    if 0 in array.shape[1:]:
        raise Unreadable(f"the rows of {name} are empty")
    dtype = np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
    return array.astype(dtype, copy=False)


def as_column(value: object, name: str) -> np.ndarray:
    """Return `[steps]` or `[steps, 1]` numbers as `[steps]`."""
    array = as_numbers(value, name)
    if array.size != len(array):
        raise Unreadable(f"{name} has shape {array.shape}, but needs one number for each step")
    return array.reshape(-1)


def as_vectors(source: Mapping[str, object], names: Sequence[str]) -> np.ndarray:
    """Return the one array that `names` names, or all of them side by side."""
    arrays = [as_numbers(source[name], repr(name)) for name in names]
    if len(arrays) == 1:
        return arrays[0]
    check_rows({repr(name): array for name, array in zip(names, arrays, strict=True)}, len(arrays[0]), repr(names[0]))
    return by_blocks(_side_by_side, *arrays)


def _side_by_side(*arrays: np.ndarray) -> np.ndarray:
    joined = np.concatenate([array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays], axis=1)
    return joined.astype(np.float32, copy=False) if joined.dtype.kind == "f" else joined


def as_parts(source: Mapping[str, object], names: Sequence[str]) -> dict[PartPath, np.ndarray]:
    """Return an observation's parts by their paths."""
    if len(names) > 1:
        return {(): as_vectors(source, names)}
    parts = {path: as_numbers(leaf, ".".join(map(str, (*names, *path)))) for path, leaf in leaves(source[names[0]])}
    if not parts:
        raise Unreadable(f"{names[0]!r} is empty")
    return parts


def as_mapping(value: object) -> object:
    """Key the parts of each tuple in a nested observation or action by their index."""
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    return {key: as_mapping(part) for key, part in value.items()} if isinstance(value, dict) else value


def count_rows(value: Any) -> int:
    """Return the rows of an array, or of the first one in a nested observation, without loading it."""
    first: Any = next((leaf for _, leaf in leaves(value)), [])
    return len(first) if isinstance(first, list | tuple) else (getattr(first, "shape", None) or (0,))[0]


def leaves(value: object, path: PartPath = ()) -> Iterator[tuple[PartPath, Any]]:
    """Yield the arrays of a nested observation, each with its path."""
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        if any(row.keys() != value[0].keys() for row in value):
            raise Unreadable("the observations differ in their keys")
        value = {key: [row[key] for row in value] for key in value[0]}
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from leaves(value[key], (*path, key))
    else:
        yield path, value


def check_rows(arrays: Mapping[str, np.ndarray], rows: int, reference: str) -> None:
    """Refuse arrays that do not have `rows` rows, as `reference` has."""
    for name, array in arrays.items():
        if len(array) != rows:
            raise Unreadable(f"{name} has {len(array)} rows, but {reference} has {rows}")


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the first row and a `[rows, size]` view of each stretch of about a million elements."""
    size, rows = math.prod(array.shape[1:]), block_rows(array)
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


def column_widths(source: Mapping[str, Any], names: Sequence[str]) -> dict[str, int]:
    """Return the numbers in a row of each of several arrays that are joined, without loading them."""
    if len(names) < 2:
        return {}
    return {name: _row_size(source[name]) for name in names}


def _row_size(value: Any) -> int:
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return int(np.size(next(iter(value))))
    return math.prod(value.shape[1:])


def extremes(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest value of each element of a row."""
    pairs = [(columns.min(axis=1), columns.max(axis=1)) for columns in (x.T.copy() for _, x in blocks(array))]
    return np.min([low for low, _ in pairs], axis=0), np.max([high for _, high in pairs], axis=0)
