"""How a CSV file is written: its separator, header row and decimal mark."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

from lightning_rl.datasets.cells import DECIMAL_WITHIN, decimal_mark, number
from lightning_rl.datasets.choice import table_roles
from lightning_rl.datasets.columns import count_known
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.rows import EmptyTable
from lightning_rl.datasets.text_files import NOT_A_LOG, TextFile

LONGEST_CELL = 10**7  # In characters. It bounds what a quote that is never closed takes in.

_SAMPLE_CHARACTERS, _FEWEST_SAMPLED_LINES = 2**20, 5
_HEADER_WITHIN = 50
_SEPARATORS = ",;\t| "
_PLAIN_NUMBER = re.compile(r"-?[0-9]+([.,][0-9]+)?")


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
        ids = [*roles.get("episode", ()), *roles.get("group", ())]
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


@contextmanager
def long_cells() -> Iterator[None]:
    """Within this, the csv module reads cells of up to `LONGEST_CELL` characters."""
    limit = csv.field_size_limit(LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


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
