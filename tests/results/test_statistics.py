import numpy as np
import pytest

from lightning_rl.errors import UsageError
from lightning_rl.results.statistics import as_curve, band, estimate, interquartile_mean


def test_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([1000, 3, 4, -50, 5, 8, 0, 9]) == 5
    assert interquartile_mean([1, 2, 9]) == 4
    assert estimate([0, 1, 3, 1000], interquartile_mean).value == 2


def test_the_interval_of_a_large_sample_is_the_normal_one():
    scores = np.random.default_rng(1).normal(10, 2, 400)
    value, low, high = estimate(scores)
    error = 1.96 * scores.std() / 20
    assert (value - low, high - value) == pytest.approx((error, error), rel=0.08)
    assert estimate(scores[::-1])[1:] == (low, high)


def test_one_score_has_no_interval():
    assert estimate([3.0]) == (3.0, None, None)


def test_the_band_covers_only_what_all_runs_reached():
    x, mean, low, high = band([as_curve([0, 10, 20], [0, 10, 20]), as_curve([5, 15], [7, 7])])
    assert (x.tolist(), mean.tolist()) == ([5, 10, 15], [6, 8.5, 11])
    assert (low.tolist(), high.tolist()) == ([5, 7, 7], [7, 10, 15])


@pytest.mark.parametrize(("x", "y"), [([], []), ([1, 2], [1]), ([2, 1], [0, 0]), ([1], [np.nan])])
def test_a_bad_curve_is_refused(x, y):
    with pytest.raises(UsageError, match="A curve needs"):
        as_curve(x, y)


@pytest.mark.parametrize("scores", [[], [1, np.inf], [[1, 2]]])
def test_bad_scores_are_refused(scores):
    with pytest.raises(UsageError, match="one per seed"):
        estimate(scores)
