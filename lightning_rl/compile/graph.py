"""A graph that stands for some eager work, and the check that it still does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from lightning_rl.compile import cache as saved
from lightning_rl.compile import inductor
from lightning_rl.compile.fingerprint import Attributes, Fingerprint, fingerprint, undone
from lightning_rl.compile.inductor import Graph
from lightning_rl.errors import NotCompilableError, UsageError
from lightning_rl.networks.modes import TRACING

Work = Callable[[list[Tensor]], Sequence[Tensor]]

_TRUSTED: WeakSet["CheckedGraph"] = WeakSet()


def doubt_graphs() -> None:
    """Have each graph checked before its next call. Code that has run may have changed anything, even a global."""
    _TRUSTED.clear()


class CheckedGraph:
    """Does what `work` does, for contiguous inputs with the shapes and types of `examples`.

    The work may use any Python, and any tensors beside its inputs. Making or checking the graph leaves no trace on
    those or on the random streams.

    Args:
        prepare: Called before the work is recorded, each time.
        owners: Returns the objects whose attributes the work must leave alone, as a graph would not change them.

    Raises:
        NotCompilableError: If no graph can stand for the work. `check` raises it once the work has become another.
    """

    def __init__(
        self,
        work: Work,
        examples: list[Tensor],
        prepare: Callable[[], None] = lambda: None,
        owners: Callable[[], Iterable[object]] = tuple,
    ) -> None:
        self._work = work
        self._prepare = prepare
        self._owners = owners
        self._called = False
        examples = _copies(examples)
        with _recording():
            prepare()
            self._graph, found = _find_or_build(partial(work, examples), examples, list(owners()))
            self._checksum = found.checksum
            self._state = [tensor.detach() for tensor in found.state]
            with undone(self._state):
                self._graph(self._state + examples)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Run the graph. The caller has made sure that it is not `in_doubt`."""
        self._called = True
        return self._graph(self._state + inputs)

    @property
    def in_doubt(self) -> bool:
        """Whether it needs a `check`. It does after its first call too: values of that call may have leaked into it."""
        return self._called and self not in _TRUSTED

    def check(self, inputs: list[Tensor]) -> None:
        """Do the work eagerly, see that it has the graph's operations, and take over the tensors that it now uses."""
        examples = _copies(inputs)
        with _recording():
            self._prepare()
            now = _repeatable(partial(self._work, examples), examples, list(self._owners()))
        if now.checksum != self._checksum:
            raise NotCompilableError("its work has changed; keep what changes in a buffer")
        pairs = zip(now.state, self._state, strict=True)
        if any(not tensor.is_cpu and tensor.data_ptr() != held.data_ptr() for tensor, held in pairs):
            raise NotCompilableError("a tensor on the device has moved; change it in place")
        self._state = [tensor.detach() for tensor in now.state]
        _TRUSTED.add(self)


def _copies(examples: list[Tensor]) -> list[Tensor]:
    """Two examples that are one tensor would be one input."""
    return [example.clone(memory_format=torch.contiguous_format) for example in examples]


@contextmanager
def _recording() -> Iterator[None]:
    token = TRACING.set(True)
    try:
        with torch.no_grad():
            yield
    except (NotCompilableError, UsageError):
        raise
    except Exception as error:  # Tracing and the C++ or Triton build fail in many ways, none of them fatal.
        reason = next(iter(str(error).strip().splitlines()), "")
        raise NotCompilableError(f"of {type(error).__name__}: {reason}") from error
    finally:
        TRACING.reset(token)


def _repeatable(work: Callable[[], Sequence[Tensor]], examples: list[Tensor], owners: list[object]) -> Fingerprint:
    """Return the fingerprint of work that counts nothing in Python, and draws from no generator of its own."""
    with Attributes(owners) as before:
        found = fingerprint(work, examples)
        if name := before.first_changed():
            raise NotCompilableError(f"its work changes {name}; keep that in a buffer, and draw from torch")
    return found


def _find_or_build(
    work: Callable[[], Sequence[Tensor]], examples: list[Tensor], owners: list[object]
) -> tuple[Graph, Fingerprint]:
    """Return the graph, whose inputs are the fingerprint's state and then the examples."""
    with Attributes(owners):
        fingerprint(work, examples)  # A first run may differ, as by filling a cache.
        found = _repeatable(work, examples, owners)
        if not found.matches(fingerprint(work, examples)):
            raise NotCompilableError("its work differs from one call to the next; keep what changes in a buffer")
    state = [tensor.detach() for tensor in found.state]
    on_cpu = all(tensor.is_cpu for tensor in state + examples)
    if on_cpu and (graph := saved.saved(found.checksum)) is not None:
        return graph, found
    with undone(state):
        traced = inductor.trace(work, found.state + examples)
        if on_cpu:
            return saved.saved_or_built(found.checksum, partial(inductor.for_cpu, traced, state + examples)), found
        return inductor.for_device(traced, state), found
