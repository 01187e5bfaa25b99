"""Actions in an env's units, as tensors."""

import torch
from torch import Tensor, nn

from lightning_rl.spaces import Composite, Space


class EnvUnits(nn.Module):
    """Does `Space.to_env` with no visit to the host. It gives float32, or int64 if all are whole numbers."""

    low: Tensor
    high: Tensor
    centre: Tensor
    half_width: Tensor
    whole: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        for name, values in zip(("low", "high", "centre", "half_width"), (*space.bounds, *space.scaling), strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.register_buffer("whole", torch.tensor([element in space.whole for element in range(space.size)]))
        self.leaves = nn.ModuleList(map(EnvUnits, space.leaves)) if isinstance(space, Composite) else None

    def by_leaf(self, action: Tensor) -> list[Tensor]:
        """Turn `[..., size]` in policy units into `[..., *shape]` for each of the space's leaves."""
        if not isinstance(self.space, Composite) or self.leaves is None:
            return [self(action)]
        pairs = zip(self.leaves, self.space.leaves, strict=True)
        return [units(action[..., self.space.policy_places[leaf.path]]) for units, leaf in pairs]

    def forward(self, action: Tensor) -> Tensor:
        """Turn `[..., size]` in policy units into `[..., *shape]`."""
        if self.leaves is not None:
            return torch.cat([x.reshape(*action.shape[:-1], -1).float() for x in self.by_leaf(action)], -1)
        if self.space.continuous:
            action = (self.centre + self.half_width * action).maximum(self.low).minimum(self.high)
            if self.space.whole:
                action = torch.where(self.whole, action.round(), action)
            action = action if self.space.dtype.startswith("float") else action.round().long()
        else:
            action = action.long() + self.low.long()
        return action.reshape((*action.shape[:-1], *self.space.shape))
