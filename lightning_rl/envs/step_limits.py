"""Replacing the step limit that an env came with."""

from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

from lightning_rl.envs.wrappers import layers


def _time_limits(env: gym.Env) -> list[TimeLimit]:
    # A TimeLimit shows its limit only through `spec`, which unregistered envs lack, and has no way to change it.
    return [layer for layer in layers(env) if isinstance(layer, TimeLimit)]


def step_limit(env: gym.Env) -> int | None:
    """Return the env's step limit, if a `TimeLimit` sets it."""
    return min((layer._max_episode_steps for layer in _time_limits(env)), default=None)


def limit_steps(env: gym.Env, steps: int) -> gym.Env:
    """Set a Gymnasium env's step limit, also to a longer one than it came with."""
    if not (limits := _time_limits(env)):
        return TimeLimit(env, steps)
    lift_time_limits(env, steps)
    limits[0]._max_episode_steps = steps
    return env


def lift_time_limits(env: gym.Env, steps: int) -> None:
    """Let no `TimeLimit` end an episode before `steps`."""
    for layer in _time_limits(env):
        layer._max_episode_steps = max(layer._max_episode_steps, steps)


def lift_max_cycles(env: object, steps: int) -> None:
    """Let a PettingZoo env run for `steps`. Some keep `max_cycles` on a game inside the unwrapped env."""
    holder: Any = getattr(env, "unwrapped", env)
    for each in (holder, getattr(holder, "env", None)):
        if isinstance(own := getattr(each, "max_cycles", None), int | float) and own < steps:
            with suppress(AttributeError):  # A property that only shows the game's.
                each.max_cycles = steps  # type: ignore[union-attr]
