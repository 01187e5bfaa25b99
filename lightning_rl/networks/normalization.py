"""Running statistics that are saved with the weights and agree on every rank, and the units that critics learn in."""

import torch
from torch import Tensor, nn

from lightning_rl.distributed import World

CLIP = 10.0
# Values that differ by less than this share of their size count as equal: float32 tells only a few of them apart.
RESOLUTION = 1e-6
# The centre of the rewards is taken from this many of the first.
FIRST_REWARDS = 1000
# After so many values, no further one moves a mean.
SETTLED = 2**40


class RunningMoments(nn.Module):
    """The mean and variance of all values seen. Only `update` and `merge` change them, never a forward pass."""

    synced_buffers = ("count", "mean", "variance", "deviation")
    count: Tensor
    mean: Tensor
    variance: Tensor
    deviation: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("deviation", torch.ones(size))

    def update(self, values: Tensor, mask: Tensor | None = None, world: World | None = None) -> None:
        """Add `[..., size]` values where the `[..., 1]` mask is true, from every rank at once."""
        for count, mean, variance in moments_by_rank(values, mask, world):
            self.merge(count, mean, variance)

    def merge(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        """Add so many values that have this mean and variance."""
        share = count / (self.count + count).clamp_min(1)
        shift = mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
        self.mean.add_(share * shift)
        self.deviation.copy_(as_unit(self.variance.sqrt(), self.mean))
        self.count.add_(count)

    def forward(self, values: Tensor) -> Tensor:
        """Standardise `values`."""
        return (values - self.mean) / self.deviation

    def restore(self, values: Tensor) -> Tensor:
        """Undo `forward`."""
        return values * self.deviation + self.mean


@torch.no_grad()
def moments_by_rank(values: Tensor, mask: Tensor | None, world: World | None) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return the count, the mean and the variance of each rank's `[..., size]` values where the mask is true."""
    values = values.flatten(0, -2)
    count = values.new_full((1,), len(values)) if mask is None else mask.reshape(-1, 1).sum(0).to(values.dtype)

    def average(each: Tensor) -> Tensor:
        return (each if mask is None else torch.where(mask.reshape(-1, 1), each, 0.0)).sum(0) / count.clamp_min(1)

    mean = average(values)
    mean = mean + average(values - mean)  # This takes out the sum's rounding, so that equal values have no variance.
    ranks = (world or World()).stack(torch.cat([count, mean, average((values - mean).square())]))
    size = len(mean)
    return [(own[0].long(), own[1 : 1 + size], own[1 + size :]) for own in ranks]


def as_unit(spread: Tensor, centre: Tensor) -> Tensor:
    """Return what to divide by, for values with this spread around a centre. Adding an epsilon would assume a unit."""
    size = centre.abs()
    spread = spread.masked_fill(spread.isinf(), torch.nan)  # Dividing by infinity would hide the overflow.
    return torch.where(spread <= RESOLUTION * size, torch.where(size > 0, size, 1.0), spread)


class RewardUnits(nn.Module):
    """The units that critics learn in, which are the same whatever the units of the reward.

    A critic learns `value / unit - baseline / (1 - gamma)`. That changes no policy's rank for any baseline, since a
    step that terminates also pays for all the baseline that would have followed it.

    The baseline comes from the first rewards and then stays, as a critic would have to learn each change anew. It is 0
    if an episode terminated among them, because a reward's sign then has a meaning. Otherwise it is their mean. If they
    were all one negative number, it is one unit higher: values that start too high lead a policy to new states.

    The unit is the root mean square of all rewards: around that mean, or around 0 once any episode has terminated.

    Args:
        centres: Whether there is a baseline.
        scales: Whether there is a unit.
    """

    def __init__(self, centres: bool = True, scales: bool = True) -> None:
        super().__init__()
        self.scales = scales
        # Both are of the reward, and of the flag that a step terminated.
        self.seen = RunningMoments(2)
        self.first = RunningMoments(2) if centres else None

    def update(
        self, reward: Tensor, terminated: Tensor, mask: Tensor | None = None, world: World | None = None
    ) -> None:
        """Add some steps, each `[..., 1]`, where the mask is true and from every rank at once."""
        is_early = None if self.first is None else self.first.count < FIRST_REWARDS
        for count, mean, variance in moments_by_rank(torch.cat([reward, terminated.to(reward)], -1), mask, world):
            self.seen.merge(count, mean, variance)
            if self.first is not None and is_early is not None:
                self.first.merge(count * is_early, mean, variance)

    @property
    def centred(self) -> Tensor:
        """Whether the baseline follows the rewards."""
        if self.first is None:
            return torch.zeros_like(self.seen.count, dtype=torch.bool)
        return (self.first.count > 0) & (self.first.mean[1] == 0)

    def unit_and_baseline(self) -> tuple[Tensor, Tensor]:
        """Return the unit, and the baseline in that unit. Before any reward they are 1 and 0."""
        mean, terminations = self.seen.mean
        centre = torch.zeros_like(mean) if self.first is None else self.first.mean[0] * self.centred
        if not self.scales:
            return torch.ones_like(mean), centre
        around = centre * (terminations == 0)
        unit = as_unit((self.seen.variance[0] + (mean - around).square()).sqrt(), around)
        if self.first is None:
            return unit, centre
        is_time_penalty = self.first.variance[0].sqrt() < -RESOLUTION * centre
        return unit, centre / unit + is_time_penalty

    def forward(self, reward: Tensor, discount: Tensor | float, gamma: float, present: Tensor | None = None) -> Tensor:
        """Return what to add to `discount * next value` in these units, given the reward of one step or several.

        Args:
            present: False for an absent agent, which has no value.
        """
        unit, baseline = self.unit_and_baseline()
        share = (1.0 if present is None else present.to(reward)) - discount
        return reward / unit - baseline * horizon(gamma) * share

    def restore(self, value: Tensor, gamma: float, agents: int = 1) -> Tensor:
        """Turn a value, or the sum of so many agents' values, into units of reward."""
        unit, baseline = self.unit_and_baseline()
        return (value + baseline * horizon(gamma) * agents) * unit

    def fix(self, unit: float) -> None:
        """Keep this unit from now on, with no baseline."""
        for moments in self.children():
            assert isinstance(moments, RunningMoments)
            moments.merge(torch.tensor(SETTLED), torch.tensor([0.0, 1.0]), torch.tensor([unit**2, 0.0]))


def horizon(gamma: float) -> float:
    """Return the value of a reward of 1 at every step. Without a discount there is none, and so no baseline either."""
    return 1 / (1 - gamma) if gamma < 1 else 0.0
