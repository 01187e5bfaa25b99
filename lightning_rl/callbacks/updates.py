"""What happens around each update."""

import time

import lightning as L
from lightning.pytorch.callbacks import WeightAveraging
from tensordict import TensorDict

from lightning_rl import internals
from lightning_rl.callbacks.base import RunCallback, find_callback, the_callback
from lightning_rl.callbacks.metrics import Metrics
from lightning_rl.callbacks.signals import Signals
from lightning_rl.errors import RunError
from lightning_rl.optim.schedules import ProgressLR

# A compiled step makes up to this many updates, since Lightning's step costs as much as one.
MOST_UPDATES_PER_STEP = 64
# The seconds after which such a step lets callbacks, such as the one for `max_time`, have their turn.
LONGEST_STEP = 0.1


class Updates(RunCallback):
    """Sets the learning rates before an update and finishes it afterwards. A compiled step goes on to further ones."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        accumulates, scales_loss = trainer.accumulate_grad_batches > 1, trainer.scaler is not None
        self.model.updater.start(trainer.optimizers[0], trainer.world_size, accumulates, scales_loss)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: TensorDict, batch_idx: int
    ) -> None:
        model, self._step = self.model, trainer.global_step
        if model.updater.compiled is not None and trainer.accumulate_grad_batches > 1:
            model.updater.go_eager("gradients are accumulated")
        names = model.optimizer_choice.add_thawed(trainer.optimizers[0], model.lr)
        if names and trainer.world_size > 1:
            raise RunError(f"{names[0]} was frozen when DDP started, so it cannot be trained. Use one device for this.")
        model.follow_schedule()

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: object, batch: TensorDict, batch_idx: int
    ) -> None:
        self.model.finish_training_step(batch, trainer.global_step > self._step)
        if self.model.updater.compiled is not None:
            self._make_further_updates(trainer)

    def _make_further_updates(self, trainer: L.Trainer) -> None:
        """Update until Lightning must have its turn. New rounds may start, unless it is time to log or evaluate."""
        model, stream, started = self.model, self.stream, time.monotonic()
        signals, metrics = the_callback(trainer, Signals), the_callback(trainer, Metrics)
        for _ in range(self._room(trainer)):
            if signals.received or time.monotonic() - started > LONGEST_STEP:
                return
            if stream.look_ahead() is None and (stream.epoch_over or metrics.due):
                return
            if (batch := stream.advance()) is None:
                return
            stream.take()
            model.follow_schedule()
            model.updater.run(batch)
            internals.count_updates(trainer, 1)
            model.finish_training_step(batch, True)
            if model.updater.compiled is None:
                return

    @staticmethod
    def _room(trainer: L.Trainer) -> int:
        """Return how many more updates may pass before the Trainer, a scheduler or a callback must see the count."""
        configs = trainer.lr_scheduler_configs
        if (
            isinstance(trainer.limit_train_batches, int)
            or isinstance(trainer.val_check_interval, int)
            or any(each.interval == "step" and not isinstance(each.scheduler, ProgressLR) for each in configs)
            or find_callback(trainer, WeightAveraging)
        ):
            return 0
        periods = [*internals.steps_between_saves(trainer), MOST_UPDATES_PER_STEP, trainer.max_steps]
        return min(-trainer.global_step % period for period in periods if period > 0)

    def close(self) -> None:
        self.model.updater.compiled = None
