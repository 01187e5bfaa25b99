"""Every algorithm learns the same whatever the units of observations, rewards and actions."""

import copy
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector

import lightning_rl as lrl
from lightning_rl.networks.normalization import RewardUnits, RunningMoments
from tests import cases, runs, toys
from tests.plants import Dial, InOtherUnits

DISCRETE = ("DQN", "VDN", "QMIX")
TEAMS = ("MAPPO", "MADDPG", "VDN", "QMIX")
CASES = cases.ALGORITHMS | {
    "Federated": replace(
        cases.ALGORITHMS["Federated"], make=lambda net: lrl.Federated(lrl.SAC(net, net, **cases.REPLAY), 2)
    ),
    "C51": cases.Case(lambda net: lrl.DQN(net, atoms=11, **cases.REPLAY), None),
    "REINFORCE without a baseline": cases.Case(lrl.REINFORCE, None),
}
# The reward's scale and shift, and whether episodes terminate.
UNITS = {"large and shifted": (1000, 5e4, False), "tiny and terminating": (1e-7, 0, True)}


def logged(make, seed, ranks):
    env, episodes = make(), []
    rng = np.random.default_rng(0)
    for number in range(8):
        steps = [(env.reset(seed=number)[0], 0, False, False, {})]
        actions = np.float32(rng.uniform(env.action_space.low, env.action_space.high, (4, 1)))
        steps += [env.step(action) for action in actions]
        seen, rewards, terminated, truncated, _ = map(np.array, zip(*steps, strict=True))
        ends = {"terminations": terminated[1:], "truncations": truncated[1:]}
        episodes.append({"observations": seen, "actions": actions, "rewards": rewards[1:], **ends})
    return lrl.TrajectoryDataModule(episodes, make, seed=seed, eval_episodes=2), {"max_steps": 15}


def learn(name, make, teacher=None, model=None):
    """Return the trained model, its weights' way from their start, and its last return."""
    case = CASES[name]
    if name == "Distill":
        model = lrl.Distill(teacher, case.network, **cases.REPLAY)
    model = model or case.make(case.network)
    source = logged if case.source is cases.offline else case.source
    data, limits = source(partial(toys.Team, make, state=True) if name in TEAMS else make, 0, 1)
    start = runs.Watch(lambda trainer, model, batch: trainer.global_step or weights_of(model))
    fitter = runs.fit(model, data, callbacks=[start], **limits)
    return model, weights_of(model) - start.seen[0], fitter.callback_metrics["eval/return"].item()


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def both_ways(name, scale, shift, terminates, models=(None, None)):
    plain = partial(Dial, name not in (*DISCRETE, "C51"), terminates)
    one = learn(name, plain, lambda seen: seen[:1], models[0])
    watts = lambda seen: (seen[:1] - 101_325) / 0.3 + 1000  # noqa: E731
    return one, learn(name, lambda: InOtherUnits(plain(), scale, shift), watts, models[1])


def difference(one, other):
    return ((one[1] - other[1]).norm() / one[1].norm()).item()


