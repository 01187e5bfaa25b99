"""Putting a collector's batches in order, however its processes' steps are joined or take turns."""

import torch

from lightning_rl.envs.as_torchrl import PLACE
from lightning_rl.errors import UsageError
from lightning_rl.tensors import Tensors


class Sequencer:
    """Queues the steps of each process's envs, and hands out the same number of steps from all of them.

    Args:
        share: The envs in each process.
        checked: Whether to make sure that every step arrives once and in order. That makes the host wait for a device.

    Attributes:
        taken: The steps of each env that have been handed out.
    """

    def __init__(self, share: int, processes: int, checked: bool) -> None:
        self.share, self.processes, self.checked, self.taken = share, processes, checked, 0
        self._queues: dict[int, list[Tensors]] = {}
        self._counts: dict[int, int] = {}

    @property
    def ready(self) -> int:
        """How many steps of each env are waiting."""
        return min(self._counts.values()) - self.taken if len(self._counts) == self.processes else 0

    def add(self, batch: Tensors) -> None:
        """Take in a batch whose leading axes have been flattened. Within one process, time was the last of them."""
        if not self.checked:
            return self._queue(0, batch)
        seeds = batch[PLACE][:, 0]
        for seed in seeds.unique().tolist():
            own = seeds == seed
            self._queue(seed, {key: values[own] for key, values in batch.items()})
        return None

    def _queue(self, seed: int, steps: Tensors) -> None:
        first, count = self._counts.get(seed, 0), len(steps[PLACE]) // self.share
        self._counts[seed] = first + count
        if self.checked:
            in_order = torch.arange(first, first + count, device=steps[PLACE].device).repeat(self.share)
            if len(self._counts) > self.processes or not torch.equal(steps[PLACE][:, 1], in_order):
                raise UsageError(
                    "The collector must yield each step of its envs once and in order, with time as the last axis. One "
                    "that steps them in several processes must give their number as its num_workers."
                )
        self._queues.setdefault(seed, []).append({key: x.unflatten(0, (self.share, count)) for key, x in steps.items()})

    def take(self, count: int) -> Tensors:
        """Return the next `count` steps of every env, as `[envs, time]`."""
        self.taken += count
        return _join([self._take_from(queue, count) for _, queue in sorted(self._queues.items())], 0)

    @staticmethod
    def _take_from(queue: list[Tensors], count: int) -> Tensors:
        parts = []
        while count:
            part = queue.pop(0)
            if part[PLACE].shape[1] > count:
                queue.insert(0, {key: values[:, count:] for key, values in part.items()})
                part = {key: values[:, :count] for key, values in part.items()}
            parts.append(part)
            count -= part[PLACE].shape[1]
        return _join(parts, 1)


def _join(parts: list[Tensors], axis: int) -> Tensors:
    return parts[0] if len(parts) == 1 else {key: torch.cat([x[key] for x in parts], axis) for key in parts[0]}
