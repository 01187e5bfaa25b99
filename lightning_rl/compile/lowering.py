"""The operations that a graph holds in another form than eager code runs them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_rl.compile import products
from lightning_rl.errors import NotCompilableError

aten = torch.ops.aten

NEGLIGIBLE = 1e-32
MOST_STACKED = 128
SHORT_AXIS = 7  # Inductor writes out a reduction over so few numbers, and joins it with its neighbours.
# tanh(x) / x as a ratio of polynomials in x^2, fitted for the least largest relative error. In float32 that is 4e-7.
TANH_NUMERATOR = (1.3419826e-08, 2.0661266e-05, 0.0034989961, 0.1338398, 1.0)
TANH_DENOMINATOR = (7.804731e-07, 0.00032910387, 0.025890207, 0.467173, 1.0)
TANH_LIMIT = 9.0  # Here the ratio gives exactly 1.
MANY_TANH = 128  # Fewer would not repay the longer build.
# Inductor's options that bear on the code that it writes for a CPU.
CPU_OPTIONS: dict[str, Any] = {
    "realize_opcount_threshold": 30,  # A `tanh` is then stored, where each of its uses would repeat it in the build.
    **products.options(),
}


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
    counts = torch.stack(steps)
    step_sizes = rate / (1 - (counts * math.log(first or 1e-30)).exp())
    corrections = (1 - (counts * math.log(second or 1e-30)).exp()).rsqrt()
    for index, (weights, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        average = averages[index].copy_(_flushed(averages[index].lerp(gradient, 1 - first)))
        square = squares[index].copy_(_flushed(squares[index].lerp(gradient**2, 1 - second)))
        change = step_sizes[index] * average / (square.sqrt() * corrections[index] + settings["eps"])
        weights.copy_((weights * (1 - rate * decay) if decay else weights) - change)


def _flushed(moment: Tensor) -> Tensor:
    """A dead unit's moments would decay to subnormal numbers and stay there. Intel's processors are slow at those."""
    return moment.masked_fill(moment.abs() < NEGLIGIBLE, 0.0)


def _lower_product(left: Tensor, right: Tensor) -> object:
    return products.multiply(left, right) if products.suits(left, right) else NotImplemented


def _lower_addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> object:
    """The compiler joins the bias with what follows."""
    if scales or not products.suits(left, right):
        return NotImplemented
    return products.multiply(left, right) + bias


def _lower_tanh(values: Tensor) -> object:
    """Inductor's own takes several times as long, which is a quarter of a small update."""
    if not values.is_cpu or values.dtype != torch.float32 or values.numel() < MANY_TANH:
        return NotImplemented
    values = values.clamp(-TANH_LIMIT, TANH_LIMIT)
    squares = values * values
    ratio = _polynomial(TANH_NUMERATOR, squares) / _polynomial(TANH_DENOMINATOR, squares)
    return (values * ratio).clamp(-1.0, 1.0)


def _polynomial(coefficients: tuple[float, ...], values: Tensor) -> Tensor:
    total = values * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * values + coefficient
    return total


def _lower_stack(numbers: list[Tensor], dim: int = 0) -> object:
    """Inductor would give each single number a loop and a view of its own, as for the norms of all gradients."""
    alike = all(each.ndim == 0 and each.is_cpu and each.dtype == numbers[0].dtype for each in numbers)
    if not alike or not 1 < len(numbers) <= MOST_STACKED:
        return NotImplemented
    places = torch.arange(len(numbers), dtype=torch.int32)
    stacked = numbers[0]
    for place, number in enumerate(numbers[1:], 1):
        stacked = torch.where(places == place, number, stacked)
    return stacked


def _lower_scan(reduce: Callable[..., Tensor], neutral: int, values: Tensor, dim: int, **options: Any) -> object:
    """Reduce each leading part of an axis by itself. On a short axis that is quicker than calling torch."""
    if options or not _is_short(values, values.size(dim) if values.ndim else 0):
        return NotImplemented
    return reduce(_leading_parts(values, dim, neutral), -1).movedim(-1, dim)


def _lower_cummax(values: Tensor, dim: int) -> object:
    if not _is_short(values, values.size(dim) if values.ndim else 0) or values.dtype == torch.bool:
        return NotImplemented
    parts = _leading_parts(values, dim, torch.iinfo(values.dtype).min)
    largest = parts.amax(-1)
    places = torch.arange(parts.shape[-1])
    found = (parts == largest[..., None]) & (places <= places[:, None])
    return largest.movedim(-1, dim), (places * found).amax(-1).movedim(-1, dim)


def _leading_parts(values: Tensor, dim: int, filler: int) -> Tensor:
    """Return `[..., length, length]`, where row `i` holds the axis up to place `i` and then the filler."""
    places = torch.arange(values.size(dim))
    return torch.where(places <= places[:, None], values.movedim(dim, -1)[..., None, :], filler)


def _lower_searchsorted(ends: Tensor, values: Tensor, **options: Any) -> object:
    plain = options.keys() <= {"side", "right"} and ends.ndim == 1 and ends.dtype == values.dtype
    if not plain or not _is_short(values, len(ends)):
        return NotImplemented
    if options.get("right") or options.get("side") == "right":
        return (ends <= values[..., None]).sum(-1)
    return (ends < values[..., None]).sum(-1)


def _is_short(values: Tensor, length: int) -> bool:
    """Whether these are whole numbers, whose results are exact in any order, and `length` is short."""
    whole = values.dtype in (torch.bool, torch.int32, torch.int64)
    return whole and values.is_cpu and 0 < length <= SHORT_AXIS


LOWERED: dict[Any, Callable[..., Any]] = {
    aten._fused_adamw_.tensor_lr: _lower_adamw,
    aten.addmm.default: _lower_addmm,
    aten.mm.default: _lower_product,
    aten.bmm.default: _lower_product,
    aten.stack.default: _lower_stack,
    aten.tanh.default: _lower_tanh,
    aten.cumsum.default: partial(_lower_scan, torch.sum, 0),
    aten.cumprod.default: partial(_lower_scan, torch.prod, 1),
    aten.cummax.default: _lower_cummax,
    aten.searchsorted.Tensor: _lower_searchsorted,
}
