"""Draw the picture beside this file. Run: python docs/images/obstacle_cartpole.py"""

from pathlib import Path

from lightning_rl.envs.shipped.obstacle_plot import plot_infeasible

if __name__ == "__main__":
    figure = plot_infeasible([(-8, 4.0), (3, -3.2), (12, 4.6)])
    figure.savefig(Path(__file__).with_name("obstacle-cartpole.png"), dpi=90)
