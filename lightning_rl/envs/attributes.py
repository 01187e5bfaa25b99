"""When the envs' attributes were set, so that an episode that is played again meets each change at its own step."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightning_rl.envs.access import Access
from lightning_rl.envs.saved_values import from_saved, is_saved_form, to_saved
from lightning_rl.errors import UsageError

if TYPE_CHECKING:
    from lightning_rl.envs.base import Envs

# The frame count at which an attribute was set, its name, and each env's value as `to_saved` gives it.
Change = tuple[int, str, list[Any]]
BEFORE_THE_START = -1


class Attributes(Access):
    """Reaches a batch's envs, and notes what is set.

    Attributes:
        changes: Those since the oldest running episode began, and each attribute's last one before that.
    """

    def __init__(self, envs: "Envs") -> None:
        self.envs = envs
        self.changes: list[Change] = []
        self._latest: dict[str, Sequence[object]] = {}
        self._due: list[Change] = []

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.envs.access().count

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.envs.access().get_attr(name)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, ...]:
        return self.envs.access().call(name, args, kwargs)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        envs = self.envs
        started = envs.episode_counts.any()
        if started and envs.replayable and name not in self._latest and all(map(to_saved, values)):
            with suppress(UsageError):  # The attribute is new.
                self._note(BEFORE_THE_START, name, self.get_attr(name))
        envs.access().set_attr(name, values)
        self._latest[name] = values
        if envs.replayable:
            self._note(envs.frames if started else BEFORE_THE_START, name, values)

    def _note(self, frames: int, name: str, values: Sequence[object]) -> None:
        oldest = self.envs.frames - int(self.envs.lengths.max()) * self.envs.frames_per_step
        earlier = {each[1]: each for each in self.changes if each[0] < oldest}
        self.changes = [*earlier.values(), *(each for each in self.changes if each[0] >= oldest)]
        if all(saved := [to_saved(value) for value in values]):
            self.changes.append((frames, name, saved))

    def rewind(self, changes: Sequence[Change]) -> None:
        """Take over saved changes, which `advance` then makes."""
        self.changes, self._due = list(changes), sorted(changes, key=lambda change: change[0])

    def advance(self, frames: float) -> None:
        """Make the saved changes that came before the frame count reached `frames`."""
        while self._due and self._due[0][0] < frames:
            _, name, saved = self._due.pop(0)
            self.envs.access().set_attr(name, [from_saved(each) for each in saved])

    def catch_up(self) -> None:
        """Make the remaining saved changes, and then set again what was set on these envs, if that is newer.

        A value that the saved changes end with is not set twice, as the env may have moved on from it since.
        """
        self.advance(float("inf"))
        made = {name: saved for _, name, saved in self.changes}
        for name, values in self._latest.items():
            if name not in made or not all(map(is_saved_form, made[name], values)):
                self.set_attr(name, values)
