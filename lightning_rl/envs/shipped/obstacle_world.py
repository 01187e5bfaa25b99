"""The world of the cart-pole among obstacles: its sizes, its motion and the states that collide. Units are SI."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.envs.shipped.geometry import segment_touches_square
from lightning_rl.errors import UsageError, check_positive

CART_MASS = 10.0
POLE_MASS = 5.0  # centred on the tip
POLE_INERTIA = 10.0  # about the centre of mass
POLE_LENGTH = 2.5
PIVOT_HEIGHT = 0.5
GRAVITY = 9.8
MAX_POSITION = 30.0
MAX_SPEED = 40.0
MAX_ANGULAR_SPEED = 2.0
OBSTACLE_SIDE = 4.0

_TOTAL_MASS = CART_MASS + POLE_MASS
_MOMENT = POLE_MASS * POLE_LENGTH
_PIVOT_INERTIA = POLE_INERTIA + POLE_MASS * POLE_LENGTH**2

Centres = list[tuple[float, float]]


class State(NamedTuple):
    """The angle is 0 upright and positive towards larger positions."""

    position: float
    speed: float
    angle: float
    angular_speed: float


class InfeasibleGrid(NamedTuple):
    """`infeasible[i, j]` says whether the pole collides at `positions[i]` and `angles[j]`."""

    positions: np.ndarray
    angles: np.ndarray
    infeasible: np.ndarray


def accelerations(angle: float, angular_speed: float, force: float) -> tuple[float, float]:
    """Solve the equations of motion for the cart's acceleration x'' and the pole's a''.

    (M + m) x'' + m L cos(a) a''     = F + m L sin(a) a'^2
    m L cos(a) x'' + (I + m L^2) a'' = m g L sin(a)
    """
    coupling, lever = _MOMENT * math.cos(angle), _MOMENT * math.sin(angle)
    push, torque = force + lever * angular_speed * angular_speed, lever * GRAVITY
    determinant = _TOTAL_MASS * _PIVOT_INERTIA - coupling * coupling
    return (
        (_PIVOT_INERTIA * push - coupling * torque) / determinant,
        (_TOTAL_MASS * torque - coupling * push) / determinant,
    )


def advance(state: State, force: float, seconds: float) -> State:
    """Take one step of the midpoint method. Both speeds saturate at their limits, and the angle wraps to ±pi."""
    position, speed, angle, angular_speed = state
    half = seconds / 2
    linear, angular = accelerations(angle, angular_speed, force)
    mid_speed = _saturate(speed + half * linear, MAX_SPEED)
    mid_angular_speed = _saturate(angular_speed + half * angular, MAX_ANGULAR_SPEED)
    linear, angular = accelerations(angle + half * angular_speed, mid_angular_speed, force)
    return State(
        position + seconds * mid_speed,
        _saturate(speed + seconds * linear, MAX_SPEED),
        math.remainder(angle + seconds * mid_angular_speed, math.tau),
        _saturate(angular_speed + seconds * angular, MAX_ANGULAR_SPEED),
    )


def tip(position: float, angle: float) -> tuple[float, float]:
    """Where the pole ends."""
    return position + POLE_LENGTH * math.sin(angle), PIVOT_HEIGHT + POLE_LENGTH * math.cos(angle)


def collides(position: float, angle: float, obstacles: Centres) -> bool:
    """Whether the cart is off the track or the pole touches an obstacle. `infeasible` does this for arrays."""
    if abs(position) > MAX_POSITION:
        return True
    for centre in obstacles:
        within_reach = abs(centre[0] - position) <= POLE_LENGTH + OBSTACLE_SIDE / 2
        if within_reach and segment_touches_square(
            (position, PIVOT_HEIGHT), tip(position, angle), centre, OBSTACLE_SIDE
        ):
            return True
    return False


def infeasible(positions: ArrayLike, angles: ArrayLike, obstacles: ArrayLike) -> np.ndarray:
    """Whether each state collides, for `positions` and `angles` that broadcast against each other."""
    centres = np.array(check_obstacles(obstacles)).reshape(-1, 2)
    x, angle = np.asarray(positions, dtype=float)[..., None], np.asarray(angles, dtype=float)[..., None]
    tips = x + POLE_LENGTH * np.sin(angle), PIVOT_HEIGHT + POLE_LENGTH * np.cos(angle)
    touches = segment_touches_square((x, PIVOT_HEIGHT), tips, (centres[:, 0], centres[:, 1]), OBSTACLE_SIDE)
    return touches.any(axis=-1) | (np.abs(x[..., 0]) > MAX_POSITION)


def infeasible_grid(obstacles: ArrayLike, position_step: float = 5.0, angle_step: float = 0.5) -> InfeasibleGrid:
    """Test every multiple of `position_step` on the track against every multiple of `angle_step` within ±pi."""
    positions = _multiples(check_positive("position_step", position_step), MAX_POSITION)
    angles = _multiples(check_positive("angle_step", angle_step), math.pi)
    return InfeasibleGrid(positions, angles, infeasible(positions[:, None], angles, obstacles))


def check_obstacles(obstacles: ArrayLike) -> Centres:
    """Return the centres as (x, y) pairs, from left to right."""
    try:
        centres = np.asarray(obstacles, dtype=float)
        valid = centres.shape == (0,) or (centres.ndim == 2 and centres.shape[1] == 2 and np.isfinite(centres).all())
    except (TypeError, ValueError):
        valid = False
    if not valid:
        given = " ".join(repr(obstacles).split())
        raise UsageError(f"obstacles must be a list of finite [x, y] centres, such as [[0, 4], [10, -3]], not {given}.")
    return sorted((x, y) for x, y in centres.tolist())


def _saturate(value: float, limit: float) -> float:
    return limit if value > limit else -limit if value < -limit else value


def _multiples(step: float, limit: float) -> np.ndarray:
    count = math.floor(limit / step + 1e-9)
    return np.clip(step * np.arange(-count, count + 1), -limit, limit)
