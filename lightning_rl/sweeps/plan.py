"""The settings of each run: from configs and Python objects, over a grid, and with a seed."""

import copy
import hashlib
import inspect
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import lightning_rl
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.arguments import (
    Configurable,
    argument_defaults,
    class_path,
    hide_secrets,
    is_for_env,
    map_secrets,
    secrets_in,
    to_plain,
    to_plain_with_secrets,
    to_yaml,
    unsaved,
)
from lightning_rl.checkpoints.migrations import arguments_in_earlier_sweeps, as_named_in_sweeps, earlier_defaults
from lightning_rl.data.base import ExperienceDataModule
from lightning_rl.errors import UsageError, check_count
from lightning_rl.results.labels import short_labels
from lightning_rl.results.runs import flatten
from lightning_rl.settings.checks import check_keys
from lightning_rl.settings.classes import Settings
from lightning_rl.settings.merging import argument_of, overlay, read_settings

Config = str | os.PathLike[str] | Mapping[str, Any]
MOST_RUNS = 10_000
SWEEPS_OWN = {
    "data.seed": "Give --seeds.",
    "seed_everything": "Give --seeds.",
    "trainer.default_root_dir": "Each run gets a folder beneath it.",
}


@dataclass(frozen=True)
class Variant:
    """The settings that a group of runs share. `values` are those that set it apart, under their dotted keys.

    They are shown and saved, and so hold no secrets.
    """

    settings: Settings
    values: Settings

    @property
    def label(self) -> str:
        return _label(self.values)

    @property
    def algorithm(self) -> str:
        return self.settings["model"]["class_path"].rpartition(".")[2]

    @property
    def folder_name(self) -> str:
        """The label, as far as any file system can hold it. Whatever that loses is made up for by a checksum."""
        name = _label(self.values, between=",", lasting=True)
        safe = re.sub(r"[^\w.,=+-]+", "_", name)[:100]
        return name if safe == name else f"{safe.rstrip('_')}-{checksum(self.values)}"

    def seeded(self, seed: int) -> Settings:
        return overlay(self.settings, [{"seed_everything": seed, "data.seed": seed}])


class Plan:
    """Config files, mappings and objects, each of which wins over those before it.

    Attributes:
        base: All of them merged, and not yet checked.
    """

    def __init__(self, configs: Sequence[Config | Algorithm | ExperienceDataModule]) -> None:
        self._layers = list(map(_as_layer, configs))
        self._files = len(list(itertools.takewhile(lambda config: isinstance(config, str | os.PathLike), configs)))
        self.base = overlay({}, self._layers)

    def given(self, section: str, name: str) -> Any:
        """Return an argument of the Trainer or the data, or None."""
        return argument_of(self.base.get(section), name)

    def variant(self, values: Settings, shown: Settings | None = None) -> Variant:
        """Lay `values` on top, each class before its arguments. A "config" goes after the files and below flags.

        Args:
            shown: The values as `without_secrets` gives them.
        """
        layers = list(self._layers)
        for key in sorted(values, key=lambda key: key.removesuffix(".class_path").count(".")):
            if key == "config":
                layers.insert(self._files, read_settings(str(values[key])))
            else:
                layers.append({key: values[key]})
        settings = copy.deepcopy(overlay({}, layers))
        if settings.pop("ckpt_path", None):
            raise UsageError(
                "A sweep takes no ckpt_path: the same command goes on where it stopped. To start each run from a "
                "checkpoint's weights, give --model.initial_weights."
            )
        check_keys(settings)
        settings["trainer"] = trainer_without_folder(settings)
        return Variant(settings, hide_secrets(values) if shown is None else shown)

    def grid(self, grid: Mapping[str, Sequence[Any]]) -> list[Variant]:
        """Return a variant for each combination of values."""
        lists = {}
        size = 1
        for key, values in grid.items():
            check_varies(key)
            if isinstance(values, str | Mapping) or not isinstance(values, Sized) or not len(values):
                raise UsageError(f"The grid needs a list of values for {key}, as in --grid model.lr 1e-3 3e-4.")
            written = [plain({key: value})[key] for value in values]
            lists[key] = list(zip(written, without_secrets(key, written), strict=True))
            if len(set(map(as_label, written))) < len(values):
                raise UsageError(f"The grid has a value of {key} twice. To repeat a run, give more --seeds.")
            size *= len(values)
            if size > MOST_RUNS:
                raise UsageError(f"The grid has more than {MOST_RUNS:,} combinations. Use --search.")
        variants = []
        for combination in itertools.product(*lists.values()):
            chosen = dict(zip(lists, combination, strict=True))
            shown = {key: label for key, (_, label) in chosen.items()}
            variants.append(self.variant({key: value for key, (value, _) in chosen.items()}, shown))
        return variants


def trainer_without_folder(settings: Settings) -> Settings:
    """Return the Trainer's settings, less the folder, which the sweep chooses for each run."""
    return {key: value for key, value in (settings.get("trainer") or {}).items() if key != "default_root_dir"}


def without_secrets(key: str, values: Sequence[object]) -> list[Any]:
    """Return a setting's values as labels and folders show them, with "secret_1" for the first secret and so on."""
    named = [{key: value} for value in values]
    order = list(dict.fromkeys(secrets_in(named)))
    return [each[key] for each in map_secrets(lambda text: f"secret_{order.index(text) + 1}", named)]


