"""The one training loop, and how long it will run."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.compile.graph import doubt_graphs
from lightning_rl.data.learner import EPOCHS, Limits, Run
from lightning_rl.data.streams import Stream
from lightning_rl.replay.sampler import Draw, as_batch
from lightning_rl.state import State
from lightning_rl.tensors import flatten, pack, unpack

Drawn: TypeAlias = Draw | TensorDict


class Learner(Protocol):
    """What the loop needs of an algorithm. `Algorithm` documents the members."""

    updates: int

    @property
    def device(self) -> torch.device: ...

    def store(self, rollout: TensorDict) -> TensorDict: ...


class Loop:
    """A run, in rounds. A round starts only after the last batch of the one before has been trained on.

    The Trainer, a compiled step, a federation's client and `data.batches` all iterate over it. They may stop after any
    batch, and the next iteration goes on from there. It outlives Lightning's epochs, and can be saved after any batch.

    Args:
        draws: Yields a round's batches, or what they will be read from.
        doubts_graphs: Whether the hooks that come with a rollout may change the work of a compiled graph.

    Attributes:
        latest: What was last handed out.
    """

    def __init__(
        self,
        learner: Learner,
        stream: Stream,
        draws: Callable[[TensorDict], Iterator[Drawn]],
        doubts_graphs: bool = False,
    ) -> None:
        self.learner = learner
        self.stream = stream
        self.run = stream.run
        self.latest: Drawn | None = None
        self._draws = draws
        self._doubts_graphs = doubts_graphs
        self._round = _Round()
        self.plan_updates(self.run.max_steps)

    def __iter__(self) -> Iterator[Drawn]:
        """Collect, store, then for each batch update. The caller reads the batch, updates, and calls `finish_batch`."""
        while True:
            if self._round.look_ahead() is None:
                if self.stream.finished:
                    return
                start = self.end_round()
                rollout = self.stream.collect()
                experience = self.learner.store(rollout)
                del rollout
                self._begin_round(experience, start)
                del experience  # So that it is freed before the next is made.
            else:
                if self._planned_updates:
                    self.run.progress = min((self.learner.updates + 0.5) / self._planned_updates, 1.0)
                self.latest = self._round.take()
                yield self.latest

    def batches(self) -> Iterator[TensorDict]:
        """Iterate, and read each batch."""
        return map(as_batch, self)

    def end_round(self) -> int:
        """Free the last round's experience, and return the position at which the next one starts."""
        self._round = _Round()
        self.latest = None
        if self._doubts_graphs:
            doubt_graphs()
        return self.stream.position

    def _begin_round(self, experience: TensorDict, start: int) -> None:
        if total := self.run.total:
            self.run.progress = (start + min(self.stream.position, total)) / 2 / total
        self._round = _Round(self._draws(experience), experience, self._run_state())

    # Where it stands.

    def look_ahead(self) -> Drawn | None:
        """Return the present round's next batch, if it has one, without handing it out. No new round is started."""
        return self._round.look_ahead()

    @property
    def between_rounds(self) -> bool:
        """Whether `look_ahead` has found the present round to be over."""
        return self._round.over

    @property
    def mid_round(self) -> bool:
        """Whether the present round may have more batches."""
        return self._round.experience is not None and not self._round.over

    @property
    def done(self) -> bool:
        """Whether the run is known to have no more batches."""
        return self.stream.finished and not self.mid_round

    @property
    def epoch_over(self) -> bool:
        """Whether the batch last handed out is known to be the last of its epoch."""
        return self._round.over and (self.stream.finished or self._epoch_reached() > self._epoch)

    def end_epoch(self) -> None:
        """Start counting the next epoch."""
        self._epoch = self._epoch_reached()

    def plan_updates(self, max_steps: int | None) -> None:
        """Set the number of updates that schedules and epochs follow, unless those follow frames."""
        if self.stream.unit == "updates":
            self._planned_updates = self.run.total
        else:
            self._planned_updates = None if self.run.total else max_steps
        self.end_epoch()

    def _epoch_reached(self) -> int:
        if self.run.total or self.run.epoch_length:
            return self.run.epoch_at(self.stream.position)
        return self.learner.updates * EPOCHS // self._planned_updates if self._planned_updates else 0

    # Saving it.

    def _run_state(self) -> State:
        """Return all of the run that a round's batches may depend on."""
        return {"rng": self.run.rng.bit_generator.state, "progress": self.run.progress}

    def _set_run_state(self, state: State) -> None:
        self.run.rng.bit_generator.state = state["rng"]
        self.run.progress = state["progress"]

    def state_dict(self) -> State:
        """Return this rank's place in the run, as tensors and primitives."""
        state = self._run_state() | self.stream.state_dict()
        if self.mid_round:
            now = self._round
            pending = None if now.pending is None else _packed(now.pending)
            state["round"] = (pack(now.experience), now.start, now.drawn, pending, self._epoch)
        return state

    def load_state_dict(self, state: State) -> None:
        """Go on from a saved place, by drawing the round again up to there. The learner must have been restored."""
        self.stream.load_state_dict(state)
        self.end_epoch()
        if "round" in state:
            packed, start, drawn, pending, epoch = state["round"]
            experience = unpack(packed, self.learner.device)
            self._set_run_state(start)
            self._round = _Round(self._draws(experience), experience, start)
            self._round.skip(drawn, pending, self.learner.device)
            self._epoch = min(epoch, self._epoch)
        self._set_run_state(state)


