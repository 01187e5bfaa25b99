"""The operations that a graph holds in another form than eager code runs them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_rl.errors import NotCompilableError

# From these sizes on, a product repays the call of an operator of our own.
MANY_ROWS, MANY_MULTIPLICATIONS = 1024, 2**25
NEGLIGIBLE = 1e-32
# Inductor's options that bear on the code that it writes for a CPU.
CPU_OPTIONS: dict[str, Any] = {}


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
        average = averages[index].copy_(_flushed(averages[index].lerp(gradient, 1 - first)))
        square = squares[index].copy_(_flushed(squares[index].lerp(gradient**2, 1 - second)))
        change = step_sizes[index] * average / (square.sqrt() * corrections[index] + settings["eps"])
        weights.copy_((weights * (1 - rate * decay) if decay else weights) - change)


def _flushed(moment: Tensor) -> Tensor:
    """A dead unit's moments would decay to subnormal numbers and stay there. Intel's processors are slow at those."""
    return moment.masked_fill(moment.abs() < NEGLIGIBLE, 0.0)


def _lower_addmm(bias: Tensor | None, rows: Tensor, weights: Tensor, **scales: float) -> object:
    """Give a large product of many rows to oneDNN, which is quicker at it than MKL on AMD's processors."""
    large = len(rows) >= MANY_ROWS and rows.numel() * weights.shape[1] >= MANY_MULTIPLICATIONS
    plain = not scales and (bias is None or bias.shape == weights.shape[1:]) and rows.is_contiguous()
    in_mkl = rows.is_cpu and rows.dtype == torch.float32 and torch.backends.mkl.is_available()
    return _linear(rows, weights.T, bias) if large and plain and in_mkl else NotImplemented


@torch.library.custom_op("lightning_rl::linear", mutates_args=())
def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Inductor itself takes this operator only with frozen weights."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


_linear.register_fake(lambda rows, weight, _: rows.new_empty(len(rows), len(weight)))

LOWERED: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._fused_adamw_.tensor_lr: _lower_adamw,
    torch.ops.aten.addmm.default: _lower_addmm,
    torch.ops.aten.mm.default: partial(_lower_addmm, None),
}
