"""A table as a few DataFrames of rows, which hold only the columns that are read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_rl.datasets.arrays import by_key, has_parts
from lightning_rl.datasets.columns import (
    ALIASES,
    END_FLAGS,
    FLAGS,
    Roles,
    format_columns,
    guess,
    listed,
    match_columns,
    plain,
    used_names,
)
from lightning_rl.datasets.container import Rules, Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.tables.cells import MOST_DEPTH, TIME_NAMES, first_cell, is_too_deep, labels, number

if TYPE_CHECKING:
    from pandas import DataFrame, Index

FRAME_CELLS = 2**22
LONGEST_NAME = 500
# A table of more cells than `FRAME_CELLS` is refused if its rows have a smaller share of the keys that are read.
_LEAST_FILLED = 0.01
_SAMPLED_ROWS = 16


class Chosen(NamedTuple):
    """The columns that play a role, and those that may turn out to hold timestamps or the labels of totals."""

    used: frozenset[str]
    glanced: frozenset[str]

    def places(self, names: Sequence[str]) -> list[int]:
        """Return where both kinds stand among a table's names."""
        return [place for place, name in enumerate(names) if name in self.used or name in self.glanced]


Choose = Callable[[Sequence[str]], Chosen]


# The cells that a column has, by the places of their rows. Its size is that of the source, however many keys there are.
Cells = dict[int, Any]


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
    _refuse_sparse([(name, cells) for name, cells in columns if not isinstance(cells, int)], len(source))
    size = max(1, FRAME_CELLS // (len(columns) - len(places)))
    for start in range(0, len(source), size):
        rows = source.iloc[start : start + size]
        numbers = range(start, start + len(rows))
        cells = [rows.iloc[:, x].array if isinstance(x, int) else list(map(x.get, numbers)) for _, x in columns]
        yield pd.DataFrame(dict(enumerate(cells)), rows.index).set_axis(names, axis="columns")


def _refuse_sparse(columns: list[tuple[str, Cells | Part]], rows: int) -> None:
    """Refuse keys that change from row to row, whose table grows with the square of the source."""
    if rows * len(columns) <= FRAME_CELLS or len(columns) * _LEAST_FILLED < 1:
        return
    sample = range(0, rows, rows // _SAMPLED_ROWS + 1)
    filled = sum(cells.get(row) is not None for _, cells in columns for row in sample) / len(sample)
    if filled < _LEAST_FILLED * len(columns):
        raise Unreadable(
            f"{len(columns):,} keys would be read, but a row has only about {filled:.0f} of them: "
            f"{listed([name for name, _ in columns], 4)}. Give all rows the same keys, or name fewer with columns"
        )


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


@dataclass(frozen=True)
class Table:
    """A file or a DataFrame with one row per step.

    Attributes:
        frames: Yields the rows that are not empty, in order. Messages name a row by its index, as in "line 7".
        name: What messages and episodes call it, if it is one of several.
        decimal: The decimal mark of cells that are text, if it is known.
        constants: Columns that have one value in the whole table, and that the frames lack.
        doubt: What to add to a message in which letters may be wrong.
        call_without: Gives the call of pandas that reads the file without some lines.
    """

    format: str
    frames: Callable[[Choose], Iterator["DataFrame"]]
    name: str = ""
    decimal: str | None = None
    constants: Mapping[str, str] = field(default_factory=dict)
    doubt: str = ""
    call_without: Callable[[list[int]], str] | None = None


class EmptyTable(Unreadable):
    """A file with no rows, which is left out if it is one of several."""


class BadRow(Exception):
    """The last row of `frame` cannot be read, because of `cause`."""

    def __init__(self, frame: "DataFrame", cause: str) -> None:
        self.frame = frame
        self.cause = cause


def in_memory(table: Any, options: ReadOptions) -> Table:
    """Describe a DataFrame of pandas or of another library, such as Polars, or an Arrow table."""
    import pandas as pd

    if hasattr(table, "column_names") and hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame):
        table = as_frame({name: table[name].to_numpy() for name in table.columns})
    if options.rules > Rules.FORMAT_1:
        index = table.index.to_frame(index=False)
        index = index.rename(columns={0: "timestamp"} if isinstance(table.index, pd.DatetimeIndex) else {})
        named = [name for name in index.columns if isinstance(name, str) and name not in table.columns]
        table = table.assign(**{name: index[name].array for name in named}) if named else table
    empty = table.isna().to_numpy().all(axis=1)
    return Table("arrays", partial(from_frame, table[~empty] if empty.any() else table))


def as_frame(columns: Mapping[str, Any]) -> "DataFrame":
    """Return columns as a DataFrame, in which a row of a matrix is one cell."""
    import pandas as pd

    return pd.DataFrame({name: list(x) if getattr(x, "ndim", 1) > 1 else x for name, x in columns.items()})


def about(error: Unreadable, name: str, doubt: str) -> Unreadable:
    """Return an error that names its table, and that doubts the encoding if it shows more than ASCII."""
    cause = str(error)
    if doubt and not cause.isascii():
        cause = f"{cause.removesuffix('.')}. {doubt}".replace("?. ", "? ")
    return type(error)(f"{name}: {cause}" if name else cause)


def row_name(frame: "DataFrame", position: int) -> str:
    """Name a row by its index."""
    return f"{frame.index.name or 'row'} {frame.index[position]}"


def locate_row(frame: "DataFrame", roles: Roles, position: int, flagged: int) -> str:
    """Name a row's episode and line, for a message.

    Args:
        flagged: The rows of the table above this frame that have an end flag, or a start flag if there are none.
    """

    def count_flags(rows: "DataFrame") -> int:
        return flagged + int(rows.map(lambda cell: number(str(cell).replace(",", "."), ".") == 1).any(axis=1).sum())

    row = row_name(frame, position)
    if "episode" in roles:
        ids = [next(filter(None, labels(frame[name].iloc[: position + 1])[::-1]), "0") for name in roles["episode"]]
        return f"episode {'/'.join(ids)[:40]}, {row}"
    ends = [name for role in END_FLAGS for name in roles.get(role, ())]
    if ends:
        return f"episode {count_flags(frame[ends].iloc[:position])}, {row}"
    if "episode_starts" in roles:
        return f"episode {max(count_flags(frame[roles['episode_starts']].iloc[: position + 1]) - 1, 0)}, {row}"
    return row


class ColumnChoice:
    """The first names that it is shown settle the roles. Other tables may order and spell them differently.

    Attributes:
        roles: The first table's names for the columns of each role.
    """

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self.roles: Roles = {}
        self._passed_over: dict[str, None] = {}
        self._chosen: dict[tuple[str, ...], Chosen] = {}
        self._own: dict[tuple[str, ...], Roles] = {}

    def choose(self, names: Sequence[str]) -> Chosen:
        """Return those of a table's columns that are to be built."""
        names = tuple(names)
        if names not in self._chosen:
            settled = bool(self.roles)
            if not settled:
                self.roles = table_roles(names, self._options)
            used = frozenset(used_names(self.own_roles(names))) - {""}
            passed_over = [name for name in names if name and name not in used and name not in self._passed_over]
            if settled and self._options.rules == Rules.CURRENT:
                self._refuse_new_markers(passed_over)
            self._passed_over |= dict.fromkeys(passed_over)
            times = [name for name in names if plain(name) in TIME_NAMES and "step" not in self.roles]
            self._chosen = {names: Chosen(used, frozenset([*names[:1], *times]) - used)}
        return self._chosen[names]

    def _refuse_new_markers(self, names: list[str]) -> None:
        """Refuse ids, flags or masks that the first rows lacked. Leaving them out would change what the others mean."""
        for role in ("episode", *FLAGS, "action_mask"):
            if role in self.roles or role in (self._options.columns or {}):
                continue
            found = guess(role, names)
            if found:
                raise Unreadable(
                    f"it has {listed(found)}, which the first rows that were read lack. Give it to every row, or leave "
                    f"it out with columns: {{{role}: []}}"
                )

    def own_roles(self, names: Sequence[str]) -> Roles:
        """Return a table's own names for the columns of each role. One that it lacks or has twice is ""."""
        names = tuple(names)
        if names not in self._own:
            counts = Counter(names)
            spellings = {plain(name): name for name in names}

            def own(first: str) -> str:
                name = first if first in counts else spellings.get(plain(first), "")
                return name if counts[name] == 1 else ""

            self._own = {names: {role: list(map(own, firsts)) for role, firsts in self.roles.items()}}
        return self._own[names]

    def take_as_step(self, name: str) -> None:
        """Give a column of timestamps that was only glanced at its role."""
        self.roles = self.roles | {"step": [name]}
        self._passed_over.pop(name)
        self._chosen.clear()
        self._own.clear()

    @property
    def unused(self) -> list[str]:
        """The names that play no role."""
        return list(self._passed_over)


def table_roles(names: Sequence[str], options: ReadOptions, place: str = "the header") -> Roles:
    """Return the columns that are read, by their roles. `place` says where the names stand, for a message."""
    given = options.with_columns(format_columns(names, options.rules)).columns
    roles = match_columns(filter(None, names), given, "column", options.rules)
    counts = Counter(names)
    following = roles.get("next_observations", ())
    if len(following) != len(roles["observations"]) or any(counts[name] > 1 for name in following):
        roles.pop("next_observations", None)
    if "next_observations" not in roles or len(roles.get("next_action_mask", ())) != len(roles.get("action_mask", ())):
        roles.pop("next_action_mask", None)
    repeated = [name for name in used_names(roles) if counts[name] > 1]
    if repeated:
        raise Unreadable(f"{place}: more than one column is called {listed(repeated)}")
    return roles
