from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import lightning_rl as lrl
from lightning_rl.data.playing import summarize
from lightning_rl.envs.making import EnvMaker
from tests.data.rollouts import collector, rollout
from tests.toys import Counting, Shifts, Team


def table(values):
    """One env's `[time, agents, 1]` as a list for each agent."""
    return values[0, ..., 0].T.int().tolist()


def test_agents_leave_and_join_and_each_ends_by_its_own_flag():
    data = rollout(Shifts, steps=5)
    now, outcome = data["worker"], data["next", "worker"]
    assert table(now["mask"]) == [[1, 1, 0, 0, 1], [1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]
    assert table(now["is_init"] & now["mask"]) == [[1, 0, 0, 0, 1], [1, 0, 0, 0, 1], [0, 1, 0, 0, 0]]
    assert table(outcome["reward"]) == [[1, 7, 0, 0, 1], [1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]
    assert table(outcome["terminated"] & now["mask"]) == [[0, 1, 0, 0, 0], [0, 0, 0, 0, 0], [0, 0, 0, 1, 0]]
    assert table(outcome["truncated"]) == [[0, 0, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 0]]
    assert table(outcome["mask"]) == [[1, 0, 0, 0, 1], [1, 1, 1, 1, 1], [1, 1, 1, 0, 1]]
    assert data["next", "done"][0, :, 0].tolist() == [False, False, False, True, False]
    assert outcome["observation", "observation"][0, 3, 1] == 4


def test_returns_are_counted_per_agent_as_a_mean_and_as_a_sum():
    source = collector(Shifts, num_envs=1, steps=4, info_keys=["steps", "note"])
    source.collect()
    figures = summarize(source.take_episodes(), source.envs.spaces)
    assert [figures[f"return/worker_{number}"] for number in range(3)] == [8, 4, 3]
    assert (figures["return"], figures["team_return"], figures["steps"]) == (5, 15, 4)


def test_a_joining_agents_stack_holds_only_its_own_frames():
    stacks = rollout(Shifts, steps=3, frame_stack=2)["worker", "observation", "observation"]
    assert stacks[0, 1:, 2, :, 0].tolist() == [[1, 1], [1, 2]]


def test_a_step_limit_truncates_every_live_agent():
    data = rollout(partial(Team, Counting, length=9), steps=4, max_episode_steps=3)
    assert table(data["next", "robot", "truncated"]) == [[0, 0, 1, 0]] * 2
    assert not data["next", "robot", "terminated"].any()
    assert table(data["robot", "observation"]) == [[0, 1, 2, 0]] * 2


def test_agents_with_equal_spaces_form_a_group():
    found = lrl.RolloutDataModule("mpe2/simple_adversary_v3").spaces
    assert [(group.name, group.agents) for group in found.groups] == [
        ("adversary", ("adversary_0",)),
        ("agent", ("agent_0", "agent_1")),
    ]
    assert found.state[0].shape == (28,)


def test_a_wrong_observation_names_the_agent():
    def make():
        team = Team(Counting)
        team.envs["robot_1"].observation_space = spaces.Box(0, 9, (4,))
        return team

    with pytest.raises(lrl.UsageError, match=r"agent 'robot_1' .* has shape \(1,\).*\(4,\).*Correct the space"):
        EnvMaker(make).open(1, seed=0)


def test_a_nan_names_the_agent():
    def make():
        team = Team(Counting)
        team.envs["robot_1"].step = lambda action: (np.float32([1]), np.nan, False, False, {})
        return team

    with pytest.raises(lrl.RunError, match="'reward' for agent 'robot_1' at frame 2"):
        rollout(make)


def test_the_time_limit_of_vmas_is_a_truncation():
    data = rollout("vmas/navigation", steps=7, kwargs={"max_steps": 3})
    assert not data["next", "agents", "terminated"].any()
    assert table(data["next", "agents", "truncated"]) == [[0, 0, 1, 0, 0, 1, 0]] * 4
    assert not torch.equal(data["next", "agents", "observation"][:, 2], data["agents", "observation"][:, 3])
