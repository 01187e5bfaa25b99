"""Values of the user's, such as an env's attributes, in the form that a checkpoint can hold."""

from typing import Any

import numpy as np
import torch

from lightning_rl.arguments import to_plain, unsaved, untag


def to_saved(value: object) -> tuple[str, Any] | None:
    """Return a copy of `value` as tensors and primitives, or None if it has no such form."""
    if isinstance(value, torch.Tensor):
        return str(value.device), value.detach().cpu().clone()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fib":
        return "array", torch.from_numpy(value.copy())
    plain = to_plain({"env_kwargs": {"value": value}})["env_kwargs"]["value"]  # An env's arguments keep their types.
    return None if unsaved(plain) else ("plain", plain)


def is_saved_form(saved: tuple[str, Any], value: object) -> bool:
    """Whether `saved` is what `to_saved` gives for `value`."""
    if (own := to_saved(value)) is None or own[0] != saved[0]:
        return False
    return bool(own[1] == saved[1]) if own[0] == "plain" else torch.equal(own[1], saved[1])


def from_saved(saved: tuple[str, Any]) -> Any:
    """Undo `to_saved`. A tensor goes back to its device if this machine has one of that kind."""
    kind, value = saved
    if kind == "plain":
        return _from_plain(value)
    if kind == "array":
        return value.numpy().copy()
    device = torch.device(kind)
    here = torch.accelerator.current_accelerator(check_available=True)
    return value.to(device.type if here is not None and here.type == device.type else "cpu", copy=True)


def _from_plain(value: object) -> object:
    if isinstance(value, list):
        return [_from_plain(item) for item in value]
    return untag({key: _from_plain(item) for key, item in value.items()}) if isinstance(value, dict) else value
