"""Which parts of a run go through graphs."""

from collections.abc import Iterable
from typing import Literal

Part = Literal["acting", "storing", "updating"]
PARTS: tuple[Part, ...] = ("acting", "storing", "updating")


class CompiledParts:
    """None at first. They are chosen when a run starts, and one that no graph can stand for is given up.

    Attributes:
        reason: Why they were chosen, as a clause for the user. It is empty if the user chose.
    """

    def __init__(self) -> None:
        self.in_use: set[Part] = set()
        self.reason = ""

    def choose(self, parts: Iterable[Part], reason: str = "") -> None:
        """Begin a run with these."""
        self.in_use = set(parts)
        self.reason = reason

    def give_up(self, part: Part) -> None:
        """Run a part eagerly from here on."""
        self.in_use.discard(part)

    @property
    def verdict(self) -> str:
        """One line on what was chosen and why, unless the user chose."""
        if not self.reason:
            return ""
        how = "compiled" if "updating" in self.in_use else "eager"
        return f'compile="auto": the run is {how}, because {self.reason}.'