@pytest.mark.slow
@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("name", CASES)
def test_units_change_nothing_that_is_learned(name, units):
    scale, shift, terminates = UNITS[units]
    one, other = both_ways(name, scale, shift, terminates)
    assert difference(one, other) < 0.1
    assert (other[2] - 4 * shift) / scale == pytest.approx(one[2], abs=0.05)
    if name in ("PPO", "SAC", "XQC", "DQN", "C51", "IQL", "REINFORCE"):
        seen = np.float32([[0.5, -0.5], [-0.2, 0.1]])
        values = other[0].value_of(seen * InOtherUnits.scale + InOtherUnits.offset)
        np.testing.assert_allclose((values - shift / (1 - 0.99)) / scale, one[0].value_of(seen), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("off", [{"center_rewards": False}, {"observation_scaling": "bounds"}])
def test_that_comparison_sees_a_missing_normalisation(off):
    models = [lrl.SAC(lrl.MLP([8]), lrl.MLP([8]), **cases.REPLAY | off) for _ in range(2)]
    assert difference(*both_ways("SAC", *UNITS["large and shifted"], models)) > 0.3


def units_after(rewards, terminated=()):
    units = RewardUnits()
    flags = torch.tensor([[step in terminated] for step in range(len(rewards))])
    units.update(torch.tensor(rewards).float()[:, None], flags)
    return units


@pytest.mark.parametrize(
    ("rewards", "terminated", "unit", "baseline"),
    [
        ([498, 502], (), 2, 250),
        ([3, -4, 0, 0], (1,), 2.5, 0),
        ([7, 7], (), 7, 1),
        ([-7, -7], (), 7, 0),
        ([0, 0], (), 1, 0),
    ],
)
def test_the_unit_and_the_baseline_by_hand(rewards, terminated, unit, baseline):
    assert [x.item() for x in units_after(rewards, terminated).unit_and_baseline()] == pytest.approx([unit, baseline])


def test_the_centre_stays_once_it_has_its_rewards():
    units = units_after([1, 3] * 500)
    units.update(torch.full((1000, 1), 5.0), torch.zeros(1000, 1, dtype=torch.bool))
    unit, baseline = units.unit_and_baseline()
    assert (unit.item(), (unit * baseline).item()) == pytest.approx((5**0.5, 2))


numbers = st.floats(-100, 100, width=32)


@given(st.lists(numbers, min_size=1, max_size=4), numbers, numbers, st.sampled_from([0.0, 0.9, 0.81]))
def test_a_target_in_the_critics_units_is_the_tasks_own_target(first, reward, next_value, discount):
    units = units_after([round(each, 2) for each in first]).double()
    reward, next_value = torch.tensor([reward, next_value]).double()
    target = units(reward, discount, 0.9) + discount * next_value
    expected = reward + discount * units.restore(next_value, 0.9)
    assert units.restore(target, 0.9).item() == pytest.approx(expected.item(), abs=1e-6)


def test_equal_values_are_standardised_to_zero_and_small_ones_to_unit_size():
    moments, values = RunningMoments(2), torch.tensor([[500.1, 1e-9], [500.1, 3e-9]]).repeat(777, 1)
    moments.update(values)
    torch.testing.assert_close(moments(values[:2]), torch.tensor([[0.0, -1], [0, 1]]))


class Door(gym.Env):
    """Pays about `wage` a step. After its first 1100 steps, action 1 terminates the episode."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, wage):
        self.wage, self.steps = wage, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        leaves = self.steps > 1100 and action == 1
        return np.float32([0]), self.wage + self.np_random.normal(), bool(leaves), False, {}


@pytest.mark.slow
@pytest.mark.parametrize("wage", [-20, 20])
@pytest.mark.parametrize(
    "model",
    [
        lrl.DQN(lrl.MLP([8]), gamma=0.8, lr=0.01, epsilon_end=0.5, prefill_frames=1100, n_steps=1),
        lrl.PPO(lrl.MLP([8]), lrl.MLP([8]), gamma=0.8, lr=0.01, rollout_steps=250, batch_size=250, update_epochs=4),
    ],
    ids=["DQN", "PPO"],
)
def test_a_constant_keeps_its_meaning_where_the_first_termination_comes_late(model, wage):
    model = copy.deepcopy(model)
    sizes = {"num_envs": 1, "total_frames": 2000, "max_episode_steps": 20, "eval_episodes": 0}
    runs.fit(model, lrl.RolloutDataModule(Door, env_kwargs={"wage": wage}, seed=0, **sizes))
    assert model.reward_units.centred
    assert model.policy()(np.float32([0])) == (wage < 0)


def test_a_fixed_temperature_stays_in_units_of_reward():
    def critic_loss(**arguments):
        model = lrl.SAC(lrl.MLP([4]), lrl.MLP([4]), temperature=30, learn_temperature=False, **arguments)
        batch = toys.first_batch(model, partial(Dial, terminates=True), reward_scale=1000)
        for critic in (*model.critics[0], *model.target_of(model.critics[0])):
            critic.tower.head.weight.data.zero_()
        model.actors[0].tower.head.weight.data.zero_()
        torch.manual_seed(0)
        model.loss(batch)
        return model.in_rewards(model.recorded["loss/critic"].sqrt())

    torch.testing.assert_close(critic_loss(), critic_loss(normalize_rewards=False), rtol=1e-4, atol=0)
