"""Drawing what policies scored over a grid of env arguments."""

import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lightning_rl.errors import UsageError, suggestion
from lightning_rl.files import PathLike
from lightning_rl.results.curves import finish_axes, line_style, save_picture
from lightning_rl.results.reports import Report, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_PANELS = 30
_COLUMNS = 3


def horizontal_key(points: Sequence[Mapping[str, object]]) -> str:
    """Return the argument that a grid is drawn along: the first with the most values, or "" if there is no grid."""
    counts = {key: len({as_text(point[key]) for point in points}) for key in points[0]}
    chosen = max(counts, key=counts.__getitem__, default="")
    panels = math.prod(count for key, count in counts.items() if key != chosen)
    if panels > MOST_PANELS:
        raise UsageError(
            f"The picture would have {panels} panels, one for each combination of the values other than {chosen}'s, "
            f"and the limit is {MOST_PANELS}. Vary fewer arguments at once."
        )
    return chosen


def draw_ranking(ranking: Sequence[Report], metric: str = "return", path: PathLike | None = None) -> "Figure":
    """Draw evaluations, given as plain data: a line with error bars for each policy, along one argument of the grid.

    Each combination of the other arguments has a panel. Without a grid, the policies stand side by side.
    """
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = [row for row in ranking if metric in row["metrics"]]
    if not rows:
        known = dict.fromkeys(name for row in ranking for name in row["metrics"])
        raise UsageError(f"There is no metric {metric!r}.{suggestion(metric, known)} Give one of: {', '.join(known)}.")
    along = horizontal_key([row["env_kwargs"] for row in rows])
    panels: dict[str, list[Report]] = {}
    for row in rows:
        panels.setdefault(grid_label({key: x for key, x in row["env_kwargs"].items() if key != along}), []).append(row)
    names = list(dict.fromkeys(row["name"] for row in rows))

    lines = math.ceil(len(panels) / _COLUMNS)
    columns = math.ceil(len(panels) / lines)
    figure = Figure(figsize=(1.5 + 4.8 * columns, 3.7 * lines + 0.3 * len(names)), layout="constrained")
    for number, (label, own) in enumerate(panels.items()):
        axes = figure.add_subplot(lines, columns, number + 1, sharey=figure.axes[0] if number else None)
        title = ", ".join(filter(None, [own[0]["env"], label]))
        axes.set(title=_wrap(title, 56), xlabel=printable(along), ylabel=printable(metric))
        _draw_panel(axes, own, along, metric, names)
    keys = [Line2D([], [], color=x, linestyle=dashes, marker="o") for x, dashes in map(line_style, range(len(names)))]
    legend = figure.legend(keys, ["policy"] * len(names), loc="outside lower left", frameon=False, fontsize="small")
    for text, name in zip(legend.get_texts(), names, strict=True):  # Some releases leave out a label such as "_old".
        text.set(text=_wrap(name, 72), parse_math=False, usetex=False)
    if path is not None:
        save_picture(figure, path)
    return figure


def _draw_panel(axes: "Axes", rows: Sequence[Report], along: str, metric: str, names: Sequence[str]) -> None:
    values = [row["env_kwargs"][along] if along else row["name"] for row in rows]
    labels = list(dict.fromkeys(map(as_text, values)))
    are_numbers = all(type(value) in (int, float) for value in values)
    places = values if are_numbers else [labels.index(as_text(value)) for value in values]
    for number, name in enumerate(names):
        own = [(x, row["metrics"][metric]) for x, row in zip(places, rows, strict=True) if row["name"] == name]
        own.sort(key=lambda point: point[0])
        colour, dashes = line_style(number)
        means = [each["value"] for _, each in own]
        axes.plot([x for x, _ in own], means, color=colour, linestyle=dashes if are_numbers else "", marker="o")
        for x, each in own:
            if each["low"] is not None:
                axes.plot([x, x], [each["low"], each["high"]], color=colour, marker="_", markersize=9, linewidth=1.2)
    if are_numbers:
        finish_axes(axes)
    else:
        axes.set_xticks(range(len(labels)), [_wrap(label, 18) for label in labels])
        axes.set_xlim(-0.5, len(labels) - 0.5)
        finish_axes(axes, *axes.get_xticklabels())


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="...")


def as_text(value: object) -> str:
    """Write one of a grid's values."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def grid_label(values: Mapping[str, object]) -> str:
    """Write some of a grid's values, as "g=8, m=1"."""
    return ", ".join(f"{key}={as_text(value)}" for key, value in values.items())
