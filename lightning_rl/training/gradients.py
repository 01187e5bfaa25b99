"""Clipping gradients, one parameter group at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor


def clip(gradients: Sequence[Tensor], limit: float | None, by_value: bool = False) -> Tensor:
    """Clip in place, and return the norm from before.

    Lightning's clipping takes all groups as one, so a large critic gradient would shrink the actor's, and it refuses
    a fused optimiser under mixed precision.
    """
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(gradients))))
    if limit and by_value:
        for gradient in gradients:
            gradient.clamp_(-limit, limit)
    elif limit:
        torch._foreach_mul_(list(gradients), (limit / (norm + 1e-6)).clamp(max=1.0))
    return norm
