from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rl.envs.shipped.geometry import segment_touches_square

# Quarters are exact in floating point, and often make segments that graze an edge or a corner.
coordinates = st.integers(-16, 16).map(lambda quarters: quarters / 4)
points = st.tuples(coordinates, coordinates)


def clipping_leaves_something(start, end, centre, side):
    """Clip the segment's parameter to the square's two slabs, in exact fractions."""
    enter, leave = Fraction(0), Fraction(1)
    for a, b, middle in zip(start, end, centre, strict=True):
        low, high = Fraction(middle - side / 2 - a), Fraction(middle + side / 2 - a)
        if a != b:
            first, last = sorted([low / Fraction(b - a), high / Fraction(b - a)])
            enter, leave = max(enter, first), min(leave, last)
        elif not low <= 0 <= high:
            return False
    return enter <= leave


@pytest.mark.parametrize(
    ("start", "end", "touches"),
    [
        pytest.param((-1, 0.5), (1, -0.5), True, id="wholly inside"),
        pytest.param((-5, 1), (5, 1), True, id="parallel, through"),
        pytest.param((-5, 2), (5, 2), True, id="along the top edge"),
        pytest.param((-2, -1), (-2, 1), True, id="along the left edge"),
        pytest.param((-5, 2.001), (5, 2.001), False, id="parallel, just above"),
        pytest.param((2.001, -1), (2.001, 1), False, id="parallel, just right"),
        pytest.param((2.5, 2), (5, 2), False, id="in line with an edge"),
        pytest.param((1, 3), (3, 1), True, id="through a corner"),
        pytest.param((1.1, 3), (3, 1.1), False, id="just past a corner"),
        pytest.param((1, 1), (1, 1), True, id="a point inside"),
    ],
)
def test_cases_worked_on_paper(start, end, touches):
    assert segment_touches_square(start, end, (0, 0), 4) is touches


@settings(max_examples=300, deadline=None)
@given(points, points, points, st.sampled_from([1, 4]))
def test_agrees_with_exact_clipping(start, end, centre, side):
    assert segment_touches_square(start, end, centre, side) == clipping_leaves_something(start, end, centre, side)


def test_arrays_agree_with_exact_clipping():
    cases = np.random.default_rng(0).integers(-16, 17, (2000, 3, 2)) / 4
    expected = [clipping_leaves_something(*case, 4) for case in cases.tolist()]
    assert segment_touches_square(*cases.transpose(1, 2, 0), 4).tolist() == expected
