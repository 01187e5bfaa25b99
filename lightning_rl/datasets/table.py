"""CSV files, read into DataFrames whose index holds each row's line number."""

import csv
import io
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import TYPE_CHECKING, TextIO

from lightning_rl.datasets.choice import Choose
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.layout import LONGEST_CELL, Header, TableLayout, long_cells
from lightning_rl.datasets.rows import BadRow, Table

if TYPE_CHECKING:
    from pandas import DataFrame

CHUNK_CHARACTERS = 2**23
_BLANK = "\x1a\ufeff\N{NO-BREAK SPACE}"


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
            if _are_plain(lines, text := "".join(lines), header):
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
