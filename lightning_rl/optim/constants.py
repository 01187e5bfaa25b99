"""The Python numbers that a traced loss has read. A graph holds them as constants, so they must never change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn

from lightning_rl.data.learner import Run


class Constants:
    """Watches the attributes of a model, of its networks and of its `Run`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._read: dict[tuple[int, str], tuple[Any, str, Any]] = {}

    @contextmanager
    def noting_reads(self) -> Iterator[None]:
        """Note every number that is read in the block."""
        resting, watched = self.model.resting, (nn.Module, Run)

        def read(owner: Any, name: str) -> Any:
            if owner is self.model and name == "resting":  # It follows the update count, but each value has a graph.
                return resting
            value = object.__getattribute__(owner, name)
            if isinstance(value, int | float | np.number | np.bool_) and name != "training":
                self._read.setdefault((id(owner), name), (owner, name, value))
            return value

        for cls in watched:
            cls.__getattribute__ = read  # type: ignore[method-assign]
        try:
            yield
        finally:
            for cls in watched:
                del cls.__getattribute__

    def stale(self) -> str | None:
        """Name a number that is no longer what it was, if there is one."""
        for owner, name, value in self._read.values():
            if getattr(owner, name) != value:
                return f"{'self' if owner is self.model else type(owner).__name__}.{name}"
        return None
