"""Hindsight in envs that do not say which goals end an episode, or whose reward reads `info`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torchrl.collectors import Collector

import lightning_rl as lrl
from lightning_rl.data.learner import Limits
from tests import runs, toys
from tests.algorithms.helpers import after, draw, sac

pytestmark = pytest.mark.filterwarnings("error:A step of", "error:The replay")


class Line(gym.Env):
    """Steps to the right whatever it does, 4 times, towards a goal 2 to 6 steps on. It has only `compute_reward`."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(achieved_goal=spaces.Box(0, 9, (1,)), desired_goal=spaces.Box(0, 9, (1,)))

    def __init__(self, ends=True, dense=False):
        self.ends, self.dense = ends, dense

    def compute_reward(self, achieved, desired, info):
        distance = np.abs(achieved - desired).sum(-1)
        return (distance < 0.5) - self.dense * distance

    def _show(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([self.goal])}

    def _info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = 0, self.np_random.integers(2, 7) + 0.1 * self.dense
        return self._show(), {}

    def step(self, action):
        self.place += 1
        seen, info = self._show(), self._info()
        reached = abs(self.place - self.goal) < 0.5
        return seen, self.compute_reward(*seen.values(), info), self.ends and reached, self.place == 4, info


def met(batch):
    return (batch["next", "observation", "achieved_goal"] - batch["observation", "desired_goal"]).abs() < 0.5


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("ends", [False, True])
def test_a_relabelled_success_ends_where_stored_successes_do(ends, dense):
    after(model := sac(), partial(Line, ends, dense))
    batch = draw(model)
    assert met(batch).float().mean() > 0.3
    assert torch.equal(batch["next", "discount"] == 0, met(batch) & ends)


def episodes_of(env):
    return toys.trainer().predict(lrl.PPO(), lrl.RolloutDataModule(env, eval_episodes=20, seed=1))


def test_a_log_shows_it_too():
    model, data = lrl.IQL(hindsight_goals=4), lrl.TrajectoryDataModule(episodes_of(Line), Line)
    batch = next(data.batches(model.build(data.spaces), max_steps=1))
    assert torch.equal(batch["next", "discount"] == 0, met(batch))


class Corridor(Line):
    """Goes left or right between 0 and 4."""

    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.choice(5, 2, replace=False)
        return self._show(), {}

    def step(self, action):
        self.place = np.clip(self.place + 2 * action - 1, 0, 4)
        return self._show(), float(self.place == self.goal), self.place == self.goal, False, {}


def test_no_value_is_learned_above_the_one_reward_that_an_episode_can_pay():
    model = lrl.DQN(lrl.MLP([32]), 1e-2, gamma=0.9, n_steps=1, tau=0.2, updates_per_frame=0.125, hindsight_goals=4)
    data = lrl.RolloutDataModule(Corridor, 8, 2400, 0, max_episode_steps=8, frames_per_epoch=2400)
    assert 0.8 < runs.fit(model, data).callback_metrics["train/q"] < 1.1


class Tolled(Line):
    """Each step also costs a tenth of its place, a hundredth from a nested array, and 5 at place 3."""

    def _info(self):
        costs = {"toll": self.place / 10, "wear": {"wheels": np.full(2, 0.005), "note": "worn"}}
        return costs | ({"fine": 5} if self.place == 3 else {})

    def compute_reward(self, achieved, desired, info):
        costs = info["toll"] + info["wear"]["wheels"].sum() + info.get("fine", 0)
        return super().compute_reward(achieved, desired, info) - costs


def check_tolls(batch):
    place = batch["next", "observation", "achieved_goal"]
    torch.testing.assert_close(batch["next", "reward"], met(batch).float() - place / 10 - 0.01 - 5 * (place == 3))
    assert torch.equal(batch["next", "discount"] == 0, met(batch))


def vector(mode):
    return VectorWrapper(SyncVectorEnv([Tolled] * 3, autoreset_mode=mode))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stepping": "subprocess"},
        {"collector": Collector},
        {"env": partial(vector, AutoresetMode.SAME_STEP)},
        {"env": partial(vector, AutoresetMode.NEXT_STEP)},
        {"env": Tolled(), "num_envs": 1},
    ],
    ids=["sync", "subprocess", "collector", "same step", "next step", "instance"],
)
def test_what_the_reward_reads_of_info_is_stored_for_it(options):
    data = after(model := sac(90), **{"env": Tolled} | options)
    check_tolls(draw(model))
    data.kept_open.close()


class Rare(Line):
    """Reads `info` only one step from its goal, which no trial pair is."""

    def _info(self):
        return {"near": 0.25}

    def compute_reward(self, achieved, desired, info):
        return info.get("near", 0.0) if abs(achieved - desired).item() == 1 else float(achieved[0] == desired[0])


def test_an_entry_that_no_trial_shows_is_named_in_info_keys():
    with pytest.raises(lrl.UsageError, match=r"reads info\['near'\].*info_keys"):
        after(sac(), Rare)
    after(model := sac(), Rare, info_keys=["near"])
    assert draw(model)["next", "reward"].unique().tolist() == [0, 0.25, 1]


def like_line(info, reward):
    return type("Odd", (Line,), {"_info": info, "compute_reward": lambda self, *arguments: reward(*arguments)})


class Hidden(VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (like_line(lambda env: {"gap": env.goal - env.place}, lambda a, d, info: -info["gap"]), "own goal only"),
        (like_line(lambda env: {"mode": "easy"}, lambda a, d, info: float(info["mode"] == "easy")), "only numbers"),
        (lambda: Hidden(SyncVectorEnv([Line] * 3, autoreset_mode=AutoresetMode.SAME_STEP)), "no final observation"),
        (lambda: gym.wrappers.TransformReward(Line(), np.negative), "reward wrappers"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(env, words):
    with pytest.raises(lrl.UsageError, match=words):
        after(sac(), env)


def test_a_log_has_no_info_for_the_reward():
    with pytest.raises(lrl.UsageError, match="reads fine, toll, wear from info, which a log does not hold"):
        after(sac(), Tolled, demonstrations=episodes_of(Tolled))


def test_a_resume_keeps_the_stored_info_and_the_endings():
    def train(frames, ckpt_path=None, root="run"):
        model = runs.replaying(lrl.SAC, hindsight_goals=4, schedule="constant")
        runs.fit(model, runs.data(Tolled, env_kwargs={}, total_frames=frames), ckpt_path, root)
        return model

    train(48)
    assert toys.same_weights(train(72, runs.LAST), train(72, root=None))


def test_a_replay_that_was_saved_without_them_opens_and_shows_its_endings():
    after(earlier := sac(), Line)
    state = earlier.replay_state()
    del state["endings"]
    data = lrl.RolloutDataModule(Line, 3, 120, 0, info_keys=["near"])
    model = sac().build(data.spaces)
    data.start(model, Limits())
    model.load_replay_state([state], model.run.world)
    batch = draw(model)
    assert model.experience.replay.filled == earlier.experience.replay.filled and torch.equal(
        batch["next", "discount"] == 0, met(batch)
    )
    data.close()
