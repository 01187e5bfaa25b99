import math

import numpy as np
import pytest

from lightning_rl.envs.shipped import obstacle_world as world
from lightning_rl.envs.shipped.obstacle_plot import plot_infeasible
from lightning_rl.errors import UsageError


def test_accelerations_worked_on_paper():
    # Upright: 15 x'' + 12.5 a'' = 100 and 12.5 x'' + 41.25 a'' = 0.
    assert world.accelerations(0, 0, 100) == pytest.approx((4125 / 462.5, -1250 / 462.5))
    # Level, turning at 2 rad/s: 15 x'' = 12.5 * 4 and 41.25 a'' = 12.5 * 9.8.
    assert world.accelerations(math.pi / 2, 2, 0) == pytest.approx((50 / 15, 122.5 / 41.25))


def energy(state):
    _, speed, angle, turning = state
    tip_speed_squared = (speed + 2.5 * turning * math.cos(angle)) ** 2 + (2.5 * turning * math.sin(angle)) ** 2
    return (10 * speed**2 + 5 * tip_speed_squared + 10 * turning**2) / 2 + 5 * 9.8 * 2.5 * math.cos(angle)


@pytest.mark.parametrize("force", [0, 5])
def test_energy_changes_by_the_work_done(force):
    start = state = world.State(0, 1, 2.3, 0)
    for _ in range(500):
        state = world.advance(state, force, 0.01)
        assert energy(state) - energy(start) == pytest.approx(force * state.position, abs=0.02)
    assert abs(state.angle - start.angle) > 0.5


def test_speeds_saturate_and_the_angle_wraps():
    assert world.advance(world.State(0, 40, 0, 0), 300, 0.01).speed == 40
    assert world.advance(world.State(0, 0, 1.5, 2), 0, 0.01).angular_speed == 2
    assert world.advance(world.State(0, 0, 3.14, 1), 0, 0.01).angle == pytest.approx(3.15 - math.tau, abs=1e-4)


def test_the_default_grid_under_one_obstacle():
    # The underside is at 2.5, which the tip reaches while cos(angle) >= 0.8.
    positions, angles, infeasible = world.infeasible_grid([(5, 4.5)])
    assert positions.tolist() == list(range(-30, 31, 5))
    assert angles.tolist() == [half / 2 for half in range(-6, 7)]
    assert [(positions[i], angles[j]) for i, j in np.argwhere(infeasible)] == [(5, -0.5), (5, 0), (5, 0.5)]


def test_a_pole_inside_a_square_or_a_cart_off_the_track_is_infeasible():
    assert world.infeasible(0, 0, [(0, 1.75)])
    assert world.infeasible([-30.1, -30, 30, 30.1], 0, []).tolist() == [True, False, False, True]


def test_single_states_agree_with_arrays():
    generator = np.random.default_rng(0)
    positions, angles = generator.uniform(-32, 32, 3000), generator.uniform(-4, 4, 3000)
    obstacles = [(-10.0, 4.0), (0.0, 0.0), (12.0, -3.0)]
    expected = [world.collides(x, angle, obstacles) for x, angle in zip(positions, angles, strict=True)]
    assert world.infeasible(positions, angles, obstacles).tolist() == expected


def test_the_plot_marks_the_infeasible_states():
    marks = {points.get_label(): points for points in plot_infeasible([(5, 4.5)]).axes[1].collections}
    assert marks["infeasible"].get_offsets().tolist() == [[5, -0.5], [5, 0], [5, 0.5]]


def test_a_step_of_zero_is_refused():
    with pytest.raises(UsageError, match="angle_step"):
        world.infeasible_grid([], angle_step=0)
