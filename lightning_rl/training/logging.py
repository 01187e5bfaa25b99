"""Logging a run's metrics against frames, and a progress bar over the whole run."""

import sys
import time
from contextlib import suppress
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lightning_rl import internals
from lightning_rl.arguments import argument_defaults
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.models import add_hyperparameters
from lightning_rl.data.playing import summarize
from lightning_rl.envs.episodes import Episode
from lightning_rl.state import State
from lightning_rl.training.callback import Model, RunCallback, find_callback
from lightning_rl.training.diagnosis import Diagnosis
from lightning_rl.training.metrics import learning_rates, mean_metrics

MOST_LOGS = 500
ON_THE_BAR = ("train/return", "eval/return", "loss/validation")


class Logging(RunCallback):
    """Averages what the updates recorded, and logs it between two rounds. `self.log` costs more than a small update."""

    def __init__(self, trainer: L.Trainer, model: Model) -> None:
        super().__init__(trainer, model)
        self._seconds = 0.0
        self._episode_metrics: dict[str, float] = {}
        self._last_names: set[str] = set()

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        self._seconds = checkpoint[SECTION].get("seconds", 0.0)
        self._episode_metrics = checkpoint[SECTION].get("episode_metrics", {})

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        checkpoint[SECTION] |= {"seconds": self._seconds, "episode_metrics": dict(self._episode_metrics)}

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        own = self.model.describe()["init_args"]
        add_hyperparameters(pl_module, own)
        data = self.data.describe()["init_args"] | {"seed": self.data.run_seed}
        # Lightning refuses a name that the model and the data both have.
        taken = {*pl_module.hparams, *argument_defaults(type(self.model))}
        add_hyperparameters(self.data, {name: value for name, value in data.items() if name not in taken})
        internals.set_log_step(trainer, self.stream.step, due=False)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._started = time.monotonic() - self._seconds
        self._logged = (self.stream.position, self.model.updates, self._seconds)
        self._last_first_update = self._step = trainer.global_step

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        internals.set_log_step(trainer, self.stream.step, due=False)
        self._log_recorded()

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._log_recorded()
        self.model.metrics.clear()  # The rest came after the last point of its curve, and belongs to no later run.

    def _log_recorded(self) -> None:
        """Log what hooks have recorded since the last log, unless that log already has a point of its name."""
        if metrics := mean_metrics(self.data.world.gather(self.model.metrics.take(later=self._last_names))):
            self.publish(metrics)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._step = trainer.global_step
        interval = self.trainer.log_every_n_steps
        self._lightning_logs = bool(interval) and (self._step + 1) // interval > self._last_first_update // interval
        internals.set_log_step(trainer, self.stream.step, self._lightning_logs)

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.global_step > self._step:
            self._last_first_update = self._step + 1
        internals.set_log_step(trainer, self.stream.step, self._lightning_logs)
        if trainer.is_last_batch or (self.model.loop.between_rounds and self.due):
            self._log()

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.fitting and not trainer.sanity_checking:
            self._stand_in_for_episodes()

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.flush()
        self._stand_in_for_episodes()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        """Mark the curves of a run that failed, so that `plot` does not take its last score for a result."""
        if self.fitting and isinstance(exception, Exception) and self.data.stream is not None:
            for logger in trainer.loggers:
                with suppress(Exception):  # The logger may be what failed, and must not hide the first error.
                    logger.log_metrics({"run/failed": 1.0}, step=self.stream.step)

    @property
    def due(self) -> bool:
        """Whether enough updates and frames have passed since the last log."""
        position, updates, _ = self._logged
        enough_updates = self.model.updates - updates >= self.trainer.log_every_n_steps
        return enough_updates and (self.stream.position - position) * MOST_LOGS >= (self.stream.run.total or 0)

    def flush(self) -> None:
        """Write out all metrics so far, so that a killed run's curves reach its last checkpoint."""
        self._log()
        self._log_recorded()
        for logger in self.trainer.loggers:
            logger.save()

    def publish(self, metrics: dict[str, float]) -> None:
        """Hand metrics to the callbacks, the progress bar and the loggers."""
        trainer = self.trainer
        tensors = {name: torch.tensor(value) for name, value in metrics.items()}
        trainer.callback_metrics.update(tensors)
        trainer.logged_metrics.update(tensors)
        trainer.progress_bar_metrics[self.stream.unit] = f"{self.stream.step:,}"
        trainer.progress_bar_metrics.update({name: metrics[name] for name in ON_THE_BAR if name in metrics})
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=self.stream.step)
        if (diagnosis := find_callback(trainer, Diagnosis)) is not None:
            diagnosis.note_metrics(metrics)

    def training_metrics(self) -> dict[str, float]:
        """Return the means over all ranks since the last call."""
        ranks = self.data.world.gather((self.model.metrics.take(), self.stream.take_episodes()))
        metrics = mean_metrics(own for own, _ in ranks)
        episodes = [episode for _, own in ranks for episode in own]
        if (diagnosis := find_callback(self.trainer, Diagnosis)) is not None:
            diagnosis.note_episodes(episodes)
        ended = self._summarize(episodes)
        self._episode_metrics |= ended
        for optimizer in self.trainer.optimizers:
            metrics |= learning_rates(optimizer)
        return metrics | ended

    def _summarize(self, episodes: list[Episode]) -> dict[str, float]:
        return {f"train/{name}": value for name, value in summarize(episodes, self.model.spaces).items()}

    def _log(self) -> None:
        model = self.model
        stream = self.stream
        position, updates, seconds = self._logged
        if model.updates == updates:
            return
        metrics = self.training_metrics()
        model.check_finite(metrics.get("loss/total", 0.0))
        self._seconds = time.monotonic() - self._started
        metrics["time/seconds"] = self._seconds
        metrics[f"time/{stream.unit}_per_second"] = (stream.position - position) / max(self._seconds - seconds, 1e-9)
        self._logged = (stream.position, model.updates, self._seconds)
        self._last_names = set(metrics)
        self.publish(metrics)

    def _stand_in_for_episodes(self) -> None:
        """Give callbacks a "train/return" at all times: until an episode has ended, that of the running ones."""
        metrics = self._episode_metrics or self._summarize(
            [episode for rank in self.data.world.gather(self.stream.running_episodes()) for episode in rank]
        )
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})


LABELS = {"train/return": "return", "eval/return": "eval", "loss/validation": "validation loss"}


class RunProgressBar(ProgressBar):
    """Shows frames, frames per second, the time left and the bar's metrics. The command uses it by default.

    Lightning's own bars count each epoch's batches.
    """

    compile_safe = True
    every_update = False

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        self._enabled = True

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: object, sep: str = " ", **kwargs: object) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        stream = trainer.datamodule.stream
        self._unit = stream.unit
        self._bar = tqdm(
            total=stream.run.total,
            initial=stream.position,
            unit=f" {stream.unit}",
            unit_scale=True,
            smoothing=0.05,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            dynamic_ncols=True,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        position = trainer.datamodule.stream.position
        if self._enabled and self._bar.update(min(position, self._bar.total or position) - self._bar.n):
            self._show(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._show(trainer)

    def _show(self, trainer: L.Trainer) -> None:
        metrics = trainer.progress_bar_metrics.items()
        shown = {
            LABELS.get(name, name): value if isinstance(value, str) else f"{value:.4g}"
            for name, value in metrics
            if name != self._unit
        }
        self._bar.set_postfix(shown, refresh=False)

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    on_exception = on_train_end
