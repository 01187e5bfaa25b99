"""Fitted Q evaluation (Le et al., 2019) over a finite horizon, and whether the log covers a policy's actions.

There is no discount:

    Q_0 = 0
    Q_h = fit((s, a) -> r + [not terminal] * Q_{h-1}(s', policy(s')))
    return = mean Q_H(s_0, policy(s_0))

The fit is a weighted mean over the nearest logged steps. Unlike a network, such a mean cannot diverge (Gordon, 1995),
and a round of it is one sparse product, so a horizon of hundreds of steps takes a second.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from scipy.spatial import KDTree
from torch import nn

from lightning_rl.estimation.steps import BLOCK, Steps

WIDTH = 64
UPDATES = 800
BATCH = 256
LR = 1e-2

NEIGHBOURS = 8
RIDGE = 0.02
# Where less than this share of the neighbours say what followed, logged episodes end, and so does the policy's.
LEAST_KNOWN = 0.25

COVERAGE_NEIGHBOURS = 48
CALIBRATION_STEPS = 2000
# Continuous actions count as the same within this many half-widths of the log's range, or within the distance that
# this share of the logged actions keep from those of their own neighbours.
LEAST_TOLERANCE = 0.1
USUAL_SHARE = 0.95


class Outcomes:
    """A small network that predicts a step's next observation, its reward, and whether the log stops there.

    Args:
        weights: How often each transition counts.
    """

    def __init__(self, steps: Steps, weights: np.ndarray) -> None:
        inputs = torch.from_numpy(np.hstack([steps.states, steps.actions]))
        going = torch.from_numpy(~(steps.terminal | steps.open_ended))
        targets = torch.from_numpy(np.column_stack([steps.places[: len(steps)] - steps.states, steps.rewards]))
        self._deviation, self._mean = torch.std_mean(targets, 0, correction=0)
        targets = (targets - self._mean) / self._deviation.clamp_min(1e-12)
        counts = torch.ones_like(targets)
        counts[~going, :-1] = 0.0  # What follows is not logged, or never matters.
        self._terminates = not going.all()
        sizes = (inputs.shape[1], WIDTH, WIDTH, targets.shape[1] + 1)
        first, second, head = map(nn.Linear, sizes, sizes[1:])
        self._network = nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), head)
        optimizer = torch.optim.Adam(self._network.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, UPDATES, cycle_momentum=False)
        for rows in torch.multinomial(torch.from_numpy(weights).float(), UPDATES * BATCH, True).split(BATCH):
            outputs = self._network(inputs[rows])
            loss = ((outputs[:, :-1] - targets[rows]).square() * counts[rows]).mean()
            if self._terminates:
                loss = loss + F.binary_cross_entropy_with_logits(outputs[:, -1], (~going[rows]).float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    @torch.no_grad()
    def __call__(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each step's features, which are its next observation and its chance of ending, and its reward."""
        inputs = torch.from_numpy(np.hstack([states, actions]))
        outputs = torch.cat([self._network(block) for block in inputs.split(BLOCK)])
        predicted = (outputs[:, :-1] * self._deviation + self._mean).numpy()
        features = states + predicted[:, :-1]
        if self._terminates:
            features = np.hstack([features, outputs[:, -1:].sigmoid().numpy()])
        return features, predicted[:, -1]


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
        self.steps = steps
        self._start_weights = weights[steps.started]
        self._rows = np.flatnonzero(weights[steps.episodes])
        own = weights[steps.episodes[self._rows]].astype(np.float64)
        self._outcomes = Outcomes(steps, weights[steps.episodes])
        # Equal steps form one cell, so that all of them count, however many there are.
        pairs = np.hstack([steps.states, steps.actions])[self._rows]
        _, first, cells = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        self._in_cell = sparse.csr_array((own, (cells.ravel(), np.arange(len(own)))))
        self._counts = self._in_cell.sum(1)
        self._sizes = np.bincount(cells.ravel())
        features, rewards = self._outcomes(steps.states[self._rows[first]], steps.actions[self._rows[first]])
        self._tree = KDTree(features)
        self._surprises = steps.rewards[self._rows] - rewards[cells.ravel()]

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
        steps = self.steps
        moves = len(self._rows)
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


class Coverage:
    """An action is covered at a place if one like it was taken at one of the nearest logged observations."""

    def __init__(self, steps: Steps, rng: np.random.Generator) -> None:
        self.steps = steps
        # Equal observations form one cell. Each of the different actions that were taken in it is kept.
        states, cells = np.unique(steps.states, axis=0, return_inverse=True)
        pairs = np.unique(np.column_stack([cells.ravel(), steps.actions]), axis=0)
        self._actions = pairs[:, 1:].astype(np.float32)
        self._sizes = np.bincount(cells.ravel())
        self._kinds = np.bincount(pairs[:, 0].astype(int))
        self._tree = KDTree(states)
        self._near = [self._neighbours(steps.places[x : x + BLOCK]) for x in range(0, len(steps.places), BLOCK)]
        self._tolerance = 0.0
        if steps.group.action.continuous:
            rows = rng.choice(len(steps), min(len(steps), CALIBRATION_STEPS), replace=False)
            distances = np.sort(self._distances(self._neighbours(steps.states[rows]), steps.actions[rows]), 1)
            self._tolerance = max(LEAST_TOLERANCE, float(np.quantile(distances[:, 1], USUAL_SHARE)))  # 0 is its own.

    def _neighbours(self, states: np.ndarray) -> np.ndarray:
        """Return rows of `_actions`, `[states, COVERAGE_NEIGHBOURS]`, from the nearest cells that hold enough steps."""
        count = min(COVERAGE_NEIGHBOURS, self._tree.n)
        cells = self._tree.query(states, range(1, count + 1), eps=search_slack(self._tree.m))[1]
        kinds = self._kinds[cells] * (np.cumsum(self._sizes[cells], 1) - self._sizes[cells] < COVERAGE_NEIGHBOURS)
        ends = np.cumsum(kinds.ravel())
        totals = kinds.sum(1, keepdims=True)
        # Evenly spaced among each state's candidates, which are numbered through all states.
        picks = (
            ends.reshape(kinds.shape)[:, -1:] - totals + np.arange(COVERAGE_NEIGHBOURS) * totals // COVERAGE_NEIGHBOURS
        )
        slots = np.searchsorted(ends, picks, side="right")
        return (np.cumsum(self._kinds)[cells.ravel()[slots]] - (ends[slots] - picks)).astype(np.int32)

    def _distances(self, near: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(self._actions[near] - actions[:, None]).mean(-1))

    def uncovered(self, actions: np.ndarray) -> np.ndarray:
        """Return whether the action at each of `steps.places` is unlike all that the log tried near there."""
        blocks = zip(self._near, np.split(actions, range(BLOCK, len(actions), BLOCK)), strict=True)
        return np.concatenate([self._distances(*block).min(1) for block in blocks]) > self._tolerance
