"""REINFORCE (Williams, 1992)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.critics import ValueCritic, actor_critic_groups, add_rewards
from lightning_rl.data.learner import RolloutSize
from lightning_rl.errors import UsageError, check_choice, check_count, check_number, check_positive, optional
from lightning_rl.functional.losses import masked_mean, standardize
from lightning_rl.functional.returns import discounted_returns
from lightning_rl.memory import require_episodes
from lightning_rl.networks import MLP, Memory, Network
from lightning_rl.networks.batch_norm import uses_batch_statistics
from lightning_rl.networks.encoder import SCALINGS, CentralView, Inputs, Scaling
from lightning_rl.networks.modes import is_frozen
from lightning_rl.networks.normalization import RewardUnits
from lightning_rl.policy.actors import DISTRIBUTIONS, Actors, DistributionName, StochasticActor
from lightning_rl.spaces import Spaces
from lightning_rl.training.update import ParameterGroups


class REINFORCE(Algorithm):
    """Plays whole episodes, then takes one step up `log_prob(action) * return`.

    It logs `loss/actor` and `train/entropy`, and with a baseline `loss/critic`. With memory, each sequence is a whole
    episode.

    Args:
        actor: The policy's network; two tanh layers of 64 by default.
        critic: The baseline's network, with the same default.
        distribution: "normal" or "beta" where actions have continuous parts, "categorical" for others, or "auto".
        lr: The actor's learning rate.
        critic_lr: The baseline's learning rate; by default `lr`.
        gamma: The discount.
        episodes_per_update: Whole episodes from each env in one update.
        baseline: Whether to subtract a learned value from the return. That value also stands in for the rest of an
            episode that a time limit cut; without it, the return is that of the steps played.
        normalize_returns: Whether to standardise the returns of each update. Without it the rewards are not centred
            either.
        entropy_weight: The weight of the entropy bonus.
        initial_std: A Normal policy's first deviation, in half-widths of the action bounds.
        observation_scaling: By "running" statistics, by the space's "bounds", or "none".
        center_rewards: Whether standardised returns count from the first rewards' mean, and in their units.
    """

    compile_safe = True
    mixed_actions = True
    default_num_envs = 4
    for_other_agents = "MAPPO"

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        distribution: DistributionName = "auto",
        lr: float = 3e-3,
        critic_lr: float | None = None,
        gamma: float = 0.99,
        episodes_per_update: int = 1,
        baseline: bool = False,
        normalize_returns: bool = True,
        entropy_weight: float = 0.0,
        initial_std: float = 1.0,
        observation_scaling: Scaling = "running",
        center_rewards: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, **kwargs)
        if critic is not None and not baseline:
            raise UsageError("REINFORCE uses a critic only as its baseline. Pass baseline=True with it.")
        if not baseline:
            self.warn_unused(["critic_lr"], "without baseline=True")
        self.actor_network = self.choose_network("actor", actor, MLP((64, 64), "tanh"))
        if baseline:
            self.critic_network = self.choose_network("critic", critic, MLP((64, 64), "tanh"))
        self.distribution = check_choice("distribution", distribution, DISTRIBUTIONS)
        self.critic_lr = optional(check_positive, "critic_lr", critic_lr)
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.episodes_per_update = check_count("episodes_per_update", episodes_per_update)
        require_episodes(self.episodes_per_update, "episodes_per_update")
        self.baseline = baseline
        self.normalize_returns = normalize_returns
        self.entropy_weight = check_number("entropy_weight", entropy_weight, 0)
        self.initial_std = check_positive("initial_std", initial_std)
        self.scaling = check_choice("observation_scaling", observation_scaling, SCALINGS)
        self.center_rewards = center_rewards

    def build_networks(self, spaces: Spaces) -> None:
        (group,) = spaces.groups
        actor = StochasticActor(group, self.actor_network, self.distribution, self.initial_std, self.scaling)
        self.actors = Actors([actor])
        if actor.kind != "normal":
            self.warn_unused(["initial_std"], "unless the policy is a Normal")
        if spaces.privileged and not self.baseline:
            raise UsageError("REINFORCE has a critic to see the privileged parts only with baseline=True. Set that.")
        self.central = CentralView(spaces, self.scaling) if spaces.privileged else None
        shape = actor.encoder.shape if self.central is None else self.central.shapes([actor.encoder.shape])[0]
        self.critic = ValueCritic(group, self.critic_network, shape, True) if self.baseline else None
        self.reward_units = RewardUnits() if self.center_rewards and self.normalize_returns else None

    def _critic_inputs(self, data: TensorDict) -> Inputs:
        observed = self.actors.encode(data)
        return observed[0] if self.central is None else self.central(data, observed)[0]

    def parameter_groups(self) -> ParameterGroups:
        if self.critic is None:
            return {"actor": (self.actors.parameters(), self.lr)}
        return actor_critic_groups(self.actors, self.critic, self.lr, self.critic_lr)

    def rollout_size(self) -> RolloutSize:
        return RolloutSize(episodes=self.episodes_per_update)

    def prepare(self, rollout: TensorDict) -> TensorDict:
        """Add each step's return, less the baseline."""
        outcome = rollout["next"]
        mask = rollout["mask"]
        with self.without_training():
            self.actors.update_statistics(rollout, self.run.world)
            reward = outcome["reward"]
            if self.reward_units is not None:
                add_rewards(self.reward_units, rollout, self.spaces, self.run.world)
                reward = self.reward_units(reward, self.gamma * ~outcome["terminated"], self.gamma)
            if self.critic is None:
                rollout["advantage"] = discounted_returns(reward, outcome["done"], self.gamma)
            else:
                if self.central is not None and not is_frozen(self.critic):
                    self.central.update(rollout, self.run.world)
                now = self._critic_inputs(rollout)
                following = self._critic_inputs(outcome)
                value, next_value = self.critic.values(now, following, rollout, carry={})
                rest = torch.where(outcome["truncated"] & ~outcome["terminated"], self.gamma * next_value, 0.0)
                returns = discounted_returns(reward + rest, outcome["done"], self.gamma)
                rollout["advantage"] = returns - value
                _, rollout["value_target"] = self.critic.to_own_units(value, returns, mask, self.run.world)
        steps = rollout.exclude("next")
        if self.spaces.cost:
            steps["next"] = outcome.select("cost")
        if uses_batch_statistics(self) and not any(isinstance(layer, Memory) for layer in self.modules()):
            return steps[mask[..., 0]].unsqueeze(0)  # BatchNorm would count the padding of the shorter episodes.
        return steps

    def loss(self, batch: TensorDict) -> Tensor:
        (actor,) = self.actors
        (inputs,) = self.actors.encode(batch)
        mask = batch["mask"]
        policy = actor.distribution(inputs, batch)
        advantage = standardize(batch["advantage"], mask) if self.normalize_returns else batch["advantage"]
        actor_loss = -masked_mean(policy.log_prob(batch["action"]) * advantage, mask)
        entropy = masked_mean(policy.entropy(), mask)
        self.record({"loss/actor": actor_loss, "train/entropy": entropy})
        loss = actor_loss - self.entropy_weight * entropy
        if self.critic is None:
            return loss
        critic_loss = masked_mean(
            (self.critic(self._critic_inputs(batch), batch) - batch["value_target"]).square(), mask
        )
        self.record({"loss/critic": critic_loss})
        return loss + critic_loss

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        if self.critic is None:
            raise UsageError("REINFORCE has a critic only with baseline=True.")
        values = self.critic.episode_values(self._critic_inputs(episode), episode)
        return [values if self.reward_units is None else self.reward_units.restore(values, self.gamma)]
