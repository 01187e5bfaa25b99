"""Numbering the episodes, groups and files that a log's rows belong to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_rl.datasets.boundaries import Markers, similar_spellings
from lightning_rl.datasets.columns import Roles
from lightning_rl.datasets.storage import BLOCK_ELEMENTS, Growing, by_blocks


class Ids:
    """Gives each row the number of its file, group and episode id, counting in the order of first appearance."""

    def __init__(self, roles: Roles) -> None:
        self._groups, self._whole = len(roles.get("group", ())), "episode" in roles
        self.columns = [*roles.get("group", ()), *roles.get("episode", ())]
        self._numbers: dict[tuple[str, tuple[object, ...]], int] = {}
        self._rows = Growing()

    def add(self, file: str, columns: Sequence[np.ndarray], rows: int) -> None:
        """Take in rows of a file, as the values of `self.columns`."""
        changes = np.zeros(rows, bool)
        changes[:1] = True
        for column in columns:
            changes[1:] |= column[1:] != column[:-1]
        starts = np.flatnonzero(changes)
        keys = zip(*(column[starts].tolist() for column in columns), strict=True) if columns else [()]
        numbers = [self._numbers.setdefault((file, key), len(self._numbers)) for key in keys]
        self._rows.add(np.repeat(np.array(numbers, np.int32), np.diff(starts, append=rows)))

    def mark(self, markers: Markers, notes: list[str], rows: np.ndarray | None = None) -> Markers:
        """Return the markers with these ids, or with none if there are no such columns and the file has no name.

        Args:
            rows: The rows that are kept, if not all.
        """
        ids, pieces = self._rows.finish()[slice(None) if rows is None else rows], list(self._numbers)
        if not self.columns and not pieces[0][0]:
            return markers
        keys = list(dict.fromkeys(key for _, key in pieces))
        numbers = {key: number for number, key in enumerate(keys)}
        notes += similar_spellings(map(_label, keys), "ids", "episodes")
        names = [_label(key) for _, key in pieces]
        if (not self._whole and len({file for file, _ in pieces}) > 1) or not self.columns:
            names = [f"{name} of {file}" if key else file for name, (file, key) in zip(names, pieces, strict=True)]
        elif len(keys) < len(pieces):
            merged = np.array([numbers[key] for _, key in pieces], np.int32)
            if markers.timed or (markers.steps is not None and _counts_on(merged, ids, markers.steps)):
                ids, pieces = by_blocks(merged.take, ids), [("", key) for key in keys]
                names = list(map(_label, keys))
            else:
                names = [f"{name} of {file}" for name, (file, _) in zip(names, pieces, strict=True)]
                notes.append("Some ids occur in several files. They are separate episodes unless their rows go on.")
        groups = [str(_label(key[: self._groups])) for _, key in pieces] if self._groups else None
        shared = np.array([numbers[key] for _, key in pieces])
        return replace(markers, ids=ids, names=names, groups=groups, whole=self._whole, shared=shared)


def _label(key: tuple[object, ...]) -> object:
    values = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in key]
    values = [int(value) if isinstance(value, float) and value % 1 == 0 else value for value in values]
    return values[0] if len(values) == 1 else "/".join(map(str, values))


def _counts_on(merged: np.ndarray, ids: np.ndarray, steps: np.ndarray) -> bool:
    """Whether each id's step numbers, taken from all the files, follow each other with none twice and none left out."""
    size = merged.max() + 1
    low, high, count = np.full(size, np.inf), np.full(size, -np.inf), np.zeros(size)
    for start in range(0, len(ids), BLOCK_ELEMENTS):
        block, numbers = merged[ids[start : start + BLOCK_ELEMENTS]], steps[start : start + BLOCK_ELEMENTS]
        np.minimum.at(low, block, numbers)
        np.maximum.at(high, block, numbers)
        count += np.bincount(block, minlength=size)
    return bool((count == high - low + 1)[np.bincount(merged) > 1].all())
