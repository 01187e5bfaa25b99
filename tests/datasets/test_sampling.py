import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rl import TrajectoryDataModule
from lightning_rl.datasets import Rules, read_trajectories
from lightning_rl.datasets.fitting import bounded, check_fits, infer_spaces
from lightning_rl.datasets.selection import best_episodes, split_episodes
from lightning_rl.datasets.windows import Windows
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Space, Spaces

REWARDS = st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=6), min_size=1, max_size=6)


def episodes_of(rewards):
    """Each observation is its episode's index and its step."""
    return read_trajectories(
        [
            {"observations": [[index, step] for step in range(len(row))], "actions": np.add(row, 0.5), "rewards": row}
            for index, row in enumerate(rewards)
        ]
    )


def with_actions(actions):
    return read_trajectories([{"obs": np.zeros((len(actions), 2)), "actions": actions, "rewards": [0] * len(actions)}])


def windows_of(data, length, episodes=None):
    episodes = np.arange(data.episodes) if episodes is None else episodes
    return Windows(data, episodes, infer_spaces(data).groups[0], length, returns=True)


def test_return_to_go_includes_the_steps_own_reward():
    window = windows_of(episodes_of([[7], [1, 2, 3, 4, 5]]), 5)[np.array([5])]
    assert window["return_to_go",].ravel().tolist() == [15, 14, 12, 9, 5]


def test_short_episodes_count_and_weigh_by_length():
    windows = windows_of(episodes_of([[1], [1] * 4]), 20)
    assert len(windows) == 5
    drawn = windows.sample(5000, np.random.default_rng(0))["observation",][:, -1]
    np.testing.assert_allclose(np.unique(drawn, axis=0, return_counts=True)[1] / 5000, [0.2] * 5, atol=0.02)


@settings(deadline=None)
@given(REWARDS, st.integers(1, 8), st.randoms())
def test_each_window_is_the_past_of_one_step(rewards, length, random):
    data = episodes_of(rewards)
    chosen = sorted(random.sample(range(len(rewards)), random.randint(1, len(rewards))))
    windows = windows_of(data, length, np.array(chosen))
    batch = windows[np.arange(len(windows))]
    ends = [(episode, step) for episode in chosen for step in range(len(rewards[episode]))]
    assert len(windows) == len(ends)
    for row, (episode, end) in enumerate(ends):
        steps = list(range(max(0, end + 1 - length), end + 1))
        mask = batch["mask",][row, :, 0]
        assert mask.tolist() == [False] * (length - len(steps)) + [True] * len(steps)
        assert batch["observation",][row][mask].tolist() == [[episode, step] for step in steps]
        assert batch["timestep",][row][mask, 0].tolist() == steps
        assert batch["return_to_go",][row][mask, 0].tolist() == [sum(rewards[episode][step:]) for step in steps]
        actions = windows.group.action.to_env(batch["action",][row][mask]).ravel()
        np.testing.assert_allclose(actions, [rewards[episode][step] + 0.5 for step in steps], atol=1e-5)


@settings(deadline=None)
@given(REWARDS)
def test_delaying_moves_reward_to_the_end_and_leaves_the_source(rewards):
    dense = episodes_of(rewards)
    delayed = dense.delayed()
    assert delayed.rewards.tolist() == [value for row in rewards for value in [0] * (len(row) - 1) + [sum(row)]]
    assert delayed.returns_to_go.tolist() == [sum(row) for row in rewards for _ in row]
    assert dense.rewards.tolist() == [reward for row in rewards for reward in row]


@settings(deadline=None)
@given(REWARDS, st.floats(0.01, 1))
def test_the_best_share_is_the_most_that_fits(rewards, fraction):
    data = episodes_of(rewards)
    kept = best_episodes(data, fraction)
    dropped = np.setdiff1d(np.arange(data.episodes), kept)
    assert len(kept) == 1 or data.lengths[kept].sum() <= fraction * data.steps + 1e-6
    if len(dropped):
        next_best = dropped[data.returns[dropped].argmax()]
        assert data.returns[kept].min() >= data.returns[next_best]
        assert data.lengths[[*kept, next_best]].sum() > fraction * data.steps
    assert best_episodes(data, 1.0).tolist() == list(range(len(rewards)))


