"""Tables with one row per step. Whatever their format, and however many, they become episodes in `from_tables`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.boundaries import Markers, form_episodes
from lightning_rl.datasets.cells import DECIMAL_WITHIN, BadCell, decimal_mark
from lightning_rl.datasets.columns import END_FLAGS, FLAGS, MARKERS, Roles, listed, plain
from lightning_rl.datasets.container import Parts, Trajectories, Unreadable
from lightning_rl.datasets.ids import Ids
from lightning_rl.datasets.options import MEASURED, ReadOptions
from lightning_rl.datasets.parsing import Parser
from lightning_rl.datasets.rows import BadRow, EmptyTable, Table, locate_row, row_name, table_roles, tidied
from lightning_rl.datasets.storage import Growing, take
from lightning_rl.datasets.times import TIME_NAMES, holds_times
from lightning_rl.datasets.totals import ends_in_sums, labelled_totals

if TYPE_CHECKING:
    from pandas import DataFrame


def from_tables(tables: Iterable[Table], options: ReadOptions) -> Trajectories:
    """Read tables whose cells are numbers, arrays or text, and which have the same columns in any order."""
    steps, empty = _Steps(options), []
    for table in tables:
        try:
            steps.add(table)
        except Unreadable as error:
            if not table.name:
                raise
            if not isinstance(error, EmptyTable):
                raise Unreadable(f"{table.name}: {error}") from None
            empty.append(table.name)
    if not steps.last_rows:
        raise Unreadable("it holds no steps")
    data = steps.finish()
    return replace(data, notes=data.notes + [f"These have no rows: {listed(empty)}."] * bool(empty))


class _Steps:
    """Gathers one array for each role. The first rows settle the roles, and which columns hold words or times."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.arrays: dict[str, Growing] = defaultdict(Growing)
        self.last_rows: dict[int, str] = {}
        self.formats: dict[str, None] = {}
        self.unused: dict[str, None] = {}
        self.totals: list[str] = []
        self.notes: list[str] = []

    def add(self, table: Table) -> None:
        """Take in a table's rows."""
        roles, decimal, flagged, last = None, table.decimal or self.options.decimal, 0, ""
        try:
            for frame, neighbours in _with_neighbours(tidied(frame, table) for frame in table.frames()):
                roles = self._roles(frame, table)
                if not self.options.as_released and (totals := labelled_totals(frame, roles, neighbours)).any():
                    self.totals += [_place(table, frame, position) for position in np.flatnonzero(totals).tolist()]
                    frame = frame[~totals]
                if frame.empty:
                    continue
                if not self.arrays:
                    self.parser, self.ids = Parser(frame, self.roles, self.options), Ids(self.roles)
                decimal = decimal or _decimal_mark(frame, roles)
                try:
                    arrays, ids = self.parser.parse(frame, roles, decimal)
                except BadCell as bad:
                    raise Unreadable(f"{locate_row(frame, roles, bad.index, flagged)}: {bad.cause}") from None
                for role, values in arrays.items():
                    self.arrays[role].add(values)
                self.ids.add(table.name, ids, len(frame))
                self.options.check_size(sum(self.arrays[role].nbytes for role in MEASURED if role in arrays))
                counted = arrays.keys() & END_FLAGS or arrays.keys() & FLAGS
                flagged += int(np.logical_or.reduce([arrays[role] for role in counted]).sum())
                last = _place(table, frame, -1)
        except BadRow as bad:
            frame = tidied(bad.frame, table)
            roles = roles or table_roles(list(frame.columns), self.options)
            raise Unreadable(f"{locate_row(frame, roles, len(frame) - 1, flagged)}: {bad.cause}") from None
        if not last:
            raise EmptyTable("it has a header but no steps")
        self.last_rows[self.arrays["actions"].rows - 1] = last
        self.formats[table.format] = None

    def _roles(self, frame: "DataFrame", table: Table) -> Roles:
        """Return a frame's own names for the columns of each role, in the order of the first table."""
        names = list(frame.columns)
        if not self.arrays:
            self.roles, self.first = table_roles(names, self.options), table.name
            self._consider_times(frame)
            roles = self.roles
        else:
            own = {plain(name): name for name in names} | {name: name for name in names}
            roles = {role: [own.get(x, own.get(plain(x), "")) for x in each] for role, each in self.roles.items()}
            pairs = [pair for role in roles for pair in zip(self.roles[role], roles[role], strict=True)]
            if lacking := [first for first, name in pairs if names.count(name) != 1]:
                raise Unreadable(
                    f"{row_name(frame, 0)}: it needs one column for each of {listed(lacking)}, as in "
                    f"{self.first or 'the rows above'}. To leave files out, name the others by a pattern"
                )
        self.unused |= dict.fromkeys(x for x in names if x and not any(x in used for used in roles.values()))
        return roles

    def _consider_times(self, frame: "DataFrame") -> None:
        """Take timestamps for the steps if nothing else divides the rows, and otherwise only point them out."""
        if "step" in self.roles or "step" in (self.options.columns or {}):
            return
        free = [name for name in frame.columns if not any(name in used for used in self.roles.values())]
        times = [x for time in TIME_NAMES for x in free if plain(x) == time and free.count(x) == 1]
        if times := [name for name in times if holds_times(frame[name])]:
            if self.roles.keys() & {*MARKERS, "next_observations"} or self.options.episode_steps:
                self.notes = [f"To sort by time and end episodes at gaps, give columns: {{step: {times[0]}}}."]
            elif plain(times[0]) != "date" or frame[times[0]].is_unique:
                self.roles["step"] = times[:1]

    def finish(self) -> Trajectories:
        """Return the episodes."""
        arrays, kept = {role: array.finish() for role, array in self.arrays.items()}, None
        if summed := [] if self.options.as_released else self._sums(arrays):
            kept = np.delete(np.arange(len(arrays["actions"])), summed)
            arrays = {role: take(values, kept) for role, values in arrays.items()}
        arrays = self.parser.encoded(arrays)
        notes: list[str] = []
        flags = {role: arrays[role] for role in FLAGS if role in arrays}
        markers = self.ids.mark(Markers(flags, arrays.get("step"), timed=self.parser.clock is not None), notes, kept)
        data = Trajectories(
            {(): arrays["observations"]},
            arrays["actions"],
            arrays.get("rewards"),
            np.array([len(arrays["actions"])]),
            format=", ".join(self.formats),
            observation_names=tuple(self.roles["observations"]),
            action_names=tuple(self.roles["actions"]),
            categories=self.parser.categories,
            guessed_order=tuple(x for x in self.parser.words if not (self.options.categories or {}).get(x)),
            widths=self.parser.widths,
        )
        following: Parts | None = {(): arrays["next_observations"]} if "next_observations" in arrays else None
        data = form_episodes(data, following, markers, self.options)
        return replace(data, notes=[*notes, *data.notes, *self._column_notes(), *self.parser.notes, *self._totals()])

    def _sums(self, arrays: dict[str, np.ndarray]) -> list[int]:
        """Return the tables' last rows that hold the sums of the rows above them."""
        found, start = [], 0
        for last, place in self.last_rows.items():
            if ends_in_sums([arrays[role][start : last + 1] for role in MEASURED if role in arrays]):
                found.append(last)
                self.totals.append(place)
            start = last + 1
        return found

    def _totals(self) -> list[str]:
        places = ", ".join(self.totals[:12]) + ", ..." * (len(self.totals) > 12)
        return [f"These rows sum up others, and are left out: {places}."] * bool(places)

    def _column_notes(self) -> list[str]:
        notes = []
        for role in ("observations", "actions"):
            names, guessed = self.roles[role], role not in (self.options.columns or {})
            if guessed and len(names) > 1 and not all(re.search(r"\d", name) for name in names):
                notes.append(f"The {role} have no numbers in their names, and are in this order: {listed(names)}.")
        if self.unused:
            notes.append(f"These columns are not used: {listed(list(self.unused))}.")
        return notes + self.notes


def _with_neighbours(frames: Iterator["DataFrame"]) -> Iterator[tuple["DataFrame", list["DataFrame"]]]:
    """Yield each frame with the row above it and the row below it, which are empty at the table's ends."""
    above = current = None
    try:
        for frame in frames:
            if current is not None and len(frame):
                yield current, [current.head(0) if above is None else above, frame.head(1)]
                above = current.tail(1)
            current = frame if current is None or len(frame) else current
    except BadRow:
        if current is not None:  # Its faults come first, and its flags count.
            yield current, [current.head(0) if above is None else above, current.tail(1)]
        raise
    if current is not None:
        yield current, [current.head(0) if above is None else above, current.head(0)]


def _place(table: Table, frame: "DataFrame", position: int) -> str:
    return row_name(frame, position) + f" of {table.name}" * bool(table.name)


def _decimal_mark(frame: "DataFrame", roles: Roles) -> str:
    numeric = [name for role, names in roles.items() if role not in ("episode", "group") for name in names]
    text = [name for name in numeric if frame[name].dtype.kind in "OU"]
    return decimal_mark(cell for name in text for cell in frame[name].head(DECIMAL_WITHIN))
