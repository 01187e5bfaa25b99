"""Columns of words. In an observation each becomes a one-hot code, and in an action an index."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.boundaries import similar_spellings
from lightning_rl.datasets.cells import BadCell, blanks, labels, number
from lightning_rl.datasets.columns import listed
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.labelled import as_word, word_key

if TYPE_CHECKING:
    from pandas import Series

MOST_GUESSED, MOST_NAMED = 100, 1000
_WORD = re.compile(r"[^\W\d_](?!.*\d[.,]\d)")


def holds_words(column: "Series", options: ReadOptions) -> bool:
    """Whether every cell starts with a letter and holds no fraction, and they are not all words for true or false."""
    if column.dtype.kind not in "OU":
        return False
    cells = column[~blanks(column, options.missing_values)]
    if cells.empty or not isinstance(cells.iloc[0], str) or not _WORD.match(cells.iloc[0].strip()):
        return False
    words = set(labels(cells))
    return all(map(_WORD.match, words)) and any(number(word, ".") is None for word in words)


class Words:
    """Numbers the words of one column as they appear. Spellings with the same `word_key` are one word.

    Args:
        known: The only words that are allowed, in their order, if they are settled already.
    """

    def __init__(self, known: Sequence[str | int] | None, most: int) -> None:
        self._known, self._most = tuple(dict.fromkeys(map(as_word, known or ()))), most
        self._spellings: list[Counter[str]] = [Counter({word: 1}) for word in self._known]
        self._codes = {word_key(word): code for code, word in enumerate(self._known)}

    def codes(self, column: "Series", blank: np.ndarray) -> np.ndarray:
        """Return the code of each cell, or NaN where it is `blank`."""
        import pandas as pd

        text = labels(column)
        text[blank] = None
        cells, words = pd.factorize(text)
        codes = []
        for word, count in zip(words, np.bincount(cells[~blank]).tolist(), strict=True):
            code = self._known.index(word) if word in self._known else self._codes.get(word_key(word))
            if code is None:
                if self._known or len(self._codes) == self._most:
                    too_many = f"and the column has more than {self._most} different words, too many for categories"
                    cause = f"not one of {listed(self._known)}" if self._known else too_many
                    raise BadCell(int((text == word).argmax()), f"is {word[:40]!r}, {cause}")
                code = self._codes[word_key(word)] = len(self._spellings)
                self._spellings.append(Counter())
            self._spellings[code][word] += count
            codes.append(code)
        return np.array([*codes, np.nan])[cells]

    def _by_code(self) -> Sequence[str]:
        return self._known or [max(sorted(spellings), key=spellings.__getitem__) for spellings in self._spellings]

    @property
    def words(self) -> tuple[str, ...]:
        """The words in their commonest spellings, and in an order that does not depend on that of the rows."""
        return self._known or tuple(sorted(self._by_code(), key=word_key))

    def notes(self, name: str) -> list[str]:
        """Say how the column is read."""
        merged = [spelling for each in self._spellings for spelling in each if spelling not in self.words]
        also = f" These are taken for other spellings of them: {listed(merged)}." * bool(merged)
        similar = similar_spellings(self.words, "words", "categories")
        return [f"{name!r} is read as the categories {listed(self.words)}.{also}", *similar]

    def encode(self, codes: np.ndarray, one_hot: bool) -> np.ndarray:
        """Turn `[rows]` codes into `[rows, 1]` places in `words`, or into one-hot codes. NaN stays NaN."""
        words = self.words
        places = np.array([words.index(word) for word in self._by_code()], int)
        table = np.eye(len(places))[places] if one_hot else places[:, None]
        table = np.vstack([table, np.full(table.shape[1], np.nan)]).astype(np.float32)
        return table[np.nan_to_num(codes, nan=-1).astype(int)]


def encode(block: np.ndarray, columns: Sequence[tuple[int, Words | None]], one_hot: bool) -> np.ndarray:
    """Encode the words in rows of columns that lie side by side, each given as its width and its words."""
    pieces = np.split(block, np.cumsum([width for width, _ in columns])[:-1], axis=1)
    return np.hstack(
        [x if words is None else words.encode(x[:, 0], one_hot) for x, (_, words) in zip(pieces, columns, strict=True)]
    )
