"""Soft actor-critic (Haarnoja et al., 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.actor_critic import SoftActorCritic
from lightning_rl.algorithms.critics import QCritics
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.networks import Network
from lightning_rl.policy import SquashedActor


class SAC(SoftActorCritic):
    """Two critics, and a stochastic actor that is paid `temperature * entropy` at every step.

    It takes all arguments of `OffPolicyAlgorithm`.

    Args:
        actor: The policy's network; two ReLU layers of 128 by default. A `GRU` or an `LSTM` gives it memory.
        critic: The network of each of the two critics, with the same default.
        temperature: The weight of the entropy, or its first value if it is learned.
        learn_temperature: Whether to steer the temperature so that the entropy meets `target_entropy`.
        target_entropy: By default minus the number of action dimensions. Actions count as lying in [-1, 1].
        lr: The learning rate of the actor and the temperature.
        critic_lr: The critics' learning rate; by default `lr`.
    """

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        temperature: float = 0.2,
        learn_temperature: bool = True,
        target_entropy: float | None = None,
        lr: float = 1e-3,
        critic_lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(temperature, target_entropy, actor=actor, critic=critic, lr=lr, critic_lr=critic_lr, **kwargs)
        self.learn_temperature = learn_temperature
        if not learn_temperature:
            self.warn_unused(["target_entropy"], "while learn_temperature is off")

    def group_loss(self, actor: SquashedActor, critics: QCritics, step: Transitions) -> Tensor:
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            action, log_prob = actor.sample(step.next)
            next_value = critics.target(step.next, action).amin(0) - temperature * log_prob
        critic_loss = step.td_loss(critics(step, step.action), step.reward + step.discount * next_value)

        action, log_prob = actor.sample(step)
        actor_loss = step.mean(temperature * log_prob - critics.frozen(step, action).amin(0))
        self.record({"loss/actor": actor_loss}, step.group)
        return critic_loss + actor_loss + self.temperature_loss(step, log_prob, -step.group.action.size)
