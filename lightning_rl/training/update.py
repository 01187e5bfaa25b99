"""The update: loss, gradients, clipping, the optimiser's step, and what follows it."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Protocol, cast

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities import GradClipAlgorithmType, rank_zero_info
from tensordict import TensorDict
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_rl import internals
from lightning_rl.compile.parts import CompiledParts
from lightning_rl.compile.update import CompiledGradients, CompiledUpdate, Traced, UpdateGraph
from lightning_rl.errors import NotCompilableError
from lightning_rl.networks.modes import TRACING, full_precision
from lightning_rl.replay.sampler import Draw, as_batch
from lightning_rl.state import State
from lightning_rl.training import hooks
from lightning_rl.training.metrics import GRAD_NORM, MetricMeans

ParameterGroups = dict[str, tuple[Iterable[nn.Parameter], float]]


class Updated(Traced, Protocol):
    """What an update needs of an algorithm. `Algorithm` documents the members."""

    compiled_parts: CompiledParts
    max_grad_norm: float | None
    metrics: MetricMeans
    updates: int

    @property
    def finishes_in_tensors(self) -> bool: ...

    def loss(self, batch: TensorDict) -> Tensor: ...

    def record(self, values: dict[str, Tensor]) -> None: ...

    def check_finite(self, value: float) -> None: ...

    def finish_batch(self, batch: TensorDict, updated: bool = True) -> None: ...

    def after_batch(self, batch: TensorDict) -> None: ...

    def target_share(self, update: int) -> float: ...

    def move_targets(self, share: float) -> None: ...

    def count_update(self) -> None: ...


class Update:
    """The steps of an update, each defined once.

    Lightning calls them one by one from its hooks. A federation's client calls `run`, which strings them together, and
    a compiled run traces `run_in_steps` into a graph. Where no hook could tell, that graph also reads the batch, sets
    its priorities and moves the targets. Where something has to come between the gradients and the step, as under DDP,
    it holds only the loss and its gradients.

    Attributes:
        compiled: The graph, while it is in use.
    """

    optimizer: Optimizer

    def __init__(self, model: Updated) -> None:
        self.model = model
        self._module = cast(L.LightningModule, model)
        self.compiled: CompiledUpdate | CompiledGradients | None = None
        self._ranks = 1
        self._from_draws = False
        self._finished: UpdateGraph | None = None

    def __getstate__(self) -> State:
        """Leave the run in progress out of a copy of the model."""
        return vars(Update(self.model))

    def start(
        self, optimizer: Optimizer, ranks: int = 1, accumulates: bool = False, scaler: GradScaler | None = None
    ) -> None:
        """Begin a run with this optimiser, and with a graph if that is wanted."""
        self.stop()
        self.optimizer = optimizer
        self._ranks = ranks
        if "updating" not in self.model.compiled_parts.in_use:
            return
        if unsafe := hooks.unsafe_at_every_update(self._module):
            self.go_eager(hooks.advice(unsafe[0]))
            self.model.compiled_parts.choose(())
            return
        hooked = hooks.watching(self._module, hooks.GRADIENT_HOOKS)
        if ranks > 1 or accumulates or hooked or scaler is not None or type(optimizer) is not torch.optim.AdamW:
            self.compiled = CompiledGradients(self.model, self._eager_loss, scaler)
            return
        self.compiled = CompiledUpdate(self.model, optimizer, self._traced_update)
        self._from_draws = self.model.finishes_in_tensors and not hooks.watching(self._module, hooks.BATCH_HOOKS)

    def stop(self) -> None:
        """End the run, and release its graphs."""
        self.compiled = None
        self._from_draws = False
        self._finished = None

    def go_eager(self, reason: str) -> None:
        """Stop compiling, and tell the user why."""
        self.stop()
        parts = self.model.compiled_parts
        parts.give_up("updating")
        if parts.reason:
            rank_zero_info(f"The run goes on eagerly, because {reason}.")
        else:
            warnings.warn(f"compile=True is ignored and the run goes on eagerly, because {reason}.", stacklevel=1)

    def loss(self, batch: TensorDict) -> Tensor:
        """Return the batch's loss, and leave what it recorded in `model.recorded`."""
        model = self.model
        loss = self._loss_from_graph(self.compiled, batch) if isinstance(self.compiled, CompiledGradients) else None
        if loss is None:
            loss = self._eager_loss(batch)
        if self._ranks > 1 and model.frozen_groups:  # DDP waits for a gradient of every parameter.
            groups = [group for group in self.optimizer.param_groups if group.get("name") in model.frozen_groups]
            loss = loss + 0 * sum(weights.sum() for group in groups for weights in group["params"])
        return loss

    def _eager_loss(self, batch: TensorDict) -> Tensor:
        self.model.recorded.clear()
        loss = self.model.loss(batch)
        self.model.record({"loss/total": loss})
        return loss

    def _loss_from_graph(self, compiled: CompiledGradients, batch: TensorDict) -> Tensor | None:
        """Return the loss from the graph, or None, with nothing changed, if the run has to go on eagerly."""
        try:
            with full_precision(self.model.device):  # The graph holds its own casts.
                loss, recorded = compiled(batch)
        except NotCompilableError as reason:
            self.go_eager(str(reason))
            return None
        self.model.recorded.clear()
        self.model.record(recorded)
        return loss

    def clip(self, optimizer: Optimizer, check: bool) -> None:
        """Clip each group's gradients, record their norms, and drop those of frozen groups.

        Args:
            check: Whether a norm that is not finite stops the run.
        """
        model = self.model
        frozen_groups = model.frozen_groups
        limit, by_value = self._clipping()
        for number, group in enumerate(optimizer.param_groups):
            name = group.get("name", str(number))
            if name in frozen_groups:
                for weights in group["params"]:
                    weights.grad = None  # Adam would move on a zero gradient.
            elif trained := [weights for weights in group["params"] if weights.grad is not None]:
                norm = clip(trained, limit, by_value)
                model.record({GRAD_NORM + name: norm})
                if check and norm.is_cpu and not TRACING.get():  # A device would stall, so it is checked at a log.
                    model.check_finite(norm.item())

    def _clipping(self) -> tuple[float | None, bool]:
        """Return the clipping limit and whether it applies to each value. The Trainer's setting wins if it has one."""
        trainer = internals.trainer_of(self._module)
        if trainer is None or trainer.gradient_clip_val is None:
            return self.model.max_grad_norm, False
        return trainer.gradient_clip_val, trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE

    def run(
        self,
        drawn: Draw | TensorDict,
        step: bool = True,
        batches: int = 1,
        scaler: GradScaler | None = None,
        forward: Callable[[TensorDict], Any] | None = None,
    ) -> None:
        """Train on a batch outside Lightning's loop, and finish it. The arguments are those of `run_in_steps`."""
        if self._from_draws and self._run_from_draw(drawn, watched=False):
            self.model.count_update()
            return
        batch = as_batch(drawn)
        if not self.run_as_one_graph(batch):
            self.run_in_steps(batch, step, batches, scaler, forward)
        self.model.finish_batch(batch, step)

    def run_in_steps(
        self,
        batch: TensorDict,
        step: bool,
        batches: int = 1,
        scaler: GradScaler | None = None,
        forward: Callable[[TensorDict], Any] | None = None,
    ) -> None:
        """Add a batch's gradients to those so far, and step on them if asked.

        Args:
            batches: The number of batches whose gradients are averaged for one step.
            scaler: Scales the loss, for 16-bit precision.
            forward: Calls `loss` by way of a wrapper around the model, such as DDP's.
        """
        with torch.enable_grad():
            with self.model.precision():
                loss = (forward or self.loss)(batch)
            loss = loss if batches == 1 else loss / batches
            (loss if scaler is None else scaler.scale(loss)).backward()
        if not step:
            return
        if scaler is None:
            self.clip(self.optimizer, check=True)
            self.optimizer.step()
        else:
            scaler.unscale_(self.optimizer)
            self.clip(self.optimizer, check=False)
            scaler.step(self.optimizer)
            scaler.update()
        self.optimizer.zero_grad()

    # The whole update as a graph.

    def run_as_one_graph(self, batch: TensorDict, drawn: Draw | TensorDict | None = None) -> bool:
        """Make the whole update as a graph. Return False, with nothing changed, if it has to be made in steps.

        Args:
            drawn: What the batch was read from. The caller must then go on with `finish`.
        """
        if not isinstance(self.compiled, CompiledUpdate):
            return False
        with full_precision(self.model.device):  # The graph holds its own casts.
            if self._from_draws and drawn is not None:
                return self._run_from_draw(drawn, watched=True)
            graph = self._call(self.compiled, batch)
        if graph is not None:
            self.model.recorded.update(graph.copy_recorded())
        return graph is not None

    def finish(self, batch: TensorDict, updated: bool) -> None:
        """Do what the model's `finish_batch` does, or the part of it that a graph has left."""
        if self._from_draws and self._finished is not None:
            self.model.count_update()
        else:
            self.model.finish_batch(batch, updated)

    def release_recorded(self) -> None:
        """Leave tensors in `model.recorded` that no graph will overwrite, before a hook may see them."""
        if self._finished is not None:
            self.model.recorded.update(self._finished.copy_recorded())
            self._finished = None

    def _run_from_draw(self, drawn: Draw | TensorDict, watched: bool) -> bool:
        model = self.model
        share = model.target_share(model.updates + 1)
        assert isinstance(self.compiled, CompiledUpdate)
        self._finished = self._call(self.compiled, drawn, 0.0 if share == 1 else share, watched)
        if self._finished is None:
            return False
        if share == 1:  # Whole copies are rare, and repay no graph of their own.
            model.move_targets(share)
        model.recorded.update(self._finished.recorded)
        return True

    def _traced_update(self, batch: TensorDict, target_share: float | None) -> None:
        self.run_in_steps(batch, step=True)
        if target_share is not None:
            self.model.after_batch(batch)
        if target_share:
            self.model.move_targets(target_share)

    def _call(
        self,
        compiled: CompiledUpdate,
        drawn: Draw | TensorDict,
        target_share: float | None = None,
        watched: bool = True,
    ) -> UpdateGraph | None:
        """Run the graph and note its metrics. Return None, with nothing changed, if the run has to go on eagerly."""
        model = self.model
        try:
            graph = compiled(drawn, target_share, watched)
        except NotCompilableError as reason:
            self.go_eager(str(reason))
            return None
        model.recorded.clear()
        model.metrics.add_copies(graph.names, graph.numbers, graph.arrays)
        if isinstance(graph.numbers, np.ndarray):  # A device would stall, so it is checked at a log.
            model.check_finite(graph.numbers[graph.names.index("loss/total")])
        return graph


def clip(parameters: list[Tensor], limit: float | None, by_value: bool = False) -> Tensor:
    """Clip the parameters' gradients in place, and return their norm from before.

    Lightning's clipping takes all groups as one, so a large critic gradient would shrink the actor's, and it refuses
    a fused optimiser under mixed precision.
    """
    foreach = False if TRACING.get() else None  # The compiler fuses single operations itself.
    norm = nn.utils.get_total_norm([weights.grad for weights in parameters], foreach=foreach)  # type: ignore[misc]
    if limit and by_value:
        nn.utils.clip_grad_value_(parameters, limit, foreach=foreach)
    elif limit and not _is_well_below(norm, limit):
        nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=foreach)
    return norm


def _is_well_below(norm: Tensor, limit: float) -> bool:
    """Whether clipping would surely multiply by 1. A graph cannot ask that, and a device would stall."""
    return norm.is_cpu and not TRACING.get() and norm.item() + 1e-6 < 0.999 * limit
