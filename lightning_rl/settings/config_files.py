"""Reading YAML as people write and save it."""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_rl.errors import UsageError, suggestion
from lightning_rl.files import Location
from lightning_rl.text import decode

# The limits of a file or a flag's value. Aliases count as what they stand for.
MAX_BYTES = 2_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 50

# YAML 1.1 takes 3e-4 and 1e6 for text, but 12:30 and 0420 for numbers in base 60 and base 8.
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+$")
_OTHER_BASE = re.compile(r"[-+]?(\d[\d_]*(:\d\d?)++(\.[\d_]*)?|0[\d_]+)$")
# What YAML would take for a comment, an anchor, or the start of a block or a document.
_MARKUP = re.compile(r"(^|\s)#|^[&|>]|^---")


class _Refused(yaml.MarkedYAMLError):
    """Text that is YAML, but that a config may not hold."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if _OTHER_BASE.match(value):
                return "tag:yaml.org,2002:str"
            if _EXPONENT.match(value):
                return "tag:yaml.org,2002:float"
        return super().resolve(kind, value, implicit)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            value = super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # What PyYAML lets through for 2024-02-30 or `!!bool 7`.
            kind = node.tag.rpartition(":")[2].replace("timestamp", "date")
            problem = f"{str(node.value)[:40]} is not a valid {kind}. If it is text, put it in quotes"
            raise _Refused(problem, node.start_mark) from None
        if isinstance(value, float) and value.is_integer() and _EXPONENT.match(node.value):
            written_by_python = abs(value) >= 1e16 and "e+" in node.value  # As a float in a run's saved config is.
            return value if written_by_python else int(value)
        return value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if (key.tag, key.value) in seen:
                    raise _Refused(f"{key.value!r} is given twice", key.start_mark)
                seen.add((key.tag, key.value))
        return super().construct_mapping(node, deep)


class _NamesLoader(_Loader):
    """Takes each single value for text, unless it matches `numbers`."""

    numbers = re.compile("(?!)")

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and not self.numbers.fullmatch(value):
            return "tag:yaml.org,2002:str"
        return super().resolve(kind, value, implicit)


class _NamesAndNumbersLoader(_NamesLoader):
    numbers = re.compile("0|-?[1-9][0-9]*")


def read_config(name: str) -> dict[str, Any]:
    """Read a config file, or one of the recipes by a name such as "ppo/hopper"."""
    folder = recipes_folder()
    recipes = {path.relative_to(folder).with_suffix("").as_posix(): path for path in folder.glob("*/*.yaml")}
    path = Location(name)
    if not path.is_file():
        recipe = name.removeprefix("configs/").removesuffix(".yaml")
        if recipe not in recipes:
            raise UsageError(f"There is no config file or recipe {name!r}.{suggestion(name, recipes)}")
        path = Location(recipes[recipe])
    text = _read_text(path)
    try:
        config = _load(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tabbed = re.match(r" *\t", "".join(text.splitlines()[line : line + 1]))
        hint = " Indent with spaces, not tabs." if tabbed else ""
        problem = f"{error.context}, {error.problem}" if str(error.problem).startswith("but ") else error.problem
        raise UsageError(f"{path}, line {line + 1}: {str(problem)[:150]}.{hint}") from None
    except (yaml.YAMLError, UnicodeError):
        raise UsageError(f"{path} cannot be read as text. A config is a YAML file.") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} holds no settings. A config has the keys model, data and trainer.")
    return config


def recipes_folder() -> Path:
    """Return the folder of recipes: inside the installed package, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def parse_value(text: str, loader: type[_Loader] = _Loader) -> Any:
    """Read a flag's value as YAML. `1e6` is an integer. Bare text stays as typed, as does what is not YAML."""
    is_bare = "\n" not in text and not text.lstrip().startswith(("'", '"', "[", "{"))
    if not text.strip() or (is_bare and _MARKUP.search(text)):
        return text
    try:
        value = _load(text, loader)
    except _Refused as error:
        raise UsageError(f"Cannot read the value {text[:40]!r}: {error.problem}.") from None
    except (yaml.YAMLError, UnicodeError):
        return text
    return text if is_bare and isinstance(value, str) else value


def parse_names(text: str, numbers: bool = True) -> Any:
    """Read a flag's list or mapping of names, such as `[1e3, no]`. With `numbers`, one such as `7` is an integer."""
    return parse_value(text, _NamesAndNumbersLoader if numbers else _NamesLoader)


def parse_mapping(text: str, loader: type[_Loader] = _Loader) -> dict[str, Any]:
    """Read a flag's value as keyword arguments."""
    value = parse_value(text, loader)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"it must be a mapping such as '{{g: 9.0}}', not {text[:40]!r}")
    return value


def parse_mapping_of_names(text: str) -> dict[str, Any]:
    """Read a flag's mapping whose keys and values are names or paths."""
    return parse_mapping(text, _NamesLoader)


def _read_text(path: Location) -> str:
    try:
        with path.reading() as file:
            if file.stat().st_size > MAX_BYTES:
                raise UsageError(f"{path} is larger than a config may be, which is {MAX_BYTES:,} bytes.")
            raw = file.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        text = decode(raw)
    except UnicodeError as error:
        raise UsageError(f"{path} cannot be read as text: {error}. Save it with the encoding UTF-8.") from None
    # Editors and web pages leave these behind: an end-of-file mark, tabs on empty lines, and no-break spaces.
    text = re.sub(r"(?<![^\r\n]) *+\t[ \t]*+(?![^\r\n])", "", text.rstrip("\x1a\0"))
    return re.sub(r"""("[^"\r\n]*"|'[^'\r\n]*')|\u00a0""", lambda found: found[1] or " ", text)


def _load(text: str, loader: type[_Loader] = _Loader) -> Any:
    """Read YAML, having first measured it as a stream of events, which builds nothing and needs no recursion."""
    values = size = depth = 0
    too_deep = f"lists and mappings are nested more than {MAX_DEPTH} deep"
    too_large = f"there are more than {MAX_VALUES:,} values or {MAX_BYTES:,} characters, counting aliases in full"
    try:
        for event in _expand_aliases(yaml.parse(text, _Loader)):
            if isinstance(event, yaml.NodeEvent):
                values += 1
            if isinstance(event, yaml.ScalarEvent):
                size += len(event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:
                raise _Refused(too_deep, event.start_mark)
            if values > MAX_VALUES or size > MAX_BYTES:
                raise _Refused(too_large, event.start_mark)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may reach its own limit first.
            raise _Refused(too_deep, error.problem_mark) from None
        raise
    return yaml.load(text, loader)


def _expand_aliases(events: Iterable[yaml.Event]) -> Iterator[yaml.Event]:
    """Yield the events with each alias replaced by those of its anchor."""
    expanded: list[yaml.Event] = []
    unfinished: list[tuple[str | None, int]] = []
    anchors: dict[str | None, slice] = {}
    for event in events:
        start = len(expanded)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in dict(unfinished):
                raise _Refused(f"the alias *{event.anchor} is inside the value that it stands for", event.start_mark)
            expanded += expanded[anchors[event.anchor]] if event.anchor in anchors else [event]
        else:
            expanded.append(event)
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
            unfinished.append((event.anchor, start))
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, first = unfinished.pop()
            anchors[anchor] = slice(first, len(expanded))
        yield from expanded[start:]
