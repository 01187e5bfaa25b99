"""Tracing work and handing it to Inductor. On a CPU the whole graph becomes one C++ library."""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_rl.compile import lowering, products
from lightning_rl.compile.overwriting import keep_old_values, read_after_writes

Graph = Callable[[list[Tensor]], Sequence[Tensor]]
OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # This draws the eager work's random numbers, from the generator that checkpoints save.
    "reorder_for_locality": False,  # It would move a read of a replay past a write, and so have to copy the replay.
    "post_grad_custom_post_pass": keep_old_values,
}
BUILD_OPTIONS: dict[str, Any] = {
    "_pre_fusion_custom_pass": read_after_writes,
    "cpp.vec_isa_ok": True,  # Inductor would try out each instruction set, for seconds.
    "aot_inductor.precompile_headers": False,  # Making them takes longer than they save in a run's few builds.
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.package": True,
    "aot_inductor.package_cpp_only": True,
    "size_asserts": False,
}
KERNELS_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>"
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
    with tracing(TracingContext(FakeTensorMode())):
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
    options = OPTIONS | BUILD_OPTIONS | lowering.CPU_OPTIONS
    try:
        return _built(graph, inputs, file, options)
    except Exception:
        if not products.give_back(graph):
            raise
    return _built(graph, inputs, file, options | {"aot_inductor.custom_ops_to_c_shims": {}})


def _built(graph: GraphModule, inputs: list[Tensor], file: Path, options: dict[str, Any]) -> Graph:
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    # Inductor runs test programs that it finds in its usual folder, which may be another user's.
    with tempfile.TemporaryDirectory() as folder, temporary_cache_dir(folder):
        with warnings.catch_warnings(action="ignore"):  # They are about torch's own code.
            files: Any = torch._inductor.aot_compile(_bare_copy(graph), tuple(inputs), options=options)
        (source,) = (Path(name) for name in files if name.endswith(".cpp"))
        library = _compiled(source, [name for name in files if name.endswith((".o", ".obj"))])
        with zipfile.ZipFile(file, "w") as archive:
            archive.write(library, "graph.so")
            if (operators := source.with_suffix(".json")).exists():  # Those that the graph calls by name.
                archive.write(operators, "graph.json")
    return load(file.read_bytes())


def _compiled(source: Path, objects: list[str]) -> str:
    """Compile a graph's kernels and the code that calls them side by side, and link them. Inductor would take turns."""
    from torch._inductor.cpp_builder import BuildOptionsBase, CppBuilder

    def built(name: str, sources: list[str], step: str, level: str = "O3") -> str:
        flags = json.loads(source.with_name(f"{source.stem}_{step}_flags.json").read_text())
        flags["cflags"] = [level if flag == "O3" else flag for flag in flags["cflags"]]
        builder = CppBuilder(name, sources, BuildOptionsBase(**flags), str(source.parent))
        builder.build()
        return builder.get_target_file_path()

    def compiled(name: str, code: str, level: str) -> str:
        part = source.with_name(f"{name}.cpp")
        part.write_text(code, encoding="utf-8")
        return built(name, [str(part)], "compile", level)

    calls, header, kernels = source.read_text(encoding="utf-8").partition(KERNELS_HEADER)
    with ThreadPoolExecutor() as pool:
        parts = [pool.submit(compiled, "calls", calls, "O1"), pool.submit(compiled, "kernels", header + kernels, "O3")]
    return built("graph", [*(part.result() for part in parts), *objects], "linker")


def _bare_copy(graph: GraphModule) -> GraphModule:
    """Inductor changes its graph, and would take the trace's notes for its own examples."""
    nodes = torch.fx.Graph()
    results: Any = nodes.graph_copy(graph.graph, {})
    nodes.output(tuple(results))
    for node in nodes.nodes:
        node.meta.clear()
    return GraphModule(graph, nodes)


def load(contents: bytes) -> Graph:
    """Open what `for_cpu` wrote. Each call gives a copy of its own, which needs no file afterwards."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        zipfile.ZipFile(io.BytesIO(contents)).extractall(folder)
        return torch._C._aoti.AOTIModelContainerRunnerCpu(f"{folder}/graph.so", 1).run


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
