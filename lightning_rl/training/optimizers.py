"""A model's optimiser, with every trainable weight in it once, and the schedule of its rates."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import lightning as L
import torch
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR

from lightning_rl.arguments import class_path, to_plain
from lightning_rl.checkpoints.format import OTHER
from lightning_rl.errors import UsageError, check_choice, check_number
from lightning_rl.networks import Target
from lightning_rl.state import State
from lightning_rl.training.update import ParameterGroups

ScheduleName = Literal["constant", "linear", "cosine", "step"]


@dataclass(frozen=True)
class Schedule:
    """The share of the learning rate in use at each point of a run. `Algorithm` explains the fields."""

    name: ScheduleName
    warmup: float
    milestones: Sequence[float]
    factor: float

    def __post_init__(self) -> None:
        check_choice("schedule", self.name, ("constant", "linear", "cosine", "step"))
        check_number("warmup, a share of the run,", self.warmup, 0, 0.99)
        check_number("lr_factor", self.factor, 0, 1)
        for milestone in self.milestones:
            check_number("Each of lr_milestones, a share of the run,", milestone, 0, 1)

    def __call__(self, progress: float) -> float:
        if progress < self.warmup:
            return progress / self.warmup
        if self.name == "step":
            return self.factor ** sum(progress >= milestone for milestone in self.milestones)
        decayed = (progress - self.warmup) / (1 - self.warmup)
        if self.name == "cosine":
            return (1 + math.cos(math.pi * decayed)) / 2
        return 1 - decayed if self.name == "linear" else 1.0


class ProgressLR(LRScheduler):
    """Sets each group's rate from the run's progress. It keeps no count of its own, so a resume cannot restart it.

    A rate that a callback sets is kept, and is scheduled from there on. So is that of a group that is added later.
    """

    def __init__(self, optimizer: Optimizer, share: Callable[[], float]) -> None:
        self.share = share
        self._peaks: list[float] = []
        self._rates: list[float] = []
        self._share = 1.0
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        groups = self.optimizer.param_groups
        share = self.share()
        if share == self._share and [group["lr"] for group in groups] == self._rates:
            return
        self._peaks += [group["lr"] for group in groups[len(self._peaks) :]]
        for number, (group, rate) in enumerate(zip(groups, self._rates, strict=False)):
            if group["lr"] != rate:
                self._peaks[number] = group["lr"] / (self._share or 1.0)
        self._rates = [peak * share for peak in self._peaks]
        self._share = share
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate

    def get_last_lr(self) -> list[float | Tensor]:
        return list(self._rates)

    def state_dict(self) -> State:
        return {"base_lrs": list(self.base_lrs), "peaks": list(self._peaks)}

    def load_state_dict(self, state_dict: State) -> None:
        """Go on with the saved rates, unless this run was given others than that one."""
        if state_dict.get("base_lrs") == self.base_lrs:
            self._peaks = list(state_dict["peaks"])
        self._rates = []
        self.step()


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

    def make(
        self, model: nn.Module, named: ParameterGroups, lr: float, weight_decay: float, eps: float, fused: bool
    ) -> Optimizer:
        """Return the optimiser of a model, given its own settings. The arguments of a chosen one win over those."""
        groups = complete_groups(model, named, lr)
        trailing = {weights for x in model.modules() if isinstance(x, Target) for weights in x.parameters()}
        self._frozen = {name: x for name, x in model.named_parameters() if not (x.requires_grad or x in trailing)}
        if self.optimizer is None:
            return torch.optim.AdamW(groups, eps=eps, weight_decay=weight_decay, fused=fused or None)
        groups = [group | {"lr": self.optimizer.keywords.get("lr", group["lr"])} for group in groups]
        return _call(self.optimizer, groups, {"weight_decay": weight_decay} if weight_decay else {})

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
