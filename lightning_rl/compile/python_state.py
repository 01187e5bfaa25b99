"""Finding the Python state that a model's code can reach, and keeping a copy of each piece."""

import dis
import logging
import pickle
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from enum import Enum, IntEnum
from functools import lru_cache, partial
from itertools import chain, islice
from operator import delitem, eq, is_, itemgetter, setitem
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_origin

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import Logger
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.arguments import Configurable
from lightning_rl.replay.experience import Experience
from lightning_rl.spaces import Group, Space, Spaces

# The search enters objects that are at most so far from a module, and reads the methods of all but the farthest.
DEPTH = 3
MOST_ITEMS = 100  # It enters so many of a container's items, though it notes them all.
FEW = 16  # A list or an array of at most so many numbers may be a setting.
LARGEST_ARRAY = 2**20  # In bytes. A larger one, such as a column of a log, is not copied.
# It enters none of these, and no object with a lock, which other threads may be changing.
OUTSIDE: tuple[type, ...] = (L.Trainer, L.LightningDataModule, Logger, Experience, gym.Env, gym.vector.VectorEnv)
OUTSIDE += (Spaces, Group, Space, logging.Logger, ModuleType)
LOCKS = frozenset({type(threading.Lock()), type(threading.RLock()), threading.Condition})
# It reads no methods of these. Those of `nn.Module` name the global hooks.
BASES = frozenset({*L.LightningModule.__mro__, *TensorDict.__mro__, *IntEnum.__mro__}) - {nn.Module}
# The attributes that it ignores. A target network leaves training mode whenever it runs.
OF_MODULES = frozenset({"training", "made_with"})
OF_ARGUMENTS = frozenset({"arguments", "_defaults", "_hparams_initial", "config", "data_identity"})
OF_THE_RUN = frozenset({"recorded", "metrics", "updater", "loop", "run", "compiled_parts", "_storing"})
_FLOATS = frozenset({float, np.float64, np.float32})
_NUMBERS = _FLOATS | {bool, int, np.int64}
_PLAIN = _NUMBERS | {type(None), str, bytes, torch.dtype, torch.device, torch.Size}
_CODE = frozenset({FunctionType, staticmethod, classmethod, property})
_CONSTANT = (ModuleType, type, MethodType, BuiltinFunctionType, np.ufunc, torch.dtype, str, frozenset, Enum)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ABSENT = object()

Readers = dict[Hashable, Callable[[], object]]


def _same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and type(first) in _PLAIN and repr(first) == repr(second))


class Table:
    """A dict, or the attributes of an object or a class.

    Args:
        label: What a user calls it.
        owner: The object or class whose attributes these are.
    """

    def __init__(self, label: str, live: Any, owner: object = None) -> None:
        self._label = label
        self._live = live
        self._before = dict(live)
        self._owner = owner

    def changed(self) -> str | None:
        """Name an entry that has changed."""
        for key in self._changed_keys():
            return f"{self._label}[{key!r}]" if self._owner is None else f"{self._label}.{key}"
        return None

    def _changed_keys(self) -> list[Any]:
        before = self._before
        live = self._live
        if len(live) == len(before) and all(map(is_, live, before)) and all(map(is_, live.values(), before.values())):
            return []
        now = dict(live)
        ignored = _ignored(self._owner)
        keys = [key for key in before | now if key not in ignored]
        return [key for key in keys if not _same(before.get(key, _ABSENT), now.get(key, _ABSENT))]

    def restore(self) -> None:
        """Put back the entries that have changed."""
        holder = self._owner if isinstance(self._owner, type) else self._live
        for key in self._changed_keys():
            _write_place((holder, key), self._before.get(key, _ABSENT))

    def numbers(self) -> Readers:
        """Return a way to read each of its numbers. A module's or a class's whole numbers are only its structure."""
        kinds = _FLOATS if isinstance(self._owner, nn.Module | type) else _NUMBERS
        place = id(self._live if self._owner is None else self._owner)
        keys = [key for key, value in self._before.items() if type(value) in kinds]
        return {(place, key): partial(self._live.get, key) for key in keys}


def _ignored(owner: object) -> Collection[str]:
    if isinstance(owner, L.LightningModule):
        return OF_MODULES | OF_ARGUMENTS | OF_THE_RUN
    if isinstance(owner, nn.Module):
        return OF_MODULES
    return ("arguments", "_defaults") if isinstance(owner, Configurable) else ()


class _Kind(NamedTuple):
    """How to copy the state of one kind of object, tell whether two copies agree, and put one back."""

    read: Callable[[Any], Any]
    agree: Callable[[Any, Any], bool]
    write: Callable[[Any, Any], object]


