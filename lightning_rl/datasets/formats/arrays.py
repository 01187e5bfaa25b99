"""Logs that are named arrays: each episode's apart, or all in one with a row for each step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.datasets.arrays import (
    Precision,
    as_actions,
    as_column,
    as_parts,
    check_rows,
    column_widths,
    count_rows,
    declared_size,
    describe_actions,
    nested_actions,
)
from lightning_rl.datasets.boundaries import (
    Ids,
    Markers,
    endings_of,
    ends_within,
    find_gaps,
    form_episodes,
    jumps,
    kept_apart,
    lengths_by_numbers,
    logged_next,
    with_time_limits,
)
from lightning_rl.datasets.columns import END_FLAGS, FLAGS, MARKERS, Roles, joined_names, listed, match_columns
from lightning_rl.datasets.container import (
    MASK,
    ActionParts,
    PartPath,
    Parts,
    Rules,
    Trajectories,
    Unreadable,
    cut_lengths,
    part_labels,
    part_name,
)
from lightning_rl.datasets.masks import as_masks, with_found_masks
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import BLOCK_ELEMENTS, Growing, by_blocks, is_on_disk, join, on_disk, row_blocks

_Episode = dict[PartPath, np.ndarray]
_ACTIONS, _REWARDS = ("actions",), ("rewards",)


def from_episodes(episodes: Iterable[object], options: ReadOptions) -> Trajectories:
    """Read one mapping of arrays per episode. Observations may have one more row than the rest: the final one."""
    joined: dict[PartPath, Growing] = defaultdict(Growing)
    jump_parts: dict[PartPath, Growing] = defaultdict(Growing)
    jump_rows, precision, size = Growing(), Precision(), 0
    labels: list[int] = []
    first: _Episode = {}
    action_parts: ActionParts = {}
    lengths, endings, groups, empty = [], [], [], []
    roles_by_keys: dict[tuple[str, ...], Roles] = {}
    seen: dict[str, int] = {}
    widths: dict[str, int] = {}
    numbers = Growing()
    for index, item in enumerate(episodes):
        try:
            if not isinstance(item, Mapping):
                raise Unreadable(f"it is a {type(item).__name__}, not a dict of arrays")
            episode = with_found_masks(item, options)
            # Keys are joined in the order in which they first appeared, whatever their order in this episode.
            keys = tuple(
                sorted((x for x in episode if isinstance(x, str)), key=lambda x: seen.setdefault(x, len(seen)))
            )
            if keys not in roles_by_keys:
                roles_by_keys[keys] = match_columns(keys, options.columns, "key", options.rules)
            roles = roles_by_keys[keys]
            size += sum(declared_size(episode[x]) for role in roles if role != "next_observations" for x in roles[role])
            options.check_size(size)
            with on_disk(None):
                actions, own_parts = as_actions(episode, roles)
                arrays, following = _load(episode, roles, actions, options.rules)
            if (steps := len(arrays[_ACTIONS])) == 0:
                empty.append(index)
                continue
            if first:
                _check_alike(arrays, first, labels[0])
                if (ours := describe_actions(own_parts)) != (theirs := describe_actions(action_parts)):
                    raise Unreadable(f"it has {ours}, but episode {labels[0]} has {theirs}")
        except Unreadable as error:
            raise Unreadable(f"episode {index}: {error}") from None
        first = first or arrays
        widths = widths or column_widths(episode, roles["observations"]) | column_widths(episode, roles["actions"])
        action_parts = {
            x: (shape, whole and action_parts.get(x, own_parts[x])[1]) for x, (shape, whole) in own_parts.items()
        }
        labels.append(index)
        observations = {path[1:]: part for path, part in arrays.items() if path[0] == "observations"}
        flags = _flags(episode, roles, steps)
        own_lengths, own_endings = _divide(flags, observations, following, arrays.get(_REWARDS), options)
        lengths.append(own_lengths)
        endings.append(own_endings)
        numbers.add(_step_numbers(episode, roles, steps))
        groups.append("/".join(np.ravel(episode[name])[:1].astype(str)[0] for name in roles.get("group", ())))
        precision.add_source(episode, roles)
        if following is not None:
            if options.episode_steps and options.rules == Rules.CURRENT:  # Each part will need its final observation.
                own_lengths = cut_lengths(own_lengths, options.episode_steps)
            with on_disk(None):
                rows, parts = kept_apart(observations, following, own_lengths)
            jump_rows.add(joined[_ACTIONS].rows + rows)
            for path, part in parts.items():
                jump_parts[path].add(part)
        for path, array in arrays.items():
            joined[path].add(array)
    if not first:
        raise Unreadable("it holds no steps")
    arrays = {path: joined[path].finish() for path in first}
    actions, rewards = arrays.pop(_ACTIONS), arrays.pop(_REWARDS, None)
    notes = [f"Episodes with no steps are left out: {listed(empty)}."] if empty else []
    counts = np.array([len(each) for each in lengths])
    data = Trajectories(
        {path[1:]: part for path, part in arrays.items()},
        actions,
        rewards,
        np.concatenate(lengths),
        labels=part_labels(labels, counts),
        notes=[*notes, *precision.notes],
        observation_names=joined_names(roles["observations"]),
        action_names=joined_names(roles["actions"]),
        endings=np.concatenate(endings),
        jump_rows=jump_rows.finish().astype(np.int64, copy=False),
        jump_observations={path: part.finish() for path, part in jump_parts.items()},
        groups=np.repeat(groups, counts).tolist() if "group" in roles else None,
        widths=widths,
        action_parts=action_parts,
    )
    return _with_gaps(data, numbers.finish(), options)


def _divide(
    flags: dict[str, np.ndarray],
    observations: Parts,
    following: Parts | None,
    rewards: np.ndarray | None,
    options: ReadOptions,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the length and the `Ending` of each episode that the flags of one dict mark."""
    last = np.zeros(count_rows(observations), bool)
    last[-1] = True
    if options.rules == Rules.CURRENT and any(values[:-1].any() for values in flags.values()):
        unjoined = None if following is None else jumps(observations, following)
        last |= ends_within(flags, last, unjoined, rewards)
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    return lengths, endings_of({role: values[last] for role, values in flags.items()}, len(lengths))


