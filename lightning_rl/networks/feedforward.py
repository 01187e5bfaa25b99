"""Fully connected and convolutional networks."""

import math
import reprlib
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from torch import nn

from lightning_rl.errors import UsageError, check_count, suggestion
from lightning_rl.memory import require_weights
from lightning_rl.networks.base import Network

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    **{
        cls.__name__.lower(): cls
        for cls in (
            *(nn.CELU, nn.SELU, nn.PReLU, nn.RReLU, nn.ReLU6, nn.Mish, nn.Softplus, nn.Softsign, nn.Sigmoid),
            *(nn.LogSigmoid, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.Hardshrink, nn.Softshrink, nn.Tanhshrink),
            nn.Identity,
        )
    },
}


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    """Give a layer orthogonal weights and no bias to start from."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class MLP(Network):
    """Fully connected layers.

    Args:
        hidden_sizes: The width of each layer. With none, the head is linear in the inputs.
        activation: "relu", "tanh", "elu", "gelu", "silu", "leaky_relu", the lower-case name of another of torch's
            elementwise activations such as "mish", or a class such as `nn.ReLU`.
        layer_norm: Whether to normalise each layer before its activation.
        batch_norm: Whether to normalise the inputs and each layer over the batch instead, as `XQC` does.
        last_activation: The name of another activation for the last of the layers.
    """

    def __init__(
        self,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: str | type[nn.Module] = "relu",
        layer_norm: bool = False,
        batch_norm: bool = False,
        last_activation: str | None = None,
    ) -> None:
        if isinstance(hidden_sizes, int | str):
            raise UsageError(f"hidden_sizes must be a list of widths such as [64, 64], not {hidden_sizes!r}.")
        self.hidden_sizes = [check_count("Each of hidden_sizes", size) for size in hidden_sizes]
        if isinstance(activation, str):
            activation = _named_activation("activation", activation)
        self.activation = activation
        self.last_activation: type[nn.Module] | None = None
        if last_activation is None:  # A sweep's folders are named after a description, which must stay as it was.
            self.arguments.pop("last_activation", None)
        else:
            self.last_activation = _named_activation("last_activation", last_activation)
        if layer_norm and batch_norm:
            raise UsageError("An MLP takes layer_norm or batch_norm, not both. Turn one of them off.")
        self.layer_norm = layer_norm
        self.batch_norm = batch_norm
        for name, known in ACTIVATIONS.items():
            if known is activation and "activation" in self.arguments:
                self.arguments["activation"] = name  # A checkpoint can hold the name, but not the class.

    def build(self, input_size: int) -> nn.Module:
        weights = sum(before * after for before, after in pairwise([input_size, *self.hidden_sizes]))
        require_weights(weights, len(self.hidden_sizes), f"hidden_sizes={reprlib.repr(self.hidden_sizes)}")
        layers = nn.Sequential()
        if self.batch_norm:  # The next BatchNorm would undo a learned shift, which Adam would then move at random.
            layers.append(_batch_norm(input_size, affine=False))
        for size in self.hidden_sizes:
            layers.append(orthogonal(nn.Linear(input_size, size, bias=not self.batch_norm)))
            if self.layer_norm:
                layers.append(nn.LayerNorm(size))
            if self.batch_norm:
                layers.append(_batch_norm(size))
            layers.append(self.activation())
            input_size = size
        if self.last_activation is not None and self.hidden_sizes:
            layers[-1] = self.last_activation()
        return layers


def _named_activation(argument: str, name: str) -> type[nn.Module]:
    if (found := ACTIVATIONS.get(str(name).lower())) is None:
        raise UsageError(
            f"{argument} must be one of torch's elementwise activations, such as 'relu', 'tanh', 'elu', 'gelu', 'silu' "
            f"or 'leaky_relu', not {name!r}.{suggestion(str(name), ACTIVATIONS)}"
        )
    return found


def _batch_norm(size: int, affine: bool = True) -> nn.Module:
    """The running statistics span about 100 batches, and an input that hardly varies is not blown up."""
    return nn.BatchNorm1d(size, eps=1e-3, momentum=0.01, affine=affine)


ATARI_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
ATARI_SMALLEST_SIDE = 36


class CNN(MLP):
    """Convolutions over each image in the observation, then fully connected layers over those and the other parts.

    Any other network gets the default convolutions in front of it when there are images.

    Args:
        layers: The channels, kernel size and stride of each convolution. By default DQN's three for Atari, or one of 16
            channels for an image under 36 pixels a side.
        hidden_sizes: The width of each fully connected layer.
        activation: The activation of every layer, named as for `MLP`.
    """

    def __init__(
        self,
        layers: Sequence[Sequence[int]] | None = None,
        hidden_sizes: Sequence[int] = (256,),
        activation: str | type[nn.Module] = "relu",
    ) -> None:
        super().__init__(hidden_sizes, activation)
        if layers is not None and any(not isinstance(layer, Sequence) or len(layer) != 3 for layer in layers):
            raise UsageError(f"Each of a CNN's layers must be [channels, kernel size, stride], not {layers!r}.")
        self.layers = layers and [[check_count("Each number in layers", size) for size in layer] for layer in layers]

    def build_image(self, shape: tuple[int, int, int]) -> nn.Module:
        channels = shape[0]
        side = min(shape[1:])
        default = ATARI_LAYERS if side >= ATARI_SMALLEST_SIDE else ((16, min(3, side), 1),)
        layers = self.layers or default
        inputs = [channels, *(layer[0] for layer in layers)]
        weights = sum(before * after * kernel**2 for before, (after, kernel, _) in zip(inputs, layers, strict=False))
        require_weights(weights, len(layers), f"layers={reprlib.repr(layers)}")
        convolutions = nn.Sequential()
        for out_channels, kernel_size, stride in layers:
            if kernel_size > side:
                raise UsageError(f"An image of {shape[1]} x {shape[2]} is too small for {self}. Use smaller kernels.")
            convolutions.append(orthogonal(nn.Conv2d(channels, out_channels, kernel_size, stride)))
            convolutions.append(self.activation())
            channels = out_channels
            side = (side - kernel_size) // stride + 1
        return convolutions.append(nn.Flatten())
