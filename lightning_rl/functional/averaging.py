"""Federated averaging (McMahan et al., 2017)."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_rl.distributed import World


@torch.no_grad()
def average(
    like: Sequence[Tensor], members: Iterable[tuple[float, Sequence[Tensor]]], world: World | None = None
) -> list[Tensor]:
    """Return `sum_k share_k * parameters_k`, over the members of all ranks.

    Each rank adds up its own members first, so it sends one copy of the parameters however many it has.

    Args:
        like: Tensors of the parameters' shapes, since a rank may have no member.
        members: This rank's pairs of share and parameters. The shares of all ranks add up to 1.
    """
    sizes = [tensor.numel() for tensor in like]
    total = like[0].new_zeros(sum(sizes))
    for share, parameters in members:
        total.add_(torch.cat([tensor.flatten() for tensor in parameters]), alpha=share)
    total = (world or World()).sum(total)
    return [part.view(tensor.shape) for part, tensor in zip(total.split(sizes), like, strict=True)]
