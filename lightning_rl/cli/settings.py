"""One set of settings from a checkpoint, config files and flags, with mistyped keys named."""

import contextlib
import inspect
import pkgutil
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

import lightning as L
from torch import nn

import lightning_rl
from lightning_rl.arguments import NOT_SAVED, SECRET, Configurable, argument_defaults, class_path, untag
from lightning_rl.cli.config_files import MAX_DEPTH, parse_value, read_config
from lightning_rl.cli.names import argument_type, item_type, read_flag
from lightning_rl.cli.optimizers import OPTIMIZER_KINDS
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.foreign_names import argument_hint, our_settings

Settings = dict[str, Any]
TOP_KEYS = ("seed_everything", "trainer", "model", "data", *OPTIMIZER_KINDS, "ckpt_path")
NETWORK_KEYS = ("actor", "critic", "critic_head", "encoder", "before")
# Settings whose values are classes with arguments, in any class that has them.
CLASS_KEYS = ("model", "data", "algorithm", "merge_rule", *NETWORK_KEYS)
# The classes whose arguments a setting holds, where it names no class.
USUAL_CLASSES = {
    "trainer": ("lightning.Trainer",),
    "model": ("Algorithm",),
    "data": ("TrajectoryDataModule", "FederatedDataModule"),
    "demonstration_options": ("TrajectoryDataModule",),
}
# Where the classes are that the Trainer's settings take by their bare names.
LIGHTNING_MODULES = ("callbacks", "loggers", "plugins", "profilers", "strategies")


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
    """Lay config files and then flags over `base`."""
    base = overlay(base, map(read_config, files))
    return overlay(base, read_flags(base, flags))


def read_flags(base: Settings, flags: Iterable[tuple[str, str]]) -> list[Settings]:
    """Return a layer for each flag, whose text is read as the class in `base` or in the flags takes that setting."""
    flags = list(flags)
    choosing = (*CLASS_KEYS, *OPTIMIZER_KINDS, "class_path")
    chosen = overlay(base, ({key: parse_value(text)} for key, text in flags if key.rpartition(".")[2] in choosing))
    return [{key: read_flag(key.rpartition(".")[2], text, type_at(chosen, key.split(".")))} for key, text in flags]


def type_at(settings: Settings, path: Sequence[object]) -> Any:
    """Return the annotation of the setting that these keys and indices lead to, or `Any` if it is not known."""
    node: Any = settings
    annotation: Any = Any
    owner = None
    for key in (key for key in path if key != "init_args"):
        if isinstance(node, list) and isinstance(key, int):
            node = node[key]
            annotation = item_type(annotation)
            continue
        if isinstance(node, list) and node:  # As in --trainer.callbacks.monitor, which is for the last callback.
            node = node[-1]
        if classes := _classes_of(node, str(owner)):
            found = [argument_type(cls, str(key)) for cls in classes]
            annotation = next((each for each in found if each is not Any), Any)
        else:
            annotation = item_type(annotation)
        node = (node.get("init_args") or node) if isinstance(node, dict) else None
        node = node.get(key) if isinstance(node, dict) else None
        owner = key
    return annotation


def _classes_of(node: object, key: str) -> list[type]:
    """Return the classes whose arguments the setting `key` may hold. A wrong name is left for others to refuse."""
    path = node.get("class_path") if isinstance(node, dict) else None
    names = USUAL_CLASSES.get(key, ())
    if isinstance(path, str):
        names = (path, *(f"lightning.pytorch.{module}:{path}" for module in LIGHTNING_MODULES if path.isidentifier()))
    found = []
    for name in names:
        with contextlib.suppress(UsageError):
            found.append(find(name, key))
    return [cls for cls in found if isinstance(cls, type)]


def overlay(base: Settings, layers: Iterable[Settings]) -> Settings:
    """Lay each layer, whose keys may be dotted, over `base`. Classes come out as `{"class_path", "init_args"}`.

    jsonargparse cannot do this: it replaces a whole mapping such as `env_kwargs` when a later layer gives one key.
    """
    for layer in layers:
        for key, value in layer.items():
            name, value = _nest(key, value)
            if name in (*CLASS_KEYS, *OPTIMIZER_KINDS):
                value = _as_class(value)
            elif name == "trainer" and isinstance(value, dict):
                value = _as_arguments(value)
            base = _merge(base, {name: value})
    return base


