"""Telling what graph a function would give, without tracing it."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary


def fingerprint(work: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> str | None:
    """Run `work` eagerly, and sum up every operation, with its shapes, its numbers and the sources of its tensors.

    So whatever shapes the graph is covered, be it an argument, a user's code, a global variable or a file. The result
    is None if the work uses a tensor that it neither was given nor made, since a saved graph could not follow that one.
    """
    recorder = _Recorder()
    recorder.note(list(inputs), made=True)
    with recorder:
        outputs = work(*inputs)
    recorder.note(outputs)
    return hashlib.sha256(repr(recorder.notes).encode()).hexdigest() if recorder.complete else None


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.notes: list[object] = []
        self.complete = True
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
        """Add a value to the notes. A tensor goes by the place at which it was made."""
        if isinstance(value, list | tuple):
            self.notes.append(("list", len(value)))
            for item in value:
                self.note(item, made)
        elif not isinstance(value, Tensor):
            self.notes.append(value)
        elif made:
            first = self._numbers.setdefault(value, len(self.notes))
            self.notes.append((first, value.shape, value.stride(), value.dtype, value.device))
        else:
            self.complete &= value in self._numbers
            self.notes.append(("tensor", self._numbers.get(value)))
