"""Where a run's experience comes from, a round at a time: from envs, or from a log."""

import warnings
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDict

from lightning_rl.data.collector import TightCollector
from lightning_rl.data.learner import Learner, Run, check_actors
from lightning_rl.data.opponents import OpponentPool, Rivalry
from lightning_rl.envs.episodes import Episode
from lightning_rl.state import State

if TYPE_CHECKING:
    from lightning_rl.data.torchrl_collector import TorchRLCollector

# The updates in a round on a log. Metrics are logged, and ranks agree to stop, between rounds.
ROUND_UPDATES = 50


class Stream(ABC):
    """What `training/loop.py` collects from. It can be saved after any round.

    Attributes:
        unit: What `position` counts.
        rivalry: What watches for opposed rewards, on rank 0 of a run that has not been told of any.
    """

    unit = "frames"
    rivalry: Rivalry | None = None

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    @abstractmethod
    def position(self) -> int:
        """How far the run has come, over all ranks, counting the whole of the present round."""

    @abstractmethod
    def collect(self) -> TensorDict:
        """Return the next round's rollout. Where the run has no envs, it only describes the round."""

    @property
    def step(self) -> int:
        """The x axis of the logged metrics."""
        return self.position

    @property
    def finished(self) -> bool:
        """Whether the last round has been collected."""
        return self.run.total is not None and self.position >= self.run.total

    def take_episodes(self) -> list[Episode]:
        """Return the training episodes that ended on this rank since the last call."""
        return []

    def running_episodes(self) -> list[Episode]:
        """Return this rank's episodes in progress, as far as they have come."""
        return []

    def close(self) -> None:  # noqa: B027
        """Release envs and processes. `state_dict` still works afterwards."""

    def state_dict(self) -> State:
        """Return this rank's place, as tensors and primitives."""
        return {}

    def load_state_dict(self, state: State) -> None:  # noqa: B027
        """Go on from a saved place. The learner must have been restored first."""

    def load_shared_state(self, state: State) -> None:  # noqa: B027
        """Take only the part of a saved place that is the same on all ranks, whatever their number."""


class RolloutStream(Stream):
    """Each round is a rollout with the latest weights.

    Args:
        pool: The earlier versions that the policy plays against, if it does.
    """

    def __init__(
        self,
        learner: Learner,
        run: Run,
        collector: "TightCollector | TorchRLCollector",
        pool: OpponentPool | None = None,
        rivalry: Rivalry | None = None,
    ) -> None:
        super().__init__(run)
        self.learner = learner
        self.collector = collector
        self.pool = pool
        self.rivalry = rivalry
        self.closed = False

    @property
    def position(self) -> int:
        return self.learner.frames

    def collect(self) -> TensorDict:
        self.learner.before_rollout()
        if self.pool is not None:
            self.pool.update(self.learner.frames)
        try:
            return self.collector.collect()
        except Exception:
            check_actors(self.learner)  # The envs may be the first to notice that the weights have diverged.
            raise

    def take_episodes(self) -> list[Episode]:
        episodes = self.collector.take_episodes()
        if self.rivalry is not None:
            self.rivalry.note(episodes)
        return episodes

    def running_episodes(self) -> list[Episode]:
        return self.collector.running_episodes()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.collector.shutdown()

    def state_dict(self) -> State:
        state = {"collector": dict(self.collector.state_dict())}
        if self.pool is not None:
            state["pool"] = self.pool.state_dict()
        return state

    def load_shared_state(self, state: State) -> None:
        if self.pool is not None:
            self.pool.load_state_dict(state["pool"])

    def load_state_dict(self, state: State) -> None:
        self.load_shared_state(state)
        restored = self.collector.load_state_dict(state["collector"])
        if self.run.world.total(not restored) and self.run.world.rank == 0:
            warnings.warn(
                "The episodes in progress cannot be played again from their seeds and actions, so new ones start. "
                "The run goes on, but not exactly as one that never stopped.",
                stacklevel=1,
            )


class LogStream(Stream):
    """Each round asks for a few updates' worth of batches, which the learner draws from the log that it was given."""

    unit = "updates"

    def __init__(self, learner: Learner, run: Run) -> None:
        super().__init__(run)
        self.learner = learner
        self._position = learner.updates

    @property
    def position(self) -> int:
        return self._position

    @property
    def step(self) -> int:
        return self.learner.updates

    def collect(self) -> TensorDict:
        assert self.run.total is not None
        start = self._position
        self._position = min(start + ROUND_UPDATES, self.run.end_of_epoch(start), self.run.total)
        return TensorDict({"updates": torch.tensor((self._position - start) * self.learner.batches_per_update)})

    def state_dict(self) -> State:
        return {"position": self._position}

    def load_state_dict(self, state: State) -> None:
        self._position = state["position"]
