"""The intervals of rates and of paired differences: against scipy, by hand, and by how often they hold the truth."""

import numpy as np
import pytest
from scipy import stats

from lightning_rl.results.evaluations import Played, rank
from lightning_rl.results.statistics import difference, differences, rate


def ranked(returns):
    return rank([Played(str(number), {"return": own}) for number, own in enumerate(returns)], "", {})


@pytest.mark.parametrize("ones", [0, 1, 13, 20])
def test_a_rate_has_the_exact_binomial_interval(ones):
    assert rate(np.arange(20) < ones) == pytest.approx((ones / 20, *stats.binomtest(ones, 20).proportion_ci()))


def test_a_difference_has_the_paired_t_interval_and_a_wider_one_among_more_rivals():
    one, other = np.random.default_rng(0).normal(size=(2, 9))
    test = stats.ttest_rel(one, other)
    assert difference(one, other)[1:] == pytest.approx(test.confidence_interval(0.95))
    assert difference(one, other, rivals=5)[1:] == pytest.approx(test.confidence_interval(0.995))


def test_a_difference_of_rates_by_hand():
    # Of 18 pairs, 1 differs upwards and 5 downwards. With one more each way, the shares are 0.1 and 0.3.
    margin = 1.96 * ((0.1 + 0.3 - 0.2**2) / 20) ** 0.5
    found = difference([1] + [0] * 17, [0] + [1] * 5 + [0] * 12, of_rates=True)
    assert found == pytest.approx((-4 / 18, -0.2 - margin, -0.2 + margin), abs=1e-4)


@pytest.mark.parametrize("truths", [[0, 0], [0] * 6, [0, 0.1, 0.2, 3]])
def test_all_differences_from_the_best_hold_together_though_the_same_episodes_picked_it(truths):
    rng, held = np.random.default_rng(len(truths)), []
    for _ in range(600):
        luck = 5 * rng.exponential(size=20)
        best, *others = ranked(luck + rng.normal(truths, 1, (20, len(truths))).T)
        gaps = [truths[int(each.name)] - truths[int(best.name)] for each in others]
        held.append(all(x.difference_low <= gap <= x.difference_high for x, gap in zip(others, gaps, strict=True)))
    assert 0.93 <= np.mean(held) < 0.995


@pytest.mark.parametrize("episodes", [10, 100])
@pytest.mark.parametrize("truths", [(0.5, 0.5), (0.99, 0.97), (0.02, 0.3)])
def test_success_rates_and_their_difference_hold_even_near_0_and_1(truths, episodes):
    rng, held = np.random.default_rng(episodes), []
    for _ in range(400):
        hardness = np.where(rng.random(episodes) < 0.5, rng.random(episodes), rng.random((2, episodes)))
        best, other = ranked((hardness < np.array(truths)[:, None]).astype(float))
        high, low = truths[int(best.name)], truths[int(other.name)]
        held.append([best.low <= high <= best.high, other.difference_low <= low - high <= other.difference_high])
    assert np.mean(held, 0).min() >= 0.93


def test_a_metric_is_compared_on_the_episodes_in_which_both_have_it():
    first = {"return": np.full(4, 3.0), "time": np.array([2, 4, 9, np.nan])}
    second = {"return": np.full(4, 2.0), "time": np.array([3, 5, np.nan, 7]), "fall": np.array([2.0, 2, 2, 2])}
    _, other = rank([Played("a", first), Played("b", second)], "", {})
    assert (other.metrics["time"].value, other.metrics["time"].difference) == (5, 1)
    assert other.metrics["fall"].difference is None


def test_a_sweeps_groups_are_compared_seed_by_seed_unless_one_failed():
    worse, best, failed = differences([[1, 12, 23], [3, 13, 26], [90, None, 90]], best=1)
    assert (best, failed) == (None, None)
    assert worse == pytest.approx({"value": -2, "low": -2 - 4.3027 / 3**0.5, "high": -2 + 4.3027 / 3**0.5}, abs=1e-4)
    assert differences([[1, None], [None, None]], best=0) == [None, None]
    assert differences([[1], [3]], best=1)[0] == {"value": -2, "low": None, "high": None}
