"""A table's cells as numbers, flags, labels and times, also where they are text as spreadsheets write it."""

import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.columns import plain
from lightning_rl.datasets.container import Unreadable
from lightning_rl.labelled import as_word

if TYPE_CHECKING:
    from pandas import Series


DECIMAL_WITHIN = 2000  # The rows that settle the decimal mark.
MOST_DEPTH = 16  # Of lists and dicts in a cell.
LONGEST_LABEL = 1000  # The characters of an id or a word.
GLANCED = 100  # The characters that show whether a cell is a time or the label of a total.
_SETTLING_LEAD = 20

_TRUE = ("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "ja", "oui")
_FALSE = ("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar", "nein", "non")
_WORDS = dict.fromkeys(_TRUE, 1.0) | dict.fromkeys(_FALSE, 0.0)
_BLANKS = ("", "nan", "n/a", "#n/a", "null", "<na>")
_BLANK_NUMBERS = ("na", "none", "-")  # Among words, these are words.
_MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_SPACES = r"[ '\N{RIGHT SINGLE QUOTATION MARK}]"
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:(?:{other}|{_SPACES})\d{{3}})+(?:[{mark}]\d*)?")
    for mark, other in ((".", ","), (",", r"\."))
}
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_PLAIN = re.compile(r"-?[0-9]+([.,])[0-9]+")  # It spares most cells the full rules.

TIME_NAMES = ("timestamp", "datetime", "time", "ts", "unixtime", "date")

_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d\d|\d{8}T\d|[^\W\d]{3}.* \d{4}|\d-[^\W\d]{3}-\d{4}")
_SAMPLED = 2000
_UNIX_FROM = 1e8


class BadCell(Exception):
    """The cell at `index` cannot be read, because of `cause`. It may be `missing`, or a `word` among numbers."""

    def __init__(self, index: int, cause: str, missing: bool = False, word: bool = False) -> None:
        self.index = index
        self.cause = cause
        self.missing = missing
        self.word = word


def number(cell: str, decimal: str) -> float | None:
    """Return a cell's value, or None if it is not a number with this decimal mark or a word for true or false."""
    text = unicodedata.normalize("NFKC", cell).strip().translate(_MINUS_SIGNS).removeprefix("'")
    if text.startswith('="') and text.endswith('"'):
        text = text[2:-1]
    if text.casefold() in _WORDS:
        return _WORDS[text.casefold()]
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    if text.endswith("-"):
        text = "-" + text[:-1]
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if decimal == "," and "." in text:
        return None
    try:
        return float(text.replace(decimal, "."))
    except ValueError:
        return None


def decimal_mark(cells: Iterable[object], semicolons: bool = False) -> str:
    """Return the mark that explains most cells. With `semicolons` between cells, "1.234" is as doubtful as "1,234"."""
    votes = {".": 0, ",": 0}
    doubtful = ""
    seen = set()
    for cell in (cell.strip() for cell in cells if isinstance(cell, str)):
        if cell in seen or ("." not in cell and "," not in cell):
            continue
        seen.add(cell)
        if _EITHER_WAY.fullmatch(cell):
            doubtful = doubtful or cell
        elif mark := _only_mark(cell):
            votes[mark] += 1
        if abs(votes["."] - votes[","]) == _SETTLING_LEAD:
            break
    if doubtful and not any(votes.values()) and ("," in doubtful or semicolons):
        raise Unreadable(f"{doubtful!r} may have a decimal mark or a thousands mark. Set decimal to '.' or ','")
    return max(votes, key=votes.__getitem__)


def _only_mark(cell: str) -> str | None:
    """Return the decimal mark with which a cell is a number, if there is just one."""
    simple = _PLAIN.fullmatch(cell)
    if simple:
        return simple[1]
    fitting = [mark for mark in ".," if number(cell, mark) is not None]
    return fitting[0] if len(fitting) == 1 else None


def blanks(column: "Series", missing_values: Sequence[float | str] = ()) -> np.ndarray:
    """Flag the cells that are empty, that say so as in "NaN" or "N/A", or that are among the `missing_values`."""
    if column.dtype.kind not in "OU" or _holds_arrays(column):
        blank = np.asarray(column.array.isna(), bool)
        sentinels = [value for value in missing_values if not isinstance(value, str)]
        if sentinels and column.dtype.kind not in "OU":
            return blank | column.isin(sentinels).to_numpy(bool)
        return blank
    marks = {*_BLANKS, *(as_word(value).casefold() for value in missing_values)}
    codes, cells = _distinct(column)
    return np.array([*(as_word(cell).casefold() in marks for cell in cells), True])[codes]


