"""Pickles and files of `torch.save`, opened without running anything that they name.

A pickle never reaches numpy's own constructors, which would allocate any size or trust any pointer that it gave them.
It gets stand-ins, which only view the bytes that the file really holds.
"""

import importlib
import io
import mmap
import pickle
import pickletools
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions


def read_pickle(path: Path, options: ReadOptions) -> object:
    """Return what a file holds. A list gives up each item as it is read, so that its memory is freed."""
    options.check_size(path.stat().st_size)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        content = _load_plain(stream, file, len(stream), _Record)
    return _handed_over(content) if isinstance(content, list) else content


def _handed_over(items: list[object]) -> Iterator[object]:
    """Yield each item and drop the list's reference to it."""
    items.reverse()
    while items:
        yield items.pop()


def loads_plain(content: bytes, skip_calls: bool = False) -> object:
    """Unpickle bytes that hold only numpy arrays, numbers, text and plain containers.

    Args:
        skip_calls: Whether a call of anything else stands for its arguments, and is not refused. It is never made.
    """
    return _load_plain(content, io.BytesIO(content), len(content), _SkippedCall if skip_calls else _Record)


def _load_plain(stream: Any, file: IO[bytes], size: int, record: "type[_Record]") -> object:
    try:
        # The unpickler allocates what a length or a memo index asks for, so the stream is walked first.
        for opcode, argument, _ in pickletools.genops(stream):
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > size:
                raise ValueError("it declares more than it holds")
        return _resolve(_Unpickler(file, record).load(), {})
    except Unreadable:
        raise
    except Exception as error:  # A damaged stream can raise nearly anything.
        raise Unreadable(f"the pickle is cut off or damaged ({error})") from None


class _Record:
    """Stands in for an instance of any other class. A named tuple gives its items, and a dataclass its fields."""

    name = ""
    value: object

    def __new__(cls, *items: object) -> "_Record":
        self = super().__new__(cls)
        self.value = items
        return self

    def __init__(self, *_: object) -> None:
        """Only a pickle that calls the class comes here."""
        raise Unreadable(
            f"the pickle holds a {self.name}, and only numpy arrays and plain containers are opened. "
            "Save the episodes as dicts of arrays, tensors with torch.save, or a DataFrame as Parquet"
        )

    def __setstate__(self, state: object) -> None:
        self.value = state


class _SkippedCall(_Record):
    """Also stands in for what a call would return, such as the random generator within a space."""

    def __init__(self, *_: object) -> None:
        pass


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
    "collections.deque": lambda items=(), *_: list(items),
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.list": lambda: [],
    "builtins.dict": lambda: {},
    "builtins.set": lambda items=(): set(items),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], record: type[_Record]) -> None:
        super().__init__(file, encoding="latin1")
        self._record = record

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        known = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if known not in _STAND_INS:
            return type("Record", (self._record,), {"name": f"{module}.{name}"})
        # A new function each time, because a pickle can set attributes on whatever it is given.
        return lambda *arguments: _STAND_INS[known](*arguments)


def _resolve(value: object, seen: dict[int, object]) -> object:
    """Replace the stand-ins by what they hold, visiting a shared container once."""
    if not isinstance(value, _Array | _Record | dict | list | tuple):
        return value
    if id(value) not in seen:
        if isinstance(value, _Array | _Record):
            seen[id(value)] = _resolve(value.value, seen)
        elif isinstance(value, dict):
            seen[id(value)] = {key: _resolve(item, seen) for key, item in value.items()}
        else:
            seen[id(value)] = [_resolve(item, seen) for item in value]
    return seen[id(value)]


def is_torch_file(path: Path) -> bool:
    """Whether a file is an archive of `torch.save`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def load_tensors(path: Path, options: ReadOptions) -> object:
    """Return a file's content with its tensors as arrays, which are mapped from it."""
    torch = importlib.import_module("torch")
    with zipfile.ZipFile(path) as archive:
        options.check_size(sum(member.file_size for member in archive.infolist()))
    seen: dict[int, object] = {}

    def converted(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        if isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            is_dict = isinstance(value, Mapping)
            seen[id(value)] = {x: converted(value[x]) for x in value} if is_dict else list(map(converted, value))
        return seen.get(id(value), value)

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if isinstance(content, Mapping) and "state_dict" in content:
            raise Unreadable("it is a checkpoint, not a log")
        return converted(content)
    except pickle.UnpicklingError:
        raise Unreadable(
            "it holds more than tensors and plain containers, and nothing else is opened. Save a dict of tensors, "
            "such as a TensorDict's to_dict()"
        ) from None
    except (RuntimeError, TypeError, ValueError, EOFError, LookupError) as error:
        raise Unreadable(f"its tensors cannot be read ({error})") from None
