"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from functools import partial, reduce
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.critics import QCritic
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.algorithms.stepping import ParameterGroups
from lightning_rl.errors import check_choice, check_number, check_positive, optional
from lightning_rl.functional.losses import masked_mean
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.encoder import Inputs, InputShape, one_hot
from lightning_rl.networks.modes import frozen
from lightning_rl.networks.target import Target
from lightning_rl.networks.tower import check_network
from lightning_rl.policy.actors import Actors, NetworkActor, require_bounds
from lightning_rl.policy.exploration import DeterministicActor, Noise
from lightning_rl.replay.reader import BatchReader
from lightning_rl.spaces import Group, Spaces
from lightning_rl.tensors import Key

# Without it a Gumbel-softmax saturates within a few hundred updates, and stops learning.
DISCRETE_OUTPUT_PENALTY = 1e-3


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
    has_target_actor = True

    def __init__(
        self,
        actor: Network | None = None,
        critic: Network | None = None,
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
        self.critic_lr = optional(check_positive, "critic_lr", critic_lr) or self.lr
        self.noise = check_choice("noise", noise, ("gaussian", "ou"))
        self.noise_std = check_number("noise_std", noise_std, 0)
        self.ou_theta = check_positive("ou_theta", ou_theta, high=1)
        self.output_penalty = None if output_penalty is None else check_number("output_penalty", output_penalty, 0)

    def build_actor(self, group: Group) -> NetworkActor:
        """Make one group's actor."""
        return DeterministicActor(
            group, self.actor_network, self.noise, self.noise_std, self.ou_theta, **self.actor_options
        )

    def build_networks(self, spaces: Spaces) -> None:
        for group in spaces.groups:
            require_bounds(group, type(self).__name__, "use PPO with its Normal policy")
        self.actors = Actors(map(self.build_actor, spaces.groups))
        self.critics: Any = nn.ModuleList(
            nn.ModuleList(
                QCritic(group, self.critic_network, *sizes, self.share_parameters, number)
                for number in range(self.num_critics)
            )
            for group, sizes in zip(spaces.groups, self.critic_shapes(spaces), strict=True)
        )
        self.targets = nn.ModuleDict({"critics": Target(self.critics)})
        if self.has_target_actor:
            self.targets["actors"] = Target(nn.ModuleList(actor.tower for actor in self.actors))
        self._critic_weights = list(self.critics.parameters())

    def critic_shapes(self, spaces: Spaces) -> list[tuple[InputShape, int]]:
        """Return the shape of what each group's critic sees, and the length of the action that it values."""
        return [(actor.encoder.shape, actor.group.action.width) for actor in self.actors]

    def critic_inputs(self, data: TensorDict) -> list[Inputs]:
        """Return what each group's critic sees."""
        return self.actors.encode(data)

    def critic_action(self, index: int, own: Tensor, everyone: list[Tensor], data: TensorDict) -> Tensor:
        """Return the action input of a group's critic, given each agent's `own` action and those of `everyone`."""
        return own

    def rewards(self, outcome: TensorDict) -> list[Tensor]:
        """Return the rewards that each group learns from."""
        return [group.of(outcome)["reward"] for group in self.spaces.groups]

    def parameter_groups(self) -> ParameterGroups:
        return {"actor": (self.actors.parameters(), self.lr), "critic": (self.critics.parameters(), self.critic_lr)}

    def _action_codes(self, data: TensorDict, name: str) -> list[Tensor]:
        actions = [(group.of(data)[name], group.action.choices) for group in self.spaces.groups]
        return [one_hot(action, choices) if choices else action for action, choices in actions]

    def _history(self, data: TensorDict) -> list[Inputs]:
        """Return what each critic's memory takes in: what it sees, and the actions that were taken the step before."""
        pairs = zip(self.spaces.groups, self._action_codes(data, "previous_action"), strict=True)
        taken = [action.masked_fill(group.of(data)["is_init"], 0.0) for group, action in pairs]
        return [
            seen.join(self.critic_action(n, taken[n], taken, data)) for n, seen in enumerate(self.critic_inputs(data))
        ]

    def memories(self) -> dict[Key, tuple[int, ...]]:
        return super().memories() | {
            group.key(critic.state_key): (*group.agent_shape, critic.memory.state_size)
            for group, critics in zip(self.spaces.groups, self.critics, strict=True)
            for critic in critics
            if critic.memory is not None
        }

    def observe(self, rollout: TensorDict) -> None:
        super().observe(rollout)
        if self.critics[0][0].memory is None:
            return
        for index, group in enumerate(self.spaces.groups):
            actions = group.of(rollout)["action"]
            before = self.carry.get(f"action/{index}", torch.zeros_like(actions[:, -1:]))
            group.of(rollout)["previous_action"] = torch.cat([before, actions[:, :-1]], 1)
            self.carry[f"action/{index}"] = actions[:, -1:]
        with self.without_training():
            for index, inputs in enumerate(self._history(rollout)):
                data = self.spaces.groups[index].of(rollout)
                for number, critic in enumerate(self.critics[index]):
                    name = f"critic/{index}/{number}"
                    _, states = critic.memory.unroll(inputs, self.carry.get(name), data["is_init"])
                    data[critic.state_key], self.carry[name] = states[:, :-1], states[:, -1]

    def next_action(self, index: int, observed: BatchReader) -> tuple[Tensor, Tensor | None]:
        """Return a group's action at the next observations, and any bonus to add to its value."""
        outputs = observed.outputs(self.targets["actors"].network[index], index, "actor_state", "next")
        actor: Any = self.actors[index]
        return actor.propose(outputs, actor.group.of(observed.batch["next"])), None

    def actor_loss(self, actor: Any, outputs: Tensor, data: TensorDict, value_of: Any) -> Tensor:
        """Return the actor's loss. `value_of(action, critic)` is a critic's value, with no gradient for its weights."""
        losses = -value_of(actor.propose(outputs, data), 0)
        default = 0.0 if actor.group.action.continuous else DISCRETE_OUTPUT_PENALTY
        if penalty := default if self.output_penalty is None else self.output_penalty:
            losses = losses + penalty * outputs.square().mean(-1, keepdim=True)
        return masked_mean(losses, data.get("mask", None))

    def loss(self, batch: TensorDict) -> Tensor:
        observed = self.reader(batch, self.actors.encode)
        seen = self.reader(batch, self.critic_inputs) if self.multi_agent else observed
        readers, taken = (seen, self.reader(batch, self._history)), self._action_codes(batch, "action")
        losses, errors = [], []
        for index, target in enumerate(self._value_targets(observed, readers)):
            actor, critics = self.actors[index], self.critics[index]
            data = actor.group.of(batch)
            mask, action = data.get("mask", None), self.critic_action(index, taken[index], taken, batch)
            contexts = [critic.context(*readers, index) for critic in critics]
            values = [critic(context, action) for critic, context in zip(critics, contexts, strict=True)]
            squared = [nn.functional.mse_loss(value, target, reduction="none") for value in values]
            losses.append(self.weighted_mean(sum(squared[1:], squared[0]), mask, batch))
            errors.append((values[0], target, mask))
            self.record({"loss/critic": losses[-1], "train/q": masked_mean(values[0].detach(), mask)}, actor.group)
            if "actor" not in self.resting:
                outputs = observed.outputs(actor.tower, index, "actor_state")
                value_of = partial(self._value_of, batch, taken, index, contexts)
                losses.append(self.actor_loss(actor, outputs, data, value_of))
                self.record({"loss/actor": losses[-1]}, actor.group)
        self.record_errors(errors)
        return sum(losses[1:], losses[0])

    def _value_of(
        self, batch: TensorDict, taken: list[Tensor], index: int, contexts: list[Inputs], own: Tensor, number: int
    ) -> Tensor:
        context = Inputs(contexts[number].vector.detach(), contexts[number].images)
        with frozen(self._critic_weights):
            return self.critics[index][number](context, self.critic_action(index, own, taken, batch))

    @torch.no_grad()
    def _value_targets(self, observed: BatchReader, readers: tuple[BatchReader, BatchReader]) -> list[Tensor]:
        """Return `reward + discount * (the lowest of the target critics' next values + bonus)` for each group."""
        outcome, targets = observed.batch["next"], []
        actions, bonuses = zip(*(self.next_action(index, observed) for index in range(len(self.actors))), strict=True)
        for index, (group, reward) in enumerate(zip(self.spaces.groups, self.rewards(outcome), strict=True)):
            action = self.critic_action(index, actions[index], list(actions), outcome)
            critics = self.targets["critics"].network[index]
            value = reduce(
                torch.minimum, [critic(critic.context(*readers, index, "next"), action) for critic in critics]
            )
            value = value if bonuses[index] is None else value + bonuses[index]
            targets.append(torch.addcmul(reward, group.of(outcome)["discount"], value))
        return targets
