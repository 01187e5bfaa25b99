"""What happens around each of Lightning's steps, and where its epochs end."""

import math
import time
from contextlib import ExitStack

import lightning as L
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_rl import internals
from lightning_rl.compile.graph import doubt_graphs
from lightning_rl.compile.update import CompiledUpdate
from lightning_rl.data.base import limits_of
from lightning_rl.errors import RunError
from lightning_rl.state import State
from lightning_rl.training import hooks
from lightning_rl.training.callback import Model, RunCallback, find_callback, the_callback
from lightning_rl.training.logging import Logging
from lightning_rl.training.loop import Plan
from lightning_rl.training.optimizers import ProgressLR
from lightning_rl.training.signals import Signals

# A compiled step makes up to this many updates, since Lightning's step costs as much as several.
MOST_UPDATES_PER_STEP = 1024
# The seconds after which such a step lets callbacks, such as the one for `max_time`, have their turn.
LONGEST_STEP = 0.1


class Updates(RunCallback):
    """Sets the learning rates before an update and finishes it afterwards. A compiled step goes on to further ones."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if verdict := self.model.compiled_parts.verdict:
            rank_zero_info(verdict)
        self._start(trainer)
        ddp = trainer.strategy.model
        if isinstance(ddp, DistributedDataParallel) and _keeps_buffers_equal(pl_module):
            ddp.broadcast_buffers = False

    def _start(self, trainer: L.Trainer) -> None:
        updater = self.model.updater
        updater.start(trainer.optimizers[0], trainer.world_size, trainer.accumulate_grad_batches > 1, trainer.scaler)
        self._callbacks = list(self.trainer.callbacks)
        watching = hooks.watching(trainer.lightning_module, (*hooks.BATCH_HOOKS, *hooks.GRADIENT_HOOKS))
        self._goes_on = updater.compiled is not None and not watching

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: TensorDict, batch_idx: int
    ) -> None:
        self._step = trainer.global_step
        updater = self.model.updater
        optimizer = trainer.optimizers[0]
        begins_to_accumulate = trainer.accumulate_grad_batches > 1 and isinstance(updater.compiled, CompiledUpdate)
        if begins_to_accumulate or optimizer is not updater.optimizer or self.trainer.callbacks != self._callbacks:
            self._start(trainer)
        thawed = self.model.optimizer_choice.add_thawed(optimizer, self.model.lr)
        if thawed and trainer.world_size > 1:
            raise RunError(
                f"{thawed[0]} was frozen when DDP started, so it cannot be trained. Use one device for this."
            )
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._schedules = [each for each in schedulers if isinstance(each, ProgressLR)]
        self._follow_schedule()

    def _follow_schedule(self) -> None:
        """Bring the learning rates up to date, as a new rollout moves the run on between two steps."""
        for schedule in self._schedules:
            schedule.step()

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: L.LightningModule, optimizer: Optimizer) -> None:
        # Lightning leaves a fused optimiser to unscale 16-bit gradients inside its step, too late for clipping. An
        # unfused one would make the host wait to learn whether they overflowed.
        if trainer.scaler is not None and pl_module.automatic_optimization and optimizer.defaults.get("fused"):
            trainer.scaler.unscale_(optimizer)

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: object, batch: TensorDict, batch_idx: int
    ) -> None:
        self.model.updater.finish(batch, trainer.global_step > self._step)
        if self._goes_on and (room := self._room(trainer)):
            self._goes_on = not self.data.world.total(self.model.updater.compiled is None)
            if self._goes_on:
                with internals.outside_hooks(pl_module):
                    self._make_further_updates(trainer, room)
        self.model.updater.release_recorded()

    def _make_further_updates(self, trainer: L.Trainer, room: int) -> None:
        """Update until Lightning must have its turn. New rounds may start, unless it is time to log or evaluate."""
        model = self.model
        loop = model.loop
        signals = the_callback(trainer, Signals)
        logging = the_callback(trainer, Logging)
        scaler = trainer.scaler
        forward = trainer.strategy.training_step
        deadline = time.monotonic() + LONGEST_STEP

        def must_pause() -> bool:
            early = signals.received or time.monotonic() > deadline or model.updater.compiled is None
            if early and trainer.world_size == 1:  # Ranks must all make the same number of updates.
                return True
            return loop.look_ahead() is None and (loop.epoch_over or logging.due)

        trainer.optimizers[0].zero_grad()
        if must_pause():
            return
        for made, drawn in enumerate(loop, 1):
            self._follow_schedule()
            model.updater.run(drawn, scaler=scaler, forward=forward)
            internals.count_updates(trainer, 1)
            if made == room or must_pause():
                return

    @staticmethod
    def _room(trainer: L.Trainer) -> int:
        """Return how many more updates may pass before the Trainer, a scheduler or a callback must see the count."""
        configs = trainer.lr_scheduler_configs
        if (
            trainer.accumulate_grad_batches > 1
            or isinstance(trainer.limit_train_batches, int)
            or isinstance(getattr(trainer, "val_check_interval", None), int)  # An interval in time leaves it unset.
            or any(each.interval == "step" and not isinstance(each.scheduler, ProgressLR) for each in configs)
            or find_callback(trainer, WeightAveraging)
        ):
            return 0
        periods = [*internals.steps_between_saves(trainer), MOST_UPDATES_PER_STEP, trainer.max_steps]
        return min(-trainer.global_step % period for period in periods if period > 0)

    def close(self) -> None:
        self.model.updater.stop()


def _keeps_buffers_equal(model: nn.Module) -> bool:
    """Whether every layer names all its buffers as `synced_buffers`, so that DDP need not send rank 0's."""
    return all(
        name in getattr(layer, "synced_buffers", ())
        for layer in model.modules()
        for name, _ in layer.named_buffers(recurse=False)
    )


