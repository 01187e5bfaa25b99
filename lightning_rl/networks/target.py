"""Target networks."""

from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from lightning_rl.networks.given import copy_modules

M = TypeVar("M", bound=nn.Module)


class Target(nn.Module):
    """A copy of a module that trails it, takes no gradient, and never runs in training mode."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self._source = (source,)  # In a tuple, or it would count as a part of this module.
        self.copy = copy_modules(source).requires_grad_(False)
        self.match_source()

    def match_source(self) -> None:
        """Pair each layer with the source's. If the source has gained or lost tensors, it is copied again."""
        (source,) = self._source
        if self.copy.state_dict().keys() != source.state_dict().keys():
            self.copy = copy_modules(source).requires_grad_(False)
        own_layers = dict(self.copy.named_modules())
        own_weights = dict(self.copy.named_parameters())
        self._copies = {layer: own_layers[name] for name, layer in source.named_modules() if name in own_layers}
        self._with_buffers = [layer for layer in self._copies if any(True for _ in layer.buffers(recurse=False))]
        self._weights: list[Tensor] = [own_weights[name] for name, _ in source.named_parameters()]
        self._source_weights: list[Tensor] = list(source.parameters())

    @property
    def network(self) -> nn.Module:
        """The copy, in evaluation mode."""
        network = self.copy
        return network.eval() if network.training else network

    def copy_of(self, part: M) -> M | None:
        """Return the part of `network` that trails `part`, or None if that is no part of the source."""
        found = self._copies.get(part)
        return cast(M | None, found.eval() if found is not None and found.training else found)

    def forward(self, *inputs: object, **named: object) -> object:
        """Run the copy."""
        return self.network(*inputs, **named)

    def follow(self, share: float) -> None:
        """Move the weights by `share` of the way to the source's, and take over its buffers."""
        with torch.no_grad():
            if self._weights:
                torch._foreach_lerp_(self._weights, self._source_weights, share)
            for layer in self._with_buffers:
                for name, own in self._copies[layer].named_buffers(recurse=False):
                    own.copy_(layer.get_buffer(name))
