"""Envs that draw themselves as they are played."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import MissingExtraError, UsageError, install_command

DEFAULT_FPS = 30
OPENGL_ADVICE = "Install EGL (apt install libegl1 libgl1-mesa-dri), or OSMesa (libosmesa6) and set MUJOCO_GL=osmesa."


def has_screen() -> bool:
    """Whether a window can be opened."""
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def prepare_headless() -> None:
    """Without a screen, have MuJoCo draw through EGL. It reads this when it is first imported."""
    if not has_screen():
        os.environ.setdefault("MUJOCO_GL", "egl")


def in_a_window(maker: EnvMaker) -> EnvMaker:
    """Return the maker of an env that shows itself on the screen."""
    if not has_screen():
        raise UsageError("There is no screen to render on. Use --video out.mp4, or run under xvfb-run.")
    return _rendering(maker, "human")


def _rendering(maker: EnvMaker, mode: str) -> EnvMaker:
    if maker.is_instance:
        raise UsageError(
            f"Rendering needs an env of its own, and {maker.name} is a ready one. Pass a class or a factory."
        )
    return replace(maker, kwargs={**maker.kwargs, "render_mode": mode}, stepping="sync")


def filmed(maker: EnvMaker, take: Callable[[np.ndarray], None]) -> tuple[EnvMaker, float]:
    """Return a maker whose env hands `take` a picture after every step, and the env's frames per second.

    One picture is drawn now, so that an env that cannot render is refused before anything is played.
    """
    prepare_headless()
    maker = _rendering(maker, "rgb_array")
    try:
        env = maker.make()
    except UsageError as error:
        if "render_mode" not in str(error):
            raise
        raise UsageError(
            f"{maker.name} takes no render_mode. Give it one, and return a picture from render()."
        ) from None
    try:
        if not (isinstance(env, gym.Env) or hasattr(env, "possible_agents")):
            raise UsageError(f"Videos need a single Gymnasium or PettingZoo env, and {maker.name} is neither.")
        env.reset(seed=0)
        _draw(env, maker.name)
    finally:
        env.close()
    camera = functools.partial(_attach_camera, take=take, name=maker.name)
    return replace(maker, wrappers=[*maker.wrappers, camera]), env.metadata.get("render_fps") or DEFAULT_FPS


def _draw(env: Any, name: str) -> np.ndarray:
    try:
        picture = env.render()
    except gym.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"{error} Run: {install_command('video')}") from None
    except Exception as error:  # OpenGL's back ends each fail in their own way.
        mujoco = "mujoco" in sys.modules and hasattr(env.unwrapped, "mujoco_renderer")
        fix = f" {OPENGL_ADVICE}" if mujoco else ""
        raise UsageError(f"{name} cannot render: {type(error).__name__}: {str(error).rstrip('.')}.{fix}") from None
    if np.ndim(picture) != 3:
        raise UsageError(
            f"{name}.render() must return a picture of [height, width, 3] when render_mode is 'rgb_array'."
        )
    return np.array(picture)


def _attach_camera(env: Any, take: Callable[[np.ndarray], None], name: str) -> Any:
    # Not a wrapper class, since the env may be Gymnasium's or PettingZoo's and must stay the kind that it is.
    step = env.step

    def step_and_draw(action: object) -> object:
        result = step(action)
        take(_draw(env, name))
        return result

    env.step = step_and_draw
    return env
