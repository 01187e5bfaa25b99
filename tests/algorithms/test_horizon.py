"""The defaults that follow from an env's step limit."""

import gymnasium as gym
import pytest

import lightning_rl as lrl
from lightning_rl.algorithms.horizon import discount_for
from tests.toys import trainer

LAST = "run/checkpoints/last.ckpt"
REPLAY = {"prefill_frames": 16, "batch_size": 8}
TEAMS = {lrl.MAPPO: {"rollout_steps": 4, "batch_size": 8, "update_epochs": 1}, lrl.MADDPG: REPLAY, lrl.QMIX: REPLAY}


def spread(steps, frames=32):
    sizes = {"total_frames": frames, "frames_per_epoch": 32, "num_envs": 2, "eval_episodes": 0}
    return lrl.RolloutDataModule("mpe2/simple_spread_v4", env_kwargs={"max_cycles": steps}, seed=0, **sizes)


def fit(model, data, ckpt_path=None, **arguments):
    trainer(**arguments).fit(model, data, ckpt_path=ckpt_path)
    return model


@pytest.mark.parametrize("limit, gamma", [(1, 0.9), (25, 0.9), (50, 0.95), (200, 0.9875), (1000, 0.99), (None, 0.99)])
def test_by_hand(limit, gamma):
    assert discount_for(limit, 0.9, 0.99) == gamma


@pytest.mark.parametrize("algorithm", TEAMS)
def test_a_teams_discount_follows_the_step_limit_and_stays_with_its_weights(algorithm):
    model = fit(algorithm(**TEAMS[algorithm]), spread(50), default_root_dir="run")
    assert model.gamma == lrl.load_model(LAST).gamma == 0.95
    assert not model.off_policy or model.experience.settings.window.gamma == 0.95
    assert fit(algorithm(**TEAMS[algorithm]), spread(50, 64), LAST).gamma == 0.95
    assert fit(algorithm(initial_weights=LAST, **TEAMS[algorithm]), spread(25)).gamma == 0.95
    assert fit(algorithm(initial_weights=LAST, gamma=None, **TEAMS[algorithm]), spread(25)).gamma == 0.95


def test_the_limit_counts_frames():
    data = lrl.RolloutDataModule("mpe2/simple_spread_v4", env_kwargs={"max_cycles": 41}, action_repeat=4)
    assert data.step_limit == 11


def test_a_client_with_no_limit_has_the_longest():
    envs = [lambda: gym.make("Pendulum-v1", max_episode_steps=8), lambda: gym.make("Pendulum-v1").unwrapped]
    data = lrl.FederatedDataModule(envs, total_frames=32, eval_episodes=0)
    assert fit(lrl.Federated(lrl.DDPG(gamma=None, **REPLAY), 4), data).server.gamma == 0.99


def test_a_discount_that_is_given_or_assigned_stays():
    assert fit(lrl.QMIX(gamma=0.99, **REPLAY), spread(25)).gamma == 0.99
    model = lrl.QMIX(**REPLAY)
    model.gamma = 0.5
    assert fit(model, spread(25)).gamma == 0.5


def test_a_subclass_that_names_no_discount_keeps_the_one_that_it_found():
    class Narrow(lrl.QMIX):
        def __init__(self):
            super().__init__(**REPLAY)

    fit(Narrow(), spread(50), default_root_dir="run")
    assert Narrow.load_from_checkpoint(LAST).gamma == 0.95


@pytest.mark.parametrize("steps, gamma, n_steps", [(200, 0.99, 1), (499, 0.995, 1), (500, 0.995, 3), (5000, 0.995, 3)])
def test_sac_looks_further_in_long_episodes(steps, gamma, n_steps):
    data = lrl.RolloutDataModule("Pendulum-v1", total_frames=32, eval_episodes=0, max_episode_steps=steps)
    window = fit(lrl.SAC(**REPLAY), data).experience.settings.window
    assert (window.gamma, window.n_steps) == (gamma, n_steps)


def test_a_federations_server_and_clients_have_the_same_and_the_users_algorithm_is_left_open():
    given = lrl.SAC(**REPLAY)
    sizes = {"total_frames": 32, "frames_per_epoch": 32, "eval_episodes": 0, "max_episode_steps": 1000}
    data = lrl.FederatedDataModule("Pendulum-v1", [{}, {}], **sizes)
    model = fit(lrl.Federated(given, 4), data, default_root_dir="run")
    for each in (model.server, model.clients[1].model, lrl.load_model(LAST).server):
        assert (each.gamma, each.n_steps) == (0.995, 3)
    assert given.arguments["gamma"] is None
