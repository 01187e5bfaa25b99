"""The spaces of logged data, and whether it fits an env's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lightning_rl.datasets.actions import LoggedActions, positional_note
from lightning_rl.datasets.arrays import blocks, extremes
from lightning_rl.datasets.container import Trajectories, part_name
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Composite, Group, Kind, Space, Spaces, from_leaves

# Whole numbers are taken for choices up to this many values: as integers, and when stored as floats or in a table.
_MOST_INTEGER_CHOICES, _MOST_FLOAT_CHOICES = 4096, 32
# Noise pushes many logged actions past the bounds. A share above this means other units.
_MOST_OUTSIDE = 0.75
# Networks are not shown this part of an observation.
_MASK = ("action_mask",)


def infer_spaces(data: Trajectories, discrete: bool | None = None) -> Spaces:
    """Return the spaces that the source declares, or else those that its values suggest.

    Args:
        discrete: Whether the actions are choices, in place of the guess.
    """
    if data.spaces is not None and discrete in (None, not data.spaces.groups[0].action.continuous):
        return bounded(data.spaces, data)
    parts = []
    for path, part in data.observations.items():
        low, high = {"uint8": (0, 255), "bool": (0, 1)}.get(part.dtype.name, (-np.inf, np.inf))
        dtype = part.dtype if high < np.inf else np.float32
        parts.append(Space.of("box", part.shape[1:] or (1,), dtype, low, high, path))
    action = _action_space(data, data.discrete if discrete is None else discrete)
    return Spaces.single(tuple(part for part in parts if action.continuous or part.path != _MASK), action)


def _action_space(data: Trajectories, discrete: bool | None) -> Space:
    if data.action_parts:
        return from_leaves(_part_spaces(data, discrete))
    actions = data.actions
    low, high = (bound.astype(np.float64) for bound in extremes(actions))
    fractional = _first(data.actions, lambda block: block % 1 != 0) if actions.dtype.kind == "f" else None
    words = [data.categories.get(name, ()) for name in data.action_names or ()]
    if any(words) and fractional is not None and discrete is None:
        return _words_and_numbers(data)
    if any(words):
        if discrete is False or len(words) != len(low):
            raise UsageError(f"{data.source}: its actions hold words, so each must be one choice, and not continuous.")
        discrete, counts = True, np.array([len(each) for each in words])
        low, high = np.where(counts, 0, low), np.where(counts, counts - 1, high)
    if discrete is None:
        most = _MOST_FLOAT_CHOICES if actions.dtype.kind == "f" else _MOST_INTEGER_CHOICES
        discrete = fractional is None and bool(0 < (high - np.minimum(low, 0)).max() < most)
    if not discrete:
        shape = data.actions.shape[1:] or (1,)
        return Space.box(shape, low.reshape(shape), high.reshape(shape))
    if fractional is not None:
        raise UsageError(f"{data.source}: {data.locate(fractional)}: the action is not whole, so it is no choice.")
    # A source that declares choices counts them from 0. Elsewhere, values below the logged ones may not be allowed.
    first = np.minimum(low, 0) if data.discrete else low
    if len(low) == 1:
        return Space.discrete(int(high[0] - first[0]) + 1, int(first[0]))
    return Space.of("multi_discrete", low.shape, np.int64, first, high)


def _part_spaces(data: Trajectories, discrete: bool | None) -> list[Space]:
    """Describe each part of the actions. One of floats is continuous, and one of integers may be a choice."""
    found, start = [], 0
    for path, (shape, whole) in data.action_parts.items():
        values = data.actions[:, start : (start := start + math.prod(shape))]
        own = replace(data, actions=values.astype(np.int64) if whole else values, action_parts={})
        flat = _action_space(own, False if discrete is None and not whole else discrete)
        low, high = (bound.reshape(shape) for bound in flat.bounds)
        kind: Kind = "box" if flat.continuous else "multi_discrete" if shape else "discrete"
        found.append(Space.of(kind, shape, flat.dtype, low, high, path))
    return found


def _words_and_numbers(data: Trajectories) -> Space:
    """Describe a table's actions as a Dict of its columns, in which those with words are the choices."""
    parts, start = [], 0
    for name in data.action_names or ():
        if words := data.categories.get(name):
            part = replace(Space.discrete(len(words)), columns=(name,), categories=((name, words),))
        else:
            low, high = extremes(data.actions[:, start : start + data.widths.get(name, 1)])
            part = Space.box(low.shape, low, high) if len(low) > 1 else Space.box((), low[0], high[0])
        parts.append(replace(part, path=(name,)))
        start += part.size
    return Composite.join("dict", parts)


def bounded(spaces: Spaces, data: Trajectories) -> Spaces:
    """Give continuous actions that have no bounds the range of the logged ones, so that their units do not matter."""
    group = spaces.groups[0]
    action = group.action
    if action.finite.all():
        return spaces

    def with_bounds(leaf: Space) -> Space:
        if leaf.finite.all():
            return leaf
        logged = np.clip(np.array(extremes(LoggedActions(data, action).of_leaf(leaf)), np.float64), *leaf.bounds)
        low, high = np.where(leaf.finite, leaf.bounds, logged).reshape(2, *leaf.shape)
        return Space.of("box", leaf.shape, leaf.dtype, low, high, leaf.path)

    action = action.with_leaves(with_bounds) if isinstance(action, Composite) else with_bounds(action)
    return replace(spaces, groups=(replace(group, action=action),))


