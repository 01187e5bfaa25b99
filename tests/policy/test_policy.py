from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import lightning_rl as lrl
from lightning_rl.checkpoints.policies import rebuild_policy
from lightning_rl.data.playing import play
from lightning_rl.envs.making import EnvMaker
from lightning_rl.policy.exploration import Epsilon
from lightning_rl.seeding import derive_seed
from tests.data.rollouts import collector
from tests.toys import Aim, Match, OneLegal, Recall, Shifts, Team, same_weights, score, trainer


def built(model, env, **data):
    model.build(lrl.RolloutDataModule(env, **data).spaces)
    for weights in model.actors.parameters():
        weights.data.normal_(std=0.5)
    return model


@pytest.mark.parametrize("how", [{}, {"frame_stack": 3}, {"action_repeat": 2}])
def test_a_policy_on_the_plain_env_plays_as_evaluation_does(how):
    env = partial(Aim, length=7)
    model = built(lrl.PPO(lrl.LSTM(8, 2)), env, **how)
    episodes = play(EnvMaker(env, **how).open(1, 0), model.actors, 2, seed=5)
    policy, plain = model.policy(), env()
    for number, episode in enumerate(episodes):
        policy.reset()
        observation, total = plain.reset(seed=derive_seed(5, 0, number))[0], 0.0
        for _ in range(7):
            observation, reward, *_ = plain.step(policy(observation))
            total += reward
        assert total == pytest.approx(episode.returns.item(), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"share_parameters": False}, {"agent_ids": True}])
def test_a_team_policy_plays_as_evaluation_does_while_agents_come_and_go(options):
    model = built(lrl.MAPPO(lrl.GRU(8), **options), Shifts)
    source = collector(Shifts, num_envs=1, steps=4)
    source.acting = type(source.acting)(model.actors, 1, "cpu", explore=False)
    expected, policy, env = source.collect()["worker", "action"][0], model.policy(), Shifts()
    observations, _ = env.reset()
    for step in range(4):
        actions = policy({agent: observations[agent] for agent in env.agents})
        assert actions == {agent: expected[step, int(agent[-1])].item() for agent in env.agents}
        observations, *_ = env.step(actions)


def test_an_agent_acts_on_its_own_observations_alone():
    model, own = built(lrl.MAPPO(lrl.GRU(8)), partial(Team, state=True)), np.random.default_rng(0).normal(size=(3, 2))
    alone, in_company = model.policy(), model.policy()
    for seen in own:
        together = in_company({"robot_0": 9 * seen, "robot_1": seen})
        np.testing.assert_allclose(alone({"robot_1": seen})["robot_1"], together["robot_1"], atol=1e-6)


def test_shared_weights_serve_a_larger_team(tmp_path):
    small = lrl.MAPPO(rollout_steps=16, lr=2e-3)
    trained = score(small, partial(Team, Match), 800, {"default_root_dir": tmp_path / "run"}, eval_env_kwargs={"n": 4})
    path = tmp_path / "run/checkpoints/last.ckpt"
    assert trained == 1
    assert lrl.load_policy(path)({f"robot_{n}": 2 + n % 3 for n in range(5)}) == {
        f"robot_{n}": n % 3 - 1 for n in range(5)
    }
    large = lrl.MAPPO().build(lrl.RolloutDataModule(partial(Team, Match, 5)).spaces)
    large.load_weights(path)
    assert same_weights(large.actors, small.actors)
    with pytest.raises(lrl.UsageError, match="shared parameters and no agent ids"):
        built(lrl.MAPPO(agent_ids=True), Team).policy()({"robot_7": [0, 0]})


def test_a_policy_is_frozen_deterministic_unless_asked_and_in_env_units():
    model = built(lrl.PPO(), Aim)
    policy, seen = model.policy(), [0.1, 0.2]
    action = policy(seen)
    next(model.actors.parameters()).data += 1
    assert Aim().action_space.contains(action) and np.array_equal(policy(seen), action)
    assert len({policy(seen, deterministic=False).tobytes() for _ in range(9)}) > 1


@pytest.mark.parametrize("algorithm", [lrl.PPO, lrl.DQN, lrl.DDPG])
def test_a_policy_obeys_the_mask_that_it_is_given(algorithm):
    policy = built(algorithm(), OneLegal).policy()
    for deterministic in (True, False):
        assert policy([0.5], action_mask=np.arange(1400) == 77, deterministic=deterministic) == 77


