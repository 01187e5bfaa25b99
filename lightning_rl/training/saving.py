"""Writing checkpoints so that a crash at any moment leaves the last one whole.

A replay is too large to send to rank 0, so each rank writes its own file beside the checkpoint. Those files are
written first, under a new name that the checkpoint then records, and the old ones are removed last.
"""

import glob
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lightning_rl.distributed import World
from lightning_rl.errors import RunError, UsageError
from lightning_rl.training.checkpoints import SECTION, PathLike, read_tensors


def write_atomically(contents: Any, path: PathLike) -> None:
    """Write with `torch.save` next to `path`, flush to the disk, and rename.

    Lightning goes through the system's temporary folder, which is not atomic across file systems.
    """
    path = Path(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        if partial.exists():
            partial.unlink()
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or str(cause).splitlines()[0]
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


def save_checkpoint(checkpoint: dict[str, Any], path: PathLike, world: World, bulk: dict[str, Any] | None) -> None:
    """Write a checkpoint, and this rank's `bulk` state if it has any. Every rank calls this."""
    path, token = Path(path), world.gather(uuid.uuid4().hex[:12])[0]
    own = path.with_name(f"{path.stem}.replay-{token}.rank{world.rank}.pt")
    try:
        if bulk is not None:
            checkpoint[SECTION]["replay"] = token
            on_every_rank(world, lambda: write_atomically(bulk, own))
        on_every_rank(world, lambda: write_atomically(checkpoint, path) if world.rank == 0 else None)
    except RunError:
        if own.exists():
            own.unlink()
        raise
    for pattern in (f"{glob.escape(path.stem)}.replay-*.pt", f".{glob.escape(path.stem)}.replay-*.partial"):
        for old in path.parent.glob(pattern):
            if token not in old.name:
                old.unlink(missing_ok=True)


def read_bulk(section: dict[str, Any], path: PathLike, rank: int) -> dict[str, Any] | None:
    """Return the bulk state that was saved with a checkpoint for `rank`, or None if it is not there whole."""
    token = str(section.get("replay", ""))
    for found in Path(path).parent.glob(f"*.replay-{token}.rank{rank}.pt") if token.isalnum() else ():
        try:
            return read_tensors(found, mmap=True)
        except UsageError:
            continue
    return None
