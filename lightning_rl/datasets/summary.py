"""What `inspect` says about logged data, and the values that look like a mark for no reading."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightning_rl.datasets.actions import LoggedActions
from lightning_rl.datasets.columns import element_name, first_few
from lightning_rl.datasets.container import MASK, Trajectories, dotted, part_name
from lightning_rl.datasets.fitting import FEW_CHOICES, infer_spaces, whole_number_notes
from lightning_rl.datasets.one_hot import stored, with_codes
from lightning_rl.datasets.storage import blocks, extremes
from lightning_rl.spaces import describe_parts

_MOST_ELEMENTS = 1024  # A larger part, such as an image, has one range.
_INTEGER_LIMITS = (-(2**31), 2**31, 2**32, -32768, -32767, 32767, 65535, -3276.8, 3276.7, 6553.5)


_QUANTILES = {"min": 0, "p25": 25, "median": 50, "p75": 75, "max": 100}
_MOST_COLUMNS = 40


def summarize_data(data: Trajectories) -> dict[str, Any]:
    """Return the statistics as JSON values. Those about returns are None if there are no rewards."""
    group = infer_spaces(data).groups[0]
    shapes = {part.name: list(part.shape) for part in group.observation}
    ranges = column_ranges(data)
    few = 0 < max(group.action.choices, default=0) <= FEW_CHOICES
    whole = [] if few or data.actions.dtype.kind != "f" else whole_number_notes(data, group.action)
    return {
        "source": data.source,
        "format": data.format,
        "env": data.env,
        "episodes": data.episodes,
        "steps": data.steps,
        **_spread("return", None if data.rewards is None else data.returns),
        **_spread("length", data.lengths),
        "observation_space": describe_parts(group.observation),
        "observation_shape": shapes.get("", shapes),
        "action_space": str(group.action),
        "action_shape": list(group.action.shape),
        "action_masks": group.masked,
        "action_min": float(data.actions.min()),
        "action_max": float(data.actions.max()),
        "last_episode_unfinished": data.last_unfinished,
        "terminal_episodes": int(data.terminated.sum()),
        "final_observations": int(data.has_final_observation.sum()),
        "groups": dict(Counter(data.groups or ())),
        "columns": ranges,
        "warnings": [*reading_notes(data), *sentinel_notes(ranges), *whole, *_oddities(data)],
    }


def format_summary(summary: dict[str, Any]) -> str:
    """Write the result of `summarize_data` for a terminal."""

    def spread(name: str) -> str:
        if summary[f"{name}_mean"] is None:
            return "none"
        return ", ".join(f"{key} {summary[f'{name}_{key}']:.6g}" for key in ("mean", "std", *_QUANTILES))

    action = summary["action_space"] + (" with masks" if summary["action_masks"] else "")
    ends = f"{summary['terminal_episodes']:,} terminal, {summary['final_observations']:,} with a final observation"
    first_column, *other_columns = _column_lines(summary["columns"])
    rows = [
        ("format", summary["format"]),
        ("env", summary["env"]),
        ("episodes", f"{summary['episodes']:,}"),
        ("steps", f"{summary['steps']:,}"),
        ("ends", ends),
        ("groups", first_few([f"{name} ({count})" for name, count in summary["groups"].items()])),
        ("return", spread("return")),
        ("length", spread("length")),
        ("observation", summary["observation_space"]),
        ("action", f"{action}, logged from {summary['action_min']:g} to {summary['action_max']:g}"),
        ("columns", first_column),
        *(("", line) for line in other_columns),
        *(("warning", warning) for warning in summary["warnings"]),
    ]
    return "\n".join([summary["source"], *(f"  {name:<12} {text}" for name, text in rows if text)])


def _column_lines(columns: list[dict[str, Any]]) -> list[str]:
    shown = columns if len(columns) <= _MOST_COLUMNS else columns[: _MOST_COLUMNS // 2] + columns[-_MOST_COLUMNS // 2 :]
    width = max(len(column["name"]) for column in shown)
    lines = [
        f"{x['name']:<{width}}  " + (first_few(x["words"]) if "words" in x else f"{x['min']:.6g} to {x['max']:.6g}")
        for x in shown
    ]
    if len(shown) < len(columns):
        lines.insert(_MOST_COLUMNS // 2, f"... and {len(columns) - len(shown)} more, which --json lists")
    return lines


def reading_notes(data: Trajectories) -> list[str]:
    """Return what the reader assumed or found odd."""
    notes = list(data.notes)
    if data.last_unfinished:
        notes.append(f"The last episode is unfinished. Its {data.lengths[-1]} steps are kept.")
    return notes


def _spread(name: str, values: np.ndarray | None) -> dict[str, float | None]:
    keys = [f"{name}_{key}" for key in ("mean", "std", *_QUANTILES)]
    if values is None:
        return dict.fromkeys(keys)
    metrics = [values.mean(), values.std(), *np.percentile(values, list(_QUANTILES.values()))]
    return {key: float(value) for key, value in zip(keys, metrics, strict=True)}


def _oddities(data: Trajectories) -> list[str]:
    found = []
    if data.rewards is None:
        found.append("There are no rewards, so only BC can learn from this.")
    elif data.episodes > 1 and np.ptp(data.returns) == 0:
        found.append("Every episode has the same return, so a target return has nothing to choose between.")
    if data.episodes == 1:
        found.append("There is one episode, so none can be held out for validation.")
    single = np.count_nonzero(data.lengths == 1)
    if not data.shuffled and single > max(data.episodes / 10, 1):
        found.append(f"{single} of {data.episodes} episodes have one step. Check the end flags.")
    arrays = {part_name(path): stored(part) for path, part in data.observations.items() if path != MASK}
    arrays["actions"] = data.actions
    for name, array in arrays.items():
        if array.ndim <= 2 and data.steps > 1:
            constant = np.flatnonzero(np.equal(*extremes(array))).tolist()
            if constant:
                found.append(f"These elements of the {name} never change: {str(constant[:12])[1:-1]}.")
    if data.spaces is not None:
        logged = LoggedActions(data, data.spaces.groups[0].action)
        ranges = [(leaf.bounds, extremes(logged.of_leaf(leaf))) for leaf in logged.space.leaves if leaf.continuous]
        if any((least < low).any() or (most > high).any() for (low, high), (least, most) in ranges):
            found.append("Some actions lie outside the declared bounds, and are clipped in training.")
    return found


def column_ranges(data: Trajectories) -> list[dict[str, Any]]:
    """Describe each column as JSON values: its "name", "role", and "min", "max" and "sentinels" or its "words"."""
    described = []
    for role, whole, array, columns in _arrays(with_codes(data)):
        categorical = any(name in data.categories for name, _ in columns)
        if (array[0].size > _MOST_ELEMENTS and not categorical) or array.ndim > 2:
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
                low = _plain(lows[place])
                high = _plain(highs[place])
                sentinels = _sentinels(array.reshape(len(array), -1)[:, place], low, high)
                label = element_name(name, element, width)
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
    parts = {dotted("actions", *path): math.prod(shape) for path, (shape, _) in data.action_parts.items()}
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
    lowest = min(bounds)
    highest = max(bounds)
    return [x for x in suspects if max(lowest - x, x - highest) > max(highest - lowest, abs(x) / 4)]
