"""Pickles of numpy arrays and plain containers, opened without running anything that they name.

The file never reaches numpy's own constructors, which would allocate any size or trust any pointer that it gave them.
It gets stand-ins, which only view the bytes that the file really holds.
"""

import mmap
import pickle
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.episodic import from_episodes
from lightning_rl.datasets.flat import from_flat
from lightning_rl.datasets.options import ReadOptions


def read_pickle(path: Path, options: ReadOptions) -> Trajectories:
    """Read a list of episodes, as Decision Transformer and CS285 store them, or a dict of flat arrays."""
    options.check_size(path.stat().st_size)
    content = load_plain(path)
    if isinstance(content, dict):
        return replace(from_flat(content, options), format="pickle of flat arrays")
    if isinstance(content, list | tuple):
        content = list(content)
        return replace(from_episodes(_handed_over(content), options), format="pickle of episodes")
    raise Unreadable(f"it holds a {type(content).__name__}, not a list of episodes or a dict of arrays")


def _handed_over(items: list[object]) -> Iterator[object]:
    """Yield each item and drop the list's reference to it."""
    items.reverse()
    while items:
        yield items.pop()


def load_plain(path: Path) -> object:
    """Unpickle a file that holds only numpy arrays, numbers, text and plain containers."""
    with path.open("rb") as file:
        try:
            _check_declared_lengths(file.fileno())
            return _resolve(_Unpickler(file, encoding="latin1").load(), {})
        except Unreadable:
            raise
        except Exception as error:  # A damaged stream can raise nearly anything.
            raise Unreadable(f"the pickle is cut off or damaged ({error})") from None


def _check_declared_lengths(descriptor: int) -> None:
    """Walk the stream without building it, since the unpickler allocates what a length or memo index asks for."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as stream:
        for opcode, argument, _ in pickletools.genops(stream):  # type: ignore[arg-type]
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(stream):
                raise ValueError("it declares more than it holds")


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind == "V":
            raise Unreadable("the pickle holds a structured array; save each field as an array of its own")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.value: object = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        if dtype.dtype.hasobject:
            self.value = _nested(data, shape)
        else:
            self.value = _view(data, dtype, shape, "F" if fortran else "C")


def _nested(items: list[Any], shape: tuple[int, ...]) -> Any:
    """Return the items of an object array as nested lists."""
    for size in reversed(shape[1:]):
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return items if shape else items[0]


def _view(data: str | bytes, dtype: _Dtype, shape: Any, order: Any = "C", axes: Any = None) -> np.ndarray:
    array = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.dtype)
    return array.reshape(shape).transpose(axes) if axes is not None else array.reshape(shape, order=order)


def _bytes(data: str | bytes = b"", *_: object) -> bytes:
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _view(data, dtype, ())[()],
    "numpy.core.numeric._frombuffer": _view,
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.list": lambda: [],
    "builtins.dict": lambda: {},
    "builtins.set": lambda items=(): set(items),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        known = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if known not in _STAND_INS:
            raise Unreadable(
                f"the pickle holds a {module}.{name}, and only numpy arrays and plain containers are opened. "
                "Save the episodes as dicts of arrays"
            )
        # A new function each time, because a pickle can set attributes on whatever it is given.
        return lambda *arguments: _STAND_INS[known](*arguments)


def _resolve(value: object, seen: dict[int, object]) -> object:
    """Replace the array stand-ins by their arrays, visiting a shared container once."""
    if not isinstance(value, _Array | dict | list | tuple):
        return value
    if id(value) not in seen:
        if isinstance(value, _Array):
            seen[id(value)] = _resolve(value.value, seen)
        elif isinstance(value, dict):
            seen[id(value)] = {key: _resolve(item, seen) for key, item in value.items()}
        else:
            seen[id(value)] = [_resolve(item, seen) for item in value]
    return seen[id(value)]
