"""Going on in an env with weights that were learned from a log.

The critics are then new, or have never valued the policy's own actions. An actor that climbs them at once loses what it
knew within a few hundred updates. So it first waits for them, and is then held near the actions in the replay, on a
leash that grows until it holds nothing.
"""

import torch
from torch import Tensor

from lightning_rl.algorithms.critics import QCritic
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy import DeterministicActor, NetworkActor

WAITING_SHARE = 0.1
# In half-widths of the bounds: the leash halfway through, and the step over which a critic's slope is measured.
MIDDLE_LEASH, PROBE = 0.05, 0.1


def leash(progress: float) -> float:
    """Return how far the critic may pull the actor from the replay's actions when this share has passed."""
    return MIDDLE_LEASH * max(progress, WAITING_SHARE) / (1 - progress)


def leash_penalty(actor: NetworkActor, critic: QCritic, step: Transitions, length: Tensor) -> Tensor:
    """Return `|dQ/da| * |actor(s) - a|^2 / (2 * length)`, which balances the critic's pull at that distance."""
    with evaluating(critic.modules()):  # A probe must not enter BatchNorm's statistics.
        change = critic(step, step.action + PROBE * torch.randn_like(step.action)) - critic(step, step.action)
        slope = step.mean(change.square()).sqrt() / PROBE
    outputs = step.outputs(actor.tower)
    if isinstance(actor, DeterministicActor):
        action = actor.propose(outputs, step.data)
    else:
        action = actor.distribution_of(outputs, step.data).mode()
    return slope * step.mean((action - step.action).square().sum(-1, keepdim=True)) / (2 * length)
