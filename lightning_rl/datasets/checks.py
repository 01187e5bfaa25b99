"""A log is checked against itself. Where its values contradict the reading, it is read otherwise or refused."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from lightning_rl.datasets.columns import listed, marked_twins
from lightning_rl.datasets.container import MASK, Ending, Rules, Trajectories, Unreadable
from lightning_rl.datasets.masks import with_masks_delayed, with_next_masks, without_masks
from lightning_rl.datasets.missing import settle_missing, without_incomplete_jumps
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import block_rows, row_hashes

# What is added to a name for the next step, as in obs2, s_, s' and obs_tp1.
_MARKS = ("2", "_2", "_", "'", "\N{RIGHT SINGLE QUOTATION MARK}", "\N{PRIME}", "p1", "prime", "_prime", "_new")
_SAMPLED = 512
_PROBES = 16
_PROBED = 8  # The rows of one probe.
# The share of rows that must agree. The others may be ends of episodes that the log does not flag.
_AGREEING = 0.7
_LEAST_CHANCE = 1e-6
_FEW_RECURRING = 0.02


# Two observations are one if they differ by less than this share of the usual range, as they do after rounding.
_ROUNDING = 2e-3
# Rows are in no order if more than this share of them does not lead to the row below.
_MOST_BREAKS = 0.1


def read_checked(read: Callable[[ReadOptions], Trajectories], options: ReadOptions) -> Trajectories:
    """Return what `read` gives, with all that the reading assumed put to the test."""
    if options.rules < Rules.CURRENT:
        data = read(options.with_columns({"action_mask": [], "next_action_mask": []}))
        return settle_missing(replace(without_incomplete_jumps(data), rules=options.rules), options)
    given = options.columns or {}
    no_masks = "action_mask" in given and not given["action_mask"]
    only_next_masks = no_masks and bool(given.get("next_action_mask"))
    if only_next_masks:
        options = replace(options, columns={**given, "action_mask": given["next_action_mask"], "next_action_mask": []})
    data = read(options)
    columns = find_next_columns(data, options)
    if columns:
        data = _read_again(read, options, columns)
    data = _cut_at_breaks(data, options)
    if only_next_masks:
        data = with_masks_delayed(data)
    elif no_masks:
        data = without_masks(data)
    data = with_next_masks(without_incomplete_jumps(data))
    return settle_missing(replace(data, rules=options.rules, ends_settled=options.episodes_end is not None), options)


def _read_again(
    read: Callable[[ReadOptions], Trajectories], options: ReadOptions, columns: dict[str, list[str]]
) -> Trajectories:
    cause = "some of its inputs are others one step later"
    try:
        data = read(replace(options, columns={**(options.columns or {}), **columns}))
    except Unreadable:  # An iterator, for one, is used up.
        raise Unreadable(f"{cause}. Give columns: {columns}") from None
    return replace(data, notes=[*data.notes, f"As {cause}, it is read with columns: {columns}."])


def _cut_at_breaks(data: Trajectories, options: ReadOptions) -> Trajectories:
    """End an episode wherever the row below is not its next step."""
    unjoined, unknown = _unjoined_rows(data)
    shuffled = len(unjoined) > max(_MOST_BREAKS * (data.steps - data.episodes), 1)
    others = np.setdiff1d(unjoined, data.gap_rows)
    notes = []
    if shuffled:
        if options.episode_steps or options.episodes_end:
            raise Unreadable(
                "its rows do not follow each other, so episode_steps and episodes_end cannot say where episodes end. "
                "Leave them out, or give episode_steps=1 if each row is a whole episode"
            )
        # Lengths mean nothing here, so they cannot show a time limit.
        done = data.known_endings == Ending.DONE
        data = replace(data, endings=np.where(done, np.int8(Ending.TERMINAL), data.known_endings), shuffled=True)
        data = replace(data, last_unfinished=False)
        unjoined = np.union1d(unjoined, unknown)
        notes.append(
            f"{len(unjoined)} rows do not lead to the observation of the row below, so the log is read as single "
            "transitions. Its lengths and returns are not those of episodes."
        )
    elif len(others):
        notes.append(
            f"Episodes are cut where the next observation is not that of the row below, which happens {len(others)} "
            f"times, first at {data.locate(others[0])}."
        )
    if options.episodes_end:
        endings = np.full(data.episodes, Ending.TERMINAL, np.int8)
        if data.last_unfinished and data.lengths[-1] < data.lengths.max():
            endings[-1] = Ending.CUT
        data = replace(data, endings=endings)
    breaks = np.setdiff1d(np.union1d(unjoined, data.gap_rows), data.last_rows)
    if len(breaks):
        data = data.cut_after(breaks)
    return replace(
        data,
        gap_rows=breaks[:0],
        breaks=data.breaks + len(breaks),
        break_rows=np.union1d(data.break_rows, breaks),
        notes=data.notes + notes,
    )


def _unjoined_rows(data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows within episodes whose next observation is not in the row below, and those that lack one."""
    places = np.flatnonzero(~data.is_last(data.jump_rows))
    rows = data.jump_rows[places]
    differs = np.zeros(len(rows), bool)
    unknown = np.zeros(len(rows), bool)
    if not len(rows):
        return rows, rows
    for path in data.jump_observations.keys() - {MASK}:
        size = block_rows(data.observations[path])
        tolerance = np.fmin(_ROUNDING * _usual_range(data.observations[path]), 0.5)
        for start in range(0, len(rows), size):
            block = slice(start, start + size)
            below = data.observations[path][rows[block] + 1].astype(np.float64)
            logged = data.jump_observations[path][places[block]]
            with np.errstate(invalid="ignore"):
                differs[block] |= (np.abs(logged - below) > tolerance).reshape(len(below), -1).any(axis=1)
            unknown[block] |= np.isnan(logged).reshape(len(below), -1).any(axis=1)
    return rows[differs], rows[unknown]