@given(st.integers(1, 50), st.floats(0, 0.99), st.integers(0, 9))
def test_a_split_is_a_partition_that_leaves_something_to_train_on(count, fraction, seed):
    train, held_out = split_episodes(np.arange(count) * 2, fraction, seed)
    assert sorted([*train, *held_out]) == list(range(0, 2 * count, 2))
    assert len(train) > 0
    assert (len(held_out) > 0) == (fraction > 0 and count > 1)
    assert abs(len(held_out) - fraction * count) <= 1


@pytest.mark.parametrize(
    ("actions", "discrete", "expected"),
    [
        ([0, 2, 1], None, "Discrete(3)"),
        ([[-1.0], [1.0]], None, "Discrete(3, start=-1)"),
        ([[0, 1], [2, 0]], None, "MultiDiscrete([3, 2])"),
        ([0.0, 100.0], None, "Box(0, 100, (1,), float32)"),
        ([0.0, 100.0], True, "Discrete(101)"),
        ([18.0, 23.0], None, "Discrete(6, start=18)"),
        ([1000, 1005], None, "Discrete(6, start=1000)"),
        ([100.0, 105.0], None, "Box(100, 105, (1,), float32)"),
        ([100.0, 105.0], True, "Discrete(6, start=100)"),
        ([0, 2], False, "Box(0, 2, (1,), float32)"),
        ([0.5, 2], None, "Box(0.5, 2, (1,), float32)"),
    ],
)
def test_the_action_space_follows_the_values(actions, discrete, expected):
    assert str(infer_spaces(with_actions(actions), discrete).groups[0].action) == expected


def test_every_choice_of_several_setpoints_lies_in_its_logged_range():
    action = infer_spaces(with_actions([[18, 1], [23, 3]])).groups[0].action
    assert action.to_env(np.array([[0, 0], np.subtract(action.choices, 1)])).tolist() == [[18, 1], [23, 3]]


def test_the_top_fraction_does_not_change_what_is_held_out():
    data = episodes_of([[score] for score in range(50)])
    splits = [TrajectoryDataModule(data, top_fraction=share, split_seed=3).split for share in (1, 0.6, 0.2)]
    everything, held_out = (part.tolist() for part in splits[0])
    assert [split[1].tolist() for split in splits] == [held_out] * 3
    assert [split[0].tolist() for split in splits] == [everything, everything[-27:], everything[-9:]]


def test_a_released_run_can_have_its_split_again():
    module = TrajectoryDataModule(episodes_of([[score] for score in range(50)]), top_fraction=0.2, split_seed=3)
    assert len(module.split[1]) == 5
    module.read_by_rules(Rules.FORMAT_1)
    assert [part.tolist() for part in module.split] == [list(range(40, 49)), [49]]


def test_missing_bounds_come_from_the_log():
    spaces = Spaces.single(Space.box((2,)), Space.box((2,), [-1, -np.inf], [1, np.inf]))
    action = bounded(spaces, with_actions([[0.0, 20.0], [0.5, 90.0]])).groups[0].action
    assert (action.low, action.high) == ((-1, 20), (1, 90))


@pytest.mark.parametrize(
    ("actions", "observation", "action", "expected"),
    [
        ([0, 1], Space.box((3,)), Space.discrete(2), r"observations of shape \(2,\), but Task has Box"),
        ([0, 2], Space.box((2,)), Space.discrete(2), "episode 0, step 1: 2 is not among the actions of Task"),
        ([0, 0.5], Space.box((2,)), Space.discrete(2), "episode 0, step 1: 0.5 is not among"),
        ([20.0, 90.0], Space.box((2,)), Space.box((1,), -1, 1), "100.0% of the action values lie outside"),
    ],
)
def test_data_that_does_not_fit_the_env(actions, observation, action, expected):
    with pytest.raises(UsageError, match=expected):
        check_fits(with_actions(actions), Spaces.single(observation, action), "Task")


def test_a_few_actions_past_the_bounds_are_reported_and_clipped():
    data, spaces = with_actions([0.5, 3.0]), Spaces.single(Space.box((2,)), Space.box((1,), -2, 2))
    assert "50.0%" in check_fits(data, spaces, "Task")[0]
    window = Windows(data, np.array([0]), spaces.groups[0], 2, returns=False)[np.array([1])]
    assert window["action",].ravel().tolist() == [0.25, 1]
