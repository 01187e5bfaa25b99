"""Groups of agents, and all the spaces of a task."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_rl.errors import UsageError, suggestion
from lightning_rl.spaces.array import Space, join_key
from lightning_rl.spaces.composite import from_fields


def group_name(agent: object) -> str:
    """Return an agent's name less its number: "robot" for "robot_2"."""
    return str(agent).rstrip("0123456789").rstrip("_- ") or "agents"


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
        privileged: The further parts of the env's observation, which no actor sees. They join the `Spaces.scene`.
    """

    observation: tuple[Space, ...]
    action: Space
    name: str = ""
    agents: tuple[str, ...] = ()
    masked: bool = False
    frame_stack: int = 1
    team: str = ""
    privileged: tuple[Space, ...] = ()

    @cached_property
    def agent_shape(self) -> tuple[int, ...]:
        """The agent axis, which follows batch and time: `(agents,)`, or `()` for a single agent."""
        return (len(self.agents),) if self.agents else ()

    def key(self, *names: str) -> tuple[str, ...]:
        """Return the TensorDict key of one of this group's entries. Empty names are left out."""
        return join_key(self.name, *names)

    def of(self, data: Any) -> Any:
        """Return this group's part of a TensorDict."""
        return data[self.name] if self.name else data

    def read_mask(self, mask: Any, source: str) -> np.ndarray:
        """Return a raw action mask as `[mask_size]` flags. None means that every action is legal."""
        return self.action.mask_flags(mask, source)

    def of_all_agents(self, part: Space) -> Space:
        """Return the space of one part of all agents' observations, side by side."""
        if not self.agents:
            return part
        kind = "multi_discrete" if part.kind == "discrete" else part.kind
        low, high = (bound.reshape(part.shape) for bound in part.bounds)
        return Space.of(kind, (*self.agent_shape, *part.shape), part.dtype, low, high, (self.name, *part.path))


