"""CSV files, read into DataFrames whose index holds each row's line number."""

import csv
import io
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.layout import TableLayout, find_layout
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.rows import BadRow, Table

if TYPE_CHECKING:
    from pandas import DataFrame

CHUNK_CHARACTERS = 2**23
_BLANK = "\x1a\ufeff\N{NO-BREAK SPACE}"


def csv_table(path: Path, options: ReadOptions) -> Table:
    """Describe a file. Title rows, blank rows, `#` comments and repeated headers are skipped."""
    layout = find_layout(path, options)
    return Table("CSV", lambda: _frames(path, layout), decimal=layout.decimal)


def _frames(path: Path, layout: TableLayout) -> Iterator["DataFrame"]:
    with path.open(encoding=layout.encoding, errors="replace") as file:
        list(islice(file, layout.header_line))
        first = layout.header_line + 1
        while lines := file.readlines(CHUNK_CHARACTERS):
            if _are_plain(lines, text := "".join(lines), layout):
                yield _load(text, np.arange(first, first + len(lines)), layout)
            else:
                yield _checked(lines, first, file, layout)
            first += len(lines)


def _are_plain(lines: list[str], text: str, layout: TableLayout) -> bool:
    """Whether each line is a row with the header's number of cells, so that they need no check one by one."""
    if layout.separator == " " or len(layout.names) < len(layout.header):
        return False
    if any(mark in text for mark in ('"', "#", "`", *_BLANK, max(layout.header, key=len))):
        return False
    return set(map(methodcaller("count", layout.separator), lines)) == {len(layout.header) - 1}


def _checked(lines: list[str], first: int, file: TextIO, layout: TableLayout) -> "DataFrame":
    """Read rows after checking each, since pandas neither counts lines nor tells a short row from empty cells.

    Where a quoted cell runs past the last of `lines`, the rest of it is added to them from the file.
    """

    def extended() -> Iterator[str]:
        yield from lines.copy()
        for line in file:
            lines.append(line)
            yield line

    names, kept, numbers, start = layout.names, list[str](), list[int](), 0
    reader = csv.reader(extended(), delimiter=layout.separator, skipinitialspace=True)
    while start < len(lines):
        try:
            row = next(reader)
        except csv.Error as error:
            raise Unreadable(f"line {first + start}: {error}") from None
        if not _is_aside(row, layout.header):
            if len(row) < len(names) or "".join(row[len(layout.header) :]).strip():
                frame = _load("".join(kept), numbers, layout).astype(object)
                frame.loc[first + start] = (row + [""] * len(names))[: len(names)]
                raise BadRow(frame, f"the row has {len(row)} cells, but the header has {len(names)}")
            kept += lines[start : reader.line_num]
            numbers.append(first + start)
        start = reader.line_num
    return _load("".join(kept), numbers, layout)


def _is_aside(row: list[str], header: list[str]) -> bool:
    """Whether a row is blank, a comment or the header again."""
    text = "".join(row).strip(" \t" + _BLANK)
    if not text or (text.startswith(("#", "```")) and sum(map(bool, row)) * 2 <= len(header)):
        return True
    # The first test spares nearly every row the second.
    return header[0] in row[0] and header[-1] in row[-1] and [cell.strip().strip("\ufeff") for cell in row] == header


def _load(text: str, lines: Sequence[int] | np.ndarray, layout: TableLayout) -> "DataFrame":
    """Read rows that start on `lines`. Ids and words stay as they are written, as do cells that are not numbers."""
    import pandas as pd

    names, index = layout.names, pd.Index(lines, name="line")
    if index.empty:
        return pd.DataFrame(columns=names, index=index)
    as_written = [*layout.roles.get("episode", ()), *layout.roles.get("group", ()), *layout.categories]
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        try:
            frame = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=layout.separator,
                decimal=layout.decimal,
                header=None,
                usecols=range(len(names)),
                dtype={names.index(name): object for name in as_written if name in names},
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
            )
            return frame.set_axis(index).set_axis(names, axis="columns")
        except ValueError:
            raise Unreadable(f"line {lines[-1]}, or one above it, opens a quote that is not closed") from None
