import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import LambdaCallback
from torchrl.envs import GymWrapper

import lightning_rl as lrl
from lightning_rl.envs.attributes import from_saved, to_saved
from tests import runs, toys
from tests.envs.helpers import opened, play


class Levels(gym.Env):
    """Shows the level at which its episode began, and pays the present one."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=7):
        self.length, self.level = length, 1

    def raise_level(self, by, times=1):
        self.level += by * times
        return self.level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.shown = 0, np.float32([self.level])
        return self.shown, {}

    def step(self, action):
        self.steps += 1
        return self.shown, float(self.level), self.steps == self.length, False, {}


def wrapped(**kwargs):
    return gym.wrappers.TimeLimit(gym.wrappers.OrderEnforcing(Levels(**kwargs)), 50)


class Squad(toys.Team):
    def __init__(self, length):
        super().__init__(Levels, length=length)

    level = property(lambda self: self.envs["robot_0"].level, lambda self, level: self._set(level))

    def _set(self, level):
        for env in self.envs.values():
            env.level = level

    def raise_level(self, by, times=1):
        self.level += by * times
        return self.level


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"),
    [
        *((wrapped, {"stepping": stepping}) for stepping in ("sync", "threads", "subprocess")),
        (wrapped, {"num_workers": 2}),
        (lambda length: gym.vector.SyncVectorEnv([partial(wrapped, length=length)] * 2), {}),
        (lambda length: GymWrapper(wrapped(length=length)), {}),
        (Squad, {}),
    ],
    ids=["sync", "threads", "subprocess", "actor processes", "vector", "torchrl", "pettingzoo"],
)
def test_a_callback_reaches_the_training_envs_and_no_others(env, options):
    data, seen = runs.data(env, **options), []
    data.set_attr("level", [2, 3])

    def teach():
        seen.extend([data.get_attr("level"), data.call("raise_level", 2, times=5)])
        with pytest.raises(lrl.UsageError, match="has no attribute 'levle'"):
            data.get_attr("levle")
        data.set_attr("level", 20)

    model = runs.replaying(lrl.MADDPG if env is Squad else lrl.DDPG)
    metrics = runs.fit(model, data, callbacks=[runs.At(0, 0, teach)]).callback_metrics
    assert seen == [(2, 3), (12, 13)]
    assert (metrics["train/return"], metrics["eval/return"]) == (140, 7)


def test_the_evaluation_envs_are_reached_when_asked():
    data = runs.data(wrapped)
    data.evaluation_envs.set_attr("level", 4)
    teach = runs.At(2, 0, lambda: data.evaluation_envs.call("raise_level", 1))
    watch = runs.Watch(lambda trainer, *_: trainer.callback_metrics.get("eval/return"))
    metrics = runs.fit(runs.ppo(), data, callbacks=[teach, watch]).callback_metrics
    assert (watch.seen[-1], metrics["eval/return"], metrics["train/return"]) == (28, 35, 7)
    assert data.get_attr("level") == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("stepping", ["sync", "subprocess"])
def test_values_that_were_set_in_mid_episode_resume_exactly(stepping):
    def fit(model, *callbacks, **options):
        data = runs.data(wrapped, stepping=stepping)
        data.evaluation_envs.set_attr("level", 2)
        lessons = [
            runs.At(0, 8, lambda: data.set_attr("level", [3, 4])),  # The running episodes began at step 7 of 12.
            runs.At(0, 9, lambda: data.evaluation_envs.set_attr("level", 5)),
        ]
        return runs.fit(model, data, callbacks=[*lessons, *callbacks], **options).callback_metrics

    fit(whole := runs.ppo())
    with pytest.raises(runs.CrashError):
        fit(runs.ppo(), runs.At(1, 0, runs.crash), root="run")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The episodes in progress")
        metrics = fit(resumed := runs.ppo(), root="run", ckpt_path=runs.LAST)
    assert toys.same_weights(whole, resumed)
    assert (metrics["train/return"], metrics["eval/return"]) == (24.5, 35)


@pytest.mark.parametrize("value", [50, np.array([50.0])])
def test_a_value_that_the_env_has_changed_since_is_not_set_again_on_a_resume(value):
    class Draining(Levels):
        def step(self, action):
            self.level = np.sum(self.level) - 1
            return super().step(action)

        def reset(self, **kwargs):
            self.level = 9
            return super().reset(**kwargs)

    data = runs.data(Draining, total_frames=24)
    runs.fit(runs.ppo(), data, root="run", callbacks=[runs.At(0, 4, lambda: data.set_attr("level", value))])
    runs.fit(runs.ppo(), again := runs.data(Draining, total_frames=24), root="run", ckpt_path=runs.LAST)
    assert again.get_attr("level") == data.get_attr("level") != (50, 50)


def test_values_outlast_a_resume_with_other_envs_and_calls_do_not():
    data = runs.data(wrapped, total_frames=24)
    lessons = [runs.At(0, 0, lambda: data.set_attr("level", 3)), runs.At(0, 1, lambda: data.call("raise_level", 9))]
    runs.fit(runs.ppo(), data, root="run", callbacks=lessons)
    with pytest.warns(UserWarning, match="start afresh"):
        runs.fit(runs.ppo(), data := runs.data(wrapped, num_envs=3), root="run", ckpt_path=runs.LAST)
    assert data.get_attr("level") == (3, 3, 3)


def test_a_value_that_is_set_between_two_fits_holds():
    data, model = runs.data(wrapped, total_frames=24), runs.ppo()
    data.set_attr("level", 2)
    fitter = runs.fit(model, data)
    data.set_attr("level", 6)
    data.total_frames = 72
    fitter.fit(model, data)
    assert fitter.callback_metrics["train/return"] == 42


def test_a_federation_reaches_every_client():
    data = lrl.FederatedDataModule([wrapped] * 2, num_envs=2, total_frames=32, seed=0, eval_episodes=1)
    data.set_attr("level", 2)
    data.clients[1].set_attr("level", 3)
    runs.fit(lrl.Federated(runs.ppo()), data, root="run")
    data = lrl.FederatedDataModule([wrapped] * 2, num_envs=2, total_frames=64, seed=0, eval_episodes=1)
    runs.fit(lrl.Federated(runs.ppo()), data, root="run", ckpt_path=runs.LAST)
    assert data.get_attr("level") == (2, 2, 3, 3)


def test_a_wrapped_pettingzoo_env_gets_the_value_itself():
    with opened("mpe2/simple_spread_v4") as envs:
        envs.attributes.set_attr("max_cycles", [2, 3])
        assert play(envs, 3)["done",][..., 0].tolist() == [[0, 0], [1, 0], [0, 1]]


def test_mistakes_are_named():
    data = runs.data(wrapped)
    assert data.get_attr("level") == (1, 1)
    with pytest.raises(lrl.UsageError, match="no training envs until a run has started"):
        data.call("raise_level", 1)
    with pytest.warns(UserWarning, match="A checkpoint cannot hold this value of 'levle'"):
        data.set_attr("levle", len)
    data.set_attr("level", (1, 2, 3))
    with (
        pytest.warns(UserWarning, match="no attribute 'levle'. Did you mean 'level'"),
        pytest.raises(lrl.UsageError, match=r"'level' has 3 for 2 envs.*\[value\]"),
    ):
        runs.fit(runs.ppo(), data)
    with opened("CartPole-v1", stepping="envpool") as envs, pytest.raises(lrl.UsageError, match="one by one"):
        envs.attributes.set_attr("gravity", [1.0])


@pytest.mark.parametrize(
    "value", [3, (1, 2.5), {"a": [np.int64(1)]}, np.arange(20_000.0), np.uint8([1]), torch.ones(2), None]
)
def test_a_saved_value_keeps_its_type(value):
    torch.save(to_saved(value), "value.pt")
    assert repr(from_saved(torch.load("value.pt", weights_only=True))) == repr(value)


class Guarded(toys.Counting):
    api_token = "the-first-token"


@pytest.mark.parametrize("during_the_run", [False, True])
def test_a_secret_that_was_set_is_in_no_checkpoint(during_the_run):
    data = lrl.RolloutDataModule(Guarded, 2, 32, seed=0, eval_episodes=1)
    set_secret = lambda *_: data.set_attr("api_token", "the-second-token")  # noqa: E731
    with pytest.warns(UserWarning, match="cannot hold this value of 'api_token'"):
        if not during_the_run:
            set_secret()
        callbacks = [LambdaCallback(on_train_start=set_secret)] if during_the_run else []
        L.Trainer(logger=False, callbacks=callbacks).fit(runs.ppo(), data)
    files = list(Path().rglob("*.ckpt"))
    assert files
    assert not any(b"-token" in file.read_bytes() for file in files)
