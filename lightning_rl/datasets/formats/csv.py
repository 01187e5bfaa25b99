"""CSV files: how one is written, and its rows as DataFrames whose index holds their line numbers."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import TYPE_CHECKING, TextIO

from lightning_rl.datasets.columns import count_known, id_columns
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.sources import NOT_A_LOG, TextFile
from lightning_rl.datasets.tables.cells import DECIMAL_WITHIN, decimal_mark, number
from lightning_rl.datasets.tables.rows import BadRow, Choose, EmptyTable, Table, table_roles

if TYPE_CHECKING:
    from pandas import DataFrame


LONGEST_CELL = 10**7  # In characters. It bounds what a quote that is never closed takes in.

_SAMPLE_CHARACTERS = 2**20
_FEWEST_SAMPLED_LINES = 5
_HEADER_WITHIN = 50
_SEPARATORS = ",;\t| "
_PLAIN_NUMBER = re.compile(r"-?[0-9]+([.,][0-9]+)?")

CHUNK_CHARACTERS = 2**23
_BLANK = "\x1a\ufeff\N{NO-BREAK SPACE}"


@dataclass(frozen=True)
class Header:
    """The row of names.

    Attributes:
        line: The line on which it ends, from 1.
        text: That line as it is written.
        names: The `cells` up to the last that is not empty.
        numeric: The places of the columns that may show the decimal mark.
        as_written: The places of the ids and the listed words, which must not be turned into numbers.
    """

    separator: str
    line: int
    text: str
    cells: list[str]
    names: list[str]
    numeric: list[int]
    as_written: list[int]


@dataclass(frozen=True)
class TableLayout:
    """What reading the rows needs."""

    file: TextFile
    header: Header
    decimal: str

    def call_without(self, lines: list[int]) -> str:
        """Return the call of pandas that reads the file without its titles and those lines."""
        skipped = [*range(self.header.line - 1), *(line - 1 for line in lines)]
        return _pandas_call(self.file, self.header.separator, f"decimal={self.decimal!r}, skiprows={skipped}")


class LayoutFinder:
    """Works out each file's layout from its start. A file with the header of the one before needs no search for it."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._last: Header | None = None

    def find(self, file: TextFile, constants: Sequence[str]) -> TableLayout:
        """`constants` names the columns that the file's folders give it."""
        with file.open() as text:
            lines = text.readlines(_SAMPLE_CHARACTERS)
            lines += islice(text, _FEWEST_SAMPLED_LINES)
        if not any(map(str.strip, lines)):
            raise EmptyTable("the file is empty")
        with long_cells():
            header = self._last
            if header is None or lines[header.line - 1 : header.line] != [header.text]:
                header = self._last = self._header(file, lines, constants)
            rows = islice(_rows(lines[header.line :], header.separator), DECIMAL_WITHIN)
            cells = (row[place] for row, _ in rows for place in header.numeric if place < len(row))
            decimal = self._options.decimal or decimal_mark(cells, semicolons=header.separator == ";")
        return TableLayout(file, header, decimal)

    def _header(self, file: TextFile, lines: list[str], constants: Sequence[str]) -> Header:
        separator, line, cells = _find_header(file, lines, self._options)
        roles = table_roles([*cells, *(name for name in constants if name not in cells)], self._options, f"line {line}")
        places = {name: place for place, name in enumerate(cells)}
        ids = id_columns(roles)
        numeric = [name for role, names in roles.items() if role not in ("episode", "group") for name in names]
        return Header(
            separator,
            line,
            lines[line - 1],
            cells,
            names=cells[: max(place for name, place in places.items() if name) + 1],
            numeric=[places[name] for name in numeric if name in places],
            as_written=[places[name] for name in (*ids, *(self._options.categories or ())) if name in places],
        )


