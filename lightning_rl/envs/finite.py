"""Stopping a run at the first NaN or infinity that goes to an env or comes from one."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from lightning_rl.envs.arrays import Array
from lightning_rl.errors import RunError
from lightning_rl.tensors import Key

if TYPE_CHECKING:
    from lightning_rl.envs.base import Envs

ACTION = ("action",)


class FiniteChecks:
    """Checks arrays at once. Tensors wait for the one read of each step, so that the host waits only once."""

    def __init__(self, envs: "Envs") -> None:
        self.envs, self._in_tensors = envs, envs.device is not None
        self._unchecked: list[tuple[Key, torch.Tensor]] = []

    def check(self, key: Key, values: Array) -> None:
        """Check an entry of a step, or with `ACTION` what the policy chose."""
        if self._in_tensors:
            self._unchecked.append((key, values.clone()))
        elif np.count_nonzero(np.isfinite(values)) < values.size:
            raise self._error(key, values)

    def read(self, done: torch.Tensor) -> np.ndarray:
        """Bring `done` to the host, and in the same copy the outcome of the checks that were put off."""
        unchecked, self._unchecked = self._unchecked, []
        sound = torch.stack([values.isfinite().all() for _, values in unchecked])
        flags = np.array(torch.cat([done, sound]).tolist())
        for index in np.flatnonzero(~flags[len(done) :]):
            key, values = unchecked[index]
            raise self._error(key, values.numpy(force=True))
        return flags[: len(done)]

    def _error(self, key: Key, values: np.ndarray) -> RunError:
        envs, index = self.envs, np.argwhere(~np.isfinite(values))[0]
        if key is ACTION:
            return RunError(
                f"The policy gave {envs.name} an action of {values[tuple(index)]} at frame {envs.frames}, so its "
                "weights have diverged. Try a lower lr, or observations and rewards of a smaller scale."
            )
        group = next((group for group in envs.spaces.groups if group.agents and group.name == key[0]), None)
        agent = f" for agent {group.agents[index[1]]!r}" if group else ""
        return RunError(
            f"{envs.name} (env {index[0]} of {envs.num_envs}) gave {values[tuple(index)]} in "
            f"{'.'.join(key[bool(group) :])!r}{agent} at frame {envs.frames}. It was not trained on. Mend the env."
        )
