"""What the data side and an algorithm know of each other."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.compile.parts import CompiledParts
from lightning_rl.distributed import World
from lightning_rl.envs.goals import Goals
from lightning_rl.policy import Actors
from lightning_rl.replay.log import TrainingSplit
from lightning_rl.seeding import derive_seed

# A run has this many epochs unless their length is given.
EPOCHS = 20


@dataclass(frozen=True)
class Limits:
    """The Trainer's own ends of a run, where it has them, and the batches that make one update."""

    max_steps: int | None = None
    max_epochs: int | None = None
    accumulate: int = 1


@dataclass
class Run:
    """One rank's view of a training run.

    Attributes:
        num_envs: The envs on this rank; 0 offline.
        total: Where the run ends, in frames (offline: in updates), if that is known.
        epoch_length: An epoch's length in the same unit, if it is not a share of the run.
        max_steps: The updates that schedules follow where there is no total.
        step_limit: The steps after which the envs cut an episode, where that is known.
        progress: The share of the run that is done, from 0 to 1, taken at the middle of the present rollout.
        rng: The generator for shuffling and sampling batches. Each rank has its own.
    """

    seed: int = 0
    world: World = field(default_factory=World)
    num_envs: int = 0
    total: int | None = None
    epoch_length: int | None = None
    max_steps: int | None = None
    step_limit: int | None = None
    progress: float = 0.0
    rng: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.derive("batches"))

    def derive(self, stream: str) -> int:
        """Return the seed of one of this rank's random streams."""
        return derive_seed(self.seed, stream, self.world.rank)

    def epoch_at(self, position: int) -> int:
        """Return the number of epochs that are over at this frame or update. The run must have a total or a length."""
        if self.epoch_length:
            return position // self.epoch_length
        assert self.total
        return position * EPOCHS // self.total

    def end_of_epoch(self, position: int) -> int:
        """Return where the epoch ends that this frame or update lies in."""
        epochs = self.epoch_at(position) + 1
        if self.epoch_length:
            return epochs * self.epoch_length
        assert self.total
        return -(-epochs * self.total // EPOCHS)


@dataclass(frozen=True)
class RolloutSize:
    """How much each env contributes to a rollout: a number of steps, or of whole episodes."""

    steps: int = 0
    episodes: int = 0


class Player(Protocol):
    """What an evaluation needs of an algorithm. `Algorithm` documents the members."""

    actors: Actors

    @property
    def device(self) -> torch.device: ...

    def check_finite(self, value: float) -> None: ...


class Learner(Player, Protocol):
    """What a run's data needs of an algorithm."""

    frames: int
    updates: int
    action_kinds: tuple[str, ...]
    default_num_envs: int
    compiled_parts: CompiledParts

    @property
    def accepts_stale_rollouts(self) -> bool: ...

    @property
    def needs_goals(self) -> bool: ...

    @property
    def keeps_rollouts(self) -> bool: ...

    @property
    def batches_per_update(self) -> int: ...

    def begin(self, run: Run) -> None: ...

    def learn_from_log(self, split: TrainingSplit) -> None: ...

    def held_out_batches(self, split: TrainingSplit, count: int | None) -> Iterator[TensorDict]: ...

    def use_goals(self, goals: Goals) -> None: ...

    def rollout_size(self) -> RolloutSize: ...

    def before_rollout(self) -> None: ...

    def training_batches(self, data: Any, limits: Limits) -> Iterator[TensorDict]: ...

    def batches_for_own_loop(self, data: Any, max_steps: int | None) -> Iterator[TensorDict]: ...

    def precision(self) -> AbstractContextManager[object]: ...


@contextmanager
def blaming_divergence(learner: Player) -> Iterator[None]:
    """Name the loss as the cause if the envs fail on the actions of weights that are no longer finite."""
    try:
        yield
    except Exception:
        check_actors(learner)
        raise


def check_actors(learner: Player) -> None:
    """Stop the run if the actors have diverged. On a GPU the loss is checked only when it is logged."""
    for weights in learner.actors.parameters():
        learner.check_finite(weights.abs().max().item() if weights.numel() else 0.0)
