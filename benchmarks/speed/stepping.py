"""Stepping envs with ready-made random actions, and no learning."""

import itertools

import gymnasium as gym
import numpy as np

from benchmarks.peers.timing import Turns

STEPS_BETWEEN_MARKS = 50


def simulator(settings: dict) -> None:
    """Step one bare env."""
    env = gym.make(settings["env"], disable_env_checker=True)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(20 * STEPS_BETWEEN_MARKS)]
    turns = Turns(settings)
    for frames in itertools.count(0, len(actions)):
        turns.mark(frames)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()


def batch(settings: dict) -> None:
    """Step our batch of envs, on as many cores as its `stepping` uses."""
    from lightning_rl.envs.making import EnvMaker

    envs = EnvMaker(settings["env"], stepping=settings["stepping"]).open(settings["num_envs"], seed=0)
    shape = (STEPS_BETWEEN_MARKS, envs.num_envs, envs.spaces.groups[0].action.size)
    actions = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    turns = Turns(settings)
    try:
        for frames in itertools.count(0, len(actions) * envs.num_envs):
            turns.mark(frames)
            for action in actions:
                envs.step({("action",): action})
    finally:
        envs.close()
