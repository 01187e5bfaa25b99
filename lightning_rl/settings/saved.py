"""The settings in a checkpoint, less any that would import or call what the file names."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import lightning_rl
from lightning_rl.arguments import (
    NOT_SAVED,
    SECRET,
    Restorable,
    argument_defaults,
    find_class,
    is_for_env,
    map_dicts,
    unsaved,
)
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.migrations import earlier_defaults
from lightning_rl.envs.lookup import is_plain_id, is_plain_wrapper
from lightning_rl.envs.roles import is_checkpoint
from lightning_rl.settings.classes import CLASS_KEYS, OPTIMIZER_KINDS, Settings
from lightning_rl.state import State

LIBRARY_CLASSES = [f"lightning_rl.{name}" for name in lightning_rl.__all__]
# Lightning's callbacks and loggers whose arguments are plain data.
STOCK_CLASSES = [
    *(f"lightning.pytorch.callbacks.{name}" for name in ("EarlyStopping", "ModelCheckpoint", "LearningRateMonitor")),
    *(f"lightning.pytorch.loggers.{name}" for name in ("CSVLogger", "TensorBoardLogger")),
]
# The arguments whose text is the import path of something to call, and TorchRL's own values for one of them.
CALLED_KEYS = ("reward_fn", "collector")
# The arguments that give each fixed agent's player, and the players that import nothing outside this library.
PLAYER_KEYS = ("fixed_agents", "eval_fixed_agents")
STOCK_PLAYERS = ("random", "lightning_rl.envs.shipped.tag_prey:flee")
STOCK_COLLECTORS = re.compile(r"torchrl\.collectors\.(MultiSync|MultiAsync|Async)?Collector")
# The Trainer's arguments that take a class. Given as text, anything but a plain word would be imported.
TRAINER_CLASS_KEYS = ("accelerator", "strategy", "logger", "callbacks", "profiler", "plugins")
# The arguments of torch's optimisers and schedulers that are words. Other text is the import path of a function.
OPTIMIZER_WORDS = ("mode", "monitor", "anneal_strategy", "threshold_mode", "scale_mode", "adjust_lr_fn")

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Withheld:
    """Takes the place of a saved value that names code, until a config file or a flag replaces it."""

    value: object


@dataclass(frozen=True)
class Missing:
    """A setting that the user has to give again: one that was withheld, or that a script gave as an object."""

    path: KeyPath
    name: str
    from_script: bool

    @property
    def key(self) -> str:
        """The setting's flag. A list is given whole."""
        names = itertools.takewhile(lambda name: isinstance(name, str), self.path)
        return ".".join(map(str, names))

    @property
    def is_secret(self) -> bool:
        """Whether it is a token or a password, which no file of a run holds."""
        return self.from_script and self.name == SECRET

    @property
    def in_config(self) -> bool:
        """Whether the run's config can supply it. An id alone does not say which module registers the env."""
        bare_id = self.key.endswith("env") and re.fullmatch(r"[\w/-]+", self.name)
        return not (self.from_script or bare_id)

    @property
    def cause(self) -> str:
        """Why the run's own value cannot be used."""
        if self.is_secret:
            name = ".".join(name for name in self.path if isinstance(name, str))
            return f"The run's {name} is a secret, which its files do not hold."
        if "://" in self.name:
            return f"The run's {self.key} is at a URL ({self.name}), which a checkpoint may not fetch."
        if self.from_script:
            return f"The run's script gave {self.name} in {self.key}, which a file cannot hold."
        return f"The run's {self.key} is code outside this library ({self.name}), which a checkpoint may not import."

    @property
    def advice(self) -> str:
        """How to give the setting to `fit`."""
        if self.is_secret:
            flag = "" if self.path[0] == "trainer" else f" with --{self.key}, or"
            return f"Give it again{flag} in a --config file."
        if self.in_config:
            return "Pass the run's own config with --config."
        if not self.from_script:
            return f"Name the module that registers it, as --{self.key} module:{self.name}."
        is_value = any(map(is_for_env, self.path)) and self.path[-2] != "wrappers"
        form = "{class_path: module.function}, for a function that returns it," if is_value else "an import path"
        return f"Give it as {form} with --{self.key}, or resume from the script."


def saved_settings(checkpoint: State) -> Settings:
    """Return a checkpoint's config, with `Withheld` in place of all that is not safe to use."""
    config = checkpoint[SECTION].get("config") or {"model": checkpoint[SECTION]["model"]}
    settings = {key: _screen_class(config[key]) for key in ("model", "data") if key in config}
    settings |= {key: _screen_optimizer(key, config[key]) for key in OPTIMIZER_KINDS if config.get(key)}
    settings["trainer"] = {
        key: value if str(key).isidentifier() and _is_safe_for_trainer(key, value) else Withheld(value)
        for key, value in config.get("trainer", {}).items()
        if key != "default_root_dir"
    }
    if isinstance(config.get("seed_everything"), int):
        settings["seed_everything"] = config["seed_everything"]
    return settings


def with_defaults_of_its_time(saved: Settings) -> Settings:
    """Fill in the model's arguments that `saved_settings` lack, where the parser would show and pass today's."""
    return saved | {"model": map_dicts(saved.get("model", {}), _with_earlier_defaults)}


