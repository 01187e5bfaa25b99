"""Which hooks of a user's could see, or spoil, what a compiled run leaves out."""

from collections.abc import Iterable, Sequence
from typing import Any

import lightning as L

from lightning_rl import internals

# Lightning calls these for each batch, so a step that makes many updates would pass them by.
BATCH_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "lr_scheduler_step"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)
# These also come between the loss and the optimiser's step, so a graph of the whole update would pass them by.
GRADIENT_HOOKS = (
    *("training_step", "on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward"),
    *("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
)
# An algorithm's own hooks, which are called in any case.
UPDATE_HOOKS = ("after_batch", "after_update", "finish_batch", "finish_training_step", "move_targets")
ROLLOUT_HOOKS = ("before_rollout", "prepare", "observe")
# The hooks in these packages change no more than the values of tensors, between two epochs aside.
_KNOWN = ("lightning.", "lightning_rl.")


def overridden(owners: Iterable[object], hooks: Sequence[str]) -> list[str]:
    """Name each of the owners' hooks whose effect is not known."""
    return [
        f"{type(owner).__name__}.{hook}"
        for owner in owners
        for hook in hooks
        if not (getattr(getattr(owner, hook, overridden), "__module__", None) or "").startswith(_KNOWN)
    ]


def undeclared(owners: Iterable[object], hooks: Sequence[str]) -> list[str]:
    """Name those of them that may change the work of a graph, since their owner does not set `compile_safe`."""
    return overridden((owner for owner in owners if not getattr(owner, "compile_safe", False)), hooks)


def called_by_trainer(model: L.LightningModule) -> list[object]:
    """Return all whose hooks Lightning calls around the model's batches. For a federation's client there are none."""
    trainer: Any = internals.trainer_of(model)
    if trainer is None or trainer.lightning_module is not model:
        return []
    return [model, trainer.datamodule, *trainer.callbacks]


def at_every_update(model: L.LightningModule) -> list[str]:
    """Name the hooks that may change the work between any two updates. Checking so often costs more than eager work."""
    own = (*UPDATE_HOOKS, *ROLLOUT_HOOKS) if model.off_policy else UPDATE_HOOKS
    return undeclared([model], own) + undeclared(called_by_trainer(model), (*BATCH_HOOKS, *GRADIENT_HOOKS))
