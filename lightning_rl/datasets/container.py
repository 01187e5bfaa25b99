"""Episodes in memory, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lightning_rl.errors import UsageError
from lightning_rl.spaces import Spaces

PartPath = tuple[str | int, ...]


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Logged episodes as flat arrays with one row per step. The arrays are never changed in place.

    Attributes:
        observations: Each part of the observation by its `Space.path`. A plain array has the one path `()`.
        actions: In the log's own units.
        rewards: `[steps]`, or None if the log has none.
        lengths: The steps of each episode, `[episodes]`.
        labels: What the source calls each episode, if not its position.
        notes: What the reader assumed or found odd.
        discrete: Whether the actions are choices, if the source says.
        spaces: The spaces, if the source declares them.
        env: The id of the env that the source names. It is never made unasked.
        reference_returns: The returns that count as a normalised score of 0 and of 100, if the source has them.
    """

    observations: dict[PartPath, np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray | None
    lengths: np.ndarray
    source: str = "the arrays"
    format: str = "arrays"
    labels: Sequence[object] | None = None
    notes: list[str] = field(default_factory=list)
    last_unfinished: bool = False
    discrete: bool | None = None
    spaces: Spaces | None = None
    env: str | None = None
    reference_returns: tuple[float, float] | None = None

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self.lengths)

    @property
    def steps(self) -> int:
        """The number of steps in all episodes."""
        return len(self.actions)

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.add.reduceat(self._rewards(), self.starts, dtype=np.float64)

    @cached_property
    def returns_to_go(self) -> np.ndarray:
        """For each step, its own reward plus the later ones of its episode."""
        rewards, result = self._rewards(), np.empty(self.steps, np.float32)
        for start, end in zip(self.starts.tolist(), (self.starts + self.lengths).tolist(), strict=True):
            result[start:end] = rewards[start:end][::-1].cumsum(dtype=np.float64)[::-1]
        return result

    def delayed(self) -> "Trajectories":
        """Return the same episodes with all of each one's reward on its last step."""
        rewards = np.zeros(self.steps, np.float32)
        rewards[self.starts + self.lengths - 1] = self.returns
        return replace(self, rewards=rewards)

    def locate(self, row: int) -> str:
        """Name a row's episode and step, for a message."""
        episode = int(np.searchsorted(self.starts, row, side="right")) - 1
        label = episode if self.labels is None else self.labels[episode]
        return f"episode {label}, step {row - self.starts[episode]}"

    def _rewards(self) -> np.ndarray:
        if self.rewards is None:
            raise UsageError(f"{self.source}: it has no rewards, so it suits only BC on all of its episodes.")
        return self.rewards


class Unreadable(Exception):
    """What is wrong with a source. `read_trajectories` puts the source's name in front."""


def part_name(path: PartPath) -> str:
    """Name a part of the observation, for a message."""
    return ".".join(map(str, ("observations", *path)))
