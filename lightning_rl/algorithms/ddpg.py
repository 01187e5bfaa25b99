"""Deep deterministic policy gradient (Lillicrap et al., 2016), with the categorical critic of D4PG as an option."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.actor_critic import DeterministicActorCritic
from lightning_rl.algorithms.critics import QCritics
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import check_number
from lightning_rl.networks import Network
from lightning_rl.policy import DeterministicActor
from lightning_rl.policy.exploration import Noise


class DDPG(DeterministicActorCritic):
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
        atoms: If set, the critic gives the return's distribution over this many values, as in D4PG. 51 is usual.
        value_range: The lowest and the highest of those values. By default they follow the returns that are seen.
    """

    num_critics = 1
    diverges_offline = True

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
        atoms: int | None = None,
        value_range: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(noise, noise_std, ou_theta, actor=actor, critic=critic, lr=lr, critic_lr=critic_lr, **kwargs)
        self.output_penalty = None if output_penalty is None else check_number("output_penalty", output_penalty, 0)
        self.use_atoms(atoms, value_range)

    def group_loss(self, actor: DeterministicActor, critics: QCritics, step: Transitions) -> Tensor:
        critic_loss = self._critic_loss(actor, critics, step)
        if "actor" in self.frozen_groups:
            return critic_loss

        outputs = step.outputs(actor.tower)
        value = critics[0].frozen(step, actor.propose(outputs, step.data))
        actor_loss = step.mean(actor.saturation(outputs, self.output_penalty) - value)
        self.record({"loss/actor": actor_loss}, step.group)
        return critic_loss + actor_loss

    def _critic_loss(self, actor: DeterministicActor, critics: QCritics, step: Transitions) -> Tensor:
        if self.value_head is None:
            with torch.no_grad():
                next_value = critics.target(step.next, actor.target_action(step.next)).amin(0)
            return step.td_loss(critics(step, step.action), step.reward + step.discount * next_value)
        with torch.no_grad():
            following = self.value_head.lowest(critics.logits(step.next, actor.target_action(step.next), target=True))
        return self.value_head.loss(step, critics.logits(step, step.action).log_softmax(-1), following)
