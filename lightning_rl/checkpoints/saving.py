"""The folder that a run writes to, and writing checkpoints so that a crash leaves the last one whole.

A replay is too large to send to rank 0, so each rank writes its own file beside the checkpoint. Those parts are
written first, under a new token that the checkpoint then records, and the old ones are removed last.
"""

import contextlib
import itertools
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from filelock import BaseFileLock, SoftFileLock, Timeout
from lightning.pytorch.utilities import move_data_to_device

from lightning_rl.arguments import to_yaml
from lightning_rl.checkpoints.format import read_tensors
from lightning_rl.checkpoints.migrations import migrate_part
from lightning_rl.distributed import World
from lightning_rl.errors import RunError, UsageError
from lightning_rl.files import Location, PathLike, file_lock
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
from lightning_rl.state import State

# A draft that a killed run left behind counts too.
PART_NAME = re.compile(r"(?P<stem>.*)\.replay-(?P<token>[0-9a-z]+)\.(?P<owner>\w+)\.pt(?P<draft>\.partial)?")


def write_atomically(contents: object, path: PathLike) -> None:
    """Write text as it is, or else tensors moved to the CPU. The file is either replaced whole or left as it was."""
    try:
        with Location(path).replacing() as draft:
            if isinstance(contents, str):
                draft.write_bytes(contents.encode())
                return
            with draft.open("wb") as file:
                torch.save(move_data_to_device(contents, "cpu"), file)
            if foreign := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
                raise TypeError(
                    f"it could not be opened again, as some saved state holds a {min(foreign)}, not plain data"
                )
    except (OSError, RuntimeError, TypeError, AttributeError, pickle.PickleError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or str(cause).partition("\n")[0] or type(cause).__name__
        raise RunError(f"Could not save {path}: {reason}. The previous checkpoint is unchanged.") from error


def on_every_rank(world: World, action: Callable[[], None]) -> None:
    """Run `action`, and raise on all ranks if it fails on any."""
    failure = None
    try:
        action()
    except RunError as error:
        failure = str(error)
    for message in filter(None, world.gather(failure)):
        raise RunError(message)


@dataclass(frozen=True)
class Part:
    """A file beside a checkpoint with the state of one `owner`, a rank or a client, from the save called `token`."""

    file: Location
    stem: str
    token: str
    owner: str

    @classmethod
    def beside(cls, checkpoint: Location, token: str, owner: str) -> "Part":
        """Name a new part of a checkpoint."""
        stem = _stem(checkpoint)
        return cls(checkpoint.parent / f"{stem}.replay-{token}.{owner}.pt", stem, token, owner)


def _stem(checkpoint: Location) -> str:
    """On SLURM, Lightning takes any file whose name has "hpc_ckpt_" for a checkpoint to resume from."""
    stem = checkpoint.name.rpartition(".")[0] or checkpoint.name
    return stem.replace("hpc_ckpt_", "hpc-ckpt-")


def _parts_in(folder: Location) -> list[Part]:
    parts = []
    for file in folder.children():
        if match := PART_NAME.fullmatch(file.name):
            stem = match["stem"][1:] if match["draft"] else match["stem"]
            parts.append(Part(file, stem, match["token"], match["owner"]))
    return parts


def parts_beside(checkpoint: Location) -> list[Part]:
    """Return the parts of every save that was made under a checkpoint's name."""
    return [part for part in _parts_in(checkpoint.parent) if part.stem == _stem(checkpoint)]


def saved_parts(section: State, checkpoint: PathLike) -> list[Part]:
    """Return the parts that a checkpoint records, whatever it has been renamed to."""
    if "replay" not in section:
        return []
    return [part for part in _parts_in(Location(checkpoint).parent) if part.token == section["replay"]]


def read_part(parts: list[Part], owner: str) -> State | None:
    """Return the state of `owner`, or None if it is not there whole."""
    for part in parts:
        if part.owner == owner:
            with contextlib.suppress(UsageError):
                state = read_tensors(part.file, mmap=True)
                migrate_part(state)
                return state
    return None


def remove_parts(parts: Iterable[Part]) -> None:
    """Remove their files."""
    for part in parts:
        part.file.remove()


def set_aside(checkpoint: Location, token: str) -> None:
    """Keep a checkpoint that is about to be replaced, and its parts, under a name that no save uses."""
    kept = checkpoint.parent / f"kept-{token}.ckpt"
    if checkpoint.is_file():
        checkpoint.copy_to(kept)
    for part in parts_beside(checkpoint):
        if part.token == token:
            part.file.move_to(Part.beside(kept, token, part.owner).file)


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
