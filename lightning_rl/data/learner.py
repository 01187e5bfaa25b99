"""All that the data side knows of an algorithm."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.distributed import World
from lightning_rl.envs.goals import Goals
from lightning_rl.policy import Actors
from lightning_rl.seeding import derive_seed
from lightning_rl.state import State


@dataclass
class Run:
    """One rank's view of a training run.

    Attributes:
        num_envs: The envs on this rank; 0 offline.
        total: Where the run ends, in frames (offline: in batches), if that is known.
        progress: The share of the run that is done, from 0 to 1, taken at the middle of the present rollout.
        rng: The generator for shuffling and sampling batches. Each rank has its own.
        goals: What the env would pay for other goals, if the algorithm has `hindsight_goals`. A copy has none.
    """

    seed: int = 0
    world: World = field(default_factory=World)
    num_envs: int = 0
    total: int | None = None
    progress: float = 0.0
    rng: np.random.Generator = field(init=False)
    goals: Goals | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.derive("batches"))

    def __getstate__(self) -> State:
        return vars(self) | {"goals": None}

    def derive(self, stream: str) -> int:
        """Return the seed of one of this rank's random streams."""
        return derive_seed(self.seed, stream, self.world.rank)


@dataclass(frozen=True)
class RolloutSize:
    """How much each env contributes to a rollout: a number of steps, or of whole episodes."""

    steps: int = 0
    episodes: int = 0


class Learner(Protocol):
    """An algorithm. `Algorithm` documents the members."""

    run: Run
    frames: int
    updates: int
    actors: Actors
    default_num_envs: int
    off_policy: bool
    data_module: str

    @property
    def accepts_stale_rollouts(self) -> bool: ...

    @property
    def wants_compile(self) -> bool: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def rollout_device(self) -> torch.device | None: ...

    def start_afresh(self) -> None: ...

    def planned_batches(self, run: Run) -> Callable[[int], int] | None: ...

    def begin(self, run: Run) -> None: ...

    def rollout_size(self) -> RolloutSize: ...

    def begin_round(self) -> None: ...

    def before_rollout(self) -> None: ...

    def prepare(self, rollout: TensorDict) -> TensorDict: ...

    def batches(self, experience: TensorDict) -> Iterator[TensorDict]: ...

    def finish_batch(self, batch: TensorDict, updated: bool = True) -> None: ...

    def check_finite(self, value: float) -> None: ...

    def precision(self) -> AbstractContextManager[object]: ...

    def loss(self, batch: TensorDict) -> torch.Tensor: ...


@contextmanager
def blaming_divergence(learner: Learner) -> Iterator[None]:
    """Name the loss as the cause if the envs fail on the actions of weights that are no longer finite.

    On a GPU the loss is checked only when it is logged, so the envs may be the first to notice.
    """
    try:
        yield
    except Exception:
        for weights in learner.actors.parameters():
            learner.check_finite(weights.abs().max().item() if weights.numel() else 0.0)
        raise
