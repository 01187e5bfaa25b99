"""A replay's storage: the entries of a row, where the rows live, and writing and reading them."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.envs.goals import InfoEntry
from lightning_rl.errors import UsageError
from lightning_rl.memory import free_memory
from lightning_rl.spaces import Spaces
from lightning_rl.tensors import Key, Tensors, to_tensordict

Place = Literal["memory", "device", "memmap"]
PLACES = ("memory", "device", "memmap")
Layout = dict[Key, tuple[tuple[int, ...], np.dtype]]
BOOL = np.dtype(bool)
FLOAT = np.dtype("float32")


def observed_layout(spaces: Spaces) -> Layout:
    """Return the entries that a final observation has too. With one agent, a stack is stored as its newest frame."""
    layout: Layout = {p.key("state"): (p.shape, p.stored_dtype) for p in spaces.scene.values()}
    for group in spaces.groups:
        agents = group.agent_shape
        stack = (group.frame_stack,) if agents and group.frame_stack > 1 else ()
        for part in group.observation:
            layout[group.key("observation", part.name)] = ((*agents, *stack, *part.shape), part.stored_dtype)
        if group.masked:
            layout[group.key("action_mask")] = ((*agents, group.action.mask_size), BOOL)
        if agents:
            layout[group.key("mask")] = ((*agents, 1), BOOL)
    return layout


def replay_layout(spaces: Spaces, memories: Mapping[Key, tuple[int, ...]], infos: Sequence[InfoEntry] = ()) -> Layout:
    """Return all entries of a row, given the keys and shapes of the recurrent states, and what is kept of `info`."""
    layout = observed_layout(spaces) | {key: (shape, FLOAT) for key, shape in memories.items()}
    layout |= {entry.key: ((entry.size,), FLOAT) for entry in infos}
    if spaces.cost:
        layout["cost",] = ((1,), FLOAT)
    for group in spaces.groups:
        agents = group.agent_shape
        layout[group.key("action")] = ((*agents, group.action.size), group.action.policy_dtype)
        layout[group.key("reward")] = ((*agents, 1), FLOAT)
        layout[group.key("continues")] = ((*agents, 1), BOOL)
        if memories:
            layout[group.key("is_init")] = ((*agents, 1), BOOL)
    return layout


def check_folder(folder: str | None) -> str | None:
    """Return `replay_folder`, unless it is a URL."""
    if "://" in str(folder):
        raise UsageError(
            f"replay_folder must be on a local disk, since its files are mapped into memory, not {folder}. "
            "Give a local folder, or leave it out for the temporary one."
        )
    return folder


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
        where = f"the disk of {folder}"
        free = shutil.disk_usage(folder).free
    elif on_device and device.type == "cuda":
        where = str(device)
        free = torch.cuda.mem_get_info(device)[0]
    else:
        where = "memory"
        free = free_memory()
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


def write_rows(columns: Mapping[Key, Any], rows: Any, entries: Mapping[Key, Any]) -> None:
    """Put `entries`, each `[*rows.shape, ...]`, into those rows. All are tensors, or all are arrays."""
    for key, values in entries.items():
        columns[key][rows] = values


def read_rows(columns: Tensors, keys: Iterable[Key], rows: Tensor) -> Tensors:
    """Return copies of some entries, each `[*rows.shape, ...]`."""
    if rows.ndim == 1:
        return {key: columns[key].index_select(0, rows) for key in keys}
    flat = rows.flatten()  # Indexing with more axes would copy element by element.
    return {key: columns[key].index_select(0, flat).unflatten(0, rows.shape) for key in keys}