def _distinct(column: "Series") -> tuple[np.ndarray, Iterable[object]]:
    """Return the different cells, and each cell's place among them, which is -1 for an empty one."""
    try:
        return column.factorize()
    except TypeError:  # A list or a dict has no hash.
        return column.map(str, na_action="ignore").factorize()


def is_too_deep(cell: object, depth: int = 0) -> bool:
    """Whether the lists and dicts in a cell are nested beyond the limit."""
    if isinstance(cell, np.ndarray) and cell.dtype == object:  # Arrow's lists of lists.
        cell = cell.tolist()
    if not isinstance(cell, list | tuple | Mapping):
        return False
    parts = cell.values() if isinstance(cell, Mapping) else cell
    return depth == MOST_DEPTH or any(is_too_deep(part, depth + 1) for part in parts)


def glance(column: "Series") -> "Series":
    """Return the start of each cell as text."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype == object:  # Many cells may share one long text.
        column = column.map(lambda cell: str(cell)[:GLANCED], na_action="ignore")
    return column.astype("string").str.slice(0, GLANCED)


def first_cell(column: "Series") -> object:
    """Return the first cell that is not empty, if the column holds text or other objects."""
    return column.iloc[int(column.notna().argmax())] if column.dtype.kind in "OU" and len(column) else None


def _holds_arrays(column: "Series") -> bool:
    first = first_cell(column)
    return isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0


def numbers(column: "Series", decimal: str, blank: np.ndarray | None = None, allowed: bool = False) -> np.ndarray:
    """Return a column as `[rows]`, or as `[rows, ...]` if its cells are arrays or lists such as "[0.1, 0.2]".

    Args:
        blank: The cells that are missing, if not just the empty ones.
        allowed: Whether a missing cell gives NaN, and is not refused.
    """
    blank = blanks(column) if blank is None else blank
    first = column.iloc[int(blank.argmin())] if column.dtype.kind in "OU" else None
    if _holds_arrays(column) or (isinstance(first, str) and first.lstrip().startswith("[")):
        values = _vectors(column, blank)
        wrong = np.isinf(values) if allowed else ~np.isfinite(values)
        wrong = wrong.reshape(len(values), -1).any(axis=1)
        blank = blank | np.isnan(values).reshape(len(values), -1).any(axis=1)
    else:
        if column.dtype.kind in "biuf":
            values = column.to_numpy(np.float64, na_value=np.nan)
        else:
            codes, cells = column.map(lambda cell: _as_text(cell, decimal)).factorize()
            values = np.array([*(number(cell, decimal) for cell in cells), np.nan], np.float64)[codes]
            blank = blank | np.array([*(cell.strip().casefold() in _BLANK_NUMBERS for cell in cells), True])[codes]
        values = np.where(blank, np.nan, values) if blank.any() else values
        wrong = ~np.isfinite(values) & ~(blank & allowed)
    if wrong.any():
        index = int(wrong.argmax())
        raise _not_a_number(column, index, decimal, missing=bool(blank[index]), in_vector=values.ndim > 1)
    return values


def _not_a_number(column: "Series", index: int, decimal: str, missing: bool, in_vector: bool) -> BadCell:
    cell = "" if column.iloc[index : index + 1].isna().all() else as_word(column.iloc[index])
    own = number(cell, decimal)
    other = number(cell, "," if decimal == "." else ".")
    cause = "not a finite number"
    if missing and own is not None and math.isfinite(own):
        cause = "which stands for a missing value"
    elif other is not None and math.isfinite(other):
        cause += f" with the decimal mark {decimal!r} of the other cells"
    word = own is None and other is None and not in_vector
    return BadCell(index, f"is {cell[:40]!r}, {cause}" if cell else "is empty", missing, word)


def _vectors(column: "Series", blank: np.ndarray) -> np.ndarray:
    """Return cells that are arrays, or lists in text, as one array. Real numbers keep their precision."""
    rows = np.flatnonzero(~blank).tolist()
    cells = column.to_numpy()[~blank].tolist()
    try:
        cells = [_listed(row, cell) if isinstance(cell, str) else cell for row, cell in zip(rows, cells, strict=True)]
        if isinstance(cells[0], np.ndarray) and cells[0].dtype == object:  # Arrow's lists of lists.
            cells = [_nested(cell) for cell in cells]
        values = np.array(cells)
        values = values.astype(np.float64) if values.dtype == object else values
    except (ValueError, TypeError):
        sizes = [len(cell) if hasattr(cell, "__len__") else -1 for cell in cells]
        odd = next((row for row, size in zip(rows, sizes, strict=True) if size != sizes[0]), rows[0])
        cause = f"is {str(column.iloc[odd])[:40]!r}, not a list of {sizes[0]} numbers like the others"
        raise BadCell(odd, cause) from None
    if values.dtype.kind not in "biuf" or not values.size:
        raise BadCell(rows[0], f"is {str(cells[0])[:40]!r}, not a list of numbers")
    if not blank.any():
        return values
    whole = np.full((len(column), *values.shape[1:]), np.nan, np.result_type(values, np.float32))
    whole[rows] = values
    return whole


def _nested(cell: object) -> object:
    return [_nested(item) for item in cell] if isinstance(cell, np.ndarray) and cell.dtype == object else cell


def flags(column: "Series", decimal: str) -> np.ndarray:
    """Return a column of truth values. An empty cell is false."""
    empty = blanks(column) if column.dtype.kind not in "OU" or _holds_arrays(column) else labels(column) == ""
    values = np.nan_to_num(numbers(column, decimal, empty, allowed=True))
    wrong = ((values != 0) & (values != 1)).reshape(len(values), -1).any(axis=1)
    if wrong.any():
        index = int(wrong.argmax())
        raise BadCell(index, f"is {as_word(column.iloc[index])[:40]!r}, not true or false")
    return values != 0


def labels(column: "Series") -> np.ndarray:
    """Return a column as text. An empty cell is ""."""
    codes, cells = _distinct(column)
    return np.array([*map(as_word, cells), ""], object)[codes]


def short_labels(column: "Series") -> np.ndarray:
    """Return a column of ids or words as text."""
    codes, cells = _distinct(column)
    texts = [*map(as_word, cells), ""]
    for code, text in enumerate(texts):
        if len(text) > LONGEST_LABEL:
            cause = f"has {len(text):,} characters, but an id or a word may have {LONGEST_LABEL:,}"
            raise BadCell(int((codes == code).argmax()), cause)
    return np.array(texts, object)[codes]


def _as_text(cell: object, decimal: str) -> str:
    return cell if isinstance(cell, str) else str(cell).replace(".", decimal)


def _listed(row: int, cell: str) -> list[float]:
    try:
        if cell.rstrip().endswith("]"):
            items = cell.lower().replace("true", "1").replace("false", "0")
            return [float(item) for item in re.findall(r"[^\s,;\[\]]+", items)]
    except ValueError:
        pass
    raise BadCell(row, f"is {cell[:40]!r}, not a list of numbers")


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
            if pd.isna(cell):
                raise BadCell(index, "is empty")
            cause = f"is {str(cell)[:40]!r}, not a time in the format {self.format}"
            raise BadCell(index, f"{cause}. Set time_format, or write all times in one format")
        since = times if times.dtype.kind == "m" else pd.to_datetime(times, utc=True) - pd.Timestamp(0, tz="UTC")
        return since.dt.total_seconds().to_numpy(np.float64)


def _parse(text: "Series", time_format: str) -> "Series":
    import pandas as pd

    return pd.to_datetime(text, format=time_format, utc=True, errors="coerce")


def _only_format(text: "Series") -> str:
    """Return the format that reads most cells, and refuse dates in which the day and the month could be swapped."""
    from pandas.tseries.api import guess_datetime_format

    if text.empty or re.match(r"\d{4}-\d\d-\d\d|\d{8}T", text.iloc[0]):
        return "ISO8601"
    first = text.iloc[0]
    # No country writes the month first between dots, nor the day first after the year.
    day_first = [True, False]
    if re.match(r"\d{4}", first):
        day_first = [False]
    elif re.match(r"\d+\.\d+\.", first):
        day_first = [True]
    example = re.sub(r"\d+(:[\d:. ]+)[AP]M", r"11\1AM", first)  # pandas guesses a 12-hour clock only in the morning.
    with warnings.catch_warnings(action="ignore"):
        formats = {guess_datetime_format(example, dayfirst=order) for order in day_first} - {None}
    sample = text.iloc[:: len(text) // _SAMPLED + 1]
    counts = {each: _parse(sample, each).count() for each in sorted(formats)}
    best = [each for each, count in counts.items() if count == max(counts.values())]
    if len(best) != 1:
        choices = " or ".join(map(repr, best)) or "a format such as '%d/%m/%y %H:%M'"
        raise Unreadable(f"the time {first[:40]!r} does not show which part is the day. Set time_format to {choices}")
    return best[0]
