"""A recurrent layer for a compiled graph, whose size then does not grow with the length of the sequences.

Only the two loops over time are operators of their own. Once every state is known, all steps are worked out again side
by side, and autograd differentiates that. Tensors are `[time, batch, ...]`, and a state's parts are joined.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rl.networks.cells import CELLS


def scan(from_input: Tensor, state: Tensor, weight: Tensor, bias: Tensor, is_init: Tensor) -> Tensor:
    """Return the state after each step. It is zeroed before the steps that `is_init` marks."""
    states = _forward_in_time(*(x.detach() for x in (from_input, state, weight, bias)), is_init)
    if not torch.is_grad_enabled():
        return states
    before = torch.cat([state[None], states[:-1]]).masked_fill(is_init, 0.0).split(weight.shape[1], -1)
    from_state = F.linear(before[0], weight, bias)
    again = torch.cat(CELLS[len(before)](from_input, from_state, before[-1]), -1)
    return _ThroughTime.apply(again, *(x.detach() for x in (from_input, from_state, before[-1], weight)), is_init)


class _ThroughTime(torch.autograd.Function):
    """Passes the states on. Its backward adds to each one's gradient what comes back from all later steps."""

    @staticmethod
    def forward(context: Any, states: Tensor, *step: Tensor) -> Tensor:
        context.save_for_backward(*step)
        return states.clone()

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = outer
        from_input, from_state, last, weight, is_init = context.saved_tensors
        size = weight.shape[1]
        with torch.enable_grad():
            sources = [from_state.detach().requires_grad_(), last.detach().requires_grad_()]
            parts = CELLS[gradient.shape[-1] // size](from_input, *sources)
            # A unit depends only on its own gates and last part, so the gradient of a sum is the whole Jacobian.
            slopes = [torch.cat(torch.autograd.grad(part.sum(), sources, retain_graph=True), -1) for part in parts]
        jacobian = torch.stack([x.masked_fill(is_init, 0.0) for x in slopes], 2).unflatten(-1, (-1, size))
        identity = torch.eye(size, device=weight.device, dtype=weight.dtype)
        to_state = torch.cat([weight, identity]) if len(parts) == 1 else torch.block_diag(weight, identity)
        return _backward_in_time(gradient, jacobian, to_state), None, None, None, None, None


@torch.library.custom_op("lightning_rl::forward_in_time", mutates_args=())
def _forward_in_time(from_input: Tensor, state: Tensor, weight: Tensor, bias: Tensor, is_init: Tensor) -> Tensor:
    states = state.new_empty(len(from_input), *state.shape)
    transposed = weight.T
    cell = CELLS[count := state.shape[1] // weight.shape[1]]
    for gates, reset, after in zip(from_input, is_init, states, strict=True):
        parts = state.masked_fill(reset, 0.0).chunk(count, 1)
        state = torch.cat(cell(gates, torch.addmm(bias, parts[0], transposed), parts[-1]), 1, out=after)
    return states


@torch.library.custom_op("lightning_rl::backward_in_time", mutates_args=())
def _backward_in_time(gradient: Tensor, jacobian: Tensor, to_state: Tensor) -> Tensor:
    """`jacobian` is `[time, batch, parts, sources, units]`, and `to_state` takes the sources back to the state."""
    total = gradient.clone(memory_format=torch.contiguous_format)
    steps = total.unbind()
    by_part = total.view(*jacobian.shape[:3], 1, -1).unbind()
    slopes = jacobian.unbind()
    for time in range(len(steps) - 1, 0, -1):
        steps[time - 1].addmm_((by_part[time] * slopes[time]).sum(1).flatten(1), to_state)
    return total


_forward_in_time.register_fake(lambda from_input, state, *_: state.new_empty(len(from_input), *state.shape))
_backward_in_time.register_fake(lambda gradient, *_: gradient.new_empty(gradient.shape))
