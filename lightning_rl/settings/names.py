"""Paths and names, which reach their classes as they were typed. A setting's type says whether it is one."""

import inspect
import os
import re
import secrets
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from lightning_rl.settings.config_files import parse_names, parse_value

# The settings that name something which the run makes. No word means "none" for these, as any may be meant.
_OUTPUTS = re.compile(r"(.*_)?(dir|dirpath|filename|name)")
_PREFIX = f"name_{secrets.token_hex(8)}_"


def read_flag(name: str, text: str, annotation: object) -> Any:
    """Return a flag's value. A path or a name is taken as typed, and all else is YAML."""
    if not holds_names(annotation) or re.match(r"\{\s*['\"]?class_path", text):
        return parse_value(text)
    kinds = _alternatives(annotation)
    takes_text = any(map(_is_text, kinds))
    if int in kinds and re.fullmatch("0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    if takes_text and (_OUTPUTS.fullmatch(name) or os.path.lexists(text)):
        return text
    if text == "null":
        return None
    openings = ("'", '"', "[", "{") if any(map(_is_container, kinds)) else ("'", '"')
    if takes_text and not text.startswith(openings):
        return text
    return parse_names(text, numbers=int in _leaves(annotation))


def holds_names(annotation: object) -> bool:
    """Whether a setting takes a path, or takes text and nothing that could be mistaken for it."""
    if any(_is_a(kind, os.PathLike) for kind in _alternatives(annotation)):
        return True
    leaves = _leaves(annotation)
    others = [kind for kind in leaves if not _is_text(kind)]
    return others != leaves and all(kind in (int, types.NoneType) or _is_a(kind, Callable) for kind in others)


def argument_type(cls: type, name: str) -> Any:
    """Return the annotation of one of a class's arguments, or `Any` if it has none."""
    for base in cls.__mro__[:-1]:
        constructor = inspect.unwrap(vars(base).get("__init__", object.__init__))
        if name in getattr(constructor, "__annotations__", {}):
            one = types.SimpleNamespace(__annotations__={name: constructor.__annotations__[name]})
            try:
                return typing.get_type_hints(one, constructor.__globals__)[name]
            except NameError:  # It names a class that is imported only for type checkers.
                break
    return Any


def item_type(annotation: object) -> Any:
    """Return the type of the items of the lists or mappings that an annotation allows."""
    items = [_item_of(kind) for kind in _alternatives(annotation) if _is_container(kind)]
    return typing.Union[tuple(items)] if items else Any  # noqa: UP007


def disguise(text: str) -> str:
    """Return a word that stands for `text` in jsonargparse, which reads any text as YAML once more."""
    is_word = re.fullmatch(r"[A-Za-z][\w.:/-]*\w", text) and parse_value(text) == text
    return text if is_word else _PREFIX + text.encode(errors="surrogatepass").hex()


def reveal(value: Any) -> Any:
    """Undo `disguise` within a value, or within a message."""
    if type(value) is str:
        return re.sub(f"{_PREFIX}((?:[0-9a-f]{{2}})*)", _revealed, value)
    if isinstance(value, PurePath):
        return type(value)(reveal(str(value)))
    if type(value) in (list, tuple, set):
        return type(value)(map(reveal, value))
    if type(value) is dict:
        return {key: reveal(item) for key, item in value.items()}
    return value


def _revealed(found: re.Match[str]) -> str:
    return bytes.fromhex(found[1]).decode(errors="surrogatepass")


def _alternatives(annotation: object) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _is_a(kind: object, *bases: Any) -> bool:
    cls = typing.get_origin(kind) or kind
    return isinstance(cls, type) and issubclass(cls, bases)


def _is_text(kind: object) -> bool:
    return kind is str or _is_a(kind, os.PathLike)


def _is_container(kind: object) -> bool:
    return _is_a(kind, Iterable) and not _is_a(kind, str)


def _item_of(kind: object) -> Any:
    arguments = typing.get_args(kind) or (Any,)
    return arguments[-1] if _is_a(kind, Mapping) else arguments[0]


def _leaves(annotation: object) -> list[Any]:
    """Return the types of the single values that an annotation allows, at any depth."""
    leaves = []
    for kind in _alternatives(annotation):
        if _is_container(kind):
            leaves += _leaves(_item_of(kind))
        else:
            leaves.append(kind)
    return leaves