def _usual_range(array: np.ndarray) -> np.ndarray:
    """Return the range of each element's different values, without the outer tenths, where a -9999 would lie."""
    count = min(len(array), _SAMPLED, max(block_rows(array), 16))
    rows = np.random.default_rng(0).choice(len(array), count, replace=False)
    values = np.sort(array[rows].astype(np.float64), axis=0)
    is_new = np.isfinite(values)
    is_new[1:] &= values[1:] != values[:-1]
    ranks = is_new.cumsum(axis=0)
    outer = (ranks[-1] + 6) // 10  # At least one from four values on.
    low = np.take_along_axis(values, (ranks > outer).argmax(axis=0)[None], axis=0)
    high = np.take_along_axis(values, (ranks >= ranks[-1] - outer).argmax(axis=0)[None], axis=0)
    return (high - low)[0]


def find_next_columns(data: Trajectories, options: ReadOptions) -> dict[str, list[str]]:
    """Return the columns to read where names and values agree that some are of the next step. Refuse a doubt."""
    found: dict[str, list[str]] = {}
    for role in ("observations", "actions"):
        names = data.names_of(role)
        if role in (options.columns or {}) or len(names) < 2 or not set(names) <= data.widths.keys():
            continue
        columns = _Columns(data, role, names)
        pairs = columns.marked_pairs()
        if pairs:
            now = list(pairs)
            later = list(pairs.values())
            if [data.widths[name] for name in now] != [data.widths[name] for name in later]:
                raise _doubt(role, now, later, "may be")
            if columns.follow(now, later) or columns.recur(now, later) > _AGREEING:
                found[role] = now
                if role == "observations":
                    found["next_observations"] = later
            elif not columns.are_unrelated(now, later):
                raise _doubt(role, now, later, "may be")
        # Beside logged next observations, a column that lags behind another is history that the policy saw.
        if role == "observations" and role not in found and not len(data.jump_rows):
            for now, later in columns.lagging():
                raise _doubt(role, now, later, "is")
    return found


def _doubt(role: str, now: list[str], later: list[str], verb: str) -> Unreadable:
    following = ", next_observations: [NAMES]" if role == "observations" else ""
    return Unreadable(
        f"{listed(later)} {verb} {listed(now)} one step later. Say which are the {role} of a step with "
        f"columns: {{{role}: [NAMES]{following}}}. List both under {role} if both belong to one step"
    )


