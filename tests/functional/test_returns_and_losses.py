import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.objectives.value.functional import generalized_advantage_estimate

from lightning_rl.functional import losses, returns


def row(*values):
    return torch.tensor([values])[..., None]


@pytest.mark.parametrize(("terminated", "target"), [(False, 10.0), (True, 1.0)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(terminated, target):
    advantage = returns.gae(row(1.0), row(0.0), row(10.0), row(terminated), row(True), 0.9, 0.95)
    assert_close(advantage, row(target))


def test_gae_by_hand():
    # Deltas: 1 + .5 * 2 - 1 = 1, then 2 + .5 * 8 - 2 = 4 at a time limit, then 3 - 4 = -1 at a termination.
    flags = row(False, False, True), row(False, True, True)
    advantage = returns.gae(row(1.0, 2.0, 3.0), row(1.0, 2.0, 4.0), row(2.0, 8.0, 99.0), *flags, 0.5, 0.5)
    assert_close(advantage, row(1 + 0.25 * 4, 4.0, -1.0))


@given(st.integers(0, 1000), st.integers(1, 20), st.floats(0, 1), st.floats(0, 1))
def test_gae_agrees_with_torchrl(seed, steps, gamma, gae_lambda):
    torch.manual_seed(seed)
    reward, value, next_value = torch.randn(3, 4, steps, 1)
    terminated = torch.rand(4, steps, 1) < 0.2
    done = terminated | (torch.rand(4, steps, 1) < 0.2)
    theirs, _ = generalized_advantage_estimate(gamma, gae_lambda, value, next_value, reward, done, terminated)
    assert_close(returns.gae(reward, value, next_value, terminated, done, gamma, gae_lambda), theirs)


def test_returns_stop_at_episode_ends():
    assert_close(returns.discounted_returns(row(1.0, 2.0, 4.0), row(False, True, False), 0.5), row(2.0, 2.0, 4.0))


def test_running_returns_carry_over_and_restart():
    found = returns.running_returns(row(1.0, 1.0, 1.0, 1.0), row(False, False, True, False), torch.tensor([[4.0]]), 0.5)
    assert_close(found, row(3.0, 2.5, 1.0, 1.5))


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"ratio \(3,\), advantage \(3, 1\)"):
        losses.clipped_surrogate(torch.ones(3), torch.ones(3, 1), 0.2)


def test_the_surrogate_clips_only_gains():
    found = losses.clipped_surrogate(torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2.0, 2.0, -2.0]), 0.2)
    assert_close(found, torch.tensor([-2.4, 3.0, -1.0, 1.6]))


def test_value_clipping_takes_the_larger_error():
    value, target, old = torch.tensor([3.0, -2.0]), torch.tensor([4.0, 4.0]), torch.zeros(2)
    assert_close(losses.value_error(value, target, old, None), torch.tensor([1.0, 36.0]))
    assert_close(losses.value_error(value, target, old, 1.0), torch.tensor([9.0, 36.0]))


def test_masked_statistics_ignore_what_is_masked():
    values, mask = torch.tensor([1.0, 3.0, 1e9]), torch.tensor([True, True, False])
    assert losses.masked_mean(values, mask) == 2
    assert losses.masked_mean(values, torch.zeros(3, dtype=torch.bool)) == 0
    assert_close(losses.standardize(values, mask)[:2], torch.tensor([-1.0, 1.0]))
    assert losses.standardize(torch.tensor([5.0])) == 0


def test_explained_variance_by_hand():
    assert returns.explained_variance(torch.tensor([0.0, 1.0]), torch.tensor([0.0, 2.0])) == 0.75


def test_a_windows_priority_mixes_its_largest_and_mean_error():
    found = losses.window_priority(row(1.0, -3.0, 50.0), row(True, True, False), mix=0.9)
    assert_close(found, torch.tensor([0.9 * 3 + 0.1 * 2]))
