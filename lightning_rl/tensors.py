"""Conversions between TensorDicts and flat dicts of arrays.

Envs, the collector and the replay loop over flat dicts, because each TensorDict operation costs tens of microseconds.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

Key = tuple[str, ...]
Arrays = dict[Key, np.ndarray]
Tensors = dict[Key, Tensor]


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


def to_tensordict(flat: Mapping[Key, Tensor], batch_size: Sequence[int]) -> TensorDict:
    """Turn a flat dict of tensors into a TensorDict that shares their memory."""
    return TensorDict(nest(flat), batch_size)


def as_tensors(arrays: Mapping[Key, np.ndarray]) -> Tensors:
    """View arrays as tensors."""
    return {key: torch.from_numpy(value) for key, value in arrays.items()}


def as_arrays(tensors: Mapping[Key, Tensor]) -> Arrays:
    """View tensors as arrays, copying those that are not on the CPU."""
    return {key: value.numpy(force=not value.is_cpu or value.requires_grad) for key, value in tensors.items()}


def pack(data: TensorDict) -> dict[str, Any]:
    """Return a TensorDict as the plain data that a checkpoint may hold."""
    return {"tensors": {key: value.cpu().clone() for key, value in flatten(data).items()}, "shape": tuple(data.shape)}


def unpack(packed: dict[str, Any], device: torch.device | str) -> TensorDict:
    """Undo `pack`."""
    return to_tensordict({key: value.to(device) for key, value in packed["tensors"].items()}, packed["shape"])
