"""Drawing learning curves from plain arrays. No screen is needed, and pyplot's global state is not touched."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.errors import UsageError
from lightning_rl.files import Location, PathLike
from lightning_rl.results.statistics import Curve, as_curve, band

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

Dashes = Literal["-", "--", "-.", ":"]
FORMATS = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES: tuple[Dashes, ...] = ("-", "--", "-.", ":")
_COLUMNS = 3
_THICK = 2.0
_THIN = 0.6


@dataclass(frozen=True)
class Panel:
    """One pair of axes. `groups` maps each label to its runs, and a run is a pair `(x, y)`.

    Attributes:
        failed: How many of a group's runs failed. It is drawn run by run, as the mean of the rest would flatter it.
    """

    groups: Mapping[str, Sequence[tuple[ArrayLike, ArrayLike]]]
    title: str = ""
    x_label: str = "frames"
    y_label: str = "return"
    failed: Mapping[str, int] = field(default_factory=dict)


def draw_curves(*panels: Panel, path: PathLike | None = None) -> "Figure":
    """Draw each group's mean with a 95% band over its runs, and write the picture if `path` is given.

    The mean covers the stretch that all of a group's runs reached; beyond it each run is a thin line of its own.
    A label has the same colour in every panel.
    """
    if not panels or not all(map(_has_runs, panels)):
        raise UsageError("There is nothing to draw. Give each panel a group, and each group at least one run.")
    if path is not None:
        picture_format(path)
    from matplotlib.figure import Figure

    rows = math.ceil(len(panels) / _COLUMNS)
    columns = math.ceil(len(panels) / rows)
    legend_lines = max(sum(_wrap(label).count("\n") + 1 for label in panel.groups) for panel in panels)
    figure = Figure(figsize=(1.5 + 4.8 * columns, (3.7 + 0.2 * legend_lines) * rows), layout="constrained")
    labels = list(dict.fromkeys(label for panel in panels for label in panel.groups))
    for index, panel in enumerate(panels):
        _draw_panel(figure.add_subplot(rows, columns, index + 1), panel, labels)
    if path is not None:
        save_picture(figure, path)
    return figure


def picture_format(path: PathLike) -> str:
    """Return the format that a picture's name asks for."""
    suffix = Path(str(path)).suffix.lower()
    if suffix not in FORMATS:
        raise UsageError(f"Cannot write a picture named {path}. End its name in one of {', '.join(FORMATS)}.")
    return suffix.removeprefix(".")


def save_picture(figure: "Figure", path: PathLike) -> None:
    """Write a picture, whole or not at all."""
    chosen = picture_format(path)
    try:
        with Location(path).replacing() as draft:
            figure.savefig(draft, dpi=120, format=chosen)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def line_style(number: int) -> tuple[str, Dashes]:
    """Return the colour and the dashes of a picture's line."""
    lap, place = divmod(number, len(_COLOURS))
    return _COLOURS[place], _DASHES[lap % len(_DASHES)]


def finish_axes(axes: "Axes", *more: "Text") -> None:
    """Give axes the look that all pictures have, and have their labels and `more` texts drawn as they are written."""
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    # These come from the user's configs and folders, where a dollar sign does not start mathematics.
    for text in (axes.title, axes.xaxis.label, axes.yaxis.label, *more):
        text.set(parse_math=False, usetex=False)


def _has_runs(panel: Panel) -> bool:
    return bool(panel.groups) and all(len(runs) or panel.failed.get(label) for label, runs in panel.groups.items())


def _draw_panel(axes: "Axes", panel: Panel, labels: list[str]) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    keys = []
    names = []
    for label, runs in panel.groups.items():
        colour, dashes = line_style(labels.index(label))
        failed = panel.failed.get(label, 0)
        _draw_group(axes, [as_curve(*run) for run in runs], colour, dashes, apart=failed > 0)
        keys.append(Line2D([], [], color=colour, linestyle=dashes, linewidth=_THICK))
        names.append(_wrap(label) + _count(len(runs), failed))
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    legend = axes.legend(keys, names, loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False, fontsize="small")
    finish_axes(axes, *legend.get_texts())


def _count(runs: int, failed: int) -> str:
    if failed:
        return f" ({failed} failed)"
    return f" ({runs} runs)" if runs > 1 else ""


def _draw_group(axes: "Axes", curves: list[Curve], colour: str, dashes: str, apart: bool) -> None:
    def line(x: np.ndarray, y: np.ndarray, width: float) -> None:
        marker = "o" if x.size == 1 else ""
        axes.plot(x, y, color=colour, linestyle=dashes, linewidth=width, marker=marker, markersize=2 + 2 * width)

    if len(curves) == 1 and not apart:
        line(*curves[0], _THICK)
        return
    if apart or not (shared := band(curves)).x.size:
        for curve in curves:
            line(*curve, _THIN)
        return
    x, mean, low, high = shared
    line(x, mean, _THICK)
    axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=6 if x.size == 1 else 0)
    for curve in curves:
        for outside in (curve.x <= x[0], curve.x >= x[-1]):
            if outside.sum() > 1:
                line(curve.x[outside], curve.y[outside], _THIN)


def _wrap(label: str) -> str:
    return textwrap.fill(label, 56)
