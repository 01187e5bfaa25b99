"""The checkpoint format, and reading it without running anything that the file names."""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_rl.errors import UsageError

FORMAT = 1
# Our part of Lightning's checkpoint dict.
SECTION = "lightning_rl"
COUNTERS = ("frames", "updates")

PathLike = str | os.PathLike[str]


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Return a checkpoint's contents on the CPU, or say what is wrong with the file."""
    checkpoint = read_tensors(path)
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    if not isinstance(section, dict) or not isinstance(section.get("format"), int):
        raise UsageError(f"{path} is not a lightning_rl checkpoint. Use best.ckpt or last.ckpt of a run.")
    if section["format"] > FORMAT:
        raise UsageError(
            f"{path} has checkpoint format {section['format']}, and this version reads up to {FORMAT}. "
            "Upgrade lightning-rl."
        )
    return checkpoint


def read_tensors(path: PathLike, mmap: bool = False) -> Any:
    """Open a file of `torch.save` that holds only tensors and primitives."""
    if not Path(path).is_file():
        raise UsageError(f"There is no checkpoint file at {path}. A run keeps its own in checkpoints/.")
    with Path(path).open("rb") as file:
        start = file.read(2)
    if start not in (b"PK", b"P", b""):
        raise UsageError(f"{path} is not a lightning_rl checkpoint. Use best.ckpt or last.ckpt of a run.")
    try:
        if not zipfile.is_zipfile(path):
            raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds objects other than tensors and plain data, so it is not a lightning_rl checkpoint and was "
            "not opened."
        ) from None
    except (zipfile.BadZipFile, RuntimeError, EOFError, OSError):
        raise UsageError(
            f"{path} is cut off or damaged, or is not a checkpoint. Copy it again, or use another."
        ) from None


def copy_weights(model: nn.Module, path: PathLike) -> list[str]:
    """Load the actors from a checkpoint, and each other network that fits whole. Return the names of those that don't.

    An actor parameter outside its network, such as a Normal's deviation, may be missing from the file.
    """
    saved, own = read_checkpoint(path)["state_dict"], model.state_dict()
    unfit = {name for name in own if name not in saved or saved[name].shape != own[name].shape}
    unused = {name for name in saved if name.startswith("actors.") and name not in own}
    for name in sorted(unfit | unused):
        if (
            name.startswith("actors.")
            and (".tower." in name or name in saved)
            and not (name in unused and name.count(".") == 2)
        ):
            there, here = (tuple(weights[name].shape) if name in weights else "missing" for weights in (saved, own))
            raise UsageError(
                f"The actor in {path} does not fit this model: {name} is {there} there and {here} here. "
                "Use the same actor network, observation scaling and spaces."
            )
    fresh = {name.partition(".")[0] for name in unfit} - {"actors", *COUNTERS}
    chosen = {name: saved[name] for name in own.keys() - unfit if name.partition(".")[0] not in {*fresh, *COUNTERS}}
    model.load_state_dict(own | chosen)
    return sorted(fresh)
