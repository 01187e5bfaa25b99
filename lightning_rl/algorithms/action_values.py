"""The networks of the replay algorithms: their critics, what those see, and the targets that trail them."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.categorical import CategoricalHead, categorical_head
from lightning_rl.algorithms.critics import QCritic, QCritics, actor_critic_groups, episode_q_values
from lightning_rl.checkpoints.format import PathLike
from lightning_rl.errors import UsageError, check_choice, check_count, check_positive, optional
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.encoder import SCALINGS, Inputs, InputShape, Scaling, action_codes
from lightning_rl.networks.given import as_network
from lightning_rl.networks.target import Target
from lightning_rl.networks.tower import check_network
from lightning_rl.optim.update import ParameterGroups
from lightning_rl.policy.actors import require_bounds
from lightning_rl.spaces import Spaces

M = TypeVar("M", bound=nn.Module)


class ActionValueAlgorithm(Algorithm):
    """The half of `OffPolicyAlgorithm` that knows nothing of where batches come from. That class has the arguments.

    Attributes:
        targets: The `Target` networks by name. They move after each update.
        delays_actor: Whether the actor, and the targets with it, move only once in `actor_interval` updates.
        value_head: What the outputs of categorical critics stand for, after `use_atoms`. Otherwise it is None.
    """

    share_parameters, agent_ids = True, False
    delays_actor = _uses_networks = False
    actor_interval: int
    reward_unit: Tensor  # With `normalize_rewards`. It is 0 until training has begun.
    targets: Any
    critics: Any

    def __init__(
        self,
        tau: float,
        target_interval: int | None,
        observation_scaling: Scaling,
        encoder: Network | nn.Module | None,
        normalize_rewards: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tau = check_positive("tau", tau, high=1)
        self.target_interval = optional(check_count, "target_interval", target_interval)
        self.scaling = check_choice("observation_scaling", observation_scaling, SCALINGS)
        self._encoder_network = None if encoder is None else as_network("encoder", encoder)
        self.normalize_rewards = normalize_rewards
        self.value_head: CategoricalHead | None = None
        if target_interval is not None:
            self.warn_unused(["tau"], "with a target_interval")

    # Networks.

    def use_networks(
        self, actor: Network | nn.Module | None, critic: Network | nn.Module | None, critic_lr: float | None
    ) -> None:
        """Keep the recipes as `actor_network` and `critic_network`, and give each kind its own parameter group."""
        self.actor_network = check_network("actor", actor, MLP((128, 128)))
        self.critic_network = check_network("critic", critic, MLP((128, 128)))
        self.critic_lr, self._uses_networks = optional(check_positive, "critic_lr", critic_lr), True

    def use_atoms(self, atoms: int | None, value_range: Sequence[float] | None) -> None:
        """Make the critics categorical, unless `atoms` is None."""
        self.value_head = categorical_head(atoms, value_range)
        if self.value_head is not None and self.normalize_rewards:
            raise UsageError("A categorical critic's atoms follow the rewards' scale. Leave normalize_rewards off.")

    def parameter_groups(self) -> ParameterGroups:
        if not self._uses_networks:
            return super().parameter_groups()
        return actor_critic_groups(self.actors, self.critics, self.lr, self.critic_lr)

    @property
    def resting(self) -> tuple[str, ...]:
        return ("actor",) if self.delays_actor and self.updates % self.actor_interval else ()

    @property
    def actor_options(self) -> dict[str, Any]:
        """The arguments that every `NetworkActor` of this model takes."""
        options = {"scaling": self.scaling, "shared": self.share_parameters, "agent_ids": self.agent_ids}
        return options if self._encoder_network is None else options | {"encoder": self._encoder_network}

    def build(self, spaces: Spaces) -> Self:
        super().build(spaces)
        if not hasattr(self, "targets"):
            self.targets = nn.ModuleDict()
        if self.normalize_rewards:
            self.register_buffer("reward_unit", torch.zeros(()))
        if not any(group.action.continuous for group in spaces.groups):
            self.warn_unused(("noise", "noise_std", "target_noise_std", "target_noise_clip"), "with discrete actions")
        if trunks := self.actors.trunks():
            self.targets["encoders"] = Target(nn.ModuleList(trunks))
        elif self._encoder_network is not None:
            raise UsageError(f"{type(self).__name__} does not use encoder. Make its actors with **self.actor_options.")
        return self

    def build_critics(self, spaces: Spaces, network: Network, count: int = 1, target_actors: bool = False) -> None:
        """Make `count` action-value networks for each group, once the actors exist, and the `targets` for them."""
        for group in spaces.groups:
            require_bounds(group, type(self).__name__, "use PPO with its Normal policy")
        shared, outputs = self.share_parameters, 1 if self.value_head is None else self.value_head.count
        self.critics = nn.ModuleList(
            QCritics(QCritic(group, network, *sizes, shared, number, outputs) for number in range(count))
            for group, sizes in zip(spaces.groups, self.critic_shapes(spaces), strict=True)
        )
        self.targets = nn.ModuleDict({"critics": Target(self.critics)})
        if target_actors:
            self.targets["actors"] = Target(nn.ModuleList(actor.tower for actor in self.actors))

    @property
    def q_critics(self) -> list[QCritics]:
        """Each group's critics, if `build_critics` made them."""
        critics = getattr(self, "critics", None)
        return [each for each in critics if isinstance(each, QCritics)] if isinstance(critics, nn.ModuleList) else []

    def target_of(self, network: M) -> M:
        """Return the target network that trails `network`."""
        for target in self.targets.values():
            if (found := target.copy_of(network)) is not None:
                return found
        raise UsageError(f"This {type(network).__name__} has no target network. Add a Target of it to self.targets.")

    def encode_as_target(self, data: TensorDict) -> list[Inputs]:
        """Return each group's observations through the target network of its encoder."""
        scaled = [actor.encoder.scale(actor.group.of(data)["observation"]) for actor in self.actors]
        return [Inputs(trunk(x)[0]) for trunk, x in zip(self.targets["encoders"].network, scaled, strict=True)]

    # What the critics see and learn from. A multi-agent variant changes these.

    def critic_shapes(self, spaces: Spaces) -> list[tuple[InputShape, int]]:
        """Return the shape of what each group's critic sees, and the length of the action that it values."""
        return [(actor.encoder.shape, actor.group.action.width) for actor in self.actors]

    def critic_observations(self, data: TensorDict, observed: list[Inputs]) -> list[Inputs]:
        """Return what each group's critic sees, given what its actor does."""
        return observed

    def critic_action(self, index: int, own: Tensor, everyone: list[Tensor], data: TensorDict) -> Tensor:
        """Return the action input of a group's critic, given each agent's `own` action and those of `everyone`."""
        return own

    def critic_history(self, data: TensorDict, seen: list[Inputs]) -> list[Inputs]:
        """Return what each critic's memory takes in: what it sees, and the actions that were taken the step before."""
        taken = [
            action_codes(group.of(data)["previous_action"], group.action).masked_fill(group.of(data)["is_init"], 0.0)
            for group in self.spaces.groups
        ]
        return [own.join(self.critic_action(index, taken[index], taken, data)) for index, own in enumerate(seen)]

    def rewards(self, outcome: TensorDict) -> list[Tensor]:
        """Return the rewards that each group learns from."""
        return [group.of(outcome)["reward"] for group in self.spaces.groups]

    def _unit_in_use(self) -> Tensor:
        """Return `reward_unit`, or 1 until that has been set."""
        return torch.where(self.reward_unit > 0, self.reward_unit, 1.0)

    def in_critic_units(self, reward: Tensor) -> Tensor:
        """Apply `normalize_rewards`, as `Transitions.reward` has it."""
        return reward / self._unit_in_use() if self.normalize_rewards else reward

    def in_rewards(self, value: Tensor) -> Tensor:
        """Undo `in_critic_units`."""
        return value * self._unit_in_use() if self.normalize_rewards else value

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        if not self.q_critics:
            return super().episode_values(episode)
        return [self.in_rewards(values) for values in episode_q_values(self, episode)]

    # The targets.

    def after_update(self) -> None:
        if self.target_interval is not None:
            if self.updates % self.target_interval == 0:
                self.move_targets(1.0)
        elif not self.delays_actor or (self.updates - 1) % self.actor_interval == 0:
            self.move_targets(self.tau)

    def move_targets(self, share: float) -> None:
        """Move every target network by `share` of the way to the network that it trails."""
        for target in self.targets.values():
            target.follow(share)

    def load_weights(self, checkpoint: PathLike | Mapping[str, PathLike]) -> None:
        super().load_weights(checkpoint)
        self.move_targets(1.0)
