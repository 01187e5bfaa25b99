"""A causal transformer over left-padded sequences."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.arguments import Configurable
from lightning_rl.networks.feedforward import ACTIVATIONS


class CausalTransformer(nn.Module, Configurable):
    """GPT-2's pre-norm blocks. A token sees itself and the real tokens before it, and never padding."""

    part_of_model = True

    def __init__(self, width: int, layers: int, heads: int, activation: str | type[nn.Module], dropout: float) -> None:
        super().__init__()
        self.width = width
        activation = ACTIVATIONS[activation] if isinstance(activation, str) else activation
        self.enter = nn.Sequential(nn.LayerNorm(width), Dropout(dropout))
        self.blocks = nn.ModuleList(_Block(width, heads, activation, dropout) for _ in range(layers))
        self.leave = nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor, real: Tensor, wanted: slice = slice(None)) -> Tensor:
        """Map `[batch, length, width]` tokens to the outputs at the positions in `wanted`.

        Args:
            real: `[batch, length]`, false for padding.
            wanted: The last block computes only these positions.
        """
        position = torch.arange(tokens.shape[1], device=tokens.device)
        query, key = position[:, None], position[None, :]
        # Padding sees itself, because a softmax over nothing is NaN.
        visible = (((key < query) & real[:, None, :]) | (key == query))[:, None]
        hidden = self.enter(torch.where(real[..., None], tokens, 0.0))
        for index, block in enumerate(self.blocks, 1):
            hidden = block(hidden, visible, wanted if index == len(self.blocks) else slice(None))
        return self.leave(hidden)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, activation: type[nn.Module], dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.mix = nn.Sequential(nn.Linear(width, width), Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            activation(),
            nn.Linear(4 * width, width),
            Dropout(dropout),
        )

    def forward(self, hidden: Tensor, visible: Tensor, wanted: slice) -> Tensor:
        normed = self.norm(hidden)
        parts = self.query(normed[:, wanted]), *self.key_value(normed).chunk(2, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(
            query, key, value, attn_mask=visible[:, :, wanted], dropout_p=self.dropout if self.training else 0.0
        )
        hidden = hidden[:, wanted] + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class Dropout(nn.Dropout):
    """Dropout from uniform draws on the CPU, where torch's Bernoulli draws are several times slower."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0 or input.device.type != "cpu":
            return super().forward(input)
        keep = torch.rand(input.shape).ge_(self.p).div_(1 - self.p)
        return input * keep
