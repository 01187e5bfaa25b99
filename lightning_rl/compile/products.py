"""Matrix products by oneDNN's small kernels, which are over twice as quick as MKL's on AMD with AVX-512.

Every choice follows from the shapes and the number of threads, and one thread adds up each number, so a run repeats.
"""

import ctypes
import math
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

# The kernels that products.cpp calls, as the linker names them.
KERNELS = ("_ZN2at6native7cpublas6brgemmEllllllbPKfS3_Pfb", "_ZN6fbgemm14transpose_simdIfEEvllPKT_lPS1_l")
BLOCK = 64  # products.cpp has room to transpose so many rows or columns at a time.
MOST_ROWS = 1024
LONGEST_SIDE = 2**18  # With `MOST_ROWS`, this keeps oneDNN's offsets within their 32 bits.
SHARED_WORK = 2**21  # So many multiplications repay waking other threads.
MOST_WORK_ON_AVX2 = 2**24  # There MKL is the quicker for a larger product.


def _plain_product(left: Tensor, right: Tensor, turn_left: bool, turn_right: bool, *_: int, **out: Tensor) -> Tensor:
    """What products.cpp works out, with torch's usual kernels."""
    return torch.matmul(left.mT if turn_left else left, right.mT if turn_right else right, **out)


_ARGUMENTS = (
    "Tensor left, Tensor right, bool turn_left, bool turn_right, "
    "int count, int rows, int columns, int depth, int height, int width, int threads"
)
_OPERATORS = torch.library.Library("lightning_rl", "FRAGMENT")
_OPERATORS.define(f"product({_ARGUMENTS}) -> Tensor", tags=[torch.Tag.needs_contiguous_strides])
_OPERATORS.impl("product", _plain_product, "CompositeExplicitAutograd")
if hasattr(torch.Tag, "out"):  # Inductor finds this overload by its tag, and can then reuse the memory of results.
    _OPERATORS.define(f"product.out({_ARGUMENTS}, *, Tensor(a!) out) -> Tensor(a!)", tags=[torch.Tag.out])
    _OPERATORS.impl("product.out", _plain_product, "CPU")
OPERATOR = torch.ops.lightning_rl.product.default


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
    work = math.prod(left.shape[-2:]) * right.shape[-1]
    too_large = work > MOST_WORK_ON_AVX2 and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return plain and not too_large and max(*left.shape, *right.shape) <= LONGEST_SIDE and available()


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, in the form for a graph."""
    rows, depth = left.shape[-2:]
    columns = right.shape[-1]
    # These would fill only one place of each vector, or need all weights transposed for one use.
    if depth == 1 or columns == 1 or (rows == 1 and _lies_by_columns(right)):
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    count = math.prod(left.shape[:-2])
    threads = torch.get_num_threads() if left.numel() * columns >= SHARED_WORK else 1
    turn_left = _lies_by_columns(left)
    turn_right = _lies_by_columns(right)
    height = BLOCK if turn_left else min(max(math.ceil(rows / threads), BLOCK), MOST_ROWS)
    width = columns if count * math.ceil(rows / height) >= threads else BLOCK
    operands = (left.mT if turn_left else left, right.mT if turn_right else right)
    return OPERATOR(*operands, turn_left, turn_right, count, rows, columns, depth, height, width, threads)


def _lies_by_columns(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and not matrix.is_contiguous()


def options() -> dict[str, Any]:
    """Return the options with which Inductor builds products.cpp into a graph's own library."""
    if not available():
        return {}
    source = Path(__file__).with_suffix(".cpp").read_text()
    # Inductor writes `extern` before this text and `;` after it.
    return {"aot_inductor.custom_ops_to_c_shims": {OPERATOR: [f'"C++" {{\n{source}}}']}}


def give_back(graph: GraphModule) -> bool:
    """Have torch's usual kernels make a graph's products, as after a failed build. Return whether it has any."""
    nodes = graph.graph.find_nodes(op="call_function", target=OPERATOR)
    for node in nodes:
        node.target = _plain_product
    graph.recompile()
    return bool(nodes)
