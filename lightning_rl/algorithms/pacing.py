"""How many updates a replay algorithm's frames earn it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """Frames are counted over all `ranks`, and updates on each, so that every rank makes the same number.

    Args:
        prefill: The first frames, which earn nothing.
        total: The frames of the whole run, if it has such a limit.
    """

    updates_per_frame: float
    prefill: int
    ranks: int
    total: int | None

    def earned(self, frames: int) -> int:
        """Return the updates that so many frames earn in all."""
        return math.floor(self.updates_per_frame / self.ranks * max(0, frames - self.prefill) + 1e-6)

    def between(self, before: int, after: int, last: bool) -> int:
        """Return the updates that a rollout adds. The `last` gets at least one, since a run must end on a batch."""
        return max(self.earned(after) - self.earned(before), int(last))

    def planned(self, rollout_frames: int, rollouts: int) -> int:
        """Return the updates that will have been made after so many rollouts of this size."""
        before, after = (rollouts - 1) * rollout_frames, rollouts * rollout_frames
        return self.earned(before) + self.between(before, after, after >= (self.total or 0))


def default_prefill(total: int | None) -> int:
    """Return 1000 frames, or a quarter of a short run."""
    return int(min(1000, (total or math.inf) / 4))
