"""Conversions between TensorDicts and flat dicts of arrays, and between devices.

Envs, the collector and the replay loop over flat dicts, because each TensorDict operation costs tens of microseconds.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from tensordict import TensorDict

Key = tuple[str, ...]
Array = Any  # A numpy array or a tensor. Their operators and indexing agree, but their types do not say so.
Arrays = dict[Key, np.ndarray]
Tensors = dict[Key, Tensor]
K = TypeVar("K")


def nest(flat: Mapping[Key, object]) -> dict[str, Any]:
    """Turn `{("a", "b"): x}` into `{"a": {"b": x}}`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = value
    return tree


def flatten(tree: Any, prefix: Key = ()) -> Tensors:
    """Turn a TensorDict or nested dict of tensors into a flat dict."""
    flat: Tensors = {}
    for name, value in tree.items():
        if isinstance(value, Tensor):
            flat[(*prefix, name)] = value
        else:
            flat.update(flatten(value, (*prefix, name)))
    return flat


def to_tensordict(flat: Mapping[Key, Tensor], batch_size: Sequence[int]) -> "TensorDict":
    """Turn a flat dict of tensors into a TensorDict that shares their memory."""
    import tensordict  # Not above, since a policy starts sooner without it.

    return _wrap(nest(flat), tensordict.TensorDict, torch.Size(batch_size))


def _wrap(tree: dict[str, Any], kind: type["TensorDict"], batch_size: torch.Size) -> "TensorDict":
    for name, branch in tree.items():
        if type(branch) is dict:  # TensorDict itself takes several times as long over a nested dict.
            tree[name] = _wrap(branch, kind, batch_size)
    return kind(tree, batch_size)


def as_tensors(arrays: Mapping[Key, np.ndarray]) -> Tensors:
    """View arrays as tensors."""
    return dict(zip(arrays, map(torch.from_numpy, arrays.values()), strict=True))


def as_arrays(tensors: Mapping[Key, Tensor]) -> Arrays:
    """View tensors as arrays, copying those that are not on the CPU."""
    arrays = {}
    for key, value in tensors.items():
        if not value.is_cpu:
            return as_arrays(move(tensors, "cpu"))
        arrays[key] = value.numpy(force=value.requires_grad)
    return arrays


def move(tensors: Mapping[K, Tensor], device: torch.device | str) -> dict[K, Tensor]:
    """Bring tensors to a device. Those that leave or enter the host do so in one copy.

    The host waits for a copy that comes to it, but not for one that it sends.
    """
    device = torch.device(device)
    to_host = device.type == "cpu"
    crossing = [key for key, value in tensors.items() if value.is_cpu != to_host and value.numel()]
    if not crossing:
        return {key: value if to_host and value.is_cpu else value.to(device) for key, value in tensors.items()}
    crossing.sort(key=lambda key: -tensors[key].itemsize)  # Each then starts at a multiple of its own item size.
    pieces = [_bytes_of(tensors[key]) for key in crossing]
    sizes = [len(piece) for piece in pieces]
    packed = torch.empty(sum(sizes), dtype=torch.uint8, device=pieces[0].device, pin_memory=device.type == "cuda")
    # MPS does not keep the source of a non-blocking copy alive.
    arrived = torch.cat(pieces, out=packed).to(device, non_blocking=device.type not in ("cpu", "mps"))
    # Through `data`, or autograd would take a change to one of them for a change to all.
    moved = {
        key: piece.view(tensors[key].dtype).view(tensors[key].shape).data
        for key, piece in zip(crossing, arrived.split(sizes), strict=True)
    }
    return {key: moved.get(key, value).to(device) for key, value in tensors.items()}


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def send(values: np.ndarray, device: torch.device | str) -> Tensor:
    """Return one array as a tensor on a device, as `move` would."""
    return move({0: torch.from_numpy(values)}, device)[0]


def moved(data: "TensorDict", device: torch.device | str) -> "TensorDict":
    """Do as `move` does, for a TensorDict. One that is already there is returned as it is."""
    flat = flatten(data)
    there = move(flat, device)
    return data if all(there[key] is value for key, value in flat.items()) else to_tensordict(there, data.shape)


def pack(data: "TensorDict") -> dict[str, Any]:
    """Return a TensorDict as the plain data that a checkpoint may hold."""
    return {"tensors": {key: value.cpu().clone() for key, value in flatten(data).items()}, "shape": tuple(data.shape)}


def unpack(packed: dict[str, Any], device: torch.device | str) -> "TensorDict":
    """Undo `pack`."""
    return to_tensordict(move(packed["tensors"], device), packed["shape"])
