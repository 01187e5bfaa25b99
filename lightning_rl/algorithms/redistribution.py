"""Spreading each episode's return over its steps, for a Decision Transformer whose rewards all come at the end.

A step's reward is estimated as a linear function of its observation and action, which is fitted to the returns alone.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_rl.data.trajectory_stream import TrainingSplit
from lightning_rl.datasets import Trajectories
from lightning_rl.functional.regression import ridge
from lightning_rl.policy.decision import DecisionActor


def fit_rewards(actor: DecisionActor, split: TrainingSplit) -> None:
    """Set the actor's `reward_weights`, so that each episode's estimated rewards add up to about its return."""
    sums = torch.zeros(split.data.episodes, len(actor.reward_weights), dtype=torch.float64)
    for rows, features in _features(actor, split):
        sums.index_add_(0, torch.from_numpy(split.data.episode_of(rows)), features.cpu().double())
    actor.reward_weights.copy_(ridge(sums[split.episodes], torch.from_numpy(split.data.returns[split.episodes])))


def with_estimated_rewards(actor: DecisionActor, split: TrainingSplit) -> Trajectories:
    """Return the log with the actor's estimates as rewards. Each last step makes up the rest of its return."""
    data, rewards = split.data, np.zeros(split.data.steps, np.float32)
    for rows, features in _features(actor, split):
        rewards[rows] = (features * actor.reward_weights).sum(-1).cpu().numpy()
    rewards[data.last_rows] += data.returns - np.add.reduceat(rewards, data.starts, dtype=np.float64)
    return replace(data, rewards=rewards)


def _features(actor: DecisionActor, split: TrainingSplit) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the rows of the split's steps and their features, in large batches."""
    starts, lengths = split.data.starts[split.episodes], split.data.lengths[split.episodes]
    rows = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
    for steps in split.every_window(1, actor.reward_weights.device):
        yield rows[: len(steps)], actor.reward_features(steps["observation"], steps["action"])[:, 0]
        rows = rows[len(steps) :]
