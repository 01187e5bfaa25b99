"""What an algorithm defines, what it can call, and how a trained one is used."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, Self, TypeVar

import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor

from lightning_rl import internals
from lightning_rl.algorithms import queries
from lightning_rl.algorithms.constraint import CostLimit, settled_cost
from lightning_rl.algorithms.horizon import discount_for, n_steps_for
from lightning_rl.checkpoints.initial_weights import Origin, starting_weights
from lightning_rl.checkpoints.stored_settings import RestorableModule
from lightning_rl.compile.parts import CompiledParts
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.data.learner import RolloutSize, Run
from lightning_rl.data.playing import summarize
from lightning_rl.distributed import World
from lightning_rl.envs.episodes import Episode, mean_cost
from lightning_rl.envs.goals import Goals
from lightning_rl.errors import (
    NotBuiltError,
    NotCompilableError,
    RunError,
    UsageError,
    check_number,
    check_positive,
    optional,
)
from lightning_rl.files import PathLike
from lightning_rl.networks.batch_norm import refuse_batch_norm_with_memory
from lightning_rl.networks.modes import TRACING, evaluating
from lightning_rl.policy import Actors, Policy
from lightning_rl.replay.log import TrainingSplit
from lightning_rl.replay.sampler import Draw, as_batch
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Group, Spaces
from lightning_rl.state import State
from lightning_rl.training.files import resume_advice
from lightning_rl.training.hooks import UPDATE_HOOKS, overrides
from lightning_rl.training.metrics import MetricMeans, as_metric
from lightning_rl.training.optimizers import Optimizers, Schedule, ScheduleName
from lightning_rl.training.update import ParameterGroups, Update

T = TypeVar("T")


class AlgorithmInterface(RestorableModule, ABC):
    """An algorithm is its networks, its `loss`, and a way to turn a rollout into batches.

    For each rollout the loop in `training/loop.py` calls `prepare` once. It then makes an update with each batch that
    `batches` yields. Subclass `Algorithm`, which adds all that runs and saves it.

    Args:
        lr: The learning rate of AdamW, which has a parameter group for each network.
        schedule: How the rate falls over the run: "constant", "linear" or "cosine" to 0, or "step". The run is measured
            in frames, or offline in updates.
        warmup: The share of the run over which the rate first rises from 0.
        lr_milestones: The shares of the run at which a "step" schedule multiplies the rate by `lr_factor`.
        lr_factor: What a "step" schedule multiplies the rate by.
        max_grad_norm: Each parameter group's gradient is scaled down to this norm. The logged `grad_norm/...`
            percentiles show what is usual. `Trainer(gradient_clip_val=...)` overrides it.
        weight_decay: AdamW's weight decay.
        compile: Whether to act, store and update through compiled graphs. "auto" does if the run is long enough to
            repay their build, and no hook of yours could tell the difference.
        initial_weights: A checkpoint whose weights and settings a new run starts from, or one for each of some teams.

    Attributes:
        frames: Env steps trained on so far, over all envs and devices.
        updates: Gradient steps so far.
        recorded: What the last call of `loss` recorded.
        carry: Tensors that pass from one rollout to the next on this rank. They are saved with the run.
        constraint: What keeps the `cost_limit`, for an algorithm that has one.
        config: The command line's resolved config, if the run was started there.
        data_identity: What tells the data that it was last trained on from other data.
        fixed_arguments: Arguments that the saved state depends on, and which a resumed run cannot change.
        group_arguments: Arguments that add a parameter group unless they are None, and so cannot come or go either.
        data_module: The DataModule that it learns from, which the command line picks when none is named.
        compile_safe: Declares that the class's own hooks change nothing but tensors, and those in place.
    """

    part_of_model = True
    actors: Actors
    spaces: Spaces
    action_kinds: tuple[str, ...] = ("continuous", "discrete")
    mixed_actions = False  # Whether it takes a Dict or Tuple action that has parts of both kinds.
    multi_agent = False
    off_policy = False
    compile_safe = True
    hindsight_goals = 0
    cost_limit: float | None = None
    default_num_envs = 1
    adam_eps = 1e-8
    discount_range = (0.9, 0.99)  # Where a `gamma` of None may lie.
    awaiting_horizon: tuple[str, ...] = ()  # The arguments that `settle_horizon` has yet to work out.
    data_module = "RolloutDataModule"
    # The algorithms to suggest when this one does not fit the env's agents or actions.
    for_other_agents = "MAPPO, MADDPG or VDN"
    for_other_actions = "PPO"
    fixed_arguments: tuple[str, ...] = (
        *("actor", "critic", "distribution", "observation_scaling", "normalize_values", "encoder"),
        *("center_rewards", "cost_limit"),
    )
    group_arguments: tuple[str, ...] = ()

    def __init__(
        self,
        lr: float = 3e-4,
        schedule: ScheduleName = "constant",
        warmup: float = 0.0,
        lr_milestones: Sequence[float] = (0.5, 0.75),
        lr_factor: float = 0.1,
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
        compile: bool | Literal["auto"] = "auto",
        initial_weights: str | dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.lr = self._first_lr = check_positive("lr", lr)
        self.schedule = Schedule(schedule, warmup, lr_milestones, lr_factor)
        if schedule != "step":
            self.warn_unused(("lr_milestones", "lr_factor"), "unless schedule is 'step'")
        self.max_grad_norm = optional(check_positive, "max_grad_norm", max_grad_norm)
        self.weight_decay = check_number("weight_decay", weight_decay, 0)
        if not isinstance(compile, bool) and compile != "auto":
            raise UsageError(f"compile must be True, False or 'auto', not {compile!r}.")
        self.compile_asked = compile
        self.compiled_parts = CompiledParts()
        self.initial_weights = initial_weights
        self.frames = self.updates = 0
        self._origin = Origin()
        self.recorded: dict[str, Tensor] = {}
        self.carry: dict[str, Tensor] = {}
        self.constraint: CostLimit | None = None
        self.config: dict[str, Any] | None = None
        self.data_identity: dict[str, Any] | None = None
        self.run = Run()
        self.metrics = MetricMeans()
        self.updater = Update(self)
        self.optimizer_choice = Optimizers()
        self.register_state_dict_post_hook(AlgorithmInterface._save_counts)
        self.register_load_state_dict_pre_hook(AlgorithmInterface._load_counts)

    # What an algorithm defines.

    @abstractmethod
    def build_networks(self, spaces: Spaces) -> None:
        """Make `self.actors`, with one `Actor` for each group, and any other networks."""

    @abstractmethod
    def loss(self, batch: TensorDict) -> Tensor:
        """Return one number to minimise. It depends only on the batch and the model's tensors, and needs no Trainer."""

    def parameter_groups(self) -> ParameterGroups:
        """Return each group's parameters and rate. A group is clipped on its own. Those left out form one more."""
        return {"all": (self.parameters(), self.lr)}

    def groups_to_freeze(self) -> tuple[str, ...]:
        """Return the parameter groups that sit the coming update out. Adam leaves them, and its own state, alone."""
        return ()

    def begin(self, run: Run) -> None:
        """Start training: `run` says how many envs there are. Refuse here what cannot work."""
        if self.frames == self.updates == 0:  # A stored run still resumes.
            refuse_batch_norm_with_memory(self)
            self.spaces.check_names()
        self.run = run
        self.settle_horizon(run.step_limit)

    def or_by_horizon(self, name: str, value: T | None) -> T:
        """Return `gamma` or `n_steps`. None follows from the env's step limit, once the first run begins."""
        if value is not None:
            return value
        self.awaiting_horizon += (name,)
        self.count_none_as_unset(name)
        return self.stored_or(name, self._horizon_defaults(None)[name])

    def settle_horizon(self, step_limit: int | None) -> None:
        """Work out the arguments that wait for a step limit. From here on they stay, also in checkpoints."""
        if not self.awaiting_horizon:
            return
        self.take_over_attributes()
        for name in self.awaiting_horizon:
            if self.arguments.get(name) is None:  # Or it has been assigned since.
                setattr(self, name, self.or_default(name, None, self._horizon_defaults(step_limit)[name]))
        self.awaiting_horizon = ()
        self.forget_assignments()

    def _horizon_defaults(self, step_limit: int | None) -> dict[str, Any]:
        return {"gamma": discount_for(step_limit, *self.discount_range), "n_steps": n_steps_for(step_limit)}

    def learn_from_log(self, split: TrainingSplit) -> None:
        """Take the logged episodes that the run's batches come from. This follows `begin`."""
        raise NotImplementedError

    def held_out_batches(self, split: TrainingSplit, count: int | None) -> Iterator[TensorDict]:
        """Yield at most `count` batches of other logged episodes, the same at each call."""
        raise NotImplementedError

    @property
    def needs_goals(self) -> bool:
        """Whether it asks what the env would pay for other goals."""
        return bool(self.hindsight_goals)

    def use_goals(self, goals: Goals) -> None:
        """Take the answer, if it `needs_goals`."""

    def rollout_size(self) -> RolloutSize:
        """Say how much each env contributes to a rollout."""
        return RolloutSize(steps=128)

    @property
    def rollout_device(self) -> torch.device | None:
        """Where `prepare` wants its rollouts. With None, each entry stays where it was made."""
        return self.device

    @property
    def keeps_rollouts(self) -> bool:
        """Whether anything may hold on to a rollout once it is stored. If not, a collector may refill the same one."""
        return True

    @property
    def accepts_stale_rollouts(self) -> bool:
        """Whether it can learn from steps that older weights chose."""
        return self.off_policy

    def before_rollout(self) -> None:
        """Set the actors up, such as their exploration, for the coming rollout."""

    def prepare(self, rollout: TensorDict) -> TensorDict:
        """Take in a rollout of `[envs, time]` and return what `batches` needs. All lasting changes are made here."""
        return rollout

    def batches(self, experience: TensorDict) -> Iterator[TensorDict]:
        """Yield the batches to train on. Draw only from `self.run.rng` and change nothing: a resume repeats this."""
        return map(as_batch, self.draws(experience))

    def draws(self, experience: TensorDict) -> Iterator[Draw | TensorDict]:
        """Do as `batches` does, but a batch may be left unread, so that a compiled update reads it in its graph."""
        yield experience

    @property
    def steps_per_batch(self) -> int:
        """About how many steps a batch holds, for judging what an update costs."""
        return 1

    def planned_batches(self, run: Run) -> Callable[[int], int] | None:
        """Return a function from a number of rollouts to the most batches that they give, if that is known."""
        return None if overrides(self, AlgorithmInterface, ("batches", "draws")) else lambda rollouts: rollouts

    def after_batch(self, batch: TensorDict) -> None:
        """Use what `loss` recorded for `batch`."""

    def after_update(self) -> None:
        """React to a step of the optimiser, which `updates` already counts."""
        if share := self.target_share(self.updates):
            self.move_targets(share)

    def target_share(self, update: int) -> float:
        """Return the share by which target networks move after the update of this number, the first being 1."""
        return 0.0

    def move_targets(self, share: float) -> None:
        """Move every target network by `share` of the way to the network that it trails."""

    def finish_batch(self, batch: TensorDict, updated: bool = True) -> None:
        """Do what follows training on a batch. `updated` is false while gradients are being accumulated."""
        self.after_batch(batch)
        if updated:
            self.count_update()
            self.after_update()

    def count_update(self) -> None:
        """Count a step of the optimiser."""
        self.updates += 1

    @property
    def finishes_in_tensors(self) -> bool:
        """Whether all that follows an update is `after_batch` and `move_targets`, and a graph can hold those."""
        return not overrides(self, AlgorithmInterface, UPDATE_HOOKS)

    def counters(self) -> State:
        """Return the run's own counters and resolved defaults, as primitives. They are the same on every rank."""
        return {}

    def load_counters(self, counters: State) -> None:
        """Take back `counters` on a resume, after `begin`."""

    def replay_state(self) -> State | None:
        """Return this rank's state that is too large for the checkpoint itself."""
        return None

    def load_replay_state(self, states: Sequence[State], world: World) -> bool:
        """Take this rank's share of some saved `replay_state`s, and return whether all of them found a place.

        Each rank of `world` is given the same `states`. There are none if their files are missing.
        """
        return not states

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        """Return each group's values at the steps of `[1, time]`, or of their "action" if they have one."""
        raise UsageError(f"{type(self).__name__} has no critic, so it gives no values.")

    def score(self, data: ExperienceDataModule) -> dict[str, float]:
        """Play the evaluation episodes, and return the metrics that are logged under "eval/"."""
        (episodes,) = data.evaluate(self)
        spaces = data.evaluator.spaces
        metrics = summarize(episodes, spaces)
        if self.cost_limit is None:
            return metrics | mean_cost(episodes, spaces)

        def play_more(number: int) -> list[Episode]:
            return data.evaluate(self, others=(self.frames, number))[0]

        return metrics | settled_cost(self.cost_limit, episodes, play_more, spaces)

    # What an algorithm can call.

    def record(self, values: Mapping[str, Tensor | float], group: Group | None = None) -> None:
        """Note metrics, which are averaged until the next log. An array is logged only if its name has a section."""
        suffix = f"/{group.name}" if group is not None and len(self.spaces.groups) > 1 else ""
        noted = {name + suffix: as_metric(value) for name, value in values.items()}
        self.recorded.update(noted)
        if not TRACING.get():
            self.metrics.add(noted)

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Log as Lightning does. Where it has no hook running, as in `prepare`, this is `record`."""
        if TRACING.get():
            raise NotCompilableError("loss calls self.log; use self.record")
        if internals.in_hook(self):
            super().log(name, value, *args, **kwargs)
        elif kwargs.get("reduce_fx", "mean") == "mean":
            self.record({name: as_metric(value).float().mean()})
        else:
            raise UsageError(f"Outside Lightning's own hooks, {name!r} can only be averaged. Leave reduce_fx out.")

    @property
    def frozen_groups(self) -> tuple[str, ...]:
        """The `groups_to_freeze`. Each choice of them has its own graph, so a compiled `loss` may read this."""
        graphs = self.updater.compiled
        if graphs is not None and graphs.frozen_groups is not None:
            return graphs.frozen_groups
        return self.groups_to_freeze()

    def without_training(self) -> AbstractContextManager[None]:
        """Return a context with no gradients, dropout or BatchNorm updates."""
        return evaluating(self.modules())

    def precision(self) -> AbstractContextManager[object]:
        """Return the Trainer's autocast. Acting needs it too, or the policy that acts is not the one that trains."""
        trainer = internals.trainer_of(self)
        if trainer is None or (plugin := trainer.precision_plugin).precision == "32-true" or not trainer.training:
            return nullcontext()
        return plugin.forward_context()

    def check_finite(self, value: float) -> None:
        """Stop the run if a loss or a gradient norm is NaN or infinite."""
        if not math.isfinite(value):
            trainer = internals.trainer_of(self)
            kept = "The last good checkpoint is kept. " if trainer is not None and resume_advice(trainer) else ""
            raise RunError(
                f"The loss or its gradient became {value} by update {self.updates + 1}, at frame {self.frames}. "
                f"{kept}Try a lower lr, or rewards of a smaller scale."
            )

    # Using a model.

    @classmethod
    def misfit(cls, spaces: Spaces) -> str | None:
        """Return why the algorithm cannot learn in these spaces, or None if it can."""
        if spaces.multi_agent != cls.multi_agent:
            has = f"{len(spaces.agents)} named agents" if spaces.multi_agent else "a single agent"
            return f"{cls.__name__} does not fit an env with {has}. Use {cls.for_other_agents}."
        for group in spaces.groups:
            if group.action.mixed and not cls.mixed_actions:
                return (
                    f"{cls.__name__} cannot learn actions with both continuous and discrete parts, such as "
                    f"{group.action}. Use {'MAPPO' if cls.multi_agent else 'PPO, or BC on a log'}."
                )
            if (kind := "continuous" if group.action.continuous else "discrete") not in cls.action_kinds:
                return (
                    f"{cls.__name__} cannot learn {kind} actions such as {group.action}. Use {cls.for_other_actions}."
                )
        return None

    def build(self, spaces: Spaces) -> Self:
        """Make the networks for `data.spaces`. Then `loss` and `policy` work, with or without a Trainer."""
        if not isinstance(spaces, Spaces):
            raise UsageError(f"build() takes a DataModule's spaces, not {type(spaces).__name__}: build(data.spaces).")
        if reason := self.misfit(spaces):
            raise UsageError(reason)
        self.take_over_attributes()
        self.build_networks(spaces)
        self.spaces = spaces
        self.forget_assignments()
        return self.to(self.device)

    @property
    def critic_lr(self) -> float:
        """The critics' learning rate, for an algorithm that has critics. It follows `lr` unless it is set."""
        return vars(self).get("_critic_lr") or self.lr

    @critic_lr.setter
    def critic_lr(self, rate: float | None) -> None:
        self._critic_lr = rate

    @property
    def built(self) -> bool:
        """Whether the networks exist."""
        return "spaces" in vars(self)

    def policy(self, deterministic: bool = True) -> Policy:
        """Return a frozen copy of the actors that takes raw observations."""
        if not self.built:
            raise NotBuiltError
        return Policy(self.actors, self.spaces, deterministic, self.device)

    def forward(self, *args: object, **kwargs: object) -> Any:
        """Refuse a call. A policy has memory and takes the env's own observations, so it is an object of its own."""
        raise UsageError(
            f"{type(self).__name__} is not called itself. For actions, use policy = model.policy() and then "
            "policy(observation). For ONNX or torch.export, run lightning-rl export on its checkpoint."
        )

    def to_onnx(self, *args: Any, **kwargs: Any) -> Any:
        if type(self).forward is AlgorithmInterface.forward:
            self.forward()
        return super().to_onnx(*args, **kwargs)

    def to_torchscript(self, *args: Any, **kwargs: Any) -> Any:
        if type(self).forward is AlgorithmInterface.forward:
            self.forward()
        return super().to_torchscript(*args, **kwargs)

    def value_of(
        self, observations: object, actions: object = None, action_mask: object = None, state: object = None
    ) -> Any:
        """Return the critic's value of raw observations, or of actions there.

        With many agents, the arguments and the result are dicts over all agents. A model with no critic refuses.

        Args:
            observations: One, or many along a leading axis. A network with memory reads that axis as the steps of one
                episode, from its start. With `frame_stack`, pass whole stacks or an episode's frames in order.
            actions: The actions to value, which needs a replay algorithm. By default an action-value critic values the
                policy's own. With two critics, the lower value is returned.
            action_mask: The legal actions, which a model that was trained with masks needs.
            state: The env's `state()`, for a central critic.
        """
        return queries.ask(self, self.episode_values, observations, actions, action_mask, state, for_critics=True)

    def log_prob_of(self, observations: object, actions: object, action_mask: object = None) -> Any:
        """Return the policy's log-probability of actions, in the env's units, at raw observations.

        For continuous actions it is a density. The arguments are read as in `value_of`. DQN and VDN refuse, as do DDPG,
        TD3 and MADDPG with continuous actions, the Decision Transformer, and a feed-forward BC with a context of
        several steps.
        """
        return queries.ask(self, partial(queries.log_probs, self), observations, actions, action_mask)

    def load_weights(self, checkpoint: PathLike | Mapping[str, PathLike]) -> None:
        """Take the actors' weights from another run, which may be of another algorithm or team, and others that fit."""
        weights, self._origin = starting_weights(self, checkpoint)
        self.load_state_dict(weights)
        if fresh := self._origin.fresh:
            rank_zero_info(f"Took the weights in {checkpoint}, except for {', '.join(fresh)}, which start afresh.")

    def _save_counts(self, state_dict: dict[str, Tensor], prefix: str, metadata: State) -> None:
        """Add the counts to a state dict. After a run the spaces go with it, for a model that has yet to be built."""
        state_dict[f"{prefix}frames"] = torch.tensor(self.frames)
        state_dict[f"{prefix}updates"] = torch.tensor(self.updates)
        trainer = internals.trainer_of(self)
        if self.built and trainer is not None and trainer.state.finished:
            metadata["spaces"] = self.spaces.to_dict()
            metadata["model"] = self.describe() | {"class_path": None}  # A spawned process renames a script's classes.

    def _load_counts(self, state_dict: dict[str, Tensor], prefix: str, metadata: State, *_: object) -> None:
        """Undo `_save_counts`. Under ddp_spawn the weights come home to a model that only other processes built."""
        if not self.built:
            if "spaces" not in metadata:
                raise NotBuiltError
            if "model" in metadata:
                self.take_settings(metadata["model"])
            with isolated():
                self.build(Spaces.from_dict(metadata["spaces"]))
        self.frames = int(state_dict.pop(f"{prefix}frames", self.frames))
        self.updates = int(state_dict.pop(f"{prefix}updates", self.updates))
