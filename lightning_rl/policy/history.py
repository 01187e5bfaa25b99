"""Actors that see only their last few observations: side by side, or one after another."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_rl.networks.base import Network
from lightning_rl.networks.encoder import Inputs, Scaling
from lightning_rl.policy.actors import Step, StochasticActor
from lightning_rl.spaces import Group


class HistoryActor(StochasticActor):
    """Stacks observations in its own memory, so its weights are those of an actor trained with `frame_stack=length`."""

    compile_safe = True

    def __init__(self, group: Group, network: Network, length: int, scaling: Scaling) -> None:
        super().__init__(replace(group, frame_stack=length * group.frame_stack), network, scaling=scaling)
        self.group = group
        self.length = length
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
        memory = {}
        parts = {}
        for index, part in enumerate(self.group.observation):
            now = step["observation"][part.name] if part.path else step["observation"]
            now = now.reshape(now.shape[0], self.group.frame_stack * part.size).float()
            shifted = torch.cat([step[f"history_{index}"][:, now.shape[1] :], now], 1)
            memory[f"history_{index}"] = torch.where(step["is_init"], now.repeat(1, self.length), shifted)
            parts[part.name] = memory[f"history_{index}"]
        return super().forward({**step, "observation": self.stack(parts.get("", parts))}, explore) | memory


class WindowActor(StochasticActor):
    """A network with memory that acts on its last `length` observations, read from an empty state as in training.

    It carries a state for each window that is under way, the youngest first, and steps them all as one batch. With a
    feed-forward network it is a plain `StochasticActor`.
    """

    compile_safe = True

    def __init__(self, group: Group, network: Network, length: int, scaling: Scaling) -> None:
        super().__init__(group, network, scaling=scaling)
        self.set_length(length)

    def set_length(self, length: int | None) -> None:
        """Choose how many observations it acts on. With None it keeps one state through the whole episode."""
        self.length = length if self.memory else None
        if self.memory:
            self.memory["actor_state"] = (length or 1) * self.tower.state_size

    def forward(self, step: Step, explore: bool) -> dict[str, Tensor]:
        if self.length is None:
            return super().forward(step, explore)
        outputs, states = self._advance(self.encoder(step["observation"]), step["actor_state"], step["is_init"])
        return self.choose(outputs, step, explore) | {"actor_state": states}

    def episode_outputs(self, inputs: Inputs, is_init: Tensor) -> Tensor:
        if self.length is None:
            return super().episode_outputs(inputs, is_init)
        states = inputs.vector.new_zeros(len(is_init), self.memory["actor_state"])
        outputs = []
        for time in range(is_init.shape[1]):
            output, states = self._advance(inputs.at(slice(None), time), states, is_init[:, time])
            outputs.append(output)
        return torch.stack(outputs, 1)

    def _advance(self, inputs: Inputs, states: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        """Start a window in place of the oldest, and show them all one observation. Return the oldest's outputs."""
        envs = len(is_init)
        size = self.tower.state_size
        states = torch.cat([torch.zeros_like(states[:, :size]), states[:, :-size]], 1).reshape(-1, size)
        rows = torch.arange(len(states), device=states.device) // (len(states) // envs)
        outputs, states = self.tower.step(inputs.at(rows), states, is_init[rows])
        return outputs.unflatten(0, (envs, -1))[:, -1], states.reshape(envs, -1)
