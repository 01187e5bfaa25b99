"""Missing values: refusing them, or applying the rule that the user picked."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.datasets.columns import element_name
from lightning_rl.datasets.container import Trajectories, Unreadable, part_name
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import Growing, blocks, by_blocks, row_blocks

ADVICE = "To go on, set missing to 'drop', 'previous' or a number"


def settle_missing(data: Trajectories, options: ReadOptions) -> Trajectories:
    """Return episodes in which every value is finite."""
    notes = []

    def settled(role: str, name: str, array: np.ndarray) -> np.ndarray:
        rule = options.rule_for(role)
        count = _count_missing(data, name, array, allowed=rule is not None)
        if not count or rule == "drop":
            return array
        if rule == "previous":
            notes.append(f"{count} missing values of the {name} repeat the previous one of their episode, if any.")
            return _carried_forward(array, data.starts)
        if any(column in data.categories for column in data.names_of(role)):
            raise Unreadable(f"the {name} have words, for which a number cannot stand. Use 'drop' or 'previous'")
        notes.append(f"{count} missing values of the {name} are set to {rule:g}.")
        return by_blocks(lambda block: np.where(np.isnan(block), np.float32(rule), block), array)

    data = replace(
        data,
        observations={path: settled("observations", part_name(path), x) for path, x in data.observations.items()},
        actions=settled("actions", "actions", data.actions),
        rewards=None if data.rewards is None else settled("rewards", "rewards", data.rewards),
    )
    data = replace(data, notes=data.notes + notes)
    if options.missing is None:
        return data
    arrays = (*data.observations.values(), data.actions, data.rewards)
    dropped = _incomplete([array for array in arrays if array is not None])
    return _without(data, dropped) if dropped.any() else data


def blanked(array: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return an array with NaN for each of the `missing_values`. Bytes, as in images, are never missing."""

    def found(block: np.ndarray) -> np.ndarray:
        return np.isin(block.astype(np.float32), np.array(options.missing_numbers, np.float32))

    if not options.missing_numbers or array.itemsize == 1 or not any(found(x).any() for x in row_blocks(array)):
        return array
    return by_blocks(lambda block: np.where(found(block), np.float32(np.nan), block.astype(np.float32)), array)


def with_blanks(data: Trajectories, options: ReadOptions) -> Trajectories:
    """Return episodes with NaN for each of the `missing_values`. Those with words came from a table, and have them."""
    if not options.missing_numbers or data.categories:
        return data
    data = replace(data, jump_observations={path: blanked(x, options) for path, x in data.jump_observations.items()})
    observations = {path: blanked(part, options) for path, part in data.observations.items()}
    rewards = None if data.rewards is None else blanked(data.rewards, options)
    return replace(data, observations=observations, actions=blanked(data.actions, options), rewards=rewards)


def without_incomplete_jumps(data: Trajectories) -> Trajectories:
    """Leave out the next observations that have a gap in them."""
    if not len(data.jump_rows):
        return data
    return data.with_jumps(np.flatnonzero(~_incomplete(list(data.jump_observations.values()))))


def _count_missing(data: Trajectories, name: str, array: np.ndarray, allowed: bool) -> int:
    if array.dtype.kind != "f":
        return 0
    count = 0
    for start, block in blocks(array):
        if np.isfinite(block).all():
            continue
        count += int(np.isnan(block).sum())
        refused = np.isinf(block) if allowed else ~np.isfinite(block)
        if refused.any():
            row, column = np.argwhere(refused)[0]
            place = f"{data.locate(start + row)}: {element_name(name, column, block.shape[1])}"
            if np.isnan(block[row, column]):
                raise Unreadable(f"{place} is NaN or missing. {ADVICE}")
            raise Unreadable(f"{place} is infinite, or too large for float32")
    return count


def _carried_forward(array: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Fill each NaN with the value above it, but never from another episode."""
    filled = Growing()
    above = np.full((1, array[0].size), np.nan, array.dtype)
    for start, block in blocks(array):
        rows = np.arange(len(block))
        kept = ~np.isnan(block) | np.isin(start + rows, starts)[:, None]
        sources = np.maximum.accumulate(np.where(kept, rows[:, None] + 1, 0))
        block = np.take_along_axis(np.concatenate([above, block]), sources, axis=0)
        filled.add(block.reshape(-1, *array.shape[1:]))
        above = block[-1:]
    return filled.finish()


def _incomplete(arrays: list[Any]) -> np.ndarray:
    def has_gap(block: np.ndarray) -> np.ndarray:
        return ~np.isfinite(block).all(axis=tuple(range(1, block.ndim)))

    return np.logical_or.reduce([by_blocks(has_gap, array) for array in arrays])


def _without(data: Trajectories, dropped: np.ndarray) -> Trajectories:
    """Leave rows out. An episode is cut off before each, so that no transition spans the hole."""
    if dropped.all():
        raise Unreadable("every row has a missing value. Leave out the columns that are empty")
    last = np.append(dropped[1:], True)
    last[data.last_rows] = True
    ends = np.flatnonzero(last & ~dropped)
    holes = np.flatnonzero(dropped)
    kept = data.ending_at(ends).with_jumps(np.flatnonzero(~dropped[data.jump_rows])).at(np.flatnonzero(~dropped))
    note = f"{len(holes)} rows with missing values are left out and end their episodes, from {data.locate(holes[0])}."
    last_rows = ends - np.searchsorted(holes, ends)
    goes_on = (np.diff(data.origins[data.episode_of(ends)]) == 0) & data.checked
    return replace(
        kept,
        jump_rows=kept.jump_rows - np.searchsorted(holes, kept.jump_rows),
        lengths=np.diff(last_rows, prepend=-1),
        break_rows=last_rows[:-1][goes_on],
        notes=[*data.notes, note],
    )
