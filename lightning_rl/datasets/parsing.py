"""The cells of a table's rows as one array for each role."""

import math
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.datasets.categories import MOST_GUESSED, MOST_NAMED, Words, encode, holds_words
from lightning_rl.datasets.cells import BadCell, blanks, flags, labels, numbers
from lightning_rl.datasets.columns import FLAGS, VECTORS, Roles, listed
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.missing import ADVICE, blanked
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.precision import Precision
from lightning_rl.datasets.storage import by_blocks
from lightning_rl.datasets.times import Clock, holds_times
from lightning_rl.errors import suggestion

if TYPE_CHECKING:
    from pandas import DataFrame, Series


class Parser:
    """Reads frame after frame alike. Columns are known by their names in the first frame."""

    def __init__(self, first: "DataFrame", roles: Roles, options: ReadOptions) -> None:
        self.roles, self.options, self.precision = roles, options, Precision()
        timed = "step" in roles and (
            options.time_format or holds_times(_as_one(first, roles["step"]), not options.as_released)
        )
        self.clock = Clock(options.time_format) if timed else None
        self.words: dict[str, Words] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._has_next = "next_observations" in roles
        named, names = options.categories or {}, [*roles["observations"], *roles["actions"]]
        for name in named.keys() - names:
            raise Unreadable(f"categories names {name!r}, which is not among {listed(names)}.{suggestion(name, names)}")
        for name in names:
            if name in named or holds_words(first[name], options):
                self.words[name] = Words(named.get(name), MOST_NAMED if name in named else MOST_GUESSED)

    def parse(self, frame: "DataFrame", roles: Roles, decimal: str) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        """Return the arrays, and the columns of the groups and the ids. The first row with a bad cell is refused.

        Args:
            roles: This frame's names for the columns.
        """
        columns: dict[str, list[np.ndarray]] = {role: [] for role in roles}
        faults = []
        for role in sorted(columns, key=lambda role: role == "next_observations"):
            firsts = self.roles["observations" if role == "next_observations" else role]
            cells = [_as_one(frame, roles[role])] if role == "step" else [frame[name] for name in roles[role]]
            for column, first in zip(cells, firsts, strict=False):
                try:
                    columns[role].append(self._column(column, role, first, decimal))
                except BadCell as bad:
                    if role == "next_observations":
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
        if role in ("episode", "group"):
            if not (ids := labels(column)).all():
                raise BadCell(int((ids == "").argmax()), "is empty")
            return ids
        if role in FLAGS:
            return flags(column, decimal)
        if role == "step":
            return self.clock.seconds(column) if self.clock else _single(numbers(column, decimal))
        blank = blanks(column, self.options.missing_values)
        allowed = role == "next_observations" or self.options.rule_for(role) is not None
        if name in self.words and role != "rewards":
            values = self.words[name].codes(column, blank)
            if blank.any() and not allowed:
                raise BadCell(int(blank.argmax()), "is empty or marked as missing", missing=True)
        else:
            values = blanked(numbers(column, decimal, blank, allowed), self.options)
        if role == "rewards":
            return _single(values)
        shape = self._shapes.setdefault(name, values.shape[1:])
        if values.shape[1:] != shape:
            if not blank.all():
                raise BadCell(0, f"has the shape {values.shape[1:]}, but the rows before have {shape}")
            values = np.full((len(values), *shape), np.nan)
        if role != "next_observations":
            self.precision.add(name, values)
        return values

    @staticmethod
    def _advice(bad: BadCell, role: str) -> str:
        if role == "step":
            return ". If it holds no step numbers, ignore it with columns: {step: []}"
        if bad.missing and role not in FLAGS:
            return f". {ADVICE}"
        if bad.word and role in VECTORS:
            return ". Add it to missing_values, or if the column holds words, give categories: {NAME: []}"
        return ""

    def encoded(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the arrays of all the frames with their words in the final codes."""
        arrays = {role: values for role, values in arrays.items() if self._has_next or role != "next_observations"}
        for role in arrays.keys() & VECTORS:
            names = self.roles["actions" if role == "actions" else "observations"]
            if any(name in self.words for name in names):
                layout = [(math.prod(self._shapes[name]), self.words.get(name)) for name in names]
                arrays[role] = by_blocks(lambda x: encode(x, layout, role != "actions"), arrays[role])  # noqa: B023
        return arrays

    @property
    def categories(self) -> dict[str, tuple[str, ...]]:
        """The words of each column that has them."""
        return {name: words.words for name, words in self.words.items()}

    @property
    def widths(self) -> dict[str, int]:
        """The numbers in a cell of each column of the observations and actions."""
        return {name: math.prod(shape) for name, shape in self._shapes.items()}

    @property
    def notes(self) -> list[str]:
        """What the cells showed."""
        return [*self.precision.notes, *(note for name, words in self.words.items() for note in words.notes(name))]


def _as_one(frame: "DataFrame", names: list[str]) -> "Series":
    """Return the column of steps. A date and a time of day may have one each."""
    if len(names) == 1:
        return frame[names[0]]
    date, *rest = (frame[name].astype("string") for name in names)
    return date.str.cat(rest, sep=" ").rename(" ".join(names))


def _single(values: np.ndarray) -> np.ndarray:
    if values.size != len(values):
        raise BadCell(0, f"has {values[0].size} numbers in a cell, but needs one")
    return values.reshape(-1)


def _join(columns: list[np.ndarray], role: str) -> np.ndarray:
    if role in FLAGS:
        return np.logical_or.reduce([_single(column) for column in columns])
    if role == "step":
        return columns[0]
    # A file does not say whether numbers are integers, so a table's types decide nothing. Only images keep theirs.
    if len(columns) == 1 and columns[0].ndim > 1:
        return (
            columns[0].astype(np.float32, copy=False)
            if role == "actions" or columns[0].dtype.kind == "f"
            else columns[0]
        )
    if role == "rewards":
        return columns[0].astype(np.float32)
    return np.concatenate([column.reshape(len(column), -1) for column in columns], axis=1, dtype=np.float32)
