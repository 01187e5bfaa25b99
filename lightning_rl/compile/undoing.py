"""Running eager work so that it leaves no trace on tensors, at a cost that follows what it writes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_rl.seeding import isolated

aten = torch.ops.aten
# The normalising operators update these, though their schemas do not say so.
STATISTICS = ("running_mean", "running_var")
# The operators that write only some places of their first argument, by how they name the places.
BY_INDICES = {aten.index_put_, aten._index_put_impl_}
BY_SLICES = {aten.index_copy_, aten.index_add_, aten.index_fill_, aten.index_reduce_}
BY_ELEMENTS = {aten.scatter_, aten.scatter_add_, aten.scatter_reduce_}


@contextmanager
def undone() -> Iterator[set[torch.UntypedStorage]]:
    """Run or trace eager work, and leave no trace on the random streams or on the tensors that there were before it.

    Yields a set that collects the storages of those that it writes.
    """
    with isolated(), ExitStack() as undo, _Saver(undo) as saver:
        yield saver.written


class _Saver(TorchDispatchMode):
    """Before each operation, adds to `undo` a call that puts back what the operation is about to overwrite."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self.written: set[torch.UntypedStorage] = set()
        self._undo = undo
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()
        self._saved: set[object] = set()

    def __torch_dispatch__(self, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (generator := kwargs.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        for place, name in _written(op):
            for tensor in _dense(args[place] if place < len(args) else kwargs.get(name)):
                if tensor.untyped_storage() not in self._made:
                    self.written.add(tensor.untyped_storage())
                    with no_dispatch():  # Or a trace would hold the saving too.
                        self._save(tensor, op, args)
        result = op(*args, **kwargs)
        if _makes_tensors(op):
            self._made.update(tensor.untyped_storage() for tensor in _dense(result))
        return result

    def _save(self, tensor: Tensor, op: Any, args: tuple[Any, ...]) -> None:
        view = tensor.detach()
        whole = (view.data_ptr(), view.shape, view.stride(), view.dtype, view.device)
        if torch.Tag.inplace_view in op.tags:  # It changes the shape, and no value.
            self._undo.callback(setattr, tensor, "data", view)
        elif put_back := _saved_places(view, op.overloadpacket, args):
            self._undo.callback(put_back)
        elif whole not in self._saved:
            self._saved.add(whole)
            self._undo.callback(view.copy_, view.clone())


def _saved_places(tensor: Tensor, operator: object, args: tuple[Any, ...]) -> Callable[[], object] | None:
    """Return a call that puts back the places that an operator writes, or None if it may write anywhere."""
    if operator in BY_INDICES:
        indices = [None if index is None else index.clone() for index in args[1]]
        return partial(aten.index_put_, tensor, indices, aten.index(tensor, indices))
    if operator in BY_SLICES:
        dim, index = args[1], args[2].to(torch.int64, copy=True)
        return partial(tensor.index_copy_, dim, index, tensor.index_select(dim, index))
    if operator in BY_ELEMENTS:
        dim, index = args[1], args[2].clone()
        return partial(tensor.scatter_, dim, index, tensor.gather(dim, index))
    return None


@cache
def _written(op: Any) -> list[tuple[int, str]]:
    """Return the place and the name of each argument that an operator writes."""
    arguments = enumerate(op._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.is_write or each.name in STATISTICS]


@cache
def _makes_tensors(op: Any) -> bool:
    """Whether an operator's results have memory of their own. `torch.tensor` ends in `lift_fresh`."""
    if op is aten._unsafe_view.default:  # Its schema hides that it gives a view.
        return False
    return op is aten.lift_fresh.default or all(each.alias_info is None for each in op._schema.returns)


def _dense(value: object) -> list[Tensor]:
    """Return the tensors in an argument or a result, less sparse ones and the stand-ins that tracing makes."""
    values = value if isinstance(value, list | tuple) else [value]
    strided = [each for each in values if isinstance(each, Tensor) and each.layout is torch.strided]
    return [each for each in strided if each.untyped_storage().device.type != "meta"]
