"""What needs steps that follow each other refuses a shuffled log."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import lightning_rl as lrl
from tests import toys

GOALS = ("achieved_goal", "desired_goal")


class Point(gym.Env):
    action_space = observation_space = spaces.Box(-1, 1, (1,))

    def reset(self, **kwargs):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, True, {}


class Reach(Point):
    observation_space = spaces.Dict(dict.fromkeys(GOALS, Point.observation_space))

    def compute_reward(self, achieved, desired, info):
        return np.zeros(np.shape(achieved)[:-1])


def log(shuffled, observe=np.asarray):
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, (101, 1))
    rows = rng.permutation(100) if shuffled else np.arange(100)
    steps = {"action": seen[rows], "reward": np.zeros(100), "timeout": rows % 10 == 9}
    return steps | {"obs": observe(seen[rows]), "next_obs": observe(seen[rows + 1])}


def with_frame_stack(shuffled):
    data = lrl.RolloutDataModule(Point, frame_stack=2, demonstrations=log(shuffled))
    toys.trainer(max_steps=1).fit(lrl.SAC(n_steps=1), data)


def with_hindsight(shuffled):
    data = lrl.TrajectoryDataModule(log(shuffled, lambda seen: dict.fromkeys(GOALS, seen)), Reach)
    toys.trainer(max_steps=1).fit(lrl.IQL(n_steps=1, hindsight_goals=4), data)


@pytest.mark.parametrize(("train", "user"), [(with_frame_stack, "frame_stack"), (with_hindsight, "hindsight_goals")])
def test_only_ordered_rows_serve(train, user):
    train(shuffled=False)
    with pytest.raises(lrl.UsageError, match=f"{user} needs steps that follow each other"):
        train(shuffled=True)
