"""The base of the algorithms that learn from a replay."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.algorithms import intake
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.categorical import CategoricalHead, categorical_head
from lightning_rl.algorithms.critics import (
    QCritic,
    QCritics,
    actor_critic_groups,
    check_head,
    episode_q_values,
    memory_weights,
)
from lightning_rl.algorithms.handover import WAITING_SHARE, leash, leash_penalty
from lightning_rl.algorithms.pacing import Pace, default_prefill
from lightning_rl.algorithms.samplers import (
    check_sizes,
    note_log,
    note_rollout,
    open_log,
    open_replay,
    sampler_of,
    save_samplers,
)
from lightning_rl.algorithms.transitions import BatchReader, SharedBatch, Transitions
from lightning_rl.checkpoints.format import PathLike
from lightning_rl.checkpoints.initial_weights import learned_from_log
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.learner import RolloutSize, Run
from lightning_rl.data.playing import normalized_score
from lightning_rl.datasets.fitting import check_same_words, words_of
from lightning_rl.distributed import World
from lightning_rl.envs.goals import Goals
from lightning_rl.errors import UsageError, check_choice, check_count, check_number, check_positive, optional
from lightning_rl.functional.losses import masked_mean, window_priority
from lightning_rl.networks import MLP, Network
from lightning_rl.networks.encoder import SCALINGS, Inputs, InputShape, Scaling, action_codes
from lightning_rl.networks.given import as_network
from lightning_rl.networks.target import Target
from lightning_rl.networks.tower import check_network
from lightning_rl.policy.actors import require_bounds
from lightning_rl.policy.exploration import Decay, Epsilon
from lightning_rl.released import is_ours
from lightning_rl.replay.buffer import Replay
from lightning_rl.replay.dealing import deal
from lightning_rl.replay.log import LogSampler, TrainingSplit
from lightning_rl.replay.sampler import Sampler
from lightning_rl.replay.storage import PLACES, Place
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Key, flatten, moved, to_tensordict
from lightning_rl.training.update import ParameterGroups

DEFAULT_BATCH, DEFAULT_SEQUENCE_BATCH = 128, 32
M = TypeVar("M", bound=nn.Module)


class OffPolicyAlgorithm(Algorithm):
    """Trains on samples of a replay, a log or both. A subclass makes its networks and has a `group_loss`.

    Args:
        gamma: The discount.
        batch_size: Transitions per update and device, or windows with memory. By default 128, or 32 windows.
        updates_per_frame: Updates for each frame that a device collects; 0.25 is one every four frames.
        rollout_steps: Steps per env between two rounds of updates. By default the fewest that earn an update.
        prefill_frames: Frames of random actions before the first update. By default 1000, or a quarter of a short run.
        n_steps: The rewards that are summed before bootstrapping.
        tau: The share by which target networks move after each update.
        target_interval: If set, targets are copied whole after this many updates, and `tau` is not used.
        epsilon_start: The probability of a random action after the prefill.
        epsilon_end: The floor that it falls to.
        epsilon_frames: The frames that it takes to fall. By default a fifth of the run.
        epsilon_decay: "linear" or "exponential".
        replay_size: Steps kept per device. By default a million, or as many as 2 GiB hold.
        replay_storage: In "memory", on the training "device", or in "memmap" files.
        replay_folder: Where "memmap" files go; by default the temporary folder.
        sequence_length: With memory, the steps of a window that are learned from.
        burn_in: With memory, the steps before those, which refresh the stored state.
        prioritized: Whether to sample in proportion to `error ** priority_alpha`.
        priority_alpha: See `prioritized`.
        priority_beta: The first exponent of the importance weights. It rises to 1 over the run.
        priority_mix: A window's error is this share of its largest error, and the rest its mean error.
        observation_scaling: By the space's finite "bounds", by "running" statistics, or "none".
        encoder: A feed-forward network under the actor and its critics. The critics' loss alone trains it.
        normalize_rewards: Whether the critics learn in units of the log's root mean square reward, whatever its scale.
        handover_updates: When weights from a log go on in an env, the actor is held back for this many updates.
        hindsight_goals: For each sampled item that keeps its goal, this many get one that their episode achieved later.
        critic_memory_lr: The learning rate of the memory in action-value critics; by default `critic_lr`.
        critic_head: The `MLP` after that memory, where the action joins. By default it has two ReLU layers.

    Attributes:
        targets: The `Target` networks by name. They move after each update.
        diverges_offline: Whether its targets value actions that a log may never have tried. It then warns on a log.
        delays_actor: Whether the actor, and the targets with it, move only once in `actor_interval` updates.
        value_head: What the outputs of categorical critics stand for, after `use_atoms`. Otherwise it is None.
    """

    off_policy = True
    for_other_agents = "MADDPG, VDN or MAPPO"
    fixed_arguments = (
        *Algorithm.fixed_arguments,
        *("replay_size", "prioritized", "sequence_length", "burn_in", "normalize_rewards", "atoms", "value_range"),
        "critic_head",
    )
    group_arguments = ("critic_memory_lr",)
    share_parameters, agent_ids = True, False
    diverges_offline = delays_actor = _uses_networks = False
    actor_interval: int
    reward_unit: Tensor  # With `normalize_rewards`. It is 0 until training has begun.
    log_sampler: LogSampler | None = None
    _log_share = 0.0
    targets: Any
    critics: Any
    replay: Replay

    def __init__(
        self,
        gamma: float = 0.99,
        batch_size: int | None = None,
        updates_per_frame: float = 1.0,
        rollout_steps: int | None = None,
        prefill_frames: int | None = None,
        n_steps: int = 1,
        tau: float = 0.01,
        target_interval: int | None = None,
        epsilon_start: float = 0.0,
        epsilon_end: float = 0.0,
        epsilon_frames: int | None = None,
        epsilon_decay: Decay = "linear",
        replay_size: int | None = None,
        replay_storage: Place = "memory",
        replay_folder: str | None = None,
        sequence_length: int = 8,
        burn_in: int = 4,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
        priority_mix: float = 0.9,
        observation_scaling: Scaling = "bounds",
        encoder: Network | nn.Module | None = None,
        normalize_rewards: bool = False,
        handover_updates: int = 5000,
        hindsight_goals: int = 0,
        critic_memory_lr: float | None = None,
        critic_head: Network | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.batch_size = optional(check_count, "batch_size", batch_size)
        self.updates_per_frame = check_positive("updates_per_frame", updates_per_frame)
        self.rollout_steps = optional(check_count, "rollout_steps", rollout_steps)
        self.prefill_frames = None if prefill_frames is None else check_count("prefill_frames", prefill_frames, low=0)
        self.n_steps = check_count("n_steps", n_steps)
        self.tau = check_positive("tau", tau, high=1)
        self.target_interval = optional(check_count, "target_interval", target_interval)
        self.epsilon = Epsilon(epsilon_start, epsilon_end, epsilon_decay)
        self.epsilon_frames = optional(check_count, "epsilon_frames", epsilon_frames)
        self.replay_size = optional(check_count, "replay_size", replay_size)
        self.replay_storage, self.replay_folder = check_choice("replay_storage", replay_storage, PLACES), replay_folder
        self.sequence_length = check_count("sequence_length", sequence_length)
        self.burn_in = check_count("burn_in", burn_in, low=0)
        self.prioritized = prioritized
        self.priority_alpha = check_number("priority_alpha", priority_alpha, 0, 1)
        self.priority_beta = check_number("priority_beta", priority_beta, 0, 1)
        self.priority_mix = check_number("priority_mix", priority_mix, 0, 1)
        self.scaling = check_choice("observation_scaling", observation_scaling, SCALINGS)
        self._encoder_network = None if encoder is None else as_network("encoder", encoder)
        self.normalize_rewards = normalize_rewards
        self.handover_updates = check_count("handover_updates", handover_updates, low=0)
        self.hindsight_goals = check_count("hindsight_goals", hindsight_goals, low=0)
        self.critic_memory_lr = optional(check_positive, "critic_memory_lr", critic_memory_lr)
        self.critic_head = check_head(critic_head)
        self.value_head: CategoricalHead | None = None
        if not prioritized:
            self.warn_unused(("priority_alpha", "priority_beta", "priority_mix"), "unless prioritized is on")
        if target_interval is not None:
            self.warn_unused(["tau"], "with a target_interval")
        if replay_storage != "memmap":
            self.warn_unused(["replay_folder"], "unless replay_storage is 'memmap'")

    def __getstate__(self) -> State:
        """Leave the replay and the log out of a copy of the model."""
        return {name: value for name, value in super().__getstate__().items() if not isinstance(value, Sampler)}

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
        groups = actor_critic_groups(self.actors, self.critics, self.lr, self.critic_lr)
        if self.critic_memory_lr is None or not (remembering := memory_weights(self.q_critics)):
            return groups
        others = [weights for weights in self.critics.parameters() if weights not in set(remembering)]
        return groups | {"critic": (others, self.critic_lr), "critic_memory": (remembering, self.critic_memory_lr)}

    def groups_to_freeze(self) -> tuple[str, ...]:
        delayed = self.delays_actor and self.updates % self.actor_interval
        return ("actor",) if delayed or self._handover_progress < WAITING_SHARE else ()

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
        if not (self._uses_networks and memory_weights(self.q_critics)):
            self.warn_unused(("critic_memory_lr", "critic_head"), "unless there is an actor and its critic has memory")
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
            QCritics(QCritic(group, network, *sizes, shared, n, outputs, self.critic_head) for n in range(count))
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

    @property
    def uses_next_action(self) -> bool:
        """Whether a batch's "next" has the "action" that was taken there, and "acted"."""
        return False

    # The loss.

    def group_loss(self, actor: Any, critics: Any, step: Transitions) -> Tensor:
        """Return the loss of one group of agents. `critics` is None for a model that has not called `build_critics`."""
        raise NotImplementedError(f"{type(self).__name__} must define group_loss, or loss.")

    def loss(self, batch: TensorDict) -> Tensor:
        steps = self.transitions(batch)
        groups = itertools.zip_longest(self.actors, self.q_critics, steps)
        first, *others = (self.group_loss(actor, critics, step) for actor, critics, step in groups)
        if errors := steps[0].shared.errors:
            self.record_errors(errors)
        if (length := batch.get("leash", None)) is not None and "actor" not in self.frozen_groups:
            others.append(leash_penalty(self.actors[0], self.q_critics[0][0], steps[0], length[0]))
        return sum(others, first)

    def transitions(self, batch: TensorDict) -> list[Transitions]:
        """Return each group's part of a batch."""
        shared = SharedBatch(self, batch)
        return [Transitions(shared, index) for index in range(len(self.spaces.groups))]

    def reader(self, batch: TensorDict, encode: Callable[[TensorDict], list[Inputs]]) -> BatchReader:
        """Return a `BatchReader` for this model's batches."""
        return BatchReader(batch, self.spaces.groups, encode, self.burn_in)

    def weighted_mean(self, losses: Tensor, mask: Tensor | None, batch: TensorDict) -> Tensor:
        """Average each step's loss, with the importance weights of a prioritised batch."""
        if self.prioritized:
            losses = losses * batch["weight"].view(-1, *[1] * (losses.ndim - 1))
        return masked_mean(losses, mask)

    def record_errors(self, errors: list[tuple[Tensor, Tensor, Tensor | None]]) -> None:
        """Note each group's values, targets and mask, for the batch's new priorities."""
        if self.prioritized:
            each = [window_priority(value.detach() - target, mask, self.priority_mix) for value, target, mask in errors]
            self.record({"priority": (torch.stack(each).mean(0) + 1e-6) ** self.priority_alpha})

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        if not self.q_critics:
            return super().episode_values(episode)
        return [self.in_rewards(values) for values in episode_q_values(self, episode)]

    # The replay and the log.

    def memories(self) -> dict[Key, tuple[int, ...]]:
        """Return the key and shape of each recurrent state that the replay stores."""
        sizes = {(actor.group, "actor_state"): actor.tower.state_size for actor in self.actors}
        for group, critics in zip(self.spaces.groups, self.q_critics, strict=False):
            sizes |= {(group, x.state_key): x.memory.state_size for x in critics if x.memory is not None}
        return {group.key(name): (*group.agent_shape, size) for (group, name), size in sizes.items() if size}

    def begin(self, run: Run) -> None:
        super().begin(run)
        self.log_sampler = None
        if not self.memories():
            self.warn_unused(("sequence_length", "burn_in"), "without a network that has memory")
        check_sizes(self, run)
        from_log, self._origin = self._origin.from_log, replace(self._origin, from_log=False)
        if not run.num_envs:
            intake.begin_offline(self)
            return
        if from_log or learned_from_log(self.updates, self.frames):
            self.settled["from_log"] = True
        self._explorers = [actor for actor in self.actors if hasattr(actor, "epsilon")]
        self._critics_remember = any(critics[0].memory is not None for critics in self.q_critics)
        intake.begin_online(self, run)

    def learn_from_log(self, split: TrainingSplit) -> None:
        """Draw the run's batches, or `split.share` of each, from these episodes."""
        self.adapt(split)

    def adapt(self, split: TrainingSplit) -> None:
        """Learn from logged episodes, and take their statistics unless some came with saved weights."""
        check_same_words(split.data, words_of(self.spaces) or self._origin.words, "the weights")
        intake.take_log(self, split)
        self._log_share = split.share

    def use_goals(self, goals: Goals) -> None:
        """Take what the env would pay for other goals. The DataModule calls this if there are `hindsight_goals`."""
        self.run.goals = goals
        if self.run.num_envs and goals.infos.entries:
            del self.replay  # It is still empty, and may take much of a device's memory.
            self.replay = open_replay(self, self.run, goals.infos.entries)
        if self.log_sampler is not None:
            note_log(self, self.log_sampler, goals)
        if self.value_head is not None:
            self.value_head.cover_return(goals.return_at_goal(self.gamma))

    @property
    def sampler(self) -> Sampler:
        """What the batches are drawn from: the replay, the log, or a mixture of the two."""
        return sampler_of(self, self._log_share)

    def held_out_batches(self, split: TrainingSplit, count: int | None) -> Iterator[TensorDict]:
        """Yield `count` batches of other logged episodes, the same at each call. None gives 16."""
        if not len(split.episodes):
            return
        sampler, rng = open_log(self, split), np.random.default_rng(0)
        for _ in range(16 if count is None else count):
            yield sampler.sample(self._batch_items(sampler), rng, self.device)

    def score(self, data: ExperienceDataModule) -> dict[str, float]:
        return normalized_score(super().score(data), getattr(data, "reference_returns", None))

    def rollout_size(self) -> RolloutSize:
        return RolloutSize(
            steps=self.rollout_steps or math.ceil(1 / (self.updates_per_frame * self.run.num_envs) - 1e-9)
        )

    def before_rollout(self) -> None:
        decayed = (self.frames - intake.pace_of(self).prefill) / (self.epsilon_frames or self.settled["epsilon_frames"])
        epsilon = 1.0 if decayed < 0 else self.epsilon(decayed)
        if "from_log" in self.settled:  # The policy is better than chance, so it fills the replay itself.
            epsilon = self.epsilon.end
        for actor in self._explorers:
            actor.epsilon.fill_(epsilon)

    @property
    def _handover_progress(self) -> float:
        """The share of the handover that has passed. It is at least 1 in a run that has none."""
        if "from_log" not in self.settled or not (self.handover_updates and self._uses_networks and self.run.num_envs):
            return 1.0
        return intake.pace_of(self).earned(self.frames) / self.handover_updates

    def observe(self, rollout: TensorDict) -> None:
        """Take in a rollout before it is stored: update statistics, and add the states of critics with memory."""
        intake.observe(self, rollout, self._critics_remember)

    @property
    def rollout_device(self) -> torch.device | None:
        """Leave a rollout to the replay, unless a subclass of the user's may want it on the device."""
        return None if is_ours(self.prepare) and is_ours(self.observe) else self.device

    def prepare(self, rollout: TensorDict) -> TensorDict:
        """Store the rollout, and work out the updates that it earns, which are the same on every rank."""
        if self.rollout_device is not None or self.scaling == "running" or self._critics_remember:
            self.observe(sent := moved(rollout, self.device))
            if sent is not rollout:  # What the host already has does not come back.
                rollout = to_tensordict(flatten(sent) | flatten(rollout), rollout.shape)
        if self.run.goals is not None:
            note_rollout(self, rollout, self.run.goals)
        before, after = intake.store(self, rollout)
        last = self.run.total is not None and self.frames >= self.run.total
        updates = intake.pace_of(self).between(before, after, last)
        if updates and self._explorers and self.epsilon.start + self.epsilon.end:
            self.metrics.add({"train/epsilon": self._explorers[0].epsilon.clone()})
        return TensorDict({"updates": torch.tensor(updates)})

    def planned_batches(self, run: Run) -> Callable[[int], int] | None:
        if (type(self).prepare, type(self).batches) != (OffPolicyAlgorithm.prepare, OffPolicyAlgorithm.batches):
            return None
        prefill = default_prefill(run.total) if self.prefill_frames is None else self.prefill_frames
        pace = Pace(self.updates_per_frame, prefill, run.world.size, run.total)
        return functools.partial(pace.planned, self.rollout_size().steps * run.num_envs * run.world.size)

    def batches(self, experience: TensorDict) -> Iterator[TensorDict]:
        sampler, beta = self.sampler, self.priority_beta + (1 - self.priority_beta) * self.run.progress
        for _ in range(int(experience["updates"])):
            batch = sampler.sample(self._batch_items(sampler), self.run.rng, self.device, beta)
            if self.diverges_offline and (progress := self._handover_progress) < 1:
                batch["leash"] = torch.full(batch.shape, leash(progress), device=self.device)
            yield batch

    def _batch_items(self, sampler: Sampler) -> int:
        return self.batch_size or (DEFAULT_SEQUENCE_BATCH if sampler.window.length else DEFAULT_BATCH)

    def after_batch(self, batch: TensorDict) -> None:
        if "priority" in self.recorded:
            self.sampler.set_priorities(batch["index"], self.recorded["priority"])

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

    def replay_state(self) -> State | None:
        return save_samplers(self)

    def load_replay_state(self, states: Sequence[State], world: World) -> bool:
        """The saved episodes are dealt out again, unless one state fits as it is."""
        state = states[world.rank % len(states)] if states else None
        if state is None or "heads" not in state or not self.run.num_envs:
            intake.restore(self, state)
            return state is None or ("heads" not in state and len(states) <= world.size)
        dropped = 0
        if (len(states), world.size, len(state["heads"])) != (1, 1, self.replay.num_envs):
            dealt, dropped = deal(states, self.replay, world)
            state = state | dealt
            if max(state["heads"]) < 0:  # There were fewer episodes and steps than ranks.
                intake.restore(self, None)
                return not dropped
        intake.restore(self, state)
        return self.replay.fits(state) and not dropped
