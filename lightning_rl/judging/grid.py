"""Every combination of some values for an env's arguments."""

import itertools
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_rl.arguments import map_secrets
from lightning_rl.errors import UsageError

MOST_POINTS = 1000


@dataclass(frozen=True)
class Point:
    """One combination: as the env gets it, and as results show it, which is plain data without secrets."""

    kwargs: dict[str, Any]
    shown: dict[str, Any]


def grid_points(grid: Mapping[str, Collection[Any]] | None) -> list[Point]:
    """Return the combinations, with the last argument changing fastest. No grid has one, which is empty."""
    grid = {} if grid is None else grid
    if not isinstance(grid, Mapping):
        raise UsageError("grid must give the values of each of the env's arguments, as {'g': [8, 10, 12]}.")
    for key, values in grid.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Collection) or not len(values):
            raise UsageError(f"The grid needs a list of values for {key}, such as [8, 10, 12].")
    if math.prod(map(len, grid.values())) > MOST_POINTS:
        raise UsageError(f"The grid has more than {MOST_POINTS:,} combinations. Give it fewer values.")
    points = []
    for pairs in itertools.product(*(_with_labels(key, values) for key, values in grid.items())):
        chosen = dict(zip(grid, pairs, strict=True))
        points.append(Point({key: x for key, (x, _) in chosen.items()}, {key: x for key, (_, x) in chosen.items()}))
    return points


def _with_labels(key: str, values: Collection[Any]) -> list[tuple[object, object]]:
    labels = [_label(key, value, number) for number, value in enumerate(values, 1)]
    if len(set(map(json.dumps, labels))) < len(labels):
        raise UsageError(
            f"The grid has a value of {key} twice. Give each once, and more episodes for narrower intervals."
        )
    return list(zip(values, labels, strict=True))


def _label(key: str, value: object, number: int) -> object:
    """Return a value as JSON can hold it. A secret, and an object such as a table, goes by its place in the list."""

    def plain(item: Any) -> object:
        if isinstance(item, np.ndarray | np.generic):
            return plain(item.tolist())
        if isinstance(item, Mapping):
            return {str(name): plain(each) for name, each in item.items()}
        if isinstance(item, list | tuple):
            return list(map(plain, item))
        if isinstance(item, str | int | None) or (isinstance(item, float) and math.isfinite(item)):
            return item
        text = str(item)
        is_a_name = len(text) <= 60 and text.isprintable() and not text.startswith("<")
        return text if is_a_name else f"{getattr(item, '__name__', type(item).__name__)}_{number}"

    return map_secrets(lambda _: f"secret_{number}", {key: plain(value)})[key]