def _rows(lines: list[str], separator: str) -> Iterator[tuple[list[str], int]]:
    """Yield each row and the line on which it ends, up to one that cannot be read. That is reported with the steps."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        yield from ((row, reader.line_num) for row in reader)


def _is_number(cell: str) -> bool:
    return bool(_PLAIN_NUMBER.fullmatch(cell)) or number(cell, ".") is not None or number(cell, ",") is not None


def _find_header(file: TextFile, lines: list[str], options: ReadOptions) -> tuple[str, int, list[str]]:
    """Find the separator and the row of names: the one with most known names, among those above a row of numbers."""
    candidates = []
    most_numbers = {}
    for separator in _SEPARATORS:
        rows = [(list(map(str.strip, row)), line) for row, line in islice(_rows(lines, separator), _HEADER_WITHIN)]
        counts = [sum(map(_is_number, row)) for row, _ in rows]
        most_numbers[separator] = max(counts, default=0)
        for index, (row, line) in enumerate(rows):
            names = sum(map(bool, row)) - counts[index]
            if names >= 2 and not any(separator == " " and mark in "".join(row) for mark in ";\t|"):
                known = count_known(row, options.columns)
                above_numbers = any(count >= 2 for count in counts[index + 1 :])
                unlike_steps = counts[index] < min(names, max(counts))
                if known >= 2 or (above_numbers and unlike_steps):
                    candidates.append(((above_numbers, separator != " ", known, names), separator, line, row))
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1:]
    # A comma between numbers may be a decimal mark, so it is the last choice.
    separator = next((each for each in ";\t|, " if most_numbers[each] >= 2), "")
    if not separator:
        raise Unreadable(NOT_A_LOG)
    raise Unreadable(
        "it has no header row. Add a line of names, or pass this as the source and give the columns by their "
        "numbers, as in columns: {observations: [0, 1], actions: 2, rewards: 3, dones: 4}: "
        + _pandas_call(file, separator, "header=None")
    )


def _pandas_call(file: TextFile, separator: str, arguments: str) -> str:
    written = r"r'\s+'" if separator == " " else repr(separator)
    return f"pandas.read_csv({str(file.path)!r}, sep={written}, encoding={file.encoding!r}, {arguments})"


def csv_table(layout: TableLayout) -> Table:
    """Describe a file. Title rows, blank rows, `#` comments and repeated headers are skipped."""
    return Table("CSV", partial(_frames, layout), decimal=layout.decimal, call_without=layout.call_without)


def _frames(layout: TableLayout, choose: Choose) -> Iterator["DataFrame"]:
    header = layout.header
    places = choose(header.names).places(header.names)
    with layout.file.open() as file:
        list(islice(file, header.line))
        first = header.line + 1
        while lines := file.readlines(CHUNK_CHARACTERS):
            text = "".join(lines)
            if _are_plain(lines, text, header):
                frame = _load(text, range(first, first + len(lines)), layout, places)
            else:
                with long_cells():
                    frame = _checked(lines, first, file, layout, places)
            yield frame
            first += len(lines)


def _are_plain(lines: list[str], text: str, header: Header) -> bool:
    """Whether each line is a row with the header's number of cells, so that they need no check one by one."""
    if header.separator == " " or len(header.names) < len(header.cells):
        return False
    if any(mark in text for mark in ('"', "#", "`", *_BLANK, max(header.cells, key=len))):
        return False
    if not all(map(methodcaller("lstrip", header.separator + " \t\n"), lines)):
        return False
    return set(map(methodcaller("count", header.separator), lines)) == {len(header.cells) - 1}


def _checked(lines: list[str], first: int, file: TextIO, layout: TableLayout, places: list[int]) -> "DataFrame":
    """Read rows after checking each, since pandas neither counts lines nor tells a short row from empty cells.

    Where a quoted cell runs past the last of `lines`, the rest of it is added to them from the file.
    """

    def extended() -> Iterator[str]:
        yield from lines.copy()
        for line in file:
            lines.append(line)
            yield line

    header = layout.header
    kept: list[str] = []
    numbers: list[int] = []
    start = 0
    reader = csv.reader(extended(), delimiter=header.separator, skipinitialspace=True)
    while start < len(lines):
        try:
            row = next(reader)
        except csv.Error:
            raise Unreadable(
                f"line {first + start}: a cell has over {LONGEST_CELL:,} characters, or its quote is not closed"
            ) from None
        if not _is_aside(row, header.cells):
            if len(row) < len(header.names) or "".join(row[len(header.cells) :]).strip():
                frame = _load("".join(kept), numbers, layout, places).astype(object)
                frame.loc[first + start] = [row[place] if place < len(row) else "" for place in places]
                raise BadRow(frame, f"the row has {len(row)} cells, but the header has {len(header.names)}")
            kept += lines[start : reader.line_num]
            numbers.append(first + start)
        start = reader.line_num
    return _load("".join(kept), numbers, layout, places)


def _is_aside(row: list[str], header: list[str]) -> bool:
    """Whether a row is blank, a comment or the header again."""
    text = "".join(row).strip(" \t" + _BLANK)
    if not text or (text.startswith(("#", "```")) and sum(map(bool, row)) * 2 <= len(header)):
        return True
    # The first test spares nearly every row the second.
    return header[0] in row[0] and header[-1] in row[-1] and [cell.strip().strip("\ufeff") for cell in row] == header


def _load(text: str, lines: Sequence[int], layout: TableLayout, places: list[int]) -> "DataFrame":
    """Read some columns of rows that start on `lines`. Ids, words and other text stay as they are written."""
    import pandas as pd

    names = pd.Index([layout.header.names[place] for place in places], object)
    index = pd.Index(lines, name="line")
    if index.empty:
        return pd.DataFrame(columns=names, index=index)
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        try:
            frame = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=layout.header.separator,
                decimal=layout.decimal,
                header=None,
                usecols=places,
                dtype=dict.fromkeys(layout.header.as_written, object) or None,
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
            )
            frame.index = index
        except ValueError:
            raise Unreadable(f"line {lines[-1]}, or one above it, opens a quote that is not closed") from None
    frame.columns = names
    return frame


@contextmanager
def long_cells() -> Iterator[None]:
    """Within this, the csv module reads cells of up to `LONGEST_CELL` characters."""
    limit = csv.field_size_limit(LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
