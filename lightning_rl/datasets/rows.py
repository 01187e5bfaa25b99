"""Tables as they come from a library: a few DataFrames of rows each, made plain before their cells are read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_rl.datasets.actions import by_key, has_parts
from lightning_rl.datasets.cells import first_cell, labels, number
from lightning_rl.datasets.columns import ALIASES, END_FLAGS, Roles, format_columns, listed, match_columns, plain
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Table:
    """A file or a DataFrame with one row per step.

    Attributes:
        frames: Yields the rows in order. Messages name a row by its index, as in "line 7".
        name: What messages and episodes call it, if it is one of several.
        decimal: The decimal mark of cells that are text, if it is known.
        constants: Columns that have one value in the whole table, and that the frames lack.
    """

    format: str
    frames: Callable[[], Iterator["DataFrame"]]
    name: str = ""
    decimal: str | None = None
    constants: Mapping[str, str] = field(default_factory=dict)


class EmptyTable(Unreadable):
    """A file with no rows, which is left out if it is one of several."""


class BadRow(Exception):
    """The last row of `frame` cannot be read, because of `cause`."""

    def __init__(self, frame: "DataFrame", cause: str) -> None:
        self.frame, self.cause = frame, cause


def in_memory(table: Any, options: ReadOptions) -> Table:
    """Describe a DataFrame of pandas or of another library, such as Polars, or an Arrow table."""
    import pandas as pd

    if hasattr(table, "column_names") and hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame):
        table = as_frame({name: table[name].to_numpy() for name in table.columns})
    if not options.as_released:
        index = table.index.to_frame(index=False)
        index = index.rename(columns={0: "timestamp"} if isinstance(table.index, pd.DatetimeIndex) else {})
        named = [name for name in index.columns if isinstance(name, str) and name not in table.columns]
        table = table.assign(**{name: index[name].array for name in named}) if named else table
    return Table("arrays", lambda: iter([table]))


def as_frame(columns: Mapping[str, Any]) -> "DataFrame":
    """Return columns as a DataFrame, in which a row of a matrix is one cell."""
    import pandas as pd

    return pd.DataFrame({name: list(x) if getattr(x, "ndim", 1) > 1 else x for name, x in columns.items()})


def tidied(frame: "DataFrame", table: Table) -> "DataFrame":
    """Return the rows that are not empty, with the table's constants, and with a column for each key of a dict."""
    import pandas as pd

    frame = frame.set_axis([str(name).strip() for name in frame.columns], axis="columns")
    if (empty := frame.isna().to_numpy().all(axis=1)).any():
        frame = frame[~empty]
    columns = [column for _, column in frame.items()]
    if any(nested := [_is_nested(x.name, first_cell(x)) for x in columns]):
        for place in np.flatnonzero(nested):
            cells = map(by_key, columns[place]) if _is_action(columns[place].name) else columns[place]
            cells = [cell if isinstance(cell, dict) else {} for cell in cells]
            columns[place] = pd.json_normalize(cells).add_prefix(f"{columns[place].name}.").set_axis(frame.index)
        frame = pd.concat(columns, axis="columns")
    constants = {name: value for name, value in table.constants.items() if name not in frame.columns}
    return frame.assign(**constants) if constants else frame


def _is_nested(name: str, cell: object) -> bool:
    return has_parts(cell) if _is_action(name) else isinstance(cell, Mapping)


def _is_action(name: str) -> bool:
    return plain(name) in ALIASES["actions"]


def table_roles(names: Sequence[str], options: ReadOptions, place: str = "the header") -> Roles:
    """Return the columns that are read, by their roles. `place` says where the names stand, for a message."""
    roles = match_columns(
        dict.fromkeys(filter(None, names)), options.with_columns(format_columns(names)).columns, "column"
    )
    following = roles.get("next_observations", ())
    if len(following) != len(roles["observations"]) or any(names.count(name) > 1 for name in following):
        roles.pop("next_observations", None)
    if repeated := [name for used in roles.values() for name in used if names.count(name) > 1]:
        raise Unreadable(f"{place}: more than one column is called {listed(repeated)}")
    return roles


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
    if ends := [name for role in END_FLAGS for name in roles.get(role, ())]:
        return f"episode {count_flags(frame[ends].iloc[:position])}, {row}"
    if "episode_starts" in roles:
        return f"episode {max(count_flags(frame[roles['episode_starts']].iloc[: position + 1]) - 1, 0)}, {row}"
    return row
