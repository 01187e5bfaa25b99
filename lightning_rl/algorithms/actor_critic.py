"""The bases of the replay algorithms that have an actor and action-value critics."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.critics import QCritic, actor_critic_groups, memory_weights
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import check_number, check_positive, optional
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy import Actors, DeterministicActor, NetworkActor, SquashedActor
from lightning_rl.policy.exploration import Noise, check_noise
from lightning_rl.replay.sampler import Draw, as_batch
from lightning_rl.spaces import Group, Spaces
from lightning_rl.training.update import ParameterGroups

# The share of the warm-up for which the actor waits.
WAITING_SHARE = 0.1
# The warm-up's radius halfway through, and the step over which a critic's slope is measured. Both are in half-widths
# of the action bounds.
MIDDLE_RADIUS = 0.05
PROBE = 0.1


class ActorCritic(OffPolicyAlgorithm):
    """Gives the actor and the critics a parameter group each, and warms up weights that come from a log.

    Args:
        actor: The policy's network; two ReLU layers of 128 by default. A `GRU` or an `LSTM` gives it memory.
        critic: The network of each critic, with the same default.
        critic_lr: The critics' learning rate; by default `lr`.

    Attributes:
        num_critics: The critics of each group.
        actor_interval: The actor, and the targets with it, move once in this many updates.
    """

    compile_safe = True
    num_critics = 2
    actor_interval = 1

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        critic_lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.actor_network = self.choose_network("actor", actor, MLP((128, 128)))
        self.critic_network = self.choose_network("critic", critic, MLP((128, 128)))
        self.critic_lr = optional(check_positive, "critic_lr", critic_lr)

    @abstractmethod
    def group_loss(self, actor: Any, critics: Any, step: Transitions) -> Tensor:
        """Return the loss of one group of agents."""

    def parameter_groups(self) -> ParameterGroups:
        groups = actor_critic_groups(self.actors, self.critics, self.lr, self.critic_lr)
        if self.critic_memory_lr is None or not self.critics_remember:
            return groups
        memory = memory_weights(self.every_critic)
        others = [weights for weights in self.critics.parameters() if weights not in set(memory)]
        return groups | {"critic": (others, self.critic_lr), "critic_memory": (memory, self.critic_memory_lr)}

    @property
    def warm_up(self) -> "OnlineWarmUp | None":
        """Where the run is in its warm-up, or None if it has none or is past it."""
        progress = self.handed_over
        return OnlineWarmUp(progress) if progress < 1 else None

    def groups_to_freeze(self) -> tuple[str, ...]:
        warm_up = self.warm_up
        waits = warm_up is not None and warm_up.actor_waits
        is_delayed = self.updates % self.actor_interval != 0
        return ("actor",) if waits or is_delayed else ()

    def amend(self, draws: Iterator[Draw | TensorDict]) -> Iterator[Draw | TensorDict]:
        warm_up = self.warm_up
        if warm_up is None or not self.diverges_offline:  # The other algorithms stay near the data by themselves.
            return draws
        return (warm_up.mark(as_batch(drawn), self.device) for drawn in draws)

    def summed_loss(self, steps: list[Transitions]) -> Tensor:
        loss = super().summed_loss(steps)
        radius = steps[0].reader.batch.get("bc_radius", None)
        if radius is None or "actor" in self.frozen_groups:
            return loss
        return loss + OnlineWarmUp.penalty(self.actors[0], self.q_critics[0][0], steps[0], radius[0])

    def target_share(self, update: int) -> float:
        actor_is_due = (update - 1) % self.actor_interval == 0
        return super().target_share(update) if actor_is_due or self.target_interval is not None else 0.0


class DeterministicActorCritic(ActorCritic):
    """What DDPG, TD3 and TD3+BC share: a deterministic actor that explores by noise, and its target network.

    Args:
        noise: Exploration by "gaussian" or Ornstein-Uhlenbeck ("ou") noise. Discrete actions are sampled instead.
        noise_std: That noise's deviation, in half-widths of the action bounds.
        ou_theta: The share by which "ou" noise falls back to 0 at each step.
    """

    online_arguments = (*ActorCritic.online_arguments, "noise", "noise_std")

    def __init__(
        self, noise: Noise = "gaussian", noise_std: float = 0.2, ou_theta: float = 0.15, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.noise, self.noise_std, self.ou_theta = check_noise(noise, noise_std, ou_theta)
        if noise != "ou":
            self.warn_unused(["ou_theta"], "unless noise is 'ou'")

    def build_actor(self, group: Group) -> DeterministicActor:
        """Make one group's actor."""
        noise = (self.noise, self.noise_std, self.ou_theta)
        return DeterministicActor(group, self.actor_network, *noise, hold=self.epsilon_hold, **self.actor_options)

    def build_networks(self, spaces: Spaces) -> None:
        self.actors = Actors(map(self.build_actor, spaces.groups))
        self.build_critics(spaces, self.critic_network, self.num_critics, target_actors=True)
        if not any(group.action.continuous for group in spaces.groups):
            self.warn_unused(("noise", "noise_std", "target_noise_std", "target_noise_clip"), "with discrete actions")


