"""TD3+BC (Fujimoto and Gu, 2021), with the additions of ReBRAC (Tarasov et al., 2023) as options."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.actor_critic import DeterministicActorCritic, smooth
from lightning_rl.algorithms.critics import QCritics
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import check_count, check_number
from lightning_rl.networks import Network
from lightning_rl.networks.normalization import horizon
from lightning_rl.policy import DeterministicActor
from lightning_rl.policy.exploration import Noise


class TD3BC(DeterministicActorCritic):
    """TD3 whose actor also stays near the logged action: it climbs `alpha * Q / mean|Q| - (actor(s) - a)^2`.

    It takes all arguments of `OffPolicyAlgorithm`.

    Args:
        actor: The policy's network; two ReLU layers of 128 by default. A `GRU` or an `LSTM` gives it memory.
        critic: The network of each of the two critics. ReBRAC's is `MLP([256] * 3, layer_norm=True)`.
        alpha: The weight of the value against imitation. With 0 the actor clones the log. The imitation is logged as
            `loss/imitation`.
        critic_penalty: ReBRAC's second penalty. This times the squared distance between the next action and the logged
            one is taken off the next value.
        actor_interval: The actor, and the targets with it, move once in this many updates.
        target_noise_std: The deviation of the noise on the next action, in half-widths of the bounds.
        target_noise_clip: That noise's largest size.
        lr: The actor's learning rate.
        critic_lr: The critics' learning rate; by default `lr`.
        noise: Exploration in an env, by "gaussian" or Ornstein-Uhlenbeck ("ou") noise.
        noise_std: That noise's deviation, in half-widths of the action bounds.
        ou_theta: The share by which "ou" noise falls back to 0 at each step.
    """

    action_kinds = ("continuous",)
    data_module = "TrajectoryDataModule"
    for_other_actions = "IQL"
    for_other_agents = "MADDPG"

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        alpha: float = 2.5,
        critic_penalty: float = 0.0,
        actor_interval: int = 2,
        target_noise_std: float = 0.2,
        target_noise_clip: float = 0.5,
        lr: float = 1e-3,
        critic_lr: float | None = None,
        noise: Noise = "gaussian",
        noise_std: float = 0.2,
        ou_theta: float = 0.15,
        **kwargs: Any,
    ) -> None:
        super().__init__(noise, noise_std, ou_theta, actor=actor, critic=critic, lr=lr, critic_lr=critic_lr, **kwargs)
        self.actor_interval = check_count("actor_interval", actor_interval)
        self.target_noise_std = check_number("target_noise_std", target_noise_std, 0)
        self.target_noise_clip = check_number("target_noise_clip", target_noise_clip, 0)
        self.alpha = check_number("alpha", alpha, 0)
        self.critic_penalty = check_number("critic_penalty", critic_penalty, 0)

    @property
    def uses_next_action(self) -> bool:
        return self.critic_penalty > 0

    def group_loss(self, actor: DeterministicActor, critics: QCritics, step: Transitions) -> Tensor:
        with torch.no_grad():
            action = smooth(actor.target_action(step.next), self.target_noise_std, self.target_noise_clip)
            next_value = critics.target(step.next, action).amin(0)
            if self.critic_penalty:
                distance = (action - step.next.data["action"]).square().sum(-1, keepdim=True)
                next_value = next_value - self.critic_penalty * distance * step.next.data["acted"]
        critic_loss = step.td_loss(critics(step, step.action), step.reward + step.discount * next_value)
        if "actor" in self.frozen_groups:
            return critic_loss

        action = actor.propose(step.outputs(actor.tower), step.data)
        value = critics[0].frozen(step, action)
        imitation = step.mean((action - step.action).square().mean(-1, keepdim=True))
        size = step.mean(value.detach().abs())
        if self.reward_units is not None:  # Centred values count as if each step also paid one unit.
            size = size + horizon(self.gamma) * self.reward_units.centred
        actor_loss = imitation - self.alpha * step.mean(value) / size.clamp_min(1e-6)
        self.record({"loss/actor": actor_loss, "loss/imitation": imitation}, step.group)
        return critic_loss + actor_loss
