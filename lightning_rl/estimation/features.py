"""What makes two steps alike: that they are expected to lead to the same place."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from lightning_rl.estimation.steps import BLOCK, Steps

WIDTH, UPDATES, BATCH, LR = 64, 800, 256, 1e-2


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
