"""CSV logs with one row per step."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_rl.datasets.cells import BadCell, numbers
from lightning_rl.datasets.columns import END_FLAGS, VECTORS, listed
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.flat import from_flat
from lightning_rl.datasets.layout import TableLayout, find_layout
from lightning_rl.datasets.options import ReadOptions

_FLAGS = (*END_FLAGS, "episode_starts")
_CHUNK_ROWS = 512


def read_csv(path: Path, options: ReadOptions) -> Trajectories:
    """Read a table. Title rows, blank rows, `#` comments and repeated headers are skipped."""
    layout = find_layout(path, options)
    table = _Table(layout)
    for rows, lines in _chunks(path, layout):
        table.add(rows, lines)
        options.check_size(sum(map(len, table.buffers.values())))
    if not table.buffers:
        raise Unreadable("it has a header but no steps")
    data = from_flat(table.arrays(), options, {role: [role] for role in table.roles}, list(table.ids))
    for role in ("observations", "actions"):
        names = layout.roles[role]
        if len(names) > 1 and role not in (options.columns or {}) and not all(re.search(r"\d", n) for n in names):
            data.notes.append(f"The {role} have no numbers in their names, and are in this order: {listed(names)}.")
    used = {name for names in layout.roles.values() for name in names}
    if unused := [name for name in layout.header if name and name not in used]:
        data.notes.append(f"These columns are not used: {listed(unused)}.")
    return replace(data, format="CSV")


def _chunks(path: Path, layout: TableLayout) -> Iterator[tuple[list[list[str]], list[int]]]:
    """Yield the data rows, a few hundred at a time, with their line numbers."""
    rows: list[list[str]] = []
    lines: list[int] = []
    with path.open(encoding=layout.encoding, errors="replace", newline="") as file:
        reader = csv.reader(file, delimiter=layout.separator, skipinitialspace=True)
        try:
            for row in reader:
                text = "".join(row).strip(" \t\x1a\ufeff\N{NO-BREAK SPACE}")
                if reader.line_num <= layout.header_line or not text:
                    continue
                # Only a row that starts with neither a digit nor a minus needs a closer look.
                if text[0] not in "-0123456789" and _is_aside(row, text, layout):
                    continue
                rows.append(row)
                lines.append(reader.line_num)
                if len(rows) == _CHUNK_ROWS:
                    yield rows, lines
                    rows, lines = [], []
        except csv.Error as error:
            raise Unreadable(f"line {reader.line_num}: {error}") from None
    if rows:
        yield rows, lines


def _is_aside(row: list[str], text: str, layout: TableLayout) -> bool:
    comment = text.startswith(("#", "```")) and sum(map(bool, row)) * 2 <= len(layout.header)
    return comment or [cell.strip().strip("\ufeff") for cell in row] == layout.header


class _Table:
    """Gathers each role's columns into one growing buffer, so that no second copy is needed at the end."""

    def __init__(self, layout: TableLayout) -> None:
        self.layout = layout
        # Flags come first: with no ids, they say which episode a bad cell is in.
        ordered = sorted(layout.roles, key=lambda role: role not in _FLAGS)
        self.roles = {role: [layout.header.index(name) for name in layout.roles[role]] for role in ordered}
        self.buffers: dict[str, bytearray] = {}
        self.samples: dict[str, np.ndarray] = {}
        self.ids: dict[str, int] = {}
        self.width = max(index for index, name in enumerate(layout.header) if name) + 1

    def add(self, rows: list[list[str]], lines: list[int]) -> None:
        """Parse and store some rows."""
        try:
            parsed = self._parse(rows)
        except BadCell as bad:
            if bad.index:
                self.add(rows[: bad.index], lines)
            raise Unreadable(f"{self._episode(rows[bad.index])}line {lines[bad.index]}: {bad.cause}") from None
        for role, values in parsed.items():
            self.buffers.setdefault(role, bytearray()).extend(values.tobytes())

    def arrays(self) -> dict[str, np.ndarray]:
        """View the buffers as one array for each role."""
        return {
            role: np.frombuffer(buffer, self.samples[role].dtype).reshape(-1, *self.samples[role].shape[1:])
            for role, buffer in self.buffers.items()
        }

    def _parse(self, rows: list[list[str]]) -> dict[str, np.ndarray]:
        for index, row in enumerate(rows):
            if len(row) != self.width and (len(row) < self.width or "".join(row[len(self.layout.header) :]).strip()):
                raise BadCell(index, f"the row has {len(row)} cells, but the header has {self.width}")
        columns = list(zip(*rows, strict=False))
        parsed = {}
        for role, indices in self.roles.items():
            parts = [self._column(role, index, columns[index]) for index in indices]
            if role in _FLAGS:
                values = np.logical_or.reduce(parts)
            elif role in VECTORS:
                values = np.column_stack(parts).astype(np.float32)
            else:
                values = parts[0].astype({"rewards": np.float32, "episode": np.int32}.get(role, np.float64))
            if self.samples.setdefault(role, values).shape[1:] != values.shape[1:]:
                raise BadCell(0, f"the {role} have another length than those above")
            parsed[role] = values
        return parsed

    def _column(self, role: str, index: int, cells: tuple[str, ...]) -> np.ndarray:
        try:
            if role == "episode":
                names = [cell.strip() for cell in cells]
                if "" in names:
                    raise BadCell(names.index(""), "is empty")
                return np.array([self.ids.setdefault(name, len(self.ids)) for name in names])
            values = numbers(cells, self.layout.decimal, blank=0.0 if role in _FLAGS else None)
            if role in _FLAGS and not np.isin(values, (0, 1)).all():
                wrong = int(np.isin(values, (0, 1)).reshape(len(cells), -1).all(axis=1).argmin())
                raise BadCell(wrong, f"is {cells[wrong]!r}, not true or false")
            return values
        except BadCell as bad:
            raise BadCell(bad.index, f"{self.layout.header[index]!r} {bad.cause}") from None

    def _episode(self, row: list[str]) -> str:
        """Name the episode of the row that follows those stored."""
        if "episode" in self.roles:
            index = self.roles["episode"][0]
            label = row[index].strip() if index < len(row) else ""
            return f"episode {(label or next(reversed(self.ids), '0'))[:40]}, "
        stored = self.arrays()
        if ends := [stored[role] for role in END_FLAGS if role in stored]:
            return f"episode {np.logical_or.reduce(ends).sum()}, "
        if "episode_starts" in stored:
            return f"episode {stored['episode_starts'][1:].sum()}, "
        return "" if stored else "episode 0, "
