"""Actions in an env's units, as tensors."""

import torch
from torch import Tensor, nn

from lightning_rl.spaces import Space


class EnvUnits(nn.Module):
    """Does `Space.to_env` with no visit to the host. It gives float32, or int64 for whole numbers."""

    low: Tensor
    high: Tensor
    centre: Tensor
    half_width: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        for name, values in zip(("low", "high", "centre", "half_width"), (*space.bounds, *space.scaling), strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, action: Tensor) -> Tensor:
        """Turn `[..., size]` in policy units into `[..., *shape]`."""
        if self.space.continuous:
            action = (self.centre + self.half_width * action).maximum(self.low).minimum(self.high)
            action = action if self.space.dtype.startswith("float") else action.round().long()
        else:
            action = action + self.low.long()
        return action.reshape((*action.shape[:-1], *self.space.shape))
