"""A task in other units, as a user who measures in watts and yen would have it."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# The key in `info` of the reward in the task's own units.
TASK_REWARD = "task_reward"


class RandomUnits(gym.Wrapper):
    """Gives each real number that passes between the env and the agent a unit of its own, drawn from `seed`.

    Observations are shifted by up to 100, multiplied by 0.001 to 1000, and lose their bounds. Actions are shifted by up
    to 10 and multiplied by 0.01 to 100, with their bounds. The reward is multiplied by 0.001 to 1000.

    Args:
        shift_reward: Whether up to 500 is first added to the reward. Where episodes terminate, that changes the task.
    """

    def __init__(self, env: gym.Env, seed: int, shift_reward: bool = False) -> None:
        super().__init__(env)
        rng = np.random.default_rng(seed)

        def draw(shape: tuple[int, ...], decades: float, shift: float) -> tuple[np.ndarray, np.ndarray]:
            return 10 ** rng.uniform(-decades, decades, shape), rng.uniform(-shift, shift, shape)

        self.reward_scale, shift = map(float, draw((), 3, 500))
        self.reward_shift = shift if shift_reward else 0.0

        self._has_parts = isinstance(env.observation_space, spaces.Dict)
        parts = dict(env.observation_space) if self._has_parts else {"": env.observation_space}
        self._observed = {name: draw(x.shape, 3, 100) for name, x in parts.items() if isinstance(x, spaces.Box)}
        parts |= {name: spaces.Box(-np.inf, np.inf, parts[name].shape) for name in self._observed}
        self.observation_space = spaces.Dict(parts) if self._has_parts else parts[""]

        self._acted = None
        if isinstance(own := env.action_space, spaces.Box):
            scale, shift = self._acted = draw(own.shape, 2, 10)
            self.action_space = spaces.Box(*(np.float32((bound + shift) * scale) for bound in (own.low, own.high)))

    def _show(self, observation: Any) -> Any:
        parts = dict(observation) if self._has_parts else {"": observation}
        for name, (scale, shift) in self._observed.items():
            parts[name] = np.asarray((parts[name] + shift) * scale, np.float32)
        return parts if self._has_parts else parts[""]

    def reset(self, **kwargs: Any) -> tuple[Any, dict]:
        observation, info = self.env.reset(**kwargs)
        return self._show(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self._acted is not None:
            scale, shift = self._acted
            own = self.env.action_space
            action = np.clip(action / scale - shift, own.low, own.high).astype(own.dtype)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated and self.reward_shift:
            raise ValueError("An episode has terminated, so shift_reward would change the task.")
        paid = (float(reward) + self.reward_shift) * self.reward_scale
        return self._show(observation), paid, terminated, truncated, info | {TASK_REWARD: float(reward)}
