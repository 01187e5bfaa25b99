"""Telling what graph a function would give, without tracing it, and keeping from it what no graph can follow."""

import hashlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_rl.compile.undoing import undone
from lightning_rl.errors import NotCompilableError


@dataclass(eq=False)
class Fingerprint:
    """What one run of some work did.

    Attributes:
        checksum: Of every operation, with its shapes, its numbers and the sources of its tensors. So it covers whatever
            shapes the graph, be it an argument, a user's code, a global variable or a file.
        state: The tensors that the work used, but neither was given nor made: weights, buffers and any others.
        written: The memory of those of them that it changed.
    """

    checksum: str
    state: list[Tensor]
    written: set[torch.UntypedStorage]

    def matches(self, other: "Fingerprint") -> bool:
        """Whether the two runs did the same with the same tensors."""
        return self.checksum == other.checksum and list(map(id, self.state)) == list(map(id, other.state))

    def sets_up(self, later: "Fingerprint", outputs: Sequence[Tensor] = ()) -> bool:
        """Whether this first run set up tensors that change, apart from `outputs`. Undoing it would spoil them."""
        return bool((self.written ^ later.written) - {output.untyped_storage() for output in outputs})


def fingerprint(work: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Fingerprint:
    """Run `work` eagerly, note what it does with `inputs`, and undo its effect on tensors and the random streams."""
    recorder = _Recorder()
    recorder.note(list(inputs), made=True)
    with undone() as written:
        draws = _draws_outside_torch()
        with recorder, _NoValues():
            outputs = work()
        if _draws_outside_torch() != draws:
            raise NotCompilableError("it draws from numpy or random; draw from torch")
        recorder.note(outputs)
    state = recorder.state
    first_at: dict[int, int] = {}  # A graph takes its inputs to lie apart, so tying two of them makes other work.
    ties = [first_at.setdefault(tensor.data_ptr(), place) for place, tensor in enumerate(state)]
    notes = (recorder.notes, [constant.tolist() for constant in recorder.constants], ties)
    return Fingerprint(hashlib.sha256(repr(notes).encode()).hexdigest(), state, written)


def _draws_outside_torch() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _NoValues(TorchFunctionMode):
    """Refuses to hand a tensor's values to Python, where they would be logged, kept or branched on, and only once."""

    def __torch_function__(self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if use := _READS.get(function):
            raise NotCompilableError(f"its work reads a tensor's values with {use}; keep to tensors and self.record")
        return function(*args, **kwargs or {})


_READS = {
    Tensor.item: "item()",
    Tensor.tolist: "tolist()",
    Tensor.numpy: "numpy()",
    Tensor.__array__: "numpy",
    Tensor.__float__: "float()",
    Tensor.__bool__: "if or bool()",
    Tensor.__repr__: "print or str()",
    Tensor.__format__: "a format string",
}


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.notes: list[object] = []
        self.constants: list[Tensor] = []
        self.state: list[Tensor] = []
        self._numbers = WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        if op is torch.ops.aten.lift_fresh.default:  # A constant, as from `torch.tensor`.
            self.constants.append(args[0].clone())
        else:
            self.note([str(op), args, [*(kwargs or {}).items()]])
        result = op(*args, **kwargs or {})
        self.note(result, made=True)
        return result

    def note(self, value: object, made: bool = False) -> None:
        """Add a value to the notes. A tensor goes by the place at which it was made, or first used."""
        if isinstance(value, list | tuple):
            self.notes.append(("list", len(value)))
            for item in value:
                self.note(item, made)
        elif not isinstance(value, Tensor):
            self.notes.append(value)
        elif made or value not in self._numbers:
            if not made:
                self.state.append(value)
            first = self._numbers.setdefault(value, len(self.notes))
            self.notes.append((first, value.shape, value.stride(), value.dtype, value.device))
        else:
            self.notes.append(("tensor", self._numbers[value]))


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_USES: tuple[str, ...] = ("bool", "int", "float", "index", "hash", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_USES += ("getattr", "getitem", "contains", "len", "iter")


@contextmanager
def hidden(attributes: Sequence[tuple[object, str, str]]) -> Iterator[None]:
    """Run a block in which any use of some attributes fails. Each is an owner, a name, and what a user calls it."""
    values = [getattr(owner, name) for owner, name, _ in attributes]
    for owner, name, label in attributes:
        setattr(owner, name, _Unusable(label))
    try:
        yield
    finally:
        for (owner, name, _), value in zip(attributes, values, strict=True):
            setattr(owner, name, value)


class _Unusable:
    """A use that is not among its methods fails as well, though with a less helpful message."""

    def __init__(self, label: str) -> None:
        self.label = label

    def refuse(self, *_: object) -> NoReturn:
        raise NotCompilableError(f"loss reads {self.label}, which changes; hand it over in the batch or a buffer")


for _use in (*_USES, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(_Unusable, f"__{_use}__", _Unusable.refuse)
