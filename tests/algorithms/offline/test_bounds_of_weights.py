"""Weights that squash into a log's range are not stretched over other bounds."""

import numpy as np
import pytest

import lightning_rl as lrl
from lightning_rl.spaces import Space


def test_a_logs_range_must_nearly_be_the_envs(fit, logged):
    log = logged(lambda level, seen, generator: np.float32([18 + 5 * level]))
    last = fit(lrl.TD3BC(batch_size=4), log, 1).checkpoint_callback.last_model_path

    def start_in(low, high):
        lrl.TD3BC().build(lrl.Spaces.single(Space.box((2,)), Space.box((1,), low, high))).load_weights(last)

    with pytest.raises(lrl.UsageError, match=r"would give other actions.*eval_env"):
        start_in(0, 100)
    with pytest.warns(UserWarning, match="stretched"):
        start_in(18, 23)
