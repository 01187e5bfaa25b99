"""The classes that settings name: finding them, checking their arguments' names, and making them."""

import inspect
import pkgutil
import warnings
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import lightning as L
import torch
from lightning.pytorch.cli import ReduceLROnPlateau
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import lightning_rl
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import Configurable, argument_defaults, class_path, map_dicts, untag
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.foreign_names import argument_hint, our_settings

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
TOP_KEYS = ("seed_everything", "trainer", "model", "data", *OPTIMIZER_KINDS, "ckpt_path")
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


def check_keys(settings: Settings) -> None:
    """Refuse unknown keys, and give each class its full path."""
    _point_to_section(settings, "")
    _refuse_unknown(settings, TOP_KEYS, "")
    if not isinstance(settings.get("trainer", {}), dict | None):
        raise UsageError("trainer must hold the Trainer's arguments, such as devices: 2.")
    check_trainer_keys(settings.get("trainer") or {})
    for key in ("model", "data"):
        if not isinstance(settings.get(key), dict | None):
            raise UsageError(f"{key} must hold a class_path and its init_args, not {settings[key]!r}.")
    if "class_path" not in (settings.get("model") or {}):
        raise UsageError(
            "No model is given. Use --config with a file or recipe, or flags: --model PPO --data.env CartPole-v1."
        )
    model = _class_of(settings["model"], "model")
    if not issubclass(model, Algorithm):
        raise UsageError(f"model cannot be {settings['model']['class_path']}. Name an algorithm, such as PPO.")
    data = settings["data"] = settings.get("data") or {}
    data.setdefault("class_path", _data_module(model, data.get("init_args")))
    for key in ("model", "data"):
        _point_to_section(settings, key)
        resolve_classes(settings[key], key)
    for key in OPTIMIZER_KINDS:
        if settings.get(key) is not None:
            resolve_classes(settings[key], key)


def _data_module(model: type[Algorithm], arguments: object) -> str:
    """Name the DataModule for a model. A replay algorithm learns from whichever of a log and an env is given."""
    if model.off_policy and isinstance(arguments, dict):
        for key, name in (("env", "RolloutDataModule"), ("source", "TrajectoryDataModule")):
            if key in arguments:
                return name
    return model.data_module


def _point_to_section(settings: Settings, section: str) -> None:
    """Refuse a key of `section` (or of the top level) that only another section has, and say which."""
    takes: dict[str, Container[str]] = {"": TOP_KEYS, "trainer": inspect.signature(L.Trainer).parameters}
    for key, usual in (("model", "PPO"), ("data", "RolloutDataModule")):
        node = settings.get(key)
        named = isinstance(node, dict) and "class_path" in node
        takes[key] = argument_defaults(_class_of(node, key) if named else find(usual))
    given = (settings.get(section) or {}).get("init_args") if section else settings
    for key in given if isinstance(given, dict) else ():
        if key in takes[section]:
            continue
        foreign, note = our_settings("" if section else str(key))  # In a section, its class gives the hint.
        same = [f"{home}.{str(key).replace('-', '_')}" for home in takes if home]
        for meant in (*same, *foreign):
            home, _, name = meant.partition(".")
            if name in takes[home]:
                written = f"{section}.{key}" if section else key
                message = f"{written} is not a setting. Did you mean {meant!r}?"
                if note and meant not in same:
                    message += f" {note}"
                raise UsageError(message.rstrip())


def check_trainer_keys(keys: Iterable[str]) -> None:
    """Refuse keys that the Trainer does not take."""
    _refuse_unknown(keys, inspect.signature(L.Trainer).parameters, "trainer.", L.Trainer)


def _class_of(node: object, where: str) -> type:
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
    cls = _class_of(node, where)
    node["class_path"] = class_path(cls)
    node["init_args"] = node.get("init_args") or {}
    if not isinstance(node["init_args"], dict):
        raise UsageError(f"{where}.init_args must hold names and values, not {node['init_args']!r}.")
    known = argument_defaults(cls)
    if kind := OPTIMIZER_KINDS.get(where):
        node["class_path"] = kind.path(cls)
        known.pop(kind.first_argument, None)
    _refuse_unknown(node["init_args"], known, f"{where}.", cls)
    for name, default in known.items():
        value = node["init_args"].get(name)
        if default is inspect.Parameter.empty and value is None:
            raise UsageError(f"{cls.__name__} needs a value for {name}. Give --{where}.{name}.")
        if name in CLASS_KEYS and value is not None:
            resolve_classes(value, f"{where}.{name}")


def _refuse_unknown(given: Iterable[str], known: Collection[str], prefix: str, owner: type = object) -> None:
    for key in given:
        if key not in known:
            whose = "" if owner in (object, L.Trainer) else f" of {owner.__name__}"
            raise UsageError(f"{prefix}{key} is not a setting{whose}.{argument_hint(str(key), known, owner)}")


def short_path(path: object) -> str:
    """Return a class's path without the library's name."""
    return str(path).removeprefix("lightning_rl.")


def check_optimizer_values(
    optimizer: partial[Optimizer] | None = None, lr_scheduler: partial[LRScheduler] | None = None
) -> None:
    """Try torch's classes on one weight, so that a value which they refuse is reported before the run starts."""
    given = {"optimizer": optimizer, "lr_scheduler": lr_scheduler}
    if any(x is not None and x.func not in OPTIMIZER_KINDS[key].stock.values() for key, x in given.items()):
        return  # A class of the user's may need the real networks.
    weights = [torch.zeros(1, 1, requires_grad=True)]
    try:
        trial = (optimizer or torch.optim.AdamW)(weights)
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"optimizer: {error}") from None
    # A list may hold one value for each of the model's parameter groups, which the trial does not have.
    if lr_scheduler is None or any(isinstance(value, list) for value in lr_scheduler.keywords.values()):
        return
    needs_total = "total_steps" in inspect.signature(lr_scheduler.func).parameters
    total = {"total_steps": 1000} if needs_total else {}
    try:
        with warnings.catch_warnings(action="ignore"):
            lr_scheduler(trial, **total)
    except (ValueError, LookupError, ArithmeticError) as error:
        raise UsageError(f"lr_scheduler: {error}") from None