@dataclass(frozen=True)
class Spaces:
    """All that an algorithm needs to know about an env or a dataset to build its networks.

    Attributes:
        state: The parts of the global state of a multi-agent env, if it has one.
        action_repeat: How many of the env's steps each action is held for.
        turn_based: Whether the agents act one at a time. Each then keeps its memory through the others' turns.
        wrappers: Those that the DataModule applied to the env, from `describe_wrappers`.
        cost: The entry of `info` that each step has as its "cost", if any.
    """

    groups: tuple[Group, ...]
    state: tuple[Space, ...] = ()
    action_repeat: int = 1
    turn_based: bool = False
    wrappers: tuple[Any, ...] = field(default=(), compare=False)
    cost: str = ""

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

    @property
    def privileged(self) -> tuple[str, ...]:
        """The names of the parts of an observation that no actor sees."""
        return tuple(dict.fromkeys(part.name for group in self.groups for part in group.privileged))

    @cached_property
    def scene(self) -> dict[tuple[str, ...], Space]:
        """The parts that a step has under "state", for critics alone, by the keys under which the env gives them."""
        if not self.privileged:
            return {part.key("state"): part for part in self.state}
        scene = {part.key("state"): replace(part, path=("state", *part.path)) for part in self.state}
        for group in self.groups:
            scene |= {group.key("observation", part.name): group.of_all_agents(part) for part in group.privileged}
        return scene

    def with_privileged(self, names: Sequence[str], source: str, must_have: bool = True) -> "Spaces":
        """Return the spaces in which these parts of the observation of `source`, and all within them, are privileged.

        Args:
            must_have: Whether to refuse a name that no part has.
        """
        known = list(dict.fromkeys(name for x in self.groups for part in x.observation for name in _names_of(part)))
        for name in names:
            if must_have and name not in known:
                parts = f"Its parts are {', '.join(known)}." if known else "Make it a Dict, with the part under a key."
                raise UsageError(
                    f"privileged names {name!r}, which the observation of {source} does not have."
                    f"{suggestion(name, known) or f' {parts}'}"
                )
        groups = []
        for group in self.groups:
            hidden = tuple(part for part in group.observation if not set(names).isdisjoint(_names_of(part)))
            shown = tuple(part for part in group.observation if part not in hidden)
            if not shown:
                raise UsageError(f"privileged leaves the actor nothing to observe in {source}. Keep at least one part.")
            groups.append(replace(group, observation=shown, privileged=(*group.privileged, *hidden)))
        return replace(self, groups=tuple(groups))

    def without_privileged(self) -> "Spaces":
        """Undo `with_privileged`, but for the order of the parts."""
        groups = (replace(x, observation=(*x.observation, *x.privileged), privileged=()) for x in self.groups)
        return replace(self, groups=tuple(groups))

    @property
    def categories(self) -> dict[str, tuple[str, ...]]:
        """The categories of each column that has them, if the spaces are a table's."""
        group = self.groups[0]
        return {name: each for space in (*group.observation, group.action) for name, each in space.categories}

    def to_dict(self) -> dict[str, Any]:
        """Return the description as dicts, tuples and primitives."""
        return asdict(self)

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Spaces":
        """Undo `to_dict`."""

        def parts(fields: Any) -> tuple[Space, ...]:
            return tuple(Space(**part) for part in fields)

        def group(fields: Any) -> Group:
            spaces = {name: parts(fields.get(name, ())) for name in ("observation", "privileged")}
            return Group(**{**fields, **spaces, "action": from_fields(fields["action"])})

        return cls(
            tuple(map(group, plain["groups"])),
            parts(plain["state"]),
            plain["action_repeat"],
            plain["turn_based"],
            tuple(plain["wrappers"]),
            plain.get("cost", ""),
        )

    def check_names(self) -> None:
        """Refuse two parts of an observation or a state that a rollout would store under one key."""
        for parts in (*(group.observation for group in self.groups), self.scene.values()):
            paths: dict[str, object] = {}
            for part in parts:
                if paths.setdefault(part.name, part.path) != part.path:
                    raise UsageError(
                        f"The parts {paths[part.name]} and {part.path} would both be stored as {part.name!r}. "
                        "Rename one of them."
                    )

    def check_fits(self, other: "Spaces", ours: str, theirs: str) -> None:
        """Refuse `other` unless an actor built for these spaces acts rightly there. Team sizes may differ."""
        if _outline(self) != _outline(other) or any(map(_masks_differ, self.groups, other.groups)):
            raise UsageError(f"The spaces differ: {ours} has {self}, but {theirs} has {other}.")
        if any(own.masked and not given.masked for own, given in zip(self.groups, other.groups, strict=True)):
            raise UsageError(
                f"There are action masks in {ours}, but {theirs} gives no action_mask. Without one the policy takes "
                "actions that it never learned about. Give one there, with all ones if every action is legal."
            )
        self.check_codes(other, theirs)

    def check_codes(self, other: "Spaces", theirs: str) -> None:
        """Warn where categories whose order may be a guess stand for the plain numbers of `other`."""
        for own, given in zip(self.groups, other.groups, strict=True):
            own.observation[0].check_codes(given.observation[0], theirs)
            own.action.check_codes(given.action, theirs)

    def __str__(self) -> str:
        cost = [f"cost {self.cost!r}"] if self.cost else []
        return "; ".join([*map(_describe_group, self.groups), *cost])


def _names_of(part: Space) -> list[str]:
    """Return the names of a part and of all that hold it."""
    return [".".join(map(str, part.path[: depth + 1])) for depth in range(len(part.path))]


def _describe_group(group: Group) -> str:
    text = ""
    if group.agents:
        members = f" ({', '.join(group.agents)})" if group.team else ""
        text = f"{group.name} x {len(group.agents)}{members}: "
    text += f"observation {describe_parts(group.observation)}"
    if group.frame_stack > 1:
        text += f" stacked {group.frame_stack} deep"
    if group.privileged:
        text += f", privileged {describe_parts(group.privileged)}"
    text += f", action {group.action}"
    if group.masked:
        text += " with masks"
    return text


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
