"""Which of a table's columns are read. The choice is made from the names, so that no other column is ever built."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lightning_rl.datasets.columns import FLAGS, Roles, format_columns, guess, listed, match_columns, plain
from lightning_rl.datasets.container import Unreadable
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.times import TIME_NAMES


class Chosen(NamedTuple):
    """The columns that play a role, and those that may turn out to hold timestamps or the labels of totals."""

    used: frozenset[str]
    glanced: frozenset[str]

    def places(self, names: Sequence[str]) -> list[int]:
        """Return where both kinds stand among a table's names."""
        return [place for place, name in enumerate(names) if name in self.used or name in self.glanced]


Choose = Callable[[Sequence[str]], Chosen]


class ColumnChoice:
    """The first names that it is shown settle the roles. Other tables may order and spell them differently.

    Attributes:
        roles: The first table's names for the columns of each role.
    """

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self.roles: Roles = {}
        self._passed_over: dict[str, None] = {}
        self._chosen: dict[tuple[str, ...], Chosen] = {}
        self._own: dict[tuple[str, ...], Roles] = {}

    def choose(self, names: Sequence[str]) -> Chosen:
        """Return those of a table's columns that are to be built."""
        names = tuple(names)
        if names not in self._chosen:
            settled = bool(self.roles)
            if not settled:
                self.roles = table_roles(names, self._options)
            used = frozenset(name for each in self.own_roles(names).values() for name in each if name)
            passed_over = [name for name in names if name and name not in used and name not in self._passed_over]
            if settled and not self._options.earlier:
                self._refuse_new_markers(passed_over)
            self._passed_over |= dict.fromkeys(passed_over)
            times = [name for name in names if plain(name) in TIME_NAMES and "step" not in self.roles]
            self._chosen = {names: Chosen(used, frozenset([*names[:1], *times]) - used)}
        return self._chosen[names]

    def _refuse_new_markers(self, names: list[str]) -> None:
        """Refuse ids, flags or masks that the first rows lacked. Leaving them out would change what the others mean."""
        for role in ("episode", *FLAGS, "action_mask"):
            if role not in self.roles and role not in (self._options.columns or {}) and (found := guess(role, names)):
                raise Unreadable(
                    f"it has {listed(found)}, which the first rows that were read lack. Give it to every row, or leave "
                    f"it out with columns: {{{role}: []}}"
                )

    def own_roles(self, names: Sequence[str]) -> Roles:
        """Return a table's own names for the columns of each role. One that it lacks or has twice is ""."""
        names = tuple(names)
        if names not in self._own:
            counts = Counter(names)
            spellings = {plain(name): name for name in names}

            def own(first: str) -> str:
                name = first if first in counts else spellings.get(plain(first), "")
                return name if counts[name] == 1 else ""

            self._own = {names: {role: list(map(own, firsts)) for role, firsts in self.roles.items()}}
        return self._own[names]

    def take_as_step(self, name: str) -> None:
        """Give a column of timestamps that was only glanced at its role."""
        self.roles = self.roles | {"step": [name]}
        self._passed_over.pop(name)
        self._chosen.clear()
        self._own.clear()

    @property
    def unused(self) -> list[str]:
        """The names that play no role."""
        return list(self._passed_over)


def table_roles(names: Sequence[str], options: ReadOptions, place: str = "the header") -> Roles:
    """Return the columns that are read, by their roles. `place` says where the names stand, for a message."""
    given = options.with_columns(format_columns(names, options.earlier)).columns
    roles = match_columns(filter(None, names), given, "column", options.earlier)
    counts = Counter(names)
    following = roles.get("next_observations", ())
    if len(following) != len(roles["observations"]) or any(counts[name] > 1 for name in following):
        roles.pop("next_observations", None)
    if "next_observations" not in roles or len(roles.get("next_action_mask", ())) != len(roles.get("action_mask", ())):
        roles.pop("next_action_mask", None)
    if repeated := [name for used in roles.values() for name in used if counts[name] > 1]:
        raise Unreadable(f"{place}: more than one column is called {listed(repeated)}")
    return roles
