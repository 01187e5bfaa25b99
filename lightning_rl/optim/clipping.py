"""Clipping gradients, one parameter group at a time."""

import torch
from torch import Tensor

from lightning_rl.networks.modes import TRACING


def clip(gradients: list[Tensor], limit: float | None, by_value: bool = False) -> Tensor:
    """Clip in place, and return the norm from before.

    Lightning's clipping takes all groups as one, so a large critic gradient would shrink the actor's, and it refuses
    a fused optimiser under mixed precision.
    """
    may_branch = gradients[0].is_cpu and not TRACING.get()
    if may_branch:  # The fewest calls.
        norm = torch.linalg.vector_norm(torch._utils._flatten_dense_tensors(gradients))
    elif gradients[0].is_cpu:  # Inductor fuses these, but has no CPU kernel for `_foreach_norm`.
        norm = sum((gradient.square().sum() for gradient in gradients), torch.zeros(())).sqrt()
    else:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if limit and by_value:
        for gradient in gradients:
            gradient.clamp_(-limit, limit)
    elif limit and not may_branch:
        torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1.0))
    elif limit and (scale := limit / (norm.item() + 1e-6)) < 1:
        torch._foreach_mul_(gradients, torch.scalar_tensor(scale))
    return norm
