"""Matrix products by oneDNN's small kernels, which are over twice as quick as MKL's on an AMD processor."""

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

# The kernels that products.cpp calls, as the linker names them.
KERNELS = ("_ZN2at6native7cpublas6brgemmEllllllbPKfS3_Pfb", "_ZN6fbgemm14transpose_simdIfEEvllPKT_lPS1_l")
MOST_COLUMNS = 2**18  # oneDNN's offsets have 32 bits.

# Inductor finds the overload with `out` by its tag, and can then reuse the memory of results.
_OPERATORS = torch.library.Library("lightning_rl", "FRAGMENT")
_OPERATORS.define("product(Tensor left, Tensor right) -> Tensor", tags=[torch.Tag.flexible_layout])
_OPERATORS.impl("product", torch.matmul, "CompositeExplicitAutograd")
if hasattr(torch.Tag, "out"):
    _OPERATORS.define("product.out(Tensor left, Tensor right, *, Tensor(a!) out) -> Tensor(a!)", tags=[torch.Tag.out])
    _OPERATORS.impl("product.out", torch.matmul, "CPU")
product = torch.ops.lightning_rl.product.default


@cache
def available() -> bool:
    """Whether this processor and this build of torch have the kernels."""
    suited = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (suited and torch.backends.mkldnn.is_available() and hasattr(torch.Tag, "out")):
        return False
    library = ctypes.CDLL(torch._C.__file__)  # A name is also looked for in the libraries that this one links.
    return all(hasattr(library, name) for name in KERNELS)


def suits(left: Tensor, right: Tensor) -> bool:
    """Whether the kernels take the product of two matrices, or of two stacks of them."""
    plain = all(side.is_cpu and side.dtype == torch.float32 and side.numel() > 0 for side in (left, right))
    return plain and right.shape[-1] <= MOST_COLUMNS and available()


def options() -> dict[str, Any]:
    """Return the options with which Inductor builds products.cpp into a graph's own library."""
    if not available():
        return {}
    source = Path(__file__).with_suffix(".cpp").read_text()
    # Inductor writes `extern` before this text and `;` after it.
    return {"aot_inductor.custom_ops_to_c_shims": {product: [f'"C++" {{\n{source}}}']}}


def give_back(graph: GraphModule) -> bool:
    """Have torch's usual kernels make a graph's products, as after a failed build. Return whether it has any."""
    nodes = graph.graph.find_nodes(op="call_function", target=product)
    for node in nodes:
        node.target = torch.ops.aten.matmul.default
    graph.recompile()
    return bool(nodes)
