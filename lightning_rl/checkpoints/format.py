"""The checkpoint format, and reading it without running anything that the file names."""

import pickle
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_rl.checkpoints.migrations import migrate
from lightning_rl.errors import UsageError
from lightning_rl.files import Location, PathLike
from lightning_rl.foreign_files import conversion_advice, holds_sb3_model
from lightning_rl.run_layout import find_checkpoint
from lightning_rl.state import State

FORMAT = 3
# Our part of Lightning's checkpoint dict.
SECTION = "lightning_rl"
# The entry there of a checkpoint that `convert` wrote. It names the algorithm of the other library.
CONVERTED = "converted_from"
# The counts that a model's state dict holds beside its weights.
COUNTERS = ("frames", "updates")
# The optimiser's group for the trainable weights that an algorithm's `parameter_groups` leaves out.
OTHER = "other"


def read_checkpoint(path: PathLike) -> State:
    """Return a checkpoint's contents on the CPU, or say what is wrong with the file. It may be a run's folder."""
    path = find_checkpoint(path)
    return in_present_format(read_tensors(path), path)


def in_present_format(checkpoint: Any, path: PathLike) -> State:
    """Migrate what was read from `path`, or refuse it if it is not a checkpoint that this version can open."""
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    if not isinstance(section, dict) or not isinstance(section.get("format"), int):
        raise UsageError(f"{path} is not a lightning_rl checkpoint. Use best.ckpt or last.ckpt of a run.")
    if section["format"] > FORMAT:
        raise UsageError(
            f"{path} has checkpoint format {section['format']}, and this version reads up to {FORMAT}. "
            "Upgrade lightning-rl."
        )
    model = section.get("model")
    parts = (checkpoint.get("state_dict"), section.get("spaces"), isinstance(model, dict) and model.get("init_args"))
    if not all(isinstance(part, dict) for part in parts) or not isinstance(section["model"].get("class_path"), str):
        raise UsageError(f"{path} lacks its weights or the description of its model. Use another checkpoint.")
    migrate(checkpoint, section)
    return checkpoint


def read_tensors(path: PathLike, mmap: bool = False) -> Any:
    """Open a file of `torch.save` that holds only tensors and primitives."""
    if not Location(path).is_file():
        raise UsageError(f"There is no checkpoint file at {path}. A run keeps its own in checkpoints/.")
    try:
        with Location(path).reading() as local:
            return _load(local, path, mmap)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def _load(local: Path, path: PathLike, mmap: bool) -> Any:
    with local.open("rb") as file:
        start = file.read(2)
    if start not in (b"PK", b"P", b""):
        raise UsageError(f"{path} is not a lightning_rl checkpoint. Use best.ckpt or last.ckpt of a run.")
    try:
        with zipfile.ZipFile(local) as archive:
            if not holds_sb3_model(archive):
                _check_sums(archive)
                return torch.load(local, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds objects other than tensors and plain data, so it is not a lightning_rl checkpoint and was "
            "not opened."
        ) from None
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError, LookupError):
        raise UsageError(
            f"{path} is cut off or damaged, or is not a checkpoint. Copy it again, or use another."
        ) from None
    raise UsageError(f"{path} is a model of Stable-Baselines3. {conversion_advice(path)}")


def _check_sums(archive: zipfile.ZipFile) -> None:
    """Read each record to its end, which compares its checksum. `torch.load` would take changed bytes for weights."""
    for record in archive.infolist():
        if record.CRC:
            with archive.open(record) as file:
                while file.read(2**22):
                    pass


def activations(layers: Iterable[tuple[str, nn.Module]]) -> dict[str, str]:
    """Name the activations among a model's named layers. They leave no trace in its state dict."""
    return {name: type(layer).__name__ for name, layer in layers if type(layer).__module__ == nn.ReLU.__module__}
