"""One set of settings from a checkpoint, config files and flags, with mistyped keys named."""

import inspect
import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any

import lightning as L

import lightning_rl
from lightning_rl.arguments import Configurable, argument_defaults, class_path, unsaved
from lightning_rl.cli.config_files import parse_value, read_config
from lightning_rl.errors import UsageError, suggestion

Settings = dict[str, Any]
TOP_KEYS = ("seed_everything", "trainer", "model", "data", "ckpt_path")
# Settings whose values are classes with arguments, in any class that has them.
CLASS_KEYS = ("model", "data", "actor", "critic", "before", "algorithm")


def split_flags(words: Sequence[str]) -> list[tuple[str, str]]:
    """Turn `--a.b 1 --c=2` into pairs of key and text."""
    pairs, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        key, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            raise UsageError(f"Unexpected {word!r}. Settings are written --key value, and a file follows --config.")
        if not equals and (not rest or rest[0].startswith("--")):
            raise UsageError(f"{word} needs a value.")
        pairs.append((key, value if equals else rest.pop(0)))
    return pairs


def gather(base: Settings, files: Iterable[str], flags: Iterable[tuple[str, str]]) -> Settings:
    """Lay config files and then flags over `base`. Classes come out as `{"class_path", "init_args"}`."""
    for layer in (*map(read_config, files), *({key: parse_value(text)} for key, text in flags)):
        base = _merge(base, _normalize(layer))
    return base


def _normalize(node: Any, key: str = "") -> Any:
    """Expand dotted keys, and the short forms of a class: its bare name, or arguments with no "init_args" above."""
    if key in CLASS_KEYS and isinstance(node, str):
        return {"class_path": node, "init_args": {}}
    if not isinstance(node, dict):
        return node
    merged: Settings = {}
    for name, value in node.items():
        if "." in str(name):
            name, _, rest = str(name).partition(".")
            value = {rest: value}
        nested = name in ("init_args", *CLASS_KEYS) or (name, key) == ("trainer", "")
        entry = {name: _normalize(value, name) if nested else value}
        if key in CLASS_KEYS and name not in ("class_path", "init_args"):
            entry = {"init_args": entry}
        merged = _merge(merged, entry)
    return merged


def _merge(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    if "class_path" in old and "class_path" in new and _short(old["class_path"]) != _short(new["class_path"]):
        known = argument_defaults(find(new["class_path"])) if "init_args" in old else {}
        # As in LightningCLI, another class keeps the arguments that it shares with the old one.
        old = {"init_args": {name: value for name, value in (old.get("init_args") or {}).items() if name in known}}
    return old | {key: _merge(old.get(key), value) for key, value in new.items()}


def _short(path: Any) -> str:
    return str(path).removeprefix("lightning_rl.")


def find(path: Any) -> type:
    """Return the class that the user names: one of the library's, or one by its import path."""
    names = lightning_rl.__all__
    if _short(path) in names:
        return getattr(lightning_rl, _short(path))
    if "." not in _short(path) and ":" not in _short(path):
        raise UsageError(f"There is no class {path!r}.{suggestion(_short(path), names)} Give your own as module.Class.")
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {path}: {error}. Check the name, and that it is on PYTHONPATH.") from None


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
    if not issubclass(_configurable(settings["model"], "model"), L.LightningModule):
        raise UsageError(f"model cannot be {settings['model']['class_path']}. Name an algorithm, such as PPO.")
    data = settings["data"] = settings.get("data") or {}
    data.setdefault("class_path", getattr(find(settings["model"]["class_path"]), "data_module", "RolloutDataModule"))
    for key in ("model", "data"):
        _point_to_section(settings, key)
        resolve_classes(settings[key], key)


def _point_to_section(settings: Settings, section: str) -> None:
    """Refuse a key of `section` (or of the top level) that only another section has, and say which."""
    takes: dict[str, Any] = {"": TOP_KEYS, "trainer": inspect.signature(L.Trainer).parameters}
    for key, usual in (("model", "PPO"), ("data", "RolloutDataModule")):
        node = settings.get(key)
        named = isinstance(node, dict) and "class_path" in node
        takes[key] = argument_defaults(_configurable(node, key) if named else find(usual))
    given = (settings.get(section) or {}).get("init_args") if section else settings
    for key in given if isinstance(given, dict) else ():
        if key not in takes[section] and (homes := [name for name in takes if name and key in takes[name]]):
            raise UsageError(f"{section}{'.' * bool(section)}{key} is not a setting. Did you mean '{homes[0]}.{key}'?")


def check_trainer_keys(keys: Iterable[str]) -> None:
    """Refuse keys that the Trainer does not take."""
    _refuse_unknown(keys, inspect.signature(L.Trainer).parameters, "trainer.")


def _configurable(node: Any, where: str) -> type:
    if not isinstance(node, dict) or "class_path" not in node:
        raise UsageError(f"{where} needs a class, as in --{where} NAME or class_path: NAME.")
    cls = find(node["class_path"])
    if not (isinstance(cls, type) and issubclass(cls, Configurable)):
        raise UsageError(
            f"{where} cannot be {node['class_path']}. It must derive from one of lightning_rl's base classes."
        )
    return cls


def resolve_classes(node: Any, where: str) -> None:
    """Import the classes in a description, write their full paths, and check their arguments' names."""
    cls = _configurable(node, where)
    node["class_path"], node["init_args"] = class_path(cls), node.get("init_args") or {}
    if not isinstance(node["init_args"], dict):
        raise UsageError(f"{where}.init_args must hold names and values, not {node['init_args']!r}.")
    known = argument_defaults(cls)
    _refuse_unknown(node["init_args"], known, f"{where}.", f" of {cls.__name__}")
    for name, default in known.items():
        value = node["init_args"].get(name)
        if default is inspect.Parameter.empty and value is None:
            raise UsageError(f"{cls.__name__} needs a value for {name}. Give --{where}.{name}.")
        if name in CLASS_KEYS and value is not None:
            resolve_classes(value, f"{where}.{name}")
        elif lost := unsaved(value):
            raise UsageError(
                f"The run's script gave {lost[0]} as {where}.{name}, which a file cannot hold. Give it as a name or "
                f"an import path with --{where}.{name}, or resume from the script."
            )


def _refuse_unknown(given: Iterable[str], known: Iterable[str], prefix: str, owner: str = "") -> None:
    for key in given:
        if key not in known:
            raise UsageError(f"{prefix}{key} is not a setting{owner}.{suggestion(str(key), known)}")
