"""The categorical value head: a critic gives the return's distribution over fixed values, and learns by cross-entropy.

DQN (as C51), DDPG (as D4PG) and XQC all use it.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.datasets.selection import rows_of
from lightning_rl.distributed import World
from lightning_rl.errors import UsageError, check_count, check_number
from lightning_rl.functional.categorical import cross_entropy, expectation, project
from lightning_rl.functional.returns import running_returns
from lightning_rl.replay.log import TrainingSplit
from lightning_rl.tensors import move

# The atoms reach this many times as far as the largest return so far, so that a critic can expect more than was seen.
HEADROOM = 1.25
# A log's returns are measured in at most so many stretches of so many steps.
STRETCHES = 512
STRETCH_STEPS = 2048


class CategoricalHead(nn.Module):
    """Says what a critic's logits stand for: the probabilities of `count` evenly spaced returns.

    Args:
        value_range: The first and the last atom. By default they lie either side of 0, and follow the largest
            discounted return seen. That does what scaling the rewards does, so only their centre is taken out.
    """

    synced_buffers = ("largest",)
    largest: Tensor

    def __init__(self, count: int, value_range: Sequence[float] | None = None) -> None:
        super().__init__()
        self.count = check_count("atoms", count, low=2)
        self.value_range = None if value_range is None else _check_range(value_range)
        self._warned = False
        if value_range is None:
            self.register_buffer("largest", torch.zeros(()))

    @property
    def reach(self) -> Tensor | float:
        """Half the distance from the first atom to the last."""
        if self.value_range is None:
            return torch.where(self.largest > 0, HEADROOM * self.largest, 1.0)
        return (self.value_range[1] - self.value_range[0]) / 2

    def atoms(self, device: torch.device) -> Tensor:
        """Return the values that the logits belong to."""
        return sum(self.value_range or ()) / 2 + self.reach * torch.linspace(-1, 1, self.count, device=device)

    def forward(self, logits: Tensor) -> Tensor:
        """Return the mean, `[..., 1]`, of the distributions that `[..., count]` logits stand for."""
        return expectation(logits.softmax(-1), self.atoms(logits.device))

    def lowest(self, logits: Tensor) -> Tensor:
        """Of `[critics, ..., count]` logits, return for each sample the probabilities that have the lowest mean."""
        probabilities = logits.softmax(-1)
        means = expectation(probabilities, self.atoms(logits.device))
        return probabilities.take_along_dim(means.argmin(0, keepdim=True), 0)[0]

    def loss(
        self, step: Transitions, log_probabilities: Tensor, following: Tensor, bonus: Tensor | float = 0.0
    ) -> Tensor:
        """Return the cross-entropy against `reward + discount * (next return + bonus)`, as `step.td_loss` would.

        Args:
            log_probabilities: `[critics, ..., count]`, of the return of the action that was taken.
            following: `[..., count]`, the probabilities of the next return.
        """
        atoms = self.atoms(following.device)
        values = step.reward + step.discount * (atoms + bonus)
        target = project(following, values, atoms)
        clipped = (following * ((values < atoms[0]) | (values > atoms[-1]))).sum(-1, keepdim=True)
        step.model.record({"train/clipped": step.mean(clipped)}, step.group)
        first = expectation(log_probabilities.detach()[0].softmax(-1), atoms)
        return step.critic_loss(cross_entropy(log_probabilities, target), first, expectation(target, atoms))

    def cover_log(self, split: TrainingSplit, gamma: float, centre: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Take in the discounted returns of logged episodes.

        Args:
            centre: Gives the rewards as the critics take them, given those of the log and where it terminates.
        """
        data = split.data
        rows = np.flatnonzero(rows_of(data, split.episodes))
        assert data.rewards is not None
        steps = min(len(rows), STRETCH_STEPS)
        firsts = np.linspace(0, len(rows) - steps, min(2 * len(rows) // steps, STRETCHES)).astype(int)
        rows = rows[firsts[:, None] + np.arange(steps)]
        reward = torch.tensor(data.rewards[rows], dtype=torch.float32)
        ended = torch.tensor(data.is_last(rows) if split.delayed else data.is_terminal(rows))
        self.cover(returns_so_far(centre(reward, ended).cpu(), ended, torch.zeros(len(rows)), gamma), World())

    def cover_return(self, value: float) -> None:
        """Take in a return that batches may hold, though no episode has had it."""
        if self.value_range is None:
            self.largest.clamp_(min=abs(value))

    def cover(self, returns: Tensor, world: World) -> None:
        """Take in some discounted returns. Every rank of `world` calls this."""
        if self.value_range is None:
            largest = move({0: world.stack(returns.abs().max())}, self.largest.device)[0]
            self.largest.copy_(torch.maximum(self.largest, largest.max()))
        elif returns.is_cpu and not self._warned:  # On a device the host would wait, and train/clipped has to do.
            low, high = self.value_range
            least = returns.min().item()
            most = returns.max().item()
            self._warned = least < low or most > high
            if self._warned:
                rank_zero_warn(
                    f"A discounted return of {least if least < low else most:.4g} lies outside value_range, "
                    f"[{low:g}, {high:g}], so values are clipped. Widen it, or leave it out to follow the returns."
                )


def categorical_head(atoms: int | None, value_range: Sequence[float] | None) -> CategoricalHead | None:
    """Return the head that an algorithm's arguments ask for, or None if its critics are to give a plain value."""
    if atoms is None and value_range is not None:
        raise UsageError("value_range is the range of a categorical critic's atoms. Give atoms too, such as 51.")
    return None if atoms is None else CategoricalHead(atoms, value_range)


def returns_so_far(reward: Tensor, ended: Tensor, before: Tensor, gamma: float) -> Tensor:
    """Return the running discounted sums of `[batch, time, ...]`. They go on through a time limit, as values do."""
    return running_returns(reward, torch.cat([torch.zeros_like(ended[:, :1]), ended[:, :-1]], 1), before, gamma)


def _check_range(value_range: Sequence[float]) -> tuple[float, float]:
    ends = [check_number("Each end of value_range", end) for end in np.ravel(value_range).tolist()]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise UsageError(f"value_range must be a low and a higher return, such as [-10, 10], not {value_range!r}.")
    return ends[0], ends[1]