def _with_earlier_defaults(node: Settings) -> Settings:
    if "init_args" in node and (cls := find_class(str(node.get("class_path")), Restorable)):
        known = argument_defaults(cls)
        node["init_args"] = {name: x for name, x in earlier_defaults(cls).items() if name in known} | node["init_args"]
    return node


def find_missing(node: object, path: KeyPath = ()) -> Iterator[Missing]:
    """Yield each setting in `node` that is still to be given."""
    if isinstance(node, Withheld):
        if unsaved(node.value):
            yield from find_missing(node.value, path)
        else:
            named = node.value.get("class_path", node.value) if isinstance(node.value, dict) else node.value
            yield Missing(path, str(named)[:80], from_script=False)
    elif isinstance(node, dict) and NOT_SAVED in node:
        yield Missing(path, str(node[NOT_SAVED])[:80], from_script=True)
    elif isinstance(node, dict):
        for key, value in node.items():
            is_syntax = key in ("init_args", "class_path") or "python_type" in node
            yield from find_missing(value, path if is_syntax else (*path, key))
    elif isinstance(node, list):
        for index, value in enumerate(node):
            yield from find_missing(value, (*path, index))


def _screen_class(node: object) -> Any:
    if not isinstance(node, dict):
        return {"class_path": Withheld(node)}
    if node.get("class_path") not in LIBRARY_CLASSES:
        return {"class_path": Withheld(node.get("class_path", node))}
    arguments = {key: _screen_argument(str(key), value) for key, value in node.get("init_args", {}).items()}
    return {"class_path": node["class_path"], "init_args": arguments}


def _screen_argument(key: str, value: object) -> object:
    if not key.isidentifier():
        return Withheld(value)
    if value is None:
        return None
    if key in CLASS_KEYS:
        return _screen_class(value)
    if key in PLAYER_KEYS:
        if not (isinstance(value, dict) and _is_data(list(value))):
            return Withheld(value)
        return {name: x if _is_stock_player(x) else Withheld(x) for name, x in value.items()}
    if key == "initial_weights" and "://" in str(value):
        return Withheld(value)
    if key == "collector" and isinstance(value, str) and STOCK_COLLECTORS.fullmatch(value):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if key.endswith("wrappers") and not all(map(is_plain_wrapper, items)):
        return Withheld(value)
    if is_for_env(key) and all(isinstance(item, dict) or is_plain_wrapper(item) for item in items):
        return _screen_for_env(value)
    if key.endswith(("env", "envs")) and not isinstance(value, int):
        safe = all(map(is_plain_id, items))
    else:
        safe = key not in CALLED_KEYS and (key != "activation" or str(value).isidentifier()) and not is_for_env(key)
    return value if safe and _is_data(value) else Withheld(value)


def _is_stock_player(player: object) -> bool:
    """Whether it is one of the library's, or a checkpoint on this machine."""
    if not isinstance(player, str) or not _is_data(player) or "://" in player:
        return False
    return player in STOCK_PLAYERS or is_checkpoint(player)


def _screen_for_env(value: object) -> object:
    """Withhold the parts of an env's arguments that name code. Text is safe here, as the parser never sees it."""
    if isinstance(value, list | tuple):
        return [_screen_for_env(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_path" in value:
        return Withheld(value)
    # Gymnasium's bridges to the old gym import the module in `env_id`.
    return {key: Withheld(item) if key == "env_id" else _screen_for_env(item) for key, item in value.items()}


def _screen_optimizer(key: str, node: object) -> Any:
    kind = OPTIMIZER_KINDS[key]
    trusted = [path for name, cls in kind.stock.items() for path in (kind.path(cls), f"{kind.module.__name__}.{name}")]
    if not isinstance(node, dict) or node.get("class_path") not in trusted:
        return {"class_path": Withheld(node)}
    arguments = {
        name: value if _is_numbers(value) or (name in OPTIMIZER_WORDS and _is_data(value)) else Withheld(value)
        for name, value in node.get("init_args", {}).items()
    }
    return {"class_path": node["class_path"], "init_args": arguments}


def _is_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numbers, value))
    return isinstance(value, int | float | None)


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return NOT_SAVED not in value and _is_data([*value, *value.values()])
    if isinstance(value, str):  # The parser reads text as YAML, where a quoted escape can spell any word.
        return "class_path" not in value and not ('"' in value and "\\" in value)
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, int | float | None)


def _is_safe_for_trainer(key: str, value: object) -> bool:
    if key not in TRAINER_CLASS_KEYS:
        return _is_data(value)
    items = value if isinstance(value, list) else [value]
    return all(map(_is_stock_for_trainer, items))


def _is_stock_for_trainer(item: object) -> bool:
    """Whether it is a switch, a plain word, or one of `STOCK_CLASSES` with plain data as its arguments."""
    if isinstance(item, str):
        return item.isidentifier()
    if isinstance(item, dict):
        is_class = item.keys() <= {"class_path", "init_args"}
        return is_class and item.get("class_path") in STOCK_CLASSES and _is_data(item.get("init_args"))
    return isinstance(item, bool | None)
