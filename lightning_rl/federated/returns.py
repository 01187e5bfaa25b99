"""A federation's returns as text: a CSV table of episodes, and a curve as an SVG."""

import io
from collections.abc import Sequence


def episodes_csv(episodes: Sequence[tuple[float, int]]) -> str:
    """Return a row for each pair of return and length, with the frames of all episodes up to its end."""
    import pandas as pd

    table = pd.DataFrame(episodes, columns=["return", "length"])
    table.insert(0, "frames", table["length"].cumsum())
    return table.to_csv(index=False, lineterminator="\n", na_rep="nan")


def curve_svg(points: Sequence[tuple[float, float]], title: str, x_label: str) -> str:
    """Return a line through one or more points, with a labelled grid."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.plot(*zip(*points, strict=True), color="#0072b2", marker="o", markevery=[-1], gid="curve")
    axes.set_title(title, parse_math=False, usetex=False)
    axes.set_xlabel(x_label, parse_math=False, usetex=False)
    axes.set_xlim(left=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.10g}")
    axes.grid(color="0.9")
    picture = io.StringIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
