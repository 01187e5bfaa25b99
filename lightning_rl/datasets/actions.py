"""A log's actions as those of a space, whose parts are matched by their names."""

import math
import re

import numpy as np

from lightning_rl.datasets.arrays import describe_actions
from lightning_rl.datasets.columns import ALIASES, listed, plain
from lightning_rl.datasets.container import Trajectories
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Composite, Space


class LoggedActions:
    """A log's actions as those of a space."""

    def __init__(self, data: Trajectories, space: Space) -> None:
        self.data = data
        self.space = space
        self._order = find_elements(data, space)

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


def positional_note(data: Trajectories, space: Space, owner: str) -> list[str]:
    """Say how flat actions are taken apart, where only their order decides that."""
    if find_elements(data, space, owner) is not None or len(space.leaves) == 1:
        return []
    return [f"Its actions are taken to have these parts side by side: {listed([x.name for x in space.leaves], 100)}."]


def find_elements(data: Trajectories, space: Space, owner: str = "the model") -> np.ndarray | None:
    """Return where each element of a Dict or Tuple action lies in a row of the log, or None if names do not tell."""
    if data.action_parts:
        return _find_parts(data, space, owner)
    names = data.action_names
    if not isinstance(space, Composite) or not names:
        return None
    matches = [_part_of(name, space) for name in names]
    known = [match for match in matches if match is not None]
    if len(known) < len(names):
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


def _names(path: tuple[str | int, ...]) -> tuple[str, ...]:
    return tuple(map(str, path))  # Some formats have only text as keys.


def _in_order(widths: list[int], ranks: list[tuple[int, int]]) -> np.ndarray:
    """Return the places of some blocks that lie side by side, with the blocks sorted by their ranks."""
    blocks = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
    return np.concatenate([blocks[index] for index in sorted(range(len(blocks)), key=ranks.__getitem__)])
