"""Action masks in tables."""

import numpy as np
import pandas as pd
import pytest

from lightning_rl.datasets import ReadOptions, Rules, read_trajectories

MASK = ("action_mask",)
MASKS = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 0], [0, 0, 1]], bool)
STEPS = {"obs": [0, 1, 2], "next_obs": [1, 2, 3], "action": [0, 2, 1], "reward": 1.0, "truncated": [0, 0, 1]}


def numbered(name, masks):
    return {f"{name}_{place}": masks[:, place].astype(int) for place in (2, 0, 1)}


@pytest.mark.parametrize(
    "columns",
    [
        {"action_mask": MASKS[:3].tolist(), "next_action_mask": MASKS[1:].tolist()},
        numbered("action_mask", MASKS[:3]) | numbered("next_action_mask", MASKS[1:]),
        numbered("mask", MASKS[:3]) | numbered("next_mask", MASKS[1:]),
    ],
)
def test_masks_are_read_from_every_kind_of_table(columns):
    frame = pd.DataFrame(STEPS | columns)
    frame.to_csv("log.csv", index=False)
    frame.to_parquet("log.parquet")
    frame.to_json("log.jsonl", orient="records", lines=True)
    for source in (frame, "log.csv", "log.parquet", "log.jsonl", frame.to_dict("records")):
        data = read_trajectories(source)
        assert data.observation_names == ("obs",)
        np.testing.assert_array_equal(data.observations[MASK], MASKS[:3], strict=True)
        np.testing.assert_array_equal(data.next_observations(np.arange(3))[MASK], MASKS[1:])
    assert MASK not in read_trajectories(frame, ReadOptions(rules=Rules.FORMAT_2)).observations


def test_a_mask_in_info_is_read_and_a_single_flag_is_no_mask():
    frame = pd.DataFrame(STEPS | {"info": [{"action_mask": mask} for mask in MASKS[:3]]})
    np.testing.assert_array_equal(read_trajectories(frame).observations[MASK], MASKS[:3])
    assert MASK not in read_trajectories(pd.DataFrame(STEPS | {"mask": [1, 1, 0]})).observations


def test_masks_follow_the_order_of_the_words(refusal):
    words = ["on", "off", "lights_on"]
    steps = STEPS | {"action": [words[action] for action in STEPS["action"]]}
    named = pd.DataFrame(steps | {f"action_mask_{word}": MASKS[:3, place] for place, word in enumerate(words)})
    np.testing.assert_array_equal(read_trajectories(named).observations[MASK], MASKS[:3, ::-1])
    listed = pd.DataFrame(steps | {"action_mask": MASKS[:3].tolist()})
    assert "in the mask's order" in refusal(listed)
    data = read_trajectories(listed, ReadOptions(categories={"action": words}))
    np.testing.assert_array_equal(data.observations[MASK], MASKS[:3])
