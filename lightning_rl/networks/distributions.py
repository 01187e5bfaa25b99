"""Distributions over actions in policy units. `log_prob` and `entropy` are `[..., 1]`, summed over the action.

These are written out because building a `torch.distributions` object costs as much as a small network's forward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rl.spaces import Space

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# Finite, so that a mask with no legal action gives a uniform choice and no NaN.
ILLEGAL = -1e9


class Distribution(Protocol):
    """What an actor's outputs stand for."""

    def sample(self) -> Tensor:
        """Draw an action."""

    def mode(self) -> Tensor:
        """Return the action of the deterministic policy."""

    def log_prob(self, action: Tensor) -> Tensor:
        """Return the log-probability of `action`."""

    def entropy(self) -> Tensor:
        """Return the entropy."""


@dataclass
class Normal:
    """Independent Gaussians. Samples may pass the bounds; the env gets them clipped."""

    mean: Tensor
    log_std: Tensor

    def sample(self) -> Tensor:
        return self.at(torch.randn_like(self.mean))

    def at(self, draw: Tensor) -> Tensor:
        """Return the sample that a standard normal draw stands for."""
        return torch.addcmul(self.mean, self.log_std.exp(), draw)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        distance = (action - self.mean) * self.log_std.neg().exp()
        return torch.sub(-LOG_SQRT_2PI - self.log_std, distance.square(), alpha=0.5).sum(-1, keepdim=True)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + LOG_SQRT_2PI)).sum(-1, keepdim=True).expand(*self.mean.shape[:-1], 1)

    def squashed_sample(self) -> tuple[Tensor, Tensor]:
        """Return `tanh` of a sample, with gradients, and its log-probability."""
        raw = self.sample()
        return raw.tanh(), self.squashed_log_prob(raw)

    def squashed_log_prob(self, raw: Tensor) -> Tensor:
        """Return the log-probability of `tanh(raw)`."""
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh(raw)^2), without cancellation
        return self.log_prob(raw) - log_slope.sum(-1, keepdim=True)


@dataclass
class SquashedNormal:
    """`tanh` of a `Normal`."""

    normal: Normal

    def sample(self) -> Tensor:
        return self.normal.sample().tanh()

    def mode(self) -> Tensor:
        return self.normal.mean.tanh()

    def log_prob(self, action: Tensor) -> Tensor:
        return self.normal.squashed_log_prob(action.clamp(-1 + 1e-6, 1 - 1e-6).atanh())

    def entropy(self) -> Tensor:
        """Estimate the entropy, which has no closed form, from one sample."""
        return -self.normal.squashed_sample()[1]


class Beta:
    """Independent Beta distributions stretched to [-1, 1], each with one peak. The deterministic action is the mean."""

    def __init__(self, outputs: Tensor) -> None:
        self.alpha, self.beta = (F.softplus(outputs) + 1).chunk(2, -1)
        self.total = self.alpha + self.beta

    def sample(self) -> Tensor:
        return 2 * torch.distributions.Beta(self.alpha, self.beta, validate_args=False).sample() - 1

    def mode(self) -> Tensor:
        return (self.alpha - self.beta) / self.total

    def _log_normalizer(self) -> Tensor:
        return self.alpha.lgamma() + self.beta.lgamma() - self.total.lgamma() + math.log(2)

    def log_prob(self, action: Tensor) -> Tensor:
        unit = ((action + 1) / 2).clamp(1e-6, 1 - 1e-6)
        density = (self.alpha - 1) * unit.log() + (self.beta - 1) * (-unit).log1p()
        return (density - self._log_normalizer()).sum(-1, keepdim=True)

    def entropy(self) -> Tensor:
        spread = (self.alpha - 1) * self.alpha.digamma() + (self.beta - 1) * self.beta.digamma()
        return (self._log_normalizer() - spread + (self.total - 2) * self.total.digamma()).sum(-1, keepdim=True)


def by_choice(values: Tensor, choices: tuple[int, ...], mask: Tensor | None = None) -> Tensor:
    """Turn `[..., sum(choices)]` logits or values into `[..., len(choices), max(choices)]`, the illegal ones lowest."""
    if mask is not None:
        values = torch.where(mask, values, ILLEGAL)
    widest = max(choices)
    if min(choices) == widest:
        return values.view(*values.shape[:-1], len(choices), widest)
    parts = [F.pad(part, (0, widest - part.shape[-1]), value=2 * ILLEGAL) for part in values.split(choices, -1)]
    return torch.stack(parts, -2)


class Categorical:
    """One independent choice for each element of a discrete action, among the legal ones."""

    def __init__(self, logits: Tensor, choices: tuple[int, ...], mask: Tensor | None = None) -> None:
        self.choices = choices
        self.log_probs = by_choice(logits, choices, mask).log_softmax(-1)

    def _perturbed(self) -> Tensor:
        return self.log_probs - (-torch.rand_like(self.log_probs).clamp_min(1e-20).log()).log()

    def sample(self) -> Tensor:
        return self._perturbed().argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).sum(-2)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1).sum(-1, keepdim=True)

    def gumbel_softmax(self) -> Tensor:
        """Draw one-hot codes, `[..., sum(choices)]`, whose gradient is that of the softmax they were rounded from."""
        soft = self._perturbed().softmax(-1)
        hard = torch.zeros_like(soft).scatter(-1, soft.argmax(-1, keepdim=True), 1.0)
        codes = hard + (soft - soft.detach())
        return torch.cat([codes[..., index, :count] for index, count in enumerate(self.choices)], -1)


@dataclass
class Joint:
    """Continuous elements and choices, independent of each other. An action has the former first, and is all floats."""

    reals: Distribution
    choices: Categorical

    def join(self, reals: Tensor, choices: Tensor) -> Tensor:
        """Return the action that has these two parts."""
        return torch.cat([reals, choices.to(reals.dtype)], -1)

    def split(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Undo `join`."""
        count = len(self.choices.choices)
        return action[..., :-count], action[..., -count:].long()

    def sample(self) -> Tensor:
        return self.join(self.reals.sample(), self.choices.sample())

    def mode(self) -> Tensor:
        return self.join(self.reals.mode(), self.choices.mode())

    def log_prob(self, action: Tensor) -> Tensor:
        reals, choices = self.split(action)
        return self.reals.log_prob(reals) + self.choices.log_prob(choices)

    def entropy(self) -> Tensor:
        return self.reals.entropy() + self.choices.entropy()


def over_actions(
    outputs: Tensor, space: Space, mask: Tensor | None, over_reals: Callable[[Tensor], Distribution]
) -> Distribution:
    """Return the policy that a network's outputs stand for. The last of them are the logits of the space's choices.

    Args:
        over_reals: From the other outputs to the distribution of the continuous elements.
    """
    if space.continuous:
        return over_reals(outputs)
    if not space.mixed:
        return Categorical(outputs, space.choices, mask)
    reals, logits = outputs[..., : -space.mask_size], outputs[..., -space.mask_size :]
    return Joint(over_reals(reals), Categorical(logits, space.choices, mask))
