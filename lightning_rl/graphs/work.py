"""From a function over tensors to a graph that does the same."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_rl.errors import NotCompilableError, UsageError
from lightning_rl.graphs import inductor, saved
from lightning_rl.graphs.fingerprint import fingerprint
from lightning_rl.graphs.inductor import Graph
from lightning_rl.networks.modes import TRACING
from lightning_rl.seeding import isolated


def as_graph(work: Callable[[list[Tensor]], Sequence[Tensor]], state: list[Tensor], examples: list[Tensor]) -> Graph:
    """Return a graph that does what `work` does, for contiguous inputs with the shapes and types of `examples`.

    The work may use any Python, but what changes from call to call must reach it as a tensor. Making the graph leaves
    no trace on `state` or on the random streams.

    Args:
        state: The tensors that the work reads or changes in place, beside its inputs.
    """
    # Two examples that are one tensor would be one input.
    examples = [example.clone(memory_format=torch.contiguous_format) for example in examples]
    token = TRACING.set(True)
    try:
        with undone(state), torch.no_grad():
            graph, held = _find_or_build(lambda: work(examples), state, examples)
            graph(held + examples)
    except (NotCompilableError, UsageError):
        raise
    except Exception as error:  # Tracing and the C++ or Triton build fail in many ways, none of them fatal.
        reason = next(iter(str(error).strip().splitlines()), "")
        raise NotCompilableError(f"of {type(error).__name__}: {reason}") from error
    finally:
        TRACING.reset(token)
    return lambda inputs: graph(held + inputs)


def _find_or_build(
    work: Callable[[], Sequence[Tensor]], state: list[Tensor], examples: list[Tensor]
) -> tuple[Graph, list[Tensor]]:
    """Return the graph, and the tensors that come before the examples among its inputs."""
    on_cpu = all(tensor.is_cpu for tensor in state + examples)
    latest = fingerprint(work, state + examples)
    if on_cpu and (found := saved.saved(latest.checksum)) is not None:
        return found, [tensor.detach() for tensor in state + latest.outside]
    traced = inductor.trace(work, state + latest.outside + examples)
    # A first run may differ, as by filling a cache. After that, a graph can only stand for work that repeats itself.
    if not latest.matches(latest := fingerprint(work, state + examples)):
        traced = inductor.trace(work, state + latest.outside + examples)
        if not latest.matches(fingerprint(work, state + examples)):
            raise NotCompilableError("its work differs from one call to the next; keep what changes in a buffer")
    held = [tensor.detach() for tensor in state + latest.outside]
    if not on_cpu:
        return inductor.for_device(traced, held), held
    return saved.saved_or_built(latest.checksum, lambda file: inductor.for_cpu(traced, held + examples, file)), held


@contextmanager
def undone(state: list[Tensor]) -> Iterator[None]:
    """Run a block that leaves no trace on `state` or on the random streams."""
    before = [tensor.detach().clone() for tensor in state]
    try:
        with isolated():
            yield
    finally:
        for tensor, values in zip(state, before, strict=True):
            tensor.detach().copy_(values)
