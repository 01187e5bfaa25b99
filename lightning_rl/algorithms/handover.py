"""Going on in an env with weights that were learned from a log.

The critics have then never valued the policy's own actions, or are new. An actor that climbs them at once loses what
it knew within a few hundred updates. So it first waits for them, and is then held near the actions in the replay, as in
TD3+BC, by a penalty that falls to 0.
"""

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.policy import DeterministicActor, NetworkActor

WAITING_SHARE = 0.1
FIRST_WEIGHT = 1.0


class Handover(nn.Module):
    """Where a run is in its handover. It saves nothing, as the count of updates says it all.

    Attributes:
        left: The share of the handover that is still to come.
    """

    weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.left = 0.0
        self.register_buffer("weight", torch.zeros(()), persistent=False)  # A tensor, for a compiled graph to read.

    def move_to(self, left: float) -> None:
        """Set `left`."""
        if (left := max(left, 0.0)) != self.left:
            self.left = left
            self.weight.fill_(FIRST_WEIGHT * left)

    @property
    def waiting(self) -> bool:
        """Whether only the critics learn."""
        return self.left > 1 - WAITING_SHARE

    def penalty(self, actor: NetworkActor, step: Transitions, values: Tensor) -> Tensor:
        """Return `weight * mean|values| * mean((actor(s) - a)^2)`, which so keeps its size beside the values."""
        outputs = step.outputs(actor.tower)
        if isinstance(actor, DeterministicActor):
            action = actor.propose(outputs, step.data)
        else:
            action = actor.distribution_of(outputs, step.data).mode()
        distance = (action - step.action).square().mean(-1, keepdim=True)
        return self.weight * step.mean(values.abs()) * step.mean(distance)
