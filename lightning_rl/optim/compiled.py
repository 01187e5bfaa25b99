"""`compile=True`: the eager update, traced into one graph and compiled."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import Optimizer

from lightning_rl.errors import UsageError
from lightning_rl.networks.modes import TRACING
from lightning_rl.optim.constants import Constants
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
    run: Callable[..., Sequence[Tensor]]
    recorded: list[str]
    constants: Constants
    settings: list[Any]
    rates: Tensor
    rate_values: list[float]


class CompiledUpdate:
    """Makes the eager update on the same parameters and optimiser state, as a graph.

    `update` is run once under a tracer, with every tensor of the model, the optimiser and the batch as an input. So a
    loss may use any Python, but what changes from update to update must reach it as a tensor. There is one graph for
    each shape of batch, each set of resting groups and each set of frozen weights.
    """

    def __init__(self, model: "Algorithm", optimizer: Optimizer, update: Callable[[TensorDict], None]) -> None:
        self.model, self.optimizer, self.update = model, optimizer, update
        self._graphs: dict[Hashable, _Graph] = {}
        self._weights = list(model.parameters())

    def __call__(self, batch: TensorDict) -> dict[str, Tensor]:
        """Update the model, and return what `loss` recorded. Nothing has changed if `NotCompilableError` is raised."""
        key, flat = self._read(batch)
        if key not in self._graphs:
            self._graphs[key] = self._compile(flat, batch.shape)
        graph = self._graphs[key]
        if graph.settings != self._settings():
            raise NotCompilableError("the optimiser's betas, eps or weight decay change")
        if graph.constants.changed():
            with self._undone():
                name = graph.constants.first_read(partial(self.model.loss, batch))
            if name is not None:
                raise NotCompilableError(f"loss reads {name}, which changes; hand it over in the batch or a buffer")
        if (rates := [group["lr"] for group in self.optimizer.param_groups]) != graph.rate_values:
            graph.rates.copy_(torch.tensor(rates), non_blocking=True)
            graph.rate_values = rates
        return dict(zip(graph.recorded, graph.run(*flat.values()), strict=True))

    def _read(self, batch: TensorDict) -> tuple[Hashable, Tensors]:
        """Return what picks the batch's graph, and its tensors."""
        flat = {name: value.contiguous() for name, value in flatten(batch).items()}
        trained = tuple(weights.requires_grad for weights in self._weights)
        return (self.model.resting, trained, batch.shape, *flat, *[value.shape for value in flat.values()]), flat

    def _settings(self) -> list[Any]:
        return [group[name] for group in self.optimizer.param_groups for name in ADAM_SETTINGS]

    def _state(self) -> list[Tensor]:
        """Return all tensors that an update may change. Adam's are made here if it has not yet stepped."""
        state = [*self.model.parameters(), *self.model.buffers()]
        for group in self.optimizer.param_groups:
            for weights in group["params"]:
                if not (own := self.optimizer.state[weights]):
                    own["step"] = weights.new_zeros(())
                    own["exp_avg"], own["exp_avg_sq"] = torch.zeros_like(weights), torch.zeros_like(weights)
                state += [own[name] for name in ADAM_STATE]
        return state

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Run a block that leaves no trace on the weights, the optimiser or the random streams."""
        state = self._state()
        before, settings = [x.detach().clone() for x in state], [dict(x) for x in self.optimizer.param_groups]
        try:
            with isolated():
                yield
        finally:
            self.optimizer.zero_grad()
            for group, own in zip(self.optimizer.param_groups, settings, strict=True):
                group.update(own)
            for tensor, values in zip(state, before, strict=True):
                tensor.detach().copy_(values)

    def _compile(self, flat: Tensors, shape: torch.Size) -> _Graph:
        if len(self._graphs) == MOST_GRAPHS:
            raise NotCompilableError("its batches keep changing shape")
        rates = torch.zeros(len(self.optimizer.param_groups), device=self.model.device)
        state, constants = [*self._state(), rates], Constants(self.model)

        def traced(*tensors: Tensor) -> list[Tensor]:
            for group, rate in zip(self.optimizer.param_groups, rates.unbind(), strict=True):
                group.update(lr=rate, fused=True)
            self.update(to_tensordict(dict(zip(flat, tensors[len(state) :], strict=True)), shape))
            return list(self.model.recorded.values())

        examples = [leaf.clone() for leaf in flat.values()]  # Two leaves that are one tensor would be one input.
        token = TRACING.set(True)
        try:
            with self._undone(), torch.no_grad():
                self.optimizer.zero_grad()
                graph = make_fx(traced, {torch.ops.aten._fused_adamw_.tensor_lr: _lower_adamw})(*state, *examples)
                run = _optimize(_without_profiling(graph), [tensor.detach() for tensor in state], examples)
                run(*examples)
        except (NotCompilableError, UsageError):
            raise
        except Exception as error:  # Tracing and the C++ or Triton build fail in many ways, none of them fatal.
            raise NotCompilableError(f"of {type(error).__name__}: {str(error).strip().splitlines()[0]}") from error
        finally:
            TRACING.reset(token)
        constants.accept_modes()
        return _Graph(run, list(self.model.recorded), constants, self._settings(), rates, [])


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


def _optimize(graph: GraphModule, state: list[Tensor], examples: list[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Return the graph as a function of the batch, compiled by Inductor, whose cache makes later runs start sooner."""
    # fallback_random draws the eager update's random numbers, from the generator that checkpoints save.
    options: dict[str, Any] = {"fallback_random": True}
    if state[0].device.type != "cuda":
        # The graph is already fixed, so Dynamo would add only its checks at every call.
        return partial(torch._inductor.compile(graph, [*state, *examples], options | {"size_asserts": False}), *state)
    for tensor in state:
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options=options | {"triton.cudagraphs": True})

    @torch.no_grad()  # As when it was built, or Dynamo would build it again.
    def run(*batch: Tensor) -> list[Tensor]:
        return [value.clone() for value in compiled(*state, *batch)]  # A CUDA graph reuses its outputs.

    return run
