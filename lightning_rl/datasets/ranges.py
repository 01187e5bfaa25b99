"""The range of each column, and the values in it that look like a logger's mark for "no reading"."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_rl.datasets.arrays import blocks, extremes
from lightning_rl.datasets.container import Trajectories, part_name
from lightning_rl.datasets.one_hot import with_codes

_MOST_ELEMENTS = 1024  # A larger part, such as an image, has one range.
_INTEGER_LIMITS = (-(2**31), 2**31, 2**32, -32768, -32767, 32767, 65535, -3276.8, 3276.7, 6553.5)


def column_ranges(data: Trajectories) -> list[dict[str, Any]]:
    """Describe each column as JSON values: its "name", "role", and "min", "max" and "sentinels" or its "words"."""
    described = []
    for role, whole, array, columns in _arrays(with_codes(data)):
        worded = any(name in data.categories for name, _ in columns)
        if (array[0].size > _MOST_ELEMENTS and not worded) or array.ndim > 2:
            described.append(
                {"name": whole, "role": role, "min": _plain(array.min()), "max": _plain(array.max()), "sentinels": []}
            )
            continue
        lows, highs = extremes(array)
        place = 0
        for name, width in columns:
            if name in data.categories:
                described.append({"name": name, "role": role, "words": list(data.categories[name])})
                place += 1
                continue
            for element in range(width):
                low, high = _plain(lows[place]), _plain(highs[place])
                sentinels = _sentinels(array.reshape(len(array), -1)[:, place], low, high)
                label = name + f"[{element}]" * (width > 1)
                described.append({"name": label, "role": role, "min": low, "max": high, "sentinels": sentinels})
                place += 1
    return described


def sentinel_notes(ranges: Sequence[dict[str, Any]]) -> list[str]:
    """Point out the sentinels among `column_ranges`."""
    return [
        f"{column['name']!r} holds {value:.10g}, far from its other values. If that stands for no reading, set "
        f"missing_values to [{value:.10g}]."
        for column in ranges
        for value in column.get("sentinels", ())
    ][:12]


def _arrays(data: Trajectories) -> Iterator[tuple[str, str, np.ndarray, list[tuple[str, int]]]]:
    """Yield each array with its role, its name, and the name and width of each column in it."""
    arrays = [
        ("observations", part_name(path), part, None if path else data.observation_names)
        for path, part in data.observations.items()
    ]
    parts = {".".join(map(str, ("actions", *path))): math.prod(shape) for path, (shape, _) in data.action_parts.items()}
    arrays.append(("actions", "actions", data.actions, data.action_names or tuple(parts)))
    if data.rewards is not None:
        arrays.append(("rewards", "rewards", data.rewards, None))
    widths = data.widths | parts
    for role, whole, array, names in arrays:
        columns = [(name, widths.get(name, 1)) for name in names or ()]
        known = columns and (widths or len(columns) == array[0].size)
        yield role, whole, array, columns if known else [(whole, array[0].size)]


def _plain(value: np.generic) -> float:
    """Return the shortest number that gives this value in its own type, so that 0.1 stays 0.1."""
    return float(str(value)) if value.dtype.kind == "f" else float(value.item())


def _sentinels(values: np.ndarray, low: float, high: float) -> list[float]:
    """Return the extremes that are all nines or a type's limit, and lie far beyond the other values."""
    suspects = [
        value
        for value in (low, high)
        if abs(value) >= 99
        and (re.fullmatch(r"-?9+(\.9+)?", f"{value:.10g}") or value in _INTEGER_LIMITS or abs(value) >= 1e30)
    ]
    if not suspects:
        return []
    others = (block[~np.isin(block, np.array(suspects, values.dtype))] for _, block in blocks(values))
    bounds = [float(bound) for block in others if len(block) for bound in (block.min(), block.max())]
    if not bounds:
        return suspects[:1] if low == high else []
    lowest, highest = min(bounds), max(bounds)
    return [x for x in suspects if max(lowest - x, x - highest) > max(highest - lowest, abs(x) / 4)]
