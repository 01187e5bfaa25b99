"""Telling apart the arguments that a checkpoint cannot hold: functions, objects and large arrays."""

import dis
import functools
import inspect
import json
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np

from lightning_rl.arguments import class_path, hide_secrets, to_plain

# Part of a checksum's name. Bytecode differs between versions, and entries that only one side has are not compared.
VERSION = f"on Python {sys.version_info.minor}"
DEEPEST = 6


def code(function: object) -> int:
    """Sum up a function's code and the plain values that it is bound to. Any other callable counts by its class."""
    parts: list[object] = [to_plain(function)]
    if isinstance(function, functools.partial):
        parts = [code(function.func), to_plain([function.args, function.keywords])]
    elif inspect.isfunction(function):
        own = function.__code__
        bound = [*(function.__defaults__ or ()), *inspect.getclosurevars(function).nonlocals.values()]
        parts = [own.co_code, own.co_names, [x for x in (*own.co_consts, *bound) if isinstance(x, int | float)]]
    return zlib.crc32(repr(parts).encode())


def own_code(value: object) -> int:
    """Sum up the user's own code in a class or a function, with all that it uses. What is installed never changes."""
    try:
        found = _Outline(_is_users).of(value)
    except (RecursionError, ValueError):  # It uses a list that holds itself, or a variable that is not yet set.
        return 0
    return zlib.crc32(repr(found).replace("__mp_main__", "__main__").encode())  # A spawned process renames the script.


def outline(value: object) -> object:
    """Return as plain data what a script has defined, with all else of the script's that it uses.

    The script's own file would not do, as it is edited to add seeds, and a notebook has none.
    """
    return _Outline(_is_in_script).of(value)


class _Outline:
    """Writes code as plain data, and follows it into the classes and functions that `is_followed` picks."""

    def __init__(self, is_followed: Callable[[Any], bool]) -> None:
        self._is_followed = is_followed
        self._seen: list[object] = []

    def of(self, value: Any) -> object:
        """Return the outline of any value."""
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, self.of(value.co_consts)]
        if isinstance(value, Mapping):
            return self.of(list(hide_secrets(value).items()))
        if isinstance(value, list | tuple):
            return [self.of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self.of(item)) for item in value)
        if isinstance(value, property):
            return self.of([value.fget, value.fset])
        if isinstance(value, staticmethod | classmethod):
            return self.of(value.__func__)
        if isinstance(value, functools.cached_property):
            return self.of(value.func)
        if isinstance(value, functools.partial):
            return self.of([value.func, value.args, value.keywords])
        if inspect.ismodule(value):
            return value.__name__
        if inspect.isclass(value) or inspect.isfunction(value):
            return self._of_definition(value)
        return [self.of(type(value)), contents(value)]

    def _of_definition(self, value: Any) -> object:
        if value in self._seen or not self._is_followed(value):
            return class_path(value)
        self._seen.append(value)
        if inspect.isclass(value):
            members = {name: x for name, x in vars(value).items() if callable(x) or not name.startswith("__")}
            return self.of([value.__bases__, members])
        used = {name: value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__}
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        enclosed = dict(zip(value.__code__.co_freevars, cells, strict=True))
        return self.of([value.__code__, value.__defaults__, value.__kwdefaults__, used, enclosed])


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)


def _is_in_script(definition: Any) -> bool:
    return definition.__module__ == "__main__" or "<" in definition.__qualname__


def _is_users(definition: Any) -> bool:
    package = definition.__module__.partition(".")[0] if definition.__module__ else ""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = package in sys.stdlib_module_names or "-packages" in file
    return not installed and package != "lightning_rl"


def contents(value: object, depth: int = 0) -> int:
    """Sum up a value with the arrays, tables and attributes within it. An object may change these as it runs."""
    inner: list[object] = []
    if isinstance(value, functools.partial):
        inner = [value.func, value.args, value.keywords]
    elif inspect.ismethod(value):
        inner = [value.__func__, value.__self__]
    elif isinstance(value, Mapping):
        inner = [*hide_secrets(value).items()]
    elif isinstance(value, list | tuple):
        inner = [*value]
    elif hasattr(value, "to_numpy") and hasattr(value, "columns"):
        inner = [(name, column.to_numpy()) for name, column in value.items()]  # type: ignore[attr-defined]
    elif isinstance(value, np.ndarray):
        return zlib.crc32(repr(to_plain(value.tolist())).encode() if value.dtype == object else value.tobytes())
    elif not (inspect.isroutine(value) or inspect.isclass(value)):
        inner = [x for x in getattr(value, "__dict__", {}).values() if isinstance(x, int | float | np.ndarray)]
    parts = [contents(each, depth + 1) for each in inner if depth < DEEPEST]
    return zlib.crc32(repr(parts or code(value)).encode())
