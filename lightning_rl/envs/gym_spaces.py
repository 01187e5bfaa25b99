"""Gymnasium's spaces as plain data, the places where envs put masks, and the parts that are left out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.envs.old_api import is_from_old_gym
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.spaces import Composite, Group, Path, Space
from lightning_rl.spaces.composite import is_legal

MASK = "action_mask"
SUPPORTED = "Box, Discrete, MultiDiscrete and MultiBinary"
MAPPINGS = (dict, Mapping)  # Asking for the abstract class alone takes five times as long.


def _array_space(space: object, path: Path) -> Space | None:
    if isinstance(space, spaces.Box):
        return Space.of("box", space.shape, space.dtype, space.low, space.high, path)
    if isinstance(space, spaces.Discrete):
        return Space.of("discrete", (), space.dtype, space.start, space.start + space.n - 1, path)
    if isinstance(space, spaces.MultiDiscrete):
        return Space.of("multi_discrete", space.shape, space.dtype, space.start, space.start + space.nvec - 1, path)
    if isinstance(space, spaces.MultiBinary):
        return Space.of("multi_binary", space.shape, space.dtype, 0, 1, path)
    return None


def _refuse_old_space(space: object, source: str) -> None:
    if is_from_old_gym(space):
        raise UsageError(f"{source} has a space of the old gym package. Use gymnasium.spaces.{type(space).__name__}.")


def observation_parts(space: object, source: str, path: Path = ()) -> tuple[Space, ...]:
    """Return the arrays in an observation space, however it nests them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return tuple(part for key, child in children for part in observation_parts(child, source, (*path, key)))
    if (part := _array_space(space, path)) is None:
        _refuse_old_space(space, source)
        where = f" at {'.'.join(map(str, path))!r}" if path else ""
        raise UsageError(
            f"The observation space of {source} holds a {type(space).__name__}{where}, which is not supported. "
            f"Wrap the env to give only {SUPPORTED}, alone or in a Dict or Tuple."
        )
    return (part,)


def describe_action(space: object, source: str, path: Path = ()) -> Space:
    """Return an action space as plain data."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        named = isinstance(space, spaces.Dict)
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        parts = [describe_action(child, source, (*path, key)) for key, child in children]
        return Composite.join("dict" if named else "tuple", parts, path)
    if (action := _array_space(space, path)) is None:
        _refuse_old_space(space, source)
        kind = f"{'an empty' if isinstance(space, spaces.Dict | spaces.Tuple) else 'a'} {type(space).__name__}"
        found = f"holds {kind} at {'.'.join(map(str, path))!r}" if path else f"is {kind}"
        raise UsageError(
            f"The action space of {source} {found}, which is not supported. "
            f"Wrap the env to take one of {SUPPORTED}, alone or in a Dict or Tuple."
        )
    return action


def describe_agent(observation_space: object, action_space: object, mask_in_info: bool, source: str) -> Group:
    """Describe one agent. A Dict observation's "action_mask" is taken as the mask, and is not shown to the networks."""
    action = describe_action(action_space, source)
    parts = observation_parts(observation_space, source)
    if action.continuous:
        return Group(parts, action)
    shown = tuple(part for part in parts if part.path[:1] != (MASK,))
    return Group(shown or parts, action, masked=mask_in_info or shown != parts)


def raw_mask(observation: object, info: object) -> object:
    """Return the mask in an observation or its `info`, or None."""
    if type(observation) is not np.ndarray and isinstance(observation, MAPPINGS) and MASK in observation:
        return observation[MASK]
    return info.get(MASK) if isinstance(info, MAPPINGS) else None


def find_mask(group: Group, observation: object, info: object, source: str) -> object:
    """Do as `raw_mask` does, and refuse a mask that the group was not described with."""
    mask = raw_mask(observation, info)
    if mask is not None and not group.masked and not group.action.continuous:
        raise UsageError(f"{source} gives an action mask in step() but not in reset(). Return one from both.")
    return mask


def forbids(mask: object, action: object, space: Space, source: str) -> bool:
    """Whether a raw mask rules out an action, given as the env takes it."""
    if space.continuous:
        return False
    chosen = space.from_env(np.asarray(space.pick(action))).ravel()
    return not is_legal(space, chosen, space.mask_flags(mask, source))


class DroppedParts:
    """The parts that `drop_observations` names. A part is read by its path, so the env's observations stay whole."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = names
        self._met = dict[str, None]()
        if MASK in names:
            raise UsageError(
                f"{MASK!r} says which actions are legal, and is not observed. Remove it from drop_observations."
            )

    def has(self, path: Path) -> bool:
        """Whether the part at `path`, or one that holds it, is dropped."""
        names = [".".join(map(str, path[: depth + 1])) for depth in range(len(path))]
        self._met |= dict.fromkeys(names)
        return any(name in self.names for name in names)

    def kept(self, space: object, source: str) -> object:
        """Return a Gymnasium space in which each dropped part is empty, so that the others keep their places."""
        kept = self._kept(space, source, ())
        if self.names and all(part.path == (MASK,) for part in observation_parts(kept, source)):
            raise UsageError(f"drop_observations leaves {source} nothing to observe. Keep at least one part.")
        return kept

    def _kept(self, space: object, source: str, path: Path) -> Any:
        if self.has(path):
            return spaces.Dict()
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, self._kept(child, source, (*path, key))) for key, child in space.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([self._kept(child, source, (*path, at)) for at, child in enumerate(space)])
        if path and isinstance(space, spaces.Space):
            try:
                observation_parts(space, source, path)
            except UsageError as error:
                raise UsageError(f"{error} {self.advice(path)}") from None
        return space

    def advice(self, path: Path) -> str:
        """Return the sentence that tells how to drop a part too."""
        return f"Or leave it out, with drop_observations={[*self.names, '.'.join(map(str, path))]}."

    def check_all_met(self, source: str) -> None:
        """Refuse a name that no agent's observation has."""
        for name in self.names:
            if name not in self._met:
                known = f"Its parts are {', '.join(self._met)}." if self._met else "It has no named parts."
                raise UsageError(
                    f"drop_observations names {name!r}, which the observation of {source} does not have."
                    f"{suggestion(name, self._met) or f' {known}'}"
                )
