"""A policy's return in the simulator, from the same first states whichever library trained it."""

from collections.abc import Callable
from typing import Any

STEP_LIMIT = 200  # That of both of d3rlpy's logs.


def true_return(act: Callable[[Any], Any], env: str, episodes: int, first_seed: int = 1_000_000) -> float:
    """Return the mean over `episodes`, which `act` plays as one batch."""
    import gymnasium as gym
    import numpy as np

    envs = gym.make_vec(env, episodes, "sync", max_episode_steps=STEP_LIMIT)
    observations, _ = envs.reset(seed=first_seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        returns += rewards * running
        running &= ~(terminated | truncated)
    return float(returns.mean())
