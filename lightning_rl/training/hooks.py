"""Which overridden hooks could see, or spoil, what a compiled run leaves out.

A class answers for the hooks in its own body and in its bases, but not for those that a subclass overrides:

    compile_safe = True     They change nothing but tensors, and those in place.
    every_update = False    Those around a batch need not run for each update.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import lightning as L
from lightning.pytorch import callbacks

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
UPDATE_HOOKS = ("after_batch", "after_update", "finish_batch", "move_targets")
STORING_HOOKS = ("store", "prepare", "observe", "update_statistics")
ROLLOUT_HOOKS = ("before_rollout", *STORING_HOOKS, "batches", "draws", "amend")
# Lightning's classes cannot declare anything. All of these would declare both.
_STOCK = {getattr(callbacks, name) for name in callbacks.__all__} - {callbacks.LambdaCallback}


def unsafe(owners: Iterable[object], hooks: Sequence[str]) -> list[str]:
    """Name each of the owners' hooks that may change the work of a graph."""
    return _undeclared(owners, hooks, "compile_safe", True)


def watching(model: L.LightningModule, hooks: Sequence[str]) -> list[str]:
    """Name those of Lightning's hooks that have to run for each of the model's updates."""
    return _undeclared(_called_by_trainer(model), hooks, "every_update", False)


def unsafe_at_every_update(model: L.LightningModule) -> list[str]:
    """Name the hooks that may change the work between any two updates. Checking so often costs more than eager work."""
    own = (*UPDATE_HOOKS, *ROLLOUT_HOOKS) if model.off_policy else UPDATE_HOOKS
    return unsafe([model], own) + unsafe(_called_by_trainer(model), (*BATCH_HOOKS, *GRADIENT_HOOKS))


def advice(hook: str) -> str:
    """Say why such a hook keeps a run eager, and what would let it compile."""
    return (
        f"{hook} may change the model at any update. If it changes nothing but tensors, and those in place, set "
        "compile_safe = True in its class"
    )


def overrides(model: object, base: type, hooks: Iterable[str]) -> bool:
    """Whether a model has other code than `base` has for any of these."""
    return any(hook in vars(model) or getattr(type(model), hook) is not getattr(base, hook) for hook in hooks)


def _called_by_trainer(model: L.LightningModule) -> list[object]:
    """Return all whose hooks Lightning calls around the model's batches. For a federation's client there are none."""
    trainer: Any = internals.trainer_of(model)
    if trainer is None or trainer.lightning_module is not model:
        return []
    return [model, trainer.datamodule, *trainer.callbacks]


def _undeclared(owners: Iterable[object], hooks: Sequence[str], flag: str, value: bool) -> list[str]:
    return [
        f"{type(owner).__name__}.{hook}"
        for owner in owners
        for hook in hooks
        if not _is_covered(owner, hook, flag, value)
    ]


def _is_covered(owner: object, hook: str, flag: str, value: bool) -> bool:
    """Go from the instance up through its classes, and see whether the declaration comes no later than the hook."""
    if isinstance(owner, callbacks.LambdaCallback) and hasattr(owner, flag):  # Its hooks are its arguments.
        return getattr(owner, flag) == value
    for holder in (owner, *type(owner).__mro__):
        if flag in vars(holder):
            return vars(holder)[flag] == value
        if isinstance(holder, type) and holder in _STOCK:
            return True
        if hook in vars(holder):
            return False
    return True
