"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.critics import QCritics, actor_critic_groups
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import check_number, check_positive, optional
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.tower import check_network
from lightning_rl.optim.update import ParameterGroups
from lightning_rl.policy import Actors, DeterministicActor
from lightning_rl.policy.exploration import Noise, check_noise
from lightning_rl.spaces import Group, Spaces


class DDPG(OffPolicyAlgorithm):
    """A critic learns `Q(s, a) = r + gamma * Q'(s', actor'(s'))`, and the actor climbs `Q(s, actor(s))`.

    It takes all arguments of `OffPolicyAlgorithm`.

    Args:
        actor: The policy's network; two ReLU layers of 128 by default. A `GRU` or an `LSTM` gives it memory.
        critic: The action-value network, with the same default.
        lr: The actor's learning rate.
        critic_lr: The critic's learning rate; by default `lr`.
        noise: Exploration by "gaussian" or Ornstein-Uhlenbeck ("ou") noise. Discrete actions are sampled instead.
        noise_std: The noise's deviation, in half-widths of the action bounds.
        ou_theta: The share by which "ou" noise falls back to 0 at each step.
        output_penalty: The weight of the actor's squared outputs in its loss, which keeps them from saturating. By
            default 0 for continuous actions and 0.001 for discrete ones.
    """

    num_critics = 1

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        lr: float = 1e-3,
        critic_lr: float | None = None,
        noise: Noise = "gaussian",
        noise_std: float = 0.2,
        ou_theta: float = 0.15,
        output_penalty: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, **kwargs)
        self.actor_network = check_network("actor", actor, MLP((128, 128)))
        self.critic_network = check_network("critic", critic, MLP((128, 128)))
        self.critic_lr = optional(check_positive, "critic_lr", critic_lr)
        self.noise, self.noise_std, self.ou_theta = check_noise(noise, noise_std, ou_theta)
        if noise != "ou":
            self.warn_unused(["ou_theta"], "unless noise is 'ou'")
        self.output_penalty = None if output_penalty is None else check_number("output_penalty", output_penalty, 0)

    def build_actor(self, group: Group) -> DeterministicActor:
        """Make one group's actor."""
        noise = (self.noise, self.noise_std, self.ou_theta)
        return DeterministicActor(group, self.actor_network, *noise, **self.actor_options)

    def build_networks(self, spaces: Spaces) -> None:
        self.actors = Actors(map(self.build_actor, spaces.groups))
        self.build_critics(spaces, self.critic_network, self.num_critics, target_actors=True)

    def parameter_groups(self) -> ParameterGroups:
        return actor_critic_groups(self.actors, self.critics, self.lr, self.critic_lr)

    def group_loss(self, actor: DeterministicActor, critics: QCritics, step: Transitions) -> Tensor:
        with torch.no_grad():
            next_value = critics.target(step.next, actor.target_action(step.next)).amin(0)
        critic_loss = step.td_loss(critics(step, step.action), step.reward + step.discount * next_value)
        if "actor" in self.resting:
            return critic_loss

        outputs = step.outputs(actor.tower)
        value = critics[0].frozen(step, actor.propose(outputs, step.data))
        actor_loss = step.mean(actor.saturation(outputs, self.output_penalty) - value)
        self.record({"loss/actor": actor_loss}, step.group)
        return critic_loss + actor_loss
