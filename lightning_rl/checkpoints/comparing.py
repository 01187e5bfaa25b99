"""Telling which attributes of two models differ, where only their arguments could have made them differ."""

import inspect
import pickle
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Number
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

# What records the arguments, and is not made from them.
RECORDS = ("arguments", "_defaults", "_assigned", "_construction")


def attributes_of(model: nn.Module) -> dict[str, Any]:
    """Return a model's attributes, modules and tensors by name, without what every `LightningModule` has."""
    others = {*vars(L.LightningModule()), *RECORDS}
    plain = {name: value for name, value in vars(model).items() if name not in others}
    registered = (*model.named_children(), *model.named_parameters(recurse=False), *model.named_buffers(recurse=False))
    return plain | dict(registered)


def differing(one: nn.Module, other: nn.Module, among: Iterable[str] | None = None) -> set[str]:
    """Name the attributes that differ in anything but the values of weights."""
    ours = attributes_of(one)
    theirs = attributes_of(other)
    names = set(ours | theirs if among is None else among)
    shared = names & ours.keys() & theirs.keys()
    return names - {name for name in shared if _alike(ours[name], theirs[name], {(id(one), id(other)): None})}


def _alike(one: Any, other: Any, seen: dict[tuple[int, int], object]) -> bool:
    """Compare two values through all that they hold. A pair that is already being compared counts as alike."""
    if one is other or (id(one), id(other)) in seen:
        return True
    seen[id(one), id(other)] = (one, other)  # Held, so that their ids are not used again.
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(_alike(x, y, seen) for x, y in zip(one, other, strict=True))
    if isinstance(one, Number | str | set | frozenset):
        return isinstance(other, Number | str | set | frozenset) and one == other
    if type(one) is not type(other) or inspect.isclass(one):
        return False
    if isinstance(one, nn.Parameter):
        return one.requires_grad == other.requires_grad and (nn.parameter.is_lazy(one) or one.shape == other.shape)
    if isinstance(one, Tensor):
        return nn.parameter.is_lazy(one) or torch.equal(one.cpu(), other.cpu())
    return _alike(_contents(one), _contents(other), seen)


def _contents(value: Any) -> object:
    if isinstance(value, Mapping):  # Hooks are numbered as they come, so only text counts as a key.
        return [[key if isinstance(key, str) else None, item] for key, item in value.items()]
    if inspect.isfunction(value):
        return [value.__qualname__, value.__defaults__, inspect.getclosurevars(value).nonlocals]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if hasattr(value, "__dict__"):
        return vars(value)
    try:
        return pickle.dumps(value).hex()
    except (TypeError, AttributeError, pickle.PicklingError):  # A lock or a file, which no argument shapes.
        return None
