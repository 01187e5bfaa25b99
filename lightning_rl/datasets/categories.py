"""Columns of words. In an observation each becomes a one-hot code, and in an action an index."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.cells import BadCell, blanks, labels, number
from lightning_rl.datasets.columns import listed
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.labelled import as_word

if TYPE_CHECKING:
    from pandas import Series

MOST_GUESSED, MOST_NAMED = 100, 1000
_WORD = re.compile(r"[^\W\d_](?!.*\d[.,]\d)")


def holds_words(column: "Series", options: ReadOptions) -> bool:
    """Whether every cell starts with a letter and holds no fraction, and they are not all words for true or false."""
    if column.dtype.kind != "O":
        return False
    cells = column[~blanks(column, options.missing_values)]
    if cells.empty or not isinstance(cells.iloc[0], str) or not _WORD.match(cells.iloc[0].strip()):
        return False
    words = set(labels(cells))
    return all(map(_WORD.match, words)) and any(number(word, ".") is None for word in words)


class Words:
    """Numbers the words of one column as they appear.

    Args:
        known: The only words that are allowed, in their order, if they are settled already.
    """

    def __init__(self, known: Sequence[str | int] | None, most: int) -> None:
        self._codes = {word: code for code, word in enumerate(dict.fromkeys(map(as_word, known or ())))}
        self._settled, self._most = bool(known), most

    def codes(self, column: "Series", blank: np.ndarray) -> np.ndarray:
        """Return the code of each cell, or NaN where it is `blank`."""
        import pandas as pd

        text = labels(column)
        text[blank] = None
        cells, words = pd.factorize(text)
        for word in words:
            if word not in self._codes and (self._settled or len(self._codes) == self._most):
                cause = f"not one of {listed(list(self._codes))}"
                if not self._settled:
                    cause = f"and the column has more than {self._most} different words, too many for categories"
                raise BadCell(int((text == word).argmax()), f"is {word[:40]!r}, {cause}")
            self._codes.setdefault(word, len(self._codes))
        return np.array([*(self._codes[word] for word in words), np.nan])[cells]

    @property
    def words(self) -> tuple[str, ...]:
        """The words in their final order, which does not depend on the order of the rows."""
        return tuple(self._codes if self._settled else sorted(self._codes))

    def encode(self, codes: np.ndarray, one_hot: bool) -> np.ndarray:
        """Turn `[rows]` codes into `[rows, 1]` places in `words`, or into one-hot codes. NaN stays NaN."""
        places = np.array([self.words.index(word) for word in self._codes], int)
        table = np.eye(len(places))[places] if one_hot else places[:, None]
        table = np.vstack([table, np.full(table.shape[1], np.nan)]).astype(np.float32)
        return table[np.nan_to_num(codes, nan=-1).astype(int)]


def encode(block: np.ndarray, columns: Sequence[tuple[int, Words | None]], one_hot: bool) -> np.ndarray:
    """Encode the words in rows of columns that lie side by side, each given as its width and its words."""
    pieces = np.split(block, np.cumsum([width for width, _ in columns])[:-1], axis=1)
    return np.hstack(
        [x if words is None else words.encode(x[:, 0], one_hot) for x, (_, words) in zip(pieces, columns, strict=True)]
    )


def describe(categories: Mapping[str, Sequence[str]]) -> list[str]:
    """Say which columns are read as categories."""
    return [f"{name!r} is read as the categories {listed(words)}." for name, words in categories.items()]
