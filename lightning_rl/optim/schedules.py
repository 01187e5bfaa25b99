"""Learning-rate schedules over a run's progress."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl.errors import check_choice, check_number
from lightning_rl.state import State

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
        groups, share = self.optimizer.param_groups, self.share()
        self._peaks += [group["lr"] for group in groups[len(self._peaks) :]]
        for number, (group, rate) in enumerate(zip(groups, self._rates, strict=False)):
            if group["lr"] != rate:
                self._peaks[number] = group["lr"] / (self._share or 1.0)
        self._rates, self._share = [peak * share for peak in self._peaks], share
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
