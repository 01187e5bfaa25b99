"""The answer to `--model.help NAME` and its like, from a class's constructors and docstrings."""

import inspect
import itertools
import json
import re
import shutil
import textwrap
from collections.abc import Iterator

import docstring_parser

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import declared_arguments, is_for_env, to_plain
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.errors import UsageError
from lightning_rl.settings.classes import CLASS_KEYS, OPTIMIZER_KINDS, class_of

SECTIONS = {"model": (Algorithm, "an algorithm"), "data": (ExperienceDataModule, "a DataModule")}
NARROWEST = 80
WIDEST = 120


def asks_for_help(key: str) -> bool:
    """Whether a flag is one such as `--model.actor.help`. An env's argument or a log's column may be called "help"."""
    *parents, last = key.split(".")
    is_nested = parents[:1] == ["model"] and not any(map(is_for_env, parents))
    return last == "help" and (is_nested or ".".join(parents) in (*SECTIONS, *OPTIMIZER_KINDS))


def class_help(where: str, name: str) -> str:
    """Return the flags that the class `name` has as the setting `where`. Its own come first, and then each base's."""
    cls = class_of({"class_path": name}, where)
    base, kind = SECTIONS.get(where, (object, ""))
    if not issubclass(cls, base):
        raise UsageError(f"{name} is not {kind}. Ask where it belongs, as in --data.help or --model.actor.help.")
    declared = declared_arguments(cls)
    if where in OPTIMIZER_KINDS:
        declared.pop(OPTIMIZER_KINDS[where].first_argument, None)
    described = descriptions(cls)
    summary = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0]
    lines = [f"usage: lightning-rl fit --{where} {name} [--{where}.ARGUMENT VALUE ...]", "", *_wrap(summary)]
    for owner, arguments in itertools.groupby(declared, key=lambda argument: declared[argument][0]):
        lines += ["", f"Arguments of {name}:" if owner is cls else f"From {owner.__name__}:"]
        for argument in arguments:
            parameter = inspect.signature(vars(owner)["__init__"]).parameters[argument]
            lines += _wrap(_flag(where, parameter), first=2, later=10)
            lines += _wrap(described.get(argument, ""), first=6, later=6)
    if nested := [argument for argument in declared if argument in CLASS_KEYS]:
        lines += ["", *_wrap(f"--{where}.{nested[0]}.help NAME lists the arguments of a class that is given there.")]
    return "\n".join(lines)


def descriptions(cls: type) -> dict[str, str]:
    """Return what the docstrings of a class, its bases and their constructors say of an argument. The nearest wins."""
    found: dict[str, str] = {}
    for base in cls.__mro__[:-1]:
        for documented in (base, vars(base).get("__init__")):
            if documented is not None:
                found = dict(_described_in(documented.__doc__)) | found
    return found


def _described_in(docstring: str | None) -> Iterator[tuple[str, str]]:
    for parameter in docstring_parser.parse(docstring or "").params:
        if parameter.description and parameter.args[0] != "attribute":
            yield parameter.arg_name, parameter.description


def _flag(where: str, parameter: inspect.Parameter) -> str:
    """Write a flag with its type and its default, as it would be typed."""
    words = [f"--{where}.{parameter.name}"]
    if parameter.annotation is not parameter.empty:
        words.append(_type_name(parameter.annotation))
    if parameter.default is parameter.empty:
        words.append("(required)")
    else:
        default = to_plain(parameter.default)
        words.append(f"(default: {default if isinstance(default, str) else json.dumps(default)})")
    return " ".join(words)


def _type_name(annotation: object) -> str:
    written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    written = re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z])", "", written)
    return re.sub(r"Literal\[(.*?)\]", lambda choices: "{" + choices[1].replace("'", "") + "}", written)


def _wrap(text: str, first: int = 0, later: int = 0) -> list[str]:
    width = min(max(shutil.get_terminal_size().columns, NARROWEST), WIDEST)
    words = " ".join(text.split())
    return textwrap.wrap(words, width, initial_indent=" " * first, subsequent_indent=" " * later)
