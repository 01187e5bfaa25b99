"""Whether a log has tried an action in situations like a given one."""

import numpy as np
from scipy.spatial import KDTree

from lightning_rl.estimation.fqe import search_slack
from lightning_rl.estimation.steps import BLOCK, Steps

NEIGHBOURS, CALIBRATION_STEPS = 48, 2000
# Continuous actions count as the same within this many half-widths of the log's range, or within the distance that
# this share of the logged actions keep from those of their own neighbours.
LEAST_TOLERANCE, USUAL_SHARE = 0.1, 0.95


class Coverage:
    """An action is covered at a place if one like it was taken at one of the nearest logged observations."""

    def __init__(self, steps: Steps, rng: np.random.Generator) -> None:
        self.steps = steps
        # Equal observations form one cell. Each of the different actions that were taken in it is kept.
        states, cells = np.unique(steps.states, axis=0, return_inverse=True)
        pairs = np.unique(np.column_stack([cells.ravel(), steps.actions]), axis=0)
        self._actions, self._sizes = pairs[:, 1:].astype(np.float32), np.bincount(cells.ravel())
        self._kinds, self._tree = np.bincount(pairs[:, 0].astype(int)), KDTree(states)
        self._near = [self._neighbours(steps.places[x : x + BLOCK]) for x in range(0, len(steps.places), BLOCK)]
        self._tolerance = 0.0
        if steps.group.action.continuous:
            rows = rng.choice(len(steps), min(len(steps), CALIBRATION_STEPS), replace=False)
            distances = np.sort(self._distances(self._neighbours(steps.states[rows]), steps.actions[rows]), 1)
            self._tolerance = max(LEAST_TOLERANCE, float(np.quantile(distances[:, 1], USUAL_SHARE)))  # 0 is its own.

    def _neighbours(self, states: np.ndarray) -> np.ndarray:
        """Return rows of `_actions`, `[states, NEIGHBOURS]`, from the nearest cells that hold enough steps."""
        count = min(NEIGHBOURS, self._tree.n)
        cells = self._tree.query(states, range(1, count + 1), eps=search_slack(self._tree.m))[1]
        kinds = self._kinds[cells] * (np.cumsum(self._sizes[cells], 1) - self._sizes[cells] < NEIGHBOURS)
        ends = np.cumsum(kinds.ravel())
        totals = kinds.sum(1, keepdims=True)
        # Evenly spaced among each state's candidates, which are numbered through all states.
        picks = ends.reshape(kinds.shape)[:, -1:] - totals + np.arange(NEIGHBOURS) * totals // NEIGHBOURS
        slots = np.searchsorted(ends, picks, side="right")
        return (np.cumsum(self._kinds)[cells.ravel()[slots]] - (ends[slots] - picks)).astype(np.int32)

    def _distances(self, near: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(self._actions[near] - actions[:, None]).mean(-1))

    def uncovered(self, actions: np.ndarray) -> np.ndarray:
        """Return whether the action at each of `steps.places` is unlike all that the log tried near there."""
        blocks = zip(self._near, np.split(actions, range(BLOCK, len(actions), BLOCK)), strict=True)
        return np.concatenate([self._distances(*block).min(1) for block in blocks]) > self._tolerance
