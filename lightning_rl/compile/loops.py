"""A recurrent layer's loops over time, as a graph runs them on a CPU: by calling a small graph for each step.

Written out in the large graph, the steps would take minutes to build. Importing this file puts it to use.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import torch
from torch import Tensor

from lightning_rl.compile import inductor
from lightning_rl.compile.graph import CheckedGraph
from lightning_rl.errors import NotCompilableError
from lightning_rl.networks import scan
from lightning_rl.networks.modes import TRACING, full_precision

Layout = tuple[torch.Size, torch.dtype]
FEWEST_STEPS = 4  # A shorter loop would not repay its build.
MOST_BYTES = 2**24  # A compiled loop keeps a copy of its inputs, and on larger ones Python's share is small.


class _CompiledLoop:
    """Does what `scan.loop` does, for tensors of these layouts."""

    def __init__(self, step: scan.Step, layouts: tuple[Layout, ...]) -> None:
        self._step = step
        self._inputs = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in layouts]
        state, first, *_ = self._inputs
        self._states = state.new_zeros(len(first), *state.shape)
        self._time = state.new_zeros(1, dtype=torch.int64)
        self._graph = CheckedGraph(self._advance, [])

    def _advance(self, _: list[Tensor]) -> list[Tensor]:
        state, first, second, *weights = self._inputs
        after = self._step(state, first[self._time][0], second[self._time][0], *weights)
        self._states[self._time] = after
        state.copy_(after)
        self._time += 1
        return []

    def __call__(self, *inputs: Tensor) -> Tensor:
        torch._foreach_copy_(self._inputs, inputs)
        self._time.zero_()
        for _ in range(len(self._states)):
            self._graph()
        return self._states.clone()


@lru_cache(maxsize=32)
def _loop_for(step: scan.Step, layouts: tuple[Layout, ...], thread: int) -> Callable[..., Tensor]:
    """A compiled loop has working memory, so each thread needs its own."""
    if inductor.has_compiler():
        with suppress(NotCompilableError), torch.inference_mode(False), full_precision(torch.device("cpu")):
            return _CompiledLoop(step, layouts)
    return partial(scan.loop, step)


def _loop(step: scan.Step, *inputs: Tensor) -> Tensor:
    worthwhile = len(inputs[1]) >= FEWEST_STEPS and sum(each.nbytes for each in inputs) <= MOST_BYTES
    if TRACING.get() or not worthwhile:
        return scan.loop(step, *inputs)
    layouts = tuple((each.shape, each.dtype) for each in inputs)
    return _loop_for(step, layouts, threading.get_ident())(*inputs)


for _name, _step in scan.STEPS.items():
    scan.OPERATORS.impl(_name, partial(_loop, _step), "CPU")
