"""A federation's returns as text: a table of episodes, and a curve as an SVG that needs no plotting package."""

import itertools
import math
from collections.abc import Sequence

WIDTH, HEIGHT = 640, 400
LEFT, RIGHT, TOP, BOTTOM = 70, 610, 40, 350


def episodes_csv(episodes: Sequence[tuple[float, int]]) -> str:
    """Return a row for each pair of return and length, with the frames of all episodes up to its end."""
    frames = itertools.accumulate(length for _, length in episodes)
    rows = (f"{end},{score!r},{length}\n" for end, (score, length) in zip(frames, episodes, strict=True))
    return "frames,return,length\n" + "".join(rows)


def curve_svg(points: Sequence[tuple[float, float]], title: str, x_label: str) -> str:
    """Return a line through one or more points, with a labelled grid."""
    xs, ys = _ticks([0, *(x for x, _ in points)]), _ticks([y for _, y in points])

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - xs[0]) / (xs[-1] - xs[0]), 1)

    def down(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - ys[0]) / (ys[-1] - ys[0]), 1)

    grid = [f"M{across(x)} {TOP}V{BOTTOM}" for x in xs] + [f"M{LEFT} {down(y)}H{RIGHT}" for y in ys]
    line = " ".join(f"{across(x)},{down(y)}" for x, y in points)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<path d="{"".join(grid)}" stroke="#e5e5e5"/>',
        *(f'<text x="{across(x)}" y="{BOTTOM + 18}">{x:,.10g}</text>' for x in xs),
        *(f'<text x="{LEFT - 8}" y="{down(y) + 4}" text-anchor="end">{y:,.10g}</text>' for y in ys),
        f'<text x="{(LEFT + RIGHT) // 2}" y="{TOP - 16}" font-size="14">{title}</text>',
        f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 10}">{x_label}</text>',
        f'<polyline points="{line}" fill="none" stroke="#0072b2" stroke-width="2"/>',
        f'<circle cx="{across(points[-1][0])}" cy="{down(points[-1][1])}" r="3" fill="#0072b2"/>',
        "</svg>\n",
    ]
    return "\n".join(parts)


def _ticks(values: Sequence[float]) -> list[float]:
    """Return a few round numbers that enclose `values`."""
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-6):
        low, high = low - max(1, abs(low) / 10), high + max(1, abs(high) / 10)
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 6)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
