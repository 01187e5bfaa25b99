"""Soft actor-critic (Haarnoja et al., 2018)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.actor_critic import SoftActorCritic
from lightning_rl.algorithms.constraint import CostLimit
from lightning_rl.algorithms.critics import QCritic, QCritics
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import UsageError, check_number, optional
from lightning_rl.functional.losses import td_error
from lightning_rl.networks import Network, Target
from lightning_rl.policy import SquashedActor
from lightning_rl.spaces import Spaces
from lightning_rl.training.optimizers import ScheduleName
from lightning_rl.training.update import ParameterGroups


class SAC(SoftActorCritic):
    """Two critics, and a stochastic actor that is paid `temperature * entropy` at every step.

    It takes all arguments of `OffPolicyAlgorithm`.

    Args:
        actor: The policy's network; two ReLU layers of 128 by default. A `GRU` or an `LSTM` gives it memory.
        critic: The network of each of the two critics, with the same default.
        temperature: The weight of the entropy in units of reward, or if it is learned its first in the critics' units.
        learn_temperature: Whether to steer the temperature so that the entropy meets `target_entropy`.
        target_entropy: By default minus the number of action dimensions. Actions count as lying in [-1, 1].
        lr: The learning rate of the actor and the temperature.
        critic_lr: The critics' learning rate; by default `lr`.
        cost_limit: The most that a step of the deterministic policy may cost on average. The data names the `cost`.
        schedule: How the learning rates fall over the run.
        gamma: The discount. None is `1 - 2.5 / T` for an env whose step limit is T, within 0.99 and 0.995.
    """

    discount_range = (0.99, 0.995)

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        temperature: float = 0.2,
        learn_temperature: bool = True,
        target_entropy: float | None = None,
        lr: float = 1e-3,
        critic_lr: float | None = None,
        cost_limit: float | None = None,
        schedule: ScheduleName = "linear",
        gamma: float | None = None,
        n_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        rates: dict[str, Any] = {"lr": lr, "critic_lr": critic_lr, "schedule": schedule}
        returns: dict[str, Any] = {"gamma": gamma, "n_steps": n_steps}
        super().__init__(temperature, target_entropy, actor=actor, critic=critic, **rates, **returns, **kwargs)
        self.learn_temperature = learn_temperature
        self.cost_limit = optional(check_number, "cost_limit", cost_limit)
        if cost_limit is not None and self.hindsight_goals:
            raise UsageError("Hindsight does not relabel costs. Leave out cost_limit or hindsight_goals.")
        if not learn_temperature:
            self.warn_unused(["target_entropy"], "while learn_temperature is off")

    def build_networks(self, spaces: Spaces) -> None:
        super().build_networks(spaces)
        if self.cost_limit is not None:
            self.constraint = CostLimit(self.cost_limit, spaces)
            self.cost_critics: Any = self.make_critics(spaces, self.critic_network, [self.num_critics])[0]
            self.targets["cost_critics"] = Target(self.cost_critics)

    @property
    def every_critic(self) -> Sequence[Sequence[QCritic]]:
        return super().every_critic if self.constraint is None else [[*self.q_critics[0], *self.cost_critics]]

    def parameter_groups(self) -> ParameterGroups:
        groups = super().parameter_groups()
        if self.constraint is None:
            return groups
        slow = set(groups["critic_memory"][0]) if "critic_memory" in groups else set()
        return groups | {"cost_critic": ([x for x in self.cost_critics.parameters() if x not in slow], self.critic_lr)}

    def group_loss(self, actor: SquashedActor, critics: QCritics, step: Transitions) -> Tensor:
        temperature = self.log_temperature.detach().exp()
        if not self.learn_temperature and self.reward_units is not None:
            temperature = temperature / self.reward_units.unit_and_baseline()[0]
        with torch.no_grad():
            next_action, log_prob = actor.sample(step.next)
            next_value = critics.target(step.next, next_action).amin(0) - temperature * log_prob
        critic_loss = step.td_loss(critics(step, step.action), step.reward + step.discount * next_value)

        action, log_prob = actor.sample(step)
        value = critics.frozen(step, action).amin(0)
        if self.constraint is not None:
            critic_loss = critic_loss + self._cost_critic_loss(self.constraint, step, next_action)
            multiplier = self.constraint.multiplier
            value = (value - multiplier * self.cost_critics[0].frozen(step, action)) / (1 + multiplier)
        actor_loss = step.mean(temperature * log_prob - value)
        self.record({"loss/actor": actor_loss}, step.group)
        return critic_loss + actor_loss + self.temperature_loss(step, log_prob, -step.group.action.size)

    def _cost_critic_loss(self, constraint: CostLimit, step: Transitions, next_action: Tensor) -> Tensor:
        with torch.no_grad():
            excess = constraint.excess(step.next.data["cost"], step.next.data["steps"])
            target = excess + step.discount * self.cost_critics.target(step.next, next_action)[0]
        errors = td_error(self.cost_critics(step, step.action), target)
        loss = self.weighted_mean(errors, step.mask, step.reader.batch)
        self.record({"loss/cost_critic": loss, **constraint.metrics()})
        return loss