class _Round:
    """The batches that are made of one round's experience, with a view of the next one.

    Attributes:
        start: The run's state from before the first batch was drawn.
        drawn: How often a batch has been asked for.
        pending: The batch that has been drawn but not yet taken.
        over: Whether the batches have run out.
    """

    def __init__(
        self,
        batches: Iterator[Drawn] | None = None,
        experience: TensorDict | None = None,
        start: State | None = None,
    ) -> None:
        self._batches = batches or iter(())
        self.experience = experience
        self.start = start
        self.drawn = 0
        self.pending: Drawn | None = None
        self.over = False

    def look_ahead(self) -> Drawn | None:
        if self.pending is None and not self.over:
            self.pending = next(self._batches, None)
            self.over = self.pending is None
            self.drawn += 1
        return self.pending

    def take(self) -> Drawn:
        batch = self.pending
        self.pending = None
        return batch

    def skip(self, drawn: int, pending: State | None, device: torch.device) -> None:
        """Draw so many batches again. If one was pending, it is the last of them."""
        last = deque(itertools.islice(self._batches, drawn), maxlen=1)
        self.drawn = drawn
        if pending is not None and last:
            self.pending = _unpacked(pending, last[0], device)


def _packed(drawn: Drawn) -> State:
    if not isinstance(drawn, Draw):
        return pack(drawn)
    tensors = {key: torch.as_tensor(values).cpu().clone() for key, values in drawn.choice.items()}
    return {"tensors": tensors, "shape": tuple(drawn.shape)}


def _unpacked(packed: State, again: Drawn, device: torch.device) -> Drawn:
    """Undo `_packed`, given the same batch as it was drawn `again`, perhaps with newer priorities.

    That one stands in if it is drawn in another way, as on another device.
    """
    saved = packed["tensors"]
    if saved.keys() != (again.choice if isinstance(again, Draw) else flatten(again)).keys():
        return again
    if not isinstance(again, Draw):
        return unpack(packed, device)
    choice = {
        key: saved[key].numpy() if isinstance(values, np.ndarray) else saved[key].to(device)
        for key, values in again.choice.items()
    }
    return again._replace(shape=tuple(packed["shape"]), choice=choice)


@dataclass(frozen=True)
class Plan:
    """A whole run's epochs and updates, and the batches of its longest epoch. A run may turn out shorter."""

    epochs: int
    updates: int
    longest_epoch: int


def plan_run(run: Run, round_length: int, batches_of: Callable[[int], int], limits: Limits) -> Plan:
    """Go through the epochs as the loop will.

    Args:
        round_length: In frames, or offline in updates.
        batches_of: Returns the number of batches that the run's first so many rounds give.
    """
    assert run.total is not None
    last_round = math.ceil(run.total / round_length)
    rounds = epochs = updates = longest = 0
    while rounds < last_round and epochs != limits.max_epochs and updates < (limits.max_steps or math.inf):
        before = batches_of(rounds)
        rounds = min(math.ceil(run.end_of_epoch(rounds * round_length) / round_length), last_round)
        while rounds < last_round and batches_of(rounds) == batches_of(rounds - 1):  # An epoch ends on a batch.
            rounds += 1
        batches = batches_of(rounds) - before
        epochs += 1
        updates += math.ceil(batches / limits.accumulate)
        longest = max(longest, batches)
    return Plan(epochs, updates, longest)
