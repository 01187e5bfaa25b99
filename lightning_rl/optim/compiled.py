"""`compile=True`: the eager update, or its loss and gradients, traced into one graph and compiled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_rl.errors import NotCompilableError
from lightning_rl.graphs.constants import Constants, Slots
from lightning_rl.graphs.inductor import Graph
from lightning_rl.graphs.work import as_graph, undone
from lightning_rl.tensors import Tensors, flatten, to_tensordict

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm

MOST_GRAPHS = 6
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
# The optimiser's settings that a graph holds as constants.
ADAM_SETTINGS = ("betas", "eps", "weight_decay")
_TRAINED, _LAYOUT = attrgetter("requires_grad"), attrgetter("shape", "dtype")


@dataclass
class _Graph:
    run: Graph
    recorded: list[str]
    differentiated: list[Tensor]
    constants: Constants


class _Graphs(ABC):
    """Runs `_work` as a graph. There is one for each shape of batch and set of resting groups or frozen weights."""

    def __init__(self, model: "Algorithm") -> None:
        self.model = model
        self._graphs: dict[Hashable, _Graph] = {}
        self._weights = list(model.parameters())
        self.slots = Slots(model)

    @abstractmethod
    def _work(self, batch: TensorDict) -> dict[Tensor, Tensor]:
        """Do eagerly what the graph will do. Return any weights' gradients that it is to give, after the metrics."""

    def _state(self) -> list[Tensor]:
        """Return all tensors, beside the batch, that the work reads or changes."""
        return [*self.model.parameters(), *self.model.buffers()]

    def _graph_for(self, batch: TensorDict) -> tuple[_Graph, list[Tensor]]:
        """Return the batch's graph and its inputs. Nothing has changed if `NotCompilableError` is raised."""
        flat = flatten(batch)
        inputs = [value.contiguous() for value in flat.values()]
        key = (self.model.resting, batch.shape, *map(_TRAINED, self._weights), *flat, *map(_LAYOUT, inputs))
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = self._compile(flat, batch.shape)
        if graph.constants.changed():
            with self._probing():
                name = graph.constants.first_read(partial(self.model.loss, batch))
            if name is not None:
                raise NotCompilableError(f"loss reads {name}, which changes; hand it over in the batch or a buffer")
        return graph, inputs

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """Run a block that leaves no trace. `resting` may follow the update count, as each value has its own graph."""
        cls = type(self.model)
        self.model.__class__ = type("Probed", (cls,), {"resting": self.model.resting})
        try:
            with undone(self._state()):
                yield
        finally:
            self.model.__class__ = cls

    def _compile(self, flat: Tensors, shape: torch.Size) -> _Graph:
        if len(self._graphs) == MOST_GRAPHS:
            raise NotCompilableError("its batches keep changing shape")
        model, differentiated = self.model, list[Tensor]()
        constants = Constants([*model.modules(), model.run])

        def work(inputs: list[Tensor]) -> list[Tensor]:
            gradients = self._work(to_tensordict(dict(zip(flat, inputs, strict=True)), shape))
            differentiated[:] = gradients
            return [*model.recorded.values(), *gradients.values()]

        run = as_graph(work, self._state(), list(flat.values()))
        constants.accept_modes()
        return _Graph(run, list(model.recorded), differentiated, constants)


class CompiledUpdate(_Graphs):
    """Makes the whole eager update, on the same parameters and AdamW state, as a graph."""

    def __init__(self, model: "Algorithm", optimizer: Optimizer, update: Callable[[TensorDict], None]) -> None:
        super().__init__(model)
        self.optimizer, self.update = optimizer, update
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
        graph, inputs = self._graph_for(batch)
        if (rates := [group["lr"] for group in groups]) != self._rate_values:
            for tensor, rate in zip(self._rates, rates, strict=True):
                tensor.fill_(rate)
            self._rate_values = rates
        recorded = dict(zip(graph.recorded, graph.run(inputs), strict=True))
        return recorded["loss/total"], recorded

    def _work(self, batch: TensorDict) -> dict[Tensor, Tensor]:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group.update(lr=rate, fused=True)
        self.update(batch)
        return {}

    def _state(self) -> list[Tensor]:
        """Add the learning rates and Adam's state, which is made here if it has not yet stepped."""
        state, groups = super()._state(), self.optimizer.param_groups
        self._rates += [torch.zeros((), device=self.model.device) for _ in groups[len(self._rates) :]]
        for weights in (weights for group in groups for weights in group["params"]):
            if not (own := self.optimizer.state[weights]):
                own["step"] = weights.new_zeros(())
                own["exp_avg"], own["exp_avg_sq"] = torch.zeros_like(weights), torch.zeros_like(weights)
            state += [own[name] for name in ADAM_STATE]
        return state + self._rates

    def _compile(self, flat: Tensors, shape: torch.Size) -> _Graph:
        settings = [dict(group) for group in self.optimizer.param_groups]
        self.optimizer.zero_grad()
        try:
            return super()._compile(flat, shape)
        finally:
            self.optimizer.zero_grad()
            for group, own in zip(self.optimizer.param_groups, settings, strict=True):
                group.update(own)


class CompiledGradients(_Graphs):
    """Works out a loss and its gradients as a graph. The loss's `backward` then hands them over as usual.

    So DDP, gradient accumulation, a loss scaler and any optimiser see nothing new.
    """

    def __init__(self, model: "Algorithm", loss: Callable[[TensorDict], Tensor], scaler: GradScaler | None) -> None:
        super().__init__(model)
        self.loss, self.scaler = loss, scaler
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

    def _state(self) -> list[Tensor]:
        return [*super()._state(), self._scale]

    def _work(self, batch: TensorDict) -> dict[Tensor, Tensor]:
        trained = [weights for weights in self.model.parameters() if weights.requires_grad]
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
