"""The sweep's files in a run's folder: what the run is for, who is working on it, and how it ended."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, Timeout

from lightning_rl.arguments import hide_secrets, to_yaml
from lightning_rl.checkpoints.migrations import migrate_settings
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.errors import UsageError
from lightning_rl.files import file_lock
from lightning_rl.results.runs import RESULT, flatten, read_result
from lightning_rl.run_layout import CHECKPOINTS, LAST
from lightning_rl.settings.classes import Settings
from lightning_rl.sweeps.inputs import Checksums
from lightning_rl.sweeps.plan import as_text
from lightning_rl.sweeps.training import DEFAULTS_FILE, EARLIER, Scoring

RECORD = "sweep.yaml"
INPUTS = "inputs.json"
LOG = "output.log"
CLAIM = ".claim"
# Where a failed run's checkpoints go when it starts again with mended code or data.
SET_ASIDE = "failed_checkpoints"
FREE_TO_CHANGE = ("trainer.enable_progress_bar", "scoring_half")
Result = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One seed of one variant, in an ordinary run folder."""

    folder: Path
    settings: Settings
    scoring: Scoring

    @property
    def _record(self) -> Settings:
        return self.settings | {key: value for key, value in asdict(self.scoring).items() if key != "mode"}

    @property
    def result(self) -> Result:
        """How the run ended, with a "score" or an "error". It is empty until then."""
        return read_result(self.folder)

    def check_folder(self) -> None:
        """Refuse a folder that holds anything but this run."""
        others = [path for path in self.folder.glob("*") if not path.name.startswith(".")]
        if others and not (self.folder / RECORD).is_file():
            raise UsageError(f"{self.folder} was not made by a sweep. Choose another --trainer.default_root_dir.")
        check_record(self.folder / RECORD, self._record, [self.folder])

    def begin(self, afresh: bool) -> None:
        """Get the claimed folder ready. What a run left before its first checkpoint is cleared away.

        Args:
            afresh: Whether to set its checkpoints aside, and so start again.
        """
        self.check_folder()
        if afresh and has_work(self.folder):
            shutil.rmtree(self.folder / SET_ASIDE, ignore_errors=True)
            (self.folder / CHECKPOINTS).rename(self.folder / SET_ASIDE)
        if not has_work(self.folder):
            for path in list(self.folder.glob("*")):
                if path.name.startswith((CLAIM, RECORD, LOG, SET_ASIDE)):
                    continue
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        (self.folder / RESULT).unlink(missing_ok=True)
        write_atomically(to_yaml(hide_secrets(self._record)), self.folder / RECORD)

    def end(self, result: Result) -> None:
        """Keep the run's result."""
        write_atomically(json.dumps(result, indent=1), self.folder / RESULT)


def lock(folder: Path, name: str = CLAIM) -> BaseFileLock:
    """Return a lock in a folder, which is made if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return file_lock(folder / name)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another default_root_dir.") from None


def claim(folder: Path) -> BaseFileLock | None:
    """Take a folder's lock, or return None if another job or worker has it."""
    held = lock(folder)
    try:
        held.acquire(blocking=False)
    except Timeout:
        return None
    return held


def read_record(file: Path) -> Settings:
    """Return the settings that a run or a search was begun with."""
    return yaml.safe_load(file.read_bytes())


def check_record(file: Path, wanted: Settings, folders: Iterable[Path]) -> None:
    """Refuse to go on with other settings than `file` records, if any of these runs has something to lose."""
    if not (file.is_file() and any(map(has_work, folders))):
        return
    recorded = read_record(file)
    migrate_settings(recorded)
    then = flatten(hide_secrets(recorded))
    now = flatten(hide_secrets(yaml.safe_load(to_yaml(wanted))))
    for key in then | now:
        before = _shown(then.get(key))
        after = _shown(now.get(key))
        if before != after and key not in FREE_TO_CHANGE:
            raise UsageError(
                f"{file.parent} holds a sweep with other settings: {key} was {before[:60]} and is now "
                f"{after[:60]}. Choose another --trainer.default_root_dir."
            )


def _shown(value: object) -> str:
    return "not set" if value is None else as_text(value)


def has_work(folder: Path) -> bool:
    """Whether a run has saved a checkpoint or a score."""
    return (folder / CHECKPOINTS / LAST).is_file() or "score" in read_result(folder)


def is_of_earlier_release(root: Path) -> bool:
    """Whether the sweep in a folder was begun before sweeps recorded their defaults."""
    if (root / DEFAULTS_FILE).is_file():
        return EARLIER in read_record(root / DEFAULTS_FILE)
    return any(map(has_work, [*root.glob("seed_*"), *root.glob("*/seed_*")]))


def open_defaults(root: Path) -> None:
    """Begin a sweep's record of its defaults, unless it has one. Its runs add those of their algorithms."""
    with lock(root):
        if not (root / DEFAULTS_FILE).is_file():
            write_atomically(to_yaml({EARLIER: True} if is_of_earlier_release(root) else {}), root / DEFAULTS_FILE)


def read_inputs(folder: Path) -> Checksums | None:
    """Return the checksums of what a run has read, or None if it has no record of them."""
    file = folder / INPUTS
    return json.loads(file.read_bytes()) if file.is_file() else None


def write_inputs(folder: Path, checksums: Checksums) -> None:
    """Record what a run has read."""
    write_atomically(json.dumps(checksums, indent=1), folder / INPUTS)
