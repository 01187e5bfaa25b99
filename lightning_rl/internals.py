"""Every place where Lightning has no hook for what a run needs. `tests/training/test_internals.py` tests each one."""

import contextlib
import math
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary, WeakSet

import lightning as L
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from torch.distributed import distributed_c10d


def trainer_of(model: L.LightningModule) -> L.Trainer | None:
    """Return the model's Trainer, if it has one. The public property raises an error when there is none."""
    return model._trainer


def set_callbacks(trainer: L.Trainer, first: Sequence[L.Callback], rest: Sequence[L.Callback]) -> None:
    """Put `first` ahead of all but the Tuner's callbacks, so that the user's find the run built and up to date.

    `configure_callbacks` can only append, and a subclass that overrides it would lose the run's own.
    """
    tuners = [each for each in rest if isinstance(each, LearningRateFinder | BatchSizeFinder)]
    trainer.callbacks = [*tuners, *first, *(each for each in rest if each not in tuners)]  # type: ignore[attr-defined]


# The limits that `plan_limits` filled in on each Trainer.
_PLANNED: WeakKeyDictionary[L.Trainer, dict[str, int]] = WeakKeyDictionary()


def own_limit(trainer: L.Trainer, name: Literal["max_epochs", "max_steps"]) -> int | None:
    """Return one of the Trainer's limits if the user set it."""
    limit = getattr(trainer, name)
    return None if limit in (None, -1, _PLANNED.get(trainer, {}).get(name)) else limit


def plan_limits(trainer: L.Trainer, epochs: int = -1, updates: int = -1) -> None:
    """Fill in the limits that the user left open, for Lightning's estimates and its bar. -1 stands for none.

    Lightning would otherwise stop after 1000 epochs, and take the run for endless where a scheduler asks.
    """
    planned = {}
    if own_limit(trainer, "max_epochs") is None:
        trainer.fit_loop.max_epochs = planned["max_epochs"] = epochs
    if own_limit(trainer, "max_steps") is None:
        trainer.fit_loop.epoch_loop.max_steps = planned["max_steps"] = updates
    _PLANNED[trainer] = planned


def expect_batches(trainer: L.Trainer, most: float) -> None:
    """Tell the bar how long an epoch can be, and validate after whichever batch is marked as its last."""
    if not isinstance(trainer.limit_train_batches, int):
        trainer.fit_loop.max_batches = most
    if trainer._val_check_time_interval is None and isinstance(trainer.val_check_interval, float):  # type: ignore[attr-defined]
        trainer.val_check_batch = float("inf")


