"""Metrics from many updates, reduced when they are logged."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.tensors import Array, move

GRAD_NORM = "grad_norm/"
PERCENTILES = (50, 90, 99)


def as_metric(value: Tensor | float) -> Tensor:
    """Return a value to record, as a tensor that keeps no graph of gradients alive."""
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float32)
    return value.detach() if value.requires_grad else value


class MetricMeans:
    """Collects scalar tensors without waiting for the device. `self.log` would cost more than a small update."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        self._rows: dict[tuple[str, ...], list[Array]] = defaultdict(list)

    def add(self, values: Mapping[str, Tensor]) -> None:
        """Keep the single numbers, and any other entries whose names have a section, as "loss/actor" does."""
        for name, value in values.items():
            if "/" in name or not value.ndim:
                self._values[name].append(value)

    def add_copies(self, names: tuple[str, ...], numbers: Array, arrays: Mapping[str, Tensor]) -> None:
        """Do as `add` does, for what a graph will overwrite. Its single numbers come in one row."""
        self._rows[names].append(numbers.clone() if isinstance(numbers, Tensor) else numbers.copy())
        for name, values in arrays.items():
            if "/" in name:
                self._values[name].append(values.clone())

    def clear(self) -> None:
        """Drop all that has been kept."""
        self._values.clear()
        self._rows.clear()

    def take(self, later: Container[str] = ()) -> dict[str, float]:
        """Return each metric's mean since the last call, or a gradient norm's percentiles, and the loss's deviation.

        Args:
            later: The names that are left for another call.
        """
        for names, rows in self._rows.items():
            table = torch.stack(rows) if isinstance(rows[0], Tensor) else torch.from_numpy(np.array(rows))
            for name, column in zip(names, table.unbind(1), strict=True):
                self._values[name].append(column)
        self._rows.clear()
        metrics: dict[str, float] = {}
        taken = {name: _joined(self._values.pop(name)) for name in list(self._values) if name not in later}
        with np.errstate(all="ignore"):  # The caller looks at what is not finite.
            for name, values in move(taken, "cpu").items():
                metrics |= _summary(name, values.numpy(force=True))
        return metrics


def _joined(values: list[Tensor]) -> Tensor:
    if len(values) == 1:
        return values[0].float().ravel()
    if any(value.ndim for value in values):
        return torch.cat([value.flatten() for value in values]).float()
    return torch.stack(values).float()


def _summary(name: str, values: np.ndarray) -> dict[str, float]:
    if name == "loss/total":
        return {name: float(values.mean()), "loss/total_std": float(values.std())}
    if not name.startswith(GRAD_NORM):
        return {name: float(values.sum() / len(values))}
    finite = np.sort(values[np.isfinite(values)])  # 16-bit training overflows on purpose.
    if not len(finite):
        return {}
    places = [percent / 100 * (len(finite) - 1) for percent in PERCENTILES]
    quantiles = np.interp(places, np.arange(len(finite)), finite).tolist()
    return {f"{name}_p{percent}": value for percent, value in zip(PERCENTILES, quantiles, strict=True)}


def mean_metrics(each: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Average each metric over those that have it."""
    each = list(each)
    if len(each) == 1:
        return dict(each[0])
    names = dict.fromkeys(name for own in each for name in own)
    return {name: float(np.mean([own[name] for own in each if name in own])) for name in names}


def learning_rates(optimizer: Optimizer) -> dict[str, float]:
    """Return each parameter group's rate, as it is logged."""
    return {f"lr/{group.get('name', number)}": group["lr"] for number, group in enumerate(optimizer.param_groups)}
