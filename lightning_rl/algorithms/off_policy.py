"""The base of the algorithms that learn from a replay."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl import internals
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.categorical import CategoricalHead, categorical_head, returns_so_far
from lightning_rl.algorithms.critics import (
    QCritic,
    QCritics,
    add_rewards,
    check_head,
    episode_q_values,
    unroll_memories,
)
from lightning_rl.algorithms.transitions import BatchReader, Transitions
from lightning_rl.checkpoints.format import PathLike
from lightning_rl.checkpoints.initial_weights import learned_from_log
from lightning_rl.compile.storing import CompiledStoring
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.learner import RolloutSize, Run
from lightning_rl.data.playing import normalized_score
from lightning_rl.datasets.fitting import check_same_categories
from lightning_rl.datasets.selection import require_order
from lightning_rl.distributed import World
from lightning_rl.envs.goals import LONGEST_STAY, Goals
from lightning_rl.errors import UsageError, check_choice, check_count, check_number, check_positive, optional
from lightning_rl.functional.losses import masked_mean, window_priority
from lightning_rl.networks import Network
from lightning_rl.networks.encoder import SCALINGS, CentralView, Inputs, InputShape, Scaling, action_codes
from lightning_rl.networks.given import as_network
from lightning_rl.networks.modes import is_frozen
from lightning_rl.networks.normalization import FIRST_REWARDS, RewardUnits
from lightning_rl.networks.target import Target
from lightning_rl.policy.actors import require_bounds
from lightning_rl.policy.exploration import Decay, Epsilon, EpsilonActor
from lightning_rl.replay.experience import Experience, Pace, ReplaySettings, batch_items, open_log
from lightning_rl.replay.hindsight import with_achieved_goals
from lightning_rl.replay.log import LogSampler, TrainingSplit
from lightning_rl.replay.sampler import Draw, Sampler, Window
from lightning_rl.replay.storage import PLACES, Place, check_folder
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Key, flatten, moved, to_tensordict
from lightning_rl.training.hooks import STORING_HOOKS, UPDATE_HOOKS, overrides

HELD_OUT_BATCHES = 16
PREFILL_RANGE = (1000, 10_000)
M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class ResolvedDefaults:
    """What a run in an env works out when it starts. It keeps them when it is resumed, also with another length.

    Attributes:
        from_log: Whether its first weights had been trained, but never in an env.
    """

    prefill_frames: int
    epsilon_frames: int
    from_log: bool = False

    @classmethod
    def for_length(cls, total: int | None, prefill_share: float) -> Self:
        """Return the defaults of a run of so many frames, or of one without a limit."""
        fewest, most = PREFILL_RANGE
        if not total:
            return cls(prefill_frames=fewest, epsilon_frames=10_000)
        prefill = min(max(round(prefill_share * total), fewest), most, total // 4)
        return cls(prefill_frames=prefill, epsilon_frames=max(1, total // 5))


class OffPolicyAlgorithm(Algorithm):
    """Trains on samples of a replay, a log or both. A subclass makes its networks and has a `group_loss`.

    The replay holds each observation once, in its own type, and puts a single agent's frame stacks together when they
    are sampled. No sample reaches across the end of an episode, or from the newest step to the oldest.

    | Metric | Meaning |
    |---|---|
    | `loss/critic`, `loss/actor` | The two losses |
    | `train/q` | The mean value of the sampled actions. If it grows past any possible return, the critic is diverging |
    | `train/epsilon` | The chance of a random action, if one is set |
    | `train/entropy`, `train/temperature` | SAC's and XQC's entropy and temperature |
    | `train/clipped` | With `atoms`, the target's probability beyond them. Above a few per cent, widen `value_range` |

    Args:
        gamma: The discount. None is `1 - 2.5 / T` for an env whose step limit is T, within 0.9 and 0.99.
        batch_size: Transitions per update and device, or windows with memory. By default 128, or 32 windows.
        updates_per_frame: Updates for each frame that a device collects; 0.25 is one every four frames.
        rollout_steps: Steps per env between two rounds of updates. By default the fewest that earn an update.
        prefill_frames: Frames of random actions before the first update. By default they follow from `prefill_share`.
        n_steps: The rewards that are summed before bootstrapping. None is 3 from a step limit of 500, and else 1.
        tau: The share by which target networks move after each update.
        target_interval: If set, targets are copied whole after this many updates, and `tau` is not used.
        epsilon_start: The probability of a random legal action after the prefill.
        epsilon_end: The floor that it falls to.
        epsilon_frames: The frames that it takes to fall. By default a fifth of the run.
        epsilon_decay: "linear" or "exponential".
        replay_size: Steps kept per device. By default a million, or as many as 2 GiB hold. A replay that cannot fit is
            refused at the start.
        replay_storage: In "memory", on the training "device", or in "memmap" files.
        replay_folder: Where "memmap" files go; by default the temporary folder.
        sequence_length: With memory, the steps of a window that are learned from.
        burn_in: With memory, the steps before those, which refresh the stored state.
        prioritized: Whether to sample in proportion to `error ** priority_alpha`, with importance weights in the
            critic's loss.
        priority_alpha: The exponent of a step's error in its priority.
        priority_beta: The first exponent of the importance weights. It rises to 1 over the run.
        priority_mix: A window's error is this share of its largest error, and the rest its mean error.
        observation_scaling: By "running" statistics, by the space's finite "bounds", or "none".
        encoder: A feed-forward network under the actor and its critics. The critics' loss alone trains it.
        normalize_rewards: Whether the critics learn in units of the root mean square reward, whatever its scale.
        handover_updates: When weights from a log go on in an env, the policy is held back for this many updates.
        hindsight_goals: For each sampled item that keeps its goal, this many get one that their episode achieved later.
        critic_memory_lr: The learning rate of the memory in action-value critics; by default `critic_lr`. If set, those
            weights form the parameter group `critic_memory`, which is clipped and logged apart, and a shared `encoder`
            keeps `critic_lr`. A resumed run may change it, but not turn it on or off.
        critic_head: The `MLP` after that memory, without `batch_norm`. It takes the observation, the memory's outputs
            and the action. By default it has two ReLU layers, as wide as the memory's state and at most 128. With
            another head, `initial_weights` keeps the actor and the whole critic starts afresh.
        center_rewards: Whether the critics' units also take out the first rewards' mean. The task stays the same.
        epsilon_hold: The most steps for which a random action is held, in the prefill too. It lasts n steps or more
            with probability 1/n, and 1 draws anew at each step.
        prefill_share: The prefill's share of the run. It is held within 1000 to 10,000 frames and a quarter of the run.

    Attributes:
        experience: The run's replay and log, from `begin` on.
        resolved: The defaults that follow from the run's length, once it has begun in an env.
        q_critics: Each group's critics, if `build_critics` made them.
        targets: The `Target` networks by name. They move after each update.
        diverges_offline: Whether its targets value actions that a log may never have tried. It then warns on a log.
        online_arguments: Those that do nothing on a log alone.
        value_head: What the outputs of categorical critics stand for, after `use_atoms`. Otherwise it is None.
        reward_units: What the critics learn in, with `normalize_rewards`.
        central: What critics see beyond their actors' observations, if anything.
    """

    off_policy = True
    compile_safe = True
    for_other_agents = "MADDPG, VDN or MAPPO"
    fixed_arguments = (
        *Algorithm.fixed_arguments,
        *("replay_size", "prioritized", "sequence_length", "burn_in", "normalize_rewards", "atoms", "value_range"),
        *("critic_head", "epsilon_hold"),
    )
    group_arguments = ("critic_memory_lr",)
    online_arguments: tuple[str, ...] = (
        *("updates_per_frame", "rollout_steps", "prefill_frames", "replay_size", "replay_storage"),
        *("epsilon_start", "epsilon_end", "epsilon_frames", "epsilon_decay", "epsilon_hold", "prefill_share"),
    )
    share_parameters = True
    agent_ids = False
    diverges_offline = False
    critics: Any
    experience: Experience

    def __init__(
        self,
        gamma: float | None = 0.99,
        batch_size: int | None = None,
        updates_per_frame: float = 1.0,
        rollout_steps: int | None = None,
        prefill_frames: int | None = None,
        n_steps: int | None = 1,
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
        observation_scaling: Scaling = "running",
        encoder: Network | nn.Module | None = None,
        normalize_rewards: bool = True,
        handover_updates: int = 5000,
        hindsight_goals: int = 0,
        critic_memory_lr: float | None = None,
        critic_head: Network | None = None,
        center_rewards: bool = True,
        epsilon_hold: int = 30,
        prefill_share: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.gamma = check_number("gamma", self.or_by_horizon("gamma", gamma), 0, 1)
        self.batch_size = optional(check_count, "batch_size", batch_size)
        self.updates_per_frame = check_positive("updates_per_frame", updates_per_frame)
        self.rollout_steps = optional(check_count, "rollout_steps", rollout_steps)
        self.prefill_frames = None if prefill_frames is None else check_count("prefill_frames", prefill_frames, low=0)
        self.prefill_share = check_number("prefill_share", prefill_share, 0, 1)
        self.n_steps = check_count("n_steps", self.or_by_horizon("n_steps", n_steps))
        self.tau = check_positive("tau", tau, high=1)
        self.target_interval = optional(check_count, "target_interval", target_interval)
        self.epsilon = Epsilon(epsilon_start, epsilon_end, epsilon_decay)
        self.epsilon_hold = check_count("epsilon_hold", epsilon_hold)
        self.epsilon_frames = optional(check_count, "epsilon_frames", epsilon_frames)
        self.replay_size = optional(check_count, "replay_size", replay_size)
        self.replay_storage = check_choice("replay_storage", replay_storage, PLACES)
        self.replay_folder = check_folder(replay_folder)
        self.sequence_length = check_count("sequence_length", sequence_length)
        self.burn_in = check_count("burn_in", burn_in, low=0)
        self.prioritized = prioritized
        self.priority_alpha = check_number("priority_alpha", priority_alpha, 0, 1)
        self.priority_beta = check_number("priority_beta", priority_beta, 0, 1)
        self.priority_mix = check_number("priority_mix", priority_mix, 0, 1)
        self.scaling = check_choice("observation_scaling", observation_scaling, SCALINGS)
        self._encoder_network = None if encoder is None else as_network("encoder", encoder)
        self.normalize_rewards = normalize_rewards
        self.center_rewards = center_rewards
        self.handover_updates = check_count("handover_updates", handover_updates, low=0)
        self.hindsight_goals = check_count("hindsight_goals", hindsight_goals, low=0)
        self.critic_memory_lr = optional(check_positive, "critic_memory_lr", critic_memory_lr)
        self.critic_head = check_head(critic_head)
        self.value_head: CategoricalHead | None = None
        self.reward_units: RewardUnits | None = None
        self.central: CentralView | None = None
        self.q_critics: list[QCritics] = []
        self.targets: Any = nn.ModuleDict()
        self.resolved: ResolvedDefaults | None = None
        if not prioritized:
            self.warn_unused(("priority_alpha", "priority_beta", "priority_mix"), "unless prioritized is on")
        if prefill_frames is not None:
            self.warn_unused(["prefill_share"], "with prefill_frames")
        if target_interval is not None:
            self.warn_unused(["tau"], "with a target_interval")
        if replay_storage != "memmap":
            self.warn_unused(["replay_folder"], "unless replay_storage is 'memmap'")

    def __getstate__(self) -> State:
        """Leave the run's graph, and any sampler that a subclass keeps, out of a copy of the model."""
        of_the_run = Sampler | CompiledStoring
        return {name: value for name, value in super().__getstate__().items() if not isinstance(value, of_the_run)}

    # Networks.

    def use_atoms(self, atoms: int | None, value_range: Sequence[float] | None) -> None:
        """Make the critics categorical, unless `atoms` is None."""
        self.value_head = categorical_head(atoms, value_range)

    @property
    def actor_options(self) -> dict[str, Any]:
        """The arguments that every `NetworkActor` of this model takes."""
        options = {"scaling": self.scaling, "shared": self.share_parameters, "agent_ids": self.agent_ids}
        return options if self._encoder_network is None else options | {"encoder": self._encoder_network}

    def build(self, spaces: Spaces) -> Self:
        super().build(spaces)
        head = self.value_head
        if self.normalize_rewards and (head is None or (head.value_range is None and self.center_rewards)):
            self.reward_units = RewardUnits(self.center_rewards, scales=head is None).to(self.device)
        needs_memory = "unless there is an actor and its critic has memory"
        if not self.critics_remember:
            self.warn_unused(("critic_memory_lr", "critic_head"), needs_memory)
        elif self.critic_memory_lr is not None and "critic_memory" not in self.parameter_groups():
            self.warn_unused(["critic_memory_lr"], needs_memory)
        if trunks := self.actors.trunks():
            self.targets["encoders"] = Target(nn.ModuleList(trunks))
        elif self._encoder_network is not None:
            raise UsageError(f"{type(self).__name__} does not use encoder. Make its actors with **self.actor_options.")
        return self

    def build_critics(self, spaces: Spaces, network: Network, count: int = 1, target_actors: bool = False) -> None:
        """Make `count` action-value networks for each group, once the actors exist, and the `targets` for them."""
        for group in spaces.groups:
            require_bounds(group, type(self).__name__, "use PPO with its Normal policy")
        if spaces.privileged and self.central is None:
            self.central = CentralView(spaces, self.scaling)
        self.critics = self.make_critics(spaces, network, range(count))
        self.q_critics = list(self.critics)
        self.targets["critics"] = Target(self.critics)
        if target_actors:
            self.targets["actors"] = Target(nn.ModuleList(actor.tower for actor in self.actors))

    def make_critics(self, spaces: Spaces, network: Network, numbers: Sequence[int]) -> nn.ModuleList:
        """Return `QCritics` for each group. Their numbers tell their memories apart."""
        shared = self.share_parameters
        outputs = 1 if self.value_head is None else self.value_head.count
        return nn.ModuleList(
            QCritics(QCritic(group, network, *sizes, shared, number, outputs, self.critic_head) for number in numbers)
            for group, sizes in zip(spaces.groups, self.critic_shapes(spaces), strict=True)
        )

    @property
    def every_critic(self) -> Sequence[Sequence[QCritic]]:
        """Each group's action-value networks, those that value something else than the reward too."""
        return [list(critics) for critics in self.q_critics]

    @property
    def critics_remember(self) -> bool:
        """Whether the critics have memory."""
        return any(critics[0].memory is not None for critics in self.q_critics)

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
        own = [actor.encoder.shape for actor in self.actors]
        shapes = own if self.central is None else self.central.shapes(own)
        return [(shape, group.action.width) for shape, group in zip(shapes, spaces.groups, strict=True)]

    def critic_observations(self, data: TensorDict, observed: list[Inputs]) -> list[Inputs]:
        """Return what each group's critic sees, given what its actor does."""
        return observed if self.central is None else self.central(data, observed)

    @property
    def sees_scene(self) -> nn.Module:
        """The network that `central` serves. While that is frozen, so are the scene's statistics."""
        return self.critics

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

    def in_critic_units(self, reward: Tensor, discount: Tensor, present: Tensor | None) -> Tensor:
        """Return a reward as `Transitions.reward` has it, given the factor on the value that follows it."""
        return reward if self.reward_units is None else self.reward_units(reward, discount, self.gamma, present)

    def _step_in_critic_units(self, reward: Tensor, terminated: Tensor, present: Tensor | None = None) -> Tensor:
        if self.reward_units is None:
            return reward
        return self.in_critic_units(reward.to(self.device), self.gamma * ~terminated.to(self.device), present)

    def in_rewards(self, value: Tensor, agents: int = 1) -> Tensor:
        """Turn a critic's value, or the sum of so many agents' values, into units of reward."""
        return value if self.reward_units is None else self.reward_units.restore(value, self.gamma, agents)

    @property
    def uses_next_action(self) -> bool:
        """Whether a batch's "next" has the "action" that was taken there, and "acted"."""
        return False

    # The loss.

    def group_loss(self, actor: Any, critics: Any, step: Transitions) -> Tensor:
        """Return the loss of one group of agents. `critics` is None for a model that has not called `build_critics`."""
        raise NotImplementedError(f"{type(self).__name__} must define group_loss, or loss.")

    def loss(self, batch: TensorDict) -> Tensor:
        return self.summed_loss(self.transitions(batch))

    def transitions(self, batch: TensorDict) -> list[Transitions]:
        """Return each group's part of a batch."""
        reader = BatchReader(self, batch)
        return [Transitions(reader, index) for index in range(len(self.spaces.groups))]

    def summed_loss(self, steps: list[Transitions]) -> Tensor:
        """Add up the losses of all groups."""
        groups = itertools.zip_longest(self.actors, self.q_critics, steps)
        first, *others = [self.group_loss(actor, critics, step) for actor, critics, step in groups]
        self.record_errors(steps[0].reader.errors)
        return sum(others, first)

    def weighted_mean(self, losses: Tensor, mask: Tensor | None, batch: TensorDict) -> Tensor:
        """Average each step's loss, with the importance weights of a prioritised batch."""
        if self.prioritized:
            losses = losses * batch["weight"].view(-1, *[1] * (losses.ndim - 1))
        return masked_mean(losses, mask)

    def record_errors(self, errors: list[tuple[Tensor, Tensor, Tensor | None]]) -> None:
        """Note each group's values, targets and mask, for the batch's new priorities."""
        if self.prioritized and errors:
            each = [window_priority(value.detach() - target, mask, self.priority_mix) for value, target, mask in errors]
            self.record({"priority": (torch.stack(each).mean(0) + 1e-6) ** self.priority_alpha})

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        if not self.q_critics:
            return super().episode_values(episode)
        return [self.in_rewards(values) for values in episode_q_values(self, self.q_critics, episode)]

    # Starting a run.

    def memories(self) -> dict[Key, tuple[int, ...]]:
        """Return the key and shape of each recurrent state that the replay stores."""
        sizes = {(actor.group, "actor_state"): actor.tower.state_size for actor in self.actors}
        for group, critics in zip(self.spaces.groups, self.every_critic, strict=False):
            sizes |= {(group, x.state_key): x.memory.state_size for x in critics if x.memory is not None}
        return {group.key(name): (*group.agent_shape, size) for (group, name), size in sizes.items() if size}

    def replay_settings(self) -> ReplaySettings:
        """Return what the arguments and the networks ask of a replay or a log."""
        memories = self.memories()
        window = Window(self.gamma, self.n_steps, next_action=self.uses_next_action)
        if memories:
            window = replace(window, length=self.sequence_length, burn_in=self.burn_in)
        return ReplaySettings(
            self.spaces,
            window,
            memories,
            batch_size=self.batch_size,
            replay_size=self.replay_size,
            replay_storage=self.replay_storage,
            replay_folder=self.replay_folder,
            prioritized=self.prioritized,
            hindsight_goals=self.hindsight_goals,
        )

    def start_afresh(self) -> None:
        super().start_afresh()
        self.resolved = None

    def begin(self, run: Run) -> None:
        super().begin(run)
        settings = self.replay_settings()
        if not settings.memories:
            self.warn_unused(("sequence_length", "burn_in"), "without a network that has memory")
        from_log = self._origin.from_log or learned_from_log(self.updates, self.frames)
        self._origin = replace(self._origin, from_log=False)
        if run.num_envs:
            self._begin_in_env(run, from_log)
            rollout_steps = self.rollout_size().steps
        else:
            self._begin_on_log()
            rollout_steps = 0
        self.experience = Experience(settings, self._pace(run, self.resolved), run, rollout_steps, self.device)
        self._wraps_sampler = overrides(self, OffPolicyAlgorithm, ["sampler"])

    def _begin_in_env(self, run: Run, from_log: bool) -> None:
        if run.total and (self.prefill_frames or 0) >= run.total:
            raise UsageError(
                f"prefill_frames ({self.prefill_frames}) takes up the whole run of {run.total} frames. Lower it."
            )
        self.resolved = self.resolved or ResolvedDefaults.for_length(run.total, self.prefill_share)
        if from_log:
            self.resolved = replace(self.resolved, from_log=True)
        self._explorers = [actor for actor in self.actors if isinstance(actor, EpsilonActor)]
        if not self._explorers:
            self.warn_unused(("epsilon_start", "epsilon_end"), "for an actor that explores by itself")
        self._only_stores = not overrides(self, OffPolicyAlgorithm, STORING_HOOKS)
        self._shares_rounds = self._only_stores and not overrides(self, OffPolicyAlgorithm, ["batches", "draws"])
        keeps_statistics = self.scaling == "running" or self.reward_units is not None or self.constraint is not None
        self._observes = not self._only_stores or keeps_statistics or self.critics_remember
        self._carries = self.critics_remember or self.value_head is not None
        tells_other_ranks = run.world.size > 1 and (self._observes or self._carries)
        trainer = internals.trainer_of(self)
        plain_cpu = self.device.type == "cpu" and (trainer is None or trainer.precision == "32-true")
        traceable = self._only_stores and plain_cpu and not tells_other_ranks
        self._storing = CompiledStoring(self._take_in, self, self.compiled_parts) if traceable else self._take_in

    def _begin_on_log(self) -> None:
        self.warn_unused(self.online_arguments, "while it learns from a log alone")
        if self.diverges_offline:
            safe = "IQL or TD3BC" if self.spaces.groups[0].action.continuous else "IQL"
            rank_zero_warn(
                f"{type(self).__name__} is known to diverge on a log alone: it values actions that the log never "
                f"tried, and nothing corrects it. Watch whether train/q outgrows every possible return, or use {safe}."
            )

    def _pace(self, run: Run, resolved: ResolvedDefaults | None = None) -> Pace:
        prefill = self.prefill_frames
        if prefill is None:
            prefill = (resolved or ResolvedDefaults.for_length(run.total, self.prefill_share)).prefill_frames
        return Pace(self.updates_per_frame, prefill, run.world.size, run.total)

    def use_goals(self, goals: Goals) -> None:
        """Take what the env would pay for other goals. The DataModule calls this if there are `hindsight_goals`."""
        self.experience.use_goals(goals, check_goals=self.updates == 0)
        reward, terminated = goals.outcome_at_goal()
        if self.reward_units is not None and self.frames == self.updates == 0:  # The env may not pay this for long.
            steps = torch.ones(FIRST_REWARDS // 2, 1, device=self.device)
            self.reward_units.update(reward * steps, terminated * steps)
        if self.value_head is not None:
            ends = torch.tensor(terminated, device=self.device)
            at_goal = self._step_in_critic_units(torch.tensor(reward, device=self.device), ends).item()
            self.value_head.cover_return(at_goal if terminated else at_goal / max(1 - self.gamma, 1 / LONGEST_STAY))

    # Logs.

    def learn_from_log(self, split: TrainingSplit) -> None:
        """Draw the run's batches, or `split.share` of each, from these episodes."""
        data = split.data
        check_same_categories(data, self.spaces.categories or self._origin.categories, "the weights")
        if self.hindsight_goals:
            require_order(data, "hindsight_goals")
        if self.diverges_offline and split.group.masked and data.checked and data.masks is None:
            raise UsageError(
                f"{data.source}: it has no masks, but the env does, so {type(self).__name__} would bootstrap from "
                "illegal actions. Log them as action_mask, as collect does, or use IQL, which values only the logged "
                "actions."
            )
        self._take_statistics(split, self.experience.add_log(split))

    def _take_statistics(self, split: TrainingSplit, log: LogSampler) -> None:
        """Take the scales of rewards, returns and observations from a log, unless some came with saved weights."""
        if self.reward_units is not None and self.reward_units.seen.count == 0:
            rewards, terminated = split.outcomes()
            self.reward_units.update(rewards.to(self.device), terminated.to(self.device))
        if self.value_head is not None:
            self.value_head.cover_log(split, self.gamma, self._step_in_critic_units)
        encoder = self.actors[0].encoder
        if encoder.is_fresh:
            for steps in log.every_step(self.device):
                encoder.update(steps["observation"])
                if self.hindsight_goals:
                    encoder.update(with_achieved_goals(steps["observation"]))
        if self.central is not None and self.central.state_encoder and self.central.state_encoder.is_fresh:
            for steps in log.every_step(self.device):
                self.central.update(steps)

    def held_out_batches(self, split: TrainingSplit, count: int | None) -> Iterator[TensorDict]:
        """Yield `count` batches of other logged episodes, the same at each call. None gives `HELD_OUT_BATCHES`."""
        if not len(split.episodes):
            return
        settings = self.replay_settings()
        log = open_log(settings, split)
        rng = np.random.default_rng(0)
        for _ in range(HELD_OUT_BATCHES if count is None else count):
            yield log.sample(batch_items(settings), rng, self.device)

    def score(self, data: ExperienceDataModule) -> dict[str, float]:
        return normalized_score(super().score(data), data.reference_returns)

    # Rollouts.

    def rollout_size(self) -> RolloutSize:
        steps_per_update = math.ceil(1 / (self.updates_per_frame * self.run.num_envs) - 1e-9)
        return RolloutSize(steps=self.rollout_steps or steps_per_update)

    @property
    def rollout_device(self) -> torch.device | None:
        """Leave a rollout to the replay, unless an overridden hook may want it on the device."""
        return None if self._only_stores else self.device

    @property
    def keeps_rollouts(self) -> bool:
        return not self._only_stores

    def before_rollout(self) -> None:
        assert self.resolved is not None
        if self.updates_per_frame != self.experience.pace.updates_per_frame:  # A callback has changed it.
            self.experience.load_counters(self.experience.stored_frames, self._pace(self.run, self.resolved))
        learning_frames = self.frames - self.experience.pace.prefill
        if self.resolved.from_log:  # The policy is better than chance, so it fills the replay itself.
            epsilon = self.epsilon.end
        elif learning_frames < 0:
            epsilon = 1.0
        else:
            epsilon = self.epsilon(learning_frames / (self.epsilon_frames or self.resolved.epsilon_frames))
        for actor in self._explorers:
            actor.epsilon.fill_(epsilon)

    def prepare(self, rollout: TensorDict) -> TensorDict:
        """Store the rollout, and return the "updates" that it earns."""
        last = self.run.total is not None and self.frames >= self.run.total
        makes_carry = self._carries and not self.carry  # A graph can only overwrite it.
        store = self._take_in if makes_carry else self._storing
        updates = self.experience.add(rollout, last, check_goals=self.updates == 0, store=store)
        if updates and self._explorers and self.epsilon.start + self.epsilon.end:
            self.metrics.add({"train/epsilon": self._explorers[0].epsilon.clone()})
        return _round_of(updates) if self._shares_rounds else _round_of(updates).clone()

    def _take_in(self, rollout: TensorDict) -> None:
        """Do all the work on a rollout's tensors, which can be traced."""
        if self._observes:
            sent = moved(rollout, self.device)
            self.observe(sent)
            if sent is not rollout:  # What the host already has does not come back.
                rollout = to_tensordict(flatten(sent) | flatten(rollout), rollout.shape)
        if self.value_head is not None:
            self._cover_returns(self.value_head, sent if self._observes else rollout)
        self.experience.extend(rollout)

    def _keep(self, name: str, values: Tensor) -> None:
        """Carry a tensor to the next rollout, in place."""
        if name in self.carry and self.carry[name].device == values.device:
            self.carry[name].copy_(values)
        else:
            self.carry[name] = values.clone(memory_format=torch.contiguous_format)

    def observe(self, rollout: TensorDict) -> None:
        """Take in a rollout before it is stored: update statistics, and add the states of critics with memory."""
        if self.scaling == "running":
            self.update_statistics(rollout)
        if self.reward_units is not None:
            add_rewards(self.reward_units, rollout, self.spaces, self.run.world)
        if self.constraint is not None:
            self.constraint.observe(rollout, self.run)
        if self.critics_remember:
            with self.without_training():
                for name, values in unroll_memories(self, self.every_critic, rollout, self.carry).items():
                    self._keep(name, values)

    def update_statistics(self, rollout: TensorDict) -> None:
        """Add a rollout to the running statistics of the observations."""
        self.actors.update_statistics(rollout, self.run.world)
        if self.central is not None and not is_frozen(self.sees_scene):
            self.central.update(rollout, self.run.world)
        if self.hindsight_goals:
            relabelled = {**rollout, "observation": with_achieved_goals(rollout["observation"])}
            self.actors.update_statistics(relabelled, self.run.world)

    def _cover_returns(self, head: CategoricalHead, rollout: TensorDict) -> None:
        """Let the atoms cover the returns of a rollout, which go on from those of the rollout before."""
        outcome = rollout["next"]
        seen = []
        for index, (group, reward) in enumerate(zip(self.spaces.groups, self.rewards(outcome), strict=True)):
            name = f"return/{index}"
            ended = group.of(outcome)["terminated"]
            before = self.carry.get(name, torch.zeros_like(reward[:, 0])).to(reward.device)
            present = group.of(rollout).get("mask", None)
            returns = returns_so_far(self._step_in_critic_units(reward, ended, present), ended, before, self.gamma)
            self._keep(name, returns[:, -1].masked_fill(ended[:, -1], 0.0))
            seen.append(returns.flatten())
        head.cover(torch.cat(seen), self.run.world)

    # Batches, and what follows an update.

    @property
    def sampler(self) -> Sampler:
        """What the batches are drawn from. Override this to wrap the replay, the log or their mixture."""
        return self.experience.sampler

    def planned_batches(self, run: Run) -> Callable[[int], int] | None:
        if overrides(self, OffPolicyAlgorithm, ("prepare", "batches", "draws")):
            return None
        return functools.partial(self._pace(run).planned, self.rollout_size().steps * run.num_envs * run.world.size)

    def draws(self, experience: TensorDict) -> Iterator[Draw | TensorDict]:
        updates = int(experience["updates"])
        beta = self.priority_beta + (1 - self.priority_beta) * self.run.progress
        if not self._wraps_sampler:
            return self.amend(self.experience.draws(updates, self.batch_size, beta))
        sampler = self.sampler
        return self.amend(self.experience.sample(self.batch_size, beta, through=sampler) for _ in range(updates))

    @property
    def handed_over(self) -> float:
        """The share of `handover_updates` that has passed. It is 1 in a run that has no handover."""
        from_log = self.resolved is not None and self.resolved.from_log
        if not (from_log and self.handover_updates and self.run.num_envs):
            return 1.0
        return min(1.0, self.experience.pace.earned(self.frames) / self.handover_updates)

    def amend(self, draws: Iterator[Draw | TensorDict]) -> Iterator[Draw | TensorDict]:
        """Return a round's batches with any entries that the algorithm adds. Their number stays."""
        return draws

    @property
    def steps_per_batch(self) -> int:
        settings = self.replay_settings()
        return batch_items(settings) * max(1, settings.window.length)

    @property
    def finishes_in_tensors(self) -> bool:
        priorities_need_python = self.prioritized and (self._wraps_sampler or self.device.type != "cpu")
        return not (priorities_need_python or overrides(self, OffPolicyAlgorithm, UPDATE_HOOKS))

    def after_batch(self, batch: TensorDict) -> None:
        if "priority" in self.recorded:
            self.sampler.set_priorities(batch["index"], self.recorded["priority"])

    def target_share(self, update: int) -> float:
        if self.target_interval is None:
            return self.tau
        return float(update % self.target_interval == 0)

    def move_targets(self, share: float) -> None:
        for target in self.targets.values():
            target.follow(share)

    # Saving and resuming.

    def load_weights(self, checkpoint: PathLike | Mapping[str, PathLike]) -> None:
        super().load_weights(checkpoint)
        self.move_targets(1.0)

    def counters(self) -> State:
        if self.resolved is None:
            return {}
        return asdict(self.resolved) | {"stored_frames": self.experience.stored_frames}

    def load_counters(self, counters: State) -> None:
        if "stored_frames" not in counters:  # The saved run had no env.
            return
        from_log = counters.get("from_log", False)
        self.resolved = ResolvedDefaults(counters["prefill_frames"], counters["epsilon_frames"], from_log)
        self.experience.load_counters(counters["stored_frames"], self._pace(self.run, self.resolved))

    def replay_state(self) -> State | None:
        return self.experience.state_dict()

    def load_replay_state(self, states: Sequence[State], world: World) -> bool:
        return self.experience.load_states(states, world)


@functools.lru_cache(maxsize=64)
def _round_of(updates: int) -> TensorDict:
    """Making one takes a tenth of a compiled frame."""
    return TensorDict({"updates": torch.tensor(updates)})