class ValidationClock:
    """Makes all ranks follow the first one's clock for a `val_check_interval` in time. Each would go by its own."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._since = time.monotonic()

    def agree(self) -> None:
        """Settle whether a validation follows the present batch. Every rank calls this."""
        trainer = self.trainer
        if trainer._val_check_time_interval is None or trainer.world_size == 1:
            return
        if math.isfinite(trainer._last_val_time):  # Lightning has set it, at the start or after a validation.
            self._since = trainer._last_val_time
        due = trainer.strategy.broadcast(time.monotonic() - self._since >= trainer._val_check_time_interval)
        trainer._last_val_time = -math.inf if due else math.inf


def mark_last_batch(trainer: L.Trainer, step_schedulers: bool = False) -> None:
    """End the epoch with the present batch. A stream that merely ran dry would skip validation and the checkpoint.

    Args:
        step_schedulers: Whether the batch is over. Lightning steps epoch schedulers only if it knew in advance.
    """
    loop = trainer.fit_loop.epoch_loop
    if step_schedulers and not loop._num_ready_batches_reached():
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    loop.batch_progress.is_last_batch = True


@contextlib.contextmanager
def ending_run(trainer: L.Trainer) -> Iterator[None]:
    """Stop after the present batch and one more validation. The settings that would prevent it return afterwards."""
    loop = trainer.fit_loop
    settings = trainer.check_val_every_n_epoch, loop.min_epochs, loop.epoch_loop.min_steps
    trainer.check_val_every_n_epoch, loop.min_epochs, loop.epoch_loop.min_steps = 1, 0, None
    trainer.should_stop = True
    try:
        yield
    finally:
        trainer.check_val_every_n_epoch, loop.min_epochs, loop.epoch_loop.min_steps = settings


def count_updates(trainer: L.Trainer, updates: int) -> None:
    """Add optimiser steps that Lightning did not make itself to `global_step`."""
    loop = trainer.fit_loop.epoch_loop
    automatic, manual = loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress
    steps = automatic.optimizer.step if trainer.lightning_module.automatic_optimization else manual
    steps.total.ready += updates
    steps.total.completed += updates


def count_batches(trainer: L.Trainer, batches: int) -> None:
    """Add batches that Lightning did not fetch itself to `batch_idx`, by which its progress bars go."""
    trainer.fit_loop.epoch_loop.batch_progress.increment_by(batches, trainer.is_last_batch)


def resume_at_epoch_start(trainer: L.Trainer, epochs: int, updates: int) -> None:
    """Restore the epoch and step counts alone. The stream knows its own place, which Lightning would guess at."""
    for tracker in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = epochs  # type: ignore[attr-defined]
    count_updates(trainer, updates - trainer.global_step)


def epochs_done(trainer: L.Trainer) -> int:
    """Return the number of epochs whose last batch has been trained on."""
    progress = trainer.fit_loop.epoch_progress.total
    return progress.started if trainer.is_last_batch else progress.processed  # type: ignore[attr-defined]


class _LogsWhenTold(_LoggerConnector):
    due = False
    evaluation: tuple[dict[str, str], int] | None = None

    @property
    def should_update_logs(self) -> bool:
        return self.due or self.trainer.should_stop if self.trainer.training else super().should_update_logs

    def log_eval_end_metrics(self, metrics: dict[str, Any]) -> None:
        if self.evaluation is None:
            super().log_eval_end_metrics(metrics)
            return
        tags, step = self.evaluation
        self.evaluation = None
        self.log_metrics({tags.get(name, name): value for name, value in metrics.items()}, step)


def _own_logging(trainer: L.Trainer) -> _LogsWhenTold:
    if not isinstance(trainer._logger_connector, _LogsWhenTold):
        connector = _LogsWhenTold(trainer)
        vars(connector).update(vars(trainer._logger_connector))
        trainer._logger_connector = connector
    return trainer._logger_connector


def tag_evaluation(trainer: L.Trainer, tags: dict[str, str], step: int) -> None:
    """Give the loggers some metrics of the present `test` or `validate` under other names than its caller gets."""
    _own_logging(trainer).evaluation = (tags, step)


def set_log_step(trainer: L.Trainer, step: int, due: bool) -> None:
    """Set where `self.log` and the stock monitors write on the x axis, and whether they write for this batch.

    Lightning has one counter for both, but the axis counts frames and `log_every_n_steps` counts updates.
    """
    _own_logging(trainer).due = due
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def hold_default_logger(trainer: L.Trainer) -> TensorBoardLogger | None:
    """Keep the logger that `Trainer(logger=True)` made from writing until `place_logger`, and return it.

    Lightning opens it before it tells anyone whether the run is resumed, which decides the folder.
    """
    logger = trainer.logger
    if not isinstance(logger, TensorBoardLogger) or len(trainer.loggers) > 1:
        return None
    if not is_default(logger, TensorBoardLogger(trainer.default_root_dir, version=SLURMEnvironment.job_id())):
        return None
    logger._experiment = DummyLogger().experiment  # type: ignore[assignment]
    return logger


_DEFAULTS: WeakSet[object] = WeakSet()


def is_default(given: object, default: object) -> bool:
    """Whether a logger or a callback is as `default` is, or was so when first asked about: using it changes it."""

    def settings(each: object) -> dict[str, object]:
        # The file system is another one in each process and thread.
        return {name: value for name, value in vars(each).items() if name != "_fs" and not callable(value)}

    if type(given) is type(default) and settings(given) == settings(default):
        _DEFAULTS.add(given)
    return any(given is each for each in _DEFAULTS)


class _LiteralLogger(TensorBoardLogger):
    @property
    def log_dir(self) -> str:
        version = self.version if isinstance(self.version, str) else f"version_{self.version}"
        return os.path.join(self.root_dir, version)  # noqa: PTH118


def place_logger(
    trainer: L.Trainer, logger: TensorBoardLogger, folder: str | None, purge_step: int | None = None
) -> TensorBoardLogger:
    """Let a held logger write: straight into `folder`, or where it would have.

    Return it, or what takes its place if it would read a `$` in the folder's name as a variable.
    """
    name = folder or trainer.default_root_dir
    if os.path.expandvars(name) != name:
        logger = _LiteralLogger(trainer.default_root_dir, version=SLURMEnvironment.job_id())
        _DEFAULTS.add(logger)
        trainer.logger = logger
    logger._experiment = None
    if folder is not None:
        logger._root_dir, logger._name, logger._version, logger._default_hp_metric = folder, "", "", False
        logger._fs = get_filesystem(folder)
        logger._kwargs = {"purge_step": purge_step}
    return logger


def note_folder(trainer: L.Trainer, folder: str) -> None:
    """Keep the run's folder in the Trainer's `state`, the one object that comes back whole from a spawned process."""
    vars(trainer.state)["run_folder"] = folder


def noted_folder(trainer: L.Trainer) -> str | None:
    """Return the folder of the Trainer's last run, in whichever process that was."""
    return vars(trainer.state).get("run_folder")