def test_the_normaliser_is_saved_and_evaluation_never_updates_it(tmp_path):
    model, env = lrl.PPO(rollout_steps=32, lr=2e-3, initial_std=0.3), partial(Aim, offset=1000)
    assert score(model, env, 2000, {"default_root_dir": tmp_path / "run"}) > -0.1
    assert model.actors[0].encoder.moments.count == model.frames
    seen = [1000.3, 999.6]
    assert np.array_equal(lrl.load_policy(tmp_path / "run/checkpoints/last.ckpt")(seen), model.policy()(seen))


class Noisy(lrl.Network):
    def build(self, input_size):
        return nn.Sequential(nn.Linear(input_size, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))


@pytest.mark.parametrize("algorithm", [lrl.PPO, lrl.DDPG])
def test_train_mode_never_leaks_into_acting(algorithm):
    model = algorithm(Noisy(), Noisy(), rollout_steps=64)
    trainer().fit(model, lrl.RolloutDataModule(Aim, num_envs=1, total_frames=128, seed=0))
    assert model.actors[0].tower.body[1].num_batches_tracked == model.updates
    policy = model.train().policy()
    assert np.array_equal(policy([0.1, 0.2]), policy([0.1, 0.2]))
    if algorithm is lrl.DDPG:
        assert torch.equal(
            model.targets["actors"].copy[0].body[1].running_mean, model.actors[0].tower.body[1].running_mean
        )


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ou", 0.85)])
def test_noise_is_independent_per_env_and_scaled_to_each_range(noise, correlation):
    model = lrl.DDPG(noise=noise, noise_std=0.1).build(lrl.RolloutDataModule(Aim).spaces)
    model.actors[0].tower.head.weight.data.zero_()
    actions = collector(partial(Aim, length=10**6), steps=2500, actor=lambda group: model.actors[0]).collect()["action"]
    given = model.spaces.groups[0].action.to_env(actions.numpy())
    np.testing.assert_allclose(given.mean((0, 1)), [4, -0.05], rtol=0.02)
    np.testing.assert_allclose(given.std((0, 1)), [0.2, 0.005], rtol=0.1)
    assert abs(np.corrcoef(given[0, :, 0], given[1, :, 0])[0, 1]) < 0.15
    assert np.corrcoef(given[0, 1:, 0], given[0, :-1, 0])[0, 1] == pytest.approx(correlation, abs=0.06)


def test_epsilon_falls_to_its_floor():
    assert [Epsilon(1.0, 0.2, "linear")(progress) for progress in (0, 0.5, 3)] == pytest.approx([1, 0.6, 0.2])
    assert [Epsilon(1.0, 0.01, "exponential")(progress) for progress in (0, 0.5, 3)] == pytest.approx([1, 0.1, 0.01])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: policy([1, 2, 3]), r"has shape \(3,\)"),
        (lambda policy: policy([np.nan, 0]), "NaN"),
        (lambda policy: policy([0, 0], action_mask=[1]), "has 1 flags"),
        (lambda policy: policy.reset(target_return=1), "takes no 'target_return'"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(lrl.UsageError, match=message):
        call(built(lrl.PPO(), Recall).policy())


def saved_policy():
    model = lrl.PPO(lrl.MLP([8], "relu")).build(lrl.RolloutDataModule("Pendulum-v1").spaces)
    return {"state_dict": model.state_dict(), "lightning_rl": model.description()}


def test_the_short_cut_to_a_policy_is_not_taken_once_its_checkpoint_is_edited_or_from_another_release(monkeypatch):
    checkpoint = saved_policy()
    assert rebuild_policy(checkpoint) is not None
    checkpoint["lightning_rl"]["model"]["init_args"]["actor"]["init_args"]["activation"] = "tanh"
    torch.save(checkpoint, "edited.ckpt")
    assert any(isinstance(layer, torch.nn.Tanh) for layer in lrl.load_policy("edited.ckpt").actors.modules())
    checkpoint = saved_policy()
    monkeypatch.setattr(lrl, "__version__", "99")
    assert rebuild_policy(checkpoint) is None


def test_the_short_cut_builds_no_large_network_and_nothing_but_networks(monkeypatch):
    built, checkpoint = [], saved_policy()
    (network, *_), _ = checkpoint["lightning_rl"]["actors"]["each"][0]["made_with"]
    network["init_args"]["hidden_sizes"] = [5000, 5000]
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda layer: built.append(layer.weight.numel()))
    assert rebuild_policy(checkpoint) is None and built == [3 * 5000]
    monkeypatch.setattr(lrl.RolloutDataModule, "__init__", lambda self: built.append(self))
    network |= {"class_path": "lightning_rl.RolloutDataModule", "init_args": {}}
    assert rebuild_policy(checkpoint) is None and len(built) == 1
