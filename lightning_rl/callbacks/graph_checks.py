"""When a compiled graph is checked against the eager work."""

import lightning as L

from lightning_rl.callbacks.base import RunCallback
from lightning_rl.graphs.work import doubt_graphs
from lightning_rl.optim import hooks
from lightning_rl.state import State


class GraphChecks(RunCallback):
    """Doubts the graphs wherever a hook may have changed the model. The check comes later, so after all those hooks."""

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._after_each_step = bool(hooks.at_every_update(pl_module))
        doubt_graphs()

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        if self._after_each_step:  # Only a federation, whose step is a round, then still has graphs.
            doubt_graphs()

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        doubt_graphs()

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        doubt_graphs()
