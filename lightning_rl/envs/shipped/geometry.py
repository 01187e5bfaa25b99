"""Collision between a line segment and an upright square."""

from typing import Any

Coordinate = Any  # a float or an array
Point = tuple[Coordinate, Coordinate]


def segment_touches_square(start: Point, end: Point, centre: Point, side: float) -> Any:
    """Whether the segment and the filled square share a point. Floats give a bool, and arrays broadcast.

    Two convex shapes are apart exactly when their shadows on some axis are. For these two it is enough to try x, y
    and the segment's normal. Nothing is divided, so a segment that is parallel to an edge, lies wholly inside or has
    no length is not a special case.
    """
    half_x, half_y = (end[0] - start[0]) / 2, (end[1] - start[1]) / 2
    offset_x, offset_y = start[0] + half_x - centre[0], start[1] + half_y - centre[1]
    reach_x, reach_y, radius = abs(half_x), abs(half_y), side / 2
    return (
        (abs(offset_x) <= radius + reach_x)
        & (abs(offset_y) <= radius + reach_y)
        & (abs(offset_x * half_y - offset_y * half_x) <= radius * (reach_x + reach_y))
    )
