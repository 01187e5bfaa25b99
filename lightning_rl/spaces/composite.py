"""Dict and Tuple actions, and the masks of any action."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from lightning_rl.errors import UsageError
from lightning_rl.spaces.array import Path, Space


@dataclass(frozen=True)
class Composite(Space):
    """A Dict or Tuple action, which the library handles as one flat vector.

    In the env's units the vector has its leaves in their own order, and `structured` takes it apart. In policy units
    the continuous elements come first, and then one index for each choice.

    Attributes:
        parts: Its entries, which may be `Composite` themselves. The last step of each one's path is its key.
    """

    parts: tuple[Space, ...] = ()

    @classmethod
    def join(cls, kind: Literal["dict", "tuple"], parts: Iterable[Space], path: Path = ()) -> "Composite":
        """Describe a Dict or a Tuple of `parts`."""
        parts = tuple(parts)
        low, high = _joined_bounds(parts)
        return cls(**asdict(Space.of(kind, low.shape, np.float64, low, high, path)), parts=parts)

    def with_leaves(self, change: Callable[[Space], Space]) -> "Composite":
        """Return the same structure with each leaf changed."""
        parts = (x.with_leaves(change) if isinstance(x, Composite) else change(x) for x in self.parts)
        return Composite.join("dict" if self.kind == "dict" else "tuple", parts, self.path)

    @cached_property
    def leaves(self) -> tuple[Space, ...]:
        return tuple(leaf for part in self.parts for leaf in part.leaves)

    @cached_property
    def continuous(self) -> bool:
        return all(leaf.continuous for leaf in self.leaves)

    @cached_property
    def reals(self) -> Space | None:
        low, high = _joined_bounds(leaf for leaf in self.leaves if leaf.continuous)
        return Space.box(low.shape, low, high) if len(low) else None

    @cached_property
    def choices(self) -> tuple[int, ...]:
        return tuple(count for leaf in self.leaves for count in leaf.choices)

    @cached_property
    def places(self) -> dict[Path, slice]:
        """Where each leaf lies in the vector in the env's units."""
        return _places(self.leaves)

    @cached_property
    def policy_places(self) -> dict[Path, slice]:
        """Where each leaf lies in the vector in policy units."""
        return _places(sorted(self.leaves, key=lambda leaf: not leaf.continuous))

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        each = (leaf.to_env(actions[..., self.policy_places[leaf.path]]) for leaf in self.leaves)
        return np.concatenate([x.reshape(*actions.shape[:-1], -1) for x in each], -1, dtype=self.dtype)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        joined = np.empty(actions.shape, self.policy_dtype)
        for leaf in self.leaves:
            own = actions[..., self.places[leaf.path]].reshape(actions.shape[:-1] + leaf.shape)
            joined[..., self.policy_places[leaf.path]] = leaf.from_env(own)
        return joined

    def restate(self, actions: np.ndarray, other: Space) -> np.ndarray:
        assert isinstance(other, Composite)
        given = other.to_env(actions)
        return self.from_env(np.concatenate([given[..., other.places[leaf.path]] for leaf in self.leaves], -1))

    def nest(self, leaves: Mapping[Path, Any]) -> Any:
        """Put a value for each leaf's path into the dicts and tuples of this space."""
        each = {x.path[-1]: x.nest(leaves) if isinstance(x, Composite) else leaves[x.path] for x in self.parts}
        return each if self.kind == "dict" else tuple(each.values())

    def split(self, actions: Any) -> dict[Path, Any]:
        found = {}
        for leaf in self.leaves:
            own = actions[..., self.places[leaf.path]].reshape(tuple(actions.shape[:-1]) + leaf.shape)
            if isinstance(own, np.ndarray):
                found[leaf.path] = own.astype(leaf.dtype)[() if leaf.kind == "discrete" else ...]
            else:
                import torch  # Not above, since logs are read without it.

                found[leaf.path] = own.to(getattr(torch, leaf.dtype))
        return found

    def structured(self, actions: Any) -> Any:
        return self.nest(self.split(actions))

    def one_by_one(self, actions: np.ndarray) -> np.ndarray:
        each = np.empty(actions.shape[:-1], object)
        flat = each.reshape(-1)
        leaves = self.split(actions.reshape(-1, self.size))
        # A choice is a number, and any other leaf is an array, even one with no axis.
        rest = {leaf.path: () if leaf.kind == "discrete" else (...,) for leaf in self.leaves}
        for row in range(len(flat)):
            flat[row] = self.nest({path: values[row, *rest[path]] for path, values in leaves.items()})
        return each

    def pick(self, observation: Any) -> np.ndarray:
        """Return raw actions as `[rows, size]`: one, a list of them, or one whose arrays have a leading axis."""
        if isinstance(observation, list) and observation and all(isinstance(x, Mapping | tuple) for x in observation):
            return np.concatenate([self.pick(row) for row in observation])
        try:
            each = [np.asarray(leaf.pick(observation), self.dtype).reshape(-1, leaf.size) for leaf in self.leaves]
            return np.concatenate(each, 1)
        except UsageError:
            raise
        except (KeyError, IndexError, TypeError, ValueError):
            raise UsageError(f"The actions must have the parts and shapes of {self}.") from None

    def mask_flags(self, mask: Any, source: str) -> np.ndarray:
        """Take a mask with the action's own structure, in which a part may be None or left out, or a flat one."""
        if isinstance(mask, tuple | list) and len(mask) == len(self.parts) and not all(map(np.isscalar, mask)):
            mask = {part.path[-1]: own for part, own in zip(self.parts, mask, strict=True)}
        if not isinstance(mask, Mapping):
            return super().mask_flags(mask, source)
        if unknown := mask.keys() - {part.path[-1] for part in self.parts}:
            raise UsageError(f"The action mask of {source} has {unknown.pop()!r}, which is no part of {self}.")
        return np.concatenate([x.mask_flags(mask.get(x.path[-1]), source) for x in self.parts if x.mask_size])

    def __str__(self) -> str:
        if self.kind == "tuple":
            return f"Tuple({', '.join(map(str, self.parts))})"
        return f"Dict({', '.join(f'{part.path[-1]}: {part}' for part in self.parts)})"


