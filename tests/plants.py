"""Tiny envs in physical units, with hidden parts and costs."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Heater(gym.Env):
    """Pays for power, which costs up to `watts`. The reward also has the hidden `draught`."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(gauge=spaces.Box(-1, 1, (2,)), draught=spaces.Box(-np.inf, np.inf, (1,)))

    def __init__(self, length=7, watts=1.0, standby=0.0):
        self.length, self.watts, self.standby = length, watts, standby

    def _show(self):
        self.draught = self.np_random.uniform(-1, 1)
        return {"gauge": np.float32(self.np_random.uniform(-1, 1, 2)), "draught": np.float32([100 * self.draught])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        self.steps += 1
        power = (float(action[0]) + 1) / 2
        reward = power + self.draught
        return self._show(), reward, False, self.steps >= self.length, {"watts": self.standby + self.watts * power}


class Dial(gym.Env):
    """Shows a point, and pays for an action near its first element. It ends by a time limit, or else terminates."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, continuous=True, terminates=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3, start=-1)
        self.terminates = terminates

    def _show(self):
        self.point = np.float32(self.np_random.uniform(-1, 1, 2))
        return self.point

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        reward = -abs(float(np.ravel(action)[0]) - float(self.point[0]))
        self.steps += 1
        over = self.steps >= 4
        return self._show(), reward, over and self.terminates, over and not self.terminates, {}


class InOtherUnits(gym.Wrapper):
    """A `Dial` whose observations have no bounds and are in pascals and metres, and whose actions are in watts."""

    scale, offset = np.float32([300, 1e-6]), np.float32([101_325, 0])

    def __init__(self, env, reward_scale, reward_shift):
        super().__init__(env)
        self.reward_scale, self.reward_shift = reward_scale, reward_shift
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.continuous = isinstance(env.action_space, spaces.Box)
        self.action_space = spaces.Box(0, 2000, (1,)) if self.continuous else env.action_space

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return observation * self.scale + self.offset, info

    def step(self, action):
        observation, reward, *rest = self.env.step(action / 1000 - 1 if self.continuous else action)
        return observation * self.scale + self.offset, reward * self.reward_scale + self.reward_shift, *rest
