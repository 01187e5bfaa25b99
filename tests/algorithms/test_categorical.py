"""The categorical value head, as DQN and DDPG use it."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as lrl
from tests import runs
from tests.algorithms.helpers import SMALL, gives
from tests.toys import Aim, Counting, Lamp, Match, OneLegal, Team, first_batch, same_weights, score, trainer

WIDE = {"atoms": 3, "value_range": [0, 20]}
ONE_STEP = {"batch_size": 32, "updates_per_frame": 1.0, "n_steps": 1}


class Lottery(gym.Env):
    """The first action pays 1. The second pays 8 one time in four: the higher mean, and the lower median."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 8.0 * (self.np_random.uniform() < 0.25) if action else 1.0, True, False, {}


@pytest.mark.parametrize(("truncate", "target"), [(True, [0, 1, 0]), (False, [0.9, 0.1, 0])])
@pytest.mark.parametrize("algorithm", [lrl.DQN, lrl.DDPG])
def test_the_loss_by_hand_at_a_time_limit_and_at_an_ending(algorithm, truncate, target):
    model, own = algorithm(gamma=0.9, prioritized=True, priority_alpha=1.0, **WIDE), [0.5, 0.3, 0.2]
    batch = first_batch(model, partial(Counting, 1, truncate))
    batch["weight"].fill_(0.5)
    if algorithm is lrl.DQN:
        gives(model.actors[0].tower, own, own)
        gives(model.targets["critics"].copy[0], [0, 1, 0], [0, 1, 0])
    else:
        gives(model.critics[0][0].tower, own)
        gives(model.targets["critics"].copy[0][0].tower, [0, 1, 0])
    model.loss(batch)
    assert model.recorded["loss/critic"].item() == pytest.approx(-0.5 * np.dot(target, np.log(own)))
    assert model.recorded["train/q"].item() == pytest.approx(7) == model.value_of([0.0])
    assert model.recorded["priority"].tolist() == pytest.approx([3 if truncate else 6] * len(batch), abs=1e-4)
    assert model.recorded["train/clipped"] == 0


@pytest.mark.parametrize(("double", "target", "clipped"), [(True, [0.9, 0.1, 0], 0), (False, [0, 0, 1], 1)])
def test_c51_bootstraps_only_from_legal_actions(double, target, clipped):
    model, own = lrl.DQN(double=double, gamma=1.0, n_steps=1, **WIDE), [0.5, 0.3, 0.2]
    with pytest.warns(UserWarning, match=r"return of 2\d lies outside value_range, \[0, 20\]"):
        batch = first_batch(model, partial(OneLegal, n=3))
    batch["action"].fill_(2)
    batch["next", "action_mask"][:] = torch.tensor([False, True, True])
    gives(model.actors[0].tower, [0, 0, 1], [0, 1, 0], own)
    gives(model.targets["critics"].copy[0], [0, 1, 0], [1, 0, 0], [0, 0, 1])
    assert model.loss(batch).item() == pytest.approx(-np.dot(target, np.log(own)))
    assert model.recorded["train/clipped"].item() == pytest.approx(clipped)


def test_c51_learns_the_whole_distribution_and_acts_on_its_mean():
    model = lrl.DQN(lrl.MLP([]), 0.1, atoms=9, value_range=[0, 8], epsilon_end=1.0, schedule="linear", **ONE_STEP)
    score(model, Lottery, 400)
    actor, expected = model.actors[0], np.zeros((2, 9))
    expected[0, 1], expected[1, 0], expected[1, 8] = 1, 0.75, 0.25
    found = actor.logits(actor.tower(actor.encoder(torch.zeros(1, dtype=torch.int64)))[0]).softmax(-1)
    np.testing.assert_allclose(found[0].detach(), expected, atol=0.07)
    assert model.policy()(0) == 1


@pytest.mark.slow
def test_c51_learns_a_multi_discrete_action_with_a_duelling_network():
    model = lrl.DQN(batch_size=32, epsilon_end=1.0, updates_per_frame=0.5, atoms=21, dueling=True, schedule="constant")
    assert score(model, Lamp, 600) == 1


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_d4pg_learns_whatever_the_size_of_the_rewards(scale):
    assert score(lrl.DDPG(**SMALL, atoms=51), Aim, 700, reward_scale=scale) > -0.08


@pytest.mark.parametrize(("truncate", "largest"), [(False, 1.75), (True, 2)])
def test_the_atoms_cover_the_returns_which_go_on_through_a_time_limit(truncate, largest):
    model = lrl.DQN(atoms=5, gamma=0.5, rollout_steps=2, center_rewards=False)
    first_batch(model, partial(Counting, 3, truncate))
    assert model.value_head.atoms("cpu").tolist() == pytest.approx(np.linspace(-1.25, 1.25, 5) * largest)

    flags = {"timeouts" if truncate else "terminals": np.arange(90) % 3 == 2}
    log = {"observations": np.zeros(90), "actions": np.arange(90) % 2, "rewards": -np.ones(90)} | flags
    with pytest.warns(UserWarning, match="known to diverge"):
        trainer(max_steps=1).fit(
            model := lrl.DQN(atoms=5, gamma=0.5, center_rewards=False), lrl.TrajectoryDataModule(log)
        )
    assert model.value_head.largest.item() == pytest.approx(largest)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "env"),
    [
        (partial(runs.replaying, lrl.DQN, critic=lrl.GRU(4), dueling=True), Match),
        (partial(runs.replaying, lrl.MADDPG, critic=lrl.GRU(4), share_parameters=False), partial(Team, Aim)),
    ],
)
def test_a_run_with_memory_resumes_exactly_and_its_policy_loads(make, env):
    runs.fit(unbroken := make(atoms=7), runs.data(env))
    with pytest.raises(runs.CrashError):
        runs.fit(make(atoms=7), runs.data(env), root="run", callbacks=[runs.At(1, 1, runs.crash)])
    with pytest.raises(lrl.UsageError, match=r"^value_range cannot change"):
        runs.fit(make(atoms=7, value_range=[-9, 9]), runs.data(env), runs.LAST, "run")
    runs.fit(resumed := make(atoms=7), runs.data(env), runs.LAST, "run")
    assert same_weights(resumed, unbroken)
    assert same_weights(lrl.load_policy(runs.LAST).actors, unbroken.policy().actors)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(lrl.DQN, atoms=1), "atoms must be a whole number of at least 2"),
        (partial(lrl.DDPG, value_range=[0, 1]), "Give atoms too"),
        (partial(lrl.DDPG, atoms=5, value_range=[1, 1]), "a low and a higher return"),
        (partial(lrl.DDPG, atoms=5, value_range=10), "a low and a higher return"),
        (partial(lrl.DDPG, atoms=5, value_range=[0, math.inf]), "Each end of value_range"),
        (partial(lrl.VDN, atoms=5), "VDN mixes its agents' values"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(lrl.UsageError, match=message):
        make()
