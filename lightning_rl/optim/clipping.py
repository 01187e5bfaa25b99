"""Clipping gradients, one parameter group at a time."""

from torch import Tensor, nn

from lightning_rl.networks.modes import TRACING


def clip(parameters: list[Tensor], limit: float | None, by_value: bool = False) -> Tensor:
    """Clip the parameters' gradients in place, and return their norm from before.

    Lightning's clipping takes all groups as one, so a large critic gradient would shrink the actor's, and it refuses
    a fused optimiser under mixed precision.
    """
    foreach = False if TRACING.get() else None  # The compiler fuses single operations itself.
    norm = nn.utils.get_total_norm([weights.grad for weights in parameters], foreach=foreach)  # type: ignore[misc]
    if limit and by_value:
        nn.utils.clip_grad_value_(parameters, limit, foreach=foreach)
    elif limit:
        nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=foreach)
    return norm
