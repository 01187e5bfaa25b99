"""`compile=True`: the eager update, or its loss and gradients, traced into one graph and compiled."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.amp import GradScaler
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import Optimizer

from lightning_rl.errors import UsageError
from lightning_rl.networks.modes import TRACING
from lightning_rl.optim.constants import Constants
from lightning_rl.optim.fingerprint import fingerprint
from lightning_rl.optim.saved_graphs import Graph, saved_or_built
from lightning_rl.seeding import isolated
from lightning_rl.tensors import Tensors, flatten, to_tensordict

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm

MOST_GRAPHS = 6
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
# The optimiser's settings that a graph holds as constants.
ADAM_SETTINGS = ("betas", "eps", "weight_decay")


class NotCompilableError(Exception):
    """The update cannot be one graph. The message says why."""


@dataclass
class _Graph:
    run: Graph
    recorded: list[str]
    differentiated: list[Tensor]
    constants: Constants


class _Graphs(ABC):
    """Runs `_work` once under a tracer, with every tensor of `_state` and of the batch as an input, and then the graph.

    So a loss may use any Python, but what changes from update to update must reach it as a tensor. There is one graph
    for each shape of batch, each set of resting groups and each set of frozen weights.
    """

    def __init__(self, model: "Algorithm") -> None:
        self.model = model
        self._graphs: dict[Hashable, _Graph] = {}
        self._weights = list(model.parameters())

    @abstractmethod
    def _work(self, batch: TensorDict) -> dict[Tensor, Tensor]:
        """Do eagerly what the graph will do. Return any weights' gradients that it is to give, after the metrics."""

    def _state(self) -> list[Tensor]:
        """Return all tensors, beside the batch, that the work reads or changes."""
        return [*self.model.parameters(), *self.model.buffers()]

    def _graph_for(self, batch: TensorDict) -> tuple[_Graph, list[Tensor]]:
        """Return the batch's graph and its inputs. Nothing has changed if `NotCompilableError` is raised."""
        flat = {name: value.contiguous() for name, value in flatten(batch).items()}
        trained = tuple(weights.requires_grad for weights in self._weights)
        key = (self.model.resting, trained, batch.shape, *flat, *[value.shape for value in flat.values()])
        if key not in self._graphs:
            self._graphs[key] = self._compile(flat, batch.shape)
        graph = self._graphs[key]
        if graph.constants.changed():
            with self._undone():
                name = graph.constants.first_read(partial(self.model.loss, batch))
            if name is not None:
                raise NotCompilableError(f"loss reads {name}, which changes; hand it over in the batch or a buffer")
        return graph, list(flat.values())

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Run a block that leaves no trace on the state or the random streams."""
        state = self._state()
        before = [tensor.detach().clone() for tensor in state]
        try:
            with isolated():
                yield
        finally:
            for tensor, values in zip(state, before, strict=True):
                tensor.detach().copy_(values)

    def _compile(self, flat: Tensors, shape: torch.Size) -> _Graph:
        if len(self._graphs) == MOST_GRAPHS:
            raise NotCompilableError("its batches keep changing shape")
        state, constants, gradients = self._state(), Constants(self.model), dict[Tensor, Tensor]()

        def traced(*tensors: Tensor) -> list[Tensor]:
            gradients.update(self._work(to_tensordict(dict(zip(flat, tensors[len(state) :], strict=True)), shape)))
            return [*self.model.recorded.values(), *gradients.values()]

        examples = [leaf.clone() for leaf in flat.values()]  # Two leaves that are one tensor would be one input.
        held = [tensor.detach() for tensor in state]

        def build() -> Graph:
            graph = make_fx(traced, {torch.ops.aten._fused_adamw_.tensor_lr: _lower_adamw})(*state, *examples)
            return _optimize(_without_profiling(graph), held, examples)

        token = TRACING.set(True)
        try:
            with self._undone(), torch.no_grad():
                savable = held[0].is_cpu
                built = saved_or_built(partial(fingerprint, traced, [*state, *examples]), build) if savable else build()
                run = partial(built, *held)
                run(*examples)
        except (NotCompilableError, UsageError):
            raise
        except Exception as error:  # Tracing and the C++ or Triton build fail in many ways, none of them fatal.
            raise NotCompilableError(f"of {type(error).__name__}: {str(error).strip().splitlines()[0]}") from error
        finally:
            TRACING.reset(token)
        constants.accept_modes()
        return _Graph(run, list(self.model.recorded), list(gradients), constants)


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
        recorded = dict(zip(graph.recorded, graph.run(*inputs), strict=True))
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

    @contextmanager
    def _undone(self) -> Iterator[None]:
        settings = [dict(group) for group in self.optimizer.param_groups]
        self.optimizer.zero_grad()
        try:
            with super()._undone():
                yield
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
        results = graph.run(*inputs)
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


def _lower_adamw(
    parameters: list[Tensor],
    gradients: list[Tensor],
    averages: list[Tensor],
    squares: list[Tensor],
    largest_squares: list[Tensor],
    steps: list[Tensor],
    **settings: Any,
) -> None:
    """Spell out torch's fused AdamW kernel, so that the compiler can join it with the operations around it."""
    if settings["amsgrad"] or settings["maximize"]:
        raise NotCompilableError("the optimiser uses amsgrad or maximize")
    rate, first, second, decay = (settings[name] for name in ("lr", "beta1", "beta2", "weight_decay"))
    # Inductor works an `exp` out once, but would repeat `beta**step` for every weight.
    first_power, second_power = ((torch.stack(steps) * math.log(beta or 1e-30)).exp() for beta in (first, second))
    step_sizes, corrections = rate / (1 - first_power), (1 - second_power).rsqrt()
    for index, (weights, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        average, square = averages[index].lerp_(gradient, 1 - first), squares[index].lerp_(gradient**2, 1 - second)
        change = step_sizes[index] * average / (square.sqrt() * corrections[index] + settings["eps"])
        weights.copy_((weights * (1 - rate * decay) if decay else weights) - change)


def _without_profiling(graph: GraphModule) -> GraphModule:
    """Drop the profiler scopes that torch's optimisers open."""
    for node in reversed(graph.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


def _optimize(graph: GraphModule, state: list[Tensor], examples: list[Tensor]) -> Graph:
    """Return the graph, compiled by Inductor, as a function of the state and the batch."""
    # fallback_random draws the eager update's random numbers, from the generator that checkpoints save.
    options: dict[str, Any] = {"fallback_random": True}
    if state[0].device.type != "cuda":
        # The graph is already fixed, so Dynamo would add only its checks at every call.
        patches = {"config_patches": options | {"size_asserts": False}}
        return torch._inductor.standalone_compile(
            graph, [*state, *examples], dynamic_shapes="from_example_inputs", options=patches
        )
    for tensor in state:
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options=options | {"triton.cudagraphs": True})

    @torch.no_grad()  # As when it was built, or Dynamo would build it again.
    def run(*inputs: Tensor) -> list[Tensor]:
        return [value.clone() for value in compiled(*inputs)]  # A CUDA graph reuses its outputs.

    return run
