"""The spaces of logged data, and whether it fits an env's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lightning_rl.datasets.actions import LoggedActions, positional_note
from lightning_rl.datasets.container import MASK, Trajectories, dotted, part_name
from lightning_rl.datasets.masks import check_masks
from lightning_rl.datasets.storage import blocks, extremes
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Composite, Group, Kind, Space, Spaces, from_leaves
from lightning_rl.spaces.array import mostly_outside

# Whole numbers are taken for choices up to this many values: as integers, and when stored as floats or in a table.
_MOST_INTEGER_CHOICES = 4096
_MOST_FLOAT_CHOICES = 256
# Beyond these few, floats are choices only if the log has enough steps for each. Otherwise they are rounded.
FEW_CHOICES = 32
_STEPS_FOR_A_CHOICE = 10
_SAMPLED_ELEMENTS = 2**18


def infer_spaces(data: Trajectories, discrete: bool | None = None, many_choices: bool = True) -> Spaces:
    """Return the spaces that the source declares, or else those that its values suggest.

    Args:
        discrete: Whether the actions are choices, in place of the guess.
        many_choices: Whether floats may be guessed to be more than `FEW_CHOICES` choices.
    """
    if data.spaces is not None and discrete in (None, not data.spaces.groups[0].action.continuous):
        return _with_masks(bounded(data.spaces, data), data)
    action = _action_space(data, data.discrete if discrete is None else discrete, many_choices)
    parts = []
    for path, part in data.observations.items():
        low, high = {"uint8": (0, 255), "bool": (0, 1)}.get(part.dtype.name, (-np.inf, np.inf))
        dtype = part.dtype if high < np.inf else np.float32
        if path != MASK or (action.continuous and () not in data.observations):
            parts.append(Space.of("box", part.shape[1:] or (1,), dtype, low, high, path))
    return _with_masks(Spaces.single(tuple(parts), action), data)


def _with_masks(spaces: Spaces, data: Trajectories) -> Spaces:
    group = spaces.groups[0]
    if data.checked and data.masks is not None and group.action.choices:
        return replace(spaces, groups=(replace(group, masked=True),))
    return spaces


def _action_space(data: Trajectories, discrete: bool | None, many_choices: bool) -> Space:
    if data.action_parts:
        return from_leaves(_part_spaces(data, discrete))
    actions = data.actions
    low, high = (bound.astype(np.float64) for bound in extremes(actions))
    fractional = _first(data.actions, lambda block: block % 1 != 0) if actions.dtype.kind == "f" else None
    counts = np.array([len(data.categories.get(name, ())) for name in data.names_of("actions")])
    has_categories = counts.any()
    if has_categories:
        if fractional is not None and discrete is None:
            return _categories_and_numbers(data)
        if discrete is False or len(counts) != len(low):
            raise UsageError(f"{data.source}: its actions hold words, so each must be one choice, and not continuous.")
        discrete = True
        low = np.where(counts, 0, low)
        high = np.where(counts, counts - 1, high)
    flags = data.masks[0].size if data.checked and data.masks is not None else 0
    if discrete is None:
        span = (high - np.minimum(low, 0)).max()
        if fractional is not None or not (flags or 0 < span < _most_choices(data, many_choices)):
            return _box(data, actions, actions.shape[1:] or (1,), rounded=True)
    elif not discrete:
        return _box(data, actions, actions.shape[1:] or (1,), rounded=False)
    if fractional is not None:
        raise UsageError(f"{data.source}: {data.locate(fractional)}: the action is not whole, so it is no choice.")
    # A source that declares choices counts them from 0. Elsewhere, values below the logged ones may not be allowed.
    first = np.minimum(low, 0) if data.discrete else low
    if flags and not has_categories and flags != (high - first + 1).sum():  # The masks know of choices never made.
        first = np.minimum(low, 0)
        if len(low) == 1:
            high = np.maximum(high, first + flags - 1)
    if len(low) == 1:
        return Space.discrete(int(high[0] - first[0]) + 1, int(first[0]))
    return Space.of("multi_discrete", low.shape, np.int64, first, high)


def _most_choices(data: Trajectories, many_choices: bool) -> int:
    if data.actions.dtype.kind != "f":
        return _MOST_INTEGER_CHOICES
    if not (many_choices and data.checked):
        return FEW_CHOICES
    return int(np.clip(data.steps // _STEPS_FOR_A_CHOICE, FEW_CHOICES, _MOST_FLOAT_CHOICES))


def _box(data: Trajectories, actions: np.ndarray, shape: tuple[int, ...], rounded: bool) -> Space:
    """Describe real numbers by their logged range. If `rounded`, those that are always whole stay so."""
    low, high = extremes(actions)
    space = Space.box(shape, low.reshape(shape), high.reshape(shape))
    if not data.checked:
        return space
    sample = actions[np.random.default_rng(0).permutation(len(actions))[: _SAMPLED_ELEMENTS // space.size + 1]]
    deciles = np.quantile(sample.reshape(len(sample), -1).astype(np.float64), np.arange(1, 10) / 10, axis=0)
    space = replace(space, deciles=tuple(map(tuple, deciles.tolist())))
    if not rounded:
        return space
    whole = np.logical_and.reduce([(block % 1 == 0).all(axis=0) for _, block in blocks(actions)])
    return replace(space, whole=tuple(np.flatnonzero(whole & (low < high)).tolist()))


def whole_number_notes(data: Trajectories, action: Space) -> list[str]:
    """Say what was made of whole numbers among the actions, where the source does not say what they are."""
    if data.spaces is not None or data.discrete or data.masks is not None or action.categories:
        return []
    if action.continuous and not any(leaf.whole for leaf in action.leaves):
        return []
    if not action.continuous:
        return [
            f"Its actions are whole numbers, and are taken to be the choices of {action}. If any number between them "
            "would do, set discrete_actions=False."
        ]
    which = "Its actions"
    if 0 < len(action.whole) < action.size:
        which = f"The elements {list(action.whole)} of its actions"
    return [
        f"{which} are whole numbers, so the policy rounds its own. If any number between them would do, set "
        "discrete_actions=False."
    ]


def _part_spaces(data: Trajectories, discrete: bool | None) -> list[Space]:
    """Describe each part of the actions. One of floats is continuous, and one of integers may be a choice."""
    found = []
    start = 0
    for path, (shape, whole) in data.action_parts.items():
        values = data.actions[:, start : start + math.prod(shape)]
        start += values.shape[1]
        own = replace(data, observations={}, actions=values.astype(np.int64) if whole else values, action_parts={})
        flat = _action_space(own, False if discrete is None and not whole else discrete, many_choices=True)
        low, high = (bound.reshape(shape) for bound in flat.bounds)
        kind: Kind = "box"
        if not flat.continuous:
            kind = "multi_discrete" if shape else "discrete"
        found.append(
            replace(Space.of(kind, shape, flat.dtype, low, high, path), whole=flat.whole, deciles=flat.deciles)
        )
    return found


def _categories_and_numbers(data: Trajectories) -> Space:
    """Describe a table's actions as a Dict of its columns, in which those with words are the choices."""
    parts = []
    start = 0
    for name in data.action_names or ():
        width = data.widths.get(name, 1)
        categories = data.categories.get(name)
        if categories:
            part = replace(Space.discrete(len(categories)), columns=(name,), categories=((name, categories),))
        else:
            part = _box(data, data.actions[:, start : start + width], (width,) if width > 1 else (), rounded=True)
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


