"""The update: loss, gradients, clipping, the optimiser's step, and what follows it."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl.networks.modes import TRACING, full_precision
from lightning_rl.optim.clipping import clip
from lightning_rl.optim.compiled import CompiledUpdate, NotCompilableError
from lightning_rl.optim.metrics import GRAD_NORM
from lightning_rl.state import State

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm

ParameterGroups = dict[str, tuple[Iterable[nn.Parameter], float]]


class Update:
    """The steps of an update, each defined once.

    Lightning calls them one by one from its hooks. A federation's client calls `run`, which strings them together,
    and `compile=True` traces `run` into a graph.

    Attributes:
        compiled: The compiled update, while it is in use.
    """

    optimizer: Optimizer

    def __init__(self, model: "Algorithm") -> None:
        self.model = model
        self.compiled: CompiledUpdate | None = None
        self._ranks = 1

    def __getstate__(self) -> State:
        """Leave the run in progress out of a copy of the model."""
        return vars(Update(self.model))

    def start(self, optimizer: Optimizer, ranks: int = 1, accumulates: bool = False, scales_loss: bool = False) -> None:
        """Begin a run with this optimiser, and with a compiled update if that is wanted and can work."""
        self.optimizer, self._ranks, self.compiled = optimizer, ranks, None
        if not self.model.wants_compile:
            return
        obstacles = {
            "it runs on several devices": ranks > 1,
            "gradients are accumulated": accumulates,
            "16-mixed precision scales the loss": scales_loss,
            "the optimiser is not AdamW": type(optimizer) is not torch.optim.AdamW,
        }
        if reason := next((reason for reason, applies in obstacles.items() if applies), None):
            self.go_eager(reason)
        else:
            self.compiled = CompiledUpdate(self.model, optimizer, partial(self.run_eagerly, step=True))

    def go_eager(self, reason: str) -> None:
        """Stop compiling, and tell the user why."""
        self.compiled = None
        warnings.warn(f"compile=True is ignored and the run goes on eagerly, because {reason}.", stacklevel=1)

    def loss(self, batch: TensorDict) -> Tensor:
        """Return the batch's loss, and leave what it recorded in `model.recorded`."""
        model = self.model
        model.recorded = {}
        loss = model.loss(batch)
        model.recorded["loss/total"] = loss.detach()
        if self._ranks > 1 and model.resting:  # DDP waits for a gradient of every parameter.
            groups = [group for group in self.optimizer.param_groups if group.get("name") in model.resting]
            loss = loss + 0 * sum(weights.sum() for group in groups for weights in group["params"])
        return loss

    def clip(self, optimizer: Optimizer, check: bool) -> None:
        """Clip each group's gradients, record their norms, and drop those of resting groups.

        Args:
            check: Whether a norm that is not finite stops the run.
        """
        model = self.model
        resting, clipping = model.resting, model.clipping()
        for number, group in enumerate(optimizer.param_groups):
            name = group.get("name", str(number))
            if name in resting:
                for weights in group["params"]:
                    weights.grad = None  # Adam would move on a zero gradient.
            elif trained := [weights for weights in group["params"] if weights.grad is not None]:
                norm = model.recorded[GRAD_NORM + name] = clip(trained, *clipping)
                if check and norm.is_cpu and not TRACING.get():  # A device would stall, so it is checked at a log.
                    model.check_finite(norm.item())

    def run(
        self, batch: TensorDict, step: bool = True, batches: int = 1, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """Train on a batch with no Trainer. The arguments are those of `run_eagerly`."""
        if not self.run_compiled(batch):
            self.run_eagerly(batch, step, batches, scaler)

    def run_eagerly(
        self, batch: TensorDict, step: bool, batches: int = 1, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """Add a batch's gradients to those so far, and step on them if asked.

        Args:
            batches: The number of batches whose gradients are averaged for one step.
            scaler: Scales the loss, for 16-bit precision.
        """
        with torch.enable_grad():
            with self.model.precision():
                loss = self.loss(batch)
            loss = loss if batches == 1 else loss / batches
            (loss if scaler is None else scaler.scale(loss)).backward()
        if not step:
            return
        if scaler is None:
            self.model.clip_groups(self.optimizer)
            self.optimizer.step()
        else:
            scaler.unscale_(self.optimizer)
            self.model.clip_groups(self.optimizer, check=False)
            scaler.step(self.optimizer)
            scaler.update()
        self.optimizer.zero_grad()

    def run_compiled(self, batch: TensorDict) -> bool:
        """Make the whole update as a graph. Return False, with nothing changed, if it has to be made eagerly."""
        if self.compiled is None:
            return False
        try:
            with full_precision(self.model.device):  # The graph holds its own casts.
                self.model.recorded = self.compiled(batch)
        except NotCompilableError as reason:
            self.go_eager(str(reason))
            return False
        if (loss := self.model.recorded["loss/total"]).is_cpu:
            self.model.check_finite(loss.item())
        return True
