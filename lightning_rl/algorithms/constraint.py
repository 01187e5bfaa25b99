"""Keeping the mean cost of a step under a limit, by a Lagrange multiplier that needs no tuning.

The multiplier's logarithm follows the relative excess with a proportional and an integral term (Stooke et al., 2020).
Costs count from the lowest that was seen, and time in shares of the run, so that neither's unit matters.
"""

import math
from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.data.learner import Run
from lightning_rl.envs.episodes import Episode, mean_cost
from lightning_rl.errors import UsageError, check_number
from lightning_rl.functional.losses import masked_mean
from lightning_rl.networks.normalization import RunningMoments, as_unit
from lightning_rl.spaces import Spaces

# The share of the limit that is aimed at, so that most checkpoints keep it.
AIM = 0.85
# The recent cost is a mean over about this share of the run.
MEMORY = 0.01
# What the multiplier's logarithm gains at a cost of twice the aim: at once, and over a whole run.
PROPORTIONAL = 1.0
INTEGRAL = 30.0
FIRST_MULTIPLIER = 0.3
MULTIPLIERS = (0.03, 30.0)
RATIOS = (0.01, 100.0)
LARGEST_EXCESS = 2.0
# The length that a run without `total_frames` is taken to have.
USUAL_FRAMES = 200_000
FURTHER_ROUNDS = 4


def settled_cost(
    limit: float, episodes: list[Episode], play_more: Callable[[int], list[Episode]], spaces: Spaces
) -> dict[str, float]:
    """Return the `mean_cost` of an evaluation, with further episodes while the limit is within four standard errors.

    A run's evaluations all play the same few episodes, which may be cheap ones by chance.
    """
    measured = mean_cost(episodes, spaces)
    for number in range(FURTHER_ROUNDS):
        if not measured or abs(limit - measured["cost"]) >= 2 * (measured["cost_high"] - measured["cost"]):
            break
        episodes = [*episodes, *play_more(number)]
        measured = mean_cost(episodes, spaces)
    return measured


class CostLimit(nn.Module):
    """Steers the weight of the cost against the reward, when each is in its own critic's units.

    Training explores, and so has another cost than the deterministic policy. Each evaluation measures their ratio.
    """

    synced_buffers = ("lowest", "recent", "weight", "ratio", "integral", "multiplier", "evaluated")
    lowest: Tensor
    recent: Tensor
    weight: Tensor  # The share of `recent`'s memory that is filled.
    ratio: Tensor  # The deployed policy's cost as a multiple of `recent`.
    integral: Tensor
    multiplier: Tensor
    evaluated: Tensor  # The last evaluation's cost, which loading a checkpoint compares with the limit.

    def __init__(self, limit: float, spaces: Spaces) -> None:
        super().__init__()
        if not spaces.cost:
            raise UsageError(
                "cost_limit needs a cost. Give a RolloutDataModule cost='KEY', the key of each step's info that has it."
            )
        self.limit = check_number("cost_limit", limit)
        self.moments = RunningMoments(1)
        self.register_buffer("lowest", torch.tensor(float(limit)))
        self.register_buffer("recent", torch.zeros(()))
        self.register_buffer("weight", torch.zeros(()))
        self.register_buffer("ratio", torch.ones(()))
        self.register_buffer("integral", torch.tensor(math.log(FIRST_MULTIPLIER)))
        self.register_buffer("multiplier", torch.tensor(FIRST_MULTIPLIER))
        self.register_buffer("evaluated", torch.tensor(float(limit)))

    def excess(self, cost: Tensor, steps: Tensor | float = 1.0) -> Tensor:
        """Return what a cost critic sums: the cost of so many steps beyond the limit, in units of its usual size.

        Ending an episode early therefore does not help to keep the limit.
        """
        size = (self.moments.variance + (self.moments.mean - self.limit).square()).sqrt()
        return (cost - self.limit * steps) / as_unit(size, self.moments.mean)

    def observe(self, rollout: TensorDict, run: Run) -> None:
        """Take in a rollout's costs, and move the multiplier. Every rank calls this."""
        world = run.world
        cost = rollout["next", "cost"]
        mask = rollout.get("mask", None)
        self.moments.update(cost, mask, world)
        real = cost if mask is None else torch.where(mask, cost, self.limit)
        mean, lowest = world.stack(torch.stack([masked_mean(cost, mask), real.min()])).T
        self.lowest.copy_(torch.minimum(self.lowest, lowest.min()))

        share = rollout.numel() * world.size / (run.total or USUAL_FRAMES)
        rate = min(1.0, share / MEMORY)
        self.weight.add_(rate * (1 - self.weight))
        self.recent.add_(rate / self.weight * (mean.mean() - self.recent))

        excess = (self._estimate / self._aim - 1).clamp(max=LARGEST_EXCESS)
        self.integral.copy_((self.integral + INTEGRAL * share * excess).clamp(*map(math.log, MULTIPLIERS)))
        self.multiplier.copy_((self.integral + PROPORTIONAL * excess).exp())

    @property
    def _estimate(self) -> Tensor:
        """The deployed policy's cost, above the lowest."""
        return self.ratio * (self.recent - self.lowest)

    @property
    def _aim(self) -> Tensor:
        """The cost to steer towards, above the lowest. With no room under the limit it is a trace of the usual cost."""
        return torch.maximum(AIM * (self.limit - self.lowest), 1e-3 * self.moments.deviation[0])

    def calibrate(self, deployed_cost: float) -> None:
        """Move the ratio half of the way to an evaluation's. Costs far below the aim say little of it."""
        self.evaluated.fill_(deployed_cost)
        error = (deployed_cost - self.lowest - self._estimate) / torch.maximum(self._estimate, self._aim)
        self.ratio.copy_((self.ratio * (1 + error.clamp(-1, LARGEST_EXCESS) / 2)).clamp(*RATIOS))

    def metrics(self) -> dict[str, Tensor]:
        """Return what a run logs of it."""
        return {"train/cost": self.recent.clone(), "train/multiplier": self.multiplier.clone()}
