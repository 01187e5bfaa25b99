"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.actor_critic import ActorCritic
from lightning_rl.algorithms.critics import QCritics, StateValue
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import UsageError, check_number, check_positive
from lightning_rl.functional.losses import advantage_weight, expectile_error, standardize
from lightning_rl.networks import Network
from lightning_rl.policy import Actors, StochasticActor
from lightning_rl.spaces import Spaces
from lightning_rl.training.update import ParameterGroups


class IQL(ActorCritic):
    """Values only the actions that were taken, and imitates the better ones among them. They may be of either kind.

    It takes all arguments of `OffPolicyAlgorithm`.

    It logs `loss/value`, `loss/critic`, `loss/actor` and the mean weight, `train/weight`.

    Args:
        actor: The policy's network; two ReLU layers of 128 by default. A `GRU` or an `LSTM` gives it memory.
        critic: The network of each of the two critics and of the state's value, with the same default.
        expectile: The state's value is this expectile of its actions' values: 0.5 is their mean, and 1 the best.
        beta: An action is imitated with the weight `exp(beta * advantage)`. With 0 the actor clones the log.
        max_weight: The largest such weight.
        normalize_advantages: Whether the advantages are standardised in each batch, so that one `beta` suits any task.
            The paper does not do this.
        lr: The actor's learning rate.
        critic_lr: The learning rate of the critics and the state's value; by default `lr`.
    """

    data_module = "TrajectoryDataModule"
    for_other_agents = "MADDPG or VDN"

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        expectile: float = 0.7,
        beta: float = 3.0,
        max_weight: float = 100.0,
        normalize_advantages: bool = True,
        lr: float = 1e-3,
        critic_lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(actor, critic, critic_lr, lr=lr, **kwargs)
        self.expectile = check_number("expectile", expectile)
        if not 0 < expectile < 1:
            raise UsageError(f"expectile must lie between 0 and 1, such as 0.7, not {expectile!r}.")
        self.beta = check_number("beta", beta, 0)
        self.max_weight = check_positive("max_weight", max_weight)
        self.normalize_advantages = normalize_advantages

    def build_networks(self, spaces: Spaces) -> None:
        self.actors = Actors([StochasticActor(spaces.groups[0], self.actor_network, **self.actor_options)])
        self.build_critics(spaces, self.critic_network, self.num_critics)
        self.state_value = StateValue(self.critics[0][0])

    def parameter_groups(self) -> ParameterGroups:
        return super().parameter_groups() | {"value": (self.state_value.parameters(), self.critic_lr)}

    def group_loss(self, actor: StochasticActor, critics: QCritics, step: Transitions) -> Tensor:
        with torch.no_grad():
            next_value = self.state_value(step.next, critics[0])
            action_value = critics.target(step, step.action).amin(0)
        critic_loss = step.td_loss(critics(step, step.action), step.reward + step.discount * next_value)

        value = self.state_value(step, critics[0])
        value_loss = step.mean(expectile_error(value, action_value, self.expectile))

        advantage = action_value - value.detach()
        if self.normalize_advantages:
            advantage = standardize(advantage, step.mask)
        weight = advantage_weight(advantage, self.beta, self.max_weight)
        policy = actor.distribution_of(step.outputs(actor.tower), step.data)
        actor_loss = -step.mean(weight * policy.log_prob(step.data["action"]))
        self.record({"loss/value": value_loss, "loss/actor": actor_loss, "train/weight": step.mean(weight)}, step.group)
        return critic_loss + value_loss + actor_loss
