"""The hyperparameters carry over, and training goes on from where the saved model was."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import lightning_rl as lrl
from lightning_rl.arguments import from_plain
from tests import runs
from tests.conversion.sb3_files import (
    MODULES,
    VECTOR,
    Attributes,
    Normalizer,
    Peer,
    Task,
    TrainFreq,
    Unit,
    constant,
    linear,
    observations,
)

pytestmark = pytest.mark.filterwarnings("ignore:model.zip")

ON_POLICY = {"rollout_steps": 8, "gae_lambda": 0.8, "entropy_weight": 0.01, "critic_weight": 0.7, "max_grad_norm": 0.9}
REPLAY = {"replay_size": 300, "batch_size": 8, "updates_per_frame": 0.5, "n_steps": 1}
SIGMA = np.array([0.3, 0.3])
HER = {"__module__": "stable_baselines3.her.her_replay_buffer"}


def arguments_of(peer):
    report = lrl.convert(peer.save())
    return report["model"]["init_args"], " ".join(report["notes"])


@pytest.mark.parametrize(
    ("algorithm", "saved", "expected"),
    [
        ("PPO", {}, ON_POLICY | {"batch_size": 4, "update_epochs": 2, "clip_range": 0.3, "value_clip_range": None}),
        ("PPO", {"target_kl": 0.02, "clip_range_vf": linear(4.0)}, {"target_kl": 0.03, "value_clip_range": 4}),
        ("PPO", {"batch_size": 64, "max_grad_norm": math.inf}, {"batch_size": 16, "max_grad_norm": None}),
        ("PPO", {"gamma": np.float32(0.5), "n_steps": np.int64(6)}, {"gamma": 0.5, "rollout_steps": 6}),
        ("A2C", {}, ON_POLICY | {"batch_size": 16, "update_epochs": 1, "normalize_advantages": False}),
        ("SAC", {}, REPLAY | {"tau": 0.02, "temperature": math.exp(-3), "target_entropy": -1.5}),
        ("SAC", {"tau": 0.19, "target_update_interval": 2, "n_steps": 3}, {"tau": 0.1, "n_steps": 3}),
        ("SAC", {"replay_buffer_class": HER, "replay_buffer_kwargs": {"n_sampled_goal": 2}}, {"hindsight_goals": 2}),
        ("SAC", {"train_freq": TrainFreq(4, Unit.STEP), "gradient_steps": -1}, {"updates_per_frame": 1}),
        ("SAC", {"train_freq": -1, "n_episodes_rollout": 1, "gradient_steps": -1}, {"updates_per_frame": 1}),
        ("TD3", {}, REPLAY | {"actor_interval": 3, "target_noise_std": 0.15, "target_noise_clip": 0.4, "noise_std": 0}),
        # An episode has 1600 / 40 frames.
        (
            "TD3",
            {"train_freq": TrainFreq(2, Unit.EPISODE), "_episode_num": 40, "gradient_steps": 20},
            {"updates_per_frame": 0.25},
        ),
        ("DDPG", {"action_noise": Attributes(_base_noise=Attributes(_sigma=SIGMA))}, {"noise_std": 0.3}),
        # The variance v that stays as it is has v = 0.8^2 v + 0.3^2 * 0.25.
        (
            "DDPG",
            {"action_noise": Attributes(_sigma=SIGMA, _theta=0.8, _dt=0.25)},
            {"noise": "ou", "ou_theta": 0.2, "noise_std": 0.25},
        ),
        ("DQN", {}, REPLAY | {"target_interval": 20, "double": False, "max_grad_norm": 7, "epsilon_start": 0.02}),
        ("DQN", {"train_freq": TrainFreq(64, Unit.STEP), "gradient_steps": 32}, {"target_interval": 32}),
        ("DQN", {"tau": 0.19, "target_update_interval": 4}, {"tau": 0.1}),
    ],
)
def test_settings_get_our_names_and_units(algorithm, saved, expected):
    arguments, _ = arguments_of(Peer(algorithm, data=saved))
    expected = {"gamma": 0.9, "schedule": "constant"} | expected
    assert {name: arguments[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rate", "remaining", "last", "expected", "is_noted"),
    [
        (4e-3, 0.0, 4e-3, (4e-3, "constant"), False),
        (constant(4e-3), 0.0, 4e-3, (4e-3, "constant"), False),
        (linear(4e-3), -0.25, -1e-3, (4e-3, "linear"), False),
        (linear(4e-3), 0.0, 0.0, (4e-3, "linear"), False),
        (lambda remaining: 0.5**remaining / 1000, 0.0, 1e-3, (1e-3, "constant"), True),
        (linear(4e-3), 0.5, np.float64(2e-3), (3e-4, "constant"), True),
    ],
)
def test_a_schedule_is_known_by_the_last_rate(rate, remaining, last, expected, is_noted):
    peer = Peer(data={"learning_rate": rate, "_current_progress_remaining": remaining})
    peer.last_rate = last
    arguments, notes = arguments_of(peer)
    assert (arguments["lr"], arguments["schedule"]) == expected
    assert ("learning_rate is a function" in notes) == is_noted


def test_a_fixed_temperature_stays_fixed():
    peer = Peer("SAC", data={"ent_coef": 0.25})
    peer.variables = {"ent_coef_tensor": torch.tensor(0.25)}
    arguments, _ = arguments_of(peer)
    assert (arguments["temperature"], arguments["learn_temperature"]) == (0.25, False)


def test_what_has_no_counterpart_is_named():
    unknown = {"action_noise": Attributes(colour="pink")}
    _, notes = arguments_of(Peer("TD3", data=unknown, optimizer_class=torch.optim.RMSprop, n_critics=5))
    assert all(words in notes for words in ("RMSprop", "action_noise", "5 critics"))


def test_wide_action_bounds_slow_the_actor_alone():
    arguments, _ = arguments_of(Peer(action=spaces.Box(-100, 300, (1,))))
    assert (arguments["lr"], arguments["critic_lr"]) == pytest.approx((4e-6, 2e-4))


def test_the_counts_and_the_last_returns_are_reported():
    report = lrl.convert(Peer().save())
    # Each of its 50 passes over 16 frames had four minibatches.
    assert (report["frames"], report["updates"], report["training_return"]) == (1600, 200, 2.5)


def started(report, way):
    if way == "load_model":
        return lrl.load_model(report["checkpoint"], compile=False)
    cls = getattr(lrl, report["model"]["class_path"].rpartition(".")[2])
    return cls(**from_plain(report["model"]["init_args"], "model") | {"initial_weights": report["checkpoint"]})


@pytest.mark.parametrize("way", ["load_model", "initial_weights"])
@pytest.mark.parametrize("algorithm", MODULES)
def test_training_starts_from_the_saved_actions_and_values(algorithm, way):
    peer, normalizer = Peer(algorithm), Normalizer()
    for moments in (normalizer.obs_rms, normalizer.ret_rms):
        moments.count = 1e9
    model = started(lrl.convert(peer.save(), peer.env, normalizer=normalizer.save()), way)
    raw = observations(VECTOR, 8)
    watch = runs.Watch(lambda trainer, model, batch: (model.policy()(raw), model.value_of(raw)))
    runs.fit(model, lrl.RolloutDataModule(peer.env, 2, 16, seed=0, eval_episodes=0), callbacks=[watch])
    actions, values = watch.seen[0]
    np.testing.assert_allclose(actions, peer.predict(normalizer(raw)), atol=1e-4)
    np.testing.assert_allclose(values, 4 * peer.value(normalizer(raw)), atol=1e-4)
    assert np.abs(model.value_of(raw) - values).max() > 1e-5


@pytest.mark.parametrize(("way", "updates"), [("load_model", 50), ("initial_weights", 50), ("initial_weights", 0)])
def test_a_trained_policy_fills_the_new_replay_itself(way, updates, monkeypatch):
    peer = Peer("DQN", data={"exploration_final_eps": 0.0, "_n_updates": updates})
    peer.parts["q_net.q_net"][-1].bias.data[2] = 100
    monkeypatch.setattr(Task, "actions", [])
    model = started(lrl.convert(peer.save(), peer.env), way)
    runs.fit(model, lrl.RolloutDataModule(peer.env, 2, 48, seed=0, eval_episodes=0))
    assert set(map(int, Task.actions)) == ({2} if updates else {0, 1, 2})


def test_the_actor_waits_for_the_critics_to_see_the_new_replay():
    peer = Peer("SAC")
    model = started(lrl.convert(peer.save(), peer.env), "initial_weights")
    runs.fit(model, lrl.RolloutDataModule(peer.env, 2, 16, seed=0, eval_episodes=0))
    seen = observations(VECTOR)
    assert model.updates > 0
    np.testing.assert_allclose(model.policy()(seen), peer.predict(seen), atol=1e-5)
