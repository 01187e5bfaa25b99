"""Runs that are made to fail say why, and good runs say nothing."""

import ast
import logging
import re
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.tuner import Tuner

import lightning_rl as lrl
from lightning_rl.training import causes
from lightning_rl.training.diagnosis import Diagnosis, verdict_of
from tests import cases, runs, toys
from tests.cli.conftest import command  # noqa: F401
from tests.envs.games import Duel
from tests.plants import Heater
from tests.processes import on_ranks
from tests.sweeps.dial import TINY

pytestmark = pytest.mark.slow
NET = lrl.MLP([16])


class Cue(gym.Env):
    """Pays `scale * (right + noise + shift)`, where `right` says whether the action was the one shown."""

    observation_space = spaces.Box(0, 1, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, pay=1.0, noise=0.0, scale=1.0, shift=0.0, length=4):
        self.pay, self.noise, self.scale, self.shift, self.length = pay, noise, scale, shift, length

    def _show(self):
        self.cue = self.np_random.integers(3)
        return np.eye(3, dtype=np.float32)[self.cue]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        right = float(action == self.cue)
        reward = self.scale * (self.pay * right + self.noise * self.np_random.uniform(-1, 1) + self.shift)
        self.steps += 1
        return self._show(), reward, False, self.steps == self.length, {"right": right}


