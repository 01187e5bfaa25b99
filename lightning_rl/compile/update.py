"""`compile=True`: the eager update, or its loss and gradients, traced into one graph and compiled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol, cast

import lightning as L
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_rl import internals
from lightning_rl.compile.fingerprint import hidden
from lightning_rl.compile.graph import CheckedGraph
from lightning_rl.errors import NotCompilableError
from lightning_rl.tensors import Tensors, flatten, to_tensordict

MOST_GRAPHS = 6
# The optimiser's settings that a graph holds as constants. A scheduler may change them after any update.
ADAM_SETTINGS = ("betas", "eps", "weight_decay")
_TRAINED, _LAYOUT = attrgetter("requires_grad"), attrgetter("shape", "dtype")


class Traced(Protocol):
    """What a graph needs of an algorithm, which is also a `LightningModule`. `Algorithm` documents the members."""

    run: Any
    recorded: dict[str, Tensor]

    @property
    def device(self) -> torch.device: ...

    @property
    def frozen_groups(self) -> tuple[str, ...]: ...

    def parameters(self) -> Iterator[torch.nn.Parameter]: ...

    def precision(self) -> AbstractContextManager[object]: ...


@dataclass
class _Graph:
    """A graph, with the names of the metrics that it gives, and then the weights whose gradients it gives."""

    run: CheckedGraph
    recorded: list[str]
    differentiated: list[Tensor]


class _Graphs(ABC):
    """Runs `_work` as a graph. There is one for each shape of batch and set of frozen groups or frozen weights.

    Attributes:
        frozen_groups: The frozen groups of the work that is being recorded, if any is.
    """

    def __init__(self, model: Traced) -> None:
        self.model = model
        self._module = cast(L.LightningModule, model)
        self.frozen_groups: tuple[str, ...] | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._weights = list(model.parameters())

    @abstractmethod
    def _work(self, batch: TensorDict) -> dict[Tensor, Tensor]:
        """Do eagerly what the graph will do. Return any weights' gradients that it is to give, after the metrics."""

    def _prepare(self) -> None:  # noqa: B027
        """Make the tensors that the work would otherwise make for itself, before each time that it is recorded."""

    def _graph_for(self, batch: TensorDict) -> tuple[_Graph, list[Tensor]]:
        """Return the batch's graph and its inputs. Nothing has changed if `NotCompilableError` is raised."""
        flat = flatten(batch)
        inputs = [value.contiguous() for value in flat.values()]
        key = (self.model.frozen_groups, batch.shape, *map(_TRAINED, self._weights), *flat, *map(_LAYOUT, inputs))
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = self._compile(flat, batch.shape)
        elif graph.run.in_doubt:
            graph.run.check(inputs)
        return graph, inputs

    def _compile(self, flat: Tensors, shape: torch.Size) -> _Graph:
        if len(self._graphs) == MOST_GRAPHS:
            raise NotCompilableError("its batches keep changing shape")
        keys = list(flat)
        recorded: list[str] = []
        differentiated: list[Tensor] = []

        def work(inputs: list[Tensor]) -> list[Tensor]:
            with self._without_counters():
                gradients = self._work(to_tensordict(dict(zip(keys, inputs, strict=True)), shape))
            recorded[:] = self.model.recorded
            differentiated[:] = gradients
            return [*self.model.recorded.values(), *gradients.values()]

        graph = CheckedGraph(work, list(flat.values()), self._prepare, self._module.modules)
        return _Graph(graph, recorded, differentiated)

    @contextmanager
    def _without_counters(self) -> Iterator[None]:
        """Hide what changes between two updates with no hook's doing, and so between two checks of a graph."""
        model = self.model
        counters: list[tuple[object, str, str]] = [(model, name, f"self.{name}") for name in ("frames", "updates")]
        counters += [(model.run, name, f"self.run.{name}") for name in ("progress", "rng")]
        if (trainer := internals.trainer_of(self._module)) is not None:
            counters += [(owner, name, "global_step") for owner, name in internals.step_counters(trainer)]
        self.frozen_groups = model.frozen_groups
        try:
            with hidden(counters):
                yield
        finally:
            self.frozen_groups = None


