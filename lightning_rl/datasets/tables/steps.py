"""Tables with one row per step. Whatever their format, and however many, they become episodes in `from_tables`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.boundaries import Ids, Markers, form_episodes
from lightning_rl.datasets.columns import (
    END_FLAGS,
    FLAGS,
    MARKERS,
    Roles,
    first_few,
    id_columns,
    listed,
    plain,
    used_names,
    without_numbers,
)
from lightning_rl.datasets.container import MASK, Parts, Rules, Trajectories, Unreadable
from lightning_rl.datasets.options import MEASURED, ReadOptions
from lightning_rl.datasets.storage import Growing, take
from lightning_rl.datasets.tables.cells import (
    DECIMAL_WITHIN,
    GLANCED,
    TIME_NAMES,
    BadCell,
    decimal_mark,
    holds_times,
)
from lightning_rl.datasets.tables.parsing import Parser
from lightning_rl.datasets.tables.rows import (
    BadRow,
    Chosen,
    ColumnChoice,
    EmptyTable,
    Table,
    about,
    locate_row,
    row_name,
)
from lightning_rl.datasets.tables.totals import ends_in_sums, labelled_totals, may_hold_totals
from lightning_rl.text import looks_garbled

if TYPE_CHECKING:
    from pandas import DataFrame


# So many tables that are so small are parsed together.
_MOST_JOINED = 200
_SMALL_CELLS = 2**15
_UNITS_WITHIN = 4
_STARTS_AS_NUMBER = re.compile(r"[\[(\s+\-\N{MINUS SIGN}]*[.,]?\d")


def from_tables(tables: Iterable[Table], options: ReadOptions) -> Trajectories:
    """Read tables whose cells are numbers, arrays or text, and which have the same columns in any order."""
    steps = _Steps(options)
    empty = []
    for table in tables:
        try:
            steps.add(table)
        except EmptyTable:
            if not table.name:
                raise
            empty.append(table.name)
    data = steps.finish()
    if empty:
        data = replace(data, notes=[*data.notes, f"These have no rows: {listed(empty)}."])
    return data


@dataclass(frozen=True)
class _Piece:
    """Some rows of a table.

    Attributes:
        roles: The table's own names for the columns.
        form: What another piece must share to be parsed with this one.
        above: The table's row just above them, if it has one.
        below: That just below them.
    """

    table: Table
    frame: "DataFrame"
    roles: Roles
    decimal: str
    form: object
    above: "DataFrame | None"
    below: "DataFrame | None"

    def place(self, position: int) -> str:
        """Name a row, for a note."""
        row = row_name(self.frame, position)
        return f"{row} of {self.table.name}" if self.table.name else row


class _Steps:
    """Gathers one array for each role. The first rows settle the roles, and which columns hold categories or times."""

    # These two are made when the first rows are parsed.
    parser: Parser
    ids: Ids

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.arrays: dict[str, Growing] = defaultdict(Growing)
        self.last_rows: dict[int, str] = {}
        self.formats: dict[str, None] = {}
        self.doubts: dict[str, None] = {}
        self.totals: list[str] = []
        self.notes: list[str] = []
        self.choice = ColumnChoice(options)
        self.first = ""  # The name of the table that settled the roles.
        self._waiting: list[_Piece] = []
        self._flagged = 0  # The rows of the current table that have an end flag, or a start flag if there are none.

    def add(self, table: Table) -> None:
        """Take in a table's rows."""
        if not self.arrays:
            self.choice = ColumnChoice(self.options)
            self.first = table.name
        for piece in self._pieces(table):
            small = piece.above is None and piece.below is None and piece.frame.size <= _SMALL_CELLS
            if self._waiting and (not small or piece.form != self._waiting[0].form):
                self._parse_waiting()
            self._waiting.append(piece)
            if not small or not self.arrays or len(self._waiting) == _MOST_JOINED:
                self._parse_waiting()
        self.formats[table.format] = None
        self.doubts[table.doubt] = None

    def _pieces(self, table: Table) -> Iterator[_Piece]:
        """Yield a table's rows, each with the columns that its first rows had."""
        roles: Roles = {}
        decimal = table.decimal or self.options.decimal
        frames = (_with_constants(frame, table) for frame in table.frames(partial(self._choose, table)))
        try:
            for frame, above, below in _with_neighbours(frames):
                if above is not None:
                    frame = _with_columns(frame, roles)
                elif not self.arrays:
                    self._consider_times(frame)
                roles = self._roles(frame)
                ids = set(id_columns(roles))
                types = list(zip(frame.columns, frame.dtypes.tolist(), strict=True))
                texts = [name for name, dtype in types if dtype.kind in "OU" and name not in ids]
                decimal = decimal or _decimal_mark(frame, roles, texts)
                form = [(name, "number" if x.kind in "if" and name not in ids else x) for name, x in types]
                yield _Piece(table, frame, roles, decimal, (decimal, form), above, below)
            if not roles:
                raise EmptyTable("it has a header but no steps")
        except BadRow as bad:
            frame = _with_constants(bad.frame, table)
            own = {role: list(filter(None, names)) for role, names in self.choice.own_roles(frame.columns).items()}
            place = locate_row(frame, own, len(frame) - 1, self._flagged if roles else 0)
            raise about(Unreadable(f"{place}: {bad.cause}"), table.name, table.doubt) from None
        except Unreadable as error:
            raise about(error, table.name, table.doubt) from None

    def _choose(self, table: Table, names: Sequence[str]) -> Chosen:
        return self.choice.choose([*names, *(name for name in table.constants if name not in names)])

    def _roles(self, frame: "DataFrame") -> Roles:
        """Return a frame's own names for the columns of each role, in the order of the first table."""
        roles = self.choice.own_roles(frame.columns.tolist())
        pairs = (pair for role in roles for pair in zip(self.choice.roles[role], roles[role], strict=True))
        lacking = [first for first, name in pairs if not name]
        if lacking:
            raise Unreadable(
                f"{row_name(frame, 0)}: it needs one column for each of {listed(lacking)}, as in "
                f"{self.first or 'the rows above'}. To leave files out, name the others by a pattern"
            )
        return roles

    def _consider_times(self, frame: "DataFrame") -> None:
        """Take timestamps for the steps if nothing else divides the rows, and otherwise only point them out."""
        roles = self.choice.roles
        if "step" in roles or "step" in (self.options.columns or {}):
            return
        used = set(used_names(roles))
        free = [name for name in frame.columns if name not in used]
        times = [x for time in TIME_NAMES for x in free if plain(x) == time and free.count(x) == 1]
        times = [name for name in times if holds_times(frame[name])]
        if times:
            if roles.keys() & {*MARKERS, "next_observations"} or self.options.episode_steps:
                self.notes = [f"To sort by time and end episodes at gaps, give columns: {{step: {times[0]}}}."]
            elif plain(times[0]) != "date" or frame[times[0]].is_unique:
                self.choice.take_as_step(times[0])

    def _parse_waiting(self) -> None:
        """Add the rows of one piece, or of several whole tables of the same form."""
        pieces = self._waiting
        self._waiting = []
        first = pieces[0]
        frame = _joined(pieces)
        if self.options.rules > Rules.FORMAT_1 and may_hold_totals(frame, first.roles):
            pieces = [self._without_totals(piece) for piece in pieces]
            frame = _joined(pieces)
        if first.above is None:
            self._flagged = 0
        ends = np.cumsum([len(piece.frame) for piece in pieces]).tolist()
        try:
            if not self.arrays:
                self.parser = Parser(frame, self.choice.roles, self.options)
                self.ids = Ids(self.choice.roles)
            arrays, ids = self.parser.parse(frame, first.roles, first.decimal)
        except BadCell as bad:
            number = int(np.searchsorted(ends, bad.index, side="right"))
            piece = pieces[number]
            position = bad.index - ends[number] + len(piece.frame)
            place = locate_row(piece.frame, piece.roles, position, self._flagged)
            cause = _about_units(piece, position) or f"{place}: {bad.cause}"
            raise about(Unreadable(cause), piece.table.name, piece.table.doubt) from None
        except Unreadable as error:
            raise about(error, first.table.name, first.table.doubt) from None
        for piece, end in zip(pieces, ends, strict=True):
            rows = len(piece.frame)
            self.ids.add(piece.table.name, [column[end - rows : end] for column in ids], rows)
            if piece.below is None:
                self.last_rows[self.arrays["actions"].rows + end - 1] = piece.place(-1)
        for role, values in arrays.items():
            self.arrays[role].add(values)
        self.options.check_size(sum(self.arrays[role].nbytes for role in (*MEASURED, "action_mask") if role in arrays))
        counted = arrays.keys() & END_FLAGS or arrays.keys() & FLAGS
        self._flagged += int(np.logical_or.reduce([arrays[role] for role in counted]).sum())

    def _without_totals(self, piece: _Piece) -> _Piece:
        totals = labelled_totals(piece.frame, piece.roles, piece.above, piece.below)
        if self.options.rules == Rules.CURRENT:
            for position in np.flatnonzero(totals[:_UNITS_WITHIN]).tolist():
                totals[position] = not _about_units(piece, position)
        self.totals += map(piece.place, np.flatnonzero(totals).tolist())
        return replace(piece, frame=piece.frame[~totals]) if totals.any() else piece

    def finish(self) -> Trajectories:
        """Return the episodes."""
        if self._waiting:
            self._parse_waiting()
        if not self.arrays:
            raise Unreadable("it holds no steps")
        arrays = {role: array.finish() for role, array in self.arrays.items()}
        kept = None
        summed = [] if self.options.rules == Rules.FORMAT_1 else self._sums(arrays)
        if summed:
            kept = np.delete(np.arange(len(arrays["actions"])), summed)
            arrays = {role: take(values, kept) for role, values in arrays.items()}
        arrays = self.parser.finished(arrays)
        notes: list[str] = []
        flags = {role: arrays[role] for role in FLAGS if role in arrays}
        markers = self.ids.mark(Markers(flags, arrays.get("step"), timed=self.parser.clock is not None), notes, kept)
        data = Trajectories(
            _parts(arrays, "observations", "action_mask"),
            arrays["actions"],
            arrays.get("rewards"),
            np.array([len(arrays["actions"])]),
            format=", ".join(self.formats),
            observation_names=tuple(self.choice.roles["observations"]),
            action_names=tuple(self.choice.roles["actions"]),
            categories=self.parser.categories,
            guessed_order=tuple(x for x in self.parser.categories if not (self.options.categories or {}).get(x)),
            widths=self.parser.widths,
        )
        following = _parts(arrays, "next_observations", "next_action_mask") if "next_observations" in arrays else None
        data = form_episodes(data, following, markers, self.options)
        notes += [*data.notes, *self._column_notes(), *self.parser.notes, *self._doubts(data), *self._totals()]
        return replace(data, notes=notes)

    def _sums(self, arrays: dict[str, np.ndarray]) -> list[int]:
        """Return the tables' last rows that hold the sums of the rows above them."""
        found = []
        start = 0
        for last, place in self.last_rows.items():
            if ends_in_sums([arrays[role][start : last + 1] for role in MEASURED if role in arrays]):
                found.append(last)
                self.totals.append(place)
            start = last + 1
        return found

    def _totals(self) -> list[str]:
        if not self.totals:
            return []
        return [f"These rows sum up others, and are left out: {first_few(self.totals)}."]

    def _doubts(self, data: Trajectories) -> list[str]:
        """Doubt the encoding, if it decides the names or the words that a policy will know."""
        texts = [*data.widths, *(word for words in data.categories.values() for word in words)]
        if all(map(str.isascii, texts)):
            return []
        doubts = [doubt for doubt in self.doubts if doubt]
        garbled = list(filter(looks_garbled, texts))
        if doubts and garbled and self.options.rules == Rules.CURRENT:
            raise Unreadable(f"{listed(garbled, 3)} may be garbled. {doubts[0]}. If they are right, set it to 'cp1252'")
        return [f"{doubt}." for doubt in doubts]

    def _column_notes(self) -> list[str]:
        notes = []
        for role in ("observations", "actions"):
            names = self.choice.roles[role]
            guessed = role not in (self.options.columns or {})
            series = set(map(without_numbers, names))
            if guessed and len(series) > 1:
                numbered = all(len(texts) > 1 for texts in series)
                why = "are not one numbered series" if numbered else "have no numbers in their names"
                notes.append(f"The {role} {why}, and are in this order: {listed(names)}.")
        if self.choice.unused:
            notes.append(f"These columns are not used: {listed(self.choice.unused)}.")
        return notes + self.notes


