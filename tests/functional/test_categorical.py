import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_rl.functional.categorical import cross_entropy, expectation, project

ATOMS = torch.tensor([-2.0, 0.0, 2.0, 4.0])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-2, 0, 2, 4], [0.1, 0.2, 0.3, 0.4]),  # A value that lies on an atom loses nothing, at either end too.
        ([0, 1, 2, 3], [0, 0.1 + 0.1, 0.1 + 0.3 + 0.2, 0.2]),  # A reward of 1 and a discount of 0.5.
        ([0.5] * 4, [0, 0.75, 0.25, 0]),  # A terminal step.
        ([-9, -2.5, 4.5, 1e9], [0.3, 0, 0, 0.7]),
    ],
)
def test_the_projection_by_hand(values, expected):
    found = project(torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor(values).float(), ATOMS)
    assert found.tolist() == pytest.approx(expected)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(2, 101), st.floats(-100, 100), st.floats(0.01, 1000))
def test_the_projection_is_the_papers_sum_and_keeps_the_mean(seed, count, low, width):
    torch.manual_seed(seed)
    atoms = torch.linspace(low, low + width, count, dtype=torch.float64)
    probabilities = torch.randn(2, 3, 7).double().softmax(-1)
    values = low + width * (1.4 * torch.rand(2, 3, 7).double() - 0.2)
    found, clipped = project(probabilities, values, atoms), values.clamp(atoms[0], atoms[-1])
    shares = (1 - (clipped[..., None] - atoms).abs() / (atoms[1] - atoms[0])).clamp(0, 1)
    assert_close(found, (probabilities[..., None] * shares).sum(-2))
    assert_close(expectation(found, atoms), expectation(probabilities, clipped))
    assert found.min() >= 0 and found.sum(-1).allclose(torch.ones(()).double())


def test_a_value_that_is_not_a_number_shows_in_the_result():
    assert project(torch.ones(1), torch.tensor([math.nan]), ATOMS).isnan().any()


def test_the_cross_entropy_adds_up_over_the_critics_and_nothing_broadcasts():
    critics, target = torch.tensor([[[0.5, 0.5]], [[0.25, 0.75]]]), torch.tensor([[0.2, 0.8]])
    expected = math.log(2) - 0.2 * math.log(0.25) - 0.8 * math.log(0.75)
    assert cross_entropy(critics.log(), target).tolist() == [[pytest.approx(expected)]]
    with pytest.raises(ValueError, match="must be"):
        cross_entropy(critics[0].log(), target)
    with pytest.raises(ValueError, match="one shape"):
        project(target, torch.zeros(1, 1), ATOMS)
