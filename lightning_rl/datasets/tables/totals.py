"""Rows that sum up other rows, as spreadsheets add them."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.columns import Roles, id_columns
from lightning_rl.datasets.tables.cells import first_cell, glance, labels

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_SUMMARY_WORD = re.compile(
    r"\b((sub)?tot(al[se]?|aal)|sum|summary|mean|average|avg|median|min(imum)?|max(imum)?|std|count|overall"
    r"|(zwischen|gesamt)?(summe|ergebnis)|gesamt|mittelwert|somme|moyenne|suma|soma|promedio|итого|всего)\b"
    r"|合計|合计|总计|平均|합계",
    re.IGNORECASE,
)
_FEWEST_SUMMED_ROWS = 5
_FIRST_LOOK = 1000


def may_hold_totals(frame: "DataFrame", roles: Roles) -> bool:
    """A quick look at the rows of one table or of many, which spares nearly all of them `labelled_totals`."""
    column = _first_id(frame, roles)
    if column is not None:
        ids = set(labels(column)) - {""}
        if any(map(_SUMMARY_WORD.search, ids)) or len({bool(re.search(r"\d", label)) for label in ids}) > 1:
            return True
    return _first_is_worded(frame, roles)


def labelled_totals(
    frame: "DataFrame", roles: Roles, above: "DataFrame | None", below: "DataFrame | None"
) -> np.ndarray:
    """Flag the rows whose label, in the ids or in the first column, marks them as a total or a mean.

    Args:
        above: The table's row just above the frame, if it has one.
        below: That just below it.
    """
    totals = np.zeros(len(frame), bool)

    def strays(place: int, ids: bool) -> np.ndarray:
        parts = [rows for rows in (above, frame, below) if rows is not None and place < rows.shape[1]]
        column = np.concatenate([labels(rows.iloc[:, place]) for rows in parts])
        start = int(parts[0] is above)
        return _stray_labels(column, ids)[start : start + len(frame)]

    column = _first_id(frame, roles)
    if column is not None:
        totals |= strays(list(frame.columns).index(column.name), ids=True)
    if _first_is_worded(frame, roles):
        totals |= strays(0, ids=False)
    return totals & (2 * totals.sum() <= len(frame))


def _first_id(frame: "DataFrame", roles: Roles) -> "Series | None":
    names = id_columns(roles)
    return frame[names[0]] if names else None


def _first_is_worded(frame: "DataFrame", roles: Roles) -> bool:
    """Whether the first column is unused or holds the steps, and has a word such as "Total" anywhere."""
    column = frame.iloc[:, 0]
    used = any(column.name in names for role, names in roles.items() if role != "step")
    if used or not isinstance(first_cell(column), str):
        return False
    anywhere = _SUMMARY_WORD.pattern.replace(r"\b", "").replace("(", "(?:")
    return bool(glance(column).astype("string[pyarrow]").str.contains(anywhere, case=False).any())


def _stray_labels(column: np.ndarray, ids: bool) -> np.ndarray:
    """Flag the rows that two of three signs mark: a word such as "Total", no digit among numbered labels, and place."""
    import pandas as pd

    codes, names = pd.factorize(column)
    worded = np.array([bool(_SUMMARY_WORD.search(name)) for name in names])
    numbered = np.array([bool(re.search(r"\d", name)) for name in names])
    alone = (np.diff(codes, prepend=-1) != 0) & (np.diff(codes, append=-1) != 0)
    # A label that covers neighbouring rows is an episode's, whatever it says.
    single = (np.bincount(codes, ~alone) == 0) & (names != "")
    unnumbered = ~numbered & (numbered[codes].mean() >= 0.5)

    suspect = single & (worded | unnumbered) & (np.bincount(codes) == 1)
    at_end = np.logical_and.accumulate(suspect[codes][::-1])[::-1]
    if ids:
        between_episodes = alone.mean() < 0.5
        return (single & (worded | unnumbered))[codes] & (at_end | between_episodes)
    return (single & worded)[codes] & (at_end | unnumbered[codes])


def ends_in_sums(arrays: Sequence[np.ndarray]) -> bool:
    """Whether the last row holds the sum of those above in two columns or more, where no step is as large."""

    def summed(array: np.ndarray) -> int:
        above = array[:-1].reshape(len(array) - 1, -1)
        last = array[-1].reshape(-1).astype(np.float64)
        large = np.abs(last) > np.abs(above[:_FIRST_LOOK]).max(axis=0)
        return sum(_is_sum(last[place], above[:, place]) for place in np.flatnonzero(large))

    return len(arrays[0]) > _FEWEST_SUMMED_ROWS and sum(summed(array) for array in arrays if array.ndim <= 2) >= 2


def _is_sum(last: float, above: np.ndarray) -> bool:
    total = above.sum(dtype=np.float64)
    if not abs(last - total) <= 1e-3 * abs(total):
        return False
    return bool(np.count_nonzero(above) >= _FEWEST_SUMMED_ROWS and abs(last) > np.abs(above).max())
