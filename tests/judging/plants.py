"""Envs whose returns are known by hand, rules for them, and checkpoints that take no training."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import lightning_rl as lrl
from lightning_rl.checkpoints.format import SECTION
from tests import runs

HERE = "tests.judging.plants"


class Echo(gym.Env):
    """Shows the episode's luck and its step in float64, and pays `luck + gain * action` at each of 2 to 4 steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-0.1, 0.7, (1,), np.float64)

    def __init__(self, gain=1.0, steps=None, api_token=None):
        self.gain, self.steps = gain, steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck, self.time = self.np_random.normal(), 0
        self.length = self.steps or int(self.np_random.integers(2, 5))
        return np.array([self.luck, 0]), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        info = {"effort": action[0], "luck": self.luck} | ({"is_success": True} if over and action[0] > 0.6 else {})
        return np.array([self.luck, self.time]), self.luck + self.gain * action[0], over, False, info


class Told(gym.ObservationWrapper):
    """Shows a Dict with a hint, and with text unless `text` is false."""

    def __init__(self, text=True):
        super().__init__(Echo(steps=2))
        words = {"mission": spaces.Text(5)} if text else {}
        self.observation_space = spaces.Dict(seen=Echo.observation_space, hint=spaces.Box(0, 1, (1,)), **words)

    def observation(self, observation):
        whole = {"seen": observation, "hint": np.float32([0.5]), "mission": "push"}
        return {key: whole[key] for key in self.observation_space}


class Doubled(gym.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation


class Taxed(gym.Wrapper):
    """Changes the task: each step pays 1 less."""

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 1, *rest


def idle(observation):
    return 0.0


def half(observation):
    return 0.5


class Ramp:
    """Gives 0.1 more at each step, and checks that it has seen every step of one episode."""

    def reset(self):
        self.seen = []

    def __call__(self, observation):
        self.seen.append(observation)
        assert [each.tolist() for each in self.seen] == [[observation[0], time] for time in range(len(self.seen))]
        return 0.1 * len(self.seen)


def model(env=Echo, network=None, **arguments):
    """An untrained model whose actions depend strongly on what it sees."""
    built = runs.ppo(actor=network or lrl.MLP([8])).build(lrl.RolloutDataModule(env, **arguments).spaces)
    for weights in built.actors.parameters():
        torch.nn.init.normal_(weights, std=0.4)
    return built


def checkpoint(path, env="Pendulum-v1", **arguments):
    """Write the checkpoint of a very short run."""
    data = lrl.RolloutDataModule(env, num_envs=1, total_frames=4, seed=len(path), eval_episodes=1, **arguments)
    runs.fit(runs.ppo(update_epochs=1), data, root=path)
    assert torch.load(f"{path}/checkpoints/best.ckpt")[SECTION]["config"]
    return path


def by_hand(policy, env, seeds):
    """Play a `Policy` in a plain loop."""
    returns = []
    for seed in seeds:
        policy.reset()
        observation, total, over = env.reset(seed=seed)[0], 0.0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, over = total + reward, terminated or truncated
        returns.append(total)
    return returns
