"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.constraint import CostLimit
from lightning_rl.algorithms.critics import ValueCritic, actor_critic_groups, add_rewards
from lightning_rl.data.learner import RolloutSize, Run
from lightning_rl.data.minibatches import minibatches, split_into_chunks
from lightning_rl.errors import UsageError, check_choice, check_count, check_number, check_positive, optional
from lightning_rl.functional.losses import approximate_kl, clipped_surrogate, masked_mean, standardize, value_error
from lightning_rl.functional.returns import explained_variance, gae, running_returns
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.encoder import SCALINGS, CentralView, Inputs, InputShape, Scaling
from lightning_rl.networks.given import as_network
from lightning_rl.networks.modes import is_frozen
from lightning_rl.networks.normalization import CLIP, RewardUnits, RunningMoments
from lightning_rl.policy.actors import DISTRIBUTIONS, Actors, DistributionName, StochasticActor
from lightning_rl.replay.sampler import Draw
from lightning_rl.spaces import Spaces
from lightning_rl.training.hooks import overrides
from lightning_rl.training.optimizers import ScheduleName
from lightning_rl.training.update import ParameterGroups

DEFAULT_ROLLOUT_FRAMES = 1024
# Of one step's noise with the next one's, in the `correlated_share` of a run.
CORRELATION = 0.8
# What a batch has under "next". PPO itself does not read them, but an auxiliary loss may.
NEXT_ENTRIES = ("observation", "reward", "terminated")


