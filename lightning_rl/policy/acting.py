"""Driving actors through a batch of episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.errors import UsageError, suggestion
from lightning_rl.policy.actors import Actors
from lightning_rl.tensors import Arrays, Key, Tensors, as_arrays, as_tensors, move


class Acting:
    """Calls actors step after step on a batch of envs, and keeps their memory in between.

    The caller turns off gradients and training mode, once around all its steps.

    Args:
        settings: Values for the actors' settings: one number, or one for each env.
    """

    def __init__(
        self,
        actors: Actors,
        num_envs: int,
        device: torch.device | str,
        explore: bool,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.actors, self.device, self.explore = actors, torch.device(device), explore
        self.memory = actors.initial_memory(num_envs, device)
        self.settings = expand_settings(actors, settings or {}, num_envs, self.device)
        self._seen: Arrays | None = None
        self._views: Tensors = {}

    def __call__(self, seen: dict[Key, Any]) -> dict[Key, Any]:
        """Return each group's action for what its agents see now: arrays for arrays, and tensors for tensors."""
        if isinstance(is_init := seen["is_init",], Tensor):
            return move(self._act(move(seen, self.device)), is_init.device)
        if seen is not self._seen:  # `Envs` refill the same arrays, so their tensors serve again.
            self._seen, self._views = seen, as_tensors(seen)
        return as_arrays(self._act(self._views if self.device.type == "cpu" else move(self._views, self.device)))

    def _act(self, inputs: Tensors) -> Tensors:
        outputs = self.actors({**inputs, **self.memory, **self.settings}, self.explore)
        self.memory = {key: outputs.pop(key) for key in self.memory}
        return outputs


def expand_settings(actors: Actors, chosen: Mapping[str, object], num_envs: int, device: torch.device) -> Tensors:
    """Return each setting as `[envs, (agents), 1]`, with the actors' defaults where none is chosen."""
    known = {name for actor in actors for name in actor.settings}
    for name in chosen.keys() - known:
        raise UsageError(f"This policy takes no {name!r}.{suggestion(name, known)}")
    settings = {}
    for actor in actors:
        for name, default in actor.settings.items():
            values = torch.tensor(np.asarray(default if chosen.get(name) is None else chosen[name], np.float32))
            if not values.isfinite().all():
                raise UsageError(f"{name} must be a finite number, not {chosen[name]!r}.")
            if values.numel() not in (1, num_envs):
                raise UsageError(f"{name} must be one number, or one for each of the {num_envs} envs.")
            shape = (num_envs, *actor.group.agent_shape, 1)
            settings[actor.group.key(name)] = values.view(-1, *[1] * (len(shape) - 1)).expand(shape).to(device)
    return settings
