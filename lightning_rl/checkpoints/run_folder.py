"""The folder that a run writes to: choosing it, locking it, and its config.yaml."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_rl.arguments import to_yaml
from lightning_rl.checkpoints.format import PathLike
from lightning_rl.checkpoints.saving import write_atomically
from lightning_rl.errors import UsageError

CONFIG, CHECKPOINTS, LAST, BEST, LOCK = "config.yaml", "checkpoints", "last.ckpt", "best.ckpt", ".lock"
# The first line of a run's config. A file without it is somebody's own, and is never replaced.
HEADER = "# The settings of this lightning-rl run.\n"


class RunFolder:
    """Takes a folder for a run, and keeps other processes out of it until `close`.

    It is `root` itself, or `version_N` beneath if another run is there. With the working directory as the root it is
    `lightning_logs/version_N`. A run that is resumed from its last.ckpt stays where it was.

    Attributes:
        in_place: Whether a run is being resumed in its own folder.
    """

    def __init__(self, root: PathLike, resumed_from: PathLike | None) -> None:
        root = Path(root).resolve()
        resumed = _resumed_folder(root, Path(resumed_from or "").resolve())
        self.in_place = resumed is not None
        try:
            self.path = resumed or _claim(root)
            self._lock = FileLock(self.path / LOCK, blocking=False, thread_local=False)
            self._lock.acquire()
        except Timeout:
            raise UsageError(
                f"The run in {self.path} is still going. Stop it first, or choose another default_root_dir."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot write to {error.filename}: {error.strerror}. Choose another default_root_dir."
            ) from None

    def write_config(self, config: Mapping[str, object]) -> None:
        """Record how the run was set up, in the form that `fit --config` reads."""
        write_atomically(HEADER + to_yaml(config), self.path / CONFIG)

    def close(self) -> None:
        """Let another process resume the run."""
        self._lock.release()


def _resumed_folder(root: Path, source: Path) -> Path | None:
    if source.parts[-2:] != (CHECKPOINTS, LAST):
        return None
    config = source.parents[1] / CONFIG
    if config.is_file() and HEADER.strip().encode() not in config.read_bytes():
        return None
    return source.parents[1] if root == Path.cwd() or source.is_relative_to(root) else None


def _claim(root: Path) -> Path:
    """Take the first free folder. Creating its config file is atomic, so runs that start together get one each."""
    candidates: Iterable[Path]
    if root == Path.cwd():
        candidates = (root / "lightning_logs" / f"version_{number}" for number in itertools.count())
    else:
        candidates = itertools.chain([root], (root / f"version_{number}" for number in itertools.count(1)))
    for folder in candidates:
        folder.mkdir(parents=True, exist_ok=True)
        if not any((folder / CHECKPOINTS).glob("*.ckpt")) and _create(folder / CONFIG):
            break
    return folder


def _create(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
