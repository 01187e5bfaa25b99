"""Telling apart the arguments that a checkpoint cannot hold: functions, objects and large arrays."""

import functools
import inspect
import sys
import zlib
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np

from lightning_rl.arguments import hide_secrets, to_plain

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


def own_code(maker: object) -> int:
    """Sum up a function, or the methods of a class. What is installed counts as never changing."""
    while isinstance(maker, functools.partial):
        maker = maker.func
    members = [maker]
    if inspect.isclass(maker):
        members = [member for cls in maker.__mro__ if _is_users(cls) for member in vars(cls).values()]
    functions = [x for x in members if inspect.isfunction(x) and _is_users(x)]
    return zlib.crc32(repr([(x.__code__.co_code, x.__code__.co_names, _numbers(x)) for x in functions]).encode())


def _numbers(function: FunctionType) -> list[object]:
    return [x for x in (*function.__code__.co_consts, *(function.__defaults__ or ())) if isinstance(x, int | float)]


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
