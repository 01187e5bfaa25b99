"""Every place where Lightning has no hook for what a run needs. `tests/training/test_internals.py` tests each one."""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary

import lightning as L
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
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
    if isinstance(trainer.val_check_interval, float) and trainer._val_check_time_interval is None:  # type: ignore[attr-defined]
        trainer.val_check_batch = float("inf")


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

    @property
    def should_update_logs(self) -> bool:
        return self.due or self.trainer.should_stop if self.trainer.training else super().should_update_logs


def set_log_step(trainer: L.Trainer, step: int, due: bool) -> None:
    """Set where `self.log` and the stock monitors write on the x axis, and whether they write for this batch.

    Lightning has one counter for both, but the axis counts frames and `log_every_n_steps` counts updates.
    """
    if not isinstance(trainer._logger_connector, _LogsWhenTold):
        trainer._logger_connector = _LogsWhenTold(trainer)
    trainer._logger_connector.due, trainer.fit_loop.epoch_loop._batches_that_stepped = due, step


def hold_default_logger(trainer: L.Trainer, known: TensorBoardLogger | None) -> TensorBoardLogger | None:
    """Keep the logger that `Trainer(logger=True)` made from writing until `place_logger`, and return it.

    Lightning opens it before it tells anyone whether the run is resumed, which decides the folder.
    """
    logger = trainer.logger
    if type(logger) is not TensorBoardLogger or len(trainer.loggers) > 1:
        return None
    default = TensorBoardLogger(trainer.default_root_dir, version=SLURMEnvironment.job_id())
    if logger is not known and vars(logger) != vars(default):
        return None
    logger._experiment = DummyLogger().experiment  # type: ignore[assignment]
    return logger


def place_logger(logger: TensorBoardLogger, folder: Path | None, purge_step: int | None = None) -> None:
    """Let a held logger write: straight into `folder`, or where it would have."""
    logger._experiment = None
    if folder is not None:
        logger._root_dir, logger._name, logger._version, logger._default_hp_metric = str(folder), "", "", False
        logger._kwargs = {"purge_step": purge_step}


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


def step_counters(trainer: L.Trainer) -> list[tuple[object, str]]:
    """Return the objects and attributes that `global_step` is read from."""
    loop = trainer.fit_loop.epoch_loop
    progress = (loop.automatic_optimization.optim_progress.optimizer.step, loop.manual_optimization.optim_step_progress)
    return [(steps.total, "completed") for steps in progress]


def is_torch_compiled(model: L.LightningModule) -> bool:
    """Return whether the Trainer was given `torch.compile(model)`, which it unwraps before any hook runs."""
    return model._compiler_ctx is not None
