"""The classes that settings name: finding them, checking their arguments' names, and making them."""

import inspect
import pkgutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import lightning_rl
from lightning_rl.arguments import Configurable, argument_defaults, class_path, map_dicts, untag
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.foreign_names import argument_hint

Settings = dict[str, Any]


@dataclass(frozen=True)
class OptimizerKind:
    """Optimisers or schedulers. The model gives the `first_argument` of each."""

    module: ModuleType
    base: type
    first_argument: str

    @property
    def stock(self) -> dict[str, type]:
        """The classes that go by their bare names. Lightning's `ReduceLROnPlateau` is torch's with a `monitor`."""
        from lightning.pytorch.cli import ReduceLROnPlateau  # Not above, since `evaluate` does without Lightning.

        named = {name: getattr(self.module, name) for name in self.module.__all__ if name != self.base.__name__}
        named["ReduceLROnPlateau"] = ReduceLROnPlateau
        return {name: cls for name, cls in named.items() if isinstance(cls, type) and issubclass(cls, self.base)}

    def path(self, cls: type) -> str:
        """Return the import path that a config holds for a class. Torch's go by their public names."""
        is_torchs = getattr(self.module, cls.__name__, None) is cls
        return f"{self.module.__name__}.{cls.__name__}" if is_torchs else class_path(cls)


OPTIMIZER_KINDS = {
    "optimizer": OptimizerKind(torch.optim, Optimizer, "params"),
    "lr_scheduler": OptimizerKind(torch.optim.lr_scheduler, LRScheduler, "optimizer"),
}
NETWORK_KEYS = ("actor", "critic", "critic_head", "encoder", "before")
# Settings whose values are classes with arguments, in any class that has them.
CLASS_KEYS = ("model", "data", "algorithm", "merge_rule", *NETWORK_KEYS)


def find(path: object, key: str = "") -> Any:
    """Return what the user names as the setting `key`: one of the library's or torch's classes, or an import path."""
    name = short_path(path)
    names: Collection[str]
    if key in OPTIMIZER_KINDS:
        names = stock = OPTIMIZER_KINDS[key].stock
        if name in stock:
            return stock[name]
    else:
        names = lightning_rl.__all__
        if name in names:
            return getattr(lightning_rl, name)
    if "." not in name and ":" not in name:
        raise UsageError(f"There is no class {path!r}.{suggestion(name, names)} Give your own as module.Class.")
    try:
        return pkgutil.resolve_name(str(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {path}: {error}. Check the name, and that it is on PYTHONPATH.") from None


def build_value(value: object) -> Any:
    """Return the object that a setting describes: a `class_path` is imported and called, and all else is unchanged."""
    return map_dicts(value, _build_dict)


def _build_dict(built: dict[str, Any]) -> Any:
    if built.keys() - {"init_args"} != {"class_path"}:
        return untag(built)
    try:
        return find(built["class_path"])(**built.get("init_args") or {})
    except (TypeError, OSError) as error:
        raise UsageError(f"Cannot make {built['class_path']}: {error}.") from None


def class_of(node: object, where: str) -> type:
    """Return the class that the setting `where` names."""
    if not isinstance(node, dict) or "class_path" not in node:
        raise UsageError(f"{where} needs a class, as in --{where} NAME or class_path: NAME.")
    cls = find(node["class_path"], where)
    bases: tuple[type, ...] = (Configurable, nn.Module) if where.endswith(NETWORK_KEYS) else (Configurable,)
    wanted = "one of lightning_rl's base classes"
    if kind := OPTIMIZER_KINDS.get(where):
        bases = (kind.base,)
        wanted = f"torch's {kind.base.__name__}"
    if not (isinstance(cls, type) and issubclass(cls, bases)):
        raise UsageError(f"{where} cannot be {node['class_path']}. It must derive from {wanted}.")
    return cls


def resolve_classes(node: Settings, where: str) -> None:
    """Import the classes in a description, write their full paths, and check their arguments' names."""
    cls = class_of(node, where)
    node["class_path"] = class_path(cls)
    node["init_args"] = node.get("init_args") or {}
    if not isinstance(node["init_args"], dict):
        raise UsageError(f"{where}.init_args must hold names and values, not {node['init_args']!r}.")
    known = argument_defaults(cls)
    if kind := OPTIMIZER_KINDS.get(where):
        node["class_path"] = kind.path(cls)
        known.pop(kind.first_argument, None)
    refuse_unknown(node["init_args"], known, f"{where}.", cls)
    for name, default in known.items():
        value = node["init_args"].get(name)
        if default is inspect.Parameter.empty and value is None:
            raise UsageError(f"{cls.__name__} needs a value for {name}. Give --{where}.{name}.")
        if name in CLASS_KEYS and value is not None:
            resolve_classes(value, f"{where}.{name}")


def refuse_unknown(given: Iterable[str], known: Collection[str], prefix: str, owner: type = object) -> None:
    """Refuse a key that is not among the `known` arguments of `owner`."""
    for key in given:
        if key not in known:
            whose = "" if owner is object or prefix == "trainer." else f" of {owner.__name__}"
            raise UsageError(f"{prefix}{key} is not a setting{whose}.{argument_hint(str(key), known, owner)}")


def short_path(path: object) -> str:
    """Return a class's path without the library's name."""
    return str(path).removeprefix("lightning_rl.")
