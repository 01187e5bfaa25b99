"""Objects that remember their constructor's arguments, and their descriptions as plain data."""

import inspect
import os
import re
import warnings
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Number
from typing import Any, Self, TypeVar

import numpy as np
import yaml

from lightning_rl.arguments.env_values import is_for_env, map_env_values, tag, untag
from lightning_rl.arguments.markers import NOT_SAVED, not_saved
from lightning_rl.arguments.secrets import hide_secrets
from lightning_rl.errors import UsageError
from lightning_rl.foreign_names import argument_hint

T = TypeVar("T")
C = TypeVar("C", bound="Configurable")
# The entry of a description, beside its "init_args", for values that take the place of the library's defaults.
DEFAULTS = "defaults"


class _Constructed(ABCMeta):
    """Tells an object when its outermost constructor has returned. No base class can see that."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        built = super().__call__(*args, **kwargs)
        built.forget_assignments()
        return built

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's, which `__call__` would hide from `help` and from the command."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Configurable(metaclass=_Constructed):
    """Remembers the arguments that it was built with, so a subclass needs no code to be saved and rebuilt."""

    part_of_model = False  # Whether a checkpoint may name the class among a model's arguments.
    arguments: dict[str, Any]
    _defaults: dict[str, Any]
    _assigned: dict[str, object]  # The numbers that have been assigned to arguments' attributes since it was made.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        known = argument_defaults(cls)
        for name in kwargs.keys() - known.keys():
            raise UsageError(f"{cls.__name__} has no argument {name!r}.{argument_hint(name, known, cls)}")
        defaults = {x.name: x.default for x in named_parameters(cls.__init__) if x.default is not x.empty}
        self = super().__new__(cls)
        # Through __dict__, because a Module refuses attributes before its __init__ has run.
        self.__dict__["arguments"] = {**defaults, **dict(zip(positional_names(cls), args, strict=False)), **kwargs}
        self.__dict__.update(_defaults=known, _assigned={})
        return self

    def __init__(self) -> None:
        super().__init__()

    @classmethod
    def restored(cls, saved: Mapping[str, object], defaults: Mapping[str, object], given: Mapping[str, object]) -> Self:
        """Make an object from a description's arguments and its `DEFAULTS`, and from those that the user gives."""
        return cls(**saved, **given)

    def given_arguments(self) -> dict[str, Any]:
        """Return the arguments that count as the user's choice."""
        return self.arguments

    def set_argument(self, name: str, value: object) -> None:
        """Record an argument as if the constructor had been given it."""
        self.arguments[name] = value

    def describe(self) -> dict[str, Any]:
        """Return the class and the arguments in the form that a config file has."""
        return {"class_path": class_path(type(self)), "init_args": to_plain(self.arguments)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._defaults and isinstance(value, Number | None):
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
                self.set_argument(name, value)
            else:
                warnings.warn(
                    f"The {name} that was assigned to {type(self).__name__} is not saved, and may have no effect. "
                    "Set it through the constructor.",
                    stacklevel=1,
                )
        self.forget_assignments()
        for part in self.arguments.values():
            if isinstance(part, Configurable):
                part.take_over_attributes()

    def forget_assignments(self) -> None:
        """Count what has been assigned so far as the object's own doing, such as a default that it has worked out."""
        self._assigned.clear()

    def warn_unused(self, names: Iterable[str], condition: str) -> None:
        """Warn about each of these arguments that was set, since it does nothing under `condition`."""
        for name in names:
            if name in self.arguments and to_plain(self.arguments[name]) != to_plain(self._defaults[name]):
                warnings.warn(f"{type(self).__name__}'s {name} does nothing {condition}.", stacklevel=1)


# Classes and their arguments.


def argument_defaults(cls: type) -> dict[str, Any]:
    """Return every argument of `cls` with its default, including those that `**kwargs` hands to a base class."""
    return {name: default for name, (_, default) in declared_arguments(cls).items()}


def declared_arguments(cls: type) -> dict[str, tuple[type, Any]]:
    """Return for each argument of `cls` the first class whose constructor names it, and its default there."""
    declared: dict[str, tuple[type, Any]] = {}
    for base in cls.__mro__[:-1]:
        if (constructor := vars(base).get("__init__")) is not None:
            for parameter in named_parameters(constructor):
                declared.setdefault(parameter.name, (base, parameter.default))
            if inspect.getfullargspec(inspect.unwrap(constructor)).varkw is None:
                break
    return declared


def named_parameters(constructor: Callable[..., None]) -> list[inspect.Parameter]:
    """Return a constructor's parameters but `self`, `*args` and `**kwargs`."""
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    return [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def positional_names(cls: type) -> list[str]:
    """Name the arguments that a class takes by their place."""
    return [x.name for x in named_parameters(cls.__init__) if x.kind is not x.KEYWORD_ONLY]  # type: ignore[misc]


def is_ours(cls: type) -> bool:
    """Whether a class is one of the library's."""
    return cls.__module__.startswith("lightning_rl.")


def class_path(cls: type) -> str:
    """Name a class. The library's own go by their public names, which outlive a move to another file."""
    module = "lightning_rl" if is_ours(cls) else cls.__module__
    return f"{module}.{cls.__qualname__}"


def find_class(path: str, base: type[T]) -> type[T] | None:
    """Return the subclass of `base` that `path` names, if it is defined by now. Nothing is imported."""
    found = [cls for cls in _family(base) if class_path(cls) == path]
    return found[-1] if found else None


def _family(base: type[T]) -> Iterator[type[T]]:
    yield base
    for subclass in base.__subclasses__():
        yield from _family(subclass)


# To plain data and back.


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
        with_type = partial(tag, otherwise=to_plain_with_secrets)
        return {
            key: map_env_values(with_type, item) if is_for_env(key) else to_plain_with_secrets(item)
            for key, item in value.items()
        }
    return not_saved(value)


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
    return cls.restored(from_plain(value.get("init_args", {}), argument), _defaults_in(value), {})


def _defaults_in(described: Mapping[str, Any]) -> dict[str, Any]:
    return from_plain(described.get(DEFAULTS, {}), DEFAULTS)


def rebuild(cls: type[C], described: Mapping[str, Any], given: Mapping[str, object]) -> C:
    """Build `cls` from its description. Arguments in `given` win."""
    saved = {name: from_plain(value, name) for name, value in described["init_args"].items() if name not in given}
    return cls.restored(saved, _defaults_in(described), given)


def map_dicts(plain: object, change: Callable[[dict[Any, Any]], Any]) -> Any:
    """Copy nested lists and dicts, with what `change` makes of each dict's copy in its place. Inner ones go first."""
    if isinstance(plain, list):
        return [map_dicts(item, change) for item in plain]
    if not isinstance(plain, dict):
        return plain
    return change({key: map_dicts(item, change) for key, item in plain.items()})


def as_config(described: object) -> Any:
    """Return a description as a config holds it, which is without its `DEFAULTS`."""
    return map_dicts(described, lambda x: {key: x[key] for key in x if key != DEFAULTS or "init_args" not in x})


class _Dumper(yaml.SafeDumper):
    """Quotes text such as "12e3", which YAML 1.1 leaves bare and the command reads as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), None)


def to_yaml(plain: object) -> str:
    """Write plain data as YAML that `fit --config` reads back unchanged."""
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False)
