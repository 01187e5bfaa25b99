"""Writing checkpoints so that a crash at any moment leaves the last one whole.

A replay is too large to send to rank 0, so each rank writes its own file beside the checkpoint. Those parts are
written first, under a new token that the checkpoint then records, and the old ones are removed last.
"""

import contextlib
import pickle
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_rl.checkpoints.format import read_tensors
from lightning_rl.distributed import World
from lightning_rl.errors import RunError, UsageError
from lightning_rl.locations import Location, PathLike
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
                return read_tensors(part.file, mmap=True)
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
