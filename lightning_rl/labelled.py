"""Putting values that carry their columns' names into the order that a model learned, and categories into codes."""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_rl.errors import UsageError

Categories = Mapping[str, Sequence[str]]


def by_name(
    given: Any,
    columns: Sequence[str],
    shape: tuple[int, ...],
    categories: Categories | None = None,
    one_hot: bool = True,
) -> Any:
    """Return a row as `shape`, or many as `[rows, *shape]`. Numbers that have no names are returned as they are.

    A row is a dict, a named tuple, a numpy record or a pandas row. Many are a list of those, a structured array, a
    DataFrame or a dict of columns.

    Args:
        categories: Those of the columns that have them. With any, a row may also be a list of its cells.
        one_hot: Whether a category becomes a one-hot code, or else its index.
    """
    if hasattr(given, "_asdict"):
        given = given._asdict()
    elif fields := getattr(getattr(given, "dtype", None), "names", None):
        given = {name: given[name] for name in fields}
    if categories and not hasattr(given, "keys"):
        given = _named_cells(given, columns, shape)
    if not hasattr(given, "keys"):
        many = isinstance(given, list | tuple)
        return [by_name(row, columns, shape, categories, one_hot) for row in given] if many else given
    given = _unnested(given, columns)
    names = [str(label).strip() for label in given.keys()]  # noqa: SIM118
    labels = dict(zip(names, given.keys(), strict=True))
    if missing := [name for name in columns if name not in labels]:
        if not isinstance(given, Mapping) and not any(isinstance(label, str) for label in labels.values()):
            # It has only pandas' own numbers.
            return by_name(given.to_numpy(), columns, shape, categories, one_hot) if categories else given
        raise UsageError(f"The input lacks {', '.join(missing)}. It needs {', '.join(columns)}.")
    values = []
    counts = Counter(names)
    for name in columns:
        if counts[name] > 1:
            raise UsageError(f"The input has more than one column called {name!r}. Keep one of them.")
        if categories and name in categories:
            values.append(_codes(given[labels[name]], name, categories[name], one_hot))
        else:
            values.append(np.array(np.asarray(given[labels[name]]).tolist()))
        if values[-1].dtype.kind not in "fiub":
            raise UsageError(f"The input's {name!r} is empty or holds text. Give a number.")
    if sum(value.size for value in values) == math.prod(shape) and getattr(given, "ndim", 1) == 1:
        return np.concatenate([value.ravel() for value in values]).reshape(shape)
    return np.column_stack(values).reshape(-1, *shape)


def as_word(cell: object) -> str:
    """Return a cell as text. One empty cell turns a column of integers into floats, which must not show."""
    return str(int(cell) if isinstance(cell, float | np.floating) and float(cell).is_integer() else cell).strip()


def word_key(word: str) -> str:
    """Return a word without its spacing, Unicode form, closing period and, unless it is one letter, its case."""
    key = " ".join(unicodedata.normalize("NFKC", word).replace("\0", "").split()).removesuffix(".")
    return key.casefold() if len(key) > 1 else key


def in_categories(indices: np.ndarray, columns: Sequence[str], categories: Categories) -> np.ndarray:
    """Turn `[rows]` or `[rows, columns]` discrete actions into objects, with a category for each index that has one."""
    cells = indices.reshape(len(indices), -1).astype(object)
    for place, name in enumerate(columns):
        if name in categories:
            cells[:, place] = [categories[name][index] for index in cells[:, place]]
    return cells.reshape(indices.shape)


def _named_cells(given: Any, columns: Sequence[str], shape: tuple[int, ...]) -> Any:
    """Return a list of one cell for each column as a dict. A list of rows, or of codes, stays a list."""
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(given, list | tuple):
        return {columns[0]: given} if len(columns) == 1 and (isinstance(given, str) or shape) else given
    holds_text = any(isinstance(cell, str) for cell in given)
    if not holds_text and not all(isinstance(cell, int | float | np.number) for cell in given):
        return given
    if len(given) == len(columns) and (holds_text or len(given) < math.prod(shape)):
        return dict(zip(columns, given, strict=True))
    if holds_text and len(columns) > 1:
        raise UsageError(f"The input has {len(given)} values. It needs {', '.join(columns)}.")
    return given if holds_text else np.array(given)


def _unnested(given: Any, columns: Sequence[str]) -> Any:
    """A log's dict "obs" becomes columns such as "obs.speed". Take that dict too, with or without its own name."""
    if not isinstance(given, Mapping) or all(name in given or "." not in name for name in columns):
        return given
    flat = _flattened(given)
    return {name: flat[inner] for name in columns if (inner := name.partition(".")[2]) in flat} | flat


def _flattened(given: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in given.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _codes(cells: object, name: str, categories: Sequence[str], one_hot: bool) -> np.ndarray:
    by_key = {word_key(category): index for index, category in enumerate(categories)}

    def index_of(text: str) -> int:
        if text in categories:
            return categories.index(text)
        if word_key(text) not in by_key:
            raise UsageError(f"The input's {name!r} is {text[:40]!r}, not one of {', '.join(map(repr, categories))}.")
        return by_key[word_key(text)]

    texts = np.asarray(cells, object)
    indices = np.array([index_of(as_word(cell)) for cell in texts.flat], np.int64).reshape(texts.shape)
    if not one_hot:
        return indices
    return (indices[..., None] == np.arange(len(categories))).astype(np.float64)
