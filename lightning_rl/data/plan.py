"""How long a run will be, worked out before it starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lightning_rl.data.stream import EPOCHS, Limits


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
