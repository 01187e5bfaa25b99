"""A log is checked against itself. Where its values contradict the way that it was read, they decide."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lightning_rl.datasets.container import MASK, Ending, Trajectories, Unreadable
from lightning_rl.datasets.lags import find_next_columns
from lightning_rl.datasets.masks import with_masks_delayed, with_next_masks, without_masks
from lightning_rl.datasets.missing import settle_missing, without_incomplete_jumps
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import block_rows

# Two observations are one if they differ by less than this share of the values' range, as they do after rounding.
_ROUNDING = 1e-3
# Rows are in no order if more than this share of them does not lead to the row below.
_MOST_BREAKS = 0.1


def read_checked(read: Callable[[ReadOptions], Trajectories], options: ReadOptions) -> Trajectories:
    """Return what `read` gives, with all that the reading assumed put to the test."""
    if options.earlier:
        return settle_missing(without_incomplete_jumps(read(options)), options)
    given = options.columns or {}
    no_masks = "action_mask" in given and not given["action_mask"]
    only_next_masks = no_masks and bool(given.get("next_action_mask"))
    if only_next_masks:
        options = replace(options, columns={**given, "action_mask": given["next_action_mask"], "next_action_mask": []})
    data = read(options)
    if columns := find_next_columns(data, options):
        data = _read_again(read, options, columns)
    data = _cut_at_breaks(data, options)
    if only_next_masks:
        data = with_masks_delayed(data)
    elif no_masks:
        data = without_masks(data)
    data = with_next_masks(without_incomplete_jumps(data))
    return settle_missing(replace(data, checked=True, ends_settled=options.episodes_end is not None), options)


def _read_again(
    read: Callable[[ReadOptions], Trajectories], options: ReadOptions, columns: dict[str, list[str]]
) -> Trajectories:
    cause = "some of its inputs are others one step later"
    try:
        data = read(replace(options, columns={**(options.columns or {}), **columns}))
    except Unreadable:  # An iterator, for one, is used up.
        raise Unreadable(f"{cause}. Give columns: {columns}") from None
    return replace(data, notes=[*data.notes, f"As {cause}, it is read with columns: {columns}."])


def _cut_at_breaks(data: Trajectories, options: ReadOptions) -> Trajectories:
    """End an episode wherever the row below is not its next step."""
    unjoined, unknown = _unjoined_rows(data)
    shuffled = len(unjoined) > max(_MOST_BREAKS * (data.steps - data.episodes), 1)
    notes = []
    if shuffled:
        if options.episode_steps or options.episodes_end:
            raise Unreadable(
                "its rows do not follow each other, so episode_steps and episodes_end cannot say where episodes end. "
                "Leave them out, or give episode_steps=1 if each row is a whole episode"
            )
        # Lengths mean nothing here, so they cannot show a time limit.
        done = data.known_endings == Ending.DONE
        data = replace(data, endings=np.where(done, np.int8(Ending.TERMINAL), data.known_endings), shuffled=True)
        data = replace(data, last_unfinished=False)
        unjoined = np.union1d(unjoined, unknown)
        notes.append(
            f"{len(unjoined)} rows do not lead to the observation of the row below, so the log is read as single "
            "transitions. Its lengths and returns are not those of episodes."
        )
    elif len(others := np.setdiff1d(unjoined, data.gap_rows)):
        notes.append(
            f"Episodes are cut where the next observation is not that of the row below, which happens {len(others)} "
            f"times, first at {data.locate(others[0])}."
        )
    if options.episodes_end:
        endings = np.full(data.episodes, Ending.TERMINAL, np.int8)
        if data.last_unfinished and data.lengths[-1] < data.lengths.max():
            endings[-1] = Ending.CUT
        data = replace(data, endings=endings)
    breaks = np.setdiff1d(np.union1d(unjoined, data.gap_rows), data.last_rows)
    if len(breaks):
        data = data.cut_after(breaks)
    return replace(data, gap_rows=breaks[:0], breaks=data.breaks + len(breaks), notes=data.notes + notes)


def _unjoined_rows(data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows within episodes whose next observation is not in the row below, and those that lack one."""
    places = np.flatnonzero(~data.is_last(data.jump_rows))
    rows = data.jump_rows[places]
    differs = np.zeros(len(rows), bool)
    unknown = np.zeros(len(rows), bool)
    for path in data.jump_observations.keys() - {MASK}:
        size = block_rows(data.observations[path])
        for start in range(0, len(rows), size):
            block = slice(start, start + size)
            below = data.observations[path][rows[block] + 1].astype(np.float64)
            logged = data.jump_observations[path][places[block]]
            with np.errstate(invalid="ignore"):
                tolerance = np.fmin(_ROUNDING * (np.fmax.reduce(below) - np.fmin.reduce(below)), 0.5)
                differs[block] |= (np.abs(logged - below) > tolerance).reshape(len(below), -1).any(axis=1)
            unknown[block] |= np.isnan(logged).reshape(len(below), -1).any(axis=1)
    return rows[differs], rows[unknown]
