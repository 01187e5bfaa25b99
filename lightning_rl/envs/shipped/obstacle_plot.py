"""A picture of a layout of obstacles and the states that it forbids."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.envs.shipped import obstacle_world as world
from lightning_rl.envs.shipped.obstacle_cartpole import GOAL, START

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_infeasible(obstacles: ArrayLike, position_step: float = 5.0, angle_step: float = 0.5) -> "Figure":
    """Draw the track above, and below it the infeasible states: as a region, and as points of the grid."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    figure = Figure(figsize=(8, 5), layout="constrained")
    track, states = figure.subplots(2, sharex=True, height_ratios=[1, 1.55])
    side = world.OBSTACLE_SIDE
    for x, y in world.check_obstacles(obstacles):
        track.add_patch(Rectangle((x - side / 2, y - side / 2), side, side, color="0.6"))
    track.hlines(0, -world.MAX_POSITION, world.MAX_POSITION, color="0.15", linewidth=1)
    track.add_patch(Rectangle((START - 0.8, 0), 1.6, world.PIVOT_HEIGHT, color="0.15"))
    track.vlines(START, world.PIVOT_HEIGHT, world.PIVOT_HEIGHT + world.POLE_LENGTH, color="#0072b2", linewidth=2)
    track.vlines(GOAL, -4, 5, color="#009e73", linewidth=2)
    track.text(START, 4, "start", ha="center")
    track.text(GOAL + 0.6, 4, "goal")
    track.set(ylabel="height (m)", ylim=(-7, 8))

    fine = world.infeasible_grid(obstacles, 0.05, 0.01)
    if fine.infeasible.any():
        states.contourf(fine.positions, fine.angles, fine.infeasible.T, levels=[0.5, 1.5], colors=["#f5d3bd"])
    grid = world.infeasible_grid(obstacles, position_step, angle_step)
    points = np.stack(np.meshgrid(grid.positions, grid.angles, indexing="ij"))
    states.scatter(*points[:, ~grid.infeasible], s=5, color="0.6", label="feasible")
    states.scatter(*points[:, grid.infeasible], s=28, color="#d55e00", marker="x", label="infeasible")
    states.set(xlabel="position (m)", ylabel="angle from upright (rad)", xlim=(-31, 31), ylim=(-3.25, 3.25))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