def with_names(spaces: Spaces, data: Trajectories, of_env: bool = False) -> Spaces:
    """Give the observation and the action the names of the columns that they were read from.

    Args:
        of_env: Whether the spaces are an env's, which has numbers in place of the log's categories.
    """

    def named(space: Space, names: tuple[str, ...]) -> Space:
        categories = tuple((name, data.categories[name]) for name in names if name in data.categories and not of_env)
        guessed = tuple(name for name, _ in categories if name in data.guessed_order)
        return replace(space, columns=names, categories=categories, guessed_order=guessed)

    group = spaces.groups[0]
    if data.observation_names and len(group.observation) == 1 and not group.observation[0].path:
        group = replace(group, observation=(named(group.observation[0], data.observation_names),))
    if not (of_env and isinstance(group.action, Composite)):  # An env's parts have names of their own.
        group = replace(group, action=named(group.action, data.names_of("actions")))
    return replace(spaces, groups=(group,))


def check_columns(data: Trajectories, spaces: Spaces) -> None:
    """Refuse data whose columns are those of a model, but in another order."""
    group = spaces.groups[0]
    group.observation[0].check_order(data.observation_names, "observations", data.source)
    group.action.check_order(data.action_names, "actions", data.source)


def check_fits(data: Trajectories, spaces: Spaces, env: str, clip: bool = False) -> list[str]:
    """Refuse data that cannot have come from an env with these spaces. Return notes on what only nearly fits.

    Args:
        clip: Whether to accept actions that lie mostly outside the bounds.
    """
    if spaces.multi_agent:
        raise UsageError(f"{data.source}: it logs one agent, but {env} has several.")
    _check_categories(data, spaces, env)
    group = spaces.groups[0]
    paths = [part.path for part in group.observation]
    if {*data.observations, MASK} != {*paths, MASK}:
        ours, theirs = (", ".join(map(part_name, names)) for names in (data.observations, paths))
        raise UsageError(f"{data.source}: every episode has {ours}, but {env} has {theirs}.")
    for part in group.observation:
        _check_array(data, part_name(part.path), data.observations[part.path], part, logged_shape(group, part), env)
    # It refuses other parts.
    action = group.action
    notes = positional_note(data, group.action, env)
    if isinstance(action, Composite) and data.actions[0].size != action.size:
        raise UsageError(f"{data.source}: its actions have {data.actions[0].size} numbers, but {env} has {action}.")
    for leaf in action.leaves:
        values = LoggedActions(data, action).of_leaf(leaf)
        name = dotted("actions", *leaf.path)
        _check_array(data, name, values, leaf, (leaf.size,) if leaf.path else leaf.shape, env)
        notes += _clipping_note(data, values, leaf, env, clip)
    check_masks(data, group, env)
    return notes


