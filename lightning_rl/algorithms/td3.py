"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.actor_critic import DeterministicActorCritic, smooth
from lightning_rl.algorithms.critics import QCritics
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import check_count, check_number
from lightning_rl.networks import Network
from lightning_rl.policy import DeterministicActor
from lightning_rl.policy.exploration import Noise
from lightning_rl.training.optimizers import ScheduleName


class TD3(DeterministicActorCritic):
    """DDPG with three guards against overestimated values: two critics, a smoothed target, and a slower actor.

    It takes all arguments of `OffPolicyAlgorithm`.

    Args:
        actor: The policy's network; two ReLU layers of 128 by default. A `GRU` or an `LSTM` gives it memory.
        critic: The network of each of the two critics, with the same default.
        actor_interval: The actor, and the targets with it, move once in this many updates.
        target_noise_std: The deviation of the noise on the next action, in half-widths of the bounds.
        target_noise_clip: That noise's largest size.
        lr: The actor's learning rate.
        critic_lr: The critics' learning rate; by default `lr`.
        noise: Exploration by "gaussian" or Ornstein-Uhlenbeck ("ou") noise. Discrete actions are sampled instead.
        noise_std: That noise's deviation, in half-widths of the action bounds.
        ou_theta: The share by which "ou" noise falls back to 0 at each step.
        output_penalty: The weight of the actor's squared outputs in its loss, as in `DDPG`.
        schedule: How the learning rates fall over the run.
        n_steps: The rewards that are summed before bootstrapping.
        gamma: The discount. None is `1 - 2.5 / T` for an env whose step limit is T, within 0.99 and 0.995.
    """

    diverges_offline = True
    discount_range = (0.99, 0.995)

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        actor_interval: int = 2,
        target_noise_std: float = 0.2,
        target_noise_clip: float = 0.5,
        lr: float = 1e-3,
        critic_lr: float | None = None,
        noise: Noise = "ou",
        noise_std: float = 0.3,
        ou_theta: float = 0.15,
        output_penalty: float | None = 0.01,
        schedule: ScheduleName = "linear",
        n_steps: int = 3,
        gamma: float | None = None,
        **kwargs: Any,
    ) -> None:
        own: dict[str, Any] = {"lr": lr, "critic_lr": critic_lr, "schedule": schedule, "n_steps": n_steps}
        super().__init__(noise, noise_std, ou_theta, actor=actor, critic=critic, gamma=gamma, **own, **kwargs)
        self.output_penalty = None if output_penalty is None else check_number("output_penalty", output_penalty, 0)
        self.actor_interval = check_count("actor_interval", actor_interval)
        self.target_noise_std = check_number("target_noise_std", target_noise_std, 0)
        self.target_noise_clip = check_number("target_noise_clip", target_noise_clip, 0)

    def group_loss(self, actor: DeterministicActor, critics: QCritics, step: Transitions) -> Tensor:
        with torch.no_grad():
            action = actor.target_action(step.next)
            if step.group.action.continuous:
                action = smooth(action, self.target_noise_std, self.target_noise_clip)
            next_value = critics.target(step.next, action).amin(0)
        critic_loss = step.td_loss(critics(step, step.action), step.reward + step.discount * next_value)
        if "actor" in self.frozen_groups:
            return critic_loss

        outputs = step.outputs(actor.tower)
        value = critics[0].frozen(step, actor.propose(outputs, step.data))
        actor_loss = step.mean(actor.saturation(outputs, self.output_penalty) - value)
        self.record({"loss/actor": actor_loss}, step.group)
        return critic_loss + actor_loss
