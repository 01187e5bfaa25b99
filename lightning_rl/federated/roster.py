"""Who takes part in a federation, and how far each client has come. Every process has the same roster."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch.nn.functional import pad

from lightning_rl.distributed import World
from lightning_rl.errors import UsageError
from lightning_rl.state import State

FRAMES, UPDATES, DONE = range(3)


class Roster:
    """The clients' counts. One that joins or returns starts where the others are, so that all of them end together.

    Attributes:
        counts: Each client's frames and updates, and whether it is done.
        missed: The frames and updates within `counts` that passed while the client was away.
        absent: The clients that are left out, or were dropped.
        arrivals: The clients that joined or returned when this `fit` started.
        merging: Whether each client has yet to reach its fine-tuning.
        merges: The merges so far.
    """

    def __init__(self, saved: State | None = None) -> None:
        saved = saved or {}
        self.counts = torch.tensor(saved.get("counts", []), dtype=torch.int64).view(-1, 3)
        self.missed = torch.tensor(saved.get("missed", [[0, 0]] * len(self.counts)), dtype=torch.int64).view(-1, 2)
        self.absent: set[int] = set(saved.get("absent", ()))
        self.arrivals: set[int] = set()
        self.merging: list[bool] = []
        self.merges: int = saved.get("merges", 0)

    def state_dict(self) -> State:
        """Return what the constructor takes."""
        tables = {"counts": self.counts.tolist(), "missed": self.missed.tolist()}
        return tables | {"absent": sorted(self.absent), "merges": self.merges}

    def is_new(self, number: int) -> bool:
        """Whether a client has yet to collect its first frame."""
        return bool(self.counts[number, FRAMES] == self.missed[number, FRAMES])

    @property
    def present(self) -> list[int]:
        """The numbers of the clients that take part."""
        return [number for number in range(len(self.counts)) if number not in self.absent]

    @property
    def clock(self) -> list[int]:
        """The mean frames and updates of the clients that take part."""
        present = self.present
        return (self.counts[present, :DONE].sum(0) // max(1, len(present))).tolist()

    @property
    def totals(self) -> list[int]:
        """The frames that all clients have collected, and the updates that they have made."""
        return (self.counts[:, :DONE] - self.missed).sum(0).tolist()

    @property
    def all_done(self) -> bool:
        """Whether every client that takes part has reached the end of its run."""
        return bool(self.counts[self.present, DONE].all())

    @property
    def fine_tuning(self) -> bool:
        """Whether the last merge is over."""
        return not any(self.merging)

    def admit(self, size: int, left_out: Collection[int]) -> None:
        """Start a `fit` with `size` clients, of which those past the end of the roster are new."""
        if size < len(self.counts):
            raise UsageError(
                f"The run has {len(self.counts)} clients, and cannot be resumed with {size}. Keep every client in its "
                "place in the list, and give the numbers of those that stay away as left_out."
            )
        clock, new = torch.tensor(self.clock), range(len(self.counts), size)
        self.counts, self.missed = (pad(table, (0, 0, 0, len(new))) for table in (self.counts, self.missed))
        self.arrivals, self.absent = {*self.absent, *new} - set(left_out), set(left_out)
        for number in self.arrivals:
            behind = (clock - self.counts[number, :DONE]).clamp(min=0)
            self.counts[number, :DONE] += behind
            self.missed[number] += behind

    def update(self, own: Mapping[int, tuple[int, int, bool, bool]], world: World) -> None:
        """Tell every process the `counts` and `merging` of this one's clients."""
        table = torch.zeros(len(self.counts), 4, dtype=torch.int64)
        for number, row in own.items():
            table[number] = torch.tensor(row)
        table, present = world.sum(table), self.present
        self.counts[present], self.merging = table[present, :3], table[:, 3].bool().tolist()

    def choose(self, count: int, rng: np.random.Generator) -> list[int]:
        """Return a round's clients: those that have trained least, and at random among equals."""
        counts, fine_tuning = self.counts.tolist(), self.fine_tuning
        waiting = [
            number
            for number in rng.permutation(len(counts)).tolist()
            if number not in self.absent and not counts[number][DONE] and (fine_tuning or self.merging[number])
        ]
        return sorted(sorted(waiting, key=lambda number: counts[number][UPDATES])[:count])
