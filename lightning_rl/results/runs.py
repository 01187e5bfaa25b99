"""Finding the runs beneath some folders, and reading their configs and curves."""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_rl.arguments import hide_secrets
from lightning_rl.errors import UsageError
from lightning_rl.locations import Location
from lightning_rl.results.logs import CSV_FILES, EVENT_FILES, Scalars, read_scalars
from lightning_rl.results.statistics import Curve
from lightning_rl.run_layout import CONFIG

SECONDS = "time/seconds"
# What a run logs when an error ends it, and the file in which a sweep records how a run ended.
FAILED = "run/failed"
RESULT = "result.json"


@dataclass(frozen=True)
class LoggedRun:
    """What a run left in its folder.

    Attributes:
        settings: The config under dotted keys without `init_args`, as in `model.lr`; empty if there is no config.
        scalars: The finite values that it logged.
        diverged: The tags whose last value was not finite.
        crashed: Whether an error ended it.
        url: Where it lies, if `folder` was only a copy.
    """

    folder: Path
    settings: dict[str, object]
    scalars: Scalars
    diverged: frozenset[str] = frozenset()
    crashed: bool = False
    url: str | None = None

    @property
    def location(self) -> str:
        return self.url or str(self.folder)

    def has_failed(self, tag: str) -> bool:
        """Whether the run has no final value of a metric, though it should have."""
        return self.crashed or tag in self.diverged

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
    remote = []
    for given in map(Location, folders):
        if given.local is None:
            remote += _remote_runs(given)
            continue
        if not given.local.is_dir():
            raise UsageError(f"{given} is not a folder. Name a run's folder, or one that has runs beneath it.")
        for run, logs in _logs_by_run(given.local.resolve(), given).items():
            files[run] |= logs
    return [_read_run(run, read_scalars(list(files[run]))) for run in sorted(files)] + remote


def _logs_by_run(root: Path, given: Location) -> dict[Path, set[Path]]:
    files: dict[Path, set[Path]] = defaultdict(set)
    for file in (file for pattern in (EVENT_FILES, CSV_FILES) for file in root.rglob(pattern) if file.is_file()):
        owners = (above for above in file.parents if above.is_relative_to(root) and (above / CONFIG).is_file())
        files[next(owners, file.parent)].add(file)
    if not files:
        raise UsageError(
            f"No TensorBoard events or {CSV_FILES} beneath {given}. Name the trainer.default_root_dir of a run."
        )
    return files


def _remote_runs(given: Location) -> list[LoggedRun]:
    """Read the runs at a URL from a copy of their configs and logs."""
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, given.name)
        _download(given, copy)
        runs = [_read_run(run, read_scalars(list(logs))) for run, logs in sorted(_logs_by_run(copy, given).items())]
    return [replace(run, url="/".join([str(given), *run.folder.relative_to(copy).parts])) for run in runs]


def _download(folder: Location, target: Path) -> None:
    for child in folder.children():
        if not any(fnmatch(child.name, pattern) for pattern in (EVENT_FILES, CSV_FILES, CONFIG, RESULT)):
            _download(child, target / child.name)
        elif child.is_file():
            child.copy_to(Location(target / child.name))


def _read_run(folder: Path, logged: Scalars) -> LoggedRun:
    failed_at = max(logged.pop(FAILED, {}), default=None)
    went_on = failed_at is None or any(max(points) > failed_at for points in logged.values())
    diverged = frozenset(tag for tag, points in logged.items() if not math.isfinite(points[max(points)]))
    finite = {tag: {step: x for step, x in points.items() if math.isfinite(x)} for tag, points in logged.items()}
    scalars = {tag: points for tag, points in finite.items() if points}
    result = read_result(folder)
    crashed = "error" in result or not (went_on or "score" in result)
    return LoggedRun(folder, _read_settings(folder / CONFIG), scalars, diverged, crashed)


def read_result(folder: Path) -> dict[str, Any]:
    """Return how a sweep's run ended, with a "score" or an "error". It is empty until then, and for any other run."""
    try:
        result = json.loads((folder / RESULT).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return result if isinstance(result, dict) else {}


def _read_settings(file: Path) -> dict[str, object]:
    if not file.is_file():
        return {}
    try:
        config = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise UsageError(f"{file} is not a YAML mapping of settings. Mend it, or leave this run's folder out.")
    return flatten(hide_secrets(config))


def flatten(mapping: Mapping[Any, object], prefix: str = "") -> dict[str, object]:
    """Return a config under dotted keys without `init_args`, as in `model.lr`."""
    flat: dict[str, object] = {}
    for key, value in mapping.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
