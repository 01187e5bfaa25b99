"""Every use of Lightning's private parts. `tests/training/test_driver.py` holds them to their purpose."""

import contextlib
import functools
import subprocess
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import lightning as L
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed import distributed_c10d


def lift_default_epoch_limit(trainer: L.Trainer) -> None:
    """Keep `fit` from turning an unset `max_epochs` into 1000."""
    if trainer.fit_loop.max_epochs is None:
        trainer.fit_loop.max_epochs = -1


def validate_at_epoch_ends(trainer: Any) -> None:
    """Validate after whichever batch is marked as the last, not after a number of batches known in advance."""
    if isinstance(trainer.val_check_interval, float) and trainer._val_check_time_interval is None:
        trainer.val_check_batch = float("inf")


@contextlib.contextmanager
def quick_steps(trainer: Any) -> Iterator[None]:
    """Spare each step what Lightning works out anew though it cannot change. Every hook still runs.

    Inspecting `training_step`, finding the owner of the batch hooks, and entering a profiler that records nothing take
    a tenth of a small update.
    """
    loop, selector = trainer.fit_loop.epoch_loop, trainer._data_connector._datahook_selector
    names, nothing = list(loop._build_kwargs({}, None, 0)), contextlib.nullcontext()
    shortcuts = [
        (loop, "_build_kwargs", lambda _, *arguments: dict(zip(names, arguments, strict=False))),
        (selector, "get_instance", functools.cache(selector.get_instance)),
    ]
    if type(trainer.profiler) is PassThroughProfiler:
        shortcuts.append((trainer.profiler, "profile", lambda _: nothing))
    for owner, name, shortcut in shortcuts:
        setattr(owner, name, shortcut)
    try:
        yield
    finally:
        for owner, name, _ in shortcuts:
            delattr(owner, name)


def mark_last_batch(trainer: L.Trainer) -> None:
    """End the epoch with the present batch. A stream that merely ran dry would skip validation and the checkpoint."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def end_run(trainer: L.Trainer) -> None:
    """Stop after the present batch and one more validation, whatever the Trainer's intervals and minimums."""
    mark_last_batch(trainer)
    trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
    trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None


def count_updates(trainer: L.Trainer, updates: int) -> None:
    """Add optimiser steps that Lightning did not make itself to `global_step`."""
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    steps = (
        loop.automatic_optimization.optim_progress.optimizer.step
        if automatic
        else loop.manual_optimization.optim_step_progress
    )
    steps.total.ready += updates
    steps.total.completed += updates


def resume_at_epoch_start(trainer: Any, checkpoint: dict[str, Any], epochs_done: int) -> None:
    """Restore the epoch and step counts alone. The stream knows its own place, which Lightning would guess at."""
    checkpoint.pop("loops", None)
    loop = trainer.fit_loop
    for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = epochs_done
    count_updates(trainer, checkpoint["global_step"] - trainer.global_step)
    loop.epoch_loop._batches_that_stepped = checkpoint["global_step"]


def epochs_done(trainer: Any) -> int:
    """Return the number of epochs whose last batch has been trained on."""
    progress = trainer.fit_loop.epoch_progress.total
    return progress.started if trainer.fit_loop.epoch_loop._num_ready_batches_reached() else progress.processed


def replace_saving(trainer: L.Trainer, save: Callable[..., None]) -> None:
    """Take over the strategy's writing. A `CheckpointIO` plugin is called on rank 0 only."""
    trainer.strategy.save_checkpoint = save  # type: ignore[method-assign]


def replace_loading(trainer: Any, load: Callable[[Any], dict[str, Any]]) -> None:
    """Take over the strategy's reading, whatever `weights_only` is given."""
    trainer.strategy.load_checkpoint = lambda path, **_: load(path)


def take_early_sigterm(trainer: L.Trainer) -> bool:
    """Return whether Lightning's handler noted a SIGTERM, and clear the note. It would exit with 0 and not save."""
    received, trainer._signal_connector.received_sigterm = trainer.received_sigterm, False
    return received


def requeue_signals(trainer: L.Trainer) -> list[int]:
    """Return the signal on which Lightning requeues a SLURM job, if it does. Its handler would save mid-update."""
    cluster = trainer._accelerator_connector.cluster_environment
    requeues = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal
    return [requeues] if requeues else []


def has_default_logger(trainer: L.Trainer) -> bool:
    """Whether the only logger is the one that `Trainer(logger=True)` makes."""
    logger = trainer.loggers[0] if len(trainer.loggers) == 1 else None
    return (
        type(logger) is TensorBoardLogger
        and (logger.name, logger.save_dir) == ("lightning_logs", trainer.default_root_dir)
        and logger._experiment is None
    )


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


def skip_ddp_wrapper(trainer: L.Trainer) -> None:
    """Keep DDP's processes and their group, but not its wrapper, which averages gradients."""
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy.configure_ddp = lambda: None  # type: ignore[method-assign]


def set_collective_timeout(trainer: L.Trainer, seconds: float | None) -> None:
    """Change how long a rank waits for the others. None goes back to the strategy's own timeout."""
    if isinstance(trainer.strategy, DDPStrategy):
        usual = trainer.strategy._timeout or distributed_c10d.default_pg_timeout
        distributed_c10d._set_pg_timeout(usual if seconds is None else timedelta(seconds=seconds))


def scales_loss(trainer: L.Trainer) -> bool:
    """Whether 16-bit training multiplies the loss, so that infinite gradients are expected now and then."""
    return getattr(trainer.precision_plugin, "scaler", None) is not None
