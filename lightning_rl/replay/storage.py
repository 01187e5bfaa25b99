"""Where a replay's arrays live, and whether they fit there."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.errors import UsageError
from lightning_rl.memory import free_memory
from lightning_rl.tensors import Key, to_tensordict

Place = Literal["memory", "device", "memmap"]
PLACES = ("memory", "device", "memmap")
Layout = dict[Key, tuple[tuple[int, ...], np.dtype]]


def row_bytes(layout: Layout) -> int:
    """Return the size of one row."""
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


def allocate(layout: Layout, rows: int, place: Place, device: torch.device, folder: str | None = None) -> TensorDict:
    """Return zeroed storage. In memory and in files, pages are taken only as they are written."""
    on_device = place == "device" and device.type != "cpu"
    free: float
    if place == "memmap":
        folder = folder or tempfile.gettempdir()
        Path(folder).mkdir(parents=True, exist_ok=True)
        where, free = f"the disk of {folder}", shutil.disk_usage(folder).free
    elif on_device and device.type == "cuda":
        where, free = str(device), torch.cuda.mem_get_info(device)[0]
    else:
        where, free = "memory", free_memory()
    if (needed := rows * row_bytes(layout)) > free:
        other = "another replay_folder" if place == "memmap" else "replay_storage='memmap'"
        raise UsageError(
            f"The replay needs {needed / 1e9:.1f} GB for {rows:,} steps, but {where} has {free / 1e9:.1f} GB free. "
            f"Lower replay_size, or use {other}."
        )
    tensors = {}
    for key, (shape, dtype) in layout.items():
        if place == "memmap":
            with tempfile.TemporaryFile(dir=folder) as file:  # It has no name, so even a killed run leaves nothing.
                array: np.ndarray = np.memmap(file, dtype, "w+", shape=(rows, *shape))
        else:
            array = np.zeros((rows, *shape), dtype)
        tensors[key] = torch.from_numpy(array).to(device if on_device else "cpu")
    return to_tensordict(tensors, [rows])
