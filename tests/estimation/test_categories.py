"""The estimate from a log whose actions are words."""

import numpy as np
import pandas as pd
import pytest

import lightning_rl as lrl
from lightning_rl.estimation import estimator

ORDER = {"action": ["off", "high"]}


@pytest.fixture
def log(monkeypatch):
    """Episodes of one step, in which "high" pays 1."""
    monkeypatch.setattr(estimator, "FITS", 2)
    high = np.arange(80) % 2
    level = np.random.default_rng(0).uniform(size=80)
    return pd.DataFrame({"obs": level, "action": np.take(ORDER["action"], high), "reward": high, "terminal": True})


@pytest.mark.slow
def test_a_function_may_give_words(log):
    data = lrl.TrajectoryDataModule(log, categories=ORDER)
    results = lrl.estimate({word: lambda x, word=word: [word] * len(x) for word in ORDER["action"]}, data)
    assert {each.name: each.value for each in results} == pytest.approx({"high": 1, "off": 0}, abs=0.05)
    with pytest.raises(lrl.UsageError, match="'full', not one of 'off', 'high'"):
        lrl.estimate(lambda x: ["full"] * len(x), data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Do not trust")
def test_the_codes_of_one_policy_are_not_forced_on_another(log):
    alphabetical = lrl.BC(actor=lrl.MLP([4])).build(lrl.TrajectoryDataModule(log).spaces)
    data = lrl.TrajectoryDataModule(log, categories=ORDER)

    def high(observations):
        return np.ones(len(observations), int)

    with pytest.raises(lrl.UsageError, match="in another order"):
        lrl.estimate([alphabetical, high], data)
    lrl.estimate(alphabetical, data)
    assert lrl.estimate(high, data).value == pytest.approx(1, abs=0.05)
