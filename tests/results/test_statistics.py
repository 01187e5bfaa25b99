import numpy as np
import pytest

from lightning_rl.errors import UsageError
from lightning_rl.results.statistics import as_curve, band, estimate, interquartile_mean, mean, ranks, summarize_scores


def test_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([1000, 3, 4, -50, 5, 8, 0, 9]) == 5
    assert interquartile_mean([1, 2, 9]) == 4
    assert estimate([0, 1, 3, 1000], interquartile_mean).value == 2


def test_the_intervals_by_hand():
    assert estimate([1, 2, 6]) == pytest.approx((3, 3 - 4.3027 * (7 / 3) ** 0.5, 3 + 4.3027 * (7 / 3) ** 0.5), abs=1e-3)
    # Winsorized, these are 1, 1, 3, 3, so the standard error is sqrt(4 / (2 * 1)), with one degree of freedom.
    margin = 12.7062 * 2**0.5
    assert estimate([0, 1, 3, 1000], interquartile_mean) == pytest.approx((2, 2 - margin, 2 + margin), abs=1e-3)


@pytest.mark.parametrize("seeds", [2, 3, 5, 8, 20])
@pytest.mark.parametrize("statistic", [mean, interquartile_mean])
def test_an_interval_covers_the_truth_as_often_as_it_says(statistic, seeds):
    sweeps = np.random.default_rng(seeds).normal(10, 2, (600, seeds))
    covered = [low <= 10 <= high for _, low, high in (estimate(scores, statistic) for scores in sweeps)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_band_covers_the_true_curve_as_often(seeds):
    rng, x, covered = np.random.default_rng(seeds), np.arange(500), []
    for _ in range(10):
        _, _, low, high = band([as_curve(x, rng.normal(x, 3)) for _ in range(seeds)])
        covered.append((low <= x) & (x <= high))
    assert np.mean(covered) == pytest.approx(0.95, abs=0.01)


def test_a_failed_seed_counts_as_the_worst():
    assert summarize_scores([5, 6, None]) == {"mean": None, "interquartile_mean": None}
    for mode, disaster in (("max", -1e9), ("min", 1e9)):
        summary = summarize_scores([1, 2, None, 9], mode)
        assert summary == {
            "mean": None,
            "interquartile_mean": summarize_scores([1, 2, disaster, 9])["interquartile_mean"],
        }
    groups = [[100, None], [1, 2], [None, None], [3, 4]]
    assert (ranks(groups, "max"), ranks(groups, "min")) == ([3, 2, 4, 1], [3, 1, 4, 2])


def test_one_score_has_no_interval():
    assert estimate([3.0]) == (3.0, None, None)


def test_the_band_covers_only_what_all_runs_reached():
    x, middle, low, high = band([as_curve([0, 10, 20], [0, 10, 20]), as_curve([5, 15], [7, 7])])
    assert (x.tolist(), middle.tolist()) == ([5, 10, 15], [6, 8.5, 11])
    assert [*(high - middle), *(middle - low)] == pytest.approx(12.7062 * np.array([1, 1.5, 4] * 2), abs=1e-3)


@pytest.mark.parametrize(("x", "y"), [([], []), ([1, 2], [1]), ([2, 1], [0, 0]), ([1], [np.nan])])
def test_a_bad_curve_is_refused(x, y):
    with pytest.raises(UsageError, match="A curve needs"):
        as_curve(x, y)


@pytest.mark.parametrize("scores", [[], [1, np.inf], [[1, 2]]])
def test_bad_scores_are_refused(scores):
    with pytest.raises(UsageError, match="one per seed"):
        estimate(scores)
