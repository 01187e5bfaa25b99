"""Logs that are named arrays with one row per step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.datasets.actions import as_actions, nested_actions
from lightning_rl.datasets.arrays import as_column, as_parts, column_widths, count_rows, declared_size
from lightning_rl.datasets.boundaries import Markers, form_episodes
from lightning_rl.datasets.columns import END_FLAGS, FLAGS, MARKERS, Roles, joined_names, match_columns
from lightning_rl.datasets.container import Trajectories, Unreadable, part_name
from lightning_rl.datasets.endings import logged_next
from lightning_rl.datasets.episodic import from_episodes
from lightning_rl.datasets.ids import Ids
from lightning_rl.datasets.masks import as_masks, with_found_masks
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.precision import Precision
from lightning_rl.datasets.storage import BLOCK_ELEMENTS, by_blocks, is_on_disk, join, row_blocks


def from_flat(source: Mapping[str, object], options: ReadOptions) -> Trajectories:
    """Read named arrays of equal length. Those with no role are never loaded."""
    source = with_found_masks(source, options)
    roles = match_columns(filter(lambda key: isinstance(key, str), source), options.columns, "key", options.earlier)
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
    flags = {role: _flags(columns, roles[role]) for role in FLAGS if role in roles}
    following = logged_next(source, roles, observations, options.earlier)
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


def _flags(columns: Mapping[str, np.ndarray], names: list[str]) -> np.ndarray:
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
