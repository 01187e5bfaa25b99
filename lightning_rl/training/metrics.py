"""Metrics from many updates, reduced when they are logged."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.tensors import move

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

    def add(self, values: Mapping[str, Tensor]) -> None:
        """Keep the single numbers, and any other entries whose names have a section, as "loss/actor" does."""
        for name, value in values.items():
            if "/" in name or not value.ndim:
                self._values[name].append(value)

    def clear(self) -> None:
        """Drop all that has been kept."""
        self._values.clear()

    def take(self, later: Container[str] = ()) -> dict[str, float]:
        """Return each metric's mean since the last call, or a gradient norm's percentiles, and the loss's deviation.

        Args:
            later: The names that are left for another call.
        """
        metrics = {}
        taken = {name: _joined(self._values.pop(name)) for name in list(self._values) if name not in later}
        for name, stacked in move(taken, "cpu").items():
            if not name.startswith(GRAD_NORM):
                metrics[name] = stacked.mean().item()
                if name == "loss/total":
                    metrics["loss/total_std"] = stacked.std(correction=0).item()
            elif len(finite := stacked[stacked.isfinite()]):  # 16-bit training overflows on purpose.
                quantiles = finite.quantile(torch.tensor(PERCENTILES) / 100).tolist()
                metrics |= {f"{name}_p{percent}": value for percent, value in zip(PERCENTILES, quantiles, strict=True)}
        return metrics


def _joined(values: list[Tensor]) -> Tensor:
    if any(value.ndim for value in values):
        return torch.cat([value.flatten() for value in values]).float()
    return torch.stack(values).float()


def mean_metrics(each: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Average each metric over those that have it."""
    each = list(each)
    names = dict.fromkeys(name for own in each for name in own)
    return {name: float(np.mean([own[name] for own in each if name in own])) for name in names}


def learning_rates(optimizer: Optimizer) -> dict[str, float]:
    """Return each parameter group's rate, as it is logged."""
    return {f"lr/{group.get('name', number)}": group["lr"] for number, group in enumerate(optimizer.param_groups)}
