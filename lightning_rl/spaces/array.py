"""One array of an observation or an action."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lightning_rl.errors import UsageError
from lightning_rl.labelled import by_name, in_categories, word_key

Kind = Literal["box", "discrete", "multi_discrete", "multi_binary", "dict", "tuple"]
Path = tuple[str | int, ...]

# Envs write "no bound" as infinity or as the largest float.
UNBOUNDED = 1e15


@dataclass(frozen=True)
class Space:
    """One array: an action, or one part of an observation.

    Inside the library an action is a flat vector. A continuous one is in policy units, where -1 and 1 stand for the
    bounds; a discrete one holds one index from 0 for each choice. `to_env` and `from_env` convert.

    Attributes:
        low: The smallest value of each element, flattened, or one value for all. A discrete space's `start`.
        high: The largest value, included.
        path: The keys and indices that lead to this part in a Dict or Tuple observation.
        columns: The names of the table's columns that it was read from, in their order.
        categories: Those of each column that has them. In an observation a category is a one-hot code, and in an
            action it is an index.
        guessed_order: Those columns whose categories nobody put in order, or None if that was not recorded.
        whole: The elements of a Box of floats that take only whole numbers.
        deciles: For a Box whose bounds are those of a log's actions, a row for each of their nine deciles.
    """

    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    path: Path = ()
    columns: tuple[str, ...] = field(default=(), compare=False)
    categories: tuple[tuple[str, tuple[str, ...]], ...] = field(default=(), compare=False)
    guessed_order: tuple[str, ...] | None = field(default=None, compare=False)
    whole: tuple[int, ...] = ()
    deciles: tuple[tuple[float, ...], ...] = field(default=(), compare=False)

    @classmethod
    def of(
        cls,
        kind: Kind,
        shape: Iterable[int],
        dtype: DTypeLike,
        low: ArrayLike,
        high: ArrayLike,
        path: Path = (),
    ) -> "Space":
        """Describe a space from numpy values."""
        sizes = tuple(int(size) for size in shape)

        def plain(bound: ArrayLike) -> tuple[float, ...]:
            values = np.broadcast_to(np.asarray(bound, np.float64), sizes).ravel()
            return tuple((values[:1] if (values == values[:1]).all() else values).tolist())

        return cls(kind, sizes, np.dtype(dtype).name, plain(low), plain(high), path)

    @classmethod
    def box(
        cls,
        shape: tuple[int, ...],
        low: ArrayLike = -math.inf,
        high: ArrayLike = math.inf,
        dtype: DTypeLike = "float32",
    ) -> "Space":
        """Describe an array of real numbers."""
        return cls.of("box", shape, dtype, low, high)

    @classmethod
    def discrete(cls, n: int, start: int = 0) -> "Space":
        """Describe a choice of one in `n`."""
        return cls.of("discrete", (), "int64", start, start + n - 1)

    @cached_property
    def name(self) -> str:
        """The part's key under "observation" in a TensorDict; empty if the observation is this one array."""
        return ".".join(map(str, self.path))

    def key(self, root: str) -> tuple[str, ...]:
        """Return this part's TensorDict key, under "observation" or "state"."""
        return join_key(root, self.name)

    @cached_property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @cached_property
    def continuous(self) -> bool:
        """Whether this is a Box, or has nothing else."""
        return self.kind == "box"

    @property
    def leaves(self) -> tuple["Space", ...]:
        """The arrays that it consists of."""
        return (self,)

    @property
    def reals(self) -> "Space | None":
        """The continuous elements of an action, which come first in policy units."""
        return self if self.continuous else None

    @cached_property
    def mixed(self) -> bool:
        """Whether an action has both continuous elements and choices."""
        return self.reals is not None and not self.continuous

    @property
    def policy_dtype(self) -> np.dtype:
        """The type of an action in policy units."""
        return np.dtype("int64" if self.reals is None else "float32")

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest values, each `[size]`."""
        return np.resize(self.low, self.size), np.resize(self.high, self.size)

    @cached_property
    def finite(self) -> np.ndarray:
        """Which elements have both bounds, `[size]`."""
        low, high = self.bounds
        return (np.abs(low) < UNBOUNDED) & (np.abs(high) < UNBOUNDED)

    @cached_property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and half-width of the bounds, each `[size]`: 0 and 1 where a bound is missing."""
        low = np.where(self.finite, self.bounds[0], -1.0)
        high = np.where(self.finite, self.bounds[1], 1.0)
        return (high + low) / 2, np.where(high > low, (high - low) / 2, 1.0)

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each element of a discrete space can take."""
        low, high = self.bounds
        return () if self.continuous else tuple((high - low + 1).astype(int).tolist())

    @cached_property
    def width(self) -> int:
        """The length as a network's input: the continuous elements, and the one-hot codes of the choices."""
        return self.size - len(self.choices) + self.mask_size

    @cached_property
    def mask_size(self) -> int:
        """The length of an action mask, which has a flag for each value of each choice."""
        return sum(self.choices)

    @cached_property
    def is_image(self) -> bool:
        """Whether convolutions suit this part: a grid of bytes or flags, or a large enough 3-D grid of floats."""
        if not self.continuous or len(self.shape) < 2:
            return False
        side = sorted(self.shape)[-2]
        if self.dtype in ("uint8", "bool"):
            return side >= (3 if len(self.shape) > 2 else 8)
        return len(self.shape) > 2 and side >= 8

    @cached_property
    def stored_dtype(self) -> np.dtype:
        """The type in rollouts and replay: bytes and flags stay as they are."""
        if self.continuous:
            return np.dtype(self.dtype if self.dtype in ("uint8", "bool") else "float32")
        return np.dtype("int64")

    @cached_property
    def _operands(self) -> tuple[np.ndarray, ...]:
        """`scaling` and `bounds`, with no axis where all elements agree. Broadcasting triples numpy's time."""
        return tuple(np.array(x[0]) if len(np.unique(x)) == 1 else x for x in (*self.scaling, *self.bounds))

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Turn `[..., size]` actions in policy units into `[..., *shape]` in the env's units and within its bounds."""
        centre, half_width, low, high = self._operands
        if self.continuous:
            actions = np.minimum(np.maximum(centre + half_width * actions.astype(float), low), high)
            if not self.dtype.startswith("float"):
                actions = np.rint(actions)
            elif self.whole:
                actions[..., self.whole] = np.rint(actions[..., self.whole])
        elif any(self.low):
            actions = actions + low
        return actions.astype(self.dtype).reshape(actions.shape[:-1] + self.shape)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Turn `[..., *shape]` actions in the env's units into `[..., size]` in policy units."""
        actions = actions.reshape((*actions.shape[: actions.ndim - len(self.shape)], self.size))
        if self.continuous:
            centre, half_width = self.scaling
            return ((actions - centre) / half_width).astype(np.float32)
        return (actions - self.bounds[0]).astype(np.int64)

    def outside(self, actions: np.ndarray) -> np.ndarray:
        """Flag the elements of `[..., size]` actions in the env's units that pass the bounds by more than rounding."""
        low, high = self.bounds
        slack = 1e-3 * self.scaling[1]
        return (actions < low - slack) | (actions > high + slack)

    def restate(self, actions: np.ndarray, other: "Space") -> np.ndarray:
        """Turn actions in the policy units of `other`, which may have other bounds or another order, into ours."""
        return self.from_env(other.to_env(actions))

    def split(self, actions: Any) -> dict[Path, Any]:
        """Return each leaf of what `to_env` gave, or of such tensors, with its own shape and type."""
        return {self.path: actions}

    def structured(self, actions: Any) -> Any:
        """Return what `to_env` gave as the env's own space has it. Each array keeps the leading axes."""
        return actions

    def one_by_one(self, actions: np.ndarray) -> np.ndarray:
        """Return what `to_env` gave so that indexing its leading axes gives one action, as the env takes it."""
        return actions

    def mask_flags(self, mask: Any, source: str) -> np.ndarray:
        """Return a raw action mask as `[mask_size]` flags. None means that every action is legal."""
        if mask is None:
            return np.ones(self.mask_size, bool)
        several = isinstance(mask, tuple | list) and np.ndim(mask[0]) > 0
        flags = (np.concatenate(mask) if several else np.ravel(mask)).astype(bool)
        if len(flags) != self.mask_size:
            part = f" for {self.name!r}" if self.path else ""
            raise UsageError(
                f"The action mask of {source} has {len(flags)} flags{part}, but {self} needs {self.mask_size}: "
                "one for each value of each choice."
            )
        return flags

    def check_order(self, columns: Sequence[str] | None, role: str, source: str) -> None:
        """Refuse columns of which one is this space's own, but in another place."""
        places = {name: place for place, name in enumerate(self.columns)}
        moved = any(places.get(name, place) != place for place, name in enumerate(columns or ()))
        if moved and len(columns or ()) == len(self.columns):
            raise UsageError(
                f"{source}: its {role} are in another order than the model learned them in. "
                f"Give columns: {{{role}: {list(self.columns)}}}."
            )

    def check_codes(self, other: "Space", theirs: str) -> None:
        """Refuse an `other` whose numbers may mean something else than those of the log that this is the space of."""
        for leaf, bounds in zip(self.leaves, other.leaves, strict=False):
            alike = bounds.continuous and (bounds.path, bounds.size) == (leaf.path, leaf.size)
            from_log_to_env = alike and leaf.deciles and not bounds.deciles
            if from_log_to_env and mostly_outside(bounds.outside(np.array(leaf.deciles)).mean(0)):
                raise UsageError(
                    f"The policy learned from actions in {leaf}, which lie mostly outside {bounds} of {theirs}. Give "
                    "the env the log's units with wrappers such as RescaleAction. If the env is meant to clip them, "
                    "train with it as the eval_env and clip_actions=True."
                )
        if other.categories:
            return
        for name, categories in self.categories:
            if name in (self.guessed_order or ()):
                raise UsageError(
                    f"The policy numbers the words of {name!r} alphabetically, and {theirs} has only numbers. Train it "
                    "again with the words in the order of those, as in "
                    f"categories: {{{name!r}: {list(categories)}}}."
                )
            if self.guessed_order is None and list(categories) == sorted(categories, key=word_key):
                warnings.warn(
                    f"The policy numbers the words of {name!r} alphabetically, as {list(categories)}, and {theirs} has "
                    "only numbers. If its order is another, the policy acts wrongly: train it again with categories "
                    "that list the words in that order.",
                    stacklevel=1,
                )

    def pick(self, observation: Any) -> Any:
        """Return this part of a raw observation, or a raw action, with any labelled values in the right order."""
        for step in self.path:
            observation = observation[step]
        if hasattr(observation, "detach"):  # A tensor, which may have a gradient or be on a device.
            observation = observation.detach().cpu()
        if not self.columns:
            return observation
        return by_name(observation, self.columns, self.shape, dict(self.categories), one_hot=self.continuous)

    def in_categories(self, actions: np.ndarray) -> np.ndarray:
        """Return `[rows, *shape]` actions in the env's units as their categories, if they have any."""
        return in_categories(actions, self.columns, dict(self.categories)) if self.categories else actions

    def read(self, observation: object, source: str, leading: tuple[int, ...] = ()) -> np.ndarray:
        """Return this part of a raw observation from `source`, or refuse one that does not match the space."""
        if type(observation) is np.ndarray and (observation.dtype, observation.shape, leading) == self._as_declared:
            return observation
        try:
            values = np.asarray(self.pick(observation))
        except UsageError:
            raise
        except (KeyError, IndexError, TypeError, ValueError):
            raise self._mismatch(source, "is missing or ragged") from None
        if values.dtype.kind not in "fiub":
            raise self._mismatch(source, f"is a {type(self.pick(observation)).__name__}, not numbers")
        if values.shape != leading + self.shape:
            if self.size != 1 or values.size != math.prod(leading):
                raise self._mismatch(source, f"has shape {values.shape}")
            values = values.reshape(leading + self.shape)
        if not self.continuous:
            if not self._are_choices(values):
                raise self._mismatch(source, f"is {values.tolist()}")
        elif self.dtype == "uint8" and values.dtype != np.uint8 and (values != values.astype(np.uint8)).any():
            raise self._mismatch(source, f"holds {values.dtype} values that are not bytes")
        return values

    @cached_property
    def _as_declared(self) -> tuple[object, ...]:
        """The type, shape and leading axes of a whole observation that needs no closer look, if there is such a one."""
        is_plain = self.continuous and not (self.path or self.columns)
        return (np.dtype(self.dtype), self.shape, ()) if is_plain else ()

    def _are_choices(self, values: np.ndarray) -> bool:
        """Whether all values are whole numbers within the bounds."""
        if values.size == 1:  # Python compares one number ten times as fast.
            value = values.item()
            return self.low[0] <= value <= self.high[0] and value % 1 == 0
        if values.dtype.kind == "f" and (values % 1 != 0).any():
            return False
        low, high = self._choice_bounds
        return True not in ((values < low) | (values > high)).tobytes()  # Quicker than any reduction of numpy's.

    @cached_property
    def _choice_bounds(self) -> tuple[np.ndarray, ...]:
        return tuple(bound.reshape(self.shape).astype(np.int64) for bound in self.bounds)

    def _mismatch(self, source: str, fault: str) -> UsageError:
        part = f" {self.name!r}" if self.path else ""
        return UsageError(
            f"The observation{part} of {source} {fault}, but its declared space is {self}. "
            "Correct the space or the observation."
        )

    def __str__(self) -> str:
        if self.kind == "discrete":
            start = f", start={self.low[0]:g}" if self.low[0] != 0 else ""
            return f"Discrete({self.choices[0]}{start})"
        if self.kind == "multi_discrete":
            return f"MultiDiscrete({list(self.choices)})"
        if self.kind == "multi_binary":
            return f"MultiBinary({self.size})"
        return f"Box({_show(self.low)}, {_show(self.high)}, {self.shape}, {self.dtype})"


def mostly_outside(shares: np.ndarray) -> bool:
    """Whether actions are in other units, given each element's share outside the bounds. Noise leaves many there."""
    return bool(shares.mean() > 0.5 or shares.max() > 0.9)


def _show(bound: tuple[float, ...]) -> str:
    if len(bound) == 1:
        return f"{bound[0]:g}"
    shown = [f"{value:.4g}" for value in bound[:8]]
    if len(bound) > 8:
        shown.append("...")
    return f"[{', '.join(shown)}]"


@cache
def join_key(*names: str) -> tuple[str, ...]:
    """Return a TensorDict key, without the names that are empty."""
    return tuple(name for name in names if name)
