"""Limits on what is built from a file that anyone may have written."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_rl.arguments import Configurable, find_class
from lightning_rl.errors import UsageError

# Building may make a network more than once, and runs it to measure its output.
TIMES_THE_WEIGHTS = 4


class OverLimitError(Exception):
    """A build allocates far more numbers than its checkpoint holds."""


class AllocationLimit(TorchFunctionMode):
    """Stops a build that outgrows its saved `weights`. The meta device would tell too, but takes seconds to start.

    Args:
        spare: How many numbers it may allocate beyond a few times those of the weights.
    """

    def __init__(self, weights: Mapping[str, object], spare: int) -> None:
        super().__init__()
        held = sum(values.numel() for values in weights.values() if isinstance(values, Tensor))
        self._left = TIMES_THE_WEIGHTS * held + spare

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.full):
            first = args[0] if args else kwargs["size"]
            shape = first if isinstance(first, tuple | list) else args
            self._left -= torch.Size(shape).numel()
            if self._left < 0:
                raise OverLimitError
        return function(*args, **kwargs)


def refuse_other_classes(plain: object) -> None:
    """Let a model's saved arguments name only its own kinds of parts. A DataModule imports what it is given."""
    if isinstance(plain, list | tuple):
        for item in plain:
            refuse_other_classes(item)
    elif isinstance(plain, dict):
        named = find_class(plain["class_path"], Configurable) if "class_path" in plain else None
        if named and not named.part_of_model:
            raise UsageError(f"The checkpoint gives a {plain['class_path']} as part of its model, and was not opened.")
        refuse_other_classes(list(plain.values()))
