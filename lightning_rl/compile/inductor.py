"""Tracing work and handing it to Inductor. On a CPU the whole graph becomes one C++ library."""

import gc
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_rl.compile import lowering, products
from lightning_rl.compile.library import Library

Graph = Callable[[list[Tensor]], Sequence[Tensor]]
# This draws the eager work's random numbers, from the generator that checkpoints save.
OPTIONS: dict[str, Any] = {"fallback_random": True}
USUAL_COMPILERS = {"darwin": "clang++", "win32": "cl"}


def trace(work: Callable[[], Sequence[Tensor]], inputs: list[Tensor]) -> GraphModule:
    """Run `work`, and return its operations as a function of `inputs`, in the form that compiles best."""
    return _traced(work, inputs, lowering.LOWERED)


def interpreted(work: Callable[[], Sequence[Tensor]], inputs: list[Tensor]) -> Graph:
    """Run `work`, and return a graph that calls its operations one by one. That needs no compiler."""
    forward = _traced(work, inputs, {}).forward

    @torch.no_grad()
    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        return forward(*inputs)

    return run


def _traced(work: Callable[[], Sequence[Tensor]], inputs: list[Tensor], lowered: dict[Any, Any]) -> GraphModule:
    # Torch would make a mode for each tensor whose shape it notes, which takes half of the time.
    with _without_collecting(), tracing(TracingContext(FakeTensorMode())):
        graph = make_fx(lambda *_: list(work()), lowered)(*inputs)
    for node in reversed(graph.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":  # Torch's optimisers open such scopes.
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would take, which `CXX` may name, is there and answers."""
    compiler = os.environ.get("CXX", USUAL_COMPILERS.get(sys.platform, "g++"))
    if sys.platform == "win32":  # Its compiler has no such option.
        return shutil.which(compiler) is not None
    try:
        return subprocess.run([compiler, "--version"], capture_output=True).returncode == 0
    except OSError:
        return False


def for_cpu(graph: GraphModule, inputs: list[Tensor], file: Path) -> Graph:
    """Compile a graph ahead of time, into `file`. Calling small kernels from Python would cost as much as they do."""
    try:
        library = _built(graph, inputs)
    except Exception:
        if not products.give_back(graph):
            raise
        library = _built(graph, inputs)
    library.check_apart(inputs)
    file.write_bytes(library.contents)
    return library


def _built(graph: GraphModule, inputs: list[Tensor]) -> Library:
    with _without_collecting(), warnings.catch_warnings(action="ignore"):  # They are about torch's own code.
        from lightning_rl.compile import codegen

        return Library(codegen.build(graph, inputs, OPTIONS | lowering.CPU_OPTIONS))


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A build makes millions of objects, and searching them for cycles would take a quarter of its time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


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
