"""Constructor arguments as plain data: how algorithms, networks and DataModules are written to a checkpoint."""

import inspect
import os
import re
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time
from numbers import Number
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import yaml

from lightning_rl.errors import UsageError
from lightning_rl.foreign_names import argument_hint

# Stands in a description for a function, class or object that plain data cannot hold.
NOT_SAVED = "not_saved"
# What that marker names in place of a token or a password.
SECRET = "a secret"

C = TypeVar("C", bound="Configurable")


class Configurable:
    """Remembers the arguments that it was built with, so a subclass needs no code to be saved and rebuilt."""

    part_of_model = False  # Whether a checkpoint may name the class among a model's arguments.
    arguments: dict[str, Any]
    _defaults: dict[str, Any]
    _assigned: dict[str, object]  # The numbers that code outside the object has assigned to arguments' attributes.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        known = argument_defaults(cls)
        for name in kwargs.keys() - known.keys():
            raise UsageError(f"{cls.__name__} has no argument {name!r}.{argument_hint(name, known, cls)}")
        own = {parameter.name: parameter.default for parameter in _parameters(cls)}
        defaults = {name: value for name, value in own.items() if value is not inspect.Parameter.empty}
        self = super().__new__(cls)
        # Through __dict__, because a Module refuses attributes before its __init__ has run.
        self.__dict__["arguments"] = {**defaults, **dict(zip(own, args, strict=False)), **kwargs}
        self.__dict__.update(_defaults=known, _assigned={})
        return self

    def __init__(self) -> None:
        super().__init__()

    def describe(self) -> dict[str, Any]:
        """Return the class and the arguments in the form that a config file has."""
        return {"class_path": class_path(type(self)), "init_args": to_plain(self.arguments)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._defaults and isinstance(value, Number | None) and not _called_from_a_method_of(self):
            self._assigned[name] = to_plain(value)
        super().__setattr__(name, value)

    def is_rebuilt_by(self, name: str, value: object) -> bool:
        """Whether the constructor takes `value` as the argument `name`, and sets that attribute as it is now."""
        try:
            with warnings.catch_warnings(action="ignore"):
                rebuilt = type(self)(**self.arguments | {name: value})
        except (TypeError, UsageError):  # A subclass fixes the argument, or the value is out of range.
            return False
        return hasattr(rebuilt, name) and bool(getattr(rebuilt, name) == getattr(self, name))

    def take_over_attributes(self) -> None:
        """Count a number that was assigned to an argument's attribute, as in `model.gamma = 0.9`, as the argument."""
        for name, value in self._assigned.items():
            if self.is_rebuilt_by(name, value):
                self.arguments[name] = value
            else:
                warnings.warn(
                    f"The {name} that was assigned to {type(self).__name__} is not saved, and may have no effect. "
                    "Set it through the constructor.",
                    stacklevel=1,
                )
        self._assigned.clear()
        for part in self.arguments.values():
            if isinstance(part, Configurable):
                part.take_over_attributes()

    def warn_unused(self, names: Iterable[str], condition: str) -> None:
        """Warn about each of these arguments that was set, since it does nothing under `condition`."""
        for name in names:
            if name in self.arguments and to_plain(self.arguments[name]) != to_plain(self._defaults[name]):
                warnings.warn(f"{type(self).__name__}'s {name} does nothing {condition}.", stacklevel=1)


def _called_from_a_method_of(owner: object) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(
        frame.f_code.co_name != "__setattr__"
        and "self" in frame.f_code.co_varnames
        and frame.f_locals.get("self") is owner
        for frame in frames
    )


def _parameters(cls: type) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def argument_defaults(cls: type) -> dict[str, Any]:
    """Return every argument of `cls` with its default, including those that `**kwargs` hands to a base class."""
    defaults: dict[str, Any] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            for parameter in _parameters(base):
                defaults.setdefault(parameter.name, parameter.default)
            if inspect.getfullargspec(vars(base)["__init__"]).varkw is None:
                break
    return defaults


def with_defaults(plain: Any) -> Any:
    """Fill in the arguments that the descriptions within `plain` lack, as those saved before one was added do."""
    if not isinstance(plain, dict):
        return list(map(with_defaults, plain)) if isinstance(plain, list) else plain
    plain = {key: with_defaults(item) for key, item in plain.items()}
    if cls := find_class(str(plain.get("class_path")), Configurable) if "init_args" in plain else None:
        plain["init_args"] = to_plain(argument_defaults(cls)) | plain["init_args"]
    return plain


def class_path(cls: type) -> str:
    """Name a class. The library's own go by their public names, which outlive a move to another file."""
    module = "lightning_rl" if cls.__module__.startswith("lightning_rl.") else cls.__module__
    return f"{module}.{cls.__qualname__}"


def is_for_env(argument: object) -> bool:
    """Whether an argument holds values that are handed on to an env or its wrappers, and so must keep their types."""
    return str(argument).endswith(("env_kwargs", "wrappers"))


def to_plain(value: object) -> Any:
    """Return `value` as primitives, lists and dicts, with a `NOT_SAVED` marker for a secret or any other object."""
    return hide_secrets(to_plain_with_secrets(value))


def to_plain_with_secrets(value: object) -> Any:
    """Like `to_plain`, for settings that are handed to a run and not written anywhere."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Configurable):
        return value.describe()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [to_plain_with_secrets(item) for item in value]
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return {
            key: map_env_values(_tag, item) if is_for_env(key) else to_plain_with_secrets(item)
            for key, item in value.items()
        }
    return _not_saved(value)


_SECRET_WORDS = re.compile(
    r"\b(token|secrets?|passwords?|passwd|pwd|passphrase|credentials?|authorization|bearer|auth$"
    r"|(api|access|auth) ?(key|token)s?|(private|license|licence|ssh|signing|encryption|account) ?keys?)\b"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@:\s]*:[^/\s]+@")
# The arguments whose keys name columns, agents, teams or classes, and so say nothing of their values.
_KEYED_BY_NAMES = ("categories", "teams", "fixed_agents", "eval_fixed_agents", "initial_weights", "wrappers")


def names_a_secret(name: object) -> bool:
    """Whether a whole word marks a name as a secret's, as in `api_token`, `dbPassword` or `X-API-Key`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name).rpartition(".")[2])
    return bool(_SECRET_WORDS.search(" ".join(words).lower()))


def map_secrets(convert: Callable[[Any], object], value: Any, name: str = "", secret: bool = False) -> Any:
    """Convert each secret within `value`: text at or beneath a secret's name, and a URL with a password.

    Args:
        name: The key that `value` stands under.
        secret: Whether a name above `value` is a secret's.
    """
    if isinstance(value, str | bytes):
        hidden = secret or _URL_WITH_PASSWORD.search(str(value))
        return convert(value) if value and hidden else value
    if type(value) in (list, tuple):
        return type(value)(map_secrets(convert, item, name, secret) for item in value)
    if not isinstance(value, Mapping) or NOT_SAVED in value or value.get("python_type") == "ndarray":
        return value
    if value.get("python_type") in ("dict", "OrderedDict") and _are_pairs(value.get("value")):
        pairs = [[key, _map_entry(convert, key, item, name, secret)] for key, item in value["value"]]
        return {**value, "value": pairs}
    return {key: _map_entry(convert, key, item, name, secret) for key, item in value.items()}


def _are_pairs(items: object) -> bool:
    return isinstance(items, list) and all(isinstance(item, list) and len(item) == 2 for item in items)


def _map_entry(convert: Callable[[Any], object], key: object, item: object, owner: str, secret: bool) -> object:
    if key in ("class_path", "python_type"):
        return item
    if owner.rpartition(".")[2] in _KEYED_BY_NAMES:
        return map_secrets(convert, item, "", secret)
    return map_secrets(convert, item, str(key), secret or names_a_secret(key))


def hide_secrets(value: object) -> Any:
    """Return `value` with a `NOT_SAVED` marker in place of each secret."""
    return map_secrets(lambda _: {NOT_SAVED: SECRET}, value)


def secrets_in(value: object) -> list[str]:
    """Return the texts that `hide_secrets` would remove."""
    found: list[str] = []
    map_secrets(found.append, value)
    return found


def _not_saved(value: object) -> dict[str, str]:
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    return {NOT_SAVED: f"{named.__module__}.{named.__qualname__}"}


def map_env_values(convert: Callable[[Any], object], argument: object) -> Any:
    """Convert each value in keyword arguments, in a list of them, or in a list of wrappers."""
    if isinstance(argument, Mapping) and all(type(key) is str for key in argument):
        return {key: convert(value) for key, value in argument.items()}
    if isinstance(argument, Sequence) and not isinstance(argument, str):
        return [map_env_values(convert, item) for item in argument]
    return convert(argument)


_LARGEST_SAVED_ARRAY = 10_000
_NUMPY_TYPES = {np.dtype(code).name: np.dtype(code).type for code in "?bBhHiIqQlLefd"}
# Types that a checkpoint or YAML would lose. Each has its name in a description, and the ways to plain data and back.
_TAGGED_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "set": (set, lambda items: sorted(items, key=repr), set),
    "frozenset": (frozenset, lambda items: sorted(items, key=repr), frozenset),
    "range": (range, lambda steps: [steps.start, steps.stop, steps.step], lambda bounds: range(*bounds)),
    "dict": (dict, lambda mapping: list(map(list, mapping.items())), dict),
    "OrderedDict": (OrderedDict, lambda mapping: list(map(list, mapping.items())), OrderedDict),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "Path": (type(Path()), str, Path),
    **{cls.__name__: (cls, cls.isoformat, cls.fromisoformat) for cls in (date, datetime, time)},
    **{name: (cls, cls.item, cls) for name, cls in _NUMPY_TYPES.items()},
    "ndarray": (np.ndarray, lambda x: [x.dtype.name, x.tolist()], lambda x: np.array(x[1], _NUMPY_TYPES[x[0]])),
}


