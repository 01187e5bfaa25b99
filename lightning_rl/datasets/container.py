"""Episodes in memory, laid end to end."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.datasets.storage import BLOCK_ELEMENTS, join, on_disk, take
from lightning_rl.errors import UsageError
from lightning_rl.spaces import Spaces

PartPath = tuple[str | int, ...]
Parts = dict[PartPath, np.ndarray]
ActionParts = dict[PartPath, tuple[tuple[int, ...], bool]]

# The part of an observation that flags the legal actions. Networks are not shown it.
MASK = ("action_mask",)
_CHECKSUM_ROWS = 2**16
_CHECKSUM_ELEMENTS = 2**20


class Rules(IntEnum):
    """By which rules a log is read. A stored run needs those of its format to resume on the same episodes."""

    FORMAT_1 = 1  # As below. Also, rows of totals are steps, and `episode_steps` cuts only a flat log with no ids.
    FORMAT_2 = 2  # The log is not checked against itself, no masks are looked for, and names are sorted otherwise.
    CURRENT = 3

    @classmethod
    def of(cls, identity: Mapping[str, Any]) -> "Rules":
        """Return those of the run that stored this identity of its data. Format 1 stored none."""
        if not identity:
            return cls.FORMAT_1
        return cls(identity.get("log_rules", cls.CURRENT))


class Ending(IntEnum):
    """What a log says about the end of an episode."""

    UNKNOWN = 0  # The log has no end flags.
    CUT = 1  # A time limit, or the end of the recording.
    TERMINAL = 2
    DONE = 3  # One flag stands for both a terminal state and a time limit.


def no_rows() -> np.ndarray:
    """Return an empty array of indices."""
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Logged episodes as flat arrays with one row per step. The arrays are never changed in place.

    To learn from transitions, draw rows from `transition_rows(episodes)`. For any array of such rows,
    `next_observations(rows)` gives what each step led to, which at an episode's end is its final observation, and
    `is_terminal(rows)` says where the target must not bootstrap. `is_last(rows)` marks every kind of end, and
    `terminated` has one flag for each episode. `ending_notes` says what was assumed, for the user to read.

    Attributes:
        observations: Each part of the observation by its `Space.path`. A plain array has the one path `()`. Beside
            them may be `MASK`.
        actions: In the log's own units. The parts of a Dict or Tuple action lie flat, side by side.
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
        endings: The `Ending` of each episode. None stands for `UNKNOWN` throughout.
        jump_rows: In rising order, the rows whose next observation is logged and is not in the row below: the last
            ones of episodes, and any others at which the two differ.
        jump_observations: The next observations of those rows, by part.
        groups: The group of each episode, such as its site, if the log has a column for that.
        categories: The words of each column of text. In the observation such a column is a one-hot code over them,
            and in the action it is an index into them.
        guessed_order: The columns whose words are in alphabetical order, since nobody gave another.
        widths: The numbers in one cell of each of the named columns.
        action_parts: The shape of each such part, by its path, and whether it holds integers.
        folder: Where the arrays are mapped from, if they are not in memory.
        gap_rows: The rows after which the step numbers skip some. The check cuts episodes there, and empties this.
        rules: Those by which it was read.
        breaks: How often the check cut an episode, since the row below was not the next step.
        shuffled: Whether that was so often that the rows are single transitions.
        break_rows: The rows after which an episode was cut, there or at a missing value, and goes on in the next piece.
        ends_settled: Whether the user said if episodes end for good.
    """

    observations: Parts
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
    endings: np.ndarray | None = None
    jump_rows: np.ndarray = field(default_factory=no_rows)
    jump_observations: Parts = field(default_factory=dict)
    groups: Sequence[str] | None = None
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    guessed_order: tuple[str, ...] = ()
    widths: dict[str, int] = field(default_factory=dict)
    folder: Path | None = None
    action_parts: ActionParts = field(default_factory=dict)
    gap_rows: np.ndarray = field(default_factory=no_rows)
    rules: Rules = Rules.CURRENT
    breaks: int = 0
    shuffled: bool = False
    break_rows: np.ndarray = field(default_factory=no_rows)
    ends_settled: bool = False

    @property
    def masks(self) -> np.ndarray | None:
        """The legal actions at each step, if the log has them."""
        return self.observations.get(MASK)

    @property
    def checked(self) -> bool:
        """Whether the log was checked against itself, which it is unless a stored run needs it as it was."""
        return self.rules == Rules.CURRENT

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
    def last_rows(self) -> np.ndarray:
        """The last row of each episode."""
        return np.cumsum(self.lengths) - 1

    @cached_property
    def origins(self) -> np.ndarray:
        """For each episode, the one that it began in: itself, unless it is a later piece of one that was broken."""
        goes_on = np.isin(self.starts - 1, self.break_rows)
        return np.maximum.accumulate(np.where(goes_on, 0, np.arange(self.episodes)))

    @cached_property
    def terminated(self) -> np.ndarray:
        """Whether each episode ended in a terminal state, after which no reward can follow."""
        return np.isin(self.known_endings, (Ending.TERMINAL, Ending.DONE)) & ~self._done_at_limit

    @cached_property
    def has_final_observation(self) -> np.ndarray:
        """Whether the log holds the observation that followed each episode's last action."""
        return np.isin(self.last_rows, self.jump_rows)

    @cached_property
    def usable_lengths(self) -> np.ndarray:
        """How many of each episode's steps are transitions: all, if it is known what the last one led to."""
        return self.lengths - ~(self.terminated | self.has_final_observation)

    def names_of(self, role: str) -> tuple[str, ...]:
        """Return the columns of the "observations" or the "actions", or none if they have no names."""
        return {"observations": self.observation_names, "actions": self.action_names}.get(role) or ()

    def episode_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the index of each row's episode."""
        return np.searchsorted(self.last_rows, rows)

    def is_last(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each row is the last of its episode."""
        return self.last_rows[self.episode_of(rows)] == rows

    def is_terminal(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each row's action led to a terminal state."""
        return self.is_last(rows) & self.terminated[self.episode_of(rows)]

    def transition_rows(self, episodes: np.ndarray | None = None) -> np.ndarray:
        """Return the rows of `episodes`, or of all, but for last ones that need a final observation and have none."""
        every = np.arange(self.episodes)
        usable = np.repeat(np.isin(every, every if episodes is None else episodes), self.lengths)
        usable[self.last_rows[~(self.terminated | self.has_final_observation)]] = False
        with self._on_disk():
            return join(
                start + np.flatnonzero(usable[start : start + BLOCK_ELEMENTS])
                for start in range(0, self.steps, BLOCK_ELEMENTS)
            )

    def next_observations(self, rows: np.ndarray) -> Parts:
        """Return what followed each row's action. A last row with no final observation repeats its own."""
        below = rows + ~self.is_last(rows)
        parts = {path: part.take(below, axis=0) for path, part in self.observations.items()}
        if len(self.jump_rows):
            places = np.searchsorted(self.jump_rows, rows).clip(max=len(self.jump_rows) - 1)
            stored = self.jump_rows[places] == rows
            for path, part in parts.items():
                part[stored] = self.jump_observations[path][places[stored]]
        return parts

    @property
    def ending_notes(self) -> list[str]:
        """What is assumed about the ends of episodes, which matters only to those who learn from transitions."""
        notes = []
        unknown = np.count_nonzero(self.known_endings == Ending.UNKNOWN)
        if unknown:
            notes.append(
                f"{unknown} episodes have no end flags, so they are taken to be cut off, and values bootstrap past "
                "their ends. If some ended in a terminal state, add a `terminated` flag, or if all did, set "
                "episodes_end=True."
            )
        limited = np.count_nonzero(self._done_at_limit)
        if limited:
            notes.append(
                f"{limited} episodes are done after {self.lengths.max()} steps, which is taken to be a time limit. "
                "If those are terminal states, set episodes_end=True."
            )
        lacking = np.count_nonzero(~(self.terminated | self.has_final_observation))
        if lacking:
            notes.append(f"{lacking} episodes are cut off with no final observation, so their last steps are not used.")
        return notes

    @cached_property
    def known_endings(self) -> np.ndarray:
        """The `Ending` of each episode."""
        return np.full(self.episodes, Ending.UNKNOWN, np.int8) if self.endings is None else self.endings

    @cached_property
    def _done_at_limit(self) -> np.ndarray:
        """A time limit shows as several episodes that share the greatest length."""
        longest = self.lengths == self.lengths.max()
        return (self.known_endings == Ending.DONE) & longest & (longest.sum() > 1 and self.lengths.max() > 1)

    @cached_property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.concatenate(
            [np.add.reduceat(rewards, starts, dtype=np.float64) for rewards, starts in self._stretches()]
        )

    @cached_property
    def returns_to_go(self) -> np.ndarray:
        """For each step, its own reward plus the later ones of its episode."""
        with self._on_disk():
            episodes = (each for rewards, starts in self._stretches() for each in np.split(rewards, starts[1:]))
            return join(rewards[::-1].cumsum(dtype=np.float64)[::-1].astype(np.float32) for rewards in episodes)

    def delayed(self) -> "Trajectories":
        """Return the same episodes with all of each one's reward on its last step."""
        rewards = np.zeros(self.steps, np.float32)
        rewards[self.last_rows] = self.returns
        return replace(self, rewards=rewards)

    def cut(self, limit: int) -> "Trajectories":
        """Return the same steps, with each episode that is longer than `limit` divided into parts of that length."""
        parts = -(-self.lengths // limit)
        lengths = cut_lengths(self.lengths, limit)
        unfinished = self.last_unfinished and bool(lengths[-1] != limit)
        labels = None if self.labels is None else part_labels(self.labels, parts)
        groups = self.groups and np.repeat(self.groups, parts).tolist()
        endings = np.repeat(np.minimum(self.known_endings, Ending.CUT), parts)
        endings[np.cumsum(parts) - 1] = self.known_endings
        done = endings == Ending.DONE
        endings[done] = np.where(lengths[done] == limit, Ending.CUT, Ending.TERMINAL)
        return replace(self, lengths=lengths, labels=labels, last_unfinished=unfinished, endings=endings, groups=groups)

    def cut_after(self, rows: np.ndarray) -> "Trajectories":
        """Return the same steps, with episodes also cut off after those rows."""
        return self.ending_at(np.union1d(self.last_rows, rows))

    def ending_at(self, last_rows: np.ndarray) -> "Trajectories":
        """Return parts of the episodes that have these last rows. A part that ends early is cut off."""
        episodes = self.episode_of(last_rows)
        endings = np.minimum(self.known_endings[episodes], np.int8(Ending.CUT))
        endings[self.is_terminal(last_rows)] = Ending.TERMINAL
        return replace(
            self,
            lengths=np.diff(last_rows, prepend=-1),
            endings=endings,
            labels=part_labels(self.labels or range(self.episodes), np.bincount(episodes, minlength=self.episodes)),
            groups=self.groups and [self.groups[episode] for episode in episodes],
        )

    def with_jumps(self, places: np.ndarray) -> "Trajectories":
        """Return the log with only those of its `jump_rows`."""
        if len(places) == len(self.jump_rows):
            return self
        observations = {path: take(part, places) for path, part in self.jump_observations.items()}
        return replace(self, jump_rows=self.jump_rows[places], jump_observations=observations)

    def at(self, rows: np.ndarray) -> "Trajectories":
        """Return the observations, actions and rewards of those rows. All that describes episodes is left as it is."""
        observations = {path: take(part, rows) for path, part in self.observations.items()}
        rewards = None if self.rewards is None else take(self.rewards, rows)
        return replace(self, observations=observations, actions=take(self.actions, rows), rewards=rewards)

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
            "log_rules": int(self.rules),
        }

    def locate(self, row: int) -> str:
        """Name a row's episode and step, for a message."""
        episode = int(np.searchsorted(self.starts, row, side="right")) - 1
        label = episode if self.labels is None else self.labels[episode]
        return f"episode {label}, step {row - self.starts[episode]}"

    def _on_disk(self) -> AbstractContextManager[None]:
        """Let an array that is derived from mapped ones lie in a file as well."""
        return on_disk(self.folder and self.folder.parent)

    def _stretches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rewards of a block of whole episodes at a time, and where each of them starts in it."""
        firsts = np.flatnonzero(np.diff(self.starts // BLOCK_ELEMENTS)) + 1
        for starts, lasts in zip(np.split(self.starts, firsts), np.split(self.last_rows, firsts), strict=True):
            yield self._rewards()[starts[0] : lasts[-1] + 1], starts - starts[0]

    def _rewards(self) -> np.ndarray:
        if self.rewards is None:
            raise UsageError(f"{self.source}: it has no rewards, so it suits only BC on all of its episodes.")
        return self.rewards


class Unreadable(Exception):
    """What is wrong with a source. `read_trajectories` puts the source's name in front."""


def lengths_of(last: np.ndarray) -> np.ndarray:
    """Return the lengths of the episodes whose `last` rows are flagged."""
    return np.diff(np.flatnonzero(last), prepend=-1)


def cut_lengths(lengths: np.ndarray, limit: int) -> np.ndarray:
    """Return the lengths of the parts that result when episodes are divided after every `limit` steps."""
    parts = -(-lengths // limit)
    cut = np.full(parts.sum(), limit)
    cut[np.cumsum(parts) - 1] = lengths - (parts - 1) * limit
    return cut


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
    return dotted("observations", *path)


def dotted(*keys: object) -> str:
    """Name what lies at a path of keys."""
    return ".".join(map(str, keys))
