"""What a user can say about a source that its content does not."""

import codecs
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from lightning_rl.datasets.columns import ALIASES, Columns
from lightning_rl.datasets.container import Rules, Trajectories, Unreadable
from lightning_rl.errors import UsageError, check_choice, check_count, check_positive, suggestion

MAX_GIGABYTES = 8.0
MAPPED_ABOVE_BYTES = 10**9
MEASURED = ("observations", "actions", "rewards")

Rule = str | float


class TooLargeForMemory(Exception):
    """Reading must start again, with the arrays in files."""


def is_large(size: float) -> bool:
    """Whether so many bytes are mapped from files, and not held in memory."""
    return size > MAPPED_ABOVE_BYTES


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source.

    Attributes:
        columns: For each role that cannot be guessed, the names of its columns or keys. `*` matches any text, and an
            empty list says that there is none.
        decimal: A CSV file's decimal mark, "." or ",".
        episode_steps: The time limit of a log that does not flag it. Longer runs of rows are cut there.
        max_gigabytes: A source that declares larger arrays is refused before they are allocated.
        rules: Those of the format in which a run was stored, if it is to resume.
        episodes_end: Whether no reward follows the end of any episode, whatever its flags say. False accepts that the
            last steps of episodes that are cut off are left out, even if their rewards stand out.
        clip_actions: Whether actions that lie mostly outside an env's bounds are clipped, and not refused.
        missing: What to do about a missing value: "drop" its row, repeat the "previous" value, or put in a number.
            A mapping gives a rule for each of "observations", "actions" and "rewards". With no rule it is refused.
        missing_values: Numbers or texts that stand for a missing value, such as -9999.
        max_gap: A longer wait between two rows ends an episode. It is in seconds or step numbers, or a text such as
            "20min". For timestamps it is by default one and a half times the usual interval.
        time_format: How timestamps are written, such as "%d/%m/%Y %H:%M", where they do not show it.
        encoding: A text file's encoding, where it is not recognised.
        cache_dir: Where the source is converted to memory-mapped arrays, whatever its size. By default only a source
            of more than 1 GB is converted, in the user's cache folder.
        categories: For a column of categories, its words in the order of their codes. An empty list stands for the
            words that the log has, in alphabetical order.
        one_of_many: Whether the source is one of several files or tables, whose end is also an episode's.
        may_map: Whether to raise `TooLargeForMemory` for large arrays.
    """

    columns: Columns | None = None
    decimal: str | None = None
    episode_steps: int | None = None
    max_gigabytes: float = MAX_GIGABYTES
    rules: Rules = Rules.CURRENT
    missing: Rule | Mapping[str, Rule] | None = None
    missing_values: Sequence[float | str] = ()
    max_gap: float | str | None = None
    time_format: str | None = None
    encoding: str | None = None
    cache_dir: str | os.PathLike | None = None
    categories: Mapping[str, Sequence[str | int]] | None = None
    one_of_many: bool = False
    may_map: bool = False
    episodes_end: bool | None = None
    clip_actions: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping | None):
            raise UsageError(f"columns must be a mapping such as {{actions: [steer, brake]}}, not {self.columns!r}.")
        for role in self.columns or ():
            if role not in ALIASES:
                raise UsageError(f"columns takes {', '.join(ALIASES)}, not {role!r}.{suggestion(str(role), ALIASES)}")
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_choice("episodes_end", self.episodes_end, (None, True, False))
        check_positive("max_gigabytes", self.max_gigabytes)
        if self.episode_steps is not None:
            check_count("episode_steps", self.episode_steps)
        self._check_missing()
        self._check_categories()
        if self.max_gap is not None and not 0 < self.longest_gap < math.inf:
            raise UsageError(f"max_gap must be a positive number or a time such as '20min', not {self.max_gap!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"encoding must be one of Python's, such as 'cp1250', not {self.encoding!r}.") from None

    def _check_missing(self) -> None:
        if isinstance(self.missing, Mapping):
            for role in self.missing:
                check_choice("A key of missing", role, MEASURED)
        for rule in map(self.rule_for, MEASURED):
            is_number = isinstance(rule, int | float) and math.isfinite(rule)
            if rule not in (None, "drop", "previous") and not is_number:
                raise UsageError(f"missing must be 'drop', 'previous' or a number, not {rule!r}.")
        marks: Any = self.missing_values if isinstance(self.missing_values, list | tuple) else [self.missing_values]
        if not all(isinstance(mark, str | Real) for mark in marks):
            raise UsageError(f"missing_values must list numbers or texts, as [-9999, ERR], not {marks!r}.")
        object.__setattr__(self, "missing_values", tuple(x if isinstance(x, str) else float(x) for x in marks))

    def _check_categories(self) -> None:
        given = self.categories
        if given is None:
            return
        if not isinstance(given, Mapping) or not all(isinstance(each, list | tuple) for each in given.values()):
            raise UsageError(f"categories must be a mapping such as {{gear: [R, N, D]}}, not {given!r}.")
        if any(isinstance(category, bool) for each in given.values() for category in each):
            raise UsageError("categories holds true or false. In YAML, put words such as 'on' and 'off' in quotes.")

    @property
    def longest_gap(self) -> float:
        """`max_gap` as a number, or NaN if there is none."""
        import pandas as pd

        try:
            return float(self.max_gap)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return pd.to_timedelta(self.max_gap, errors="coerce") / pd.Timedelta(seconds=1)

    @property
    def missing_numbers(self) -> list[float]:
        """The numbers among `missing_values`."""
        return [value for value in self.missing_values if not isinstance(value, str)]

    def rule_for(self, role: str) -> Rule | None:
        """Return what is done about a missing observation, action or reward."""
        if isinstance(self.missing, Mapping):
            return self.missing.get(role)
        return self.missing if role in MEASURED else None

    def with_columns(self, defaults: Columns) -> "ReadOptions":
        """Return the options with a format's own columns, for the roles that the user has not named."""
        return replace(self, columns={**defaults, **(self.columns or {})})

    def cut(self, data: Trajectories) -> Trajectories:
        """Return the episodes, divided at the time limit if there is one."""
        if self.episode_steps is None or (self.rules == Rules.FORMAT_1 and data.labels is not None):
            return data
        return data.cut(int(self.episode_steps))

    def check_size(self, size: float) -> None:
        """Refuse a source whose arrays would take `size` bytes, if that is over the limit."""
        if size > self.max_gigabytes * 1e9:
            raise Unreadable(
                f"it declares at least {size / 1e9:.3g} GB of arrays, over the limit of {self.max_gigabytes:g} GB. "
                "Raise max_gigabytes if there is room for it"
            )
        if self.may_map and is_large(size):
            raise TooLargeForMemory
