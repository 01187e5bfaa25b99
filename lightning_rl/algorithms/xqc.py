"""XQC (Palenicek et al., 2025), which builds on CrossQ (Bhatt et al., 2024): SAC for when frames are dear."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.actor_critic import SoftActorCritic
from lightning_rl.algorithms.categorical import CategoricalHead
from lightning_rl.algorithms.critics import QCritics
from lightning_rl.algorithms.transitions import Transitions
from lightning_rl.errors import UsageError, check_count
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.batch_norm import (
    average_statistics,
    batch_norms,
    normalize_weights,
    normalized_layers,
    statistics,
)
from lightning_rl.policy import SquashedActor
from lightning_rl.spaces import Spaces


class XQC(SoftActorCritic):
    """SAC with BatchNorm, weights of unit length and categorical critics. It needs fewer frames, and more computing.

    It takes all arguments of `OffPolicyAlgorithm`.

    - BatchNorm acts on the inputs and on every layer. The replay's actions and the policy's next actions go through the
        critics, and through their targets, as one batch, so both are normalised alike.
    - After each update, the weights into each unit of a network with BatchNorm are scaled back to length 1.
    - The target is the distribution of the target critic whose mean is lower.

    Acting, exported graphs and the critics' values in the actor's loss use BatchNorm's running statistics. On several
    devices each normalises its own batch, and the running statistics are averaged after every update.

    As published (arXiv:2509.25174), the networks are deeper and wider, the targets move after every update, and the
    atoms are fixed while the rewards are scaled.

    Args:
        actor: The policy's network; by default `MLP([128, 128], batch_norm=True)`.
        critic: The network of each of the two critics; by default `MLP([256, 256], batch_norm=True)`.
        atoms: The critics give the return's distribution over this many values.
        value_range: The lowest and the highest of those values. By default they follow the returns that are seen.
        temperature: The first weight of the entropy, in units where the atoms span 10.
        target_entropy: By default minus half the number of action dimensions. Actions count as lying in [-1, 1].
        actor_interval: The actor, and the temperature and the targets with it, move once in this many updates.
        lr: The learning rate of the actor and the temperature.
        critic_lr: The critics' learning rate; by default `lr`.
        tau: The share by which the target networks move each time.
    """

    compile_safe = True
    value_head: CategoricalHead

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        atoms: int = 101,
        value_range: Sequence[float] | None = None,
        temperature: float = 0.01,
        target_entropy: float | None = None,
        actor_interval: int = 3,
        lr: float = 1e-3,
        critic_lr: float | None = None,
        tau: float = 0.03,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            temperature,
            target_entropy,
            actor=self.choose_network("actor", actor, MLP((128, 128), batch_norm=True)),
            critic=self.choose_network("critic", critic, MLP((256, 256), batch_norm=True)),
            lr=lr,
            critic_lr=critic_lr,
            tau=tau,
            **kwargs,
        )
        self.use_atoms(check_count("atoms", atoms, low=2), value_range)
        self.actor_interval = check_count("actor_interval", actor_interval)

    def build_networks(self, spaces: Spaces) -> None:
        super().build_networks(spaces)
        if batch_norms(self) and self.batch_size == 1:
            raise UsageError("BatchNorm needs several samples, so batch_size cannot be 1. Use 32 or more.")
        self._actor_layers = normalized_layers(self.actors)
        self._critic_layers = normalized_layers(self.critics)
        normalize_weights(self._actor_layers + self._critic_layers)
        self.move_targets(1.0)

    def groups_to_freeze(self) -> tuple[str, ...]:
        return ("actor", "temperature") if super().groups_to_freeze() else ()

    def group_loss(self, actor: SquashedActor, critics: QCritics, step: Transitions) -> Tensor:
        unit = self.value_head.reach / 5  # So that the temperature and the actor's loss suit rewards of any size.
        temperature = self.log_temperature.detach().exp()
        # The policy's next actions are unlike the replay's. Were each kind normalised on its own, the same inputs would
        # mean one thing in the target and another in the value, so the critics and their targets see both at once.
        pairs = zip(batch_norms(critics), batch_norms(self.target_of(critics)), strict=True)
        trailing = [twin for layer, twin in pairs if layer.training]
        with torch.no_grad(), statistics(batch_norms(actor.tower), of_batch=False), statistics(trailing, of_batch=True):
            next_action, log_prob = actor.sample(step.next)
            following = self.value_head.lowest(critics.joint_logits(step, next_action, target=True)[1])
        logits, _ = critics.joint_logits(step, next_action)
        critic_loss = self.value_head.loss(step, logits.log_softmax(-1), following, -unit * temperature * log_prob)
        if self.frozen_groups:
            return critic_loss

        action, log_prob = actor.sample(step)
        with statistics(batch_norms(critics), of_batch=False):  # The batch's mean would hide a shift of all actions.
            actor_loss = step.mean(temperature * log_prob - critics.frozen(step, action).amin(0) / unit)
        self.record({"loss/actor": actor_loss}, step.group)
        return critic_loss + actor_loss + self.temperature_loss(step, log_prob, -step.group.action.size / 2)

    def after_update(self) -> None:
        # A clone's head has the size that gives the log's actions.
        normalize_weights(self._critic_layers + ([] if self.actors[0].cloned else self._actor_layers))
        average_statistics(self, self.run.world)
        super().after_update()
