"""A graph that stands for some eager work, and the check that it still does."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from lightning_rl.compile import cache as saved
from lightning_rl.compile import inductor
from lightning_rl.compile.fingerprint import Fingerprint, fingerprint
from lightning_rl.compile.inductor import Graph
from lightning_rl.compile.side_effects import Attributes, Numbers
from lightning_rl.compile.undoing import undone
from lightning_rl.errors import NotCompilableError, UsageError
from lightning_rl.networks.modes import TRACING
from lightning_rl.seeding import isolated
from lightning_rl.tensors import Array

Work = Callable[[list[Tensor]], Sequence[Tensor]]
# As a share of the results' norm. It is far above what rounding gives, even in 16 bits.
LARGEST_ERROR = 0.05
CHANGED = "its work has changed, and a graph follows no new setting or layer, only tensors that change in place"
NO_COMPILER = (
    "There is no C++ compiler, so graphs run operator by operator, at a fraction of their speed. Install g++ or "
    "clang++, or name yours in the variable CXX."
)
TENSORS_ONLY = "change buffers in place, report with self.record, and draw from torch"

_GRAPHS: WeakSet["CheckedGraph"] = WeakSet()


def doubt_graphs() -> None:
    """Have each graph checked before its next call. Code that has run may have changed anything, even a global."""
    for graph in _GRAPHS:
        graph.doubt()


class CheckedGraph:
    """Does what `work` does, for inputs with the shapes and types of `examples`.

    The work may use any Python, and any tensors beside its inputs. Making or checking the graph leaves no trace on
    those or on the random streams. Inputs and results are copied to tensors that stay in place, so a call hands
    nothing over and allocates nothing, as a CUDA graph requires.

    Args:
        prepare: Called before the work is recorded, each time.
        owners: Returns the objects whose attributes the work must leave alone, as a graph would not change them.

    Attributes:
        outputs: The results of the last call. The next one overwrites them.
        in_doubt: Whether it needs a `check`. It does after its first call too, whose values may have leaked into it.

    Raises:
        NotCompilableError: If no graph can stand for the work. `check` raises it once the work has become another.
    """

    def __init__(
        self,
        work: Work,
        examples: Iterable[Array],
        prepare: Callable[[], None] = lambda: None,
        owners: Callable[[], Iterable[object]] = tuple,
    ) -> None:
        self._work = work
        self._prepare = prepare
        self._owners = owners
        self._inputs = [torch.as_tensor(x).detach().clone(memory_format=torch.contiguous_format) for x in examples]
        self._arrays = [_as_array(tensor) for tensor in self._inputs]
        self.outputs: list[Tensor] = []
        self.in_doubt = False
        self._checked = False
        self._numbers = Numbers()
        self._looked_at: int | None = None
        with _recording():
            prepare()
            self._graph, found = _find_or_build(self._work_in_place, list(owners()), self.outputs)
        self._checksum = found.checksum
        self._state = [tensor.detach() for tensor in found.state]
        if self.outputs:
            self._try_out([tensor for tensor in self._state if tensor.untyped_storage() in found.written])
        _GRAPHS.add(self)

    def _try_out(self, written: list[Tensor]) -> None:
        """Make one call and undo it. That builds a device's graph, and on a CPU shows a compiler's error."""
        with _recording(), undone():
            self._prepare()
            self._work_in_place()
            expected = _as_vector(self.outputs)
        before = [tensor.clone() for tensor in written]
        try:
            with _giving_up_on_errors(), isolated():
                self._graph(self._state)
            error = (_as_vector(self.outputs) - expected).norm()
        finally:
            for tensor, values in zip(written, before, strict=True):
                tensor.copy_(values)
        if error.is_cpu and expected.isfinite().all() and not error <= LARGEST_ERROR * (expected.norm() + 0.01):
            raise NotCompilableError("the compiler's graph does not give the eager results")

    def _work_in_place(self) -> list[Tensor]:
        results = self._work(self._inputs)
        if not self.outputs:
            self.outputs += [torch.zeros_like(result, memory_format=torch.contiguous_format) for result in results]
        if [result.shape for result in results] != [output.shape for output in self.outputs]:
            raise NotCompilableError(CHANGED)
        for output, result in zip(self.outputs, results, strict=True):
            output.copy_(result)
        return []

    def __call__(self, inputs: Iterable[Array] = ()) -> list[Tensor]:
        """Run the graph, and return `outputs`. The caller has made sure that it is not `in_doubt`."""
        self._take(inputs)
        self._graph(self._state)
        self.in_doubt = not self._checked
        return self.outputs

    def _take(self, inputs: Iterable[Array]) -> None:
        for tensor, array, values in zip(self._inputs, self._arrays, inputs, strict=True):
            if type(values) is np.ndarray:
                array[...] = values
            else:
                tensor.copy_(values.detach() if values.requires_grad else values)

    def doubt(self) -> None:
        """Have it checked before its next call."""
        self.in_doubt = True

    def needs_check(self, frames: int | None = None) -> bool:
        """Whether it is in doubt, as it also is once an env or a thread has changed a number that the work may read.

        Args:
            frames: Those of the run. It looks at the numbers only once while they stay the same.
        """
        if frames is None or frames != self._looked_at:
            self._looked_at = frames
            self.in_doubt = self.in_doubt or self._numbers.changed()
        return self.in_doubt

    def check(self, inputs: Iterable[Array] = ()) -> None:
        """Do the work eagerly, see that it has the graph's operations, and take over the tensors that it now uses."""
        self._take(inputs)
        with _recording():
            self._prepare()
            now, python = _repeatable(self._work_in_place, list(self._owners()))
        if now.checksum != self._checksum:
            raise NotCompilableError(CHANGED)
        moved = [x for x, held in zip(now.state, self._state, strict=True) if x.data_ptr() != held.data_ptr()]
        if not all(tensor.is_cpu for tensor in moved):
            raise NotCompilableError("a tensor on the device has moved; change it in place")
        if moved:
            self._state = [tensor.detach() for tensor in now.state]
        self._numbers.watch(python)
        self._checked = True
        self.in_doubt = False


