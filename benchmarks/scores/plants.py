"""Tasks with hidden state or with a cost, for `deploying`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Sensors(gym.Wrapper):
    """Gives some noisy entries of an observation as "sensors", and all of it with the episode's masses as "hidden"."""

    def __init__(self, task: str, visible: list[int], noise: list[float] | float, spread: float = 0.3) -> None:
        super().__init__(gym.make(task, disable_env_checker=True))
        self.visible = visible
        self.noise = np.array(noise)
        self.spread = spread
        model = getattr(self.unwrapped, "model", None)
        self.usual_masses = np.array([self.unwrapped.m]) if model is None else model.body_mass[1:].copy()
        self.usual_inertias = None if model is None else model.body_inertia[1:].copy()
        hidden = self.env.observation_space.shape[0] + len(self.usual_masses)
        self.observation_space = spaces.Dict(
            sensors=spaces.Box(-np.inf, np.inf, (len(visible),)), hidden=spaces.Box(-np.inf, np.inf, (hidden,))
        )

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed, options=options)
        self.scales = self.np_random.uniform(1 - self.spread, 1 + self.spread, len(self.usual_masses))
        if self.usual_inertias is None:
            self.unwrapped.m = self.usual_masses[0] * self.scales[0]
        else:
            self.unwrapped.model.body_mass[1:] = self.usual_masses * self.scales
            self.unwrapped.model.body_inertia[1:] = self.usual_inertias * self.scales[:, None]
        return self._show(observation), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return self._show(observation), *rest

    def _show(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        sensors = observation[self.visible] + self.noise * self.np_random.standard_normal(len(self.visible))
        return {"sensors": np.float32(sensors), "hidden": np.concatenate([observation, self.scales], dtype=np.float32)}


class SpeedLimit(gym.Wrapper):
    """HalfCheetah, where a step above `speed` metres a second is "too_much", and loses `penalty` of its reward."""

    def __init__(self, speed: float = 1.0, penalty: float = 0.0) -> None:
        super().__init__(gym.make("HalfCheetah-v5", disable_env_checker=True))
        self.speed = speed
        self.penalty = penalty

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        cost = float(info["x_velocity"] > self.speed)
        return observation, reward - self.penalty * cost, terminated, truncated, {"too_much": cost}


class Motor(gym.Env):
    """Is paid for each kilowatt of a changing demand that it meets. Above 60 °C a step is "too_much"."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(0, 10, (1,))

    def __init__(self, penalty: float = 0.0) -> None:
        self.penalty = penalty

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.temperature = self.np_random.uniform(30, 50)
        self.demand = self.np_random.normal(7, 2)
        return np.float32([self.temperature, self.demand]), {}

    def step(self, action):
        power = float(action[0])
        heat, change = self.np_random.standard_normal(2)
        reward = min(power, max(self.demand, 0.0))
        self.temperature += 0.1 * power**2 - 0.05 * (self.temperature - 20) + heat
        self.demand += 0.1 * (7 - self.demand) + 0.87 * change
        self.steps += 1
        cost = float(self.temperature > 60)
        observation = np.float32([self.temperature, self.demand])
        return observation, reward - self.penalty * cost, False, self.steps >= 200, {"too_much": cost}
