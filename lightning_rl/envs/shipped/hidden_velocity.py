"""Classic control tasks with their velocities hidden, so that a policy needs memory."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv

from lightning_rl.envs.wrappers import Info


class _PartlyObserved(gym.Env[np.ndarray, Any]):
    """An env that shows only the `visible` entries of another env's observation."""

    def __init__(self, full: gym.Env[np.ndarray, Any], visible: list[int]) -> None:
        space = full.observation_space
        assert isinstance(space, gym.spaces.Box)
        self._full = full
        self._visible = np.array(visible)
        self.observation_space = gym.spaces.Box(space.low[visible], space.high[visible], dtype=np.float32)
        self.action_space = full.action_space
        self.render_mode = full.render_mode

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self._full.np_random = self.np_random
        observation, info = self._full.reset(options=options)
        return observation[self._visible], info

    def step(self, action: object) -> tuple[np.ndarray, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self._full.step(action)
        return observation[self._visible], reward, terminated, truncated, info

    def render(self) -> Any:
        return self._full.render()

    def close(self) -> None:
        self._full.close()


class CartPoleNoVelocity(_PartlyObserved):
    """CartPole, observing the cart's position and the pole's angle. Keywords go to Gymnasium's `CartPoleEnv`."""

    metadata = CartPoleEnv.metadata

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(CartPoleEnv(**kwargs), visible=[0, 2])


class PendulumNoVelocity(_PartlyObserved):
    """Pendulum, observing the cosine and sine of its angle. Keywords go to Gymnasium's `PendulumEnv`."""

    metadata = PendulumEnv.metadata

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(PendulumEnv(**kwargs), visible=[0, 1])
