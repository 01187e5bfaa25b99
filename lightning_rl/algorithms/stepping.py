"""How Lightning turns `loss` into updates: one optimiser with groups, automatic optimisation, eager or compiled."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch.utilities import GradClipAlgorithmType
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl import internals
from lightning_rl.algorithms.module import RLModule
from lightning_rl.callbacks.driver import Driver, driver_of
from lightning_rl.data.learner import Run
from lightning_rl.networks.modes import full_precision
from lightning_rl.optim import compiled
from lightning_rl.optim.adam import CpuAdamW
from lightning_rl.optim.clipping import clip
from lightning_rl.optim.metrics import GRAD_NORM, Tally
from lightning_rl.optim.schedules import ProgressLR, Schedule

# A compiled training_step makes up to this many updates, since Lightning's step costs as much as one.
MOST_UPDATES_PER_STEP = 64

# Never modules or tensors. Module.__setattr__ would spend a twentieth of a small update on finding that out.
SET_AT_EVERY_STEP = frozenset({"_current_fx_name", "recorded", "frames", "updates"})

ParameterGroups = dict[str, tuple[Iterable[nn.Parameter], float]]


class SteppingModule(RLModule):
    """The optimisation half of `Algorithm`.

    Attributes:
        recorded: What the last call of `loss` recorded.
        resting: The parameter groups that sit the coming update out. Adam leaves them, and its own state, alone.
    """

    adam_eps = 1e-8

    def __init__(self, schedule: Schedule, max_grad_norm: float | None, weight_decay: float, compile: bool) -> None:
        super().__init__()
        self.schedule, self.max_grad_norm, self.weight_decay = schedule, max_grad_norm, weight_decay
        self.wants_compile = compile
        self.run = Run()
        self.recorded: dict[str, Tensor] = {}
        self.tally = Tally()
        self._compiled: compiled.CompiledUpdate | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SET_AT_EVERY_STEP:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def loss(self, batch: TensorDict) -> Tensor:
        """Return one number to minimise. It depends only on the batch and the model's tensors, and needs no Trainer."""
        raise NotImplementedError

    def parameter_groups(self) -> ParameterGroups:
        """Return each group's parameters and learning rate. A group is clipped on its own."""
        raise NotImplementedError

    @property
    def resting(self) -> tuple[str, ...]:
        return ()

    def after_batch(self, batch: TensorDict) -> None:
        """Use what `loss` recorded for `batch`."""

    def after_update(self) -> None:
        """React to a step of the optimiser, which `updates` already counts."""

    def finish_batch(self, batch: TensorDict, updated: bool = True) -> None:
        """Do what follows training on a batch. `updated` is false while gradients are being accumulated."""
        self.tally.add(self.recorded)
        self.after_batch(batch)
        if updated:
            self.updates += 1
            self.after_update()

    def make_optimizer(self, fused: bool = True) -> Optimizer:
        """Return AdamW over `parameter_groups`. With no weight decay it is Adam."""
        groups = [
            {"name": name, "params": [weights for weights in parameters if weights.requires_grad], "lr": lr}
            for name, (parameters, lr) in self.parameter_groups().items()
        ]
        fused = fused and self.device.type in ("cpu", "cuda")
        adam = CpuAdamW if fused and self.device.type == "cpu" else torch.optim.AdamW
        return adam(groups, eps=self.adam_eps, weight_decay=self.weight_decay, fused=fused)

    def clipping(self) -> tuple[float | None, bool]:
        """Return the clipping limit and whether it applies to each value. The Trainer's setting wins if it has one."""
        trainer = self._trainer
        if trainer is None or trainer.gradient_clip_val is None:
            return self.max_grad_norm, False
        return trainer.gradient_clip_val, trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE

    def clip_groups(self, optimizer: Optimizer, check: bool = True) -> None:
        """Clip each group's gradients, record their norms, and drop those of resting groups."""
        resting, clipping = self.resting, self.clipping()
        for number, group in enumerate(optimizer.param_groups):
            name = group.get("name", str(number))
            if name in resting:
                for weights in group["params"]:
                    weights.grad = None  # Adam would move on a zero gradient.
            elif gradients := [weights.grad for weights in group["params"] if weights.grad is not None]:
                norm = self.recorded[GRAD_NORM + name] = clip(gradients, *clipping)
                if check and norm.is_cpu:  # Elsewhere this would stall the device, so it waits for the next log.
                    self.check_finite(norm.item())

    def configure_callbacks(self) -> list[Any]:
        if self.trainer.state.fn == "fit":
            Driver(self.trainer, self)  # It places itself among the Trainer's callbacks.
        return []

    def configure_optimizers(self) -> Any:
        # A fused optimiser unscales 16-bit gradients inside its step, too late for clipping.
        optimizer = self.make_optimizer(fused=not internals.scales_loss(self.trainer))
        scheduler = ProgressLR(optimizer, lambda: self.schedule(self.run.progress))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def follow_schedule(self) -> None:
        """Bring the learning rates up to date, as a new rollout moves the run on between two steps."""
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ProgressLR):
                config.scheduler.step()

    def on_train_start(self) -> None:
        self._compiled = None
        if self.wants_compile and (reason := compiled.obstacle(self.trainer)):
            compiled.say_eager(reason)
        elif self.wants_compile:
            self._compiled = compiled.CompiledUpdate(self, self.trainer.optimizers[0])

    def on_train_end(self) -> None:
        self._compiled = None

    def training_step(self, batch: TensorDict) -> Tensor:
        self.recorded = {}
        if self._compiled is not None:
            try:
                return self._compiled_steps(self._compiled, batch)
            except compiled.NotCompilableError as reason:
                compiled.say_eager(str(reason))
                self._compiled, self.recorded = None, {}
        loss = self.loss(batch)
        self.recorded["loss/total"] = loss.detach()
        if self.resting and self.run.world.size > 1:  # DDP waits for a gradient of every parameter.
            groups = self.trainer.optimizers[0].param_groups
            loss = loss + 0 * sum(
                w.sum() for group in groups if group.get("name") in self.resting for w in group["params"]
            )
        return loss

    def _compiled_steps(self, update: compiled.CompiledUpdate, batch: TensorDict) -> Tensor:
        """Make as many updates as may pass before Lightning's turn, and return the last loss."""
        trainer, driver, before = self.trainer, driver_of(self.trainer), self.updates
        room = self._updates_allowed(trainer)
        try:
            with full_precision(self.device):  # The graph holds its own casts.
                self.recorded = update(batch)
                started = time.monotonic()
                while True:
                    loss = self.recorded["loss/total"]
                    self.finish_batch(batch)
                    following = driver.batch_within_step(started) if self.updates - before < room else None
                    if following is None or (run_graph := update.ready_for(following)) is None:
                        break
                    batch = following
                    driver.stream.take()
                    self.follow_schedule()
                    self.recorded = run_graph()
        finally:  # A run whose actor process dies is saved with the right count.
            internals.count_updates(trainer, self.updates - before)
        internals.count_updates(trainer, -1)  # Lightning counts one itself.
        return loss

    @staticmethod
    def _updates_allowed(trainer: Any) -> int:
        """Return how many updates may pass before the Trainer or a checkpoint callback must see the step count."""
        if isinstance(trainer.limit_train_batches, int) or isinstance(getattr(trainer, "val_check_interval", 1.0), int):
            return 1
        periods = [getattr(each, "_every_n_train_steps", 0) for each in trainer.checkpoint_callbacks]
        periods += [MOST_UPDATES_PER_STEP, trainer.max_steps]
        return min(period - trainer.global_step % period for period in periods if period > 0)

    def finish_training_step(self, batch: TensorDict, updated: bool) -> None:
        """Finish the batch of an eager step. A compiled step has finished its own."""
        if self._compiled is None:
            self.finish_batch(batch, updated)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._compiled is None:
            super().backward(loss, *args, **kwargs)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        closure: Callable[[], Any] = optimizer_closure
        if self._compiled is None:
            optimizer.step(closure=closure)
            return
        closure()
        if self._compiled is None:  # Compiling failed inside the closure, which then made eager gradients.
            optimizer.step()

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:  # `zero_grad` also opens a profiler scope at every call.
            for weights in group["params"]:
                weights.grad = None

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self.clip_groups(optimizer, check=not internals.scales_loss(self.trainer))
