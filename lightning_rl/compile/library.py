"""A graph that was built into a C++ library, and calling it. Opening one needs neither Inductor nor a compiler."""

import ctypes
import json
import tempfile
import weakref
from array import array
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.errors import NotCompilableError


class Library:
    """One live copy of a built graph, with working memory of its own. One thread at a time may call it.

    It looks at its inputs only when they come in another list than last time, so a list must not be edited. They must
    have the shapes, strides and types that it was built for.
    """

    def __init__(self, contents: bytes) -> None:
        # The system knows an open library by its path, and crashes if the file is then changed.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            file = Path(folder, "graph.library")
            file.write_bytes(contents)
            code = ctypes.CDLL(str(file))
        code.graph_open.restype = ctypes.c_void_p
        code.graph_run.restype = ctypes.c_char_p
        code.graph_tensors.restype = ctypes.c_char_p
        self.contents = contents
        self._code = code
        self._run = code.graph_run
        self._binding = ctypes.c_void_p(code.graph_open())
        weakref.finalize(self, code.graph_close, self._binding).atexit = False
        tensors = json.loads(code.graph_tensors())
        self._written: list[int] = tensors["written"]
        self._outputs = [_made(**each) for each in tensors["outputs"]]
        self._own = self._outputs + [_made(**each) for each in tensors["kept"]]
        self._own_pointers = _pointers(self._own)
        self._inputs: list[Tensor] | None = None

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if inputs is not self._inputs:
            self._bind(inputs)
        if error := self._run(self._binding):
            raise RuntimeError(error.decode(errors="replace"))
        if not self._outputs:
            return []
        return [output.clone() for output in self._outputs]

    def check_apart(self, inputs: list[Tensor]) -> None:
        """Refuse inputs that overlap where one is written, since the graph may reorder its reads and writes."""
        memory = [_memory_of(tensor) for tensor in inputs]
        for written in (memory[place] for place in self._written):
            if any(np.shares_memory(written, other) for other in memory if other is not written):
                raise NotCompilableError("it changes a tensor that shares its memory with another")

    def _bind(self, inputs: list[Tensor]) -> None:
        if self._inputs is None:
            self.check_apart(inputs)
        pointers = _pointers(inputs) + self._own_pointers
        address, count = pointers.buffer_info()
        self._code.graph_bind(self._binding, ctypes.c_void_p(address), ctypes.c_size_t(count))
        self._inputs = inputs


def description(tensor: Tensor, with_values: bool = False) -> dict[str, Any]:
    """Return what a library needs in order to make such a tensor."""
    described = {"shape": tensor.shape, "stride": tensor.stride(), "dtype": str(tensor.dtype).removeprefix("torch.")}
    if with_values and tensor.numel():
        extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        described["values"] = ctypes.string_at(tensor.data_ptr(), extent * tensor.itemsize).hex()
    return described


def _made(shape: list[int], stride: list[int], dtype: str, values: str = "") -> Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device="cpu")
    if values:
        ctypes.memmove(tensor.data_ptr(), bytes.fromhex(values), len(values) // 2)
    return tensor


def _pointers(tensors: list[Tensor]) -> "array[int]":
    return array("Q", [tensor._cdata for tensor in tensors])


def _memory_of(tensor: Tensor) -> np.ndarray:
    """Return an array at the tensor's addresses. Numpy lacks some of torch's types."""
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{tensor.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (tensor.data_ptr() or 1, True)}))
