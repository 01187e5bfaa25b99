"""Numbers and flags as spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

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


def decimal_marks(cells: Iterable[str]) -> tuple[dict[str, int], str | None]:
    """Count the cells that only one decimal mark explains. Also return one that either does, such as "1,234"."""
    votes, doubtful = {".": 0, ",": 0}, None
    for cell in cells:
        if _EITHER_WAY.fullmatch(cell.strip()):
            doubtful = doubtful or cell.strip()
        elif len(fitting := [mark for mark in votes if number(cell, mark) is not None]) == 1:
            votes[fitting[0]] += 1
    return votes, doubtful


def numbers(cells: Sequence[str], decimal: str, blank: float | None = None) -> np.ndarray:
    """Return a column's values as `[rows]`, or as `[rows, size]` if its cells are lists such as "[0.1, 0.2]".

    Args:
        blank: The value of an empty cell, if one is allowed.
    """
    if cells[0].lstrip().startswith("["):
        return _lists(cells)
    try:
        plain = cells if decimal == "." else [cell.replace(".", "?").replace(",", ".") for cell in cells]
        values = np.fromiter(map(float, plain), np.float64, len(cells))
    except ValueError:
        known = {cell: number(cell, decimal) if cell.strip() else blank for cell in set(cells)}
        values = np.array([known[cell] for cell in cells], np.float64)
    if not np.isfinite(values).all():
        index = int(np.isfinite(values).argmin())
        cell = cells[index].strip()
        other = number(cell, "," if decimal == "." else ".")
        mark = f" with the decimal mark {decimal!r} of the other cells" * (other is not None and math.isfinite(other))
        raise BadCell(index, f"is {cell[:40]!r}, not a finite number{mark}" if cell else "is empty")
    return values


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
