"""Tables with one row per step. Whether from a file or from memory, each becomes episodes in `from_frame`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.arrays import as_vectors
from lightning_rl.datasets.cells import DECIMAL_WITHIN, BadCell, decimal_mark, flags, labels, number, numbers
from lightning_rl.datasets.columns import END_FLAGS, FLAGS, Roles, listed, match_columns
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.flat import from_flat
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.totals import ends_in_sums, labelled_totals

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def from_frame(frame: "DataFrame", options: ReadOptions) -> Trajectories:
    """Read a table whose cells are numbers, arrays or text. Messages name a row by its index, as in "line 7"."""
    names = [str(name).strip() for name in frame.columns]
    roles = table_roles(names, options)
    frame = frame.set_axis(names, axis="columns")
    frame = _without(frame, frame.isna().to_numpy().all(axis=1))
    if frame.empty:
        raise Unreadable("it has a header but no steps")
    notes = _column_notes(names, roles, options)

    if not options.as_released and (totals := labelled_totals(frame, roles)).any():
        notes.append(_totals_note(frame, totals))
        frame = _without(frame, totals)
    arrays = _parse(frame, roles, options, notes)
    measured = [arrays[role] for role in ("observations", "actions", "rewards") if role in arrays]
    if not options.as_released and ends_in_sums(measured):
        notes.append(_totals_note(frame, np.arange(len(frame)) == len(frame) - 1))
        arrays = {role: values[:-1] for role, values in arrays.items()}

    data = from_flat(arrays, options, {role: [role] for role in arrays})
    return replace(
        data,
        notes=data.notes + notes,
        observation_names=tuple(roles["observations"]),
        action_names=tuple(roles["actions"]),
    )


def table_roles(names: Sequence[str], options: ReadOptions, place: str = "the header") -> Roles:
    """Return the columns that are read, by their roles. `place` says where the names stand, for a message."""
    roles = match_columns(dict.fromkeys(filter(None, names)), options.columns, "column")
    following = roles.get("next_observations", ())
    if len(following) != len(roles["observations"]) or any(names.count(name) > 1 for name in following):
        roles.pop("next_observations", None)
    if repeated := [name for used in roles.values() for name in used if names.count(name) > 1]:
        raise Unreadable(f"{place}: more than one column is called {listed(repeated)}")
    return roles


def locate_row(frame: "DataFrame", roles: Roles, position: int) -> str:
    """Name a row's episode and line, for a message."""

    def count_flags(rows: "DataFrame") -> int:
        return int(rows.map(lambda cell: number(str(cell).replace(",", "."), ".") == 1).any(axis=1).sum())

    row = _row_name(frame, position)
    if "episode" in roles:
        ids = labels(frame[roles["episode"][0]].iloc[: position + 1])
        return f"episode {next(filter(None, ids[::-1]), '0')[:40]}, {row}"
    if ends := [name for role in END_FLAGS for name in roles.get(role, ())]:
        return f"episode {count_flags(frame[ends].iloc[:position])}, {row}"
    if "episode_starts" in roles:
        return f"episode {count_flags(frame[roles['episode_starts']].iloc[1 : position + 1])}, {row}"
    return row


def _row_name(frame: "DataFrame", position: int) -> str:
    return f"{frame.index.name or 'row'} {frame.index[position]}"


def _without(frame: "DataFrame", rows: np.ndarray) -> "DataFrame":
    return frame[~rows] if rows.any() else frame


def _totals_note(frame: "DataFrame", totals: np.ndarray) -> str:
    places = [_row_name(frame, position) for position in np.flatnonzero(totals)[:13]]
    return f"These rows sum up others, and are left out: {', '.join(places[:12])}{', ...' * (len(places) > 12)}."


def _column_notes(names: list[str], roles: Roles, options: ReadOptions) -> list[str]:
    notes = []
    for role in ("observations", "actions"):
        guessed = role not in (options.columns or {})
        if guessed and len(roles[role]) > 1 and not all(re.search(r"\d", name) for name in roles[role]):
            notes.append(f"The {role} have no numbers in their names, and are in this order: {listed(roles[role])}.")
    if unused := [name for name in names if name and not any(name in used for used in roles.values())]:
        notes.append(f"These columns are not used: {listed(unused)}.")
    return notes


def _parse(frame: "DataFrame", roles: Roles, options: ReadOptions, notes: list[str]) -> dict[str, np.ndarray]:
    """Return one array for each role and add to `notes`, or refuse the first row with a bad cell."""
    numeric = [name for role, names in roles.items() if role != "episode" for name in names]
    decimal = options.decimal or decimal_mark(frame.head(DECIMAL_WITHIN)[numeric].to_numpy(object).ravel())
    arrays, faults = {}, []
    for role, names in roles.items():
        columns = {}
        for name in names:
            try:
                columns[name] = _parse_column(frame[name], role, decimal)
            except BadCell as bad:
                if role == "next_observations":
                    break
                advice = ". If it holds no step numbers, ignore it with columns: {step: []}" * (role == "step")
                faults.append((bad.index, f"{name!r} {bad.cause}{advice}"))
        if not faults and len(columns) == len(names):
            if role in ("observations", "actions") and (coarse := [x for x in names if _loses_detail(columns[x])]):
                notes.append(
                    f"These columns vary too little for their size, and 32-bit numbers lose that: {listed(coarse)}. "
                    "Subtract a constant from each, here and where the policy is used."
                )
            arrays[role] = _join(columns, role)
    if faults:
        position, cause = min(faults, key=lambda fault: fault[0])
        raise Unreadable(f"{locate_row(frame, roles, position)}: {cause}")
    return arrays


def _loses_detail(values: np.ndarray) -> bool:
    """Whether fewer than a hundred 32-bit numbers span the values, as with a Unix time or a meter's reading."""
    low, high = float(values.min()), float(values.max())
    step = np.finfo(np.float32).eps.item() * max(-low, high)
    return step / 1e4 < high - low < 100 * step  # Less than that is the rounding of a constant.


def _join(columns: dict[str, np.ndarray], role: str) -> np.ndarray:
    if role in FLAGS:
        return np.logical_or.reduce(list(columns.values()))
    if role in ("episode", "step"):
        return next(iter(columns.values()))
    values = as_vectors(columns, list(columns))
    # A file does not say whether numbers are integers, so a table's types decide nothing. Only images keep theirs.
    values = values.astype(np.float32, copy=False) if role == "actions" else values
    return values[:, None] if values.ndim == 1 else values


def _parse_column(column: "Series", role: str, decimal: str) -> np.ndarray:
    if role == "episode":
        ids = labels(column)
        if not ids.all():
            raise BadCell(int((ids == "").argmax()), "is empty")
        return ids
    if role == "next_observations":
        return numbers(column, decimal, blank=np.nan)
    return flags(column, decimal) if role in FLAGS else numbers(column, decimal)