class Epochs(RunCallback):
    """Tells Lightning how long the run is likely to be, and then where each epoch really ends."""

    def __init__(self, trainer: L.Trainer, model: Model) -> None:
        super().__init__(trainer, model)
        self._plan: Plan | None = None
        self._ending = ExitStack()
        self._clock = internals.ValidationClock(trainer)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if self.fitting and (plan := self.model.plan(self.data, limits_of(trainer))) is not None:
            self._plan = plan
            self._planned_accumulation = trainer.accumulate_grad_batches
            internals.plan_limits(trainer, plan.epochs, plan.updates)

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._check_plan(trainer.current_epoch)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        internals.expect_batches(trainer, math.inf if self._plan is None else self._plan.longest_epoch)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._step = trainer.global_step
        if self._plan and trainer.accumulate_grad_batches != self._planned_accumulation:
            self._drop_plan()
        # Lightning must know of a last batch in time to step on it.
        if trainer.accumulate_grad_batches > 1 and pl_module.automatic_optimization:
            self.model.loop.look_ahead()
            if self.model.loop.epoch_over:
                internals.mark_last_batch(trainer)

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        self._clock.agree()
        loop = self.model.loop
        loop.look_ahead()
        epoch_over = loop.epoch_over
        last_epoch = False
        if epoch_over:
            internals.mark_last_batch(trainer, step_schedulers=True)
            loop.end_epoch()
            last_epoch = loop.stream.finished or trainer.current_epoch + 1 == limits_of(trainer).max_epochs
        last_step = 0 <= trainer.max_steps <= trainer.global_step and limits_of(trainer).max_steps is not None
        if last_epoch or last_step:
            self._end_run()
        elif epoch_over:
            self._check_plan(trainer.current_epoch)
        else:
            further = max(0, trainer.global_step - self._step - 1)  # The updates that shared a compiled step.
            internals.count_batches(trainer, further)
            self._check_plan(trainer.current_epoch, batch_idx + 1 + further)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.stream.finished and self.model.loop.between_rounds:
            self._end_run()
        elif not trainer.should_stop:
            self._check_plan(trainer.current_epoch + 1)

    def _check_plan(self, epochs: int, batches: int = 0) -> None:
        """Give the plan up if a run that goes on has reached one of its figures, as after a change of settings."""
        plan = self._plan
        trainer = self.trainer
        if plan and (epochs >= plan.epochs or trainer.global_step >= plan.updates or batches >= plan.longest_epoch):
            self._drop_plan()

    def _drop_plan(self) -> None:
        self._plan = None
        internals.plan_limits(self.trainer)
        internals.expect_batches(self.trainer, math.inf)

    def _end_run(self) -> None:
        internals.mark_last_batch(self.trainer)
        self._ending.enter_context(internals.ending_run(self.trainer))

    def close(self) -> None:
        self._ending.close()


class GraphChecks(RunCallback):
    """Doubts the graphs wherever a hook may have changed the model. The check comes later, so after all those hooks."""

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._callbacks: list[L.Callback] = []
        doubt_graphs()

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: object, **__: object) -> None:
        if self.trainer.callbacks != self._callbacks:
            self._callbacks = list(self.trainer.callbacks)
            self._after_each_step = bool(hooks.unsafe_at_every_update(pl_module))
        if self._after_each_step:  # The graphs that are then still in use act, or are those of a federation's clients.
            doubt_graphs()

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        doubt_graphs()

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        doubt_graphs()
