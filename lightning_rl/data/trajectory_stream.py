"""Batches from logged episodes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.data.learner import Learner, Run
from lightning_rl.datasets import Trajectories
from lightning_rl.datasets.selection import rows_of
from lightning_rl.datasets.windows import WindowArrays, Windows
from lightning_rl.spaces import Group
from lightning_rl.state import State
from lightning_rl.tensors import as_tensors, move, to_tensordict
from lightning_rl.training.loop import EPOCHS, Stream

# Logs are written, and ranks agree to stop, between rounds.
ROUND_UPDATES = 50


@dataclass(frozen=True)
class TrainingSplit:
    """The episodes that a run trains on, and all that it may take statistics from.

    Attributes:
        delayed: Whether each episode's reward was moved to its last step.
        share: The share of each batch that they make up. Envs give the rest.
    """

    data: Trajectories
    episodes: np.ndarray
    group: Group
    delayed: bool
    share: float = 1.0

    def reward_size(self) -> float:
        """Return the root mean square of the rewards."""
        assert self.data.rewards is not None
        return float(np.sqrt(np.square(self.data.rewards[rows_of(self.data, self.episodes)]).mean(dtype=np.float64)))

    def every_window(self, length: int, device: torch.device) -> Iterator[TensorDict]:
        """Yield each window once, in large batches."""
        windows = Windows(self.data, self.episodes, self.group, length, returns=False)
        size = max(1, 2**20 // (length * sum(part.size for part in self.group.observation)))
        for start in range(0, len(windows), size):
            yield as_batch(windows[np.arange(start, min(start + size, len(windows)))], device)


class OfflineLearner(Learner, Protocol):
    """An algorithm that learns from windows. `OfflineAlgorithm` documents the members."""

    batch_size: int
    context_length: int
    uses_returns: bool

    def adapt(self, split: TrainingSplit) -> None: ...

    def relabel(self, split: TrainingSplit) -> Trajectories: ...


def as_batch(window: WindowArrays, device: torch.device) -> TensorDict:
    """Turn windows into a TensorDict of `[batch, time]`."""
    return to_tensordict(move(as_tensors(window), device), window["mask",].shape[:2])


class TrajectoryStream(Stream):
    """Each round is a few updates' worth of batches, drawn from this rank's generator.

    Args:
        windows: What the batches are made of. With None the learner draws them, as a replay algorithm does.
    """

    unit = "updates"

    def __init__(
        self, learner: OfflineLearner, run: Run, windows: Windows | None, epoch_length: int | None, accumulate: int
    ) -> None:
        self.windows, self.batch_size, self.accumulate = windows, learner.batch_size, accumulate
        self.total = run.total or 0
        self._position = learner.updates
        super().__init__(learner, run, epoch_length)

    @property
    def position(self) -> int:
        return self._position

    @property
    def step(self) -> int:
        return self.learner.updates

    def _gather(self) -> TensorDict:
        start, epochs = self._position, self._epoch_reached() + 1
        epoch_end = epochs * self.epoch_length if self.epoch_length else math.ceil(epochs * self.total / EPOCHS)
        self._position = min(start + ROUND_UPDATES, epoch_end, self.total)
        return TensorDict({"batches": torch.tensor((self._position - start) * self.accumulate)}, ())

    def _make_batches(self, experience: TensorDict) -> Iterator[TensorDict]:
        if self.windows is None:
            yield from self.learner.batches(TensorDict({"updates": experience["batches"]}))
            return
        for _ in range(int(experience["batches"])):
            yield as_batch(self.windows.sample(self.batch_size, self.run.rng), self.learner.device)

    def take(self) -> TensorDict | None:
        self.run.progress = min((self.learner.updates + 0.5) / self.total, 1.0)
        return super().take()

    def state_dict(self) -> State:
        return {**super().state_dict(), "position": self._position}

    def load_state_dict(self, state: State) -> None:
        self._position = state["position"]
        self._epoch = self._epoch_reached()
        super().load_state_dict(state)
