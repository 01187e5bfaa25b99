"""Finding the values whose variation is lost in float32, such as a Unix time or a meter's reading."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_rl.datasets.actions import nested_actions
from lightning_rl.datasets.arrays import leaves
from lightning_rl.datasets.columns import Roles, listed
from lightning_rl.datasets.storage import row_blocks


class Precision:
    """Keeps the range of each number and of each element of a vector, as the source has them."""

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, name: str, values: Any) -> None:
        """Take in more rows."""
        values = values if hasattr(values, "dtype") and values.dtype != object else np.array(list(values))
        if values.dtype.kind not in "iuf" or values.dtype.name == "float32" or len(values.shape) > 2:
            return
        for block in filter(len, row_blocks(values)) if values.dtype.itemsize >= 4 else ():
            low, high = np.fmin.reduce(block).astype(np.float64), np.fmax.reduce(block).astype(np.float64)
            lowest, highest = self._ranges.get(name, (low, high))
            self._ranges[name] = np.fmin(low, lowest), np.fmax(high, highest)

    def add_source(self, source: Mapping[str, object], roles: Roles) -> None:
        """Take in the observations and actions of a source whose shapes have been checked."""
        values = {name: source[name] for name in (*roles["observations"], *roles["actions"])}
        for name, value in (values | {roles["actions"][0]: nested_actions(source, roles)}).items():
            for path, leaf in leaves(value):
                self.add(".".join(map(str, (name, *path))), leaf)

    @property
    def notes(self) -> Sequence[str]:
        """A warning about those that fewer than a hundred 32-bit numbers span."""
        coarse = []
        for name, (low, high) in self._ranges.items():
            with np.errstate(invalid="ignore"):
                step, span = np.finfo(np.float32).eps * np.maximum(-low, high), high - low
            lost = np.flatnonzero((step / 1e4 < span) & (span < 100 * step))  # Less is the rounding of a constant.
            coarse += [name + f"[{element}]" * (low.size > 1) for element in lost]
        note = (
            f"These columns vary too little for their size, and 32-bit numbers lose that: {listed(coarse)}. "
            "Subtract a constant from each, here and where the policy is used."
        )
        return [note] * bool(coarse)
