"""The cells of a table's rows as one array for each role. Categories become indices."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.arrays import Precision
from lightning_rl.datasets.boundaries import similar_spellings
from lightning_rl.datasets.columns import BEFORE, FLAGS, MASKS, VECTORS, Roles, listed, plain
from lightning_rl.datasets.container import Rules, Unreadable
from lightning_rl.datasets.missing import ADVICE, blanked
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import by_blocks
from lightning_rl.datasets.tables.cells import (
    MOST_DEPTH,
    BadCell,
    Clock,
    blanks,
    first_cell,
    flags,
    glance,
    holds_times,
    is_too_deep,
    labels,
    number,
    numbers,
    short_labels,
)
from lightning_rl.errors import suggestion
from lightning_rl.labelled import as_word, word_key

if TYPE_CHECKING:
    from pandas import DataFrame, Series


MOST_GUESSED = 100
MOST_NAMED = 1000
_WORD = re.compile(r"[^\W\d_](?!.*\d[.,]\d)")


class Parser:
    """Reads frame after frame alike. Columns are known by their names in the first frame."""

    def __init__(self, first: "DataFrame", roles: Roles, options: ReadOptions) -> None:
        self.roles = roles
        self.options = options
        self.precision = Precision()
        self.clock: Clock | None = None
        if "step" in roles:
            unix = options.rules > Rules.FORMAT_1
            if options.time_format or holds_times(_as_one(first, roles["step"]), unix):
                self.clock = Clock(options.time_format)
        self._categories: dict[str, Categories] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._has_next = "next_observations" in roles
        named = options.categories or {}
        names = [*roles["observations"], *roles["actions"]]
        for name in named.keys() - names:
            raise Unreadable(f"categories names {name!r}, which is not among {listed(names)}.{suggestion(name, names)}")
        for name in names:
            if name in named or holds_categories(first[name], options):
                self._categories[name] = Categories(named.get(name), MOST_NAMED if name in named else MOST_GUESSED)

    def parse(self, frame: "DataFrame", roles: Roles, decimal: str) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        """Return the arrays, and the columns of the groups and the ids. The first row with a bad cell is refused.

        Args:
            roles: This frame's names for the columns.
        """
        columns: dict[str, list[np.ndarray]] = {role: [] for role in roles}
        faults = []
        for role in sorted(columns, key=lambda role: role in BEFORE):
            firsts = self.roles[BEFORE.get(role, role)]
            cells = [_as_one(frame, roles[role])] if role == "step" else [frame[name] for name in roles[role]]
            for column, first in zip(cells, firsts, strict=False):
                try:
                    columns[role].append(self._column(column, role, first, decimal))
                except BadCell as bad:
                    if role == "next_observations" and self.options.rules < Rules.CURRENT:
                        self._has_next = False
                    else:
                        faults.append(BadCell(bad.index, f"{column.name!r} {bad.cause}{self._advice(bad, role)}"))
        if faults:
            raise min(faults, key=lambda fault: fault.index)
        if not self._has_next:
            columns.pop("next_observations", None)
        ids = [*columns.pop("group", ()), *columns.pop("episode", ())]
        return {role: _join(values, role) for role, values in columns.items()}, ids

    def _column(self, column: "Series", role: str, name: str, decimal: str) -> np.ndarray:
        first = first_cell(column)
        if isinstance(first, Mapping) or is_too_deep(first):
            raise BadCell(int(column.notna().argmax()), f"is nested beyond the limit of {MOST_DEPTH} lists and dicts")
        if role in ("episode", "group"):
            ids = short_labels(column)
            if not ids.all():
                raise BadCell(int((ids == "").argmax()), "is empty")
            return ids
        if role in FLAGS:
            return flags(column, decimal)
        if role in MASKS:
            return self._shaped(flags(column, decimal), name, blanks(column), False)
        if role == "step":
            return self.clock.seconds(column) if self.clock else _single(numbers(column, decimal))
        blank = blanks(column, self.options.missing_values)
        allowed = role == "next_observations" or self.options.rule_for(role) is not None
        if name in self._categories and role != "rewards":
            values = self._categories[name].codes(column, blank)
            if blank.any() and not allowed:
                raise BadCell(int(blank.argmax()), "is empty or marked as missing", missing=True)
        else:
            values = blanked(numbers(column, decimal, blank, allowed), self.options)
        if role == "rewards":
            return _single(values)
        values = self._shaped(values, name, blank, np.nan)
        if role != "next_observations":
            self.precision.add(name, values)
        return values

    def _shaped(self, values: np.ndarray, name: str, blank: np.ndarray, filler: float) -> np.ndarray:
        """Return cells in the shape that their column had at first. Those that are all `blank` do not show it."""
        shape = self._shapes.setdefault(name, values.shape[1:])
        if values.shape[1:] == shape:
            return values
        if not blank.all():
            raise BadCell(0, f"has the shape {values.shape[1:]}, but the rows before have {shape}")
        return np.full((len(values), *shape), filler)

    @staticmethod
    def _advice(bad: BadCell, role: str) -> str:
        if role == "step":
            return ". If it holds no step numbers, ignore it with columns: {step: []}"
        if role in (*MASKS, "next_observations"):
            return f". To leave the column out, give columns: {{{role}: []}}"
        if bad.missing and role not in FLAGS:
            return f". {ADVICE}"
        if bad.word and role in VECTORS:
            return ". Add it to missing_values, or if the column holds words, give categories: {NAME: []}"
        return ""

    def finished(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the arrays of all the frames, with the words in their final order, and the masks in that order too."""
        arrays = {role: values for role, values in arrays.items() if self._has_next or role != "next_observations"}
        for role in arrays.keys() & VECTORS:
            names = self.roles[BEFORE.get(role, role)]
            ends = np.cumsum([math.prod(self._shapes[name]) for name in names]).tolist()
            categorical = {
                end - 1: self._categories[name]
                for name, end in zip(names, ends, strict=True)
                if name in self._categories
            }
            if categorical:
                arrays[role] = renumbered(arrays[role], categorical)
        for role in arrays.keys() & MASKS:
            order = self._mask_order()
            if order:
                arrays[role] = by_blocks(partial(np.take, indices=order, axis=1), arrays[role])
        return arrays

    def _mask_order(self) -> list[int]:
        """Return the mask's column for each word of the actions, if its columns are named after them."""
        names = [plain(name) for name in self.roles["action_mask"]]
        categorical = [name for name in self.roles["actions"] if name in self._categories]
        order = []
        for word in (plain(word) for name in categorical for word in self._categories[name].names):
            named = [name for name in names if name.endswith(word)]
            order += [names.index(min(named, key=len))] if named else [-1]
        if sorted(order) == list(range(len(names))):
            return order
        for name in categorical:
            if not (self.options.categories or {}).get(name):
                raise Unreadable(
                    f"{name!r} holds words, and the mask does not show which of its places is which. List all the "
                    f"words in the mask's order, as in categories: {{{name!r}: {list(self._categories[name].names)}}}"
                )
        return []

    @property
    def categories(self) -> dict[str, tuple[str, ...]]:
        """The words of each column that has them."""
        return {name: column.names for name, column in self._categories.items()}

    @property
    def widths(self) -> dict[str, int]:
        """The numbers in a cell of each column of the observations and actions."""
        masks = set(self.roles.get("action_mask", ())) - set(self.roles["observations"])
        return {name: math.prod(shape) for name, shape in self._shapes.items() if name not in masks}

    @property
    def notes(self) -> list[str]:
        """What the cells showed."""
        return [
            *self.precision.notes,
            *(note for name, column in self._categories.items() for note in column.notes(name)),
        ]


