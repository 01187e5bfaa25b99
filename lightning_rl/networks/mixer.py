"""QMIX's mixing network (Rashid et al., 2018)."""

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_rl.errors import UsageError
from lightning_rl.networks.encoder import Inputs, InputShape
from lightning_rl.networks.given import Body
from lightning_rl.networks.tower import build_tower


class Mixer(nn.Module):
    """Gives `|w2| . elu(|W1| q + b1) + b2` for the agents' values `q`, with weights that depend on the scene.

    No weight is negative, so the result never falls when one agent's value rises.

    Args:
        hypernetwork: From the scene to the weights and biases.
        size: The width of the hidden layer.
    """

    def __init__(self, hypernetwork: Body, scene: InputShape, agents: int, size: int) -> None:
        super().__init__()
        self.sizes = [agents * size, size, size, 1]
        self.hypernetwork = build_tower(hypernetwork, scene, sum(self.sizes))
        if self.hypernetwork.state_size:
            raise UsageError("hypernetwork must be feed-forward. For memory, use a GRU as the critic.")

    def forward(self, values: Tensor, scene: Inputs) -> Tensor:
        """Turn `[..., agents, 1]` into `[..., 1]`."""
        first, first_bias, second, second_bias = self.hypernetwork(scene)[0].split(self.sizes, -1)
        hidden = F.elu((first.abs().unflatten(-1, (values.shape[-2], -1)) * values).sum(-2) + first_bias)
        return (second.abs() * hidden).sum(-1, keepdim=True) + second_bias
