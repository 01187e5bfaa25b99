"""One set of settings from a checkpoint, config files and flags, each laid over those before it."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_rl.arguments import NOT_SAVED, SECRET, argument_defaults
from lightning_rl.checkpoints.migrations import migrate_settings
from lightning_rl.errors import UsageError
from lightning_rl.settings.classes import CLASS_KEYS, OPTIMIZER_KINDS, Settings, find, short_path
from lightning_rl.settings.config_files import MAX_DEPTH, parse_value, read_config
from lightning_rl.settings.names import argument_type, item_type, read_flag

# The classes whose arguments a setting holds, where it names no class.
USUAL_CLASSES = {
    "trainer": ("lightning.Trainer",),
    "model": ("Algorithm",),
    "data": ("TrajectoryDataModule", "FederatedDataModule"),
    "demonstration_options": ("TrajectoryDataModule",),
}
# Where the classes are that the Trainer's settings take by their bare names.
LIGHTNING_MODULES = ("callbacks", "loggers", "plugins", "profilers", "strategies")


def gather(base: Settings, files: Iterable[str], flags: Iterable[tuple[str, str]]) -> Settings:
    """Lay config files and then flags over `base`."""
    base = overlay(base, map(read_settings, files))
    return overlay(base, read_flags(base, flags))


def read_settings(name: str) -> Settings:
    """Read a config file or a recipe. One that an earlier release stored loses the arguments that no longer exist."""
    settings = read_config(name)
    migrate_settings(settings)
    return settings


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
        node = argument_of(node, key)
        owner = key
    return annotation


def argument_of(node: object, name: object) -> Any:
    """Return an argument of a class or of the Trainer, with or without "init_args" above it, or None."""
    if not isinstance(node, dict):
        return None
    arguments = node.get("init_args") or node
    return arguments.get(name) if isinstance(arguments, dict) else None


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
            value = {name: value}
            name = "init_args"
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
    if not (_is_mapping(old) and _is_mapping(new)):
        return new
    both_name_a_class = "class_path" in old and "class_path" in new
    if both_name_a_class and short_path(old["class_path"]) != short_path(new["class_path"]):
        known = argument_defaults(find(new["class_path"], key)) if "init_args" in old else {}
        # As in LightningCLI, another class keeps the arguments that it shares with the old one.
        old = {"init_args": {name: value for name, value in (old.get("init_args") or {}).items() if name in known}}
    return old | {name: _merge(old.get(name), value, name) for name, value in new.items()}


def _is_mapping(node: object) -> bool:
    """Whether it has entries to merge, and is not one value that is written as a mapping."""
    return isinstance(node, dict) and NOT_SAVED not in node and "python_type" not in node
