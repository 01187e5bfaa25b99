"""DataFrames of the chosen columns, from a DataFrame or from dicts. A column of dicts becomes one for each key."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_rl.datasets.actions import by_key, has_parts
from lightning_rl.datasets.cells import MOST_DEPTH, first_cell, is_too_deep
from lightning_rl.datasets.choice import Choose
from lightning_rl.datasets.columns import ALIASES, plain

if TYPE_CHECKING:
    from pandas import DataFrame, Index

# The cells that a column has, by the places of their rows. Its size is that of the source, however many keys there are.
Cells = dict[int, Any]

FRAME_CELLS = 2**22
LONGEST_NAME = 500


class Part(NamedTuple):
    """What lies at a path of keys in the cells of a column of dicts."""

    cells: Cells
    path: tuple[object, ...]

    def get(self, row: int) -> object:
        """Return a row's value, or None if it has none."""
        cell = self.cells.get(row)
        for key in self.path:
            cell = cell.get(key) if isinstance(cell, dict | Mapping) else None
        return cell


# A name with its cells, or with its place in a DataFrame.
Column = tuple[str, Cells | Part | int]


def from_records(records: Mapping[int, Mapping[Any, Any]], unit: str, choose: Choose) -> Iterator["DataFrame"]:
    """Yield the dicts that are not empty as rows. `records` has them by their numbers, which count `unit`s."""
    import pandas as pd

    records = {number: record for number, record in records.items() if not all(map(_is_empty, record.values()))}
    columns: dict[Any, Cells] = defaultdict(dict)
    for row, record in enumerate(records.values()):
        for key, cell in record.items():
            columns[key][row] = cell
    if records:
        yield from from_cells(columns, pd.Index(list(records), name=unit), choose)


def from_cells(columns: Mapping[Any, Cells], index: "Index", choose: Choose) -> Iterator["DataFrame"]:
    """Yield the rows of columns that may lack some of their cells."""
    import pandas as pd

    flat: list[Column] = []
    for key, cells in columns.items():
        name = str(key).strip()
        first = next((cell for cell in cells.values() if not _is_empty(cell)), None)
        flat += split(name, cells.items()).items() if is_nested(name, first) else [(name, cells)]
    return _frames(pd.DataFrame(index=index), flat, choose)


def from_frame(frame: "DataFrame", choose: Choose) -> Iterator["DataFrame"]:
    """Yield the rows of a DataFrame."""
    flat: list[Column] = []
    for place, (key, dtype) in enumerate(frame.dtypes.items()):
        name = str(key).strip()
        if dtype.kind == "O" and is_nested(name, first_cell(frame.iloc[:, place])):
            flat += split(name, enumerate(frame.iloc[:, place])).items()
        else:
            flat.append((name, place))
    return _frames(frame, flat, choose)


def _frames(source: "DataFrame", columns: list[Column], choose: Choose) -> Iterator["DataFrame"]:
    import pandas as pd

    every = [name for name, _ in columns]
    columns = [columns[place] for place in choose(every).places(every)]
    names = [name for name, _ in columns]
    places = [column for _, column in columns if isinstance(column, int)]
    if len(places) == len(columns):
        yield source.iloc[:, places].set_axis(names, axis="columns")
        return
    size = max(1, FRAME_CELLS // (len(columns) - len(places)))
    for start in range(0, len(source), size):
        rows = source.iloc[start : start + size]
        numbers = range(start, start + len(rows))
        cells = [rows.iloc[:, x].array if isinstance(x, int) else list(map(x.get, numbers)) for _, x in columns]
        yield pd.DataFrame(dict(enumerate(cells)), rows.index).set_axis(names, axis="columns")


def is_action(name: str) -> bool:
    """Whether a column may hold the parts of a Tuple action as a list."""
    return plain(name) in ALIASES["actions"]


def is_nested(name: str, first: object) -> bool:
    """Whether a column with this first cell stands for several."""
    if isinstance(first, list | tuple | Mapping) and is_action(name):
        return not is_too_deep(first) and has_parts(first)
    return isinstance(first, Mapping)


def split(name: str, cells: Iterable[tuple[int, Any]]) -> dict[str, Part]:
    """Return a column for each key of the cells, such as "obs.speed". A dict beyond the limits stays one cell."""
    dicts = {row: by_key(cell) for row, cell in cells} if is_action(name) else dict(cells)
    parts: dict[str, Part] = {}
    last: dict[str, object] = {}  # Many rows may share one large dict.

    def add(name: str, cell: object, path: tuple[object, ...]) -> None:
        if not isinstance(cell, dict | Mapping) or len(path) == MOST_DEPTH or len(name) > LONGEST_NAME:
            if path and name not in parts:
                parts[name] = Part(dicts, path)
        elif last.get(name) is not cell:
            last[name] = cell
            # A cell's own values come before those of the dicts in it.
            keys = cell if path else sorted(cell, key=lambda key: isinstance(cell[key], dict | Mapping))
            for key in keys:
                add(f"{name}.{key}", cell[key], (*path, key))

    for cell in dicts.values():
        add(name, cell, ())
    return parts


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, float) and cell != cell)
