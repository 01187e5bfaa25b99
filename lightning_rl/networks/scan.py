"""A recurrent layer for a compiled graph, whose size then does not grow with the length of the sequences.

Only the two loops over time are operators of their own. Once every state is known, all steps are worked out again side
by side, and autograd differentiates that. Tensors are `[time, batch, ...]`, and a state's parts are joined.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rl.networks.cells import CELLS

Step = Callable[..., Tensor]


def scan(from_input: Tensor, state: Tensor, weight: Tensor, bias: Tensor, is_init: Tensor) -> Tensor:
    """Return the state after each step. It is zeroed before the steps that `is_init` marks."""
    states = forward_in_time(*(x.detach() for x in (state, from_input, is_init, weight.T.contiguous(), bias)))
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
        nothing = torch.zeros_like(gradient[0])
        earlier = backward_in_time(nothing, gradient.flip(0), jacobian.flip(0), weight).flip(0)
        return gradient + torch.cat([earlier[1:], nothing[None]]), None, None, None, None, None


def _step_forward(state: Tensor, from_input: Tensor, is_init: Tensor, transposed: Tensor, bias: Tensor) -> Tensor:
    parts = state.masked_fill(is_init, 0.0).split(len(transposed), 1)
    return torch.cat(CELLS[len(parts)](from_input, torch.addmm(bias, parts[0], transposed), parts[-1]), 1)


def _step_backward(from_later: Tensor, gradient: Tensor, jacobian: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of the state before a step. `jacobian` is `[batch, parts, sources, units]`."""
    batch, parts, _, size = jacobian.shape
    sources = ((from_later + gradient).view(batch, parts, 1, size) * jacobian).sum(1)
    through_gates = sources[:, :-1].flatten(1) @ weight
    if parts == 1:
        return through_gates + sources[:, -1]
    return torch.cat([through_gates, sources[:, -1]], 1)


def loop(step: Step, state: Tensor, first: Tensor, second: Tensor, *weights: Tensor) -> Tensor:
    """Take a step for each time of two sequences, and return the state after each."""
    states = []
    for now in zip(first, second, strict=True):
        state = step(state, *now, *weights)
        states.append(state)
    return torch.stack(states)


def _define(name: str, weights: str) -> Callable[..., Tensor]:
    """Make the `loop` of one of the `STEPS` an operator."""
    OPERATORS.define(f"{name}(Tensor state, Tensor first, Tensor second, {weights}) -> Tensor")
    OPERATORS.impl(name, partial(loop, STEPS[name]), "CompositeExplicitAutograd")
    OPERATORS.impl(name, lambda state, first, *_: state.new_empty(len(first), *state.shape), "Meta")
    return getattr(torch.ops.lightning_rl, name)


STEPS: dict[str, Step] = {"forward_in_time": _step_forward, "backward_in_time": _step_backward}
OPERATORS = torch.library.Library("lightning_rl", "FRAGMENT")
forward_in_time = _define("forward_in_time", "Tensor transposed, Tensor bias")
backward_in_time = _define("backward_in_time", "Tensor weight")
