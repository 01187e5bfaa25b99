"""The settings in a checkpoint, less any that would import or call what the file names."""

from collections.abc import Iterator
from typing import Any

import lightning_rl
from lightning_rl.arguments import NOT_SAVED
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.cli.settings import CLASS_KEYS, Settings
from lightning_rl.envs.lookup import is_plain_id, is_plain_wrapper
from lightning_rl.errors import UsageError

LIBRARY_CLASSES = {f"lightning_rl.{name}" for name in lightning_rl.__all__}
# Lightning's callbacks and loggers whose arguments are plain data.
STOCK_CLASSES = {
    *(f"lightning.pytorch.callbacks.{name}" for name in ("EarlyStopping", "ModelCheckpoint", "LearningRateMonitor")),
    *(f"lightning.pytorch.loggers.{name}" for name in ("CSVLogger", "TensorBoardLogger")),
}
# The Trainer's arguments that take a class. Given as text, anything but a plain word would be imported.
TRAINER_CLASS_KEYS = ("accelerator", "strategy", "logger", "callbacks", "profiler", "plugins")

KeyPath = tuple[str, ...]


class SavedSettings:
    """Splits a checkpoint's config into what is safe to use and what the user has to give again."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        config = checkpoint[SECTION].get("config") or {"model": checkpoint[SECTION]["model"]}
        self.withheld: dict[KeyPath, Any] = {}
        self.safe: Settings = {key: self._keep_class(config[key], (key,)) for key in ("model", "data") if key in config}
        trainer = {key: value for key, value in config.get("trainer", {}).items() if key != "default_root_dir"}
        self.safe["trainer"] = dict(self._keep(trainer, ("trainer",), _is_safe_for_trainer))
        if isinstance(config.get("seed_everything"), int):
            self.safe["seed_everything"] = config["seed_everything"]

    def _keep(self, values: Settings, path: KeyPath, is_safe: Any) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if key in CLASS_KEYS and value is not None and path != ("trainer",):
                yield key, self._keep_class(value, (*path, key))
            elif str(key).isidentifier() and is_safe(key, value):
                yield key, value
            else:
                self.withheld[*path, key] = value

    def _keep_class(self, node: Any, path: KeyPath) -> Settings:
        if not isinstance(node, dict) or node.get("class_path") not in LIBRARY_CLASSES:
            self.withheld[*path, "class_path"] = node.get("class_path", node) if isinstance(node, dict) else node
            return {}
        arguments = self._keep(node.get("init_args", {}), (*path, "init_args"), _is_safe_argument)
        return {"class_path": node["class_path"], "init_args": dict(arguments)}

    def require_given(self, settings: Settings, section: str = "") -> None:
        """Refuse to go on unless `settings` supplies all that was withheld, or all of it within `section`."""
        for path, value in self.withheld.items():
            node: Any = settings
            for key in path:
                node = node.get(key, self) if isinstance(node, dict) else self
            if node is self and section in ("", path[0]):
                key = ".".join(name for name in path if name not in ("init_args", "class_path"))
                named = value.get(NOT_SAVED, value) if isinstance(value, dict) else value
                raise UsageError(
                    f"The run's {key} is code outside this library ({str(named)[:80]}), and a checkpoint is not "
                    "trusted to import any. Pass the run's own config with --config."
                )


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return NOT_SAVED not in value and _is_data([*value, *value.values()])
    if isinstance(value, str):  # The parser reads text as YAML, where a quoted escape can spell any word.
        return "class_path" not in value and not ('"' in value and "\\" in value)
    return all(map(_is_data, value)) if isinstance(value, list | tuple) else True


def _is_safe_argument(key: str, value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    if value is None or not _is_data(value):
        return value is None
    if key.endswith(("env", "envs")) and not isinstance(value, int):
        return all(map(is_plain_id, items))
    if key.endswith("env_kwargs"):  # Gymnasium's bridges to the old gym import the module in this one.
        return not any(isinstance(item, dict) and "env_id" in item for item in items)
    if key.endswith("wrappers"):
        return all(map(is_plain_wrapper, items))
    return key != "reward_fn" and (key != "activation" or str(value).isidentifier())


def _is_safe_for_trainer(key: str, value: Any) -> bool:
    if key not in TRAINER_CLASS_KEYS:
        return _is_data(value)
    return all(
        isinstance(item, bool | None)
        or (isinstance(item, str) and item.isidentifier())
        or (
            isinstance(item, dict)
            and item.keys() <= {"class_path", "init_args"}
            and item.get("class_path") in STOCK_CLASSES
            and _is_data(item.get("init_args"))
        )
        for item in (value if isinstance(value, list) else [value])
    )
