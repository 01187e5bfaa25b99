"""Putting values that carry their columns' names into the order that a model learned."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_rl.errors import UsageError


def by_name(given: Any, columns: Sequence[str], shape: tuple[int, ...]) -> Any:
    """Return a row as `shape`, or many as `[rows, *shape]`. What has no names is returned as it is.

    A row is a dict, a named tuple, a numpy record or a pandas row. Many are a list of those, a structured array, a
    DataFrame or a dict of columns.
    """
    if hasattr(given, "_asdict"):
        given = given._asdict()
    elif fields := getattr(getattr(given, "dtype", None), "names", None):
        given = {name: given[name] for name in fields}
    if not hasattr(given, "keys"):
        return [by_name(row, columns, shape) for row in given] if isinstance(given, list | tuple) else given
    names = [str(label).strip() for label in given.keys()]  # noqa: SIM118
    labels = dict(zip(names, given.keys(), strict=True))
    if missing := [name for name in columns if name not in labels]:
        if not isinstance(given, Mapping) and not any(isinstance(label, str) for label in labels.values()):
            return given  # It has only pandas' own numbers.
        raise UsageError(f"The input lacks {', '.join(missing)}. It needs {', '.join(columns)}.")
    values = []
    for name in columns:
        if names.count(name) > 1:
            raise UsageError(f"The input has more than one column called {name!r}. Keep one of them.")
        values.append(np.array(np.asarray(given[labels[name]]).tolist()))
        if values[-1].dtype.kind not in "fiub":
            raise UsageError(f"The input's {name!r} is empty or holds text. Give a number.")
    if sum(value.size for value in values) == math.prod(shape) and getattr(given, "ndim", 1) == 1:
        return np.concatenate([value.ravel() for value in values]).reshape(shape)
    return np.column_stack(values).reshape(-1, *shape)
