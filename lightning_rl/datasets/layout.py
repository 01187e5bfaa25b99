"""How a CSV file is written: its encoding, separator, header row and decimal mark."""

import codecs
import csv
import io
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lightning_rl.datasets.cells import DECIMAL_WITHIN, decimal_mark, number
from lightning_rl.datasets.columns import Roles, count_known
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.rows import EmptyTable, table_roles
from lightning_rl.datasets.sources import partition_columns
from lightning_rl.errors import import_extra

NOT_A_LOG = "it is not a pickle, npz, HDF5, Parquet, JSON or torch file, nor a CSV table with a header row"

_SAMPLE_BYTES = 2**20
_HEADER_WITHIN = 50
_SEPARATORS = ",;\t| "
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass(frozen=True)
class TableLayout:
    """What reading the rows needs. `header_line` counts from 1."""

    encoding: str
    separator: str
    decimal: str
    header: list[str]
    header_line: int
    roles: Roles
    categories: list[str]

    @property
    def names(self) -> list[str]:
        """The header up to its last name."""
        return self.header[: max(index for index, name in enumerate(self.header) if name) + 1]


def find_layout(path: Path, options: ReadOptions) -> TableLayout:
    """Work out the layout from the start of the file."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    encoding = find_encoding(path, options)
    lines = io.StringIO(sample.decode(encoding, errors="replace"), newline="").readlines()
    if len(sample) == _SAMPLE_BYTES:
        lines = lines[:-1]
    if not any(line.strip() for line in lines):
        raise EmptyTable("the file is empty")

    separator, header_line, header = _header(lines, options)
    constants = [name for name in partition_columns(path) if name not in header and options.one_of_many]
    roles = table_roles([*header, *constants], options, f"line {header_line}")
    numeric = [name for role, names in roles.items() if role not in ("episode", "group") for name in names]
    used = [header.index(name) for name in numeric if name in header]
    rows = islice(csv.reader(lines[header_line:], delimiter=separator, skipinitialspace=True), DECIMAL_WITHIN)
    cells = (row[index] for row in rows for index in used if index < len(row))
    decimal = options.decimal or decimal_mark(cells, semicolons=separator == ";")
    return TableLayout(encoding, separator, decimal, header, header_line, roles, list(options.categories or ()))


def find_encoding(path: Path, options: ReadOptions) -> str:
    """Unicode is recognised by its form first, since a detector takes some valid UTF-8 for a code page."""
    if options.encoding:
        return options.encoding
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if sample.startswith(mark):
            return encoding
    if sample[:200].count(0) > 4:
        even, odd = sample[0:200:2].count(0), sample[1:200:2].count(0)
        if min(even, odd) * 4 > max(even, odd):
            raise Unreadable(NOT_A_LOG)
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample)
    except UnicodeDecodeError:
        # A lone sign such as the degree's says nothing to a detector. Only whole words in another script do.
        if not re.search(rb"[\x80-\xff]{3}", sample):
            return "cp1252"
        text = b"\n".join(line for line in sample.splitlines() if not line.isascii())
        matches = import_extra("charset_normalizer", "offline").from_bytes(text)
        plausible = [name for match in matches for name in match.could_be_from_charset if not name.startswith("utf")]
        return "cp1252" if "cp1252" in plausible or not plausible else plausible[0]
    return "utf-8"


def _header(lines: list[str], options: ReadOptions) -> tuple[str, int, list[str]]:
    """Find the separator and the row of names: the one with most known names, among those above a row of numbers."""
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            rows = [([cell.strip() for cell in row], reader.line_num) for row in islice(reader, _HEADER_WITHIN)]
        except csv.Error:
            continue
        counts = [
            sum(number(cell, ".") is not None or number(cell, ",") is not None for cell in row) for row, _ in rows
        ]
        for index, (row, line) in enumerate(rows):
            names = sum(map(bool, row)) - counts[index]
            if names >= 2 and not any(separator == " " and mark in "".join(row) for mark in ";\t|"):
                known = count_known(row, options.columns)
                above_numbers = any(count >= 2 for count in counts[index + 1 :])
                if known >= 2 or (above_numbers and names > counts[index]):
                    candidates.append(((above_numbers, separator != " ", known, names), separator, line, row))
    if not candidates:
        raise Unreadable(NOT_A_LOG)
    return max(candidates, key=lambda candidate: candidate[0])[1:]
