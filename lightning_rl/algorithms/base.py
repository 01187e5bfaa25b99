"""The base class of every algorithm: its runs, the Trainer's hooks and its checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl import internals
from lightning_rl.algorithms.interface import AlgorithmInterface
from lightning_rl.arguments import as_config, hide_secrets, unsaved
from lightning_rl.checkpoints import models, resume
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.checkpoints.initial_weights import Origin, learned_from_log, trained_elsewhere
from lightning_rl.checkpoints.io import RunIO
from lightning_rl.compile.parts import PARTS, Part
from lightning_rl.data.base import ExperienceDataModule, limits_of
from lightning_rl.data.learner import Limits
from lightning_rl.data.scoring import scoring_of
from lightning_rl.errors import (
    NotBuiltError,
    UsageError,
)
from lightning_rl.files import PathLike
from lightning_rl.seeding import derive_seed, isolated, one_thread, restore_globals
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import moved
from lightning_rl.training import automatic, hooks, setup
from lightning_rl.training.callback import RunCallback, find_callback
from lightning_rl.training.diagnosis import Diagnosis
from lightning_rl.training.files import RunFiles
from lightning_rl.training.logging import Logging
from lightning_rl.training.loop import Loop, Plan, plan_run
from lightning_rl.training.metrics import MetricMeans
from lightning_rl.training.optimizers import FUSING_DEVICES, Optimizers, ProgressLR
from lightning_rl.training.run_state import RunState, gather_ranks, restore_rank
from lightning_rl.training.signals import Signals
from lightning_rl.training.steps import Epochs, GraphChecks, Updates

COUNTS = ("frames", "updates")


class Algorithm(AlgorithmInterface):
    """An algorithm is its networks, its `loss`, and a way to turn a rollout into batches.

    Its base class `AlgorithmInterface` has the arguments and the methods to override.

    Attributes:
        loop: The run in progress, or the last one.
    """

    compile_safe = True
    every_update = False
    loop: Loop

    def __setattr__(self, name: str, value: Any) -> None:
        """Counts need none of torch's checks, nor does the name of each hook, which Lightning notes 40 times a step."""
        is_hook_name = (value is None or type(value) is str) and name[0] == "_"
        if (is_hook_name or name in COUNTS) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> State:
        """Leave the run in progress out of a copy of the model."""
        return {name: value for name, value in super().__getstate__().items() if name != "loop"}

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
        if self.cost_limit is not None and data.evaluator.maker is None:
            raise UsageError(
                "cost_limit holds for the deterministic policy, whose cost only evaluations in an env show. Use a "
                "RolloutDataModule whose eval_episodes is above 0."
            )
        data.prepare_for(self)

    def build(self, spaces: Spaces) -> Self:
        if isinstance(spaces, Spaces) and not self.misfit(spaces):
            self.take_initial_settings(spaces)
        return super().build(spaces)

    def build_for(self, data: ExperienceDataModule, stage: str) -> None:
        """Make the networks for the data, with the settings of any `ckpt_path`, or check that those it has fit."""
        io = self.trainer.strategy.checkpoint_io
        if isinstance(io, RunIO) and (stored := io.read_ahead()) is not None:
            self.take_run_settings(*stored, resuming=stage == "fit")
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
        self.compiled_parts.choose(())
        draws = self.batches if hooks.overrides(self, Algorithm, ["batches"]) else self.draws
        doubts_graphs = bool(hooks.unsafe([self], hooks.ROLLOUT_HOOKS))
        self.loop = Loop(self, data.start(self, limits), draws, doubts_graphs)
        self.data_identity = data.identity()
        return self.loop

    def choose_compiling(self, limits: Limits, copies: int = 1) -> None:
        """Decide whether the run that has just started compiles. One in a user's own loop never asks, and is eager.

        Args:
            copies: The number of such runs that one build serves.
        """
        if self.compile_asked != "auto":
            self.compiled_parts.choose(PARTS if self.compile_asked else ())
            return
        compiles, reason = automatic.decide(self, limits, copies)
        self.compiled_parts.choose(PARTS if compiles else (), reason)

    def keep_compiling(self, parts: Sequence[Part]) -> None:
        """Compile what the run did before it was resumed, unless the user has said otherwise."""
        if self.compile_asked == "auto" and self.device.type == "cpu" and set(parts) != self.compiled_parts.in_use:
            advice = "" if "updating" in parts else ". To compile the rest, set compile=True"
            self.compiled_parts.choose(parts, f"it was so before it was resumed{advice}")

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
        return self.loop.batches()

    def batches_for_own_loop(self, data: ExperienceDataModule, max_steps: int | None) -> Iterator[TensorDict]:
        """Yield a whole run's batches, and finish each once the caller has trained on it."""
        self.check_data(data)
        if not self.built:
            raise NotBuiltError
        for batch in self._start_or_go_on(data, Limits(max_steps)).batches():
            yield batch
            self.finish_batch(batch)
            self.metrics.clear()  # Nothing would log them.
            if max_steps is not None and self.updates >= max_steps:
                return

    def _start_or_go_on(self, data: ExperienceDataModule, limits: Limits) -> Loop:
        """Return the loop over the data. If this model has filled a replay from it, that run goes on."""
        unfinished = data.stream is not None and data.stream.run is self.run and not self.loop.done
        replay = self.replay_state() if unfinished else None
        if replay is None:
            return self.start(data, limits)
        counters = self.counters()
        ranks = gather_ranks(self, None)
        self.start(data, limits)
        self.load_counters(counters)
        self.load_replay_state([replay], data.world)
        if (random_state := restore_rank(self, ranks)) is not None:
            restore_globals(random_state)
        return self.loop

    def rank_state(self) -> State:
        """Return this rank's place in the run."""
        return {
            "stream": self.loop.state_dict(),
            "carry": {name: value.cpu().clone() for name, value in self.carry.items()},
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
        if self.updater.compiled is not None and self.updater.run_as_one_graph(batch, self.loop.latest):
            return self.recorded["loss/total"]
        return self.updater.loss(batch)

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        if loss.requires_grad or self.updater.compiled is None:  # A compiled update has made its own step.
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: object, **kwargs: object) -> None:
        self.updater.clip(optimizer, check=self.trainer.scaler is None)

    @property
    def batches_per_update(self) -> int:
        """The batches whose gradients are accumulated for one update."""
        return self.trainer.accumulate_grad_batches if self._in_trainer else 1

    @property
    def _in_trainer(self) -> bool:
        trainer = internals.trainer_of(self)
        return trainer is not None and trainer.state.status == "running"

    def on_train_batch_end(self, outputs: object, batch: TensorDict, batch_idx: int) -> None:
        if find_callback(self.trainer, RunState) is None:  # The Tuner trains with none of the run's callbacks.
            self.finish_batch(batch, (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0)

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
        kinds = (setup.Setup, RunState, RunFiles, Updates, Epochs, Logging, Signals, GraphChecks, Diagnosis)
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
            measured = self.validation_metrics(trainer.datamodule)
            if self.constraint is not None and "eval/cost_high" in measured:
                self.constraint.calibrate(measured["eval/cost_high"])
            metrics.publish(measured)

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

    def use_config(self, config: dict[str, Any]) -> None:
        """Take the command line's resolved config, which the run's files then hold."""
        self.config = config

    def run_config(self, trainer: L.Trainer) -> dict[str, Any]:
        """Return the run's settings in the form of a config file."""
        described = as_config(self.describe())
        if self.config is not None:
            return self.config | {"model": _completed(described, as_config(self.config["model"]))}
        data = trainer.datamodule.describe()  # type: ignore[attr-defined]
        data["init_args"]["seed"] = trainer.datamodule.run_seed  # type: ignore[attr-defined]
        config = {"trainer": _trainer_settings(trainer), "model": described, "data": data}
        return config | self.optimizer_choice.describe()

    def on_save_checkpoint(self, checkpoint: State) -> None:
        models.describe_in(checkpoint, self)

    def accept_checkpoint(self, checkpoint: State) -> None:
        """Refuse a checkpoint that the Trainer is about to load, unless it fits. This follows `on_load_checkpoint`."""
        data = self.trainer.datamodule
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
        model._origin = Origin(from_log=trained_elsewhere(checkpoint))
        model.read_description(checkpoint[SECTION])
        models.load_saved_weights(model, checkpoint, arguments, strict, part)
        return model


def _completed(described: Any, written: Any) -> Any:
    """Return a description with what a config wrote in the place of each part that only a config can name."""
    if not unsaved(described):
        return described
    if not all(isinstance(each, dict) and "init_args" in each for each in (described, written)):
        return written
    own = written["init_args"]
    arguments = {name: _completed(value, own.get(name, value)) for name, value in described["init_args"].items()}
    return written | {"init_args": own | arguments}


def _trainer_settings(trainer: L.Trainer) -> dict[str, Any]:
    """Return those that bear on what is learned, in the form of a config file."""
    limits = limits_of(trainer)
    settings: dict[str, Any] = {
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
