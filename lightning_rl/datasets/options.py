"""What a user can say about a source that its content does not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_rl.datasets.columns import ALIASES
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.errors import UsageError, check_choice, check_count, check_positive, suggestion

MAX_GIGABYTES = 8.0


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source.

    Attributes:
        columns: For each role that cannot be guessed, the names of its columns or keys. `*` matches any text, and an
            empty list says that there is none.
        decimal: A CSV file's decimal mark, "." or ",".
        episode_steps: The time limit of a log that does not flag it. Longer runs of rows are cut there.
        max_gigabytes: A source that declares larger arrays is refused before they are allocated.
        as_released: Whether to form the episodes as version 0.1 did, which a run that it began needs to resume. Rows
            of totals then count as steps, and `episode_steps` cuts only a flat log that has no ids.
    """

    columns: Mapping[str, str | Sequence[str]] | None = None
    decimal: str | None = None
    episode_steps: int | None = None
    max_gigabytes: float = MAX_GIGABYTES
    as_released: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping | None):
            raise UsageError(f"columns must be a mapping such as {{actions: [steer, brake]}}, not {self.columns!r}.")
        for role in self.columns or ():
            if role not in ALIASES:
                raise UsageError(f"columns takes {', '.join(ALIASES)}, not {role!r}.{suggestion(str(role), ALIASES)}")
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_positive("max_gigabytes", self.max_gigabytes)
        if self.episode_steps is not None:
            check_count("episode_steps", self.episode_steps)

    def cut(self, data: Trajectories) -> Trajectories:
        """Return the episodes, divided at the time limit if there is one."""
        if self.episode_steps is None or (self.as_released and data.labels is not None):
            return data
        return data.cut(int(self.episode_steps))

    def check_size(self, size: float) -> None:
        """Refuse a source whose arrays would take `size` bytes, if that is over the limit."""
        if size > self.max_gigabytes * 1e9:
            raise Unreadable(
                f"it declares at least {size / 1e9:.3g} GB of arrays, over the limit of {self.max_gigabytes:g} GB. "
                "Raise max_gigabytes if there is memory for it"
            )
