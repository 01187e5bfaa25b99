"""QMIX (Rashid et al., 2018): VDN with a learned, monotonic mixture in place of the sum."""

from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.vdn import VDN
from lightning_rl.errors import UsageError, check_count
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.encoder import CentralView, Inputs, InputShape
from lightning_rl.networks.given import Body
from lightning_rl.networks.target import Target
from lightning_rl.networks.tower import build_tower
from lightning_rl.spaces import Spaces
from lightning_rl.training.update import ParameterGroups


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


class QMIX(VDN):
    """DQN for a team whose value rises with each agent's, in a way that depends on the whole scene.

    Each agent's greedy action is then the team's best, so only training needs the mixer. It takes all of `VDN`'s
    arguments.

    Args:
        critic: Each agent's action-value network. A `GRU` or an `LSTM` gives each agent a memory of its own.
        hypernetwork: The feed-forward network that gives the mixer its weights; one ReLU layer of 64 by default. It
            sees the env's `state()`, or all observations where there is none.
        mixer_size: The width of the mixer's hidden layer.
    """

    compile_safe = True
    fixed_arguments = (*VDN.fixed_arguments, "hypernetwork", "mixer_size")
    mixes_by_scene = True
    central: CentralView

    def __init__(
        self,
        critic: Network | nn.Module | None = None,
        hypernetwork: Network | nn.Module | None = None,
        mixer_size: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(critic, **kwargs)
        self.mixer_network = self.choose_network("hypernetwork", hypernetwork, MLP((64,)))
        self.mixer_size = check_count("mixer_size", mixer_size)

    def build_networks(self, spaces: Spaces) -> None:
        super().build_networks(spaces)
        self.central = CentralView(spaces, self.scaling)
        scene = self.central.scene_shape([actor.encoder.shape for actor in self.actors])
        self.mixer = Mixer(self.mixer_network, scene, len(spaces.agents), self.mixer_size)
        self.targets["mixer"] = Target(self.mixer)

    def parameter_groups(self) -> ParameterGroups:
        return {**super().parameter_groups(), "mixer": (self.mixer.parameters(), self.lr)}

    @property
    def sees_scene(self) -> nn.Module:
        return self.mixer

    def critic_observations(self, data: TensorDict, observed: list[Inputs]) -> list[Inputs]:
        return [self.central.scene(data, observed)] * len(observed)

    def value_and_target(self, batch: TensorDict) -> tuple[Tensor, Tensor, Tensor | None]:
        steps = self.transitions(batch)
        groups = list(zip(self.actors, steps, strict=True))
        team = steps[0]
        values = torch.cat([self.taken_value(actor, step) * step.data["mask"] for actor, step in groups], -2)
        value = self.mixer(values, team.critic_inputs())
        with torch.no_grad():
            later = [self.next_value(actor, step) * step.next.data["mask"] for actor, step in groups]
            next_value = self.target_of(self.mixer)(torch.cat(later, -2), team.next.critic_inputs(target=True))
            reward = torch.cat([step.reward for step in steps], -2).sum(-2)
            discount = torch.cat([step.discount for step in steps], -2).amax(-2)  # The team lasts while anyone does.
        present = torch.cat([step.data["mask"] for step in steps], -2).any(-2)
        return value, reward + discount * next_value, present
