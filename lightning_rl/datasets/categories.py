"""Columns of words, which are held as indices."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.boundaries import similar_spellings
from lightning_rl.datasets.cells import BadCell, blanks, labels, number, short_labels
from lightning_rl.datasets.columns import listed
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import by_blocks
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
        self._listed = {word: code for code, word in enumerate(self._known)}

    def codes(self, column: "Series", blank: np.ndarray) -> np.ndarray:
        """Return the code of each cell, or NaN where it is `blank`."""
        import pandas as pd

        text = short_labels(column)
        text[blank] = None
        cells, words = pd.factorize(text)
        codes = []
        for word, count in zip(words, np.bincount(cells[~blank]).tolist(), strict=True):
            code = self._listed[word] if word in self._listed else self._codes.get(word_key(word))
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
        words = dict.fromkeys(self.words)
        merged = [spelling for each in self._spellings for spelling in each if spelling not in words]
        also = f" These are taken for other spellings of them: {listed(merged)}." * bool(merged)
        similar = similar_spellings(words, "words", "categories")
        return [f"{name!r} is read as the categories {listed(list(words))}.{also}", *similar]

    def places(self) -> np.ndarray:
        """Return where the word of each code stands in `words`, and after those a NaN."""
        places = {word: place for place, word in enumerate(self.words)}
        return np.array([*map(places.get, self._by_code()), np.nan], np.float32)


def renumbered(array: np.ndarray, columns: Mapping[int, Words]) -> np.ndarray:
    """Turn the codes in some elements of the rows into places in their `words`. NaN stays NaN."""
    places = {element: words.places() for element, words in columns.items()}

    def renumber(block: np.ndarray) -> np.ndarray:
        block = block.copy()
        for element, table in places.items():
            block[:, element] = table[np.nan_to_num(block[:, element], nan=-1).astype(int)]
        return block

    return by_blocks(renumber, array)
