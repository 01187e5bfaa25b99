"""Having Inductor write a graph's C++, and compiling that into what `Library` opens. Importing this takes a while."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.compile_fx import compile_fx, fake_tensor_prop
from torch._inductor.cpp_builder import CppBuilder, CppTorchOptions
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule

from lightning_rl.compile.library import description

# A larger buffer is allocated in each call and freed after its last use, which costs little beside filling it.
LARGEST_KEPT_BYTES = 2**20
OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,
    "cpp.vec_isa_ok": True,  # Inductor would try out each instruction set, for seconds.
    "reorder_for_locality": False,  # It would move a read of a replay past a write, and so have to copy the replay.
    "fx_graph_cache": False,
    "benchmark_harness": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "graph_partition": False,
    "comprehensive_padding": False,
    "aot_inductor.enable_line_tables": False,
}
# An operator that torch has no C function for is called by name, or through Python. Few graphs need these slow headers.
HEADERS = {"aoti_torch_call_dispatcher": "stable/library.h", "RAIIPyObject": "inductor/cpp_wrapper/cpu.h"}


def build(graph: GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> bytes:
    """Return the contents of a graph's library. Of `inputs` only the shapes, strides and types are looked at."""
    # Inductor runs test programs that it finds in its usual folder, which may be another user's.
    with tempfile.TemporaryDirectory() as folder, temporary_cache_dir(folder), config.patch(OPTIONS | options):
        code = _source(graph, inputs)
        headers = [f"#include <torch/csrc/{header}>" for name, header in HEADERS.items() if name in code]
        runtime = Path(__file__).with_name("runtime.h").read_text()
        source = Path(folder, "graph.cpp")
        source.write_text("\n".join([*headers, runtime, code]), encoding="utf-8")
        flags = CppTorchOptions(pick_vec_isa(), warning_all=False, aot_mode=True)
        builder = CppBuilder("graph", str(source), flags, folder)
        builder.build()
        return Path(builder.get_target_file_path()).read_bytes()


def _source(graph: GraphModule, inputs: list[Tensor]) -> str:
    graph, outputs = _writing_outputs(graph)
    parts: list[str] = []

    def write(functional: GraphModule, examples: Sequence[Tensor], **_: object) -> Any:
        """Stand in for Inductor's last stage, which would also compile and load the code."""
        assert len(examples) == len(inputs) + len(outputs)
        view_to_reshape(functional)
        fake_tensor_prop(functional, examples)
        post_grad_passes(functional, is_inference=True)
        lowering = _Lowering(functional, examples, cpp_wrapper=True, is_inference=True)
        with DebugContext(), V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*examples)
            calls, kernels = lowering.codegen()
        tensors = {
            "written": [place for place in lowering.mutated_input_idxs if place < len(inputs)],
            "outputs": [description(output) for output in outputs],
            "kept": lowering.wrapper_code.kept,
        }
        parts.extend([kernels.value, calls.value])
        parts.append(f'EXPORT const char* graph_tensors() {{ return R"({json.dumps(tensors)})"; }}\n')
        return functional

    with FakeTensorMode(allow_non_fake_inputs=True):
        examples = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in inputs + outputs]
    compile_fx(graph, examples, write)
    return "\n".join(parts)


def _writing_outputs(graph: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """Return a copy of the graph that writes its outputs into further inputs, and examples of those."""
    copy = torch.fx.Graph()
    inputs = {node: copy.placeholder(node.name) for node in graph.graph.find_nodes(op="placeholder")}
    outputs = [torch.empty_like(result.meta["val"]) for result in graph.graph.output_node().args[0]]
    places = [copy.placeholder(f"output_{place}") for place in range(len(outputs))]
    results = copy.graph_copy(graph.graph, inputs)
    for place, result in zip(places, results, strict=True):
        copy.call_function(torch.ops.aten.copy_.default, (place, result))
    copy.output(())
    module = GraphModule(graph, copy)
    for name, constant in [*module.named_parameters(), *module.named_buffers()]:  # Torch would make inputs of these.
        delattr(module, name)
        setattr(module, name, constant.detach())
    return module, outputs


class _Lowering(GraphLowering):
    wrapper_code: "_Calls"

    def init_wrapper_code(self, *args: Any, **kwargs: Any) -> None:
        super().init_wrapper_code(*args, **kwargs)
        self.wrapper_code = _Calls()


class _Calls(CppWrapperCpu):
    """Writes the calls of the kernels as the `run_graph` of runtime.h, with no Python module around it.

    Attributes:
        kept: Describes the constants and the buffers, which are bound after the inputs and the outputs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[dict[str, Any]] = []

    def write_header(self) -> None:
        pass

    def add_device_include(self, device: str) -> None:
        pass

    def generate_end(self, result: object) -> None:
        pass

    def write_wrapper_decl(self) -> None:
        self.prefix.writeline("static void run_graph(Binding& binding) {")
        for place, name in enumerate(V.graph.graph_inputs):
            self.prefix.writeline(f"Kept {name} = kept(binding, {place});")
        for name, constant in V.graph.constants.items():
            self.prefix.writeline(self._keep(name, description(constant, with_values=True)))

    def make_buffer_allocation(self, buffer: Any) -> str:
        example = buffer.get_example()
        padded = list(V.graph.get_allocation_size(buffer)) != list(example.shape)
        if padded or example.nbytes > LARGEST_KEPT_BYTES:
            return super().make_buffer_allocation(buffer)
        return self._keep(buffer.get_name(), description(example))

    def _keep(self, name: str, described: dict[str, Any]) -> str:
        place = len(V.graph.graph_inputs) + len(self.kept)
        self.kept.append(described)
        return f"Kept {name} = kept(binding, {place});"