class PPO(Algorithm):
    """Collects a rollout, estimates advantages, and takes clipped policy-gradient steps on it.

    The old log-probabilities are computed after the statistics have been updated, so the ratio is exactly 1 at a
    rollout's first update, in mixed precision too. Dropout or BatchNorm in the actor moves it away from 1. There are 8
    envs unless the data sets `num_envs`.

    | Metric | Meaning |
    |---|---|
    | `loss/actor`, `loss/critic` | The clipped objective, and the critic's squared error before it is weighted |
    | `train/kl` | An estimate of KL(old, new). If it is well above 0.02, lower `lr` or `update_epochs` |
    | `train/clip_fraction` | The share of ratios outside the clip range |
    | `train/entropy` | The entropy, with the action bounds at -1 and 1. If it falls early, the policy explores little |
    | `train/explained_variance` | The share of the value targets' variance that the critic predicted |

    Args:
        actor: The policy's network; two tanh layers of 64 by default. A `GRU` or an `LSTM` gives it memory.
        critic: The value function's network, with the same default.
        distribution: "normal" or "beta" where actions have continuous parts, "categorical" for others, or "auto". A
            Normal's actions are clipped to the bounds, and a Beta needs finite bounds.
        lr: The actor's learning rate.
        critic_lr: The critic's learning rate; by default `lr`.
        gamma: The discount. None is `1 - 2.5 / T` for an env whose step limit is T, within 0.9 and 0.99.
        gae_lambda: From 0 (one-step advantages: biased, steady) to 1 (whole returns: unbiased, noisy).
        rollout_steps: Steps per env in a rollout. By default enough for 1024 frames per device.
        batch_size: Frames per minibatch and device. Frames left over are spread among the minibatches.
        update_epochs: Passes over each rollout.
        sequence_length: With memory, the steps that gradients flow back through. Each such chunk starts from the state
            that was stored with it, and `batch_size` still counts frames.
        clip_range: How far the probability ratio may move from 1 before it stops paying.
        value_clip_range: If set, how far a value may move in one rollout before it stops paying.
        entropy_weight: The weight of the entropy bonus.
        critic_weight: The weight of the critic's squared error.
        target_kl: If set, a rollout's updates stop once a minibatch's KL divergence passes this.
        initial_std: A Normal policy's first deviation, in half-widths of the action bounds.
        observation_scaling: By "running" statistics, by the space's "bounds", or "none".
        normalize_rewards: Whether to divide rewards by the running deviation of the discounted return, and clip them at
            10.
        normalize_values: Whether the critic predicts standardised returns.
        normalize_advantages: Whether to standardise advantages in each minibatch.
        schedule: How the learning rates fall over the run.
        max_grad_norm: The actor's and the critic's gradients are each scaled down to this norm.
        encoder: A feed-forward network under both the actor and the critic, which both losses train.
        center_rewards: Whether normalised rewards or values also count from the first rewards' mean, and in their
            units. The task stays the same.
        cost_limit: The most that a step of the deterministic policy may cost on average. The data names the `cost`.
        correlated_share: For this first share of a run, a Normal policy's noise has a correlation of 0.8 from step to
            step, which finds rewards that need a steady push. It also biases the gradient, so it has to end. A run with
            `initial_weights` or of unknown length has none.
    """

    compile_safe = True
    mixed_actions = True
    default_num_envs = 8
    fixed_arguments = (*Algorithm.fixed_arguments, "correlated_share")
    adam_eps = 1e-5
    for_other_agents = "MAPPO"
    share_parameters = True
    agent_ids = False

    def __init__(
        self,
        actor: Network | nn.Module | None = None,
        critic: Network | nn.Module | None = None,
        distribution: DistributionName = "auto",
        lr: float = 5e-4,
        critic_lr: float | None = None,
        gamma: float | None = 0.99,
        gae_lambda: float = 0.95,
        rollout_steps: int | None = None,
        batch_size: int = 64,
        update_epochs: int = 10,
        sequence_length: int = 16,
        clip_range: float = 0.2,
        value_clip_range: float | None = None,
        entropy_weight: float = 0.0,
        critic_weight: float = 0.5,
        target_kl: float | None = None,
        initial_std: float = 1.0,
        observation_scaling: Scaling = "running",
        normalize_rewards: bool = True,
        normalize_values: bool = False,
        normalize_advantages: bool = True,
        schedule: ScheduleName = "linear",
        max_grad_norm: float | None = 0.5,
        encoder: Network | nn.Module | None = None,
        center_rewards: bool = True,
        cost_limit: float | None = None,
        correlated_share: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, schedule=schedule, max_grad_norm=max_grad_norm, **kwargs)
        self.actor_network = self.choose_network("actor", actor, MLP((64, 64), "tanh"))
        self.critic_network = self.choose_network("critic", critic, MLP((64, 64), "tanh"))
        self._encoder_network = None if encoder is None else as_network("encoder", encoder)
        self.distribution = check_choice("distribution", distribution, DISTRIBUTIONS)
        self.critic_lr = optional(check_positive, "critic_lr", critic_lr)
        self.gamma = check_number("gamma", self.or_by_horizon("gamma", gamma), 0, 1)
        self.gae_lambda = check_number("gae_lambda", gae_lambda, 0, 1)
        self.rollout_steps = optional(check_count, "rollout_steps", rollout_steps)
        self.batch_size = check_count("batch_size", batch_size)
        self.update_epochs = check_count("update_epochs", update_epochs)
        self.sequence_length = check_count("sequence_length", sequence_length)
        self.clip_range = check_positive("clip_range", clip_range)
        self.value_clip_range = optional(check_positive, "value_clip_range", value_clip_range)
        self.entropy_weight = check_number("entropy_weight", entropy_weight, 0)
        self.critic_weight = check_number("critic_weight", critic_weight, 0)
        self.target_kl = optional(check_positive, "target_kl", target_kl)
        self.initial_std = check_positive("initial_std", initial_std)
        self.scaling = check_choice("observation_scaling", observation_scaling, SCALINGS)
        self.normalize_rewards = normalize_rewards
        self.normalize_values = normalize_values
        self.normalize_advantages = normalize_advantages
        self.center_rewards = center_rewards
        self.cost_limit = optional(check_number, "cost_limit", cost_limit)
        self.correlated_share = check_number("correlated_share", correlated_share, 0, 1)
        self.reward_units: RewardUnits | None = None
        self.central: CentralView | None = None

    def build_networks(self, spaces: Spaces) -> None:
        options = (self.distribution, self.initial_std, self.scaling, self.share_parameters, self.agent_ids)
        correlated = self.correlated_share > 0
        self.actors = Actors(
            StochasticActor(x, self.actor_network, *options, self._encoder_network, correlated) for x in spaces.groups
        )
        if all(actor.kind != "normal" for actor in self.actors):
            self.warn_unused(["initial_std"], "unless the policy is a Normal")
        if spaces.privileged and self.central is None:
            self.central = CentralView(spaces, self.scaling)
        shapes = self.critic_shapes(spaces)
        self.critics: Any = nn.ModuleList(
            ValueCritic(group, self.critic_network, shape, self.normalize_values, self.share_parameters)
            for group, shape in zip(spaces.groups, shapes, strict=True)
        )
        if self.center_rewards and (self.normalize_rewards or self.normalize_values):
            self.reward_units = RewardUnits()
        if self.cost_limit is not None:
            self.constraint = CostLimit(self.cost_limit, spaces)
            self.cost_critic = ValueCritic(
                spaces.groups[0], self.critic_network, shapes[0], normalize=True, state_key="cost_critic_state"
            )
        self.return_moments: Any = nn.ModuleList(RunningMoments(1) for _ in spaces.groups if self.normalize_rewards)
        self.recurrent = any(network.tower.state_size for network in (*self.actors, *self.critics))
        if not self.recurrent:
            self.warn_unused(["sequence_length"], "without a network that has memory")

    def critic_shapes(self, spaces: Spaces) -> list[InputShape]:
        """Return the shape of what each group's critic sees."""
        own = [actor.encoder.shape for actor in self.actors]
        return own if self.central is None else self.central.shapes(own)

    def critic_inputs(self, data: TensorDict, observed: list[Inputs]) -> list[Inputs]:
        """Return what each group's critic sees, given what its actor does."""
        return observed if self.central is None else self.central(data, observed)

    def rewards(self, rollout: TensorDict) -> list[Tensor]:
        """Return the rewards that each group learns from."""
        return [group.of(rollout["next"])["reward"] for group in self.spaces.groups]

    def parameter_groups(self) -> ParameterGroups:
        groups = actor_critic_groups(self.actors, self.critics, self.lr, self.critic_lr)
        if self.constraint is None:
            return groups
        return groups | {"cost_critic": (self.cost_critic.parameters(), self.critic_lr)}

    def rollout_size(self) -> RolloutSize:
        return RolloutSize(steps=self.rollout_steps or max(16, math.ceil(DEFAULT_ROLLOUT_FRAMES / self.run.num_envs)))

    def begin(self, run: Run) -> None:
        super().begin(run)
        steps = self.rollout_size().steps
        if self.batch_size > steps * run.num_envs:
            raise UsageError(
                f"batch_size ({self.batch_size}) is larger than the rollout ({run.num_envs} envs x {steps} steps). "
                "Lower batch_size, or raise num_envs or rollout_steps."
            )

    def before_rollout(self) -> None:
        done, length = (self.frames, self.run.total) if self.run.total else (self.updates, self.run.max_steps or 0)
        searching = done < self.correlated_share * length and self.initial_weights is None
        self._correlate(CORRELATION * searching)

    def _correlate(self, correlation: float) -> None:
        for actor in self.actors:
            if "draw" in actor.memory:
                actor.correlation.fill_(correlation)

    def prepare(self, rollout: TensorDict) -> TensorDict:
        """Add advantages, value targets and the old policy's log-probabilities, and cut the rollout into items."""
        self._correlate(0.0)  # It is for rollouts alone, and no part of the policy.
        with self.without_training():
            self._update_statistics(rollout)
            now, following = (self.critic_inputs(data, self.actors.encode(data)) for data in (rollout, rollout["next"]))
            for index, reward in enumerate(self.rewards(rollout)):
                self._add_advantages(index, rollout, reward, now[index], following[index])
            if self.constraint is not None:
                self._charge_for_costs(self.constraint, rollout, now[0], following[0])
            offered = [group.key(name) for group in self.spaces.groups for name in NEXT_ENTRIES]
            offered += [("cost",)] if self.spaces.cost else []
            steps = rollout.exclude("next").set("next", rollout["next"].select(*offered))
            experience = split_into_chunks(steps, self._chunk_length(rollout.shape[1]), self.spaces)
            # Taken now, not while acting, so that the ratio starts at 1 under the updated observation statistics.
            for actor, inputs in zip(self.actors, self.actors.encode(experience), strict=True):
                data = actor.group.of(experience)
                data["log_prob"] = actor.distribution(inputs, data).log_prob(data["action"])
        self.recorded = {}
        return experience

    def _update_statistics(self, rollout: TensorDict) -> None:
        world = self.run.world
        self.actors.update_statistics(rollout, world)
        if self.central is not None and not is_frozen(self.critics):
            self.central.update(rollout, world)
        if self.reward_units is not None:
            add_rewards(self.reward_units, rollout, self.spaces, world)

    def _chunk_length(self, steps: int) -> int | None:
        return min(self.sequence_length, self.batch_size, steps) if self.recurrent else None

    def _add_advantages(self, index: int, rollout: TensorDict, reward: Tensor, now: Inputs, following: Inputs) -> None:
        group = self.spaces.groups[index]
        critic = self.critics[index]
        data = group.of(rollout)
        outcome = group.of(rollout["next"])
        mask = data.get("mask", None)
        reward = self._in_critic_units(index, reward, data, outcome["terminated"])
        value, next_value = critic.values(now, following, data, self.carry)
        advantage = gae(reward, value, next_value, outcome["terminated"], outcome["done"], self.gamma, self.gae_lambda)
        data["advantage"] = advantage
        data["value"], data["value_target"] = critic.to_own_units(value, value + advantage, mask, self.run.world)
        self.metrics.add({"train/explained_variance": explained_variance(value, value + advantage, mask)})

    def _in_critic_units(self, index: int, reward: Tensor, data: TensorDict, terminated: Tensor) -> Tensor:
        """Return a group's rewards under `normalize_rewards` and `center_rewards`."""
        for_ending = torch.zeros_like(reward)
        if self.reward_units is not None:
            going_on = self.reward_units(reward, self.gamma, self.gamma)
            for_ending = self.reward_units(reward, self.gamma * ~terminated, self.gamma) - going_on
            reward = going_on
        if not self.normalize_rewards:
            return reward + for_ending
        moments = self.return_moments[index]
        before = self.carry.get(f"return/{index}", torch.zeros_like(reward[:, 0]))
        returns = running_returns(reward, data["is_init"], before, self.gamma)
        self.carry[f"return/{index}"] = returns[:, -1]
        moments.update(returns, data.get("mask", None), self.run.world)
        # Clipping what an ending is worth would change the task.
        return (reward / moments.deviation).clamp(-CLIP, CLIP) + for_ending / moments.deviation

    def _charge_for_costs(self, constraint: CostLimit, rollout: TensorDict, now: Inputs, following: Inputs) -> None:
        """Take the multiplier times the advantage in cost off each advantage, once both are standardised."""
        outcome = rollout["next"]
        mask = rollout.get("mask", None)
        constraint.observe(rollout, self.run)
        self.metrics.add(constraint.metrics())
        value, next_value = self.cost_critic.values(now, following, rollout, self.carry)
        excess = constraint.excess(outcome["cost"])
        dearer = gae(excess, value, next_value, outcome["terminated"], outcome["done"], self.gamma, self.gae_lambda)
        _, rollout["cost_target"] = self.cost_critic.to_own_units(value, value + dearer, mask, self.run.world)
        multiplier = constraint.multiplier
        mixed = standardize(rollout["advantage"], mask) - multiplier * standardize(dearer, mask)
        rollout["advantage"] = mixed / (1 + multiplier)

    def draws(self, experience: TensorDict) -> Iterator[Draw]:
        items = self.batch_size // experience.shape[1] if self.recurrent else self.batch_size
        for draw in minibatches(experience, items, self.run.rng, self.update_epochs):
            yield draw
            if self.target_kl is not None and self._latest_kl() > self.target_kl:
                return

    @property
    def steps_per_batch(self) -> int:
        return self.batch_size

    def planned_batches(self, run: Run) -> Callable[[int], int] | None:
        if overrides(self, PPO, ("batches", "draws")):
            return None
        steps = self.rollout_size().steps
        length = self._chunk_length(steps) or 1
        per_epoch = max(1, run.num_envs * math.ceil(steps / length) // (self.batch_size // length))
        return lambda rollouts: rollouts * self.update_epochs * per_epoch

    def _latest_kl(self) -> float:
        """Return the last minibatch's KL divergence, the same on every rank so that all stop together."""
        values = [value for name, value in self.recorded.items() if name.startswith("train/kl")]
        return self.run.world.mean(torch.stack(values).max()).item() if values else 0.0

    def loss(self, batch: TensorDict) -> Tensor:
        observed = self.actors.encode(batch)
        groups = zip(self.actors, self.critics, observed, self.critic_inputs(batch, observed), strict=True)
        losses = [
            self.group_loss(actor.group.of(batch), actor, critic, own, seen) for actor, critic, own, seen in groups
        ]
        return sum(losses[1:], losses[0])

    def group_loss(
        self, data: TensorDict, actor: StochasticActor, critic: ValueCritic, own: Inputs, seen: Inputs
    ) -> Tensor:
        """Return one group's loss, given its entries of the batch and what its actor and its critic see."""
        mask = data.get("mask", None)
        policy = actor.distribution(own, data)
        log_ratio = policy.log_prob(data["action"]) - data["log_prob"]
        if mask is not None:
            log_ratio = log_ratio * mask  # An absent agent's ratio could overflow.
        ratio = log_ratio.exp()
        advantage = standardize(data["advantage"], mask) if self.normalize_advantages else data["advantage"]
        actor_loss = masked_mean(clipped_surrogate(ratio, advantage, self.clip_range), mask)
        errors = value_error(critic(seen, data), data["value_target"], data["value"], self.value_clip_range)
        critic_loss = masked_mean(errors, mask)
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.entropy_weight)):
            entropy = masked_mean(policy.entropy(), mask)
        with torch.no_grad():
            kl = masked_mean(approximate_kl(log_ratio), mask)
            clipped = masked_mean(((ratio - 1).abs() > self.clip_range).float(), mask)
        metrics = {"train/entropy": entropy, "train/kl": kl, "train/clip_fraction": clipped}
        self.record({"loss/actor": actor_loss, "loss/critic": critic_loss, **metrics}, actor.group)
        if self.constraint is not None:
            cost_loss = masked_mean((self.cost_critic(seen, data) - data["cost_target"]).square(), mask)
            self.record({"loss/cost_critic": cost_loss})
            critic_loss = critic_loss + cost_loss
        return actor_loss + self.critic_weight * critic_loss - self.entropy_weight * entropy

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        seen = self.critic_inputs(episode, self.actors.encode(episode))
        groups = zip(self.spaces.groups, self.critics, seen, strict=True)
        values = [critic.episode_values(inputs, group.of(episode)) for group, critic, inputs in groups]
        if self.normalize_rewards:
            values = [value * moments.deviation for value, moments in zip(values, self.return_moments, strict=True)]
        if self.reward_units is not None:
            values = [self.reward_units.restore(value, self.gamma) for value in values]
        return values
