"""Reading YAML as people write and save it."""

import argparse
import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from lightning_rl.errors import UsageError, suggestion

# YAML 1.1 takes 3e-4 and 1e6 for text.
_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_BYTE_ORDER_MARKS = ((codecs.BOM_UTF8, "utf-8-sig"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_float(node)
        return int(number) if _EXPONENT.match(node.value) and number.is_integer() else number


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def parse_value(text: str) -> Any:
    """Read a flag's value as YAML. `1e6` is an integer, and what is not YAML stays text."""
    try:
        return yaml.load(text, _Loader) if text.strip() else text
    except yaml.YAMLError:
        return text


def parse_mapping(text: str) -> dict[str, Any]:
    """Read a flag's value as keyword arguments."""
    if not isinstance(value := parse_value(text), dict):
        raise argparse.ArgumentTypeError(f"it must be a mapping such as '{{g: 9.0}}', not {value!r}")
    return value


def recipes_folder() -> Path:
    """Return the folder of recipes: inside the installed package, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def read_config(name: str) -> dict[str, Any]:
    """Read a config file, or one of the recipes by a name such as "ppo/hopper"."""
    folder = recipes_folder()
    recipes = {path.relative_to(folder).with_suffix("").as_posix(): path for path in folder.glob("*/*.yaml")}
    path = Path(name) if Path(name).is_file() else recipes.get(name.removeprefix("configs/").removesuffix(".yaml"))
    if path is None:
        raise UsageError(f"There is no config file or recipe {name!r}.{suggestion(name, recipes)}")
    try:
        config = yaml.load(_decode(path.read_bytes()), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{path}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, UnicodeError, OSError):
        raise UsageError(f"{path} cannot be read as text. A config is a YAML file.") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} holds no settings. A config has the keys model, data and trainer.")
    return config


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), None)
    if encoding is None and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        text = raw.decode(encoding or "cp1252")
    # Editors and web pages leave these behind: no-break spaces, an end-of-file mark, tabs at the ends of lines.
    return re.sub(r"[ \t]+(?=[\r\n]|$)", "", text.replace("\u00a0", " ").rstrip("\x1a\0"))
