"""The callback that joins the stream of batches to Lightning's loop."""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_info

from lightning_rl import internals
from lightning_rl.callbacks.progress import RunProgressBar
from lightning_rl.callbacks.signals import StopSignals
from lightning_rl.checkpoints import resume
from lightning_rl.checkpoints.format import SECTION, PathLike
from lightning_rl.checkpoints.run_folder import RunFolder
from lightning_rl.checkpoints.saving import read_bulk, save_checkpoint
from lightning_rl.data.base import ExperienceDataModule, limits_of
from lightning_rl.data.evaluation import summarize
from lightning_rl.data.stream import Stream
from lightning_rl.errors import ActorDiedError, RunError, UsageError
from lightning_rl.optim.metrics import learning_rates, mean_figures
from lightning_rl.seeding import global_state, restore_globals

MOST_LOGS = 500
# The seconds after which a step of several updates lets callbacks, such as the one for `max_time`, have their turn.
LONGEST_STEP = 0.1
# Below this many weights, and without convolutions, a second thread costs more than it gives.
SMALL_MODEL = 500_000


class Driver(L.Callback):
    """Ends epochs and the run, logs, saves and restores the run's state, and stops on a signal.

    It comes first among the callbacks, so any other that saves a checkpoint finds the run in a settled state.
    """

    stream: Stream

    def __init__(self, trainer: Any, model: Any) -> None:
        self.trainer, self.model, self.data = trainer, model, _check_setup(trainer)
        self.folder = RunFolder(trainer, self.data.monitor)
        self.signals = StopSignals()
        self._saved: dict[str, Any] | None = None
        self._random_state: dict[str, Any] | None = None
        self._seconds = 0.0
        self._threads = torch.get_num_threads()
        self._for_the_run = ExitStack()
        others = [each for each in trainer.callbacks if not isinstance(each, Driver)]
        stock_bars = (RichProgressBar, TQDMProgressBar)
        trainer.callbacks = [self, *(RunProgressBar() if type(x) in stock_bars and x.is_enabled else x for x in others)]
        internals.replace_saving(trainer, self._save)

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self._saved, section = checkpoint, checkpoint[SECTION]
        resume.forget_foreign_paths(checkpoint)
        resume.check_whole_run(checkpoint, trainer.ckpt_path)
        if self.data.seed is None:
            self.data.run_seed = section["run"]["seed"]
        self._seconds = section["seconds"]
        internals.resume_at_epoch_start(trainer, checkpoint, section["epochs"])
        self.folder.open(trainer, section["step"])

    def on_fit_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        model = self.model
        if self._saved is None and trainer.global_step == 0:
            model.start_afresh()
        small = sum(weights.numel() for weights in model.parameters() if weights.requires_grad) < SMALL_MODEL
        convolves = any(isinstance(module, torch.nn.Conv2d) for module in model.modules())
        if small and not convolves and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)
        self.stream = self.data.start(model.train(), limits_of(trainer))
        if self._saved is not None:
            resume.keep_new_settings(model, trainer.optimizers, self._saved)
            self._restore(self._saved[SECTION])
        if self.stream.finished and not self.stream.mid_round:
            rank_zero_info(
                f"The run is complete at {self.stream.position} {self.stream.unit}. Raise its total to go on."
            )
            trainer.should_stop = True
        self.folder.open(trainer, 0)
        if trainer.is_global_zero:
            self.folder.write_config(model.run_config(trainer))

    def _restore(self, section: dict[str, Any]) -> None:
        model, world = self.model, self.stream.run.world
        model.settled |= section["settled"]
        bulk = read_bulk(section, self.trainer.ckpt_path, world.rank)
        lost = bool(world.total(bulk is None and model.bulk_state() is not None))
        model.load_bulk_state(bulk)
        if (own := resume.own_state(section["run"], self.stream)) is not None:
            self._random_state = resume.restore_own(own, model, self.stream, lost)
        self._saved = None

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        internals.validate_at_epoch_ends(trainer)
        self._for_the_run.enter_context(internals.quick_steps(trainer))
        self.signals.install(*internals.requeue_signals(trainer))
        if internals.take_early_sigterm(trainer):
            self.signals.received = signal.SIGTERM
        if self._random_state is not None:
            restore_globals(self._random_state)
            self._random_state = None
        self._started = time.monotonic() - self._seconds
        self._logged = (self.stream.position, self.model.updates, self._seconds)
        self._step = trainer.global_step

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.model.follow_schedule()
        if trainer.accumulate_grad_batches > 1:  # Lightning must know of a last batch in time to step on it.
            self.stream.look_ahead()
            if self.stream.epoch_over:
                internals.mark_last_batch(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        updated = trainer.global_step > self._step
        self._step = trainer.global_step
        self.model.finish_training_step(batch, updated)
        self._after_step(trainer, updated)

    def _after_step(self, trainer: L.Trainer, updated: bool) -> None:
        stream = self.stream
        stream.look_ahead()
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if (stream.epoch_over and (stream.finished or last_epoch)) or 0 <= trainer.max_steps <= trainer.global_step:
            internals.end_run(trainer)
        if stream.epoch_over:
            internals.mark_last_batch(trainer)
            stream.end_epoch()
            self._log()
        elif stream.between_rounds and self._log_is_due():
            self._log()
        if updated and (trainer.world_size == 1 or stream.between_rounds) and not trainer.is_last_batch:
            self._stop_if_asked()

    def batch_within_step(self, started: float) -> Any:
        """Return the next batch without handing it out, or None if Lightning must first have its turn.

        A new round is started unless it is time to log or evaluate. Lightning's turn would cost an algorithm with one
        update a round as much as the update.

        Args:
            started: The `time.monotonic()` at which the step made its first update.
        """
        stream = self.stream
        if self.signals.received or time.monotonic() - started > LONGEST_STEP:
            return None
        if stream.look_ahead() is None and (stream.epoch_over or self._log_is_due()):
            return None
        return stream.advance()

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        self._stop_if_asked()

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        self._flush_logs()
        if self.stream.finished and self.stream.between_rounds:
            internals.end_run(trainer)

    def _log_is_due(self) -> bool:
        position, updates, _ = self._logged
        enough_updates = self.model.updates - updates >= self.trainer.log_every_n_steps
        return enough_updates and (self.stream.position - position) * MOST_LOGS >= (self.stream.run.total or 0)

    def _training_figures(self) -> dict[str, float]:
        model, stream = self.model, self.stream
        ranks = stream.run.world.gather((model.tally.take(), stream.take_episodes()))
        figures = mean_figures(own for own, _ in ranks)
        self.model.check_finite(figures.get("loss/total", 0.0))
        episodes = [episode for _, own in ranks for episode in own]
        figures |= {f"train/{name}": value for name, value in summarize(episodes, model.spaces).items()}
        for optimizer in self.trainer.optimizers:
            figures |= learning_rates(optimizer)
        return figures

    def _log(self) -> None:
        model, stream = self.model, self.stream
        position, updates, seconds = self._logged
        if model.updates == updates:
            return
        figures = self._training_figures()
        self._seconds = time.monotonic() - self._started
        figures["time/seconds"] = self._seconds
        figures[f"time/{stream.unit}_per_second"] = (stream.position - position) / max(self._seconds - seconds, 1e-9)
        self._logged = (stream.position, model.updates, self._seconds)
        self.publish(figures)

    def _flush_logs(self) -> None:
        """Write out all figures so far, so that a killed run's curves reach its last checkpoint."""
        self._log()
        for logger in self.trainer.loggers:
            logger.save()

    def publish(self, figures: dict[str, float]) -> None:
        """Hand figures to the callbacks and the loggers. `self.log` would round the frame count to float32."""
        tensors = {name: torch.tensor(value) for name, value in figures.items()}
        self.trainer.callback_metrics.update(tensors)
        self.trainer.logged_metrics.update(tensors)
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(figures), step=self.stream.step)

    def _stop_if_asked(self) -> None:
        world, received = self.stream.run.world, self.signals.received
        if world.total(received):
            number = max(world.gather(received))
            self._flush_logs()
            self._save_last()
            rank_zero_info(f"Stopped by {signal.Signals(number).name} at {self.stream.position} {self.stream.unit}.")
            if number in internals.requeue_signals(self.trainer):
                self.signals.pass_on(number)
            internals.wait_for_ranks(self.trainer)
            raise SystemExit(128 + number)

    def _save_last(self) -> None:
        if self.folder.checkpoint is not None:
            self.folder.checkpoint.save_last_now(self.trainer)
            rank_zero_info(f"Go on with: lightning-rl fit --ckpt_path {self.folder.checkpoint.last_model_path}")

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if hasattr(self, "stream"):
            checkpoint.setdefault(SECTION, {}).update(
                self._run_state(),
                epochs=internals.epochs_done(trainer),
                step=self.stream.step,
                seconds=self._seconds,
            )

    def _run_state(self) -> dict[str, Any]:
        run = resume.gather_state(self.stream, self.model.carry, self._random_state, self.model.recorded)
        return {"run": run, "settled": dict(self.model.settled)}

    def _save(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        if not all(weights.isfinite().all() for weights in checkpoint["state_dict"].values()):
            raise RunError(f"The weights are no longer finite, so {filepath} was not written. Try a lower lr.")
        ranked = [
            Path(path)
            for callback in self.trainer.checkpoint_callbacks
            for path in (*getattr(callback, "best_k_models", ()), getattr(callback, "best_model_path", ""))
        ]
        with_bulk = "run" in checkpoint[SECTION] and Path(filepath) not in ranked
        self._write(checkpoint, filepath, with_bulk)

    def _write(self, checkpoint: dict[str, Any], filepath: PathLike, with_bulk: bool) -> None:
        save_checkpoint(checkpoint, filepath, self.data.world, self.model.bulk_state() if with_bulk else None)

    def on_train_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        self._random_state = global_state()  # For a checkpoint that is saved after `fit` returns.
        self.signals.remove()

    def on_exception(self, trainer: L.Trainer, pl_module: Any, exception: BaseException) -> None:
        try:
            if isinstance(exception, ActorDiedError) and trainer.world_size == 1:
                self.data.close()
                self._stop_if_asked()  # A signal to the whole job ends the actors first.
                self._save_last()
        finally:
            self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: L.Trainer, pl_module: Any, stage: str) -> None:
        self.signals.remove()
        self.folder.close()
        self._for_the_run.close()
        torch.set_num_threads(self._threads)


def driver_of(trainer: Any) -> Driver:
    """Return the `Driver` of a Trainer that is fitting."""
    return next(each for each in trainer.callbacks if isinstance(each, Driver))


def _check_setup(trainer: Any) -> ExperienceDataModule:
    if not isinstance(trainer.datamodule, ExperienceDataModule):
        raise UsageError("Pass a RolloutDataModule or a TrajectoryDataModule: trainer.fit(model, data).")
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise UsageError(f"precision={trainer.precision!r} is not supported. Use 32, 'bf16-mixed' or '16-mixed'.")
    for name in ("val_check_interval", "limit_train_batches"):
        if isinstance(share := getattr(trainer, name, 1.0), float) and 0 < share < 1:
            raise UsageError(f"{name} cannot be a share of an epoch. Give a number of batches, or a shorter epoch.")
    return trainer.datamodule
