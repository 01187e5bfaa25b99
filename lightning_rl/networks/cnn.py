"""Convolutional networks."""

import reprlib
from collections.abc import Sequence

from torch import nn

from lightning_rl.errors import UsageError, check_count
from lightning_rl.memory import require_weights
from lightning_rl.networks.mlp import MLP, orthogonal

ATARI_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
ATARI_SMALLEST_SIDE = 36


class CNN(MLP):
    """Convolutions over each image in the observation, then fully connected layers over those and the other parts.

    Args:
        layers: The channels, kernel size and stride of each convolution. By default DQN's three for Atari, or one of
            16 channels for an image under 36 pixels a side.
        hidden_sizes: The width of each fully connected layer.
        activation: As for `MLP`.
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
        channels, side = shape[0], min(shape[1:])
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
            channels, side = out_channels, (side - kernel_size) // stride + 1
        return convolutions.append(nn.Flatten())
