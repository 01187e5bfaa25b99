"""Rows of a table that sum up other rows, as spreadsheets add them, and so are not steps."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.cells import first_cell, labels
from lightning_rl.datasets.columns import Roles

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


def labelled_totals(frame: "DataFrame", roles: Roles, neighbours: Sequence["DataFrame"]) -> np.ndarray:
    """Flag the rows whose label, in the ids or in the first column, marks them as a total or a mean.

    Args:
        neighbours: The table's rows just above and just below the frame.
    """
    above, below = neighbours
    totals = np.zeros(len(frame), bool)
    if frame.empty:
        return totals

    def strays(place: int, ids: bool) -> np.ndarray:
        column = np.concatenate(
            [labels(rows.iloc[:, place]) for rows in (above, frame, below) if place < rows.shape[1]]
        )
        return _stray_labels(column, ids)[len(above) :][: len(frame)]

    if names := [*roles.get("group", ()), *roles.get("episode", ())]:
        totals |= strays(list(frame.columns).index(names[0]), ids=True)
    first = frame.iloc[:, 0]
    used = any(first.name in names for role, names in roles.items() if role != "step")
    if not used and _may_be_worded(first):
        totals |= strays(0, ids=False)
    return totals & (2 * totals.sum() <= len(frame))


def _may_be_worded(column: "Series") -> bool:
    """A quick look, which spares a column of a million timestamps the rest."""
    if not isinstance(first_cell(column), str):
        return False
    anywhere = _SUMMARY_WORD.pattern.replace(r"\b", "").replace("(", "(?:")
    return bool(column.astype("string[pyarrow]").str.contains(anywhere, case=False).any())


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

    def is_summed(values: np.ndarray) -> bool:
        above, last = values[:-1], float(values[-1])
        if abs(last) <= np.abs(above[:_FIRST_LOOK]).max(initial=0):
            return False
        if np.count_nonzero(above) < _FEWEST_SUMMED_ROWS or abs(last) <= np.abs(above).max():
            return False
        return bool(np.isclose(last, above.sum(dtype=np.float64), rtol=1e-3))

    return sum(is_summed(column) for array in arrays if array.ndim <= 2 for column in np.atleast_2d(array.T)) >= 2
