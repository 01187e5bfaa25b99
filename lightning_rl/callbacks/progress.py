"""A progress bar over the whole run."""

import sys
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

LABELS = {"train/return": "return", "eval/return": "eval", "loss/validation": "validation loss"}


class RunProgressBar(ProgressBar):
    """Shows frames, frames per second, the time left and the bar's metrics. The command uses it by default.

    Lightning's own bars count each epoch's batches.
    """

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