def _with_gaps(data: Trajectories, numbers: np.ndarray, options: ReadOptions) -> Trajectories:
    """Note where the step numbers skip some, if each episode has them."""
    if options.rules < Rules.CURRENT or len(numbers) < data.steps:
        return data
    last = np.zeros(data.steps, bool)
    last[data.last_rows] = True
    notes = list(data.notes)
    gap_rows = find_gaps(Markers({}), numbers, last, options, notes)
    data = replace(data, notes=notes, gap_rows=gap_rows)
    if options.max_gap is not None and len(gap_rows):
        return data.cut_after(gap_rows)
    return with_time_limits(data, lengths_by_numbers(data, numbers), options)


def _flags(episode: Mapping[str, object], roles: Roles, steps: int) -> dict[str, np.ndarray]:
    """Return each kind of end flag at each step. One value for the whole episode is that of its last step."""
    flags = {role: np.zeros(steps, bool) for role in END_FLAGS if role in roles}
    for role, flagged in flags.items():
        for name in roles[role]:
            values = np.atleast_1d(np.asarray(episode[name]))
            flagged[-len(values) :] |= values.reshape(len(values), -1)[:, -1] == 1
    return flags


def _step_numbers(episode: Mapping[str, object], roles: Roles, steps: int) -> np.ndarray:
    """Return the number of each step, or none unless the episode has a rising one for each."""
    if "step" in roles and count_rows(episode[roles["step"][0]]) in (steps, steps + 1):
        with suppress(ValueError, TypeError, Unreadable):
            numbers = np.asarray(episode[roles["step"][0]], np.float64)[:steps].reshape(steps)
            if (np.diff(numbers) > 0).all():
                return numbers
    return np.zeros(0)


def _load(
    episode: Mapping[str, object], roles: Roles, actions: np.ndarray, rules: Rules
) -> tuple[_Episode, Parts | None]:
    """Return an episode's arrays, and its next observations if it has them."""
    arrays: _Episode = {_ACTIONS: actions}
    steps = len(arrays[_ACTIONS])
    if "rewards" in roles:
        arrays[_REWARDS] = as_column(episode[roles["rewards"][0]], "rewards").astype(np.float32, copy=False)
    parts = as_parts(episode, roles["observations"])
    masks = as_masks(episode, roles.get("action_mask", ()))
    for path, part in (parts | masks).items():
        arrays["observations", *path] = part[:-1] if len(part) == steps + 1 else part
    # A flag may also be one value for the whole episode.
    flags = {name: np.asarray(episode[name]) for role in END_FLAGS for name in roles.get(role, ())}
    flags = {name: values for name, values in flags.items() if values.ndim}
    check_rows({_name(path): array for path, array in arrays.items()} | flags, steps, "actions")
    if all(len(part) == steps + 1 for part in parts.values()):
        following: Parts | None = {path: part[1:] for path, part in parts.items()}
    else:
        following = logged_next(episode, roles, parts, rules)
    if following is not None and masks and len(masks[MASK]) == steps + 1:
        following[MASK] = masks[MASK][1:]
    return arrays, following


def _name(path: PartPath) -> str:
    return part_name(path[1:]) if path[0] == "observations" else str(path[0])


def _check_alike(arrays: _Episode, first: _Episode, label: int) -> None:
    if arrays.keys() != first.keys():
        ours, theirs = (listed([_name(path) for path in one]) for one in (arrays, first))
        raise Unreadable(f"it has {ours}, but episode {label} has {theirs}")
    for path, array in arrays.items():
        if array.shape[1:] != first[path].shape[1:]:
            shapes = f"{array.shape[1:]}, but {first[path].shape[1:]} in episode {label}"
            raise Unreadable(f"the rows of {_name(path)} have shape {shapes}")


