"""The stream of training batches."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensordict import TensorDict

from lightning_rl.data.learner import Learner, Run
from lightning_rl.envs.batch import Episode
from lightning_rl.state import State
from lightning_rl.tensors import pack, unpack

EPOCHS = 20
# More batches than any epoch has.
LENGTH_BOUND = 2**31 - 1


@dataclass(frozen=True)
class Limits:
    """The Trainer's own ends of a run, where it has them."""

    max_steps: int | None = None
    max_epochs: int | None = None
    accumulate: int = 1


class Stream(ABC):
    """Batches in rounds: each round gets some experience (a rollout, online) and yields the batches made from it.

    A round starts only after the last batch of the one before has been trained on. The stream outlives Lightning's
    epochs and can be saved after any batch.

    Args:
        epoch_length: An epoch's length in the units of `position`. By default a twentieth of the run.
        max_steps: The number of updates that progress is measured against, if `run.total` is not known.

    Attributes:
        accumulate: The batches that make one update.
    """

    unit = "frames"
    accumulate = 1

    def __init__(self, learner: Learner, run: Run, epoch_length: int | None, max_steps: int | None = None) -> None:
        self.learner, self.run, self.epoch_length, self.max_steps = learner, run, epoch_length, max_steps
        self._batches: Iterator[TensorDict] = iter(())
        self._experience: TensorDict | None = None
        self._round_start: State = {}
        self._drawn = 0
        self._pending: TensorDict | None = None
        self._looked = False
        self._epoch = self._epoch_reached()

    @property
    @abstractmethod
    def position(self) -> int:
        """How far the run has come, over all ranks, counting the whole of the present round."""

    @abstractmethod
    def _gather(self) -> TensorDict:
        """Start a round: advance `position` and return the round's experience."""

    def _make_batches(self, experience: TensorDict) -> Iterator[TensorDict]:
        """Yield a round's batches. This draws only from `run.rng` and changes nothing else, so it can be repeated."""
        return self.learner.batches(experience)

    @property
    def step(self) -> int:
        """The x axis of the logged metrics."""
        return self.position

    def take_episodes(self) -> list[Episode]:
        """Return the training episodes that ended on this rank since the last call."""
        return []

    def running_episodes(self) -> list[Episode]:
        """Return this rank's episodes in progress, as far as they have come."""
        return []

    def close(self) -> None:  # noqa: B027
        """Release envs and processes. `state_dict` still works afterwards."""

    @property
    def finished(self) -> bool:
        """Whether the last round has been started."""
        return self.run.total is not None and self.position >= self.run.total

    @property
    def between_rounds(self) -> bool:
        """Whether `look_ahead` has found the present round to be over."""
        return self._looked and self._pending is None

    @property
    def mid_round(self) -> bool:
        """Whether the present round may have more batches."""
        return self._experience is not None and not self.between_rounds

    @property
    def epoch_over(self) -> bool:
        """Whether the batch last handed out is known to be the last of its epoch."""
        return self.between_rounds and (self.finished or self._epoch_reached() > self._epoch)

    def end_epoch(self) -> None:
        """Start counting the next epoch, if this one is over."""
        if self.epoch_over:
            self._epoch = self._epoch_reached()

    def _epoch_reached(self) -> int:
        if self.epoch_length:
            return self.position // self.epoch_length
        if self.run.total:
            return self.position * EPOCHS // self.run.total
        return self.learner.updates * EPOCHS // (self.max_steps or LENGTH_BOUND)

    def look_ahead(self) -> TensorDict | None:
        """Return the present round's next batch, if it has one, without handing it out. No new round is started."""
        if not self._looked:
            self._pending, self._looked = next(self._batches, None), True
            self._drawn += 1
        return self._pending

    def take(self) -> TensorDict | None:
        """Hand out the present round's next batch, if it has one."""
        batch = self.look_ahead()
        if batch is not None:
            self._pending, self._looked = None, False
            if self.run.total is None and self.max_steps:
                self.run.progress = min((self.learner.updates + 0.5) / self.max_steps, 1.0)
        return batch

    def advance(self) -> TensorDict | None:
        """Start rounds until there is a batch, and return it as `look_ahead` does. None means that the run is over."""
        while self.look_ahead() is None and not self.finished:
            self._start_round()
        return self._pending

    def _start_round(self) -> None:
        self._experience = None  # Freed before the next one is made.
        before = self.position
        self._experience = self._gather()
        if self.run.total:
            self.run.progress = (before + min(self.position, self.run.total)) / 2 / self.run.total
        self._round_start = self._run_state()
        self._batches, self._drawn, self._looked = self._make_batches(self._experience), 0, False

    def __iter__(self) -> Iterator[TensorDict]:
        while self.advance() is not None:
            yield self.take()

    def _run_state(self) -> State:
        """Return all of the run that a round's batches may depend on."""
        return {"rng": self.run.rng.bit_generator.state, "progress": self.run.progress}

    def _set_run_state(self, state: State) -> None:
        self.run.rng.bit_generator.state, self.run.progress = state["rng"], state["progress"]

    def state_dict(self) -> State:
        """Return this rank's place in the stream, as tensors and primitives."""
        state = self._run_state()
        if self.mid_round:
            pending = None if self._pending is None else pack(self._pending)
            state["round"] = (pack(self._experience), self._round_start, self._drawn, pending, self._epoch)
        return state

    def load_state_dict(self, state: State) -> None:
        """Go on from a saved place. The learner must have been restored first."""
        if "round" in state:
            experience, self._round_start, self._drawn, pending, epoch = state["round"]
            self._experience = unpack(experience, self.learner.device)
            self._set_run_state(self._round_start)
            self._batches = self._make_batches(self._experience)
            for _ in itertools.islice(self._batches, self._drawn):
                pass
            self._pending = None if pending is None else unpack(pending, self.learner.device)
            self._looked, self._epoch = pending is not None, min(epoch, self._epoch)
        self._set_run_state(state)


@dataclass(frozen=True)
class Plan:
    """A whole run's epochs and updates, and the batches of its longest epoch. A run may turn out shorter."""

    epochs: int
    updates: int
    longest_epoch: int


def plan_run(
    total: int, epoch_length: int | None, round_length: int, batches_of: Callable[[int], int], limits: Limits
) -> Plan:
    """Go through the epochs as the stream will. Lengths are in frames, or offline in updates.

    Args:
        batches_of: Returns the number of batches that the run's first so many rounds give.
    """
    last_round = math.ceil(total / round_length)
    rounds = epochs = updates = longest = 0
    while rounds < last_round and epochs != limits.max_epochs and updates < (limits.max_steps or math.inf):
        position, before = rounds * round_length, batches_of(rounds)
        if epoch_length:
            boundary = (position // epoch_length + 1) * epoch_length
        else:
            boundary = math.ceil((position * EPOCHS // total + 1) * total / EPOCHS)
        rounds = min(math.ceil(boundary / round_length), last_round)
        while rounds < last_round and batches_of(rounds) == batches_of(rounds - 1):  # An epoch ends on a batch.
            rounds += 1
        batches = batches_of(rounds) - before
        epochs, updates, longest = epochs + 1, updates + math.ceil(batches / limits.accumulate), max(longest, batches)
    return Plan(epochs, updates, longest)