class KnowsItsLast(ModelCheckpoint):
    """Answers `ckpt_path="last"` with a whole URL. Lightning's own search drops the protocol."""

    def _find_last_checkpoints(self, trainer: L.Trainer) -> set[str]:
        return {os.path.join(self.dirpath or "", f"{self.CHECKPOINT_NAME_LAST}{self.FILE_EXTENSION}")}  # noqa: PTH118


class CheckpointHooks(Protocol):
    """What `hook_checkpoints` calls, on every rank."""

    def requeued_checkpoint(self) -> str | None:
        """Return what a SLURM job that is given no `ckpt_path` goes on from."""

    def choose_checkpoint(self, path: Any) -> str:
        """Return the file that a `ckpt_path` stands for."""

    def before_restore(self, checkpoint: dict[str, Any]) -> None:
        """See a checkpoint after the model's `on_load_checkpoint`, before its weights are loaded."""

    def after_dump(self, checkpoint: dict[str, Any]) -> None:
        """See a checkpoint after all `on_save_checkpoint` hooks, before it is written."""


class _HookedCheckpoints(_CheckpointConnector):
    hooks: CheckpointHooks

    @property
    def _hpc_resume_path(self) -> str | None:
        return self.hooks.requeued_checkpoint()

    def _select_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        if ckpt_path == "hpc":  # Asked for by name, it may be another job's.
            ckpt_path = self._hpc_resume_path or super()._hpc_resume_path or ckpt_path
        chosen = super()._select_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)
        return chosen and self.hooks.choose_checkpoint(chosen)

    def restore_model(self) -> None:
        if checkpoint := self._loaded_checkpoint:
            call._call_lightning_module_hook(self.trainer, "on_load_checkpoint", checkpoint)
            self.hooks.before_restore(checkpoint)
            self.trainer.strategy.load_model_state_dict(checkpoint, self.trainer.lightning_module.strict_loading)

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = super().dump_checkpoint(weights_only)
        self.hooks.after_dump(checkpoint)
        return checkpoint


