"""A room to heat, and logs of thermostats in it."""

import gymnasium as gym
import numpy as np


class Room(gym.Env):
    """Shows the temperatures inside and outside, and costs each step's distance from 21 degrees."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(0, 100, (1,))

    def __init__(self, steps=24, price=1.0):
        self.steps, self.price = steps, price

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform([18, -5], [24, 10]).astype(np.float32), 0
        return self.state.copy(), {}

    def step(self, action):
        inside, outside = self.state
        self.state[0] += 0.1 * (outside - inside) + 0.04 * action[0] + 0.1 * self.np_random.normal()
        self.time += 1
        return self.state.copy(), -self.price * abs(float(self.state[0]) - 21), False, self.time == self.steps, {}


def thermostat(goal=21.0, gain=15.0):
    """Return a controller that holds the room at `goal`."""
    return lambda seen: np.clip(2.5 * (goal - seen[..., 1:]) + gain * (goal - seen[..., :1]), 0, 100)


def record(act, episodes, noise=0.0, env=None, seed=0):
    """Return episodes of `act`, with Gaussian noise of this deviation on its actions."""
    env, rng, log = env or Room(), np.random.default_rng(seed), []
    for number in range(episodes):
        seen, steps, over = [env.reset(seed=1000 * seed + number)[0]], [], False
        while not over:
            action = act(seen[-1])
            if noise:
                action = np.clip(action + noise * rng.normal(), env.action_space.low, env.action_space.high)
            following, reward, terminated, truncated, _ = env.step(action)
            seen.append(following)
            steps.append((action, reward, terminated, truncated))
            over = terminated or truncated
        columns = zip(("actions", "rewards", "terminated", "truncated"), zip(*steps, strict=True), strict=True)
        log.append({"observations": np.array(seen)} | {name: np.array(values) for name, values in columns})
    return log


def true_return(act, episodes=30, env=None):
    return np.mean([own["rewards"].sum() for own in record(act, episodes, env=env, seed=7)])
