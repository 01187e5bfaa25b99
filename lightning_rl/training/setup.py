"""Getting a Trainer ready for an algorithm, and the model ready for its data."""

import os
from collections.abc import Callable, Sequence

import lightning as L
import torch
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.compile import to_uncompiled
from torch import nn

from lightning_rl import internals
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.errors import UsageError
from lightning_rl.networks import Target
from lightning_rl.networks.modes import is_frozen
from lightning_rl.training.callback import Model, RunCallback, RunCallbacks, find_callback
from lightning_rl.training.files import RunCheckpoint, is_default, take_over_files

# Below this many weights, and without convolutions, a second thread costs more than it gives.
SMALL_MODEL = 500_000


def attach(trainer: L.Trainer, model: L.LightningModule, ours: Callable[[], Sequence[RunCallback]]) -> None:
    """Check the Trainer, and give it the checkpoint plugin and, for `fit`, the run's callbacks before the user's."""
    _check_strategy(trainer, model)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        owner = getattr(getattr(callback, "record", model.record), "__self__", None)
        if isinstance(owner, L.LightningModule):  # So the callback has no `record` of its own.
            callback.record = model.record  # As Lightning gives each callback the model's `log`.
    take_over_files(trainer)
    if trainer.state.fn == "fit":
        _check_settings(trainer)
        internals.plan_limits(trainer)
        internals.set_callbacks(trainer, [RunCallbacks(ours())], _users_callbacks(trainer, model))


def _check_strategy(trainer: L.Trainer, model: L.LightningModule) -> None:
    if internals.is_torch_compiled(model):
        to_uncompiled(model)  # Lightning has changed the model itself, so the advice would not work otherwise.
        raise UsageError(
            f"torch.compile cannot wrap {type(model).__name__}. Pass the model itself, made with compile=True."
        )
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy):
        raise UsageError(
            f"{type(trainer.strategy).__name__} divides the weights among the ranks, but each rank acts with all of "
            "them. Use strategy='ddp'."
        )


def _check_settings(trainer: L.Trainer) -> None:
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise UsageError(f"precision={trainer.precision!r} is not supported. Use 32, 'bf16-mixed' or '16-mixed'.")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise UsageError(
            "overfit_batches cannot repeat batches, since each is made from new experience. Leave it out. For a short "
            "trial, use fast_dev_run or max_steps."
        )
    for name in ("val_check_interval", "limit_train_batches"):
        if isinstance(share := getattr(trainer, name, None), float) and 0 < share < 1:
            raise UsageError(f"{name} cannot be a share of an epoch. Give a number of batches, or a shorter epoch.")
    if find_callback(trainer, BatchSizeFinder):
        raise UsageError("BatchSizeFinder would change what is learned. Remove it, and set the model's batch_size.")


def choose_monitor(trainer: L.Trainer, model: L.LightningModule, data: ExperienceDataModule) -> tuple[str, str] | None:
    """Return the metric that picks the best checkpoint and its mode, or None if nothing measures the policy."""
    if data.evaluator.maker is None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if monitor := getattr(callback, "picks_best", None):
                return monitor
        if model.off_policy or model.data_module == "RolloutDataModule":  # Their losses say nothing of the policy.
            return None
    return data.monitor


def _users_callbacks(trainer: L.Trainer, model: L.LightningModule) -> Sequence[L.Callback]:
    """Return the callbacks that stay, and a `RunCheckpoint` in place of the Trainer's own `ModelCheckpoint`."""
    given: list[L.Callback] = trainer.callbacks  # type: ignore[attr-defined]
    kept = [each for each in given if not (isinstance(each, RunCallbacks | RunCheckpoint) or is_default(each))]
    monitor, mode = choose_monitor(trainer, model, trainer.datamodule) or (None, "max")  # type: ignore[attr-defined]
    return [*kept, RunCheckpoint(trainer, monitor, mode)] if trainer.checkpoint_callbacks else kept


def enter_training_mode(model: nn.Module) -> None:
    """Leave each layer in the mode that the user chose, except that a frozen one stops gathering statistics."""
    if not model.training:
        model.train()
    for module in filter(is_frozen, model.modules()):
        for layer in module.modules():
            if getattr(layer, "track_running_stats", False):
                layer.eval()
    for module in model.modules():
        if isinstance(module, Target):
            module.match_source()
            module.train()  # It leaves this mode whenever it runs, and Lightning warns of layers that start outside it.


class Setup(RunCallback):
    """Builds the networks before other callbacks look at them, and gives a small model one thread."""

    def __init__(self, trainer: L.Trainer, model: Model) -> None:
        super().__init__(trainer, model)
        self._threads = torch.get_num_threads()

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if self.fitting:
            self.model.build_for(self.data, stage)
            enter_training_mode(pl_module)

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        enter_training_mode(pl_module)  # Other callbacks may have frozen or pruned layers by now.
        small = sum(weights.numel() for weights in pl_module.parameters() if weights.requires_grad) < SMALL_MODEL
        convolves = any(isinstance(module, nn.Conv2d) for module in pl_module.modules())
        if small and not convolves and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)

    def close(self) -> None:
        if self.fitting:
            torch.set_num_threads(self._threads)
