"""Putting values that carry their columns' names into the order that a model learned, and categories into codes."""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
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
    if _is_plain(given, shape, bool(categories)):
        return given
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
    keys = given.keys()
    labels = tuple(keys.tolist() if hasattr(keys, "tolist") else keys)
    places = _places(labels, tuple(columns))
    if places is None:
        if not isinstance(given, Mapping) and not any(isinstance(label, str) for label in labels):
            # It has only pandas' own numbers.
            return by_name(given.to_numpy(), columns, shape, categories, one_hot) if categories else given
        names = {str(label).strip() for label in labels}
        missing = [name for name in columns if name not in names]
        raise UsageError(f"The input lacks {', '.join(missing)}. It needs {', '.join(columns)}.")
    is_table = getattr(given, "ndim", 1) == 2
    cells = _cells(given, labels, places, is_table)
    if categories or (numbers := _as_numbers(cells)) is None:
        pairs = zip(columns, cells, strict=True)
        values = [_column(own, name, (categories or {}).get(name), one_hot) for name, own in pairs]
        if sum(value.size for value in values) == math.prod(shape) and not is_table:
            return np.concatenate([value.ravel() for value in values]).reshape(shape)
        return np.column_stack(values).reshape(-1, *shape)
    if numbers.size == math.prod(shape) and not is_table:
        return numbers.reshape(shape)
    return np.ascontiguousarray(numbers.T).reshape(-1, *shape)


def _is_plain(given: Any, shape: tuple[int, ...], has_categories: bool) -> bool:
    """Whether these are surely numbers without names, in which any category is a code already."""
    if type(given) is np.ndarray:
        return given.dtype.kind in "fiub" and (not has_categories or given.shape[-1:] == (math.prod(shape),))
    return type(given) is list and not has_categories and bool(given) and type(given[0]) in (float, int)


@lru_cache(maxsize=16)
def _places(labels: tuple[object, ...], columns: tuple[str, ...]) -> list[int] | None:
    """Return where each column is among the labels, or None if one is missing."""
    names = [str(label).strip() for label in labels]
    places = {name: place for place, name in enumerate(names)}
    if not places.keys() >= set(columns):
        return None
    counts = Counter(names)
    for name in columns:
        if counts[name] > 1:
            raise UsageError(f"The input has more than one column called {name!r}. Keep one of them.")
    return [places[name] for name in columns]


def _cells(given: Any, labels: Sequence[object], places: list[int], is_table: bool) -> Any:
    """Return what each column holds. Pandas takes as long over one column as over hundreds at once."""
    if not hasattr(given, "iloc"):
        return [given[labels[place]] for place in places]
    if not is_table:
        row = given.tolist()
        return [row[place] for place in places]
    table = given.take(places, axis=1)
    dtypes = set(table.dtypes.tolist())
    if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in dtypes):
        return table.to_numpy(np.result_type(*dtypes)).T
    return [column for _, column in table.items()]


def _as_numbers(cells: Any) -> np.ndarray | None:
    """Return `[columns]` or `[columns, rows]` numbers, or None if the columns have to be read one by one."""
    try:
        numbers = np.asarray(cells)
    except (ValueError, TypeError):
        return None
    return numbers if numbers.dtype.kind in "fiub" and numbers.ndim <= 2 else None


def _column(cells: object, name: str, categories: Sequence[str] | None, one_hot: bool) -> np.ndarray:
    if categories is not None:
        return _codes(cells, name, categories, one_hot)
    values = np.asarray(cells)
    if values.dtype == object:
        values = np.array(values.tolist())
    if values.dtype.kind not in "fiub":
        raise UsageError(f"The input's {name!r} is empty or holds text. Give a number.")
    return values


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
    has_dots = isinstance(given, Mapping) and "." in "".join(columns)
    if not has_dots or all(name in given or "." not in name for name in columns):
        return given
    flat = _flattened(given)
    return {name: flat[inner] for name in columns if (inner := name.partition(".")[2]) in flat} | flat


def _flattened(given: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in given.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _codes(cells: object, name: str, categories: Sequence[str], one_hot: bool) -> np.ndarray:
    exact = {category: index for index, category in enumerate(categories)}

    def index_of(text: str) -> int:
        if text in exact:
            return exact[text]
        by_key = {word_key(category): index for index, category in enumerate(categories)}
        if word_key(text) not in by_key:
            raise UsageError(f"The input's {name!r} is {text[:40]!r}, not one of {', '.join(map(repr, categories))}.")
        return by_key[word_key(text)]

    texts = np.asarray(cells, object)
    words = [cell if type(cell) is str else as_word(cell) for cell in texts.ravel().tolist()]
    found = {word: index_of(word.strip()) for word in dict.fromkeys(words)}
    indices = np.array([found[word] for word in words], np.int64).reshape(texts.shape)
    if not one_hot:
        return indices
    return (indices[..., None] == np.arange(len(categories))).astype(np.float64)
