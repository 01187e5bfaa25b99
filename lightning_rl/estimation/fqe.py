"""Fitted Q evaluation (Le et al., 2019) over a finite horizon, with no discount.

    Q_0 = 0
    Q_h = fit((s, a) -> r + [not terminal] * Q_{h-1}(s', policy(s')))
    return = mean Q_H(s_0, policy(s_0))

The fit is a weighted mean over the nearest logged steps. Unlike a network, such a mean cannot diverge (Gordon, 1995),
and a round of it is one sparse product, so a horizon of hundreds of steps takes a second.
"""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from lightning_rl.estimation.features import Outcomes
from lightning_rl.estimation.steps import BLOCK, Steps

NEIGHBOURS, RIDGE = 8, 0.02
# Where less than this share of the neighbours say what followed, logged episodes end, and so does the policy's.
LEAST_KNOWN = 0.25


def search_slack(dimensions: int) -> float:
    """Return by what share a neighbour may be further than the true one. An exact search is slow in many dimensions."""
    return 0.0 if dimensions <= 6 else min(dimensions / 8, 3.0)


def _centred(shares: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Tilt the neighbours' shares, `[queries, k]`, as a local linear fit would, but keep them a weighted mean.

    Neighbours lie mostly where the log is dense. With even shares, every step would drift there.
    """
    miss = np.einsum("qk,qkd->qd", shares, offsets)
    spread = np.sqrt(shares)[..., None] * (offsets - miss[:, None])
    gram = spread @ spread.transpose(0, 2, 1)
    gram += (RIDGE * np.einsum("qkk->q", gram) + 1e-9)[:, None, None] * np.eye(shares.shape[1])
    tilted = (shares - np.sqrt(shares) * np.linalg.solve(gram, spread @ miss[..., None])[..., 0]).clip(0)
    return tilted / tilted.sum(1, keepdims=True)


class FittedQ:
    """One fit, in which each episode counts `weights` times, as a bootstrap draws it."""

    def __init__(self, steps: Steps, weights: np.ndarray) -> None:
        self.steps, self._start_weights = steps, weights[steps.started]
        self._rows = np.flatnonzero(weights[steps.episodes])
        own = weights[steps.episodes[self._rows]].astype(np.float64)
        self._outcomes = Outcomes(steps, weights[steps.episodes])
        # Equal steps form one cell, so that all of them count, however many there are.
        pairs = np.hstack([steps.states, steps.actions])[self._rows]
        _, first, cells = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        self._in_cell = sparse.csr_array((own, (cells.ravel(), np.arange(len(own)))))
        self._counts, self._sizes = self._in_cell.sum(1), np.bincount(cells.ravel())
        features, rewards = self._outcomes(steps.states[self._rows[first]], steps.actions[self._rows[first]])
        self._tree, self._surprises = KDTree(features), steps.rewards[self._rows] - rewards[cells.ravel()]

    def _averager(self, features: np.ndarray) -> sparse.csr_array:
        """Return the matrix that averages, for each query, over the nearest cells that hold enough steps."""
        count = min(NEIGHBOURS, self._tree.n)
        cells = self._tree.query(features, range(1, count + 1), eps=search_slack(self._tree.m))[1]
        needed = np.cumsum(self._sizes[cells], 1) - self._sizes[cells] < NEIGHBOURS
        shares = self._counts[cells] * needed
        shares /= shares.sum(1, keepdims=True)
        for part in map(slice, range(0, len(cells), BLOCK), range(BLOCK, len(cells) + BLOCK, BLOCK)):
            shares[part] = _centred(shares[part], self._tree.data[cells[part]] - features[part, None])
        layout = ((shares / self._counts[cells]).ravel(), cells.ravel(), np.arange(0, cells.size + 1, count))
        return sparse.csr_array(layout, (len(cells), self._tree.n))

    def evaluate(self, actions: np.ndarray, horizon: int, *others: np.ndarray) -> np.ndarray:
        """Return the policy's expected return, and then the expected sum over its steps of each of `others`.

        Args:
            actions: The policy's action at each of `steps.places`.
            others: Arrays with a number for each of the places.
        """
        steps, moves = self.steps, len(self._rows)
        places = np.concatenate([self._rows, np.arange(len(steps), len(steps.places))])
        features, rewards = self._outcomes(steps.places[places], actions[places])
        fit = self._averager(features)
        # The neighbours lead to the same place, but may pay otherwise. So they only correct the predicted reward.
        rewards = (rewards + fit @ (self._in_cell @ self._surprises)).clip(steps.rewards.min(), steps.rewards.max())
        gains = np.column_stack([rewards, *(each[places] for each in others)])
        known = ~steps.open_ended[self._rows]
        onward = self._in_cell @ sparse.diags_array((known & ~steps.terminal[self._rows]).astype(np.float64))
        known_share = (fit @ (self._in_cell @ known.astype(np.float64))).clip(LEAST_KNOWN)[:, None]
        values = np.zeros_like(gains)
        for _ in range(horizon):
            values = gains + fit @ (onward @ values[:moves]) / known_share
        return np.average(values[moves:], 0, self._start_weights)
