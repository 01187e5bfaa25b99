"""Making a model's optimiser and its scheduler, so that every trainable weight is in the optimiser once."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning as L
import torch
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR

from lightning_rl.arguments import class_path, to_plain
from lightning_rl.errors import UsageError
from lightning_rl.networks import Target
from lightning_rl.optim.update import ParameterGroups

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm

# The group of the trainable weights that an algorithm's `parameter_groups` leaves out.
OTHER = "other"
FUSING_DEVICES = ("cpu", "cuda")


def complete_groups(model: nn.Module, named: ParameterGroups, lr: float) -> list[dict[str, Any]]:
    """Return torch's parameter groups. A shared weight is in the first that names it, and the rest form one more."""
    seen: set[Tensor] = set()
    groups = []
    for name, (parameters, rate) in (*named.items(), (OTHER, (model.parameters(), lr))):
        own = [weights for weights in dict.fromkeys(parameters) if weights.requires_grad and weights not in seen]
        seen.update(own)
        groups.append({"name": name, "params": own, "lr": rate})
    return groups if groups[-1]["params"] else groups[:-1]


class Optimizers:
    """The choice of optimiser and scheduler. By default they are AdamW and the algorithm's `schedule`."""

    def __init__(
        self, optimizer: partial[Optimizer] | None = None, lr_scheduler: partial[LRScheduler] | None = None
    ) -> None:
        for factory in (optimizer, lr_scheduler):
            if factory is not None and not isinstance(factory.func, type):
                raise UsageError(
                    "use_optimizer reads and saves the arguments, which a function hides. Give a class with its "
                    "arguments, such as functools.partial(torch.optim.SGD, lr=0.1), or override configure_optimizers."
                )
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        self._frozen: dict[str, nn.Parameter] = {}

    def describe(self) -> dict[str, Any]:
        """Return what was chosen, in the form that a config file has."""
        chosen: dict[str, Any] = {"optimizer": self.optimizer, "lr_scheduler": self.lr_scheduler}
        return {
            key: {"class_path": _public_path(factory.func), "init_args": to_plain(factory.keywords)}
            for key, factory in chosen.items()
            if factory is not None
        }

    def make(self, model: "Algorithm", fused: bool) -> Optimizer:
        """Return a model's optimiser. The arguments of a chosen one win over the model's."""
        groups = complete_groups(model, model.parameter_groups(), model.lr)
        trailing = {weights for x in model.modules() if isinstance(x, Target) for weights in x.parameters()}
        self._frozen = {name: x for name, x in model.named_parameters() if not (x.requires_grad or x in trailing)}
        if self.optimizer is None:
            return torch.optim.AdamW(groups, eps=model.adam_eps, weight_decay=model.weight_decay, fused=fused or None)
        groups = [group | {"lr": self.optimizer.keywords.get("lr", group["lr"])} for group in groups]
        return _call(self.optimizer, groups, {"weight_decay": model.weight_decay} if model.weight_decay else {})

    def scheduler(self, optimizer: Optimizer, trainer: L.Trainer) -> LRSchedulerConfigType:
        """Return the chosen scheduler. Torch's cyclic ones step after every update, and others after every epoch."""
        assert self.lr_scheduler is not None
        cls: Any = self.lr_scheduler.func
        known = {}
        if issubclass(cls, OneCycleLR) and not self.lr_scheduler.keywords.keys() & {"epochs", "total_steps"}:
            known["total_steps"] = trainer.estimated_stepping_batches
        scheduler = _call(self.lr_scheduler, optimizer, known)
        interval = "step" if issubclass(cls, OneCycleLR | CyclicLR) else "epoch"
        return {"scheduler": scheduler, "interval": interval, "monitor": getattr(scheduler, "monitor", None)}

    def add_thawed(self, optimizer: Optimizer, lr: float) -> list[str]:
        """Add the weights that were frozen at `make` and no longer are, unless a callback has. Return their names."""
        thawed = {name: weights for name, weights in self._frozen.items() if weights.requires_grad}
        if not thawed:
            return []
        self._frozen = {name: weights for name, weights in self._frozen.items() if name not in thawed}
        held = {weights for group in optimizer.param_groups for weights in group["params"]}
        if names := [name for name, weights in thawed.items() if weights not in held]:
            group = {"name": f"thawed_{len(optimizer.param_groups)}", "lr": lr, "thawed": names}
            optimizer.add_param_group(group | {"params": [thawed[name] for name in names]})
        return names


def _public_path(cls: Any) -> str:
    """Name a class. Torch's optimisers go by their names in `torch.optim`."""
    return f"torch.optim.{cls.__name__}" if cls in vars(torch.optim).values() else class_path(cls)


def _call(factory: partial[Any], first: object, defaults: Mapping[str, object]) -> Any:
    taken = inspect.signature(factory.func).parameters.keys() - factory.keywords.keys()
    try:
        return factory(first, **{name: value for name, value in defaults.items() if name in taken})
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{factory.func.__name__} cannot be made with these arguments: {error}.") from error
