"""Which returns a Decision Transformer can be asked for: those that logged episodes with a similar start achieved."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_rl.policy.policy import Policy
from lightning_rl.spaces import Group
from lightning_rl.tensors import Key, Tensors

MOST_NUMBERS = 256
SIMILAR_SHARE, FEWEST_SIMILAR = 0.2, 5


@dataclass(frozen=True, eq=False)
class Reachable:
    """The first observations, as vectors, and the returns of some logged episodes. A checkpoint holds them."""

    starts: Tensor
    returns: Tensor

    @classmethod
    def saved_in(cls, description: Mapping[str, Any]) -> "Reachable | None":
        """Return those of a model's description, if it has any."""
        saved = description.get("reachable")
        return saved and cls(saved["starts"], saved["returns"])

    def beyond(self, starts: Tensor, targets: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return whether each target is far beyond the best return from similar starts, and that return.

        Far means by more than the deviation of those returns.
        """
        scale = self.starts.std(0, correction=0).clamp_min(1e-6)
        count = min(len(self.returns), max(FEWEST_SIMILAR, round(SIMILAR_SHARE * len(self.returns))))
        distances = torch.cdist(starts / scale, self.starts / scale, compute_mode="donot_use_mm_for_euclid_dist")
        similar = distances <= distances.kthvalue(count, keepdim=True).values  # Equal starts all count.
        returns = torch.where(similar, self.returns, torch.nan)
        best = returns.nan_to_num(-torch.inf).amax(1)
        deviation = (returns - returns.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
        return targets > best + deviation + 0.05 * best.abs(), best

    def share_beyond(self, target: float) -> float:
        """Return the share of the logged starts from which `target` is far beyond reach."""
        return self.beyond(self.starts, target)[0].float().mean().item()


def as_vectors(entries: Mapping[Key, Tensor], group: Group) -> Tensor:
    """Join the parts of a batch of observations. Of a large one, only evenly spaced numbers are kept."""
    parts = [entries[part.key("observation")] for part in group.observation]
    joined = torch.cat([part.reshape(len(part), -1) for part in parts], 1)
    return joined[:, :: -(-joined.shape[1] // MOST_NUMBERS)].float()


class TargetCheckingPolicy(Policy):
    """Warns, once, when an episode starts with a target that the log gives no reason to expect from there."""

    def __init__(self, reachable: Reachable | None, *arguments: Any) -> None:
        self._reachable = reachable
        super().__init__(*arguments)

    def _inputs(self, name: Hashable, observation: object, mask: object, size: int | None) -> Tensors:
        inputs, starting = super()._inputs(name, observation, mask, size), self._agents[name].calls == 0
        if self._reachable is not None and starting.any():
            here = {key: values.cpu()[starting] for key, values in inputs.items()}
            targets = here["target_return",][:, 0]
            far, best = self._reachable.beyond(as_vectors(here, self.spaces.groups[0]), targets)
            if far.any():
                self._reachable = None
                warnings.warn(
                    f"The target return {targets[far][0]:.4g} is far beyond {best[far][0]:.4g}, the best that logged "
                    "episodes with a similar start achieved. The policy may do worse than with a lower target.",
                    stacklevel=1,
                )
        return inputs