def _check_array(
    data: Trajectories, name: str, array: np.ndarray, space: Space, shape: tuple[int, ...], env: str
) -> None:
    if _without_ones(array.shape[1:]) != _without_ones(shape):
        raise UsageError(f"{data.source}: every episode has {name} of shape {array.shape[1:]}, but {env} has {space}.")
    row = None if space.continuous else _first_outside(array, space)
    if row is not None:
        raise UsageError(
            f"{data.source}: {data.locate(row)}: {array[row].tolist()} is not among the {name} of {env}, {space}."
        )


def _clipping_note(data: Trajectories, actions: np.ndarray, space: Space, env: str, clip: bool) -> list[str]:
    row = _first_outside(actions, space)
    if row is None:
        return []
    low, high = space.bounds
    share = sum(((block < low) | (block > high)).sum() for _, block in blocks(actions)) / actions.size
    part = f" of {space.name!r}" if space.path else ""
    outside = f"{share:.1%} of the action values{part} lie outside {space} of {env}"
    shares = np.sum([space.outside(block).sum(axis=0) for _, block in blocks(actions)], axis=0) / len(actions)
    if data.checked and not clip and mostly_outside(shares):
        worst = f", and {shares.max():.1%} of element {shares.argmax()}" if space.size > 1 else ""
        raise UsageError(
            f"{data.source}: from {data.locate(row)}: {outside}{worst}. Convert them to its units. If they are in "
            "those, and are meant to be clipped, set clip_actions=True."
        )
    return [f"{outside}, and are clipped."]


def check_same_categories(data: Trajectories, known: Mapping[str, Sequence[str]], owner: str) -> None:
    """Refuse a log that numbers its words otherwise than `owner` does, if both have any."""
    if known and data.categories and data.categories != known:
        lists = {name: list(each) for name, each in known.items()}
        raise UsageError(f"{data.source}: its words are not those of {owner}. Give categories: {lists}.")


def _check_categories(data: Trajectories, spaces: Spaces, env: str) -> None:
    known = spaces.categories
    if known:
        check_same_categories(data, known, env)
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
