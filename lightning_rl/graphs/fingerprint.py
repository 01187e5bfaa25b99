"""Telling what graph a function would give, without tracing it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary


@dataclass(eq=False)
class Fingerprint:
    """What one run of some work did.

    Attributes:
        checksum: Of every operation, with its shapes, its numbers and the sources of its tensors. So it covers whatever
            shapes the graph, be it an argument, a user's code, a global variable or a file.
        outside: The tensors that the work used, but neither was given nor made.
    """

    checksum: str
    outside: list[Tensor]

    def matches(self, other: "Fingerprint") -> bool:
        """Whether the two runs did the same with the same tensors."""
        return self.checksum == other.checksum and list(map(id, self.outside)) == list(map(id, other.outside))


def fingerprint(work: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Fingerprint:
    """Run `work` eagerly, and note what it does with `inputs`."""
    recorder = _Recorder()
    recorder.note(list(inputs), made=True)
    with recorder:
        outputs = work()
    recorder.note(outputs)
    return Fingerprint(hashlib.sha256(repr(recorder.notes).encode()).hexdigest(), recorder.outside)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.notes: list[object] = []
        self.outside: list[Tensor] = []
        self._numbers = WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.lift_fresh.default:  # A constant, as from `torch.tensor`.
            self.notes.append(result.tolist())
        elif op.namespace != "profiler":
            self.note([str(op), args, [*(kwargs or {}).items()]])
        self.note(None if op.namespace == "profiler" else result, made=True)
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
            self.outside += [] if made else [value]
            first = self._numbers.setdefault(value, len(self.notes))
            self.notes.append((first, value.shape, value.stride(), value.dtype, value.device))
        else:
            self.notes.append(("tensor", self._numbers[value]))
