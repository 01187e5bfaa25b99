"""A policy on a batch of envs, and a model's values and log-probabilities."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lightning_rl as lrl
from tests import toys
from tests.policy.helpers import AIM, shaken
from tests.runs import data, fit, ppo

MODELS = {
    "plain": lambda: shaken(lrl.SAC()),
    "memory": lambda: shaken(lrl.PPO(lrl.LSTM(4))),
    "stack and repeat": lambda: shaken(lrl.DDPG(lrl.GRU(4), noise="ou"), frame_stack=2, action_repeat=3),
    "history": lambda: shaken(lrl.BC(context_length=3)),
    "transformer": lambda: shaken(lrl.DecisionTransformer(3, hidden_size=8, num_layers=1)),
}


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=5)
@given(restarts=st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=8, max_size=8))
def test_a_batch_acts_as_that_many_policies_do(name, restarts):
    model, rng = MODELS[name](), np.random.default_rng(0)
    together, apart = model.policy(), [model.policy() for _ in range(3)]
    for mask in restarts:
        seen, rewards = rng.normal(size=(3, 2)), rng.normal(size=3)
        expected = [policy(*given) for policy, *given in zip(apart, seen, rewards, strict=True)]
        np.testing.assert_allclose(together(seen, rewards), expected, atol=1e-4)
        together.reset(mask)
        for policy in np.array(apart)[mask]:
            policy.reset()


def test_each_env_of_a_batch_has_its_own_target_return():
    model, seen = MODELS["transformer"](), np.zeros((2, 2))
    together, alone = model.policy(), model.policy()
    together.reset(target_return=[1.0, 5.0])
    together.reset([True, False], target_return=9.0)
    for action, target in zip(together(seen), (9.0, 5.0), strict=True):
        alone.reset(target_return=target)
        np.testing.assert_allclose(action, alone(seen[0]), atol=1e-5)


@pytest.mark.parametrize("env", [toys.Lamp, toys.Match, toys.OneLegal, partial(toys.OneLegal, "observation")])
def test_a_vector_env_takes_a_policys_actions(env):
    policy, envs = shaken(lrl.PPO(), env).policy(), gym.vector.SyncVectorEnv([env] * 3)
    seen, info = envs.reset(seed=0)
    actions = policy(seen, action_mask=info.get("action_mask"))
    assert envs.action_space.contains(actions)
    assert envs.step(actions)[1].shape == (3,)


def test_a_team_acts_in_a_batch():
    model = shaken(lrl.MAPPO(lrl.GRU(4), share_parameters=False), partial(toys.Team, AIM))
    seen = {agent: np.random.default_rng(n).normal(size=(3, 2)) for n, agent in enumerate(model.spaces.agents)}
    actions = model.policy()(seen)
    for agent, action in model.policy()({agent: rows[2] for agent, rows in seen.items()}).items():
        np.testing.assert_allclose(actions[agent][2], action, atol=1e-5)


def test_a_whole_stack_is_one_observation_unless_a_mask_has_told_the_number_of_envs():
    policy = shaken(lrl.PPO(), frame_stack=3).policy()
    assert policy(np.zeros((3, 2))).shape == (2,)
    policy.reset()
    assert policy(np.zeros((4, 3, 2))).shape == (4, 2)
    policy.reset()
    policy.reset(np.ones(3, bool))
    assert policy(np.zeros((3, 2))).shape == (3, 2)


def test_another_number_of_envs_needs_a_reset_only_where_something_is_remembered():
    plain, remembering = MODELS["plain"]().policy(), MODELS["memory"]().policy()
    assert [plain(np.zeros((count, 2))).shape for count in (3, 1, 5)] == [(3, 2), (1, 2), (5, 2)]
    remembering(np.zeros((3, 2)))
    with pytest.raises(lrl.UsageError, match=r"acting for 3 envs, not 5. Call policy.reset\(\)"):
        remembering(np.zeros((5, 2)))
    remembering.reset()
    assert remembering(np.zeros((5, 2))).shape == (5, 2)


def test_a_normals_log_probability_is_a_density_in_the_envs_units():
    model, seen = shaken(lrl.PPO()), np.float32([[0.01, 0.02], [0.03, -0.01]])
    model.actors[0].tower.head.weight.data *= 0.01
    model.actors[0].tower.head.bias.data.zero_()
    actions, deviation = (
        np.array([[3.0, -0.02], [5.5, -0.09]]),
        model.actors[0].log_std.exp().detach() * torch.tensor([2, 0.05]),
    )
    expected = stats.norm(model.policy()(seen), deviation).logpdf(actions).sum(1)
    np.testing.assert_allclose(model.log_prob_of(seen, actions), expected, rtol=1e-4)
    assert model.log_prob_of(seen[0], actions[0]) == pytest.approx(expected[0], rel=1e-4)


@pytest.mark.parametrize("make", [lrl.SAC, partial(lrl.PPO, distribution="beta")])
def test_a_bounded_policys_density_adds_up_to_one(make):
    model = make().build(lrl.RolloutDataModule(AIM).spaces)
    cells = (np.arange(200) + 0.5) / 200
    grid = np.stack(np.meshgrid(2 + 4 * cells, -0.1 * cells), -1).reshape(-1, 2)
    assert np.exp(model.log_prob_of(np.zeros_like(grid), grid)).mean() * 4 * 0.1 == pytest.approx(1, abs=0.01)


def test_the_legal_actions_probabilities_add_up_to_one():
    model = shaken(lrl.PPO(), toys.Match)
    chances = np.exp(model.log_prob_of([3, 3, 3], [-1, 0, 1], action_mask=[[True, False, True]] * 3))
    assert chances.sum() == pytest.approx(1) and chances[1] == 0


def test_ppos_values_are_in_the_envs_own_rewards():
    model = ppo(critic=lrl.MLP([32]), lr=0.02, gamma=1.0, rollout_steps=16, batch_size=32, update_epochs=8)
    fit(model, data(toys.Counting, env_kwargs={"length": 3}, total_frames=640, frames_per_epoch=640))
    np.testing.assert_allclose(model.value_of([[0], [1], [2]]), [3, 2, 1], atol=0.05)


def test_dqns_value_of_an_observation_is_that_of_its_best_action():
    model = shaken(lrl.DQN(dueling=True), toys.Match)
    each = model.value_of([4, 4, 4], [-1, 0, 1])
    assert model.value_of(4) == pytest.approx(each.max()) and model.policy()(4) == each.argmax() - 1


@pytest.mark.parametrize("network", [lrl.MLP([8]), lrl.GRU(4)])
def test_action_values_are_those_that_the_loss_sees(network):
    model = shaken(lrl.TD3(network, network, batch_size=64, sequence_length=7, burn_in=0), AIM)
    (step,) = model.transitions(batch := toys.first_batch(model, AIM))
    row = int(step.mask.sum((1, 2)).argmax()) if step.mask is not None else slice(None)
    actions = model.spaces.groups[0].action.to_env(batch["action"][row].numpy())
    expected = model.in_rewards(model.critics[0](step, step.action).amin(0))[row][:, 0].detach()
    np.testing.assert_allclose(model.value_of(batch["observation"][row], actions), expected, atol=1e-4)


def test_a_central_critic_needs_the_state_and_answers_for_each_agent():
    model = shaken(lrl.MAPPO(), partial(toys.Team, AIM, state=True))
    seen = dict.fromkeys(model.spaces.agents, np.zeros((5, 2)))
    with pytest.raises(lrl.UsageError, match=r"state=env.state\(\)"):
        model.value_of(seen)
    assert {agent: x.shape for agent, x in model.value_of(seen, state=np.zeros((5, 4))).items()} == dict.fromkeys(
        seen, (5,)
    )


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: shaken(lrl.DDPG()).log_prob_of([0, 0], [3, 0]), "deterministic"),
        (lambda: shaken(lrl.BC()).value_of([0, 0]), "has no critic"),
        (lambda: shaken(lrl.PPO()).value_of([0, 0], [3, 0]), "not actions"),
        (lambda: shaken(lrl.PPO(), toys.Match).log_prob_of(2, 5), "not in Discrete"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(ask, message):
    with pytest.raises(lrl.UsageError, match=message):
        ask()


def test_the_frames_of_an_episode_are_stacked_as_the_policy_stacks_them():
    model, frames = shaken(lrl.PPO(), frame_stack=2), np.float32([[1, 2], [3, 4], [5, 6]]) / 9
    np.testing.assert_allclose(model.value_of(frames), model.value_of(frames[[[0, 0], [0, 1], [1, 2]]]))