def _with_neighbours(
    frames: Iterator["DataFrame"],
) -> Iterator[tuple["DataFrame", "DataFrame | None", "DataFrame | None"]]:
    """Yield each frame that has rows, with the rows just above and below it, which are None at the table's ends."""
    above = current = None
    try:
        for frame in filter(len, frames):
            if current is not None:
                yield current, above, frame.head(1)
                above = current.tail(1)
            current = frame
    except BadRow:
        if current is not None:  # Its faults come first, and its flags count.
            yield current, above, current.tail(1)
        raise
    if current is not None:
        yield current, above, None


def _with_constants(frame: "DataFrame", table: Table) -> "DataFrame":
    added = {name: value for name, value in table.constants.items() if name not in frame.columns}
    return frame.assign(**added) if added else frame


def _with_columns(frame: "DataFrame", roles: Roles) -> "DataFrame":
    """Add the columns that no row of a frame has a key for."""
    import pandas as pd

    lacking = dict.fromkeys(name for name in used_names(roles) if name not in frame.columns)
    return pd.concat([frame, pd.DataFrame(np.nan, frame.index, list(lacking))], axis="columns") if lacking else frame


def _joined(pieces: list[_Piece]) -> "DataFrame":
    import pandas as pd

    return pd.concat([piece.frame for piece in pieces]) if len(pieces) > 1 else pieces[0].frame