def _as_one(frame: "DataFrame", names: list[str]) -> "Series":
    """Return the column of steps. A date and a time of day may have one each."""
    if len(names) == 1:
        return frame[names[0]]
    date, *rest = (glance(frame[name]) for name in names)
    return date.str.cat(rest, sep=" ").rename(" ".join(names))


def _single(values: np.ndarray) -> np.ndarray:
    if values.size != len(values):
        raise BadCell(0, f"has {values[0].size} numbers in a cell, but needs one")
    return values.reshape(-1)


def _join(columns: list[np.ndarray], role: str) -> np.ndarray:
    if role in FLAGS:
        return np.logical_or.reduce([_single(column) for column in columns])
    if role in MASKS:
        return np.concatenate([column.reshape(len(column), -1) for column in columns], axis=1)
    if role == "step":
        return columns[0]
    # A file does not say whether numbers are integers, so a table's types decide nothing. Only images keep theirs.
    if len(columns) == 1 and columns[0].ndim > 1:
        if role == "actions" or columns[0].dtype.kind == "f":
            return columns[0].astype(np.float32, copy=False)
        return columns[0]
    if role == "rewards":
        return columns[0].astype(np.float32)
    return np.concatenate([column.reshape(len(column), -1) for column in columns], axis=1, dtype=np.float32)


def holds_categories(column: "Series", options: ReadOptions) -> bool:
    """Whether every cell starts with a letter and holds no fraction, and they are not all words for true or false."""
    if column.dtype.kind not in "OU":
        return False
    cells = column[~blanks(column, options.missing_values)]
    if cells.empty or not isinstance(cells.iloc[0], str) or not _WORD.match(cells.iloc[0].strip()):
        return False
    words = set(labels(cells))
    return all(map(_WORD.match, words)) and any(number(word, ".") is None for word in words)


class Categories:
    """Numbers the words of one column as they appear. Spellings with the same `word_key` are one word.

    Args:
        known: The only words that are allowed, in their order, if they are settled already.
    """

    def __init__(self, known: Sequence[str | int] | None, most: int) -> None:
        self._known = tuple(dict.fromkeys(map(as_word, known or ())))
        self._most = most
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
    def names(self) -> tuple[str, ...]:
        """The words in their commonest spellings, and in an order that does not depend on that of the rows."""
        return self._known or tuple(sorted(self._by_code(), key=word_key))

    def notes(self, name: str) -> list[str]:
        """Say how the column is read."""
        words = dict.fromkeys(self.names)
        merged = [spelling for each in self._spellings for spelling in each if spelling not in words]
        note = f"{name!r} is read as the categories {listed(list(words))}."
        if merged:
            note += f" These are taken for other spellings of them: {listed(merged)}."
        return [note, *similar_spellings(words, "words", "categories")]

    def places(self) -> np.ndarray:
        """Return where the word of each code stands in `names`, and after those a NaN."""
        places = {word: place for place, word in enumerate(self.names)}
        return np.array([*map(places.get, self._by_code()), np.nan], np.float32)


def renumbered(array: np.ndarray, columns: Mapping[int, Categories]) -> np.ndarray:
    """Turn the codes in some elements of the rows into places in their `names`. NaN stays NaN."""
    places = {element: column.places() for element, column in columns.items()}

    def renumber(block: np.ndarray) -> np.ndarray:
        block = block.copy()
        for element, table in places.items():
            block[:, element] = table[np.nan_to_num(block[:, element], nan=-1).astype(int)]
        return block

    return by_blocks(renumber, array)
