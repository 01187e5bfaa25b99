"""Teams and parts of observations whose names are also keys of a batch."""

from functools import partial

import gymnasium as gym
import pytest
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper

import lightning_rl as lrl
from tests import runs, toys


def with_team(name, **options):
    teams = {name: "robot_0", "other": "robot_1"}
    return runs.data(partial(toys.Team, toys.Match), teams=teams, total_frames=24, **options)


@pytest.mark.parametrize("name", ["mask", "bc_radius", "training"])
def test_a_team_may_have_any_name(name):
    for model in (lrl.MAPPO(rollout_steps=4, batch_size=8, update_epochs=1), runs.replaying(lrl.MADDPG)):
        assert f"eval/return/{name}" in runs.fit(model, with_team(name)).callback_metrics
        assert model.frames == 24 and model.updates


def with_part(name):
    env = toys.Aim()
    return gym.wrappers.TransformObservation(env, lambda x: {name: x}, gym.spaces.Dict({name: env.observation_space}))


def test_names_that_torchrl_cannot_hold_get_one_line():
    with pytest.raises(lrl.UsageError, match=r"group called 'device'\. Give it another name with teams"):
        runs.fit(lrl.MAPPO(), with_team("device", collector=Collector))
    with pytest.raises(lrl.UsageError, match=r"observation called 'truncated'\. Rename it"):
        runs.fit(runs.ppo(), runs.data(with_part, env_kwargs={"name": "truncated"}, collector=Collector))
    grouped = partial(PettingZooWrapper, toys.Team(), group_map={"mask": ["robot_0", "robot_1"]})
    with pytest.raises(lrl.UsageError, match="group called 'mask'"):
        runs.fit(lrl.MAPPO(), runs.data(grouped, env_kwargs={}, num_envs=1))
