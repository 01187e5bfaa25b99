"""Judging made-up curves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_rl.training.trends import (
    BLOCKS,
    Mean,
    Record,
    Series,
    Shortfall,
    shortfall_in_curves,
    shortfall_in_play,
)


def series(values):
    whole = Series()
    whole.add(values)
    return whole


def noisy(levels, count=400, deviation=1.0, seed=0):
    """Returns that pass through the levels."""
    curve = np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(levels)), levels)
    return curve + deviation * np.random.default_rng(seed).normal(size=count)


def test_a_mean_has_its_standard_error():
    assert Mean.of(np.array([1.0, 3.0, 5.0, 7.0])) == pytest.approx((4, (20 / 3) ** 0.5 / 2))
    assert Mean(12.6, 3).beats(Mean(0, 4)) and not Mean(12.4, 3).beats(Mean(0, 4))


@given(st.lists(st.integers(0, 700), max_size=6))
def test_a_series_is_the_same_however_its_values_arrive(sizes):
    values, pieces = np.arange(sum(sizes), dtype=float), Series()
    for part in np.split(values, np.cumsum(sizes)[:-1]) if sizes else ():
        pieces.add(part)
    assert pieces == series(values) and len(pieces.sums) <= BLOCKS
    assert pieces.sums == [values[at : at + pieces.block].sum() for at in range(0, len(values), pieces.block)]


@given(
    st.lists(st.integers(-3, 3), min_size=2, max_size=4), st.integers(8, 900), st.integers(-6, 6), st.integers(-9, 9)
)
def test_the_units_of_the_reward_do_not_matter(levels, count, decades, shift):
    values = noisy(levels, count)
    plain, other = (series(each).trend(4) for each in (values, (values + 100 * shift) * 10.0**decades))
    assert (plain.rose, plain.fell) == (other.rose, other.fell)


@pytest.mark.parametrize("count", [10, 100, 5000])
def test_noise_is_seldom_taken_for_a_rise_or_a_fall(count):
    trends = [series(noisy([0, 0], count, seed=seed)).trend(4) for seed in range(200)]
    assert sum(trend.rose for trend in trends) <= 20
    assert sum(trend.fell for trend in trends) <= 2


def test_a_gain_of_a_third_of_the_noise_is_found():
    rises = [series(noisy([0, 1, 1, 1, 1], 5000, 3, seed)).trend(4).rose for seed in range(100)]
    assert sum(rises) >= 90


def test_a_run_that_learns_within_its_first_thousandth_has_risen():
    assert series(np.r_[np.zeros(20), np.full(50_000, 4.0)] + noisy([0, 0], 50_020)).trend(4).rose


@pytest.mark.parametrize("levels", [[0, 9, 9, 9, 9, 9, 0, 0], [0, 9, 9, 9, 9, 9, 0, 0, 0, 0]])
def test_a_collapse_is_a_shortfall_with_a_peak(levels):
    trend = series(noisy(levels)).trend(4)
    shortfall = shortfall_in_curves("untrained", trend, [], short=False)
    assert shortfall.peak == pytest.approx(9, abs=0.5) and shortfall.end == pytest.approx(0, abs=0.5)


def test_trained_weights_need_only_keep_their_return():
    flat, falling = (series(noisy(levels)).trend(4) for levels in ([9, 9], [9, 0]))
    assert shortfall_in_curves("trained", flat, [], short=False) is None
    assert shortfall_in_curves("untrained", flat, [], short=False) is not None
    assert shortfall_in_curves("trained", falling, [], short=False) is not None


def in_play(evaluations, training, origin="untrained", **earned):
    """Return the shortfall and who played. Each episode's start adds the same to all returns."""
    played = set()

    def play(policy):
        played.add(policy)
        return earned[policy] + 50 * noisy([0, 0], 10) - 50 * noisy([0, 0], 10).mean() if policy in earned else None

    record = Record(origin, evaluations=[Mean(value, 0.1) for value in evaluations])
    return shortfall_in_play(record, training and series(noisy(training)).trend(4), play), played


def test_rising_curves_need_no_further_episodes():
    assert in_play([1, 3, 6, 9], [0, 9]) == (None, set())


def test_flat_evaluations_are_settled_on_the_same_episodes_however_those_differ():
    assert in_play([9, 9], None, own=9, random=8)[0] is None
    shortfall = in_play([9, 9], None, own=9, random=9)[0]
    assert shortfall.baseline == "random"


def test_a_run_that_only_stopped_exploring_has_not_learned():
    assert in_play([0, 0], [-30, 0], own=0, idle=0)[0].baseline == "idle"
    assert in_play([0, 0], [-30, 0], own=0, idle=-1)[0] is None


def test_trained_weights_may_lose_a_quarter_of_their_lead():
    assert in_play([100, 80], [0, 80], "trained", own=80, random=0)[0] is None
    assert in_play([100, 70], [0, 70], "trained", own=70, random=0)[0] == Shortfall(100, 70)