def _parts(arrays: dict[str, np.ndarray], observations: str, mask: str) -> Parts:
    parts: Parts = {(): arrays[observations]}
    if mask in arrays:
        parts[MASK] = arrays[mask]
    return parts


def _decimal_mark(frame: "DataFrame", roles: Roles, texts: list[str]) -> str:
    used = set(used_names(roles))
    return decimal_mark(cell for name in texts if name in used for cell in frame[name].head(DECIMAL_WITHIN))


def _about_units(piece: _Piece, position: int) -> str:
    """Return the message for a bad cell in the rows at the top of a table, if they have text in place of numbers."""
    if piece.above is not None or position >= _UNITS_WITHIN:
        return ""
    names = list(dict.fromkeys(name for role in MEASURED for name in piece.roles.get(role, ())))
    cells = piece.frame[names].head(_UNITS_WITHIN + 1).to_numpy(object).tolist()
    counts = [sum(bool(_STARTS_AS_NUMBER.match(str(cell)[:GLANCED])) for cell in row) for row in cells]
    rows = next((row for row, count in enumerate(counts) if 2 * count > max(counts)), 0)
    texts = [cell for cell in cells[position] if isinstance(cell, str) and cell]
    if position >= rows or not texts:
        return ""
    way = f"table.iloc[{rows}:]"
    if piece.table.call_without:
        way = piece.table.call_without(piece.frame.index[:rows].tolist())
    return (
        f"{row_name(piece.frame, position)} holds {listed(texts, 4)} where the rows below have numbers, as a row of "
        f"units does. Delete it, or pass this as the source: {way}"
    )
