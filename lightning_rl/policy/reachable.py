"""Which returns a Decision Transformer can be asked for: those that logged episodes with a similar start achieved."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_rl.functional.regression import ridge
from lightning_rl.spaces import Group
from lightning_rl.tensors import Key

MOST_NUMBERS = 256
SIMILAR_SHARE = 0.2
FEWEST_SIMILAR = 5


@dataclass(frozen=True, eq=False)
class Reachable:
    """The best return from a start, as a linear function of it. A checkpoint holds this, and no start of the log.

    Attributes:
        margin: No logged start's limit lies further above the function.
    """

    slopes: Tensor
    intercept: float
    margin: float

    @classmethod
    def fit(cls, starts: Tensor, returns: Tensor) -> "Reachable":
        """Summarise the first observations, as vectors, and the returns of some episodes."""
        best, limits = nearby_returns(starts, returns)
        starts = starts.double()
        scale = starts.std(0, correction=0).clamp_min(1e-6)
        slopes = ridge((starts - starts.mean(0)) / scale, best - best.mean()) / scale
        intercept = (best - starts @ slopes).mean()
        return cls(slopes, intercept.item(), (limits - starts @ slopes - intercept).max().item())

    @classmethod
    def saved_in(cls, description: Mapping[str, Any]) -> "Reachable | None":
        """Return that of a model's description, if it has one."""
        saved = description.get("reachable_returns")
        return cls(**saved) if saved else None

    def best(self, starts: Tensor) -> Tensor:
        """Return about the best return from each start."""
        return starts.double() @ self.slopes + self.intercept

    def warn_if_far(self, targets: Tensor, starts: Tensor) -> bool:
        """Warn if the log gives no reason to expect a target from its start, and return whether it did."""
        best = self.best(starts)
        far = targets > best + self.margin
        if far.any():
            warnings.warn(
                f"The target return {targets[far][0]:.4g} is far beyond {best[far][0]:.4g}, about the best that "
                "logged episodes with a similar start achieved. The policy may do worse than with a lower target.",
                stacklevel=1,
            )
        return bool(far.any())


def nearby_returns(starts: Tensor, returns: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each logged episode, the best return from similar starts, and the limit of what is not far beyond it.

    Far means by more than the deviation of those returns.
    """
    scaled = starts / starts.std(0, correction=0).clamp_min(1e-6)
    count = min(len(returns), max(FEWEST_SIMILAR, round(SIMILAR_SHARE * len(returns))))
    distances = torch.cdist(scaled, scaled, compute_mode="donot_use_mm_for_euclid_dist")
    similar = distances <= distances.kthvalue(count, keepdim=True).values  # Equal starts all count.
    nearby = torch.where(similar, returns, torch.nan)
    best = nearby.nan_to_num(-torch.inf).amax(1)
    deviation = (nearby - nearby.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
    return best, best + deviation + 0.05 * best.abs()


def as_vectors(entries: Mapping[Key, Tensor], group: Group) -> Tensor:
    """Join the parts of a batch of observations. Of a large one, only evenly spaced numbers are kept."""
    parts = [entries[part.key("observation")] for part in group.observation]
    joined = torch.cat([part.reshape(len(part), -1) for part in parts], 1)
    return joined[:, :: -(-joined.shape[1] // MOST_NUMBERS)].float()