class SoftActorCritic(ActorCritic):
    """What SAC and XQC share: a squashed Gaussian actor, and a temperature that steers its entropy.

    Args:
        temperature: The first weight of the entropy.
        target_entropy: The entropy that the temperature steers towards. Actions count as lying in [-1, 1].
    """

    diverges_offline = True
    action_kinds = ("continuous",)
    for_other_actions = "DQN, DDPG or PPO"
    learn_temperature = True

    def __init__(self, temperature: float = 0.2, target_entropy: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.first_temperature = check_positive("temperature", temperature)
        self.target_entropy = optional(check_number, "target_entropy", target_entropy)

    def build_actor(self, group: Group) -> SquashedActor:
        """Make one group's actor."""
        return SquashedActor(group, self.actor_network, hold=self.epsilon_hold, **self.actor_options)

    def build_networks(self, spaces: Spaces) -> None:
        self.actors = Actors(map(self.build_actor, spaces.groups))
        self.build_critics(spaces, self.critic_network, self.num_critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self.first_temperature)), self.learn_temperature)

    def parameter_groups(self) -> ParameterGroups:
        groups = super().parameter_groups()
        if self.learn_temperature:
            return groups | {"temperature": ([self.log_temperature], self.lr)}
        return groups

    def temperature_loss(self, step: Transitions, log_prob: Tensor, usual_entropy: float) -> Tensor:
        """Return 0, with a gradient that lowers the temperature while the entropy is above the target."""
        entropy = -step.mean(log_prob.detach())
        held = self.log_temperature.detach()
        self.record({"train/entropy": entropy, "train/temperature": held.exp()}, step.group)
        wanted = usual_entropy if self.target_entropy is None else self.target_entropy
        return (self.log_temperature - held) * (entropy - wanted)


@dataclass(frozen=True)
class OnlineWarmUp:
    """Going on in an env with weights that were learned from a log.

    The critics are then new, or have never valued the policy's own actions. An actor that climbs them at once loses
    what it knew within a few hundred updates. So it first waits for them, and a behaviour-cloning penalty then holds it
    near the actions in the replay, within a radius that grows until it holds nothing.

    Attributes:
        progress: The share of `handover_updates` that has passed, which is below 1.
    """

    progress: float

    @property
    def actor_waits(self) -> bool:
        """Whether only the critics learn."""
        return self.progress < WAITING_SHARE

    @property
    def radius(self) -> float:
        """How far the critic may pull the actor from the replay's actions."""
        return MIDDLE_RADIUS * max(self.progress, WAITING_SHARE) / (1 - self.progress)

    def mark(self, batch: TensorDict, device: torch.device) -> TensorDict:
        """Give a batch the radius, as "bc_radius"."""
        batch["bc_radius"] = torch.full(batch.shape, self.radius, device=device)
        return batch

    @staticmethod
    def penalty(actor: NetworkActor, critic: QCritic, step: Transitions, radius: Tensor) -> Tensor:
        """Return `|dQ/da| * |actor(s) - a|^2 / (2 * radius)`, which balances the critic's pull at that distance."""
        with evaluating(critic.modules()):  # A probe must not enter BatchNorm's statistics.
            change = critic(step, step.action + PROBE * torch.randn_like(step.action)) - critic(step, step.action)
            slope = step.mean(change.square()).sqrt() / PROBE
        outputs = step.outputs(actor.tower)
        if isinstance(actor, DeterministicActor):
            action = actor.propose(outputs, step.data)
        else:
            action = actor.distribution_of(outputs, step.data).mode()
        return slope * step.mean((action - step.action).square().sum(-1, keepdim=True)) / (2 * radius)


def smooth(action: Tensor, noise_std: float, noise_clip: float) -> Tensor:
    """Return `clip(action + clip(noise, -noise_clip, noise_clip), -1, 1)`, TD3's smoothing of the next action."""
    return (action + (noise_std * torch.randn_like(action)).clamp(-noise_clip, noise_clip)).clamp(-1, 1)
