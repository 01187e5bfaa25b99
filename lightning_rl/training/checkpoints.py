"""The checkpoint format, and reading it without running anything that the file names."""

import os
import pickle
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.errors import UsageError
from lightning_rl.spaces import Space, Spaces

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
    model = section.get("model")
    parts = (checkpoint.get("state_dict"), section.get("spaces"), isinstance(model, dict) and model.get("init_args"))
    if not all(isinstance(part, dict) for part in parts) or not isinstance(section["model"].get("class_path"), str):
        raise UsageError(f"{path} lacks its weights or the description of its model. Use another checkpoint.")
    return checkpoint


def read_tensors(path: PathLike, mmap: bool = False) -> Any:
    """Open a file of `torch.save` that holds only tensors and primitives."""
    if not Path(path).is_file():
        raise UsageError(f"There is no checkpoint file at {path}. A run keeps its own in checkpoints/.")
    try:
        with Path(path).open("rb") as file:
            start = file.read(2)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if start not in (b"PK", b"P", b""):
        raise UsageError(f"{path} is not a lightning_rl checkpoint. Use best.ckpt or last.ckpt of a run.")
    try:
        _check_sums(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds objects other than tensors and plain data, so it is not a lightning_rl checkpoint and was "
            "not opened."
        ) from None
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError, LookupError):
        raise UsageError(
            f"{path} is cut off or damaged, or is not a checkpoint. Copy it again, or use another."
        ) from None


def _check_sums(path: PathLike) -> None:
    """Read each record to its end, which compares its checksum. `torch.load` would take changed bytes for weights."""
    with zipfile.ZipFile(path) as archive:
        for record in archive.infolist():
            if record.CRC:
                with archive.open(record) as file:
                    while file.read(2**22):
                        pass


def activations(model: nn.Module) -> dict[str, str]:
    """Name a model's activation layers, which leave no trace in its state dict."""
    return {
        name: type(module).__name__
        for name, module in model.named_modules()
        if type(module).__module__ == nn.ReLU.__module__
    }


def copy_weights(model: Any, path: PathLike) -> list[str]:
    """Load the actors from a checkpoint, and each other network that fits whole. Return the names of those that don't.

    An actor parameter outside its network, such as a Normal's deviation, may be missing from the file.
    """
    checkpoint = read_checkpoint(path)
    saved, own = checkpoint["state_dict"], model.state_dict()
    unfit = {name for name in own if name not in saved or saved[name].shape != own[name].shape}
    unused = {name for name in saved if name.startswith("actors.") and name not in own}
    for name in sorted(unfit | unused):
        outside_the_network = name.count(".") == 2 and not (name in saved and name in own)
        if name.startswith("actors.") and not outside_the_network:
            there, here = (tuple(weights[name].shape) if name in weights else "missing" for weights in (saved, own))
            raise UsageError(
                f"The actor in {path} does not fit this model: {name} is {there} there and {here} here. "
                "Use the same actor network, observation scaling and spaces."
            )
    theirs, ours = checkpoint[SECTION].get("activations", {}), activations(model)
    other = sorted(name for name in theirs.keys() & ours.keys() if theirs[name] != ours[name])
    for name in other:
        if name.startswith("actors."):
            raise UsageError(
                f"The actor in {path} has {theirs[name]} activations, and this model's has {ours[name]}. "
                "Use the same actor network."
            )
    fresh = {name.partition(".")[0] for name in (*unfit, *other)} - {"actors", *COUNTERS}
    chosen = {name: saved[name] for name in own.keys() - unfit if name.partition(".")[0] not in {*fresh, *COUNTERS}}
    for index, group in enumerate(Spaces.from_dict(checkpoint[SECTION]["spaces"]).groups):
        _keep_env_units(chosen, f"actors.{index}.", group.action, model.spaces.groups[index].action)
    model.load_state_dict(own | chosen)
    return sorted(fresh)


def _keep_env_units(weights: dict[str, Tensor], actor: str, old: Space, new: Space) -> None:
    """Rescale a Normal policy from other action bounds, such as a log's, so that it gives the same actions."""
    if not new.continuous or np.allclose(old.scaling, new.scaling):
        return
    if f"{actor}log_std" not in weights:
        warnings.warn(f"The initial weights acted in {old}. Their actions are stretched to {new}.", stacklevel=1)
        return
    ratio = torch.tensor(old.scaling[1] / new.scaling[1]).float()
    shift = torch.tensor((old.scaling[0] - new.scaling[0]) / new.scaling[1]).float()
    weights[f"{actor}log_std"] = weights[f"{actor}log_std"] + ratio.log()
    for name in [name for name in weights if re.fullmatch(rf"{actor}tower(\.members\.\d+)?\.head\.bias", name)]:
        matrix = name.removesuffix("bias") + "weight"
        weights[matrix], weights[name] = weights[matrix] * ratio[:, None], weights[name] * ratio + shift