def with_names(spaces: Spaces, data: Trajectories, words: bool = True) -> Spaces:
    """Give the observation and the action the names of the columns that they were read from, and their `words`."""

    def named(space: Space, names: tuple[str, ...] | None) -> Space:
        return replace(space, columns=names or (), categories=_categories(data, names) if words else ())

    group = spaces.groups[0]
    if data.observation_names and len(group.observation) == 1 and not group.observation[0].path:
        group = replace(group, observation=(named(group.observation[0], data.observation_names),))
    if words or not isinstance(group.action, Composite):  # An env's parts have names of their own.
        group = replace(group, action=named(group.action, data.action_names))
    return replace(spaces, groups=(group,))


def _categories(data: Trajectories, names: tuple[str, ...] | None) -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((name, data.categories[name]) for name in names or () if name in data.categories)


def words_of(spaces: Spaces) -> dict[str, tuple[str, ...]]:
    """Return the words of each column of categories that a model knows."""
    return {
        name: words for x in (*spaces.groups[0].observation, spaces.groups[0].action) for name, words in x.categories
    }


def check_columns(data: Trajectories, spaces: Spaces) -> None:
    """Refuse data whose columns are those of a model, but in another order."""
    group = spaces.groups[0]
    group.observation[0].check_order(data.observation_names, "observations", data.source)
    group.action.check_order(data.action_names, "actions", data.source)


def check_fits(data: Trajectories, spaces: Spaces, env: str) -> list[str]:
    """Refuse data that cannot have come from an env with these spaces. Return notes on what only nearly fits."""
    if spaces.multi_agent:
        raise UsageError(f"{data.source}: it logs one agent, but {env} has several.")
    _check_words(data, spaces, env)
    group = spaces.groups[0]
    paths = [part.path for part in group.observation]
    if {*data.observations, _MASK} != {*paths, _MASK}:
        ours, theirs = (", ".join(map(part_name, names)) for names in (data.observations, paths))
        raise UsageError(f"{data.source}: every episode has {ours}, but {env} has {theirs}.")
    for part in group.observation:
        _check_array(data, part_name(part.path), data.observations[part.path], part, logged_shape(group, part), env)
    action, notes = group.action, positional_note(data, group.action, env)  # It refuses other parts.
    if isinstance(action, Composite) and data.actions[0].size != action.size:
        raise UsageError(f"{data.source}: its actions have {data.actions[0].size} numbers, but {env} has {action}.")
    for leaf in action.leaves:
        values, name = LoggedActions(data, action).of_leaf(leaf), ".".join(map(str, ("actions", *leaf.path)))
        _check_array(data, name, values, leaf, (leaf.size,) if leaf.path else leaf.shape, env)
        notes += _clipping_note(data, values, leaf, env)
    return notes


def _check_array(
    data: Trajectories, name: str, array: np.ndarray, space: Space, shape: tuple[int, ...], env: str
) -> None:
    if _without_ones(array.shape[1:]) != _without_ones(shape):
        raise UsageError(f"{data.source}: every episode has {name} of shape {array.shape[1:]}, but {env} has {space}.")
    if not space.continuous and (row := _first_outside(array, space)) is not None:
        raise UsageError(
            f"{data.source}: {data.locate(row)}: {array[row].tolist()} is not among the {name} of {env}, {space}."
        )


def _clipping_note(data: Trajectories, actions: np.ndarray, space: Space, env: str) -> list[str]:
    if (row := _first_outside(actions, space)) is None:
        return []
    low, high = space.bounds
    share = sum(((block < low) | (block > high)).sum() for _, block in blocks(actions)) / actions.size
    part = f" of {space.name!r}" if space.path else ""
    outside = f"{share:.1%} of the action values{part} lie outside {space} of {env}"
    if share > _MOST_OUTSIDE:
        raise UsageError(f"{data.source}: from {data.locate(row)}: {outside}. Convert them to its units.")
    return [f"{outside}, and are clipped."]


def check_same_words(data: Trajectories, known: Mapping[str, Sequence[str]], owner: str) -> None:
    """Refuse a log that numbers its words otherwise than `owner` does, if both have any."""
    if known and data.categories and data.categories != known:
        words = {name: list(each) for name, each in known.items()}
        raise UsageError(f"{data.source}: its words are not those of {owner}. Give categories: {words}.")


def _check_words(data: Trajectories, spaces: Spaces, env: str) -> None:
    if known := words_of(spaces):
        check_same_words(data, known, env)
    elif data.guessed_order:
        name = data.guessed_order[0]
        raise UsageError(
            f"{data.source}: {name!r} holds words, but {env} has numbers. List the words in the order of those "
            f"numbers, as in categories: {{{name!r}: {list(data.categories[name])}}}."
        )


def logged_shape(group: Group, part: Space) -> tuple[int, ...]:
    """Return the shape of one step of an observation's part. An env that stacks frames logs the whole stack."""
    return (group.frame_stack, *part.shape) if group.frame_stack > 1 else part.shape


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _first_outside(array: np.ndarray, space: Space) -> int | None:
    low, high = (np.resize(bound, array[0].size) for bound in space.bounds)
    whole = not space.continuous and array.dtype.kind == "f"
    return _first(array, lambda block: (block < low) | (block > high) | (whole and block % 1 != 0))


def _first(array: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> int | None:
    """Return the first row with an element that passes `test`."""
    for start, block in blocks(array):
        found = test(block).any(axis=1)
        if found.any():
            return start + int(found.argmax())
    return None