class Fuel(toys.Aim):
    """Charges for every push, and pays for nothing that the policy finds."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        low, high = self.action_space.low, self.action_space.high
        return observation, -float(np.square(2 * (action - low) / (high - low) - 1).sum()), *rest


def ppo(algorithm=lrl.PPO, **arguments):
    """With `data()`: 128 updates, which are enough to learn `Cue`."""
    quick = {"lr": 0.02, "gamma": 0.5, "rollout_steps": 16, "batch_size": 32, "update_epochs": 4, "compile": False}
    return algorithm(NET, NET, **quick | arguments)


def dqn(**arguments):
    quick = {"lr": 0.02, "gamma": 0.5, "batch_size": 32, "updates_per_frame": 0.25, "prefill_frames": 256}
    return lrl.DQN(NET, **quick | {"compile": False} | arguments)


def data(env=Cue, **arguments):
    return lrl.RolloutDataModule(
        env, **{"num_envs": 4, "total_frames": 1024, "frames_per_epoch": 128, "seed": 0} | arguments
    )


def cue(**arguments):
    return partial(Cue, **arguments)


def said(model, module=None, **arguments):
    return verdict_of(runs.fit(model, module or data(), **arguments))


def advice(verdict):
    """Return the arguments that a verdict names."""
    return {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=('\w+'|[\d.e-]*\d)", verdict)}


def demonstrations(expert=True, pay=1.0):
    rng = np.random.default_rng(0)
    cues = rng.integers(3, size=(60, 5))
    actions = cues[:, :4] if expert else rng.integers(3, size=(60, 4))
    return [
        {"observations": np.eye(3, dtype=np.float32)[seen], "actions": taken, "rewards": pay * (taken == seen[:4])}
        for seen, taken in zip(cues, actions, strict=True)
    ]


# The causes.


@pytest.mark.parametrize("shift", [0, -7])
def test_no_reward_was_ever_seen(shift):
    verdict = said(ppo(), data(cue(pay=0, shift=shift)))
    assert f"no reward was ever seen: every episode in training paid {4 * shift}." in verdict
    assert advice(verdict) == {"entropy_weight": 0.05} and verdict.count("\n") == 1


@pytest.mark.parametrize("scale", [1, 1000])
def test_values_outgrew_any_possible_return(scale):
    settings, env = {"gamma": 1.0, "tau": 1.0, "lr": 0.1}, cue(pay=0, noise=0.5, shift=0.5, scale=scale)
    verdict = said(dqn(**settings | {"lr": 0.1 * scale**0.5}), data(env))
    low, high = re.search(r"values outgrew any possible return: .* allow (\S+) to (\S+)\.", verdict).groups()
    assert [float(low), float(high.replace(",", ""))] == pytest.approx([0, 4 * scale], abs=0.05 * scale)
    assert advice(verdict).keys() == {"gamma", "lr"}
    if scale == 1:
        assert "outgrew" not in said(dqn(**settings | advice(verdict)), data(env))


def test_the_policy_stopped_exploring():
    verdict = said(ppo(lr=2e-3, initial_std=1e-3), data(toys.Aim))
    assert "the policy stopped exploring: train/entropy is" in verdict
    assert advice(verdict) == {"initial_std": 1, "entropy_weight": 0.05, "lr": 2e-4}
    assert said(ppo(lr=2e-3, initial_std=1), data(toys.Aim)) is None


def test_a_policy_that_settles_for_doing_nothing_has_not_learned_though_its_training_return_rose():
    logger = runs.ListLogger()
    verdict = said(ppo(), data(Fuel), logger=logger)
    first, *_, last = logger.curve("train/return").values()
    assert last > first / 2
    assert "in the middle of their bounds earn" in verdict and "the policy stopped exploring" in verdict


def test_the_run_was_too_short_and_the_advice_mends_it():
    verdict = said(ppo(lr=0.005), data(total_frames=128))
    assert "the run was too short: it made 16 updates on 128 frames" in verdict
    assert said(ppo(lr=0.005), data(**advice(verdict))) is None


@pytest.mark.parametrize(
    ("limits", "longer"), [({"max_steps": 2}, {"max_steps": 20}), ({"max_epochs": 1}, {"max_epochs": 10})]
)
def test_the_advice_names_the_limit_that_ended_the_run(limits, longer):
    assert advice(said(ppo(lr=1e-9), data(seed=1), **limits)) == longer


class Ruin(runs.Watch):
    """Has the policy forget everything, from a frame on."""

    def __init__(self, frame):
        super().__init__(lambda trainer, model, batch: model.frames >= frame and self.ruin(model))

    @torch.no_grad()
    def ruin(self, model):
        for weights in model.actors.parameters():
            weights.zero_()


@pytest.mark.parametrize("eval_episodes", [0, 10])
def test_a_run_that_learns_and_collapses(eval_episodes):
    verdict = said(ppo(), data(eval_episodes=eval_episodes), callbacks=[Ruin(768)])
    assert float(re.search(r"too large, as it reached (\S+) and lost it", verdict)[1]) > 3.5
    assert advice(verdict) == {"lr": 0.002}


@pytest.mark.parametrize("name", [name for name in cases.ALGORITHMS if name != "Federated"])
def test_the_advice_names_arguments_that_the_algorithm_takes_and_uses(name):
    model, fitter = cases.train(cases.ALGORITHMS[name])
    exploring = causes.to_explore(model) if model.run.num_envs else {}
    imitates = name == "Distill"  # It learns no values, and has no need to explore.
    bounding = causes.to_bound_values(model) if model.off_policy and not imitates else {}
    changes = exploring | causes.to_steady(model) | bounding
    assert "lr" in changes and bool(exploring) == (bool(model.run.num_envs) and not imitates)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        type(model)(**model.arguments | changes).build(fitter.datamodule.spaces)
    assert not [each for each in caught if any(f"'s {name} does nothing" in str(each.message) for name in changes)]


@pytest.mark.parametrize(
    ("model", "env", "sign"),
    [
        (partial(runs.replaying, lrl.DQN, epsilon_start=0.0, epsilon_end=0.0), cases.MATCH, "epsilon is 0"),
        (partial(runs.replaying, lrl.TD3, noise_std=0.0), cases.AIM, "noise_std is 0"),
        (partial(runs.ppo, initial_std=0.01), cases.AIM, "train/entropy is -6.4"),
        (partial(runs.replaying, lrl.SAC), cases.AIM, None),
        (partial(runs.replaying, lrl.DQN), cases.MATCH, None),
    ],
)
def test_each_way_to_explore_has_its_sign(model, env, sign):
    fitter = runs.fit(model := model(), runs.data(env))
    latest = {name: value.item() for name, value in fitter.callback_metrics.items()}
    assert causes.stopped_exploring(model, latest) == (sign and f"the policy stopped exploring: {sign}")


# Good runs, and their failing twins.


GOOD = {
    "plain": {},
    "other units": {"env": cue(scale=1e-4, shift=3)},
    "one evaluation": {"frames_per_epoch": 1024},
    "no evaluation": {"eval_episodes": 0},
    "endless episodes": {"env": cue(length=None), "eval_episodes": 0},
    "another evaluation env": {"eval_env_kwargs": {"shift": -9}},
    "a negated reward": {"reward_scale": -1},
    "continuous actions": {"env": toys.Aim, "frames_per_epoch": 1024},
}


@pytest.mark.parametrize("name", GOOD)
def test_a_good_run_is_quiet_and_one_that_cannot_move_is_not(name, caplog):
    assert said(ppo(), data(**GOOD[name])) is None and not caplog.messages
    verdict = said(ppo(lr=1e-9, update_epochs=1, batch_size=8), data(**GOOD[name]))
    assert "too short" in verdict and caplog.record_tuples == [("lightning_rl", logging.WARNING, verdict)]


def test_a_gain_under_much_noise_is_found():
    assert said(ppo(), data(cue(noise=3), total_frames=2048)) is None


def test_a_good_run_with_a_replay_is_quiet():
    assert said(dqn()) is None


def test_one_instance_of_an_env_plays_no_baseline(monkeypatch):
    monkeypatch.setattr(Diagnosis, "_play", None)
    model = ppo(lr=1e-9, batch_size=16)
    assert "train/return went from" in said(model, data(Cue(pay=0), num_envs=1, total_frames=512))
    assert model.updates >= 100


def test_good_weights_need_not_improve_but_must_be_kept():
    runs.fit(ppo(), data(), root="run")
    for eval_episodes in (0, 10):
        assert said(ppo(initial_weights="run", lr=1e-9), data(eval_episodes=eval_episodes)) is None
    assert "no better" in said(ppo(initial_weights="run"), data(eval_episodes=0), callbacks=[Ruin(512)])


def test_a_gain_in_the_best_metric_is_enough():
    unpaid = {"eval_env_kwargs": {"pay": 0}, "info_keys": ["right:mean"]}
    assert "random actions earn 0" in said(ppo(), data(**unpaid))
    assert said(ppo(), data(best_metric="right_mean", **unpaid)) is None


def test_a_return_may_fall_under_a_cost_limit():
    assert said(ppo(lr=1e-9), data(Heater)) is not None
    assert said(ppo(lr=1e-9, cost_limit=0.6), data(Heater, cost="watts")) is None


def test_a_team_is_judged_by_its_mean_return():
    team = partial(toys.Team, Cue)
    assert said(ppo(lrl.MAPPO), data(team)) is None
    assert "too short" in said(ppo(lrl.MAPPO, lr=1e-9), data(team))


@pytest.mark.filterwarnings("ignore:The rewards of")
@pytest.mark.parametrize("roles", [{}, {"teams": {"red": "red_*", "blue": "blue_*"}}])
def test_a_zero_sum_game_is_not_judged_by_its_own_returns(roles):
    assert said(ppo(lrl.MAPPO, share_parameters=False), data(partial(Duel, 1, 1), **roles)) is None


def test_self_play_is_judged_against_fixed_agents():
    def duel():
        return data(partial(Duel, 1, 1, 4), eval_fixed_agents={"*": "random"}, eval_episodes=30)

    assert said(ppo(lrl.MAPPO, share_parameters=False), duel()) is None
    assert "random actions earn" in said(ppo(lrl.MAPPO, lr=1e-9), duel())


def test_a_federation_is_judged_by_its_logged_means():
    def federate(model, **arguments):
        sizes = {"num_envs": 4, "total_frames": 512, "frames_per_epoch": 256, "seed": 0}
        clients = lrl.FederatedDataModule(cue(**arguments), [{"shift": 0}, {"shift": 5}], **sizes)
        return said(lrl.Federated(model, merge_interval=8), clients, log_every_n_steps=1)

    assert federate(ppo()) is None
    assert "no reward was ever seen" in (verdict := federate(ppo(), pay=0)) and "entropy_weight" in advice(verdict)


@pytest.mark.parametrize("env", [Cue, None])
def test_imitation_is_judged_by_its_return_or_else_by_its_loss(env):
    def clone(lr):
        log = lrl.TrajectoryDataModule(demonstrations(), env, seed=0, updates_per_epoch=25)
        return said(lrl.BC(NET, lr=lr, compile=False), log, max_steps=100)

    assert clone(0.05) is None
    assert ("random actions earn" if env else "loss/total went from") in clone(1e-9)


@pytest.mark.filterwarnings("ignore:DQN is known to diverge")
def test_with_no_env_only_values_that_diverge_are_told_of():
    def learn(**arguments):
        log = lrl.TrajectoryDataModule(demonstrations(expert=False), seed=0, updates_per_epoch=50)
        return said(lrl.DQN(NET, lr=0.05, tau=1.0, compile=False, **arguments), log, max_steps=100)

    assert learn(gamma=0.5) is None
    assert re.search(r"values outgrew any possible return.* 0 to 4\.\nTry IQL", learn(gamma=1.0))


# Stopping, resuming and ranks.


@pytest.mark.parametrize("arguments", [{"eval_episodes": 0}, {"env": cue(length=None), "eval_episodes": 0}, {}])
def test_a_resumed_run_has_the_verdict_of_an_unbroken_one(arguments, caplog):
    def fit(**more):
        return said(ppo(), data(**arguments), root="run", callbacks=[Ruin(640), *more.pop("stop", ())], **more)

    with pytest.raises(SystemExit):
        fit(stop=[runs.At(5, 3)])
    assert not caplog.messages
    resumed = fit(ckpt_path=runs.LAST)
    assert resumed is not None and resumed == fit(ckpt_path=runs.LAST) == fit()


def test_a_second_fit_on_the_same_trainer_judges_the_whole_run():
    model, fitter = ppo(lr=1e-9), toys.trainer()
    for frames in (256, 512):
        fitter.fit(model, data(total_frames=frames, eval_episodes=0))
    assert "64 updates on 512 frames" in verdict_of(fitter)


@pytest.mark.parametrize(("lr", "learned"), [(0.02, True), (1e-9, False)])
def test_a_checkpoint_with_no_record_is_judged_against_random_actions(lr, learned):
    runs.fit(ppo(lr=lr), data(), root="run")
    checkpoint = torch.load(runs.LAST)
    del checkpoint["lightning_rl"]["diagnosis"]
    torch.save(checkpoint, runs.LAST)
    assert (said(ppo(lr=lr), data(total_frames=1152), root="run", ckpt_path=runs.LAST) is None) == learned


def test_a_trial_of_the_code_or_of_learning_rates_says_nothing(caplog):
    assert said(ppo(), fast_dev_run=True) is None
    Tuner(toys.trainer(default_root_dir="tuned")).lr_find(ppo(), datamodule=data(), num_training=12)
    assert "lightning_rl" not in [record.name for record in caplog.records]


def test_judging_moves_no_random_stream_and_no_weight(monkeypatch):
    def outcome():
        fitter = runs.fit(model := ppo(lr=1e-9), data(toys.Aim))
        return verdict_of(fitter), model.state_dict() | {"next": torch.tensor([torch.rand(()), np.random.rand()])}

    verdict, judged = outcome()
    monkeypatch.setattr(Diagnosis, "_judge", lambda self: None)
    assert "middle of their bounds" in verdict and toys.same_weights(judged, outcome()[1])


def test_an_env_that_fails_under_a_baseline_does_not_fail_the_run():
    class Delicate(toys.Aim):
        def step(self, action):
            if self.length == 2 and action[0] > 5.5:
                raise OverflowError
            return super().step(action)

    assert said(ppo(lr=1e-9), data(Delicate, eval_env_kwargs={"length": 2})) is None


def on_a_rank():
    heard = []
    logging.getLogger("lightning_rl").addFilter(lambda record: heard.append(record.getMessage()))
    said(ppo(), data(cue(pay=0), total_frames=2048, frames_per_epoch=1024), devices=2)
    return heard


def test_one_rank_says_it():
    statuses, (first, second) = on_ranks(on_a_rank)
    assert statuses == [0, 0] and second == [] and len(first) == 1 and "random actions earn" in first[0]


# The command and sweeps.


def test_the_command_prints_it_and_reports_it(command, monkeypatch):  # noqa: F811
    monkeypatch.setattr(logging.getLogger("lightning_rl"), "propagate", False)  # As when nobody has set up logging.
    verdict = command.report("fit", "--config", "tiny.yaml")["not_learned"]
    assert command.err.count(verdict) == 1 and advice(verdict) == {"total_frames": 480}


def test_a_sweep_passes_it_on(caplog):
    (group,) = lrl.sweep(TINY, seeds=[1])["groups"]
    verdict = group["runs"][0]["not_learned"]
    assert "no reward was ever seen" in verdict
    assert f"PPO: 1 of 1 runs did not learn. Seed 1: {verdict}" in caplog.messages
