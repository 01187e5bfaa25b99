"""Refusing settings that no run could start from, before anything is built."""

import inspect
import warnings
from collections.abc import Container, Iterable
from functools import partial

import lightning as L
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import argument_defaults
from lightning_rl.errors import UsageError
from lightning_rl.foreign_names import our_settings
from lightning_rl.settings.classes import OPTIMIZER_KINDS, Settings, class_of, find, refuse_unknown, resolve_classes

TOP_KEYS = ("seed_everything", "trainer", "model", "data", *OPTIMIZER_KINDS, "ckpt_path")


def check_keys(settings: Settings) -> None:
    """Refuse unknown keys, and give each class its full path."""
    _point_to_section(settings, "")
    refuse_unknown(settings, TOP_KEYS, "")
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
    model = class_of(settings["model"], "model")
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
        takes[key] = argument_defaults(class_of(node, key) if named else find(usual))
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
    refuse_unknown(keys, inspect.signature(L.Trainer).parameters, "trainer.", L.Trainer)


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
