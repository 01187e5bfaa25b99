"""CSV files, read into a DataFrame whose index holds each row's line number."""

import csv
import warnings
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.frames import from_frame, locate_row
from lightning_rl.datasets.layout import TableLayout, find_layout
from lightning_rl.datasets.options import ReadOptions

if TYPE_CHECKING:
    from pandas import DataFrame


def read_csv(path: Path, options: ReadOptions) -> Trajectories:
    """Read a table. Title rows, blank rows, `#` comments and repeated headers are skipped."""
    layout = find_layout(path, options)
    names = layout.names
    row_bytes = 4 * sum(map(len, layout.roles.values()))
    lines, skipped = array("q"), set[int]()
    # pandas neither counts lines nor tells a short row from one with empty cells, so the rows are checked first.
    for index, (line, row) in enumerate(_rows(path, layout)):
        if _is_aside(row, layout.header):
            skipped.add(index)
        elif len(row) < len(names) or "".join(row[len(layout.header) :]).strip():
            frame = _load(path, layout, lines, skipped).astype(object)
            frame.loc[line] = (row + [""] * len(names))[: len(names)]
            place = locate_row(frame, layout.roles, len(lines))
            raise Unreadable(f"{place}: the row has {len(row)} cells, but the header has {len(names)}")
        else:
            lines.append(line)
            options.check_size(len(lines) * row_bytes)
    data = from_frame(_load(path, layout, lines, skipped), replace(options, decimal=layout.decimal))
    return replace(data, format="CSV")


@contextmanager
def _below_header(path: Path, layout: TableLayout) -> Iterator[TextIO]:
    with path.open(encoding=layout.encoding, errors="replace") as file:
        list(islice(file, layout.header_line))
        yield file


def _rows(path: Path, layout: TableLayout) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the line on which it starts."""
    line = layout.header_line + 1
    with _below_header(path, layout) as file:
        reader = csv.reader(file, delimiter=layout.separator, skipinitialspace=True)
        try:
            for row in reader:
                yield line, row
                line = layout.header_line + reader.line_num + 1
        except csv.Error as error:
            raise Unreadable(f"line {line}: {error}") from None


def _is_aside(row: list[str], header: list[str]) -> bool:
    """Whether a row is blank, a comment or the header again."""
    text = "".join(row).strip(" \t\x1a\ufeff\N{NO-BREAK SPACE}")
    if not text or (text.startswith(("#", "```")) and sum(map(bool, row)) * 2 <= len(header)):
        return True
    # The first test spares nearly every row the second.
    return header[0] in row[0] and header[-1] in row[-1] and [cell.strip().strip("\ufeff") for cell in row] == header


def _load(path: Path, layout: TableLayout, lines: "array[int]", skipped: set[int]) -> "DataFrame":
    """Read the rows on `lines`. Ids stay as they are written, and so do the cells that are not plain numbers."""
    import pandas as pd

    names, index = layout.names, pd.Index(np.asarray(lines), name="line")
    if not lines:
        return pd.DataFrame(columns=names, index=index)
    mixed_types_allowed = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
    with _below_header(path, layout) as file, mixed_types_allowed:
        try:
            frame = pd.read_csv(
                file,
                sep=layout.separator,
                decimal=layout.decimal,
                header=None,
                usecols=range(len(names)),
                dtype={names.index(name): object for name in layout.roles.get("episode", ())},
                skiprows=skipped,
                nrows=len(lines),
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
            )
            return frame.set_axis(index).set_axis(names, axis="columns")
        except ValueError:
            raise Unreadable(f"line {lines[-1]}, or one above it, opens a quote that is not closed") from None
