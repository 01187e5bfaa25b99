"""The spaces of logged data, and whether it fits an env's."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lightning_rl.datasets.arrays import blocks, extremes
from lightning_rl.datasets.container import Trajectories, part_name
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Group, Space, Spaces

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
    actions = data.actions
    low, high = (bound.astype(np.float64) for bound in extremes(actions))
    fractional = _first(data.actions, lambda block: block % 1 != 0) if actions.dtype.kind == "f" else None
    words = [data.categories.get(name, ()) for name in data.action_names or ()]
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


def bounded(spaces: Spaces, data: Trajectories) -> Spaces:
    """Give continuous actions that have no bounds the range of the logged ones, so that their units do not matter."""
    group = spaces.groups[0]
    action = group.action
    if not action.continuous or action.finite.all():
        return spaces
    logged = np.clip(_action_space(data, False).bounds, *action.bounds)
    low, high = np.where(action.finite, action.bounds, logged).reshape(2, *action.shape)
    return replace(spaces, groups=(replace(group, action=Space.box(action.shape, low, high, action.dtype)),))


def with_names(spaces: Spaces, data: Trajectories, words: bool = True) -> Spaces:
    """Give the observation and the action the names of the columns that they were read from, and their `words`."""

    def named(space: Space, names: tuple[str, ...] | None) -> Space:
        return replace(space, columns=names or (), categories=_categories(data, names) if words else ())

    group = spaces.groups[0]
    if data.observation_names and len(group.observation) == 1 and not group.observation[0].path:
        group = replace(group, observation=(named(group.observation[0], data.observation_names),))
    return replace(spaces, groups=(replace(group, action=named(group.action, data.action_names)),))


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
    pairs = [(part_name(part.path), data.observations[part.path], part) for part in group.observation]
    for name, array, space in [*pairs, ("actions", data.actions, group.action)]:
        shape = space.shape if space is group.action else logged_shape(group, space)
        if _without_ones(array.shape[1:]) != _without_ones(shape):
            raise UsageError(
                f"{data.source}: every episode has {name} of shape {array.shape[1:]}, but {env} has {space}."
            )
        if not space.continuous and (row := _first_outside(array, space)) is not None:
            raise UsageError(
                f"{data.source}: {data.locate(row)}: {array[row].tolist()} is not among the {name} of {env}, {space}."
            )
    row = _first_outside(data.actions, group.action)
    if row is None:
        return []
    low, high = group.action.bounds
    share = sum(((block < low) | (block > high)).sum() for _, block in blocks(data.actions)) / data.actions.size
    outside = f"{share:.1%} of the action values lie outside {group.action} of {env}"
    if share > _MOST_OUTSIDE:
        raise UsageError(f"{data.source}: from {data.locate(row)}: {outside}. Convert them to its units.")
    return [f"{outside}, and are clipped."]


def _check_words(data: Trajectories, spaces: Spaces, env: str) -> None:
    if known := words_of(spaces):
        if data.categories and data.categories != known:
            words = {name: list(each) for name, each in known.items()}
            raise UsageError(f"{data.source}: its words are not those of {env}. Give categories: {words}.")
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
