"""What is added to, or taken off, a single Gymnasium env before it joins a batch."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation, TimeLimit

from lightning_rl.envs.gym_spaces import MASK


class ActionRepeat(gym.Wrapper):
    """Holds each action for several steps and sums their rewards."""

    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        self.repeat = repeat

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.repeat):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class MaskInInfo(gym.Wrapper):
    """Copies `action_masks()`, the method that sb3-contrib asks for, into `info`."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return observation, {**info, MASK: self.env.get_wrapper_attr("action_masks")()}

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return (*result, {**info, MASK: self.env.get_wrapper_attr("action_masks")()})


def _layers(env: gym.Env) -> Iterator[gym.Env]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def limit_steps(env: gym.Env, steps: int) -> gym.Env:
    """Set the step limit, also to a longer one than the env came with."""
    for layer in _layers(env):
        if isinstance(layer, TimeLimit):
            layer._max_episode_steps = steps
            return env
    return TimeLimit(env, steps)


def step_limit(env: gym.Env) -> int | None:
    """Return the env's step limit, if a `TimeLimit` sets it."""
    return min((layer._max_episode_steps for layer in _layers(env) if isinstance(layer, TimeLimit)), default=None)


def unstack(env: gym.Env) -> tuple[gym.Env, int]:
    """Take off an outermost `FrameStackObservation`, so that the stack is made where replay can store frames once."""
    if type(env) is FrameStackObservation and env.padding_type == "reset" and env.stack_size > 1:
        return (env.env, env.stack_size) if isinstance(env.observation_space, gym.spaces.Box) else (env, 1)
    return env, 1