def from_leaves(leaves: Sequence[Space], path: Path = ()) -> Space:
    """Put arrays into the Dicts and Tuples that their paths describe. Keys that count from 0 stand for a Tuple."""
    if len(leaves[0].path) == len(path):
        return replace(leaves[0], path=path)
    branches: dict[str | int, list[Space]] = {}
    for leaf in leaves:
        branches.setdefault(leaf.path[len(path)], []).append(leaf)
    by_text = {str(key): branch for key, branch in branches.items()}
    if by_text.keys() == set(map(str, range(len(branches)))):
        return Composite.join("tuple", (from_leaves(by_text[str(x)], (*path, x)) for x in range(len(by_text))), path)
    return Composite.join("dict", (from_leaves(branch, (*path, key)) for key, branch in branches.items()), path)


def _joined_bounds(parts: Iterable[Space]) -> np.ndarray:
    return np.concatenate([np.zeros((2, 0)), *(part.bounds for part in parts)], 1)


def _places(leaves: Sequence[Space]) -> dict[Path, slice]:
    ends = accumulate(leaf.size for leaf in leaves)
    return {leaf.path: slice(end - leaf.size, end) for leaf, end in zip(leaves, ends, strict=True)}


def from_fields(fields: Mapping[str, Any]) -> Space:
    """Undo `dataclasses.asdict` for an action's space."""
    if "parts" not in fields:
        return Space(**fields)
    return Composite(**{**fields, "parts": tuple(map(from_fields, fields["parts"]))})


def mask_row(masks: Any, index: int | np.integer) -> Any:
    """Return one env's raw mask from those of a batch. A vector env's `info` has "_key" to say who gave "key"."""
    if isinstance(masks, Mapping):
        keys = [key for key in masks if not (str(key).startswith("_") and key[1:] in masks)]
        return {key: mask_row(masks[key], index) for key in keys if f"_{key}" not in masks or masks[f"_{key}"][index]}
    if isinstance(masks, tuple):
        return tuple(mask_row(part, index) for part in masks)
    return None if masks is None else masks[index]


def is_legal(space: Space, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return a flag for each action, `[..., size]` in policy units, under masks of `[..., mask_size]`.

    A choice with no legal value counts as having no mask.
    """
    legal = np.ones(actions.shape[:-1], bool)
    chosen = actions[..., space.size - len(space.choices) :].astype(np.int64)
    for column, (start, stop) in enumerate(pairwise(accumulate(space.choices, initial=0))):
        flags = masks[..., start:stop]
        legal &= np.take_along_axis(flags, chosen[..., column, None], -1)[..., 0] | ~flags.any(-1)
    return legal