def _tag(value: Any) -> Any:
    """Like `to_plain`, but what would change its type becomes `{"python_type": name, "value": plain}`."""
    if type(value) is list:
        return [_tag(item) for item in value]
    keys_are_plain = isinstance(value, Mapping) and all(type(key) in (str, int) for key in value)
    if keys_are_plain and type(value) is not OrderedDict:
        return {key: _tag(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and not (
        value.dtype.name in _NUMPY_TYPES and 0 < value.size <= _LARGEST_SAVED_ARRAY
    ):
        return _not_saved(value)
    for name, (cls, simplify, _) in _TAGGED_TYPES.items():
        if type(value) is cls:
            return {"python_type": name, "value": _tag(simplify(value))}
    return _not_saved(value) if isinstance(value, list | tuple) else to_plain_with_secrets(value)


def untag(mapping: dict[Any, Any]) -> Any:
    """Return the value that `to_plain` wrote as `{"python_type", "value"}`. Any other mapping is returned as it is."""
    if mapping.keys() != {"python_type", "value"}:
        return mapping
    try:
        return _TAGGED_TYPES[mapping["python_type"]][2](mapping["value"])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise UsageError(f"The settings hold {str(mapping)[:100]}, which is no value of that type.") from None


class _Dumper(yaml.SafeDumper):
    """Quotes text such as "12e3", which YAML 1.1 leaves bare and the command reads as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), None)


def to_yaml(plain: object) -> str:
    """Write plain data as YAML that `fit --config` reads back unchanged."""
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False)


def unsaved(plain: object) -> list[str]:
    """Return the names in the `NOT_SAVED` markers within a description."""
    if isinstance(plain, dict):
        return [plain[NOT_SAVED]] if NOT_SAVED in plain else unsaved(list(plain.values()))
    return [name for item in plain for name in unsaved(item)] if isinstance(plain, list) else []


def find_class(path: str, base: type[C]) -> type[C] | None:
    """Return the subclass of `base` that `path` names, if it is defined by now. Nothing is imported."""
    found = [cls for cls in _family(base) if class_path(cls) == path]
    return found[-1] if found else None


def _family(base: type[C]) -> Iterator[type[C]]:
    yield base
    for subclass in base.__subclasses__():
        yield from _family(subclass)


def rebuild(cls: type[C], saved: Mapping[str, object], given: Mapping[str, object]) -> C:
    """Build `cls` from the `init_args` of its description. Arguments in `given` win."""
    restored = {name: from_plain(value, name) for name, value in saved.items() if name not in given}
    return cls(**restored, **given)


def from_plain(value: object, argument: str) -> Any:
    """Undo `to_plain`. Errors speak of the value as `argument`."""
    if isinstance(value, list):
        return [from_plain(item, argument) for item in value]
    if not isinstance(value, dict):
        return value
    if NOT_SAVED in value:
        raise UsageError(
            f"A checkpoint cannot hold {value[NOT_SAVED]}. Pass it again when loading: {argument}=... "
            f"(on the command line: a --config file that names the model and its {argument} by class_path)."
        )
    if "class_path" not in value:
        return untag({key: from_plain(item, argument) for key, item in value.items()})
    cls = find_class(value["class_path"], Configurable)
    if cls is None:
        raise UsageError(
            f"The checkpoint names {value['class_path']}, and opening one imports nothing. "
            f"Import that class first, or pass {argument}=... again (on the command line: --config)."
        )
    return cls(**from_plain(value.get("init_args", {}), argument))
