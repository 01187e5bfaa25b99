"""Turning eager work into compiled graphs, for `compile=True`."""
