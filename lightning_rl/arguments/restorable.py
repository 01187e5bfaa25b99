"""Objects whose defaults may change between releases: which arguments the user set, and which defaults were used."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from lightning_rl.arguments.configurable import (
    DEFAULTS,
    Configurable,
    declared_arguments,
    from_plain,
    is_ours,
    named_parameters,
    positional_names,
    to_plain,
)

T = TypeVar("T")
# Among defaults, "actor=None" is the name of what an `actor` of None stands for.
FOR_NONE = "=None"


@dataclass
class _Construction:
    """What went into an object's constructors.

    Attributes:
        passed: The arguments that the outermost one was called with.
        chosen: Those that the user set. The others came from a stored run, or from the command's parser.
        ours: The arguments that reach a constructor of the library, and no constructor of the user's names.
        surplus: What `*args` took.
        stand_ins: Stored values that take the place of the library's defaults.
        usual: The library's own defaults.
        inner: The defaults that were used, but that the outermost constructor cannot be given.
        is_stored: Whether the unset arguments are those of a stored run.
    """

    passed: set[str]
    chosen: set[str]
    ours: set[str]
    surplus: Sequence[object]
    stand_ins: dict[str, Any] = field(default_factory=dict)
    usual: dict[str, Any] = field(default_factory=dict)
    inner: dict[str, Any] = field(default_factory=dict)
    is_stored: bool = False


class Restorable(Configurable):
    """Records every default of the library that it uses, and can be made with a stored run's in their place.

    The library's constructors do both themselves. So it also works for a subclass that fixes some of their arguments,
    or has no `**kwargs`, and what a subclass hands on is never overruled.
    """

    _construction: _Construction

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_ours(cls) and "__init__" in vars(cls):
            cls.__init__ = _filling_in_defaults(cls.__init__)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        names = positional_names(cls)
        passed = {*names[: len(args)], *kwargs}
        ours = {name for name, (owner, _) in declared_arguments(cls).items() if is_ours(owner)}
        self.__dict__["_construction"] = _Construction(passed, set(passed), ours, args[len(names) :])
        return self

    # While it is being made.

    def _use_default(self, name: str, default: object) -> object:
        made = self._construction
        value = made.stand_ins.get(name, default)
        record = self.arguments if name in made.ours - made.passed else made.inner
        record[name] = value
        return value

    def count_none_as_unset(self, name: str) -> bool:
        """Return whether an argument is None. A stored run's value then takes its place, as if it were left out."""
        is_none = name in self.arguments and self.arguments[name] is None
        if is_none:
            self._construction.chosen.discard(name)
        return is_none

    def stored_or(self, name: str, default: T) -> T:
        """Return what an argument of None stood for in the stored run, or else `default`."""
        stored: T = self._construction.stand_ins.get(name + FOR_NONE, default)
        return stored

    def or_default(self, name: str, value: T | None, default: T) -> T:
        """Return an argument, or for None the default that the class works out. That is recorded as its value."""
        made = self._construction
        made.usual.setdefault(name + FOR_NONE, default)
        if value is not None:
            return value
        resolved = self.stored_or(name, default)
        if self.count_none_as_unset(name) and name in made.ours:
            self.arguments[name] = resolved
        else:
            made.inner[name + FOR_NONE] = resolved
        return resolved

    # What was set, and what was not.

    def given_arguments(self) -> dict[str, Any]:
        """Return the arguments that the user set, and those that have no default."""
        required = {name for name, default in self._defaults.items() if default is inspect.Parameter.empty}
        return {name: x for name, x in self.arguments.items() if name in self._construction.chosen | required}

    def set_argument(self, name: str, value: object) -> None:
        super().set_argument(name, value)
        self._construction.chosen.add(name)

    def unset_all_but(self, written: object) -> None:
        """Count as set only the arguments that a config's entry for this object has. A parser passes all of them."""
        arguments = (written.get("init_args") if isinstance(written, Mapping) else None) or {}
        self._construction.chosen.intersection_update(arguments)
        for name, part in self.arguments.items():
            if isinstance(part, Restorable):
                part.unset_all_but(arguments.get(name))

    def warn_unused(self, names: Iterable[str], condition: str) -> None:
        super().warn_unused([name for name in names if name in self._construction.chosen], condition)

    def library_defaults(self) -> dict[str, Any]:
        """Return the defaults that the library has for this class today, as a description's `DEFAULTS` hold them."""
        return to_plain(self._construction.usual)

    def unusual_arguments(self) -> dict[str, Any]:
        """Return the arguments that were left unset and yet are not at today's default."""
        given = self.given_arguments()
        usual = to_plain(self._construction.usual | self._defaults)
        values = self._construction.inner | self.arguments
        return {
            name.removesuffix(FOR_NONE): values[name]
            for name, plain in to_plain(values).items()
            if name not in given and plain not in [usual[key] for key in (name, name + FOR_NONE) if key in usual]
        }

    def describe(self) -> dict[str, Any]:
        inner = self._construction.inner
        return super().describe() | ({DEFAULTS: to_plain(inner)} if inner else {})

    # Making it again.

    @classmethod
    def restored(cls, saved: Mapping[str, object], defaults: Mapping[str, object], given: Mapping[str, object]) -> Self:
        return cls._construct((), {**saved, **given}, given.keys(), defaults)

    @classmethod
    def _construct(
        cls,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        chosen: Iterable[str],
        stand_ins: Mapping[str, object],
    ) -> Self:
        self = cls.__new__(cls, *args, **kwargs)
        made = self._construction
        made.chosen = set(chosen)
        made.stand_ins = dict(stand_ins)
        made.is_stored = True
        self.__init__(*args, **kwargs)  # type: ignore[misc]
        self.forget_assignments()
        return self

    def replica(self) -> Self:
        """Return a new object that is made as this one was."""
        made = self._construction
        return self._again({name: self.arguments[name] for name in made.passed | made.chosen}, {})

    def remade(self, stored: Mapping[str, Any], keep: Collection[str] = ()) -> Self:
        """Return a new object with the arguments that were set for this one, and a description's for the rest.

        Args:
            keep: Further arguments that stay as they are.
        """
        own = self.given_arguments() | {name: self.arguments[name] for name in keep if name in self.arguments}
        present = to_plain(self.arguments)
        taken = {}
        for name, plain in stored["init_args"].items():
            if name in self._defaults and name not in (*own, *keep):
                is_unchanged = name in present and present[name] == plain  # Then it need not be one that a file holds.
                taken[name] = self.arguments[name] if is_unchanged else from_plain(plain, name)
        stand_ins = {name: from_plain(x, name) for name, x in stored.get(DEFAULTS, {}).items() if name not in keep}
        return self._again(taken | own, stand_ins)

    def _again(self, kwargs: dict[str, Any], stand_ins: dict[str, Any]) -> Self:
        made = self._construction
        before_surplus = [kwargs.pop(name) for name in positional_names(type(self)) if made.surplus]
        return self._construct([*before_surplus, *made.surplus], kwargs, made.chosen, made.stand_ins | stand_ins)


def _filling_in_defaults(constructor: Callable[..., None]) -> Callable[..., None]:
    """Let a constructor take its defaults through the object, which knows of stored ones and records them."""

    @functools.wraps(constructor)
    def construct(self: Restorable, *args: object, **kwargs: object) -> None:
        for place, parameter in enumerate(named_parameters(constructor)):
            if parameter.default is parameter.empty:
                continue
            self._construction.usual.setdefault(parameter.name, parameter.default)
            if place >= len(args) and parameter.name not in kwargs:
                kwargs[parameter.name] = self._use_default(parameter.name, parameter.default)
        constructor(self, *args, **kwargs)

    return construct
