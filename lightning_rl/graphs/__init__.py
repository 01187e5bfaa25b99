"""Turning eager work into compiled graphs, for `compile=True`. It knows nothing of updates or actors."""
