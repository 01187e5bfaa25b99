"""A table's cells as numbers, flags and labels, also where they are text as spreadsheets write it."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.arrays import as_numbers
from lightning_rl.datasets.container import Unreadable

if TYPE_CHECKING:
    from pandas import Series

DECIMAL_WITHIN = 2000  # The rows that settle the decimal mark.

_TRUE = ("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "ja", "oui")
_FALSE = ("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar", "nein", "non")
_WORDS = dict.fromkeys(_TRUE, 1.0) | dict.fromkeys(_FALSE, 0.0)
_MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_SPACES = r"[ '\N{RIGHT SINGLE QUOTATION MARK}]"
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:(?:{other}|{_SPACES})\d{{3}})+(?:[{mark}]\d*)?")
    for mark, other in ((".", ","), (",", r"\."))
}
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class BadCell(Exception):
    """The cell at `index` cannot be read, because of `cause`."""

    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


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
    votes, doubtful = {".": 0, ",": 0}, ""
    for cell in dict.fromkeys(cell.strip() for cell in cells if isinstance(cell, str)):
        if _EITHER_WAY.fullmatch(cell):
            doubtful = doubtful or cell
        elif len(fitting := [mark for mark in votes if number(cell, mark) is not None]) == 1:
            votes[fitting[0]] += 1
    if doubtful and not any(votes.values()) and ("," in doubtful or semicolons):
        raise Unreadable(f"{doubtful!r} may have a decimal mark or a thousands mark. Set decimal to '.' or ','")
    return max(votes, key=votes.__getitem__)


def numbers(column: "Series", decimal: str, blank: float | None = None) -> np.ndarray:
    """Return a column as `[rows]`, or as `[rows, ...]` if its cells are arrays or lists such as "[0.1, 0.2]".

    Args:
        blank: The value of an empty cell, if one is allowed. NaN allows any cell that is not a number.
    """
    first = column.iloc[0]
    if np.ndim(first):
        return as_numbers(column.to_numpy(), repr(column.name))
    if isinstance(first, str) and first.lstrip().startswith("["):
        return _lists([str(cell) for cell in column.fillna("")])
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        codes, cells = column.map(lambda cell: _as_text(cell, decimal)).factorize()
        values = np.array([number(cell, decimal) if cell.strip() else blank for cell in cells], np.float64)[codes]
    empty = column.isna().to_numpy()
    if empty.any():
        values = np.where(empty, np.nan if blank is None else blank, values)
    if not np.isfinite(values).all() and not (blank is not None and math.isnan(blank)):
        index = int(np.isfinite(values).argmin())
        cell = "" if empty[index] else str(column.iloc[index]).strip()
        other = number(cell, "," if decimal == "." else ".")
        mark = f" with the decimal mark {decimal!r} of the other cells" * (other is not None and math.isfinite(other))
        raise BadCell(index, f"is {cell[:40]!r}, not a finite number{mark}" if cell else "is empty")
    return values


def flags(column: "Series", decimal: str) -> np.ndarray:
    """Return a column of truth values. An empty cell is false."""
    values = numbers(column, decimal, blank=0.0)
    wrong = ~np.isin(values, (0, 1)).reshape(len(values), -1).all(axis=1)
    if wrong.any():
        index = int(wrong.argmax())
        raise BadCell(index, f"is {_label(column.iloc[index])!r}, not true or false")
    return values != 0


def labels(column: "Series") -> np.ndarray:
    """Return a column as text. An empty cell is ""."""
    codes, cells = column.factorize()
    return np.array([*map(_label, cells), ""], object)[codes]


def _label(cell: object) -> str:
    """One empty cell turns a column of integers into floats, which must not show."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _as_text(cell: object, decimal: str) -> str:
    return cell if isinstance(cell, str) else str(cell).replace(".", decimal)


def _lists(cells: Sequence[str]) -> np.ndarray:
    rows: list[list[float]] = []
    for index, cell in enumerate(cells):
        try:
            rows.append([float(item) for item in re.findall(r"[^\s,;\[\]]+", cell)])
        except ValueError:
            raise BadCell(index, f"is {cell[:40]!r}, not a list of numbers") from None
        if len(rows[-1]) != len(rows[0]) or not cell.rstrip().endswith("]"):
            raise BadCell(index, f"is {cell[:40]!r}, not a list of {len(rows[0])} numbers like those above")
    return np.array(rows)
