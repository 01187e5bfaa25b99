"""A table's column of steps, which holds numbers or timestamps."""

import re
import warnings
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.cells import GLANCED, BadCell, glance, numbers
from lightning_rl.datasets.columns import plain
from lightning_rl.datasets.container import Unreadable

if TYPE_CHECKING:
    from pandas import Series

TIME_NAMES = ("timestamp", "datetime", "time", "ts", "unixtime", "date")

_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d\d|\d{8}T\d|[^\W\d]{3}.* \d{4}|\d-[^\W\d]{3}-\d{4}")
_SAMPLED = 2000
_UNIX_FROM = 1e8


def holds_times(column: "Series", unix: bool = True) -> bool:
    """Whether a column holds dates or durations. With `unix`, large numbers under a name such as "time" count too."""
    cells = column.head(_SAMPLED).dropna()
    if column.dtype.kind in "iuf":
        return unix and plain(str(column.name)) in TIME_NAMES and len(cells) > 0 and bool(cells.min() > _UNIX_FROM)
    return column.dtype.kind in "mM" or any(_DATE.search(str(cell)[:GLANCED]) for cell in cells.head(1))


class Clock:
    """Reads timestamps as seconds since 1970. One with no time zone counts as UTC."""

    def __init__(self, time_format: str | None) -> None:
        self.format = time_format

    def seconds(self, column: "Series") -> np.ndarray:
        """Read a column. The first one that is read settles the format."""
        import pandas as pd

        if column.dtype.kind in "iuf" and not self.format:
            # Unix times from 1973 on show by their size whether they count seconds, or thousandths of them, and so on.
            counts = numbers(column, ".")
            return counts / 1000 ** (np.log10(np.maximum(counts / _UNIX_FROM, 1)) // 3)
        times = column
        if column.dtype.kind not in "mM":
            text = glance(column).str.strip()
            self.format = self.format or _only_format(text.dropna())
            try:
                times = _parse(text, self.format)
            except (ValueError, re.error) as error:
                raise Unreadable(f"time_format cannot be used ({error})") from None
        if times.isna().any():
            index = int(times.isna().argmax())
            cell = column.iloc[index]
            raise BadCell(
                index,
                "is empty"
                if pd.isna(cell)
                else f"is {str(cell)[:40]!r}, not a time in the format {self.format}. Set time_format, or write all "
                "times in one format",
            )
        since = times if times.dtype.kind == "m" else pd.to_datetime(times, utc=True) - pd.Timestamp(0, tz="UTC")
        return since.dt.total_seconds().to_numpy(np.float64)


def _parse(text: "Series", time_format: str) -> "Series":
    import pandas as pd

    return pd.to_datetime(text, format=time_format, utc=True, errors="coerce")


def _only_format(text: "Series") -> str:
    """Return the format that reads most cells, and refuse dates in which the day and the month could be swapped."""
    from pandas.tseries.api import guess_datetime_format

    if text.empty or re.match(r"\d{4}-\d\d-\d\d|\d{8}T", first := text.iloc[0]):
        return "ISO8601"
    # No country writes the month first between dots, nor the day first after the year.
    orders = [False] if re.match(r"\d{4}", first) else [True] if re.match(r"\d+\.\d+\.", first) else [True, False]
    example = re.sub(r"\d+(:[\d:. ]+)[AP]M", r"11\1AM", first)  # pandas guesses a 12-hour clock only in the morning.
    with warnings.catch_warnings(action="ignore"):
        formats = {found for order in orders if (found := guess_datetime_format(example, dayfirst=order))}
    sample = text.iloc[:: len(text) // _SAMPLED + 1]
    counts = {each: _parse(sample, each).count() for each in sorted(formats)}
    best = [each for each, count in counts.items() if count == max(counts.values())]
    if len(best) != 1:
        choices = " or ".join(map(repr, best)) or "a format such as '%d/%m/%y %H:%M'"
        raise Unreadable(f"the time {first[:40]!r} does not show which part is the day. Set time_format to {choices}")
    return best[0]