def _as_array(tensor: Tensor) -> Array:
    """Return numpy's view of an input that may be given as an array."""
    return tensor.numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else None


def _as_vector(outputs: list[Tensor]) -> Tensor:
    """Join the real numbers. A choice between near ties may differ through rounding alone."""
    reals = [output.flatten().float() for output in outputs if output.is_floating_point()]
    return torch.cat(reals) if reals else torch.zeros(0)


@contextmanager
def _recording() -> Iterator[None]:
    token = TRACING.set(True)
    try:
        with _giving_up_on_errors(), torch.no_grad():
            yield
    finally:
        TRACING.reset(token)


@contextmanager
def _giving_up_on_errors() -> Iterator[None]:
    try:
        yield
    except (NotCompilableError, UsageError):
        raise
    except Exception as error:  # Tracing and the C++ or Triton build fail in many ways, none of them fatal.
        reason = next(iter(str(error).strip().splitlines()), "")
        raise NotCompilableError(f"of {type(error).__name__}: {reason}") from error


def _repeatable(work: Callable[[], Sequence[Tensor]], owners: list[object]) -> tuple[Fingerprint, Attributes]:
    """Return the fingerprint of work that changes nothing in Python, and the Python state that it ran in."""
    with Attributes(owners) as before:
        found = fingerprint(work, [])
        if name := before.first_changed():
            raise NotCompilableError(f"its work changes {name}, and a graph repeats no Python; {TENSORS_ONLY}")
    return found, before


def _find_or_build(
    work: Callable[[], Sequence[Tensor]], owners: list[object], outputs: list[Tensor]
) -> tuple[Graph, Fingerprint]:
    """Return the graph, whose inputs are the fingerprint's state."""
    with Attributes(owners):
        first = fingerprint(work, [])  # A first run may differ, as by filling a cache.
        found, _ = _repeatable(work, owners)
        if first.sets_up(found, outputs) or not found.matches(fingerprint(work, [])):
            raise NotCompilableError("its work differs from one call to the next; keep what changes in a buffer")
    state = [tensor.detach() for tensor in found.state]
    on_cpu = all(tensor.is_cpu for tensor in state)
    if on_cpu and (graph := saved.saved(found.checksum)) is not None:
        return graph, found
    if on_cpu and not inductor.has_compiler():
        warnings.warn(NO_COMPILER, stacklevel=1)
        with undone():
            return inductor.interpreted(work, found.state), found
    with undone():
        traced = inductor.trace(work, found.state)
    with isolated():
        if on_cpu:
            return saved.saved_or_built(found.checksum, partial(inductor.for_cpu, traced, state)), found
        return inductor.for_device(traced, state), found