def from_flat(source: Mapping[str, object], options: ReadOptions) -> Trajectories:
    """Read named arrays of equal length. Those with no role are never loaded."""
    source = with_found_masks(source, options)
    roles = match_columns(filter(lambda key: isinstance(key, str), source), options.columns, "key", options.rules)
    if options.one_of_many and _is_one_episode(source, roles):
        return from_episodes([source], options)
    counted = [name for role, names in roles.items() if role != "next_observations" for name in names]
    options.check_size(sum(declared_size(source[name]) for name in counted))

    observations, (actions, action_parts) = as_parts(source, roles["observations"]), as_actions(source, roles)
    columns = {
        name: _labels(source[name]) if role in ("episode", "group", "step") else as_column(source[name], repr(name))
        for role in ("rewards", "group", *MARKERS)
        for name in roles.get(role, ())
    }
    flags = {role: _column_flags(columns, roles[role]) for role in FLAGS if role in roles}
    following = logged_next(source, roles, observations, options.rules)
    observations |= as_masks(source, roles.get("action_mask", ()))
    parts = {part_name(path): part for path, part in observations.items()}
    _check_lengths(parts | {repr(name): column for name, column in columns.items()}, len(actions), flags)
    rewards, steps = (columns[roles[role][0]] if role in roles else None for role in ("rewards", "step"))
    if steps is not None and (steps.dtype.kind not in "iufM" or len(roles["step"]) > 1):
        raise Unreadable(f"{roles['step'][0]!r} holds no step numbers. Ignore it with columns: {{step: []}}")

    markers, notes, ids = Markers(flags, steps), list[str](), Ids(roles)
    if steps is not None and steps.dtype.kind == "M":
        seconds = by_blocks(lambda times: (times - np.datetime64(0, "s")) / np.timedelta64(1, "s"), steps)
        markers = Markers(flags, seconds, timed=True)
    if ids.columns:
        for start in range(0, len(actions), BLOCK_ELEMENTS):
            block = [columns[name][start : start + BLOCK_ELEMENTS] for name in ids.columns]
            ids.add("", block, len(block[0]))
        markers = ids.mark(markers, notes)
    if rewards is not None and rewards.dtype != np.float32:
        rewards = by_blocks(lambda block: block.astype(np.float32), rewards)
    data = Trajectories(
        observations,
        actions,
        rewards,
        np.array([len(actions)]),
        observation_names=joined_names(roles["observations"]),
        action_names=joined_names(roles["actions"]),
        widths=column_widths(source, roles["observations"]) | column_widths(source, roles["actions"]),
        action_parts=action_parts,
    )
    data = form_episodes(data, following, markers, options)
    precision = Precision()
    precision.add_source(source, roles)
    return replace(data, notes=[*notes, *data.notes, *precision.notes])


def _is_one_episode(source: Mapping[str, object], roles: Roles) -> bool:
    """Whether a file has nothing that could divide it, or has a final observation after those of its steps."""
    if not roles.keys() & {*MARKERS, "next_observations"}:
        return True
    return count_rows(source[roles["observations"][0]]) == count_rows(nested_actions(source, roles)) + 1


def _labels(value: Any) -> np.ndarray:
    """Load ids or step numbers at full precision. They may be text."""
    mapped = is_on_disk() and getattr(value, "shape", None) and value.dtype.kind in "iuf"
    array = (join(row_blocks(value)) if mapped else np.asarray(value)).reshape(-1)
    if array.dtype.kind in "fM" and not np.isfinite(array).all():
        raise Unreadable(f"row {np.isfinite(array).argmin()} has no episode id or step number")
    return array


def _column_flags(columns: Mapping[str, np.ndarray], names: list[str]) -> np.ndarray:
    """Return where any of the named flags is set."""
    for name in names:
        wrong = np.flatnonzero((columns[name] != 0) & (columns[name] != 1))
        if len(wrong):
            episode = np.count_nonzero(columns[name][: wrong[0]])
            raise Unreadable(f"episode {episode}, row {wrong[0]}: {name!r} is {columns[name][wrong[0]]}, not 0 or 1")
    rows = min(len(columns[name]) for name in names)
    return by_blocks(lambda *blocks: np.logical_or.reduce(blocks), *(columns[name][:rows] for name in names))


def _check_lengths(arrays: Mapping[str, np.ndarray], rows: int, flags: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if len(array) != rows:
            shared = max(min(len(array), rows), 1) - 1
            ends = [np.flatnonzero(flags[role][:shared]) for role in END_FLAGS if role in flags]
            where = f"episode {len(np.unique(np.concatenate(ends)))}: " if ends else ""
            raise Unreadable(f"{where}{name} has {len(array)} rows, but the actions have {rows}")
    if rows == 0:
        raise Unreadable("it holds no steps")
