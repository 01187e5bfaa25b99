"""Turning what a file or a user holds into checked numeric arrays, actions with parts among them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_rl.datasets.columns import ALIASES, Roles, listed, plain
from lightning_rl.datasets.container import ActionParts, PartPath, Trajectories, Unreadable
from lightning_rl.datasets.storage import block_rows, by_blocks, is_on_disk, join, row_blocks
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Composite, Space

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
    if len(names) > 1 or not isinstance(value := nested_actions(source, roles), Mapping):
        return as_vectors(source, names), {}
    named = {path: repr(".".join(map(str, (*names, *path)))) for path, _ in leaves(value)}
    parts = {path: as_numbers(leaf, named[path]) for path, leaf in leaves(value)}
    if not parts:
        raise Unreadable(f"{names[0]!r} is empty")
    first = next(iter(parts))
    check_rows({named[path]: part for path, part in parts.items()}, len(parts[first]), named[first])
    flat = {named[path]: part.reshape(len(part), math.prod(part.shape[1:])) for path, part in parts.items()}
    return as_vectors(flat, list(flat)), {path: (x.shape[1:], x.dtype.kind != "f") for path, x in parts.items()}


def describe_actions(parts: ActionParts) -> str:
    """Write the parts of logged actions, for a message."""
    each = [f"{'.'.join(map(str, path))} of shape {shape}" for path, (shape, _) in parts.items()]
    return f"actions with {', '.join(each)}" if each else "actions in one array"


def _names(path: tuple[str | int, ...]) -> tuple[str, ...]:
    return tuple(map(str, path))  # Some formats have only text as keys.


def find_elements(data: Trajectories, space: Space, owner: str = "the model") -> np.ndarray | None:
    """Return where each element of a Dict or Tuple action lies in a row of the log, or None if names do not tell."""
    if data.action_parts:
        return _find_parts(data, space, owner)
    if not isinstance(space, Composite) or not (names := data.action_names):
        return None
    matches = [_part_of(name, space) for name in names]
    if len(known := [match for match in matches if match is not None]) < len(names):
        return None
    parts = [part for part, _ in known]
    widths = [data.widths.get(x, y.size if parts.count(y) == 1 else 1) for x, y in zip(names, parts, strict=True)]
    order = _in_order(widths, [(space.places[part.leaves[0].path].start, index) for part, index in known])
    filled = all(sum(x for x, own in zip(widths, parts, strict=True) if own is part) == part.size for part in parts)
    return order if filled and len(order) == space.size == data.actions[0].size else None


def _part_of(column: str, space: Composite) -> tuple[Space, int] | None:
    """Return the part that a column is named after, as "gear", "action.gear" and "action_gear_2" are, and its index."""
    words = re.findall(r"[^\W\d_]+|\d+", column.casefold())
    cuts = [words, words[1:]] if words and words[0] in ALIASES["actions"] else [words]
    names = [("".join(cut), -1) for cut in cuts]
    names += [("".join(cut[:-1]), int(cut[-1])) for cut in cuts if cut and cut[-1].isdecimal()]
    every = {plain(part.name): part for part in _descendants(space)}
    return next(((every[name], number) for name, number in names if name in every), None)


def _descendants(space: Space) -> list[Space]:
    parts = space.parts if isinstance(space, Composite) else ()
    return [each for part in parts for each in (part, *_descendants(part))]


def _find_parts(data: Trajectories, space: Space, owner: str) -> np.ndarray:
    sizes = {_names(path): math.prod(shape) for path, (shape, _) in data.action_parts.items()}
    every = {_names(part.path): part for part in _descendants(space)}  # One array may hold all of a Tuple.
    parts = [every[name] for name, size in sizes.items() if name in every and every[name].size == size]
    if not isinstance(space, Composite) or len(parts) < len(sizes) or sum(sizes.values()) != space.size:
        raise UsageError(f"{data.source}: it has {describe_actions(data.action_parts)}, but {owner} has {space}.")
    return _in_order([*sizes.values()], [(space.places[part.leaves[0].path].start, 0) for part in parts])


def _in_order(widths: list[int], ranks: list[tuple[int, int]]) -> np.ndarray:
    """Return the places of some blocks that lie side by side, with the blocks sorted by their ranks."""
    blocks = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
    return np.concatenate([blocks[index] for index in sorted(range(len(blocks)), key=ranks.__getitem__)])


def positional_note(data: Trajectories, space: Space, owner: str) -> list[str]:
    """Say how flat actions are taken apart, where only their order decides that."""
    if find_elements(data, space, owner) is not None or len(space.leaves) == 1:
        return []
    return [f"Its actions are taken to have these parts side by side: {listed([x.name for x in space.leaves], 100)}."]


class LoggedActions:
    """A log's actions as those of a space."""

    def __init__(self, data: Trajectories, space: Space) -> None:
        self.data, self.space, self._order = data, space, find_elements(data, space)

    def in_env_units(self, rows: np.ndarray) -> np.ndarray:
        """Return the actions of some rows as `[*rows.shape, size]`."""
        actions = self.data.actions.take(rows, axis=0).reshape(*rows.shape, self.space.size)
        return actions if self._order is None else actions[..., self._order]

    def of_leaf(self, leaf: Space) -> np.ndarray:
        """Return one array of the space at every step, as `[steps, ...]`."""
        if not isinstance(self.space, Composite):
            return self.data.actions
        place = self.space.places[leaf.path]
        return self.data.actions.reshape(self.data.steps, -1)[:, place if self._order is None else self._order[place]]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return the actions of some rows in policy units."""
        actions = self.in_env_units(rows)
        if self.space.reals is not None:  # An env clips what it is sent, so the clipped action had the logged effect.
            actions = np.clip(actions, *self.space.bounds)
        return self.space.from_env(actions.reshape(rows.shape + self.space.shape))


class Precision:
    """Keeps the range of each number and of each element of a vector, as the source has them."""

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, name: str, values: Any) -> None:
        """Take in more rows."""
        values = values if hasattr(values, "dtype") and values.dtype != object else np.array(list(values))
        if values.dtype.kind not in "iuf" or values.dtype.name == "float32" or len(values.shape) > 2:
            return
        for block in filter(len, row_blocks(values)) if values.dtype.itemsize >= 4 else ():
            low, high = np.fmin.reduce(block).astype(np.float64), np.fmax.reduce(block).astype(np.float64)
            lowest, highest = self._ranges.get(name, (low, high))
            self._ranges[name] = np.fmin(low, lowest), np.fmax(high, highest)

    def add_source(self, source: Mapping[str, object], roles: Roles) -> None:
        """Take in the observations and actions of a source whose shapes have been checked."""
        values = {name: source[name] for name in (*roles["observations"], *roles["actions"])}
        for name, value in (values | {roles["actions"][0]: nested_actions(source, roles)}).items():
            for path, leaf in leaves(value):
                self.add(".".join(map(str, (name, *path))), leaf)

    @property
    def notes(self) -> Sequence[str]:
        """A warning about those that fewer than a hundred 32-bit numbers span."""
        coarse = []
        for name, (low, high) in self._ranges.items():
            with np.errstate(invalid="ignore"):
                step, span = np.finfo(np.float32).eps * np.maximum(-low, high), high - low
            lost = np.flatnonzero((step / 1e4 < span) & (span < 100 * step))  # Less is the rounding of a constant.
            coarse += [name + f"[{element}]" * (low.size > 1) for element in lost]
        note = (
            f"These columns vary too little for their size, and 32-bit numbers lose that: {listed(coarse)}. "
            "Subtract a constant from each, here and where the policy is used."
        )
        return [note] * bool(coarse)
