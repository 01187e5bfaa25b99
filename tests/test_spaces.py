import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_rl as lrl
from lightning_rl.spaces import Space, Spaces
from tests.toys import Lamp, Shifts


@given(st.floats(-100, 100), st.floats(0.01, 100), st.floats(-3, 3))
def test_actions_land_in_bounds_and_convert_back(low, width, action):
    space = Space.box((1,), np.float32(low), np.float32(low + width))
    found = space.to_env(np.float32([[action]]))
    assert space.low[0] <= found.item() <= space.high[0]
    np.testing.assert_allclose(space.from_env(found), np.clip(action, -1, 1), atol=2e-3)


def test_unbounded_actions_are_left_alone_and_half_bounded_ones_clipped():
    space = Space.box((2,), [-np.inf, 0], np.inf)
    assert space.to_env(np.float32([-50, -50])).tolist() == [-50, 0]


def test_spaces_survive_a_weights_only_checkpoint():
    for env in (Lamp, Shifts):
        spaces = lrl.RolloutDataModule(env).spaces
        torch.save(spaces.to_dict(), "spaces.pt")
        assert Spaces.from_dict(torch.load("spaces.pt", weights_only=True)) == spaces


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (Space.discrete(3, start=2), [2, np.int8(4), 3.0], [1, 5, 2.5, np.nan]),
        (Space.of("multi_discrete", (2,), int, 0, [1, 4]), [[1, 4], [0.0, 2.0]], [[2, 0], [0, -1], [0, 0.5]]),
        (Space.box((2,), 0, 255, np.uint8), [np.uint8([0, 9]), np.int64([0, 9])], [np.uint8([9]), np.int64([0, 256])]),
    ],
)
def test_only_observations_of_the_space_are_read(space, good, bad):
    for observation in good:
        np.testing.assert_array_equal(space.read(observation, "Toy"), observation)
    for observation in bad:
        with pytest.raises(lrl.UsageError, match="its declared space is"):
            space.read(observation, "Toy")
