"""Target networks."""

import copy
from typing import Any

import torch
from torch import nn


class Target(nn.Module):
    """A copy of a module that trails it, takes no gradient, and never runs in training mode."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.copy = copy.deepcopy(source).requires_grad_(False)
        self._weights: Any = (list(self.copy.parameters()), list(source.parameters()))
        # In a tuple, or the source would count as a part of this module. Moving a module replaces its buffers.
        self._with_buffers = (source,) if any(True for _ in source.buffers()) else ()

    @property
    def network(self) -> Any:
        """The copy, in evaluation mode."""
        module = self._modules["copy"]
        return module.eval() if module is not None and module.training else module

    @torch.no_grad()
    def follow(self, share: float) -> None:
        """Move the weights by `share` of the way to the source's, and take over its buffers."""
        own_weights, their_weights = self._weights
        torch._foreach_lerp_(own_weights, their_weights, share)
        for source in self._with_buffers:
            for own, theirs in zip(self.copy.buffers(), source.buffers(), strict=True):
                own.copy_(theirs)
