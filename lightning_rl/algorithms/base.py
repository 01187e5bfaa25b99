"""The base class of every algorithm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl import internals
from lightning_rl.algorithms import queries
from lightning_rl.arguments import Configurable, hide_secrets, unsaved
from lightning_rl.checkpoints import models, resume
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.checkpoints.initial_weights import Origin, learned_from_log, starting_weights
from lightning_rl.data.base import ExperienceDataModule, limits_of
from lightning_rl.data.learner import Limits, RolloutSize, Run
from lightning_rl.data.playing import summarize
from lightning_rl.data.scoring import scoring_of
from lightning_rl.distributed import World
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
from lightning_rl.seeding import derive_seed, isolated, one_thread
from lightning_rl.spaces import Group, Spaces
from lightning_rl.state import State
from lightning_rl.tensors import moved
from lightning_rl.training import hooks, setup
from lightning_rl.training.callback import RunCallback, find_callback
from lightning_rl.training.files import RunFiles, resume_advice
from lightning_rl.training.logging import Logging
from lightning_rl.training.loop import Loop, Plan, plan_run
from lightning_rl.training.metrics import MetricMeans, as_metric
from lightning_rl.training.optimizers import FUSING_DEVICES, Optimizers, ProgressLR, Schedule, ScheduleName
from lightning_rl.training.run_state import RunState
from lightning_rl.training.signals import Signals
from lightning_rl.training.steps import Epochs, GraphChecks, Updates
from lightning_rl.training.update import ParameterGroups, Update


class Algorithm(L.LightningModule, Configurable, ABC):
    """An algorithm is its networks, its `loss`, and a way to turn a rollout into batches.

    For each rollout the loop in `training/loop.py` calls `prepare` once. It then makes an update with each batch that
    `batches` yields.

    Args:
        lr: Adam's learning rate.
        schedule: How the rate falls over the run: "constant", "linear" or "cosine" to 0, or "step".
        warmup: The share of the run over which the rate first rises from 0.
        lr_milestones: The shares of the run at which a "step" schedule multiplies the rate by `lr_factor`.
        lr_factor: See `lr_milestones`.
        max_grad_norm: Each parameter group's gradient is scaled down to this norm. The logged `grad_norm/...`
            percentiles show what is usual.
        weight_decay: AdamW's weight decay.
        compile: Whether to run acting and each whole update as compiled graphs.
        initial_weights: A checkpoint whose weights a new run starts from, or one for each of some teams.

    Attributes:
        frames: Env steps trained on so far, over all envs and devices.
        updates: Gradient steps so far.
        recorded: What the last call of `loss` recorded.
        carry: Tensors that pass from one rollout to the next on this rank. They are saved with the run.
        config: The command line's resolved config, if the run was started there.
        data_identity: What tells the data that it was last trained on from other data.
        fixed_arguments: Arguments that the saved state depends on, and which a resumed run cannot change.
        group_arguments: Arguments that add a parameter group unless they are None, and so cannot come or go either.
        data_module: The DataModule that it learns from, which the command line picks when none is named.
        loop: The run in progress, or the last one.
        compile_safe: Declares that the class's own hooks change nothing but tensors, and those in place.
    """

    part_of_model = True
    actors: Actors
    spaces: Spaces
    loop: Loop
    action_kinds: tuple[str, ...] = ("continuous", "discrete")
    mixed_actions = False  # Whether it takes a Dict or Tuple action that has parts of both kinds.
    multi_agent = False
    off_policy = False
    compile_safe = True
    every_update = False
    hindsight_goals = 0
    default_num_envs = 1
    adam_eps = 1e-8
    data_module = "RolloutDataModule"
    # The algorithms to suggest when this one does not fit the env's agents or actions.
    for_other_agents = "MAPPO, MADDPG or VDN"
    for_other_actions = "PPO"
    fixed_arguments: tuple[str, ...] = (
        *("actor", "critic", "distribution", "observation_scaling", "normalize_values", "encoder"),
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
        compile: bool = False,
        initial_weights: str | dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.lr = self._first_lr = check_positive("lr", lr)
        self.schedule = Schedule(schedule, warmup, lr_milestones, lr_factor)
        if schedule != "step":
            self.warn_unused(("lr_milestones", "lr_factor"), "unless schedule is 'step'")
        self.max_grad_norm = optional(check_positive, "max_grad_norm", max_grad_norm)
        self.weight_decay = check_number("weight_decay", weight_decay, 0)
        self.compile_asked = compile
        self.initial_weights = initial_weights
        self.frames = self.updates = 0
        self._origin = Origin()
        self.recorded: dict[str, Tensor] = {}
        self.carry: dict[str, Tensor] = {}
        self.config: dict[str, Any] | None = None
        self.data_identity: dict[str, Any] | None = None
        self.run = Run()
        self.metrics = MetricMeans()
        self.updater = Update(self)
        self.optimizer_choice = Optimizers()
        self.register_state_dict_post_hook(Algorithm._save_counts)
        self.register_load_state_dict_pre_hook(Algorithm._load_counts)

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning notes the name of each hook on the model, 40 times an update. That needs none of torch's checks."""
        if (value is None or type(value) is str) and name[0] == "_" and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> State:
        """Leave the run in progress out of a copy of the model."""
        return {name: value for name, value in super().__getstate__().items() if name != "loop"}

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
        yield experience

    def planned_batches(self, run: Run) -> Callable[[int], int] | None:
        """Return a function from a number of rollouts to the most batches that they give, if that is known."""
        return (lambda rollouts: rollouts) if type(self).batches is Algorithm.batches else None

    def after_batch(self, batch: TensorDict) -> None:
        """Use what `loss` recorded for `batch`."""

    def after_update(self) -> None:
        """React to a step of the optimiser, which `updates` already counts."""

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
        return summarize(data.evaluate(self)[0], data.evaluator.spaces)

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
        if type(self).forward is Algorithm.forward:
            self.forward()
        return super().to_onnx(*args, **kwargs)

    def to_torchscript(self, *args: Any, **kwargs: Any) -> Any:
        if type(self).forward is Algorithm.forward:
            self.forward()
        return super().to_torchscript(*args, **kwargs)

    def value_of(
        self, observations: object, actions: object = None, action_mask: object = None, state: object = None
    ) -> Any:
        """Return the critic's value of raw observations, or of actions there. `queries.py` describes the arguments."""
        return queries.ask(self, self.episode_values, observations, actions, action_mask, state)

    def log_prob_of(self, observations: object, actions: object, action_mask: object = None) -> Any:
        """Return the policy's log-probability of actions, in the env's units, at raw observations."""
        return queries.ask(self, partial(queries.log_probs, self), observations, actions, action_mask)

    def load_weights(self, checkpoint: PathLike | Mapping[str, PathLike]) -> None:
        """Take the actors' weights from another run, which may be of another algorithm or team, and others that fit."""
        weights, self._origin = starting_weights(self, checkpoint)
        self.load_state_dict(weights)
        if fresh := self._origin.fresh:
            rank_zero_info(f"Took the weights in {checkpoint}, except for {', '.join(fresh)}, which start afresh.")

    # A run.

    def check_data(self, data: object) -> None:
        """Refuse a DataModule of a kind that it cannot learn from. A replay algorithm learns from envs or logs."""
        name = type(self).__name__
        if not isinstance(data, ExperienceDataModule):
            raise UsageError(f"{name} learns from a {self.data_module}. Pass one as the data.")
        if data.has_clients and self.data_module != "FederatedDataModule":
            raise UsageError(f"A FederatedDataModule needs a federation. Pass Federated({name}()) as the model.")
        if not self.off_policy and self.data_module not in [cls.__name__ for cls in type(data).__mro__]:
            raise UsageError(
                f"{name} learns from a {self.data_module}, not a {type(data).__name__}. Pass one as the data."
            )
        if not self.off_policy and self.data_module == "RolloutDataModule" and data.has_log:
            raise UsageError(
                f"{name} has no replay to mix demonstrations into. Use SAC, TD3, DQN or IQL, or train BC on them and "
                "give its checkpoint as initial_weights."
            )
        data.prepare_for(self)

    def build_for(self, data: ExperienceDataModule, stage: str) -> None:
        """Make the networks for the data, or check that those it has fit."""
        if not self.built:
            # Orthogonal weights are rounded differently by each number of threads.
            with one_thread(), isolated(derive_seed(data.run_seed, "weights")):
                self.build(data.spaces)
        elif stage != "fit":
            data.adopt(self.spaces, self.data_identity)
            self.spaces.check_fits(data.spaces, "the model", "the data")
        elif data.spaces != self.spaces:
            raise UsageError(
                f"The model was built for {self.spaces}, but the data has {data.spaces}. "
                "Make a new model, and give it initial_weights to start from this one's checkpoint."
            )
        else:
            self.spaces.check_codes(data.spaces, "the data")
            self.spaces = replace(self.spaces, wrappers=data.spaces.wrappers)

    def plan(self, data: ExperienceDataModule, limits: Limits) -> Plan | None:
        """Return how long a run will be, if that can be known before it starts."""
        run = data.planned_run(self, limits)
        if run is None:
            return None
        if not run.num_envs:
            return plan_run(run, 1, lambda updates: updates * limits.accumulate, limits)
        self.run = run
        batches_of = self.planned_batches(run)
        if batches_of is None:
            return None
        size = self.rollout_size()  # An episode has at least one step, which bounds the number of rollouts.
        return plan_run(run, (size.steps or size.episodes) * run.num_envs * run.world.size, batches_of, limits)

    def start(self, data: ExperienceDataModule, limits: Limits) -> Loop:
        """Open the data's stream, and return the loop over it."""
        doubts_graphs = self.compile_asked and bool(hooks.unsafe([self], hooks.ROLLOUT_HOOKS))
        self.loop = Loop(self, data.start(self, limits), doubts_graphs)
        self.data_identity = data.identity()
        return self.loop

    def store(self, rollout: TensorDict) -> TensorDict:
        """Count a rollout's frames, and return what `prepare` makes of it. A run without envs has no rollouts."""
        if not self.run.num_envs:
            return rollout
        world = self.run.world
        mask = rollout.get("mask", None)
        self.frames += rollout.numel() * world.size if mask is None else world.total(int(mask.sum()))
        if (device := self.rollout_device) is not None:
            rollout = moved(rollout, device)
        with self.precision():
            return self.prepare(rollout)

    def training_batches(self, data: ExperienceDataModule, limits: Limits) -> Iterator[TensorDict]:
        """Return the batches for the Trainer, from where the loop stands."""
        if data.stream is None:  # The Tuner trains with none of the run's callbacks.
            self.start_afresh()
            self.start(data, limits)
        return iter(self.loop)

    def batches_for_own_loop(self, data: ExperienceDataModule, max_steps: int | None) -> Iterator[TensorDict]:
        """Yield a whole run's batches, and finish each once the caller has trained on it."""
        self.check_data(data)
        if not self.built:
            raise NotBuiltError
        for batch in self.start(data, Limits(max_steps)):
            yield batch
            self.finish_batch(batch)
            self.metrics.clear()  # Nothing would log them.
            if max_steps is not None and self.updates >= max_steps:
                return

    def rank_state(self) -> State:
        """Return this rank's place in the run."""
        return {
            "stream": self.loop.state_dict(),
            "carry": {name: value.cpu() for name, value in self.carry.items()},
            "recorded": {name: value.item() for name, value in self.recorded.items() if not value.ndim},
        }

    def load_rank_state(self, state: State) -> None:
        """Go on from `rank_state`."""
        self.carry = {name: value.to(self.device) for name, value in state["carry"].items()}
        self.recorded = {}  # The round is drawn again up to its saved place, and no metric may cut that short.
        self.loop.load_state_dict(state["stream"])
        self.recorded = {name: torch.tensor(value, device=self.device) for name, value in state["recorded"].items()}

    def set_counts(self, frames: int, updates: int) -> None:
        """Go on from these counts."""
        self.frames = frames
        self.updates = updates

    def start_afresh(self) -> None:
        """Begin a new run with the present weights, or with `initial_weights`."""
        if learned_from_log(self.updates, self.frames):
            self._origin = Origin(from_log=True)
        self.frames = self.updates = 0
        self.carry = {}
        if self.initial_weights is not None:
            self.load_weights(self.initial_weights)

    # The update. Lightning's hooks hand each of its steps to `updater`.

    def training_step(self, batch: TensorDict) -> Tensor:
        return self.recorded["loss/total"] if self.updater.run_as_one_graph(batch) else self.updater.loss(batch)

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        if loss.requires_grad or self.updater.compiled is None:  # A compiled update has made its own step.
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: object, **kwargs: object) -> None:
        self.updater.clip(optimizer, check=self.trainer.scaler is None)

    @property
    def wants_compile(self) -> bool:
        """Whether graphs are asked for and can be kept true. In a user's own loop anything may change at any time."""
        return self.compile_asked and self._in_trainer and not hooks.unsafe_at_every_update(self)

    @property
    def batches_per_update(self) -> int:
        """The batches whose gradients are accumulated for one update."""
        return self.trainer.accumulate_grad_batches if self._in_trainer else 1

    @property
    def _in_trainer(self) -> bool:
        trainer = internals.trainer_of(self)
        return trainer is not None and trainer.state.status == "running"

    def finish_batch(self, batch: TensorDict, updated: bool = True) -> None:
        """Do what follows training on a batch. `updated` is false while gradients are being accumulated."""
        self.after_batch(batch)
        if updated:
            self.updates += 1
            self.after_update()

    def on_train_batch_end(self, outputs: object, batch: TensorDict, batch_idx: int) -> None:
        if find_callback(self.trainer, RunState) is None:  # The Tuner trains with none of the run's callbacks.
            self.finish_batch(batch, (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0)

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

    def use_optimizer(
        self, optimizer: partial[Optimizer] | None = None, lr_scheduler: partial[LRScheduler] | None = None
    ) -> Self:
        """Replace AdamW, or `schedule`, by a class with its arguments, such as `partial(SGD, momentum=0.9)`."""
        self.optimizer_choice = Optimizers(optimizer and partial(optimizer), lr_scheduler and partial(lr_scheduler))
        return self

    def make_optimizer(self) -> Optimizer:
        """Return the optimiser over `parameter_groups` and all other trainable weights."""
        fused = self.device.type in FUSING_DEVICES
        groups = self.parameter_groups()
        return self.optimizer_choice.make(self, groups, self.lr, self.weight_decay, self.adam_eps, fused)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.make_optimizer()
        if self.optimizer_choice.lr_scheduler is not None:
            return {"optimizer": optimizer, "lr_scheduler": self.optimizer_choice.scheduler(optimizer, self.trainer)}
        scheduler = ProgressLR(optimizer, lambda: self.schedule(self.run.progress))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    # The Trainer's other hooks.

    @L.LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: L.Trainer | None) -> None:
        # No hook runs before the Trainer opens its logger and settles on a limit of 1000 epochs.
        vars(L.LightningModule)["trainer"].fset(self, trainer)
        if trainer is None or trainer.lightning_module is not self:
            return
        data = getattr(trainer, "datamodule", None)
        if trainer.state.fn == "fit" or not isinstance(data, ExperienceDataModule):
            self.check_data(data)
        setup.attach(trainer, self, partial(self.run_callbacks, trainer))

    def run_callbacks(self, trainer: L.Trainer) -> list[RunCallback]:
        """Return the callbacks that carry a run, in their order. They come before the user's."""
        kinds = (setup.Setup, RunState, RunFiles, Updates, Epochs, Logging, Signals, GraphChecks)
        return [kind(trainer, self) for kind in kinds]

    def setup(self, stage: str) -> None:
        self.build_for(self.trainer.datamodule, stage)

    def validation_metrics(self, data: ExperienceDataModule) -> dict[str, float]:
        """Return all that a validation logs."""
        metrics = {f"eval/{name}": value for name, value in self.score(data).items()} if data.evaluator.maker else {}
        training = self.recorded, self.metrics
        self.recorded, self.metrics = {}, MetricMeans()  # What held-out batches record is dropped.
        if losses := [self.loss(held_out) for held_out in data.validation_batches(self)]:
            metrics["loss/validation"] = data.world.mean(torch.stack(losses).mean()).item()
        self.recorded, self.metrics = training
        return metrics

    def validation_step(self, batch: Tensor) -> None:
        trainer = self.trainer
        if trainer.state.fn != "fit":
            self._take_initial_weights()
            self._log_outside_training(self.validation_metrics(trainer.datamodule))
        elif not trainer.sanity_checking and (metrics := find_callback(trainer, Logging)):
            metrics.publish(self.validation_metrics(trainer.datamodule))

    def _log_outside_training(self, metrics: dict[str, float]) -> None:
        """Give the figures of `validate` or `test` to its caller, and to the loggers under tags that no curve has."""
        stage = "test" if self.trainer.testing else "validate"
        tags = {name: f"{stage}/{name.removeprefix('eval/')}" for name in metrics}
        internals.tag_evaluation(self.trainer, tags, step=self.frames or self.updates)
        self.log_dict(metrics, batch_size=1, sync_dist=True, reduce_fx="max")  # All ranks have the same.

    def on_validation_end(self) -> None:
        if self.trainer.state.fn != "fit":
            self.on_test_end()

    def on_test_end(self) -> None:
        if recorded := self.metrics.take():
            for logger in self.trainer.loggers:
                logger.log_metrics(recorded, step=self.frames or self.updates)

    def test_step(self, batch: Tensor) -> None:
        self.validation_step(batch)

    def predict_step(self, batch: int) -> dict[str, Any]:
        """Play the episode whose number is `batch`, and return its steps."""
        self._take_initial_weights()
        return self.trainer.datamodule.play_episode(self, batch)

    def _take_initial_weights(self) -> None:
        if self.updates == 0 and self.trainer.ckpt_path is None:
            self.start_afresh()

    # Checkpoints.

    def describe(self) -> dict[str, Any]:
        """Return the class and the arguments in the form that a config file has."""
        description = super().describe()
        if self.lr != self._first_lr:  # As the Tuner changes it.
            with isolated():
                description["init_args"] |= {"lr": float(self.lr)} if self.is_rebuilt_by("lr", float(self.lr)) else {}
        return description

    @property
    def hparams_initial(self) -> Any:
        """The hyperparameters that loggers get, without any secrets that a subclass has saved among them."""
        return hide_secrets(super().hparams_initial)

    def description(self) -> State:
        """Return what a checkpoint needs, beside the weights, for `from_checkpoint` to rebuild the model."""
        return models.describe_model(self)

    def read_description(self, description: State) -> None:
        """Take back what a subclass added to `description`, before the weights are loaded."""

    def _save_counts(self, state_dict: dict[str, Tensor], prefix: str, metadata: State) -> None:
        """Add the counts to a state dict. After a run the spaces go with it, for a model that has yet to be built."""
        state_dict.update(models.counts_of(self, prefix))
        trainer = internals.trainer_of(self)
        if self.built and trainer is not None and trainer.state.finished:
            metadata["spaces"] = self.spaces.to_dict()

    def _load_counts(self, state_dict: dict[str, Tensor], prefix: str, metadata: State, *_: object) -> None:
        """Undo `_save_counts`. Under ddp_spawn the weights come home to a model that only other processes built."""
        if not self.built:
            if "spaces" not in metadata:
                raise NotBuiltError
            with isolated():
                self.build(Spaces.from_dict(metadata["spaces"]))
        self.frames = int(state_dict.pop(f"{prefix}frames", self.frames))
        self.updates = int(state_dict.pop(f"{prefix}updates", self.updates))

    def use_config(self, config: dict[str, Any]) -> None:
        """Take the command line's resolved config, which the run's files then hold."""
        self.config = config

    def run_config(self, trainer: L.Trainer) -> dict[str, Any]:
        """Return the run's settings in the form of a config file."""
        described = self.describe()
        if self.config is not None:
            return self.config if unsaved(described) else self.config | {"model": described}
        data = trainer.datamodule.describe()  # type: ignore[attr-defined]
        data["init_args"]["seed"] = trainer.datamodule.run_seed  # type: ignore[attr-defined]
        config = {"trainer": _trainer_settings(trainer), "model": described, "data": data}
        return config | self.optimizer_choice.describe()

    def on_save_checkpoint(self, checkpoint: State) -> None:
        models.describe_in(checkpoint, self)

    def accept_checkpoint(self, checkpoint: State) -> None:
        """Refuse a checkpoint that the Trainer is about to load, unless it fits. This follows `on_load_checkpoint`."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        section = checkpoint[SECTION]
        spaces = Spaces.from_dict(section["spaces"])
        data.adopt(spaces, section["data"])
        reads_log_otherwise = data.spaces == spaces and data.spaces.to_dict() != self.spaces.to_dict()
        if reads_log_otherwise:
            with isolated():
                self.build(data.spaces)
        if self.trainer.state.fn == "fit":
            resume.check_same_run(self, data, checkpoint)
            resume.notice_changed_data(data, scoring_of(data), checkpoint)
        self.read_description(section)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: PathLike, map_location: torch.device | str | None = None, **arguments: object
    ) -> Self:
        """Rebuild a model with no env. Nothing that the file names is imported or called.

        Args:
            map_location: The device to put the model on; by default the CPU.
            arguments: Constructor arguments to replace, or to give again where the file cannot hold them.
        """
        strict = arguments.pop("strict", None) is not False
        arguments.pop("weights_only", None)  # Lightning's switch. Here it is always on.
        return cls.from_checkpoint(read_checkpoint(checkpoint_path), arguments, strict).to(map_location or "cpu")

    @classmethod
    def from_checkpoint(
        cls, checkpoint: State, arguments: Mapping[str, object], strict: bool = True, part: str = ""
    ) -> Self:
        """Rebuild a model from the contents of a checkpoint, with all its weights or with those of one `part`."""
        model = models.build_described(cls, checkpoint, arguments, strict)
        model.data_identity = checkpoint[SECTION]["data"]
        model.read_description(checkpoint[SECTION])
        models.load_saved_weights(model, checkpoint, arguments, strict, part)
        return model


def _trainer_settings(trainer: L.Trainer) -> dict[str, Any]:
    """Return those that bear on what is learned, in the form of a config file."""
    limits = limits_of(trainer)
    settings = {
        "precision": trainer.precision,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val,
        "num_nodes": trainer.num_nodes,
        "devices": trainer.num_devices,
        "max_steps": limits.max_steps or -1,
        "max_epochs": limits.max_epochs or -1,
    }
    if trainer.gradient_clip_algorithm is not None:
        settings["gradient_clip_algorithm"] = trainer.gradient_clip_algorithm.value
    return settings
