"""Soft actor-critic (Haarnoja et al., 2018)."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.ddpg import DDPG
from lightning_rl.algorithms.stepping import ParameterGroups
from lightning_rl.errors import UsageError, check_number, check_positive, optional
from lightning_rl.functional.losses import masked_mean
from lightning_rl.networks import Network
from lightning_rl.policy.actors import NetworkActor
from lightning_rl.policy.exploration import SquashedActor
from lightning_rl.replay.reader import BatchReader
from lightning_rl.spaces import Group, Spaces


class SAC(DDPG):
    """DDPG with two critics and a stochastic actor that is paid `temperature * entropy` at every step.

    It takes `DDPG`'s arguments, except those for noise: it explores by sampling.

    Args:
        actor: The policy's network.
        critic: The network of each of the two critics.
        temperature: The weight of the entropy, or its first value if it is learned.
        learn_temperature: Whether to steer the temperature so that the entropy meets `target_entropy`.
        target_entropy: By default minus the number of action dimensions. Actions count as lying in [-1, 1].
    """

    num_critics = 2
    has_target_actor = False
    action_kinds = ("continuous",)
    for_other_actions = "DQN, DDPG or PPO"

    def __init__(
        self,
        actor: Network | None = None,
        critic: Network | None = None,
        temperature: float = 0.2,
        learn_temperature: bool = True,
        target_entropy: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(actor, critic, **kwargs)
        if (self.noise, self.noise_std, self.output_penalty) != ("gaussian", 0.2, None):
            raise UsageError("SAC explores by its entropy, so noise and output_penalty do nothing. Set target_entropy.")
        self.first_temperature = check_positive("temperature", temperature)
        self.learn_temperature = learn_temperature
        self.target_entropy = optional(check_number, "target_entropy", target_entropy)

    def build_actor(self, group: Group) -> NetworkActor:
        return SquashedActor(group, self.actor_network, **self.actor_options)

    def build_networks(self, spaces: Spaces) -> None:
        super().build_networks(spaces)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self.first_temperature)), self.learn_temperature)

    def parameter_groups(self) -> ParameterGroups:
        own: ParameterGroups = {"temperature": ([self.log_temperature], self.lr)} if self.learn_temperature else {}
        return super().parameter_groups() | own

    def next_action(self, index: int, observed: BatchReader) -> tuple[Tensor, Tensor | None]:
        actor: Any = self.actors[index]
        action, log_prob = actor.gaussian(observed.outputs(actor.tower, index, "actor_state", "next")).squashed_sample()
        return action, -self.log_temperature.exp() * log_prob

    def actor_loss(self, actor: Any, outputs: Tensor, data: TensorDict, value_of: Any) -> Tensor:
        mask, temperature = data.get("mask", None), self.log_temperature.detach().exp()
        action, log_prob = actor.gaussian(outputs).squashed_sample()
        loss = masked_mean(temperature * log_prob - torch.minimum(value_of(action, 0), value_of(action, 1)), mask)
        entropy = -masked_mean(log_prob.detach(), mask)
        self.record({"train/entropy": entropy, "train/temperature": temperature})
        if not self.learn_temperature:
            return loss
        wanted = -actor.group.action.size if self.target_entropy is None else self.target_entropy
        # This term is 0. Its gradient lowers the temperature while the entropy is above the target.
        return loss + (self.log_temperature - self.log_temperature.detach()) * (entropy - wanted)
