"""Finding the runs beneath some folders, and reading their configs and curves."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_rl.errors import UsageError
from lightning_rl.results.logs import CSV_FILES, EVENT_FILES, Scalars, read_scalars
from lightning_rl.results.statistics import Curve

CONFIG = "config.yaml"
SECONDS = "time/seconds"


@dataclass(frozen=True)
class LoggedRun:
    """`settings` is the config under dotted keys without `init_args`, as in `model.lr`; empty if there is no config."""

    folder: Path
    settings: dict[str, object]
    scalars: Scalars

    @property
    def step_unit(self) -> str:
        offline = str(self.settings.get("data.class_path")).endswith("TrajectoryDataModule")
        return "updates" if offline else "frames"

    @property
    def seed(self) -> object:
        seed = self.settings.get("data.seed")
        return self.settings.get("seed_everything") if seed is None else seed

    @property
    def env(self) -> str:
        """The env that scored the run, or "" if the config names none."""
        keys = [key for name in ("data.eval_env", "data.env") for key in (name, f"{name}.not_saved")]
        return str(next(filter(None, map(self.settings.get, keys)), ""))

    def curve(self, tag: str, against_time: bool = False) -> Curve:
        """A logged metric against steps, or against the seconds trained."""
        steps, values = np.array(sorted(self.scalars[tag].items())).T
        return Curve(np.interp(steps, *self.curve(SECONDS)) if against_time else steps, values)


def find_runs(folders: Iterable[str | Path]) -> list[LoggedRun]:
    """Read every run in or beneath `folders`, once each.

    A log file belongs to the nearest folder above it that has a `config.yaml`. Where there is none, as after training
    from Python, the file's own folder is the run.
    """
    files: dict[Path, set[Path]] = defaultdict(set)
    for folder in map(Path, folders):
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder. Name a run's folder, or one that has runs beneath it.")
        root = folder.resolve()
        logs = [file for pattern in (EVENT_FILES, CSV_FILES) for file in root.rglob(pattern) if file.is_file()]
        if not logs:
            raise UsageError(
                f"No TensorBoard events or {CSV_FILES} beneath {folder}. Name the trainer.default_root_dir of a run."
            )
        for file in logs:
            owners = (above for above in file.parents if above.is_relative_to(root) and (above / CONFIG).is_file())
            files[next(owners, file.parent)].add(file)
    return [LoggedRun(run, _read_settings(run / CONFIG), read_scalars(list(files[run]))) for run in sorted(files)]


def _read_settings(file: Path) -> dict[str, object]:
    if not file.is_file():
        return {}
    try:
        config = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise UsageError(f"{file} is not a YAML mapping of settings. Mend it, or leave this run's folder out.")
    return flatten(config)


def flatten(mapping: Mapping[Any, object], prefix: str = "") -> dict[str, object]:
    """Return a config under dotted keys without `init_args`, as in `model.lr`."""
    flat: dict[str, object] = {}
    for key, value in mapping.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