class _Columns:
    """The named columns of the observations or the actions, compared at a sample of the rows."""

    def __init__(self, data: Trajectories, role: str, names: tuple[str, ...]) -> None:
        self.names = names
        self.widths = [data.widths[name] for name in names]
        self.values = (data.observations[()] if role == "observations" else data.actions).reshape(data.steps, -1)
        self.places = dict(zip(names, np.split(np.arange(sum(self.widths)), np.cumsum(self.widths)[:-1]), strict=True))
        self.sample = np.random.default_rng(0).choice(data.steps, min(data.steps, _SAMPLED), replace=False)
        inside = self.sample[~data.is_last(self.sample)]
        self.rows = self.values[inside]
        self.below = self.values[inside + 1]

    def _elements(self, names: list[str]) -> np.ndarray:
        return np.concatenate([self.places[name] for name in names])

    def marked_pairs(self) -> dict[str, str]:
        """Return each name's marked twin, if one mark puts all the names into pairs."""
        half = len(self.names) // 2
        twins = marked_twins(self.names[:half], self.names[half:])
        if 2 * len(twins) == len(self.names):
            return dict(zip(self.names, twins, strict=False))
        for mark in _MARKS:
            pairs = {}
            for name in self.names:
                for match in re.finditer(re.escape(mark), name):
                    bare = name[: match.start()] + name[match.end() :]
                    if bare in self.places and len(self.places[bare]) == len(self.places[name]):
                        pairs[bare] = name
            if 2 * len(pairs) == len(self.names) == len({*pairs, *pairs.values()}):
                return {name: pairs[name] for name in self.names if name in pairs}
        return {}

    def follow(self, now: list[str], later: list[str], by_values_alone: bool = False) -> bool:
        """Whether `later` holds what `now` does in the row below, also at the rows where that changes."""
        below = row_hashes(self.below[:, self._elements(now)])
        agrees = row_hashes(self.rows[:, self._elements(later)]) == below
        changes = row_hashes(self.rows[:, self._elements(now)]) != below
        if not changes.any() or min(agrees.mean(), agrees[changes].mean()) < _AGREEING:
            return False
        shares = np.unique(below, return_counts=True)[1] / len(below)
        chance = np.square(shares).sum() ** agrees[changes].sum()
        # The flags of a one-hot code follow each other too.
        return not by_values_alone or bool(len(shares) > 2 and chance < _LEAST_CHANCE)

    def _occurrences(self, now: list[str], later: list[str]) -> np.ndarray:
        """Count, for each sampled row, the other rows of the log at which `now` holds what `later` does there."""
        every = row_hashes(self.values, elements=self._elements(now))
        wanted = row_hashes(self.values[self.sample], elements=self._elements(later))
        ranked = np.sort(every)
        counts = np.searchsorted(ranked, wanted, "right") - np.searchsorted(ranked, wanted)
        return counts - (every[self.sample] == wanted)

    def recur(self, now: list[str], later: list[str]) -> float:
        """Return the share of `later` that `now` holds in just one row, as it does in a log that was shuffled."""
        values = self.values[self.sample][:, self._elements(later)]
        if not (values % 1 > 0).any():  # Counters do that too.
            return 0.0
        return float((self._occurrences(now, later) == 1).mean())

    def are_unrelated(self, now: list[str], later: list[str]) -> bool:
        """Whether a 2 in the names only numbers a second quantity: steps follow each other, and no value recurs."""
        numbered = later[0].count("2") > now[0].count("2")
        in_episodes = 2 * len(self.rows) >= len(self.sample)
        if not (numbered and in_episodes) or (self._occurrences(now, later) > 0).mean() >= 1 - _AGREEING:
            return False
        return not self._may_be_a_sample(now, later)

    def _may_be_a_sample(self, now: list[str], later: list[str]) -> bool:
        """Whether the rows look like transitions drawn from a larger log, few of which find their next step here."""
        seen, twin = (self.rows[:, self._elements(names)].astype(np.float64) for names in (now, later))
        below = self.below[:, self._elements(now)]
        spread = seen.std(axis=0)
        varies = spread > 0
        if not varies.any():
            return False

        def is_near(others: np.ndarray) -> bool:
            distances = np.sqrt(np.square(others - seen).mean(axis=0))
            return bool(np.median(distances[varies] / spread[varies]) < 1)  # Unrelated rows are 1.4 spreads apart.

        in_order = is_near(below)
        return not in_order and (is_near(twin) or self.recur(now, later) > _FEW_RECURRING)

    def lagging(self) -> Iterator[tuple[list[str], list[str]]]:
        """Yield names whose values alone show that the second ones hold the first one step later."""
        half = len(self.names) // 2
        first = list(self.names[:half])
        second = list(self.names[half:])
        if self.widths[:half] == self.widths[half:] and self.recur(first, second) > _AGREEING:
            yield first, second
        # Looking columns up by a few of their rows takes linear time, which comparing all pairs would not.
        tried = set()
        for start in range(0, min(len(self.rows), _PROBED * _PROBES), _PROBED):
            rows, below = (x[start : start + _PROBED].T.copy() for x in (self.rows, self.below))
            by_next_values = {below[place].tobytes(): name for name, place in self.places.items()}
            for name, place in self.places.items():
                other = by_next_values.get(rows[place].tobytes(), name)
                if other != name and name not in tried and (rows[place] != below[place]).any():
                    tried.add(name)
                    if self.follow([other], [name], by_values_alone=True):
                        yield [other], [name]