def _nest(key: object, value: object) -> tuple[str, Any]:
    """Turn `"a.b.c", 1` into `"a", {"b": {"c": 1}}`."""
    name, *inner = str(key).split(".", MAX_DEPTH)
    for part in reversed(inner):
        value = {part: value}
    return name, value


def _as_class(node: object) -> Any:
    """Expand the short forms of a class: its bare name, or arguments with no "init_args" above them."""
    if isinstance(node, str):
        return {"class_path": node, "init_args": {}}
    if not isinstance(node, dict) or NOT_SAVED in node:
        return node
    merged: Settings = {}
    for key, value in node.items():
        name, value = _nest(key, value)
        if name not in ("class_path", "init_args"):
            name, value = "init_args", {name: value}
        merged = _merge(merged, {name: _as_arguments(value) if isinstance(value, dict) else value})
    return merged


def _as_arguments(node: Settings) -> Settings:
    merged: Settings = {}
    for key, value in node.items():
        name, value = _nest(key, value)
        merged = _merge(merged, {name: _as_class(value) if name in CLASS_KEYS else value})
    return merged


def _merge(old: Any, new: Any, key: str = "") -> Any:
    if new == {NOT_SAVED: SECRET} and isinstance(old, str):
        return old
    if not all(isinstance(node, dict) and not {NOT_SAVED, "python_type"} & node.keys() for node in (old, new)):
        return new
    if "class_path" in old and "class_path" in new and _short(old["class_path"]) != _short(new["class_path"]):
        known = argument_defaults(find(new["class_path"], key)) if "init_args" in old else {}
        # As in LightningCLI, another class keeps the arguments that it shares with the old one.
        old = {"init_args": {name: value for name, value in (old.get("init_args") or {}).items() if name in known}}
    return old | {name: _merge(old.get(name), value, name) for name, value in new.items()}


def _short(path: object) -> str:
    return str(path).removeprefix("lightning_rl.")


def find(path: object, key: str = "") -> Any:
    """Return what the user names as the setting `key`: one of the library's or torch's classes, or an import path."""
    name, kind = _short(path), OPTIMIZER_KINDS.get(key)
    names = kind.stock if kind else lightning_rl.__all__
    if name in names:
        return kind.stock[name] if kind else getattr(lightning_rl, name)
    if "." not in name and ":" not in name:
        raise UsageError(f"There is no class {path!r}.{suggestion(name, names)} Give your own as module.Class.")
    try:
        return pkgutil.resolve_name(str(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {path}: {error}. Check the name, and that it is on PYTHONPATH.") from None


def build_value(value: object) -> Any:
    """Return the object that a setting describes: a `class_path` is imported and called, and all else is unchanged."""
    if isinstance(value, list):
        return [build_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    built = {key: build_value(item) for key, item in value.items()}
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
    if not issubclass(_class_of(settings["model"], "model"), L.LightningModule):
        raise UsageError(f"model cannot be {settings['model']['class_path']}. Name an algorithm, such as PPO.")
    data = settings["data"] = settings.get("data") or {}
    data.setdefault("class_path", _data_module(find(settings["model"]["class_path"]), data.get("init_args")))
    for key in ("model", "data"):
        _point_to_section(settings, key)
        resolve_classes(settings[key], key)
    for key in OPTIMIZER_KINDS:
        if settings.get(key) is not None:
            resolve_classes(settings[key], key)


def _data_module(model: type, arguments: object) -> str:
    """Name the DataModule for a model. A replay algorithm learns from whichever of a log and an env is given."""
    if getattr(model, "off_policy", False) and isinstance(arguments, dict):
        for key, name in (("env", "RolloutDataModule"), ("source", "TrajectoryDataModule")):
            if key in arguments:
                return name
    return getattr(model, "data_module", "RolloutDataModule")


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
                hint = f"Did you mean {meant!r}? {note * (meant not in same)}".rstrip()
                raise UsageError(f"{section}{'.' * bool(section)}{key} is not a setting. {hint}")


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
        bases, wanted = (kind.base,), f"torch's {kind.base.__name__}"
    if not (isinstance(cls, type) and issubclass(cls, bases)):
        raise UsageError(f"{where} cannot be {node['class_path']}. It must derive from {wanted}.")
    return cls


def resolve_classes(node: Settings, where: str) -> None:
    """Import the classes in a description, write their full paths, and check their arguments' names."""
    cls = _class_of(node, where)
    node["class_path"], node["init_args"] = class_path(cls), node.get("init_args") or {}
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
