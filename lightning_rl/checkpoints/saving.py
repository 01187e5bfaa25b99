"""Writing checkpoints so that a crash at any moment leaves the last one whole.

A replay is too large to send to rank 0, so each rank writes its own file beside the checkpoint. Those files are
written first, under a new name that the checkpoint then records, and the old ones are removed last.
"""

import contextlib
import glob
import os
import pickle
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_rl.checkpoints.format import SECTION, PathLike, read_tensors
from lightning_rl.distributed import World
from lightning_rl.errors import RunError, UsageError
from lightning_rl.state import State


def write_atomically(contents: object, path: PathLike) -> None:
    """Write text as it is, or else tensors moved to the CPU, next to `path`. Then flush to the disk, and rename.

    Lightning goes through the system's temporary folder, which is not atomic across file systems.
    """
    path = Path(str(path))
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            if isinstance(contents, str):
                file.write(contents.encode())
            else:
                torch.save(move_data_to_device(contents, "cpu"), file)
            file.flush()
            os.fsync(file.fileno())
        if not isinstance(contents, str) and (foreign := torch.serialization.get_unsafe_globals_in_checkpoint(partial)):
            raise TypeError(f"it could not be opened again, as some saved state holds a {min(foreign)}, not plain data")
        partial.replace(path)
        _sync_folder(path.parent)
    except (OSError, RuntimeError, TypeError, AttributeError, pickle.PickleError) as error:
        if partial.exists():
            partial.unlink()
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or str(cause).splitlines()[0]
        raise RunError(f"Could not save {path}: {reason}. The previous checkpoint is unchanged.") from error


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, before anything that it replaces is removed. Not every system can."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def on_every_rank(world: World, action: Callable[[], None]) -> None:
    """Run `action`, and raise on all ranks if it fails on any."""
    failure = None
    try:
        action()
    except RunError as error:
        failure = str(error)
    for message in filter(None, world.gather(failure)):
        raise RunError(message)


def save_with_parts(
    checkpoint: State, path: Path, world: World, parts: Mapping[str, State] | None, write: Callable[[], None]
) -> None:
    """Write a file for each of this rank's `parts`, under its owner's name, and then let rank 0 `write` the checkpoint.

    Every rank calls this.
    """
    token = world.gather(uuid.uuid4().hex[:12])[0]
    own = {path.with_name(f"{_stem(path)}.replay-{token}.{owner}.pt"): part for owner, part in (parts or {}).items()}

    def write_parts() -> None:
        for file, part in own.items():
            write_atomically(part, file)

    try:
        if parts is not None:
            checkpoint[SECTION]["replay"] = token
            on_every_rank(world, write_parts)
        on_every_rank(world, lambda: write() if world.rank == 0 else None)
    except RunError:
        for file in filter(Path.exists, own):
            file.unlink()
        raise
    remove_parts(path, but=token)


def remove_parts(path: Path, but: str | None = None) -> None:
    """Remove the files that were saved beside a checkpoint, except those of one save."""
    stem = glob.escape(_stem(path))
    for pattern in (f"{stem}.replay-*.pt", f".{stem}.replay-*.partial"):
        for old in path.parent.glob(pattern):
            if but is None or but not in old.name:
                old.unlink(missing_ok=True)


def _stem(path: Path) -> str:
    """On SLURM, Lightning takes any file whose name has "hpc_ckpt_" for a checkpoint to resume from."""
    return path.stem.replace("hpc_ckpt_", "hpc-ckpt-")


def read_bulk(section: State, path: PathLike, rank: int) -> State | None:
    """Return the bulk state that was saved with a checkpoint for `rank`, or None if it is not there whole."""
    return read_part(section, path, f"rank{rank}")


def read_part(section: State, path: PathLike, owner: str) -> State | None:
    """Return the part that was saved beside a checkpoint for `owner`, or None if it is not there whole."""
    token = str(section.get("replay", ""))
    for found in Path(path).parent.glob(f"*.replay-{token}.{owner}.pt") if token.isalnum() else ():
        try:
            return read_tensors(found, mmap=True)
        except UsageError:
            continue
    return None
