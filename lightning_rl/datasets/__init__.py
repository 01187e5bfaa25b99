"""Logged episodes: reading, checking, choosing, sampling and writing them. Only a .pt file loads torch."""

from lightning_rl.datasets.actions import LoggedActions
from lightning_rl.datasets.container import Rules, Trajectories
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.reading import names_dataset, read_trajectories

__all__ = ["LoggedActions", "ReadOptions", "Rules", "Trajectories", "names_dataset", "read_trajectories"]
