"""Noticing that an env cuts its episodes short of the step limit that the user asked for."""

import warnings
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from lightning_rl.envs.base import Envs


class EarlyLimit:
    """Warns, once, if an env truncates two episodes in a row at the same length, short of `asked`."""

    def __init__(self, asked: int) -> None:
        self.asked, self._cut_at = asked, 0

    def note(self, envs: "Envs", ended: np.ndarray) -> None:
        """Look at the episodes that have just ended."""
        for index in ended[envs.lengths[ended] < self.asked].tolist():
            if any(envs.outcome[group.key("truncated")][index].any() for group in envs.spaces.groups):
                before, self._cut_at = self._cut_at, int(envs.lengths[index])
                if before == self._cut_at and self.asked:
                    self.asked = 0
                    warnings.warn(
                        f"{envs.name} cuts its episodes after {before} steps, whatever max_episode_steps says. Raise "
                        "its own limit through env_kwargs, such as dm_control's {task_kwargs: {time_limit: SECONDS}}.",
                        stacklevel=1,
                    )
