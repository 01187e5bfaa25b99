"""Finding the runs beneath some folders, reading their configs and curves, and grouping those of one experiment."""

import io
import json
import math
import os
import re
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from lightning_rl.arguments import hide_secrets
from lightning_rl.checkpoints.migrations import migrate_settings
from lightning_rl.errors import UsageError
from lightning_rl.files import Location
from lightning_rl.results.labels import MODEL, Experiment, short_key, short_labels
from lightning_rl.results.statistics import Curve
from lightning_rl.run_layout import CONFIG

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event


Scalars = dict[str, dict[int, float]]  # tag -> step -> value

EVENT_FILES = "*.tfevents.*"
CSV_FILES = "metrics.csv"
_PLACEHOLDER_TAG = "hp_metric"  # Lightning logs it at step 0 on every start, also of a resumed run
SECONDS = "time/seconds"
# What a run logs when an error ends it, and the file in which a sweep records how a run ended.
FAILED = "run/failed"
RESULT = "result.json"
# What does not set two experiments apart.
_IGNORED_KEYS = (
    "seed_everything",
    "data.seed",
    "ckpt_path",
    "trainer.default_root_dir",
    "trainer.logger",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.enable_checkpointing",
)
_IGNORED_CALLBACKS = ("ProgressBar", "ModelSummary", "Checkpoint")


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

    @property
    def shared_settings(self) -> dict[str, object]:
        """The settings that it shares with the runs of its group, as JSON can hold them."""
        shared = {key: self.settings[key] for key in _experiment(self)}
        return json.loads(json.dumps(shared, default=str))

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
    migrate_settings(config)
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


def read_scalars(files: Sequence[Path]) -> Scalars:
    """Join one run's log files. CSV files count only if the event files hold nothing.

    A resumed run goes back to its checkpoint, so each file replaces what earlier ones logged after its first step.
    """
    ordered = sorted(files, key=_natural_order)
    timed = [_read_events(file) for file in ordered if file.name != CSV_FILES]
    parts = [part for _, part in sorted(timed, key=lambda pair: pair[0]) if part]
    joined: Scalars = {}
    for part in parts or filter(None, (_read_csv(file) for file in ordered if file.name == CSV_FILES)):
        first = min(min(points) for points in part.values())
        for tag in joined.keys() | part.keys():
            kept = {step: value for step, value in joined.get(tag, {}).items() if step <= first}
            joined[tag] = kept | part.get(tag, {})
    return {tag: points for tag, points in joined.items() if points}


def _read_events(file: Path) -> tuple[float, Scalars]:
    """Return when the file was begun, and its scalars."""
    scalars: Scalars = defaultdict(dict)
    begun = math.inf
    for event in _events(file):
        begun = min(begun, event.wall_time)
        for value in event.summary.value:
            if value.HasField("simple_value") and value.tag != _PLACEHOLDER_TAG:
                scalars[value.tag][event.step] = value.simple_value
    return begun, scalars


def _events(file: Path) -> Iterator["Event"]:
    """Yield events up to the last whole one: a live or killed run may have written half of the next.

    A record is a length of 8 bytes, a checksum of 4, the event and another checksum. TensorBoard's own reader
    computes the checksums byte by byte in Python, which is slow for runs that log videos, and it takes a damaged
    record for the end of the file without a word.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size = file.stat().st_size
    with file.open("rb") as stream:
        while len(header := stream.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if length == 0 or stream.tell() + length + 4 > size:
                return
            try:
                yield Event.FromString(stream.read(length + 4)[:length])
            except DecodeError:
                raise UsageError(f"{file} is damaged. Move it out of the run's folder.") from None


def _read_csv(file: Path) -> Scalars:
    import pandas as pd

    whole_lines, _, _unfinished = file.read_bytes().rpartition(b"\n")
    if b"\n" not in whole_lines:
        return {}
    try:
        table = pd.read_csv(io.BytesIO(whole_lines), dtype=str, keep_default_na=False, na_values=[""])
        table.index = table.pop("step").astype(float).astype(int)
        logged = {str(tag): column.dropna().astype(float) for tag, column in table.items()}
    except (KeyError, ValueError):
        raise UsageError(
            f"{file} is not a CSVLogger's table of numbers with a step column. Name only folders of runs."
        ) from None
    return {tag: column.to_dict() for tag, column in logged.items() if len(column)}


def _natural_order(path: Path) -> list[str | int]:
    """A sort key that puts version_2 before version_10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", str(path)))]


