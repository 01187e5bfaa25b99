"""A MuJoCo task whose bodies can be made lighter or heavier, for clients that each have their own robot."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from lightning_rl.errors import UsageError, check_positive, import_extra, suggestion


def scale_masses(env: gym.Env, mass_scale: float | Mapping[str, float] = 1.0) -> gym.Env:
    """Multiply the mass and inertia of all bodies of a MuJoCo env, or of those that `mass_scale` names."""
    mujoco = import_extra("mujoco", "mujoco")
    model = env.get_wrapper_attr("model")
    names = [model.body(number).name for number in range(model.nbody)]
    for name, scale in (mass_scale if isinstance(mass_scale, Mapping) else {None: mass_scale}).items():
        if name is not None and name not in names:
            raise UsageError(f"mass_scale names {name!r}, which is not a body.{suggestion(str(name), names)}")
        bodies = slice(None) if name is None else names.index(name)
        model.body_mass[bodies] *= check_positive("mass_scale", scale)
        model.body_inertia[bodies] *= scale
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return env


def half_cheetah(mass_scale: float | Mapping[str, float] = 1.0, **kwargs: Any) -> gym.Env:
    """Make HalfCheetah-v5 with scaled masses. Other keywords go to Gymnasium's `HalfCheetahEnv`."""
    import_extra("mujoco", "mujoco")
    from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

    return scale_masses(HalfCheetahEnv(**kwargs), mass_scale)
