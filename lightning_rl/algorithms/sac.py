"""Soft actor-critic (Haarnoja et al., 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms import soft
from lightning_rl.algorithms.critics import QCritics
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import UsageError
from lightning_rl.networks import Network
from lightning_rl.policy import SquashedActor
from lightning_rl.policy.exploration import Noise
from lightning_rl.training.update import ParameterGroups


class SAC(OffPolicyAlgorithm):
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
        noise: Not used, since SAC explores by sampling. It is taken so that a config of `DDPG` also serves here.
        noise_std: See `noise`.
        ou_theta: See `noise`.
        output_penalty: See `noise`.
    """

    num_critics = 2
    diverges_offline = True
    action_kinds = ("continuous",)
    for_other_actions = "DQN, DDPG or PPO"
    learn_temperature: bool
    log_temperature: nn.Parameter
    build_actor, build_networks = soft.build_actor, soft.build_networks

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        temperature: float = 0.2,
        learn_temperature: bool = True,
        target_entropy: float | None = None,
        lr: float = 1e-3,
        critic_lr: float | None = None,
        noise: Noise = "gaussian",
        noise_std: float = 0.2,
        ou_theta: float = 0.15,
        output_penalty: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, **kwargs)
        if (noise, noise_std, output_penalty) != ("gaussian", 0.2, None):
            raise UsageError("SAC explores by its entropy, so noise and output_penalty do nothing. Set target_entropy.")
        self.warn_unused(["ou_theta"], "here, since SAC explores by its entropy")
        if not learn_temperature:
            self.warn_unused(["target_entropy"], "while learn_temperature is off")
        self.use_networks(actor, critic, critic_lr)
        soft.use_temperature(self, temperature, learn_temperature, target_entropy)

    def parameter_groups(self) -> ParameterGroups:
        own: ParameterGroups = {"temperature": ([self.log_temperature], self.lr)} if self.learn_temperature else {}
        return super().parameter_groups() | own

    def group_loss(self, actor: SquashedActor, critics: QCritics, step: Transitions) -> Tensor:
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            action, log_prob = actor.sample(step.next)
            next_value = critics.target(step.next, action).amin(0) - temperature * log_prob
        critic_loss = step.td_loss(critics(step, step.action), step.reward + step.discount * next_value)

        action, log_prob = actor.sample(step)
        actor_loss = step.mean(temperature * log_prob - critics.frozen(step, action).amin(0))
        self.record({"loss/actor": actor_loss}, step.group)
        return critic_loss + actor_loss + soft.temperature_loss(self, step, log_prob, -step.group.action.size)
