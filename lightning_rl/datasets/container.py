"""Episodes in memory, laid end to end."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lightning_rl.errors import UsageError
from lightning_rl.spaces import Spaces

PartPath = tuple[str | int, ...]

_CHECKSUM_ROWS, _CHECKSUM_ELEMENTS = 2**16, 2**20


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
        observation_names: The columns that lie side by side in the observation, in that order, if the source has
            columns. One whose cells are vectors covers several elements.
        action_names: The same for the action.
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
    observation_names: tuple[str, ...] | None = None
    action_names: tuple[str, ...] | None = None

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

    def cut(self, limit: int) -> "Trajectories":
        """Return the same steps, with each episode that is longer than `limit` divided into parts of that length."""
        parts = -(-self.lengths // limit)
        lengths = np.full(parts.sum(), limit)
        lengths[np.cumsum(parts) - 1] = self.lengths - (parts - 1) * limit
        unfinished = self.last_unfinished and bool(lengths[-1] != limit)
        labels = None if self.labels is None else part_labels(self.labels, parts)
        return replace(self, lengths=lengths, labels=labels, last_unfinished=unfinished)

    def fingerprint(self) -> dict[str, int | str]:
        """Return counts and checksums that tell this data from other data, whatever its file or format.

        A large array is checked at evenly spaced rows only, so a change to a few of its rows may go unseen.
        """
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "lengths": _checksum(self.lengths),
            **{part_name(path): _checksum(part) for path, part in self.observations.items()},
            "actions": _checksum(self.actions),
            "rewards": "none" if self.rewards is None else _checksum(self.rewards),
        }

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


def part_labels(labels: Sequence[object], parts: np.ndarray) -> list[object]:
    """Label the episodes that result when each labelled one is divided into its number of `parts`."""
    pairs = zip(labels, parts.tolist(), strict=True)
    return [f"{label} (part {part + 1})" if count > 1 else label for label, count in pairs for part in range(count)]


def _checksum(array: np.ndarray) -> str:
    count = min(len(array), _CHECKSUM_ROWS, max(_CHECKSUM_ELEMENTS // array[0].size, 2))
    rows = np.linspace(0, len(array) - 1, count).round().astype(int)
    return f"{zlib.crc32(array[rows].astype('<f4').tobytes()):08x}"


def part_name(path: PartPath) -> str:
    """Name a part of the observation, for a message."""
    return ".".join(map(str, ("observations", *path)))
