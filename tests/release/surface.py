"""The public surface as plain data, and the changes to it that would break a program."""

import argparse
import contextlib
import inspect
import pkgutil
from functools import cached_property
from pathlib import Path
from unittest import mock

import lightning as L

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.policy import Actors, StochasticActor
from tests import runs, toys
from tests.release.stored_runs import logged

SNAPSHOT = Path(__file__).parents[1] / "fixtures/release_2/surface.json"
REQUIRED = "<required>"
Parameter = inspect.Parameter


def plain(value):
    """Return a default as JSON holds it."""
    if value is Parameter.empty:
        return REQUIRED
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return f"<{getattr(value, '__name__', None) or repr(value)}>"


def same(old, new):
    return old == new and isinstance(old, bool) == isinstance(new, bool)


def arguments(target):
    """Describe a call, as defaults by name under "positional", "keyword" and, for a class, "inherited".

    A class inherits the arguments that its `**kwargs` reach. A function lists its `*` and `**` under "open".
    """
    found = {"positional": {}, "keyword": {}, "inherited": {}, "open": []}
    if inspect.isclass(target):
        makers = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
        makers = makers or [target.__new__]  # A named tuple has no __init__.
        chain = [list(inspect.signature(maker).parameters.values())[1:] for maker in makers]
    else:
        chain = [list(inspect.signature(target).parameters.values())]
    seen = set()
    for depth, parameters in enumerate(chain):
        for each in parameters:
            if each.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                if not inspect.isclass(target):
                    found["open"].append("*" if each.kind is Parameter.VAR_POSITIONAL else "**")
            elif each.name not in seen:
                part = "inherited" if depth else "keyword" if each.kind is Parameter.KEYWORD_ONLY else "positional"
                name = f"{each.name}/" if each.kind is Parameter.POSITIONAL_ONLY else each.name
                found[part][name] = plain(each.default)
                seen.add(each.name)
        if all(each.kind is not Parameter.VAR_KEYWORD for each in parameters):
            break
    return {part: entries for part, entries in found.items() if entries}


def defaults(call):
    return call.get("positional", {}) | call.get("keyword", {}) | call.get("inherited", {})


def broken_arguments(old, new):
    """Yield each way in which a call that `old` took now fails or means something else.

    The last positional arguments may move into `**kwargs`, as long as no other argument takes their places.
    """
    before, after = defaults(old), defaults(new)
    for name, default in before.items():
        if name not in after:
            yield f"{name} is gone"
        elif default != REQUIRED and not same(default, after[name]):
            yield f"the default of {name} was {default!r} and is {after[name]!r}"
    for name, default in after.items():
        if name not in before and default == REQUIRED:
            yield f"{name} is new and required"
    order = list(new.get("positional", {}))
    for place, name in enumerate(old.get("positional", {})):
        moved_to_kwargs = place >= len(order) and name in new.get("inherited", {})
        if name in after and order[place : place + 1] != [name] and not moved_to_kwargs:
            yield f"{name} is no longer argument {place + 1}"
    for stars in set(old.get("open", ())) - set(new.get("open", ())):
        yield f"{stars} is gone"


def broken_name(path, old):
    """Yield what is wrong with a dotted name. `old` has its arguments, or is None for a module."""
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        yield "it is gone"
    else:
        if old is not None:
            yield from broken_arguments(old, arguments(target))


class _Least:
    """The least that a subclass has to define."""

    context_length = 1

    def build_networks(self, spaces):
        self.actors = Actors(StochasticActor(group, lrl.MLP([4])) for group in spaces.groups)

    def loss(self, batch):
        return sum(weights.square().sum() for weights in self.actors.parameters())


class _OnPolicy(_Least, lrl.Algorithm):
    pass


class _Offline(_Least, lrl.OfflineAlgorithm):
    pass


class _OffPolicy(_Least, lrl.OffPolicyAlgorithm):
    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.build_critics(spaces, lrl.MLP([4]))


def examples():
    """Return an instance of each class whose members the manual names. The models have been trained."""
    found = {"Network": runs.OwnNetwork(), "RolloutDataModule": runs.data(), "TrajectoryDataModule": logged(toys.Aim)}
    models = {"Algorithm": _OnPolicy, "OffPolicyAlgorithm": _OffPolicy, "OfflineAlgorithm": _Offline}
    for name, cls in models.items():
        found[name] = cls()
        runs.fit(found[name], logged(toys.Aim) if cls is _Offline else runs.data(), max_steps=1)
    return found | {"Policy": found["Algorithm"].policy()}


def members(cls, instance, names):
    """Describe some members of an instance. An empty description asks for existence."""
    found = {}
    for name in names:
        member = inspect.getattr_static(cls, name, None)
        if member is None or isinstance(member, property | cached_property):
            found[name] = {}
        elif isinstance(member, classmethod | staticmethod):
            found[name] = {"class_method": arguments(getattr(cls, name))}
        elif callable(member):
            found[name] = {"method": arguments(member.__get__(instance))}
        else:
            found[name] = {"value": plain(member)}
    return found


def broken_member(cls, instance, name, old):
    """Yield what is wrong with one of `members`."""
    if name not in dir(instance) and not hasattr(instance, name):
        yield "it is gone"
    elif "method" in old or "class_method" in old:
        method = getattr(instance if "method" in old else cls, name, None)
        if callable(method):
            yield from broken_arguments(old.get("method", old.get("class_method")), arguments(method))
        else:
            yield "it is no longer a method"
    elif "value" in old:
        value = plain(getattr(cls, name, REQUIRED))
        if not same(old["value"], value):
            yield f"it was {old['value']!r} and is {value!r}"
    elif not hasattr(L.LightningModule, name) and inspect.ismethod(getattr(instance, name, None)):
        yield "it has become a method"


def flags(parser):
    """Describe a parser's flags by each spelling, and its positional arguments by place."""
    found, places = {}, 0
    for action in parser._actions:
        places += not action.option_strings
        entry = {"nargs": action.nargs, "default": plain(action.default), "required": action.required}
        entry |= {"choices": list(action.choices)} if action.choices else {}
        found |= dict.fromkeys(action.option_strings or [f"argument {places}"], entry)
    return found


class _ParsingError(Exception):
    pass


def command_flags(command):
    """Describe the parser that a subcommand makes, wherever it makes it."""

    def stop(parser, *args, **kwargs):
        raise _ParsingError(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop), contextlib.suppress(SystemExit):
        try:
            main([command, "--help"])
        except _ParsingError as parsing:
            return flags(parsing.args[0])
    return {}


def broken_flags(old, new):
    """Yield each way in which a command line that `old` took now fails or means something else."""
    wider = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",)}
    for name, before in old.items():
        if (after := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        if not before["required"] and (after["required"] or not same(before["default"], after["default"])):
            yield f"the default of {name} has changed"
        if after["nargs"] not in (before["nargs"], *wider.get(before["nargs"], ())):
            yield f"{name} takes another number of values"
        if "choices" in after and not ("choices" in before and set(before["choices"]) <= set(after["choices"])):
            yield f"{name} has fewer choices"
    for name, after in new.items():
        if name not in old and after["required"]:
            yield f"{name} is new and required"


def settings(node, prefix=""):
    """Return a config's values by dotted key, with classes under their bare names and without "init_args"."""
    found = {}
    for key, value in node.items():
        if key == "init_args":
            found |= settings(value, prefix)
        elif isinstance(value, dict) and (not prefix or "class_path" in value):
            found |= settings(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = value.rpartition(".")[2] if key == "class_path" else value
    return found
