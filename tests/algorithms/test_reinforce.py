from functools import partial

import pytest
import torch
from torch.testing import assert_close

import lightning_rl as lrl
from tests.toys import Aim, Counting, Match, Recall, first_batch, score


@pytest.mark.parametrize("baseline", [False, True])
def test_it_learns(baseline):
    assert score(lrl.REINFORCE(baseline=baseline), partial(Match, length=2), 1200) == 2


def test_it_learns_continuous_actions_and_with_memory():
    assert score(lrl.REINFORCE(episodes_per_update=8, initial_std=0.4), Aim, 3200) > -0.1
    assert score(lrl.REINFORCE(lrl.GRU(16), lr=0.01, episodes_per_update=4), Recall, 2400) == 1


def test_one_update_takes_the_set_number_of_whole_episodes_from_each_env():
    model = lrl.REINFORCE(episodes_per_update=2)
    score(model, Counting, 36, num_envs=3)
    assert (model.frames, model.updates) == (36, 2)


def test_the_loss_by_hand():
    model = lrl.REINFORCE(gamma=0.5)
    batch = first_batch(model, Counting, num_envs=1)
    returns = torch.tensor([1.75, 1.5, 1.0])
    assert_close(batch["advantage"].flatten(), returns)
    model.actors[0].tower.head.bias.data = torch.tensor([0.25, 0.75]).log()
    model.actors[0].tower.head.weight.data.zero_()
    batch["action"] = torch.tensor([[[1], [0], [1]]])
    weights = (returns - returns.mean()) / returns.std(correction=0)
    assert_close(model.loss(batch), -(torch.tensor([0.75, 0.25, 0.75]).log() * weights).mean())


@pytest.mark.parametrize(("truncate", "target"), [(True, 10.0), (False, 1.0)])
def test_the_baseline_stands_in_for_what_a_time_limit_cut(truncate, target):
    env = partial(Counting, 1, truncate)
    model = lrl.REINFORCE(
        critic=lrl.MLP([]), baseline=True, gamma=0.9, observation_scaling="none", center_rewards=False
    )
    model.build(lrl.RolloutDataModule(env).spaces).critic.tower.head.weight.data.fill_(10)
    assert_close(first_batch(model, env, num_envs=1)["advantage"].item(), target)
