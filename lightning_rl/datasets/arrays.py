"""Turning what a file or a user holds into checked numeric arrays, actions with parts among them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_rl.datasets.columns import Roles, element_name, listed
from lightning_rl.datasets.container import ActionParts, PartPath, Unreadable, dotted
from lightning_rl.datasets.storage import by_blocks, is_on_disk, join, row_blocks

_MAX_DEPTH = 16


def declared_size(value: object, depth: int = 0) -> int:
    """Return the bytes that `value` takes once it is loaded as arrays, without loading it."""
    if depth > _MAX_DEPTH:
        raise Unreadable(f"its containers are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return sum(declared_size(part, depth + 1) for part in value.values())
    if isinstance(value, list | tuple):
        return len(value) * declared_size(value[0], depth + 1) if value else 0
    if hasattr(value, "shape"):
        return math.prod(value.shape or ()) * getattr(getattr(value, "dtype", None), "itemsize", 8)
    return 8


def as_numbers(value: object, name: str) -> np.ndarray:
    """Return `value` as an array with a row for each step. Real numbers become float32."""
    if is_on_disk() and has_rows_of(value, "biuf"):
        return join(_converted(block, name) for block in row_blocks(value))
    return _converted(value, name)


def has_rows_of(value: Any, kinds: str) -> bool:
    """Whether this is any library's array with rows, whose type is of one of those kinds of numpy's."""
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return kind in kinds and bool(getattr(value, "shape", None))


def _converted(value: object, name: str) -> np.ndarray:
    try:
        # HDF5 converts as it reads, so a float64 copy never exists.
        array = np.asarray(value, np.float32 if has_rows_of(value, "f") else None)
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except ValueError:
        raise Unreadable(f"the rows of {name} differ in length") from None
    if array.dtype.kind in "SU":
        raise Unreadable(f"{name} holds text")
    if array.dtype.kind not in "biuf":
        raise Unreadable(f"{name} holds values that are not numbers")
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
    parts = {path: as_numbers(leaf, dotted(*names, *path)) for path, leaf in leaves(source[names[0]])}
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


def column_widths(source: Mapping[str, Any], roles: Roles) -> dict[str, int]:
    """Return the numbers in a row of each array that is joined with others, without loading them."""
    joined = [names for names in (roles["observations"], roles["actions"]) if len(names) > 1]
    return {name: _row_size(source[name]) for names in joined for name in names}


def _row_size(value: Any) -> int:
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return int(np.size(next(iter(value))))
    return math.prod(value.shape[1:])


def nested_actions(source: Mapping[str, object], roles: Roles) -> object:
    """Return a source's actions as a mapping if they have parts, be they given part by part or step by step."""
    value = source[roles["actions"][0]]
    if getattr(value, "dtype", None) == np.dtype(object) and isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, tuple) and value and all(hasattr(x, "shape") or isinstance(x, Mapping | tuple) for x in value):
        rows = count_rows(source[roles["observations"][0]])
        if len(value) not in (rows, rows - 1) and count_rows(as_mapping(value)) in (rows, rows - 1):
            return as_mapping(value)
    if isinstance(value, list | tuple) and value and has_parts(value[0]):
        return _by_part([by_key(row) for row in value])
    return as_mapping(value) if isinstance(value, dict) else value


def has_parts(action: object) -> bool:
    """Whether one step's action is more than an array. Some formats have a list for a tuple, so its shapes decide."""
    if not isinstance(action, tuple | list):
        return isinstance(action, Mapping)
    return any(map(has_parts, action)) or len({np.asarray(part, object).shape for part in action}) > 1


def by_key(action: Any) -> Any:
    """Return one step's action with a dict for each of its Dicts and Tuples."""
    if has_parts(action) or (isinstance(action, tuple) and not all(map(np.isscalar, action))):
        pairs = action.items() if isinstance(action, Mapping) else enumerate(action)
        return {key: by_key(part) for key, part in pairs}
    return action.item() if getattr(action, "shape", None) == () else action


def _by_part(rows: list[Any]) -> object:
    if not isinstance(rows[0], Mapping):
        return rows
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise Unreadable("the actions differ in their parts")
    return {key: _by_part([row[key] for row in rows]) for key in rows[0]}


def as_actions(source: Mapping[str, object], roles: Roles) -> tuple[np.ndarray, ActionParts]:
    """Return a source's actions with a row for each step, and their parts if they have any."""
    names = roles["actions"]
    value = nested_actions(source, roles) if len(names) == 1 else None
    if not isinstance(value, Mapping):
        return as_vectors(source, names), {}
    named = {path: repr(dotted(*names, *path)) for path, _ in leaves(value)}
    parts = {path: as_numbers(leaf, named[path]) for path, leaf in leaves(value)}
    if not parts:
        raise Unreadable(f"{names[0]!r} is empty")
    first = next(iter(parts))
    check_rows({named[path]: part for path, part in parts.items()}, len(parts[first]), named[first])
    flat = {named[path]: part.reshape(len(part), math.prod(part.shape[1:])) for path, part in parts.items()}
    return as_vectors(flat, list(flat)), {path: (x.shape[1:], x.dtype.kind != "f") for path, x in parts.items()}


def describe_actions(parts: ActionParts) -> str:
    """Write the parts of logged actions, for a message."""
    each = [f"{dotted(*path)} of shape {shape}" for path, (shape, _) in parts.items()]
    return f"actions with {', '.join(each)}" if each else "actions in one array"


class Precision:
    """Keeps the range of each number and of each element of a vector, as the source has them."""

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, name: str, values: Any) -> None:
        """Take in more rows."""
        if not hasattr(values, "dtype") or values.dtype == object:
            values = np.array(list(values))
        may_lose_digits = values.dtype.kind in "iuf" and values.dtype.itemsize >= 4 and values.dtype.name != "float32"
        if not may_lose_digits or len(values.shape) > 2:
            return
        for block in filter(len, row_blocks(values)):
            low = np.fmin.reduce(block).astype(np.float64)
            high = np.fmax.reduce(block).astype(np.float64)
            lowest, highest = self._ranges.get(name, (low, high))
            self._ranges[name] = np.fmin(low, lowest), np.fmax(high, highest)

    def add_source(self, source: Mapping[str, object], roles: Roles) -> None:
        """Take in the observations and actions of a source whose shapes have been checked."""
        values = {name: source[name] for name in (*roles["observations"], *roles["actions"])}
        for name, value in (values | {roles["actions"][0]: nested_actions(source, roles)}).items():
            for path, leaf in leaves(value):
                self.add(dotted(name, *path), leaf)

    @property
    def notes(self) -> Sequence[str]:
        """A warning about those that fewer than a hundred 32-bit numbers span."""
        coarse = []
        for name, (low, high) in self._ranges.items():
            with np.errstate(invalid="ignore"):
                step = np.finfo(np.float32).eps * np.maximum(-low, high)
                span = high - low
            lost = np.flatnonzero((step / 1e4 < span) & (span < 100 * step))  # Less is the rounding of a constant.
            coarse += [element_name(name, element, low.size) for element in lost.tolist()]
        if not coarse:
            return []
        return [
            f"These columns vary too little for their size, and 32-bit numbers lose that: {listed(coarse)}. "
            "Subtract a constant from each, here and where the policy is used."
        ]
