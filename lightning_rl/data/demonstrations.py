"""A log that joins an env's experience in a replay algorithm's batches."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.data.trajectory_module import TrajectoryDataModule
from lightning_rl.datasets import Rules
from lightning_rl.errors import UsageError, check_positive
from lightning_rl.replay.log import TrainingSplit
from lightning_rl.spaces import Spaces


class Demonstrations:
    """Reads a source as a `TrajectoryDataModule` does, given `options` as its arguments."""

    def __init__(self, source: Any, share: float, options: Mapping[str, Any] | None) -> None:
        self.share = check_positive("demonstration_share", share, 1)
        if self.share == 1:
            raise UsageError("demonstration_share must be below 1. For the log alone, use a TrajectoryDataModule.")
        if not isinstance(options, Mapping | None):
            raise UsageError(f"demonstration_options must be a dict such as {{top_fraction: 0.5}}, not {options!r}.")
        self.log = TrajectoryDataModule(source, **{"validation_fraction": 0.0, **(options or {})})

    def adopt(self, fingerprint: Mapping[str, Any] | None) -> None:
        """Read the log as did the stored run whose demonstrations had this fingerprint."""
        if fingerprint:
            self.log.read_by_rules(Rules.of(fingerprint))

    def for_env(self, spaces: Spaces, name: str, shape_rewards: Callable[[Any], Any] | None) -> TrainingSplit:
        """Refuse episodes that cannot be of this env, and give them the rewards that training sees there."""
        log = self.log.log
        data = log.trajectories
        group = spaces.groups[0]
        first = group.observation[0]
        stacked = first.path in data.observations and data.observations[first.path][0].size > first.size
        if not stacked:
            spaces = replace(spaces, groups=(replace(group, frame_stack=1),))
        log.check_fits(data, spaces, name)
        if shape_rewards is not None and data.rewards is not None:
            data = replace(data, rewards=np.asarray(shape_rewards(data.rewards), np.float32))
        return TrainingSplit(data, log.split[0], group, log.delayed_rewards, self.share)