class Value:
    """Any other object with a state."""

    def __init__(self, label: str, live: Any, kind: _Kind) -> None:
        self.before = kind.read(live)
        self._label = label
        self._live = live
        self._kind = kind

    def changed(self) -> str | None:
        """Return its name if it has changed."""
        return None if self._kind.agree(self.before, self._kind.read(self._live)) else self._label

    def restore(self) -> None:
        """Put its state back."""
        if self.changed():
            self._kind.write(self._live, self.before)

    def numbers(self) -> Readers:
        """Return a way to read it, if it is a number or a few of them."""
        before = self.before
        if self._kind is _PLACE and type(before) in _NUMBERS:
            holder, name = self._live
            read = partial(holder.get, name) if type(holder) is dict else partial(getattr, holder, name, None)
            return {(id(holder), name): read}
        if self._kind is _ARRAY and before.size <= FEW:
            return {id(self._live): self._live.tobytes}
        if self._kind is _ITEMS and 0 < len(before) <= FEW and _NUMBERS.issuperset(map(type, before)):
            return {id(self._live): partial(list, self._live)}
        return {}


def _same_items(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and (all(map(is_, first, second)) or all(map(_same, first, second)))


def _same_pickles(first: object, second: object) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)


def _refill(container: Any, items: list[object]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _read_place(place: tuple[Any, str]) -> object:
    """Return a global, or what is in a slot, a cell, a class or a Python module."""
    holder, name = place
    try:
        return holder[name] if type(holder) is dict else getattr(holder, name)
    except (KeyError, AttributeError, ValueError):
        return _ABSENT


def _write_place(place: tuple[Any, str], value: object) -> None:
    holder, name = place
    if value is _ABSENT:
        (delitem if isinstance(holder, dict) else delattr)(holder, name)
    else:
        (setitem if isinstance(holder, dict) else setattr)(holder, name, value)


_ITEMS = _Kind(list, _same_items, _refill)
_PLACE = _Kind(_read_place, _same, _write_place)
_ARRAY = _Kind(np.copy, lambda first, second: first.tobytes() == second.tobytes(), np.copyto)
# A tensor's values are the graph's business, but `tensor.data = other` is no operation.
_TENSOR = _Kind(
    lambda tensor: tensor.data,
    lambda first, second: first.data_ptr() == second.data_ptr(),
    lambda tensor, data: setattr(tensor, "data", data),
)
_GENERATORS = {
    random.Random: _Kind(random.Random.getstate, eq, random.Random.setstate),
    np.random.RandomState: _Kind(np.random.RandomState.get_state, _same_pickles, np.random.RandomState.set_state),
    np.random.Generator: _Kind(
        lambda generator: generator.bit_generator.state,
        _same_pickles,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


def reachable(owners: Iterable[object]) -> list[Table | Value]:
    """Return a copy of each piece of state that the owners' attributes, classes, methods and hooks lead to."""
    search = _Search()
    search.queue.extend((type(owner).__name__, owner, 0) for owner in owners)
    while search.queue:
        search.visit(*search.queue.popleft())
    return search.found


class _Search:
    """Goes breadth first, so that each thing is found by its shortest way."""

    def __init__(self) -> None:
        self.found: list[Table | Value] = []
        self.queue: deque[tuple[str, Any, int]] = deque()
        self._seen: dict[int, object] = {}
        self._classes: set[type] = set(BASES)
        self._places: set[tuple[int, str]] = set()

    def visit(self, label: str, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            if value.layout is torch.strided and not nn.parameter.is_lazy(value):
                self.found.append(Value(f"{label}.data", value, _TENSOR))
        elif isinstance(value, dict):
            self.found.append(Table(label, value))
            self._follow(label, value.values(), depth + 1)
        elif isinstance(value, list | deque | set):
            self.found.append(Value(label, value, _ITEMS))
            self._follow(label, value, depth + 1)
        elif isinstance(value, tuple):
            self._follow(label, value, depth + 1)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= LARGEST_ARRAY and value.flags.writeable:
                self.found.append(Value(label, value, _ARRAY))
        elif isinstance(value, nn.Module):
            self._visit_object(value, 0)
        elif type(value) in _GENERATORS:
            self.found.append(Value(label, value, _GENERATORS[type(value)]))
        elif depth < DEPTH and not isinstance(value, OUTSIDE):
            self._visit_other(label, value, depth + 1)

    def _follow(self, label: str, values: Iterable[object], depth: int) -> None:
        self.queue.extend([(label, each, depth) for each in islice(values, MOST_ITEMS) if type(each) not in _PLAIN])

    def _visit_other(self, label: str, value: Any, depth: int) -> None:
        if isinstance(value, MethodType):
            self._follow(label, (value.__self__, value.__func__), depth - 1)
        elif isinstance(value, partial):
            self._follow(label, (value.func, value.args, value.keywords), depth - 1)
        elif isinstance(value, FunctionType):
            self._visit_variables(_variables((value,)))
        elif not isinstance(value, type) and LOCKS.isdisjoint(map(type, getattr(value, "__dict__", {}).values())):
            self._visit_object(value, depth)

    def _visit_object(self, value: object, depth: int) -> None:
        name = type(value).__name__
        attributes = getattr(value, "__dict__", None)
        if attributes is not None:
            ignored = _ignored(value)
            self.found.append(Table(name, attributes, value))
            for key, each in attributes.items():
                if not (type(each) in _PLAIN or key in ignored or (key in _OF_EVERY_MODULE and not each)):
                    self.queue.append((f"{name}.{key}", each, depth))
        cls: type = type(value)
        for key in _slots(cls):
            self._visit_place(f"{name}.{key}", value, key, depth)
        if depth < DEPTH:
            self._visit_class(cls)

    def _visit_place(self, label: str, holder: object, name: str, depth: int) -> None:
        place = Value(label, (holder, name), _PLACE)
        self.found.append(place)
        if type(place.before) not in _PLAIN:
            self.queue.append((label, place.before, depth))

    def _visit_class(self, cls: type) -> None:
        if cls in self._classes:
            return
        self._classes.add(cls)
        self.found.append(Table(cls.__name__, vars(cls), cls))
        members = {key: each for key, each in vars(cls).items() if key[:2] != "__" or key == "__call__"}
        for key, each in members.items():
            if type(each) not in _CODE and not _is_constant(each):
                self.queue.append((f"{cls.__name__}.{key}", each, DEPTH - 1))
        self._visit_variables(_of_methods(tuple(each for each in members.values() if type(each) in _CODE)))
        for parent in cls.__bases__:
            self._visit_class(parent)

    def _visit_variables(self, variables: list[tuple[str, object, str]]) -> None:
        for label, holder, name in variables:
            if (id(holder), name) not in self._places:
                self._places.add((id(holder), name))
                self._visit_place(label, holder, name, DEPTH - 1)


def _is_constant(value: object) -> bool:
    """Whether a variable or a class's attribute holds a definition, and not data."""
    is_annotation = isinstance(value, TypeVar | ParamSpec) or get_origin(value) is not None
    return is_annotation or isinstance(value, _CONSTANT) or hasattr(type(value), "__get__")


@lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    own = [vars(each) for each in cls.__mro__ if "__slots__" in vars(each)]
    return [name for members in own for name, member in members.items() if type(member) is MemberDescriptorType]


def _variables(members: tuple[object, ...]) -> list[tuple[str, object, str]]:
    """Return the label, the holder and the name of each variable that some methods, or the functions they call, name.

    Calls are followed within the methods' own files, and one step beyond.
    """
    found: dict[tuple[int, str], tuple[str, object, str]] = {}
    methods = list(chain.from_iterable(map(_functions_in, members)))
    functions = list(methods)
    for function in functions:
        at_home = any(function.__globals__ is method.__globals__ for method in methods)
        assigned = {name for code in _nested(function.__code__) for name in _assigned_globals(code)}
        for label, holder, name in _named_by(function, assigned):
            value = _read_place((holder, name))
            if name in assigned or not _is_constant(value):
                found[id(holder), name] = label, holder, name
            elif at_home:
                functions += [called for called in _functions_in(value) if called not in functions]
    return sorted(found.values(), key=itemgetter(0))


_of_methods = lru_cache(maxsize=1024)(_variables)  # Not for hooks, whose closures would keep a model alive.


def _functions_in(member: Any) -> list[FunctionType]:
    """Return the plain functions behind a method, a property or a decorator."""
    if isinstance(member, property):
        return _functions_in(member.fget)
    if isinstance(member, staticmethod | classmethod):
        return _functions_in(member.__func__)
    return [member, *_functions_in(vars(member).get("__wrapped__"))] if isinstance(member, FunctionType) else []


def _named_by(function: FunctionType, assigned: set[str]) -> Iterator[tuple[str, object, str]]:
    """Yield a function's free variables and globals, and what it may look up in a global class or Python module."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield f"the variable {name}", cell, "cell_contents"
    table = function.__globals__
    names = {name for code in _nested(function.__code__) for name in code.co_names if not name.startswith("__")}
    for name in names & table.keys() | assigned:
        yield f"the global {name}", table, name
        holder = table.get(name)
        if isinstance(holder, ModuleType | type) and holder is not sys:
            yield from ((f"{name}.{key}", holder, key) for key in names if key in vars(holder))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _assigned_globals(code: CodeType) -> list[str]:
    if dis.opmap["STORE_GLOBAL"] not in code.co_code[::2]:  # Disassembling is slow.
        return []
    return [each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"]
