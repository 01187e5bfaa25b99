"""The classes that `--optimizer` and `--lr_scheduler` take."""

import inspect
import warnings
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from lightning.pytorch.cli import ReduceLROnPlateau
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl.arguments import class_path
from lightning_rl.errors import UsageError


@dataclass(frozen=True)
class Kind:
    """Optimisers or schedulers. The model gives the `first_argument` of each."""

    module: ModuleType
    base: type
    first_argument: str

    @property
    def stock(self) -> dict[str, type]:
        """The classes that go by their bare names. Lightning's `ReduceLROnPlateau` is torch's with a `monitor`."""
        named = {name: getattr(self.module, name) for name in self.module.__all__ if name != self.base.__name__}
        named["ReduceLROnPlateau"] = ReduceLROnPlateau
        return {name: cls for name, cls in named.items() if isinstance(cls, type) and issubclass(cls, self.base)}

    def path(self, cls: type) -> str:
        """Return the import path that a config holds for a class. Torch's go by their public names."""
        is_torchs = getattr(self.module, cls.__name__, None) is cls
        return f"{self.module.__name__}.{cls.__name__}" if is_torchs else class_path(cls)


OPTIMIZER_KINDS = {
    "optimizer": Kind(torch.optim, Optimizer, "params"),
    "lr_scheduler": Kind(torch.optim.lr_scheduler, LRScheduler, "optimizer"),
}


def check_values(optimizer: partial[Optimizer] | None = None, lr_scheduler: partial[LRScheduler] | None = None) -> None:
    """Try torch's classes on one weight, so that a value which they refuse is reported before the run starts."""
    given = {"optimizer": optimizer, "lr_scheduler": lr_scheduler}
    if any(x is not None and x.func not in OPTIMIZER_KINDS[key].stock.values() for key, x in given.items()):
        return  # A class of the user's may need the real networks.
    weights = [torch.zeros(1, 1, requires_grad=True)]
    try:
        trial = (optimizer or torch.optim.AdamW)(weights)
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"optimizer: {error}") from None
    # A list may hold one value for each of the model's parameter groups, which the trial does not have.
    if lr_scheduler is None or any(isinstance(value, list) for value in lr_scheduler.keywords.values()):
        return
    needs_total = "total_steps" in inspect.signature(lr_scheduler.func).parameters
    try:
        with warnings.catch_warnings(action="ignore"):
            lr_scheduler(trial, **{"total_steps": 1000} if needs_total else {})
    except (ValueError, LookupError, ArithmeticError) as error:
        raise UsageError(f"lr_scheduler: {error}") from None