class CompiledUpdate(_Graphs):
    """Makes the whole eager update, on the same parameters and AdamW state, as a graph."""

    def __init__(self, model: Traced, optimizer: Optimizer, update: Callable[[TensorDict], None]) -> None:
        super().__init__(model)
        self.optimizer = optimizer
        self.update = update
        self._rates: list[Tensor] = []
        self._rate_values: list[float] = []
        self._settings: list[list[Any]] = []

    def __call__(self, batch: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        """Update the model, and return the loss and what it recorded."""
        groups = self.optimizer.param_groups
        settings = [[group[name] for name in ADAM_SETTINGS] for group in groups]
        if settings[: len(self._settings)] != self._settings:
            raise NotCompilableError("the optimiser's betas, eps or weight decay change")
        self._settings = settings
        if (rates := [group["lr"] for group in groups]) != self._rate_values:
            self._rates += [torch.zeros((), device=self.model.device) for _ in groups[len(self._rates) :]]
            for tensor, rate in zip(self._rates, rates, strict=False):
                tensor.fill_(rate)
            self._rate_values = [float(rate) for rate in rates]
        graph, inputs = self._graph_for(batch)
        results = graph.run(inputs)
        recorded = dict(zip(graph.recorded, results, strict=True))
        return recorded["loss/total"], recorded

    def _work(self, batch: TensorDict) -> dict[Tensor, Tensor]:
        """Update with the rates as tensors, so that a schedule needs no new graph."""
        if self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks:
            raise NotCompilableError("the optimiser has a hook, which a graph would not call")
        groups = self.optimizer.param_groups
        settings = [dict(group) for group in groups]
        self.optimizer.zero_grad()
        try:
            for group, rate in zip(groups, self._rates, strict=False):
                group.update(lr=rate, fused=True)
            self.update(batch)
        finally:
            self.optimizer.zero_grad()
            for group, own in zip(groups, settings, strict=True):
                group.update(own)
        return {}

    def _prepare(self) -> None:
        """Make Adam's state where it has none, as the first step of a fused one would."""
        for group in self.optimizer.param_groups:
            for weights in group["params"]:
                if not (own := self.optimizer.state[weights]):
                    own["step"] = weights.new_zeros(())
                    own["exp_avg"] = torch.zeros_like(weights)
                    own["exp_avg_sq"] = torch.zeros_like(weights)
                own["step"] = own["step"].to(weights.device, torch.float32)  # An unfused AdamW counts on the CPU.


class CompiledGradients(_Graphs):
    """Works out a loss and its gradients as a graph. The loss's `backward` then hands them over as usual.

    So DDP, gradient accumulation, a loss scaler and any optimiser see nothing new.
    """

    def __init__(self, model: Traced, loss: Callable[[TensorDict], Tensor], scaler: GradScaler | None) -> None:
        super().__init__(model)
        self.loss = loss
        self.scaler = scaler
        self._scale = torch.ones((), device=model.device)

    def __call__(self, batch: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and what it recorded."""
        if self.scaler is not None:  # 16-bit gradients have to be worked out at the scale that they will be asked for.
            self._scale.copy_(self.scaler.scale(torch.ones_like(self._scale)))
        graph, inputs = self._graph_for(batch)
        results = graph.run(inputs)
        recorded = dict(zip(graph.recorded, results, strict=False))
        gradients = results[len(recorded) :]
        return _KnownGradients.apply(recorded["loss/total"], self._scale, gradients, *graph.differentiated), recorded

    def _work(self, batch: TensorDict) -> dict[Tensor, Tensor]:
        trained = [weights for weights in self.model.parameters() if weights.requires_grad]
        if any(weights._backward_hooks for weights in trained):
            raise NotCompilableError("a weight has a hook, which would be given its gradient twice")
        with torch.enable_grad():
            with self.model.precision():
                loss = self.loss(batch)
            gradients = torch.autograd.grad(loss * self._scale, trained, allow_unused=True)
        return {weights: own for weights, own in zip(trained, gradients, strict=True) if own is not None}


class _KnownGradients(torch.autograd.Function):
    """Gives a loss whose gradients for `weights` are `gradients / scale`."""

    @staticmethod
    def forward(context: Any, loss: Tensor, scale: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        context.scale, context.gradients = scale, list(gradients)
        return loss.clone()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *torch._foreach_mul(context.gradients, outer[0] / context.scale)
