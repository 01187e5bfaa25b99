"""Modules that a user gives in place of a recipe, and copying modules."""

import copy
from typing import TypeVar

from torch import Tensor, nn

from lightning_rl.errors import UsageError
from lightning_rl.networks.base import Network, output_size
from lightning_rl.networks.feedforward import MLP

T = TypeVar("T")
Body = Network | nn.Module


class GivenModule(Network):
    """The recipe for a plain module. Its first use is the module itself, and each further one is a fresh copy.

    A module with 2-D convolutions takes each image of the observation. Any other input, such as the action of a
    critic, joins its features in a fully connected layer.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._takes_images = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
        self._used = False
        self._image_features = 0

    def build(self, input_size: int) -> nn.Module:
        if not self._image_features:
            return self._take()
        return nn.Identity() if input_size == self._image_features else MLP((256,)).build(input_size)

    def build_image(self, shape: tuple[int, int, int]) -> nn.Module | None:
        if not self._takes_images:
            return None
        module = self._take()
        self._image_features = output_size(module, *shape)
        return module

    def _take(self) -> nn.Module:
        if self._used:
            return with_fresh_weights(self.module)
        self._used = True
        return self.module


def as_network(name: str, body: Body) -> Network:
    """Return the recipe for what was given as the argument `name`."""
    if isinstance(body, nn.Module):
        return GivenModule(body)
    if not isinstance(body, Network):
        raise UsageError(
            f"{name} must be a torch.nn.Module or a Network such as MLP([64, 64]) or GRU(64), not {body!r}."
        )
    return body


def with_fresh_weights(module: nn.Module) -> nn.Module:
    """Return a copy whose trainable layers are initialised again. Frozen layers keep their weights."""
    twin = copy_modules(module)
    for layer in twin.modules():
        reset = getattr(layer, "reset_parameters", None)
        if reset is not None and any(weights.requires_grad for weights in layer.parameters()):
            reset()
    return twin


def copy_modules(value: T) -> T:
    """Deep-copy a module, or a dict that holds some.

    Pruning and `spectral_norm` leave a computed weight on a layer, which `deepcopy` refuses while it has a gradient.
    """
    roots = value.values() if isinstance(value, dict) else [value]
    layers = [layer for root in roots if isinstance(root, nn.Module) for layer in root.modules()]
    computed = [x for layer in layers for x in vars(layer).values() if isinstance(x, Tensor) and not x.is_leaf]
    return copy.deepcopy(value, {id(tensor): tensor.detach().clone() for tensor in computed})
