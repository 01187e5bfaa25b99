"""Observations, actions and agents as plain data, so that a checkpoint can rebuild its networks with no env."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lightning_rl.errors import UsageError
from lightning_rl.labelled import by_name, in_words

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
        categories: The words of each of those columns that holds them. In an observation a word is a one-hot code,
            and in an action it is an index.
    """

    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    path: Path = ()
    columns: tuple[str, ...] = field(default=(), compare=False)
    categories: tuple[tuple[str, tuple[str, ...]], ...] = field(default=(), compare=False)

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
        return _key(root, self.name)

    @cached_property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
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

    @property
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
        low, high = np.where(self.finite, self.bounds[0], -1.0), np.where(self.finite, self.bounds[1], 1.0)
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

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Turn `[..., size]` actions in policy units into `[..., *shape]` in the env's units and within its bounds."""
        low, high = self.bounds
        if self.continuous:
            centre, half_width = self.scaling
            actions = np.minimum(np.maximum(centre + half_width * actions, low), high)
            if not self.dtype.startswith("float"):
                actions = np.rint(actions)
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
        """Refuse columns that are this space's own, but in another order."""
        if columns and tuple(columns) != self.columns and set(columns) == set(self.columns):
            raise UsageError(
                f"{source}: its {role} are in another order than the model learned them in. "
                f"Give columns: {{{role}: {list(self.columns)}}}."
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

    def spoken(self, actions: np.ndarray) -> np.ndarray:
        """Return `[rows, *shape]` actions in the env's units with the words that they stand for, if they have any."""
        return in_words(actions, self.columns, dict(self.categories)) if self.categories else actions

    def read(self, observation: object, source: str, leading: tuple[int, ...] = ()) -> np.ndarray:
        """Return this part of a raw observation from `source`, or refuse one that does not match the space."""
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
            flat, (low, high) = values.reshape(-1, self.size), self.bounds
            if ((flat < low) | (flat > high) | (flat % 1 != 0)).any():
                raise self._mismatch(source, f"is {values.tolist()}")
        elif self.dtype == "uint8" and values.dtype != np.uint8 and (values != values.astype(np.uint8)).any():
            raise self._mismatch(source, f"holds {values.dtype} values that are not bytes")
        return values

    def _mismatch(self, source: str, fault: str) -> UsageError:
        part = f" {self.name!r}" if self.path else ""
        return UsageError(
            f"The observation{part} of {source} {fault}, but its declared space is {self}. "
            "Correct the space or the observation."
        )

    def __str__(self) -> str:
        if self.kind == "discrete":
            return f"Discrete({self.choices[0]}{f', start={self.low[0]:g}' * (self.low[0] != 0)})"
        if self.kind == "multi_discrete":
            return f"MultiDiscrete({list(self.choices)})"
        if self.kind == "multi_binary":
            return f"MultiBinary({self.size})"
        return f"Box({_show(self.low)}, {_show(self.high)}, {self.shape}, {self.dtype})"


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
        for place in np.ndindex(each.shape):
            each[place] = self.structured(actions[place])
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


def _from_fields(fields: Mapping[str, Any]) -> Space:
    if "parts" not in fields:
        return Space(**fields)
    return Composite(**{**fields, "parts": tuple(map(_from_fields, fields["parts"]))})


def mask_row(masks: Any, index: int | np.integer) -> Any:
    """Return one env's raw mask from those of a batch. A vector env's `info` has "_key" to say who gave "key"."""
    if isinstance(masks, Mapping):
        keys = [key for key in masks if not (str(key).startswith("_") and key[1:] in masks)]
        return {key: mask_row(masks[key], index) for key in keys if f"_{key}" not in masks or masks[f"_{key}"][index]}
    if isinstance(masks, tuple):
        return tuple(mask_row(part, index) for part in masks)
    return None if masks is None else masks[index]


def _show(bound: tuple[float, ...]) -> str:
    if len(bound) == 1:
        return f"{bound[0]:g}"
    return "[" + ", ".join(f"{value:.4g}" for value in bound[:8]) + ", ..." * (len(bound) > 8) + "]"


def group_name(agent: object) -> str:
    """Return an agent's name less its number: "robot" for "robot_2"."""
    return str(agent).rstrip("0123456789").rstrip("_- ") or "agents"


@cache
def _key(*names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name)


def describe_parts(parts: tuple[Space, ...]) -> str:
    """Write an observation's parts in one line."""
    return ", ".join(f"{part.name}: {part}" if part.path else str(part) for part in parts)


@dataclass(frozen=True)
class Group:
    """Agents with equal spaces. A single-agent env is one group with no name and no agent axis.

    Attributes:
        observation: The observation's parts; one, unless it is a Dict or a Tuple.
        masked: Whether each observation comes with a mask of the legal actions.
        frame_stack: With more than 1, each part is stored as `[frame_stack, *shape]`, oldest first.
        team: The name of the agents' team, if the env's agents were divided into teams.
    """

    observation: tuple[Space, ...]
    action: Space
    name: str = ""
    agents: tuple[str, ...] = ()
    masked: bool = False
    frame_stack: int = 1
    team: str = ""

    @cached_property
    def agent_shape(self) -> tuple[int, ...]:
        """The agent axis, which follows batch and time: `(agents,)`, or `()` for a single agent."""
        return (len(self.agents),) if self.agents else ()

    def key(self, *names: str) -> tuple[str, ...]:
        """Return the TensorDict key of one of this group's entries. Empty names are left out."""
        return _key(self.name, *names)

    def of(self, data: Any) -> Any:
        """Return this group's part of a TensorDict."""
        return data[self.name] if self.name else data

    def read_mask(self, mask: Any, source: str) -> np.ndarray:
        """Return a raw action mask as `[mask_size]` flags. None means that every action is legal."""
        return self.action.mask_flags(mask, source)


@dataclass(frozen=True)
class Spaces:
    """All that an algorithm needs to know about an env or a dataset to build its networks.

    Attributes:
        state: The parts of the global state of a multi-agent env, if it has one.
        action_repeat: How many of the env's steps each action is held for.
        turn_based: Whether the agents act one at a time. Each then keeps its memory through the others' turns.
    """

    groups: tuple[Group, ...]
    state: tuple[Space, ...] = ()
    action_repeat: int = 1
    turn_based: bool = False

    @classmethod
    def single(cls, observation: Space | tuple[Space, ...], action: Space) -> "Spaces":
        """Describe a task with one agent."""
        return cls((Group((observation,) if isinstance(observation, Space) else observation, action),))

    @property
    def multi_agent(self) -> bool:
        """Whether the data has an agent axis."""
        return bool(self.groups[0].agents)

    @cached_property
    def agents(self) -> tuple[str, ...]:
        """Every agent's name, group by group."""
        return tuple(agent for group in self.groups for agent in group.agents)

    def to_dict(self) -> dict[str, Any]:
        """Return the description as dicts, tuples and primitives."""
        return asdict(self)

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Spaces":
        """Undo `to_dict`."""

        def parts(fields: Any) -> tuple[Space, ...]:
            return tuple(Space(**part) for part in fields)

        groups = tuple(
            Group(**{**group, "observation": parts(group["observation"]), "action": _from_fields(group["action"])})
            for group in plain["groups"]
        )
        return cls(groups, parts(plain["state"]), plain["action_repeat"], plain.get("turn_based", False))

    def check_fits(self, other: "Spaces", ours: str, theirs: str) -> None:
        """Refuse `other` unless an actor built for these spaces acts rightly there. Team sizes may differ."""
        if _outline(self) != _outline(other) or any(map(_masks_differ, self.groups, other.groups)):
            raise UsageError(f"The spaces differ: {ours} has {self}, but {theirs} has {other}.")

    def __str__(self) -> str:
        return "; ".join(
            f"{group.name} x {len(group.agents)}: " * bool(group.agents)
            + f"observation {describe_parts(group.observation)}"
            + f" stacked {group.frame_stack} deep" * (group.frame_stack > 1)
            + f", action {group.action}"
            + " with masks" * group.masked
            for group in self.groups
        )


def _masks_differ(one: Group, other: Group) -> bool:
    """Whether a mask for the one's actions has its parts in another order than the other's."""
    ours, theirs = ([leaf.path for leaf in group.action.leaves if leaf.choices] for group in (one, other))
    return (one.masked or other.masked) and ours != theirs


def _outline(spaces: Spaces) -> list[Any]:
    return [
        (
            bool(group.agents),
            group.frame_stack,
            [(part.path, part.shape, part.choices, part.continuous or part.low) for part in group.observation],
            {x.path: (x.shape, x.choices, x.continuous or x.low) for x in group.action.leaves},
        )
        for group in spaces.groups
    ]
