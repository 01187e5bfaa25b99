"""An actor that sees its last few observations side by side."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_rl.networks.base import Network
from lightning_rl.networks.encoder import Scaling
from lightning_rl.policy.actors import Step, StochasticActor
from lightning_rl.spaces import Group


class HistoryActor(StochasticActor):
    """Stacks observations in its own memory, so its weights are those of an actor trained with `frame_stack=length`."""

    def __init__(self, group: Group, network: Network, length: int, scaling: Scaling) -> None:
        super().__init__(replace(group, frame_stack=length * group.frame_stack), network, scaling=scaling)
        self.group, self.length = group, length
        for index, part in enumerate(group.observation):
            self.memory[f"history_{index}"] = length * group.frame_stack * part.size

    def stack(self, observation: Any) -> Any:
        """Turn each part from `[batch, length, ...]` into the one stacked observation that the encoder takes."""
        parts = {}
        for part in self.group.observation:
            values = observation[part.name] if part.path else observation
            parts[part.name] = values.reshape(values.shape[0], self.encoder.frame_stack, *part.shape)
        return parts.get("", parts)

    def forward(self, step: Step, explore: bool) -> dict[str, Tensor]:
        memory, parts = {}, {}
        for index, part in enumerate(self.group.observation):
            now = step["observation"][part.name] if part.path else step["observation"]
            now = now.reshape(now.shape[0], self.group.frame_stack * part.size).float()
            shifted = torch.cat([step[f"history_{index}"][:, now.shape[1] :], now], 1)
            memory[f"history_{index}"] = torch.where(step["is_init"], now.repeat(1, self.length), shifted)
            parts[part.name] = memory[f"history_{index}"]
        return super().forward({**step, "observation": self.stack(parts.get("", parts))}, explore) | memory
