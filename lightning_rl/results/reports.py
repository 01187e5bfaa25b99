"""What a command reports, and how its scores and tables are written for people. It loads nothing heavy."""

from typing import Any

# Plain data that JSON can hold.
Report = dict[str, Any]


def usual_mode(metric: str) -> str:
    """Return whether a metric's "max" or "min" is best, as far as its name tells."""
    return "min" if metric.startswith("loss/") else "max"


def aligned(table: list[list[str]]) -> list[str]:
    """Return a table's lines, with each column as wide as its widest cell."""
    table = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def printable(text: str) -> str:
    """Write a user's text with escapes for its line breaks and control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def number(value: float) -> str:
    """Write a score with about four digits."""
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def describe_estimate(estimate: dict[str, float | None] | None) -> str:
    """Write a statistic, and its interval if it has one. Failed runs leave some statistics without a value."""
    if estimate is None:
        return "failed"
    value, *bounds = (number(part) for name in ("value", "low", "high") if (part := estimate[name]) is not None)
    return f"{value} [{', '.join(bounds)}]" if bounds else value
