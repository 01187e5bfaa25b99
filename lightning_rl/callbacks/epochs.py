"""Ending Lightning's epochs, and the run, where the stream says."""

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING

import lightning as L

from lightning_rl import internals
from lightning_rl.callbacks.base import RunCallback
from lightning_rl.data.base import limits_of
from lightning_rl.data.plan import Plan

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm


class Epochs(RunCallback):
    """Tells Lightning how long the run is likely to be, and then where each epoch really ends."""

    def __init__(self, trainer: L.Trainer, model: "Algorithm") -> None:
        super().__init__(trainer, model)
        self._plan: Plan | None = None
        self._ending = ExitStack()
        self._clock = internals.ValidationClock(trainer)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if self.fitting and (plan := self.data.plan(self.model, limits_of(trainer))) is not None:
            self._plan, self._planned_accumulation = plan, trainer.accumulate_grad_batches
            internals.plan_limits(trainer, plan.epochs, plan.updates)

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._check_plan(trainer.current_epoch)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        internals.expect_batches(trainer, math.inf if self._plan is None else self._plan.longest_epoch)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._plan and trainer.accumulate_grad_batches != self._planned_accumulation:
            self._drop_plan()
        # Lightning must know of a last batch in time to step on it.
        if trainer.accumulate_grad_batches > 1 and pl_module.automatic_optimization:
            self.stream.look_ahead()
            if self.stream.epoch_over:
                internals.mark_last_batch(trainer)

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        self._clock.agree()
        stream, limits = self.stream, limits_of(trainer)
        stream.look_ahead()
        if epoch_over := stream.epoch_over:
            internals.mark_last_batch(trainer, step_schedulers=True)
            stream.end_epoch()
        last_epoch = stream.finished or trainer.current_epoch + 1 == limits.max_epochs
        if (epoch_over and last_epoch) or trainer.global_step >= (limits.max_steps or math.inf):
            self._end_run()
        else:
            self._check_plan(trainer.current_epoch, 0 if epoch_over else batch_idx + 1)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self.stream.finished and self.stream.between_rounds:
            self._end_run()
        elif not trainer.should_stop:
            self._check_plan(trainer.current_epoch + 1)

    def _check_plan(self, epochs: int, batches: int = 0) -> None:
        """Give the plan up if a run that goes on has reached one of its figures, as after a change of settings."""
        plan, trainer = self._plan, self.trainer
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
