"""Applying a user's wrappers and step limit, and what is added to or taken off a Gymnasium env.

Where something must happen between two of the user's layers, the inner one's `step` is replaced on that instance. A
wrapper put between them would hide the inner layer's attributes from the outer one.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, SupportsFloat, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, TimeLimit
from gymnasium.wrappers import vector as vector_wrappers

from lightning_rl.envs.episodes import as_number, find, held_step_keys
from lightning_rl.envs.gym_spaces import MASK, describe_action, forbids, observation_parts, raw_mask
from lightning_rl.envs.old_api import refuse_old_env
from lightning_rl.envs.sizes import check_frame_stack
from lightning_rl.errors import UsageError

Info = dict[str, Any]
Step = tuple[Any, SupportsFloat, bool, bool, Info]
Layer = TypeVar("Layer", gym.Env, VectorEnv)
Action = TypeVar("Action")

# The wrappers that hand one action to the env several times. Older versions of Gymnasium lack some.
REPEATERS = tuple(
    getattr(gym.wrappers, name)
    for name in ("RepeatAction", "StickyAction", "MaxAndSkipObservation")
    if name in gym.wrappers.__all__
)


def layers(env: Layer) -> list[Layer]:
    """Return the wrappers from the outermost inwards, and last the env itself."""
    found: list[Any] = [env]
    while isinstance(found[-1], gym.Wrapper | VectorWrapper):
        found.append(found[-1].env)
    return found


def apply_wrapper(wrapper: Callable[[Any], Any], env: object, name: str) -> object:
    """Wrap an env. On a vector env, one of Gymnasium's wrappers stands for its vector version."""
    cls, kwargs = (wrapper.func, wrapper.keywords) if isinstance(wrapper, functools.partial) else (wrapper, {})
    if not (isinstance(cls, type) and issubclass(cls, gym.Wrapper)):
        return wrapper(env)
    if isinstance(env, VectorEnv):
        if cls.__module__.startswith("gymnasium.") and cls.__name__ in vector_wrappers.__all__:
            return getattr(vector_wrappers, cls.__name__)(env, **kwargs)
        raise UsageError(
            f"{cls.__name__} wraps one env, but {name} is a vector env. Pass a single env, and set num_envs."
        )
    refuse_old_env(env, name)
    if not isinstance(env, gym.Env):
        raise UsageError(f"{cls.__name__} wraps Gymnasium envs, and {name} is not one. Remove it from wrappers.")
    if issubclass(cls, FrameStackObservation) and isinstance(depth := kwargs.get("stack_size"), int | float):
        frame = sum(
            part.size * np.dtype(part.dtype).itemsize for part in observation_parts(env.observation_space, name)
        )
        if math.isfinite(depth):  # The wrapper keeps the stack, and the lower and upper bounds of its space.
            check_frame_stack(math.ceil(depth), 3 * math.ceil(depth) * frame, "stack_size")
    return wrapper(env)


def normalizes_observations(env: Layer) -> bool:
    """Whether a wrapper scales observations by statistics that it is still gathering."""
    kinds = (NormalizeObservation, vector_wrappers.NormalizeObservation)
    return any(isinstance(layer, kinds) and layer.update_running_mean for layer in layers(env))


def drifting_observations(normalizer: str, name: str) -> str:
    """Say why a normaliser that still gathers statistics is refused."""
    return (
        f"{normalizer} gathers statistics in each copy of {name}, so evaluation and a saved policy see other "
        "observations than training. Remove it, and give the algorithm observation_scaling='running'."
    )


def own_copy(action: Action) -> Action:
    """Return an action that the env may change in place without harm."""
    if isinstance(action, np.ndarray):
        return action.copy()
    return action if isinstance(action, int | np.generic) else copy.deepcopy(action)


def _step_with_copy(step: Callable[[object], Step], action: object) -> Step:
    return step(own_copy(action))


def copy_repeated_actions(env: gym.Env) -> bool:
    """Have each of Gymnasium's wrappers that repeats an action pass on copies. Return whether there is one."""
    repeaters: list[Any] = [layer for layer in layers(env) if isinstance(layer, REPEATERS)]
    for repeater in repeaters:
        repeater.env.step = functools.partial(_step_with_copy, repeater.env.step)
    return bool(repeaters)


class ActionRepeat(gym.Wrapper):
    """Holds each action for several steps, or until a mask forbids it.

    It sums the steps' rewards, and their entries of `info` under `totalled`.
    """

    def __init__(self, env: gym.Env, repeat: int, name: str, totalled: Sequence[str] = ()) -> None:
        super().__init__(env)
        self._repeat = repeat
        self._name = name
        self._totalled = totalled
        self._actions = describe_action(env.action_space, name)

    def step(self, action: object) -> Step:
        total = 0.0
        sums = dict[str, float]()
        for _ in range(self._repeat):
            observation, reward, terminated, truncated, info = self.env.step(own_copy(action))
            total += as_float(reward)
            for key in self._totalled:
                if math.isfinite(value := as_number(find(info, key))):
                    for name, added in zip(held_step_keys(key), (value, 1.0), strict=True):
                        sums[name] = sums.get(name, 0.0) + added
            mask = raw_mask(observation, info)
            if terminated or truncated or (mask is not None and forbids(mask, action, self._actions, self._name)):
                break
        return observation, total, terminated, truncated, {**info, **sums} if sums else info


def as_float(reward: SupportsFloat) -> float:
    """Return a reward as a number, also one that comes in an array of one element."""
    return float(reward.item() if isinstance(reward, np.ndarray) else reward)


class MaskInInfo(gym.Wrapper):
    """Copies `action_masks()`, the method that sb3-contrib asks for, into `info`."""

    def reset(self, **kwargs: Any) -> tuple[object, Info]:
        observation, info = self.env.reset(**kwargs)
        return observation, self._with_mask(info)

    def step(self, action: object) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._with_mask(info)

    def _with_mask(self, info: Info) -> Info:
        return {**info, MASK: self.env.get_wrapper_attr("action_masks")()}


def unstack(env: gym.Env) -> tuple[gym.Env, int]:
    """Take off an outermost `FrameStackObservation`, so that the stack is made where replay can store frames once."""
    if type(env) is FrameStackObservation and env.padding_type == "reset" and env.stack_size > 1:
        return (env.env, env.stack_size) if isinstance(env.observation_space, gym.spaces.Box) else (env, 1)
    return env, 1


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
