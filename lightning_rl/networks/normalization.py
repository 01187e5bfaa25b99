"""Running statistics that are saved with the weights and agree on every rank."""

import torch
from torch import Tensor, nn

from lightning_rl.distributed import World

CLIP = 10.0


class RunningMoments(nn.Module):
    """The mean and variance of all values seen. Only `update` changes them, never a forward pass."""

    synced_buffers = ("count", "mean", "variance", "deviation")
    count: Tensor
    mean: Tensor
    variance: Tensor
    deviation: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("deviation", torch.ones(size))

    @torch.no_grad()
    def update(self, values: Tensor, mask: Tensor | None = None, world: World | None = None) -> None:
        """Add `[..., size]` values where the `[..., 1]` mask is true, from every rank at once."""
        values = values.flatten(0, -2)
        if mask is None:
            count = values.new_full((1,), len(values))
            mean = values.sum(0) / count.clamp_min(1)
            squares = (values - mean).square()
        else:
            mask = mask.reshape(-1, 1)
            count = mask.sum(0).to(values.dtype)
            mean = torch.where(mask, values, 0.0).sum(0) / count.clamp_min(1)
            squares = torch.where(mask, values - mean, 0.0).square()
        own = torch.cat([count, mean, squares.sum(0) / count.clamp_min(1)])
        for moments in (world or World()).stack(own):
            self._merge(moments[0].long(), *moments[1:].chunk(2))

    def _merge(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        share = count / (self.count + count).clamp_min(1)
        shift = mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
        self.mean.add_(share * shift)
        self.deviation.copy_((self.variance + 1e-8).sqrt())
        self.count.add_(count)

    def forward(self, values: Tensor) -> Tensor:
        """Standardise `values`."""
        return (values - self.mean) / self.deviation

    def restore(self, values: Tensor) -> Tensor:
        """Undo `forward`."""
        return values * self.deviation + self.mean
