"""Tables as they come from a library: a few DataFrames of rows each, with only the columns that are chosen."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_rl.datasets.cells import labels, number
from lightning_rl.datasets.choice import Choose
from lightning_rl.datasets.columns import END_FLAGS, Roles
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.records import from_frame

if TYPE_CHECKING:
    from pandas import DataFrame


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
    if ends := [name for role in END_FLAGS for name in roles.get(role, ())]:
        return f"episode {count_flags(frame[ends].iloc[:position])}, {row}"
    if "episode_starts" in roles:
        return f"episode {max(count_flags(frame[roles['episode_starts']].iloc[: position + 1]) - 1, 0)}, {row}"
    return row
