"""The operations that a graph holds in another form than eager code runs them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_rl.compile import products
from lightning_rl.errors import NotCompilableError

aten = torch.ops.aten

NEGLIGIBLE = 1e-32
# Inductor's options that bear on the code that it writes for a CPU.
CPU_OPTIONS: dict[str, Any] = products.options()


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


def _lower_product(left: Tensor, right: Tensor) -> object:
    return products.product(left, right) if products.suits(left, right) else NotImplemented


def _lower_addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> object:
    """The compiler joins the bias with what follows."""
    if scales or not products.suits(left, right):
        return NotImplemented
    return products.product(left, right) + bias


LOWERED: dict[Any, Callable[..., Any]] = {
    aten._fused_adamw_.tensor_lr: _lower_adamw,
    aten.addmm.default: _lower_addmm,
    aten.mm.default: _lower_product,
    aten.bmm.default: _lower_product,
}
