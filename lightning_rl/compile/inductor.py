"""Tracing work and handing it to Inductor. On a CPU the whole graph becomes one C++ library."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_rl.compile import lowering

Graph = Callable[[list[Tensor]], Sequence[Tensor]]
# This draws the eager work's random numbers, from the generator that checkpoints save.
OPTIONS: dict[str, Any] = {"fallback_random": True}


def trace(work: Callable[[], Sequence[Tensor]], inputs: list[Tensor]) -> GraphModule:
    """Run `work`, and return its operations as a function of `inputs`."""
    graph = make_fx(lambda *_: work(), lowering.LOWERED)(*inputs)
    for node in reversed(graph.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":  # Torch's optimisers open such scopes.
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


def for_cpu(graph: GraphModule, inputs: list[Tensor], file: Path) -> Graph:
    """Compile a graph ahead of time, into `file`. Calling small kernels from Python would cost as much as they do."""
    options = OPTIONS | lowering.CPU_OPTIONS | {"size_asserts": False, "aot_inductor.enable_line_tables": False}
    with warnings.catch_warnings(action="ignore"):  # They are about torch's own code.
        program = torch.export.export(graph, tuple(inputs))
        torch._inductor.aoti_compile_and_package(program, package_path=str(file), inductor_configs=options)
    return load(file)


def load(file: Path) -> Graph:
    """Open what `for_cpu` wrote. `aoti_load_package` would first probe the compiler, which takes seconds."""
    return torch._C._aoti.AOTIModelPackageLoader(str(file), "model", True, 1, -1).run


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
