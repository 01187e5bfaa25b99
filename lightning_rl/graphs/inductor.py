"""Tracing work and handing it to Inductor. On a CPU the whole graph becomes one C++ library."""

import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

Graph = Callable[[list[Tensor]], Sequence[Tensor]]
# This draws the eager work's random numbers, from the generator that checkpoints save.
OPTIONS: dict[str, Any] = {"fallback_random": True}


class NotCompilableError(Exception):
    """The work cannot be one graph. The message says why."""


def trace(work: Callable[[], Sequence[Tensor]], inputs: list[Tensor]) -> GraphModule:
    """Run `work`, and return its operations as a function of `inputs`."""
    graph = make_fx(lambda *_: work(), {torch.ops.aten._fused_adamw_.tensor_lr: _lower_adamw})(*inputs)
    for node in reversed(graph.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":  # Torch's optimisers open such scopes.
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


def for_cpu(graph: GraphModule, inputs: list[Tensor], file: Path) -> Graph:
    """Compile a graph ahead of time, into `file`. Calling small kernels from Python would cost as much as they do."""
    options = OPTIONS | {"size_asserts": False, "aot_inductor.enable_line_tables": False}
    with warnings.catch_warnings(action="ignore"):  # They are about torch's own code.
        program = torch.export.export(graph, tuple(inputs))
        torch._inductor.aoti_compile_and_package(program, package_path=str(file), inductor_configs=options)
    return load(file)


def load(file: Path) -> Graph:
    """Open what `for_cpu` wrote. `aoti_load_package` would first probe the compiler, which takes seconds."""
    return torch._C._aoti.AOTIModelPackageLoader(str(file), "model", True, 1, -1).run  # type: ignore[attr-defined]


def for_device(graph: GraphModule, state: list[Tensor]) -> Graph:
    """Compile a graph whose first inputs are always `state`. On CUDA it becomes a CUDA graph."""
    for tensor in state:
        torch._dynamo.mark_static_address(tensor)
    options = OPTIONS | {"triton.cudagraphs": state[0].is_cuda}
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options=options)

    @torch.no_grad()  # As when it was built, or Dynamo would build it again.
    def run(inputs: list[Tensor]) -> list[Tensor]:
        return [value.clone() for value in compiled(*inputs)]  # A CUDA graph reuses its outputs.

    return run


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
