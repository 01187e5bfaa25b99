"""The folder that a run writes to: choosing it, locking it, and its config.yaml."""

import itertools
from collections.abc import Iterator, Mapping

from filelock import BaseFileLock, SoftFileLock, Timeout

from lightning_rl.arguments import to_yaml
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.errors import UsageError
from lightning_rl.locations import Location, PathLike
from lightning_rl.locks import file_lock
from lightning_rl.run_layout import (
    CHECKPOINTS,
    CONFIG,
    DEFAULT_FOLDER,
    HEADER,
    LAST,
    LOCK,
    has_foreign_config,
    numbered_runs,
)


class RunFolder:
    """Takes a folder for a run, and keeps other processes out of a local one until `close`.

    It is `root` itself, or `version_N` beneath if another run is there. With the working directory as the root it is
    `lightning_logs/version_N`. A run that is resumed from its last.ckpt stays where it was.

    Attributes:
        in_place: Whether a run is being resumed in its own folder.
    """

    def __init__(self, root: PathLike, resumed_from: PathLike | None) -> None:
        root = Location(root).resolve()
        try:
            resumed = _resumed_folder(root, Location(resumed_from or "").resolve())
            self.in_place = resumed is not None
            self.path = resumed or next(folder for folder in _candidates(root) if _claim(folder))
            self._lock = _hold(self.path)
        except OSError as error:
            raise UsageError(
                f"Cannot write to {error.filename or root}: {error.strerror or error}. Choose another default_root_dir."
            ) from None

    def write_config(self, config: Mapping[str, object]) -> None:
        """Record how the run was set up, in the form that `fit --config` reads."""
        write_atomically(HEADER + to_yaml(config), self.path / CONFIG)

    def close(self) -> None:
        """Let another process resume the run."""
        if self._lock is not None:
            self._lock.release()


def _resumed_folder(root: Location, source: Location) -> Location | None:
    folder = source.parent.parent
    if (source.parent.name, source.name) != (CHECKPOINTS, LAST) or has_foreign_config(folder):
        return None
    return folder if root == Location(".") or source.is_within(root) else None


def _candidates(root: Location) -> Iterator[Location]:
    """Yield the folders that a new run may take. It fills no gap, so that the highest number is the newest run."""
    if root == Location("."):
        root = root / DEFAULT_FOLDER
        first = max(numbered_runs(root), default=-1) + 1
    else:
        first = max(numbered_runs(root), default=0) + 1
        if first == 1:
            yield root
    for number in itertools.count(first):
        yield root / f"version_{number}"


def _claim(folder: Location) -> bool:
    """Take a folder if it is free. Creating its config file is atomic, so runs that start together get one each."""
    if any(file.name.endswith(".ckpt") for file in (folder / CHECKPOINTS).children()):
        return False
    return (folder / CONFIG).create()


def _hold(folder: Location) -> BaseFileLock | None:
    if folder.local is None:
        return None
    lock = file_lock(folder.local / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        advice = "Stop it first, or choose another default_root_dir."
        if isinstance(lock, SoftFileLock):
            advice += f" If it was killed on another host, remove {lock.lock_file}."
        raise UsageError(f"The run in {folder} is still going. {advice}") from None
    return lock