def hook_checkpoints(trainer: L.Trainer, hooks: CheckpointHooks) -> None:
    """Take part in choosing, loading and saving checkpoints. A subclass may override the model's own hooks for that."""
    connector = _HookedCheckpoints(trainer)
    vars(connector).update(vars(trainer._checkpoint_connector), hooks=hooks)
    trainer._checkpoint_connector = connector


def after_writes(plugin: CheckpointIO, action: Callable[[], None]) -> None:
    """Run `action` once the plugin has written all that it was given, unless that fails. It offers no callback."""

    def run_if_written() -> None:
        if plugin._error is None:  # type: ignore[attr-defined]
            action()

    if isinstance(plugin, AsyncCheckpointIO) and plugin._executor is not None:
        plugin._executor.submit(run_if_written)
    else:
        action()


def take_early_sigterm(trainer: L.Trainer) -> bool:
    """Return whether Lightning's handler noted a SIGTERM, and clear the note. It would exit with 0 and not save."""
    received, trainer._signal_connector.received_sigterm = trainer.received_sigterm, False
    return received


def requeue_signals(trainer: L.Trainer) -> list[int]:
    """Return the signal on which Lightning requeues a SLURM job, if it does. Its handler would save mid-update."""
    cluster = trainer._accelerator_connector.cluster_environment
    requeues = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal
    return [requeues] if requeues else []


def wait_for_ranks(trainer: L.Trainer) -> None:
    """Let the ranks that this process launched exit with a signal's status. Lightning would answer with SIGKILL."""
    launched = getattr(trainer.strategy.launcher, "procs", [])
    ranks = [process for process in launched if isinstance(process, subprocess.Popen)]
    if ranks:
        launched.clear()
    trainer.strategy.barrier()
    for process in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=30)


def set_collective_timeout(trainer: L.Trainer, seconds: float | None) -> None:
    """Change how long a rank waits for the others, which torch fixes at the start. None goes back to that."""
    if isinstance(trainer.strategy, DDPStrategy):
        usual = trainer.strategy._timeout or distributed_c10d.default_pg_timeout
        distributed_c10d._set_pg_timeout(usual if seconds is None else timedelta(seconds=seconds))


def steps_between_saves(trainer: L.Trainer) -> list[int]:
    """Return the `every_n_train_steps` of each `ModelCheckpoint` that has one. It has no public attribute."""
    return [steps for each in trainer.checkpoint_callbacks if (steps := getattr(each, "_every_n_train_steps", 0))]


def in_hook(model: L.LightningModule) -> bool:
    """Return whether Lightning is running a hook of the model or of a callback, which its `log` needs."""
    return model._current_fx_name is not None


@contextlib.contextmanager
def outside_hooks(model: L.LightningModule) -> Iterator[None]:
    """Run a block as the loop between two hooks is run."""
    hook = model._current_fx_name
    model._current_fx_name = None
    try:
        yield
    finally:
        model._current_fx_name = hook


def logged_metrics(trainer: L.Trainer) -> list[tuple[object, str]]:
    """Return the object and the attributes that `callback_metrics` and its siblings are read from."""
    return [(trainer._logger_connector, f"_{kind}_metrics") for kind in ("callback", "logged", "progress_bar")]


def detects_anomalies(trainer: L.Trainer) -> bool:
    """Return whether the Trainer was given `detect_anomaly`, which it turns on only once the run has been set up."""
    return trainer._detect_anomaly


def step_counters(trainer: L.Trainer) -> list[tuple[object, str]]:
    """Return the objects and attributes that `global_step` is read from."""
    loop = trainer.fit_loop.epoch_loop
    progress = (loop.automatic_optimization.optim_progress.optimizer.step, loop.manual_optimization.optim_step_progress)
    return [(steps.total, "completed") for steps in progress]


def is_torch_compiled(model: L.LightningModule) -> bool:
    """Return whether the Trainer was given `torch.compile(model)`, which it unwraps before any hook runs."""
    return model._compiler_ctx is not None