def group_runs(runs: Sequence[LoggedRun]) -> dict[str, list[LoggedRun]]:
    """Group runs whose configs agree but for seeds, folders and reporting, under labels such as "PPO, lr=0.001".

    A run without a config stands alone, under its folder's name.
    """
    repeats: dict[tuple[tuple[str, str], ...], list[LoggedRun]] = defaultdict(list)
    for run in runs:
        if run.settings:
            repeats[tuple(sorted(_experiment(run).items()))].append(run)
    experiments: list[Experiment] = [dict(items) for items in repeats]
    labels = short_labels([_label(one, experiments) for one in experiments], experiments)
    groups = dict(zip(labels, repeats.values(), strict=True))
    if loose := [run for run in runs if not run.settings]:
        root = Path(os.path.commonpath([run.folder.parent for run in loose]))
        groups |= {f"{run.folder.relative_to(root).as_posix()}/": [run] for run in loose}
    return groups


def without_repeats(runs: Sequence[LoggedRun], metric: str) -> list[LoggedRun]:
    """Drop each run that has another's seed and went just as that one did. It would narrow an interval for nothing."""
    kept: list[LoggedRun] = []
    for run in sorted(runs, key=lambda run: -len(run.scalars.get(metric, {}))):
        if not any(_repeats(run, other, metric) for other in kept):
            kept.append(run)
    return [run for run in runs if run in kept]


def _repeats(run: LoggedRun, longer: LoggedRun, metric: str) -> bool:
    own = run.scalars.get(metric, {})
    same_seed = run.seed is not None and run.seed == longer.seed
    return same_seed and bool(own) and own.items() <= longer.scalars[metric].items()


def _experiment(run: LoggedRun) -> Experiment:
    """The settings that bear on learning, as text. One that is null counts as absent."""
    settings = dict(run.settings)
    callbacks = settings.get("trainer.callbacks")
    if isinstance(callbacks, list):
        settings["trainer.callbacks"] = [callback for callback in callbacks if not _only_reports(callback)] or None
    return {
        key: str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for key, value in settings.items()
        if value is not None and not any(f"{key}.".startswith(f"{ignored}.") for ignored in _IGNORED_KEYS)
    }


def _only_reports(callback: object) -> bool:
    return str(callback.get("class_path") if isinstance(callback, dict) else callback).endswith(_IGNORED_CALLBACKS)


def _label(one: Experiment, rivals: list[Experiment]) -> str:
    """Name classes first. Arguments are then compared only among the experiments that use the same classes."""
    keys = sorted({key for rival in rivals for key in rival}, key=lambda key: (key != MODEL, key.count("."), key))
    words = []
    for key in (key for key in keys if key.endswith("class_path")):
        classes = {rival.get(key, "None") for rival in rivals}
        if len(classes) > 1 or (key == MODEL and key in one):
            path = one.get(key, "None")
            name = path.rpartition(".")[2]
            name = path if sum(other.rpartition(".")[2] == name for other in classes) > 1 else name
            words.append(name if key == MODEL else f"{short_key(key, keys)}={name}")
            rivals = [rival for rival in rivals if rival.get(key) == one.get(key)]
    words += [f"{short_key(key, keys)}={one.get(key)}" for key in keys if len({rival.get(key) for rival in rivals}) > 1]
    return ", ".join(words) or "run"