def _as_layer(config: object) -> Settings:
    if isinstance(config, str | os.PathLike):
        return read_settings(os.fspath(config))
    if isinstance(config, Algorithm | ExperienceDataModule):
        return plain({"model" if isinstance(config, Algorithm) else "data": config})
    if not isinstance(config, Mapping):
        raise UsageError(
            f"A sweep takes configs, an algorithm and a DataModule, not a {type(config).__name__}. Give the Trainer's "
            "arguments as {'trainer': {'max_steps': 100}}."
        )
    return plain(config)


def check_varies(key: str) -> None:
    """Refuse a key that the sweep sets for each run."""
    if advice := SWEEPS_OWN.get(str(key).replace(".init_args", "")):
        raise UsageError(f"{key} cannot be varied. {advice}")


def check_seeds(name: str, seeds: Sequence[int]) -> list[int]:
    """Return a list of different seeds."""
    if not isinstance(seeds, Sized) or not 0 < len(seeds) <= MOST_RUNS:
        raise UsageError(f"{name} must be a list of 1 to {MOST_RUNS:,} seeds, such as [1, 2, 3].")
    checked = [check_count(f"Each of {name}", seed, low=0) for seed in seeds]
    if len(set(checked)) < len(checked) or max(checked) >= 2**32:
        raise UsageError(f"{name} must all differ and be below 2**32, not {checked}.")
    return checked


def group_labels(variants: Sequence[Variant]) -> list[str]:
    """Return a short name for each variant of a grid."""
    experiments = [{key: as_label(value) for key, value in flatten(each.values).items()} for each in variants]
    return short_labels([each.label or each.algorithm for each in variants], experiments)


def rounded_label(values: Settings) -> str:
    """Return a label for values that were drawn."""
    return _label({key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in values.items()})


def _label(values: Settings, between: str = ", ", lasting: bool = False) -> str:
    return between.join(f"{key}={as_label(value, lasting)}" for key, value in values.items())


def as_text(value: object) -> str:
    """Write a setting's value on one line, as a flag takes it."""
    if isinstance(value, int) and 1e16 <= value < 1e300 and float(value) == value:  # As 1e30 is read.
        value = float(value)
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def as_label(value: Any, lasting: bool = False) -> str:
    """Like `as_text`, but a class reads as a call, without the library's defaults: `GRU(hidden_size=32)`.

    Args:
        lasting: Whether to go by the first defaults, so that the label stays when one changes.
    """
    is_class = isinstance(value, dict) and value.keys() == {"class_path", "init_args"}
    if not (is_class and isinstance(value["init_args"], dict)):
        return as_text(value).removeprefix("lightning_rl.")
    name = as_label(value["class_path"])
    cls = getattr(lightning_rl, name) if name in lightning_rl.__all__ else None
    usual = to_plain(argument_defaults(cls)) if isinstance(cls, type) else {}
    if lasting and isinstance(cls, type):
        usual |= earlier_defaults(cls)
    given = {key: x for key, x in value["init_args"].items() if key not in usual or x != usual[key]}
    return f"{name}({_label(given, lasting=lasting)})"


def checksum(value: object) -> str:
    """Name plain data by its contents."""
    return hashlib.sha256(to_yaml(_in_order(as_named_in_sweeps(value))).encode()).hexdigest()[:8]


def _in_order(value: object) -> object:
    if isinstance(value, dict):
        return {key: _in_order(value[key]) for key in sorted(value, key=str)}
    return value


def plain(layer: Mapping[str, Any]) -> Settings:
    """Return settings from Python as a config file would hold them."""
    written = {key: _written(key, value) for key, value in layer.items()}
    for name in unsaved(written):
        raise UsageError(
            f"A sweep's settings must fit a config file, which {name} does not. Give a file by its path, and any other "
            "object as {'class_path': 'module.function'}, for a function that makes it."
        )
    return written


def as_earlier_sweeps_wrote(value: Any, found: list[Algorithm]) -> Any:
    """Describe the algorithms among a sweep's arguments as earlier releases did, and add them to `found`."""
    if isinstance(value, Algorithm):
        found.append(value)
        arguments = as_earlier_sweeps_wrote(arguments_in_earlier_sweeps(value), found)
        return {"class_path": class_path(type(value)), "init_args": arguments}
    if type(value) is dict:
        return {key: as_earlier_sweeps_wrote(item, found) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(as_earlier_sweeps_wrote(item, found) for item in value)
    return value


def _written(key: object, value: Any) -> Any:
    if isinstance(value, Algorithm) and (value.built or value.optimizer_choice.describe()):
        raise UsageError(
            "A sweep builds a new model from the arguments alone. Pass one that has not been built, give weights as "
            "initial_weights, and give the optimiser as the setting 'optimizer'."
        )
    if isinstance(value, Configurable):
        return {"class_path": class_path(type(value)), "init_args": _written(key, value.given_arguments())}
    if any(is_for_env(part) and part != "wrappers" for part in str(key).split(".")):
        return _for_env(value)
    if isinstance(value, Mapping):
        return {name: _for_env(x) if str(key).endswith("wrappers") else _written(name, x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_written(key, item) for item in value]
    if (inspect.isclass(value) or inspect.isfunction(value)) and "<" not in value.__qualname__ and key != "source":
        names_code = str(key).endswith(("env", "wrappers", "reward_fn"))
        return f"{value.__module__}:{value.__qualname__}" if names_code else class_path(value)  # type: ignore[arg-type]
    value = to_plain_with_secrets(value)
    return int(value) if isinstance(value, float) and value.is_integer() and value > 1 else value  # As 1e6 is in YAML.


def _for_env(value: object) -> Any:
    if isinstance(value, Mapping | list):
        return to_plain_with_secrets({"env_kwargs": value})["env_kwargs"]
    return _for_env({"one": value})["one"]
