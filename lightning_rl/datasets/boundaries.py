"""How the rows of a log form episodes, and how each of those ended."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np

from lightning_rl.datasets.columns import END_FLAGS, Roles, id_columns
from lightning_rl.datasets.container import (
    MASK,
    Ending,
    Parts,
    Rules,
    Trajectories,
    Unreadable,
    lengths_of,
    no_rows,
    part_labels,
)
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import BLOCK_ELEMENTS, Growing, blocks, by_blocks, take

NO_MARKERS = (
    "nothing says where episodes end. Name the ids, the end flags or the timestamps with columns: {episode: NAME}, "
    "{dones: NAME} or {step: NAME}, or set episode_steps"
)
_GAP = 1.5  # In usual intervals.
_SAMPLED_INTERVALS = 2**20
_MOST_SINGLE = 0.1  # The share of unflagged resets that may come one step after another.


@dataclass(frozen=True)
class Markers:
    """The columns that say where a row belongs.

    Attributes:
        flags: Each kind of flag that the log has, by its role.
        ids: For each row, an index into `names` and `groups`.
        whole: Whether an id is an episode's. Otherwise it is a file's or a group's, and may cover many.
        timed: Whether `steps` are seconds since 1970.
        shared: For each of `names`, a number that it shares with those that differ from it only in their file.
    """

    flags: dict[str, np.ndarray]
    steps: np.ndarray | None = None
    ids: np.ndarray | None = None
    names: Sequence[object] = ()
    groups: Sequence[str] | None = None
    whole: bool = False
    timed: bool = False
    shared: np.ndarray | None = None

    @property
    def ends(self) -> np.ndarray | None:
        """Where any end flag is set."""
        present = [self.flags[role] for role in END_FLAGS if role in self.flags]
        return np.logical_or.reduce(present) if present else None

    @property
    def are_lacking(self) -> bool:
        """Whether there are no flags, step numbers or ids of episodes."""
        return not (self.flags or self.whole or self.steps is not None)

    @property
    def steps_give_order(self) -> bool:
        """Whether the rows of an id can be sorted by their steps, which do not start again within it."""
        return self.steps is not None and (self.whole or self.timed)

    def at(self, rows: np.ndarray) -> "Markers":
        """Return those of some rows."""
        flags = {role: values[rows] for role, values in self.flags.items()}
        steps = None if self.steps is None else take(self.steps, rows)
        ids = None if self.ids is None else take(self.ids, rows)
        return replace(self, flags=flags, steps=steps, ids=ids)

    def show(self, step: float) -> str:
        """Write a step number or a time for a message."""
        if self.timed and 1e8 < step < 1e10:
            return f"the time {datetime.fromtimestamp(step, UTC):%Y-%m-%d %H:%M:%S}"
        return f"step {step:.15g}"


def form_episodes(steps: Trajectories, following: Parts | None, markers: Markers, options: ReadOptions) -> Trajectories:
    """Divide steps, which come as one episode in the order of the source, into their episodes.

    Args:
        following: The next observations, if the source has them.
    """
    if markers.are_lacking and markers.ids is None and following is None and options.episode_steps is None:
        raise Unreadable(NO_MARKERS)
    notes: list[str] = []
    checked = options.rules == Rules.CURRENT
    if markers.timed and markers.ids is None:
        markers = replace(markers, ids=np.broadcast_to(0, steps.steps), names=[0])
    order = _order(markers)
    if order is not None:
        by = "episode and step" if markers.steps_give_order else "episode"
        notes.append(f"The rows were out of order, and are sorted by {by}.")
        steps = steps.at(order)
        markers = markers.at(order)
        if following is not None:
            following = {path: take(part, order) for path, part in following.items()}

    unjoined = None if following is None else jumps(steps.observations, following)
    id_ends = np.ones(steps.steps, bool)
    id_ends[:-1] = markers.ids is not None and markers.ids[1:] != markers.ids[:-1]
    if checked:
        id_ends[:-1] &= ~_goes_on(markers, unjoined)
    last = _last_rows(markers, id_ends, options)
    # In rows that had to be sorted, a flag within an id may as well show that two episodes share the id.
    may_share_ids = order is not None and following is None
    if checked and markers.whole and not may_share_ids:
        last |= ends_within(markers.flags, last, unjoined, steps.rewards)
    gaps_end = markers.timed or options.max_gap is not None  # Other gaps only break episodes.
    gap_rows = no_rows()
    if markers.steps is not None and (checked or gaps_end):
        gap_rows = find_gaps(markers, markers.steps, last, options, notes)
    if gaps_end:
        last[gap_rows] = True
    only_terminals = markers.flags.keys() == {"terminals"} and not markers.whole and markers.steps is None
    if markers.are_lacking or only_terminals:
        last |= _resets(unjoined, markers, options, notes)

    data = replace(steps, lengths=lengths_of(last), notes=notes, gap_rows=gap_rows)
    data = options.cut(_labelled(data, markers, may_share_ids))
    flags = {role: values[data.last_rows] for role, values in markers.flags.items() if role in END_FLAGS}
    data = replace(data, endings=endings_of(flags, data.episodes))
    if checked:
        data = with_time_limits(data, _true_lengths(data, markers, unjoined), options)
    if following is None:
        return data
    jump_rows, jump_observations = kept_apart(data.observations, following, data.lengths)
    return replace(data, jump_rows=jump_rows, jump_observations=jump_observations)


def _true_lengths(data: Trajectories, markers: Markers, unjoined: np.ndarray | None) -> np.ndarray:
    """Return how many steps each episode took, where its step numbers or its id show more than its rows."""
    if "dones" not in markers.flags:
        return data.lengths
    if markers.steps is not None and not markers.timed:
        return lengths_by_numbers(data, markers.steps)
    shuffled = unjoined is not None and unjoined.mean() > 0.5
    if shuffled and markers.whole and markers.ids is not None:
        dones_of_id = np.bincount(markers.ids, markers.flags["dones"])
        if dones_of_id.max() == 1:
            return np.bincount(markers.ids)[markers.ids[data.last_rows]]
    return data.lengths


def lengths_by_numbers(data: Trajectories, numbers: np.ndarray) -> np.ndarray:
    """Return each episode's length with the rows that its step numbers skip."""
    rows = np.arange(min(data.steps, _SAMPLED_INTERVALS))
    rows = rows[~data.is_last(rows)]
    intervals = numbers[rows + 1] - numbers[rows]
    is_count = len(rows) and intervals.min() >= 1 and not (intervals % intervals.min()).any()
    if not is_count:
        return data.lengths
    firsts = numbers[data.starts].astype(np.float64)
    if (firsts == firsts.min()).mean() > 0.5:  # The count starts afresh, so a later start has lost rows.
        firsts[:] = firsts.min()
    return np.round((numbers[data.last_rows] - firsts) / intervals.min()).astype(np.int64) + 1


def with_time_limits(data: Trajectories, true_lengths: np.ndarray, options: ReadOptions) -> Trajectories:
    """Settle which `done` is a time limit, where the rows of an episode do not show how long it was."""
    done = data.known_endings == Ending.DONE
    if not done.any() or np.array_equal(true_lengths, data.lengths):
        return data
    limit = options.episode_steps or true_lengths.max()
    at_limit = (true_lengths == limit) | (data.lengths == limit)
    if not options.episode_steps and (at_limit & done).sum() < 2:
        return data
    endings = data.known_endings.copy()
    endings[done] = np.where(at_limit[done], Ending.CUT, Ending.TERMINAL)
    note = (
        f"A done after {limit} steps, counting those that are missing or elsewhere, is taken to be a time limit. "
        "If it is a terminal state, name the flag with columns: {terminals: NAME}."
    )
    return replace(data, endings=endings, notes=[*data.notes, note])


def _order(markers: Markers) -> np.ndarray | None:
    """Return the order that gathers each id's rows and sorts them by step, or None if they are in it."""
    ids = markers.ids
    steps = markers.steps
    if ids is None:
        return None
    interleaved = (ids[1:] < ids[:-1]).any()
    if steps is None or not markers.steps_give_order:
        return np.argsort(ids, kind="stable") if interleaved else None
    if interleaved or ((steps[1:] < steps[:-1]) & _same(ids)).any():
        return np.lexsort((steps, ids))
    return None


def _same(values: np.ndarray) -> np.ndarray:
    return values[1:] == values[:-1]


def _labelled(data: Trajectories, markers: Markers, may_share_ids: bool) -> Trajectories:
    """Give the episodes their names and groups, and note whether the last is unfinished."""
    if markers.ids is not None:
        ids = markers.ids[data.last_rows]
        data = replace(data, labels=part_labels(markers.names, np.bincount(ids, minlength=len(markers.names))))
        if markers.groups is not None:
            data = replace(data, groups=[markers.groups[each] for each in ids.tolist()])
    ends = markers.ends
    if ends is None:
        return data
    if may_share_ids:
        inside = np.setdiff1d(np.flatnonzero(ends), data.last_rows)
        if len(inside):
            label = (data.labels or ())[int(data.episode_of(inside[0]))]
            raise Unreadable(f"episode {label}: rows follow its end flag, so two episodes share that id")
    ends_are_flagged = markers.ids is None or ends.any() or "timeouts" in markers.flags
    return replace(data, last_unfinished=bool(ends_are_flagged and not ends[-1]))


def _goes_on(markers: Markers, unjoined: np.ndarray | None) -> np.ndarray | np.bool_:
    """Flag the rows whose episode goes on in the next file, if they end one: no flag is set, and the next row joins."""
    ends = markers.ends
    if ends is None or markers.ids is None or markers.shared is None or markers.timed:
        return np.False_
    if not (ends.any() and markers.flags.keys() & {"timeouts", "dones"}):  # An end may then have no flag.
        return np.False_
    open_ended = ~ends[:-1] & _same(markers.shared[markers.ids])
    if unjoined is not None:
        return open_ended & ~unjoined[:-1]
    if markers.steps is not None:
        return open_ended & (np.diff(markers.steps) == 1)
    return np.False_


def _last_rows(markers: Markers, id_ends: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Flag the last row of each episode, given the last row of each id."""
    last = id_ends.copy()
    steps = markers.steps
    # Ids that outlast the time limit name something that holds many episodes, such as a site.
    limit = options.episode_steps
    outlast = limit is not None and options.rules > Rules.FORMAT_1 and lengths_of(last).max() > limit
    if not markers.whole or markers.timed or outlast:
        ends = markers.ends
        if ends is not None:
            last |= ends
        if "episode_starts" in markers.flags:
            last[:-1] |= markers.flags["episode_starts"][1:]
    if steps is None:
        return last
    if markers.ids is None or not markers.steps_give_order:
        last[:-1] |= _restarts(markers, steps, last)
        return last
    repeated = _same(steps) & ~id_ends[:-1]
    if repeated.any():
        row = repeated.argmax()
        cause = f"episode {markers.names[markers.ids[row]]}: {markers.show(steps[row])} occurs twice"
        if not markers.whole:
            cause += ". If the rows are of several sites, name them with columns: {episode: NAME}"
        raise Unreadable(cause)
    return last


def _restarts(markers: Markers, steps: np.ndarray, last: np.ndarray) -> np.ndarray:
    falls = steps[1:] <= steps[:-1]
    unexplained = falls & ~last[:-1] & (steps[1:] > max(steps.min(), 1))
    if unexplained.any():
        row = int(unexplained.argmax()) + 1
        episode = np.count_nonzero(last[:row]) if markers.ids is None else markers.names[markers.ids[row]]
        raise Unreadable(
            f"episode {episode}: {markers.show(steps[row])} follows {markers.show(steps[row - 1])}. "
            "Sort the rows, add episode ids, or ignore the step numbers with columns: {step: []}"
        )
    return falls


def find_gaps(
    markers: Markers, steps: np.ndarray, last: np.ndarray, options: ReadOptions, notes: list[str]
) -> np.ndarray:
    """Return the rows within episodes after which the step numbers or the times skip some."""
    sample = np.arange(0, len(steps) - 1, len(steps) // _SAMPLED_INTERVALS + 1)
    sample = sample[~last[sample]]
    if not len(sample):
        return sample[:0]
    intervals = steps[sample + 1] - steps[sample]
    # A count shows its stride even where most of its steps are missing.
    counted = not markers.timed and not (intervals % 1).any()
    usual = np.quantile(intervals, 0.1 if counted else 0.5, method="lower")
    longest = _GAP * usual if options.max_gap is None else options.longest_gap
    gaps = np.flatnonzero(by_blocks(lambda before, after: after - before > longest, steps[:-1], steps[1:]) & ~last[:-1])
    if len(gaps):
        place = markers.show(steps[gaps[0]])
        size = timedelta(seconds=float(longest)) if place.startswith("the time") else f"{longest:g}"
        notes.append(
            f"Episodes end at gaps of more than {size}, of which there are {len(gaps)}. The first follows {place}. "
            "max_gap sets that limit."
        )
    return gaps


def _resets(unjoined: np.ndarray | None, markers: Markers, options: ReadOptions, notes: list[str]) -> np.ndarray | bool:
    """Find the resets of a log that flags no time limits: rows whose next observation is not the next row's."""
    if unjoined is not None:
        if options.rules == Rules.CURRENT:  # Time limits do not come a step apart, as the breaks in a shuffled log do.
            unflagged = unjoined if markers.ends is None else unjoined & ~markers.ends
            are_resets = (unflagged[1:] & unflagged[:-1]).sum() <= max(_MOST_SINGLE * unflagged.sum(), 1)
            if not are_resets:
                return False
        elif markers.flags:
            are_resets = unjoined.mean() < 0.5
        else:
            are_resets = options.rules == Rules.FORMAT_2 and (unjoined.mean() < 0.5 or not options.episode_steps)
        if are_resets:
            where = "end where the next observation is not the next row"
            if markers.flags:
                notes.append(f"There are no timeouts, so episodes also {where}.")
            else:
                notes.append(f"There are no end flags, so episodes {where}.")
            return unjoined
    if markers.flags and options.episode_steps is None and not options.one_of_many:
        notes.append(
            "There are no timeouts: episodes that reached a time limit run together. If so, set episode_steps."
        )
    return False


def endings_of(flags: Mapping[str, np.ndarray], episodes: int) -> np.ndarray:
    """Return each episode's `Ending`, from the flags that the log has for its last step, by their roles."""
    endings = np.full(episodes, Ending.CUT if flags else Ending.UNKNOWN, np.int8)
    if "dones" in flags and "terminals" not in flags:
        endings[flags["dones"]] = Ending.TERMINAL if "timeouts" in flags else Ending.DONE
    if "timeouts" in flags:
        endings[flags["timeouts"]] = Ending.CUT
    if "terminals" in flags:
        endings[flags["terminals"]] = Ending.TERMINAL
    return endings


def ends_within(
    flags: Mapping[str, np.ndarray], last: np.ndarray, unjoined: np.ndarray | None, rewards: np.ndarray | None
) -> np.ndarray:
    """Flag the rows at which an end flag is set, given each flag by its role and the `last` row of each recording.

    A flag that comes on and stays on to the last row marks one end, as it does in padding and after a robot's success.
    """
    ends = np.zeros(len(last), bool)
    for role in flags.keys() & END_FLAGS:
        ends |= flags[role]
    if not (ends & ~last).any():
        return ends
    first = np.roll(last, 1)
    held = ~first
    if unjoined is not None:
        held &= ~unjoined
    for role in flags.keys() & END_FLAGS:
        held &= ~flags[role] | np.roll(flags[role], -1)
        if role != "dones" and rewards is not None:  # One more row, which pays, is an episode of one step.
            held &= ~(flags[role] & ~np.roll(ends, 1) & np.roll(last & (rewards != 0), -1))
    recording = np.cumsum(first) - 1
    divided = np.bincount(recording, ends & ~last & ~held) > 0
    return ends & (last | divided[recording])


def jumps(observations: Parts, following: Parts) -> np.ndarray:
    """Flag the rows whose next observation is not the observation of the row below. The last row has none below."""
    found = np.zeros(len(next(iter(observations.values()))), bool)
    for path in following.keys() - {MASK}:
        pairs = zip(blocks(observations[path][1:]), blocks(following[path][:-1]), strict=True)
        for (start, after), (_, expected) in pairs:
            found[start : start + len(after)] |= ((after != expected) & ~np.isnan(after)).any(axis=1)
    return found


def kept_apart(observations: Parts, following: Parts, lengths: np.ndarray) -> tuple[np.ndarray, Parts]:
    """Return the rows that end an episode or jump, and their next observations. An unknown mask is all false."""
    keep = jumps(observations, following)
    keep[np.cumsum(lengths) - 1] = True
    rows = np.flatnonzero(keep)
    parts = {path: take(part, rows) for path, part in following.items()}
    if MASK in observations:
        parts.setdefault(MASK, np.zeros((len(rows), *observations[MASK].shape[1:]), bool))
    return rows, parts


class Ids:
    """Gives each row the number of its file, group and episode id, counting in the order of first appearance."""

    def __init__(self, roles: Roles) -> None:
        self._groups = len(roles.get("group", ()))
        self._whole = "episode" in roles
        self.columns = id_columns(roles)
        self._numbers: dict[tuple[str, tuple[object, ...]], int] = {}
        self._rows = Growing()

    def add(self, file: str, columns: Sequence[np.ndarray], rows: int) -> None:
        """Take in rows of a file, as the values of `self.columns`."""
        changes = np.zeros(rows, bool)
        changes[:1] = True
        for column in columns:
            changes[1:] |= column[1:] != column[:-1]
        starts = np.flatnonzero(changes)
        keys = zip(*(column[starts].tolist() for column in columns), strict=True) if columns else [()]
        numbers = [self._numbers.setdefault((file, key), len(self._numbers)) for key in keys]
        self._rows.add(np.repeat(np.array(numbers, np.int32), np.diff(starts, append=rows)))

    def mark(self, markers: Markers, notes: list[str], rows: np.ndarray | None = None) -> Markers:
        """Return the markers with these ids, or with none if there are no such columns and the file has no name.

        Args:
            rows: The rows that are kept, if not all.
        """
        ids = self._rows.finish()
        if rows is not None:
            ids = ids[rows]
        pieces = list(self._numbers)
        if not self.columns and not pieces[0][0]:
            return markers
        keys = list(dict.fromkeys(key for _, key in pieces))
        numbers = {key: number for number, key in enumerate(keys)}
        notes += similar_spellings(map(_label, keys), "ids", "episodes")
        names = [_label(key) for _, key in pieces]
        if (not self._whole and len({file for file, _ in pieces}) > 1) or not self.columns:
            names = [f"{name} of {file}" if key else file for name, (file, key) in zip(names, pieces, strict=True)]
        elif len(keys) < len(pieces):
            merged = np.array([numbers[key] for _, key in pieces], np.int32)
            if markers.timed or (markers.steps is not None and _counts_on(merged, ids, markers.steps)):
                ids = by_blocks(merged.take, ids)
                pieces = [("", key) for key in keys]
                names = list(map(_label, keys))
            else:
                names = [f"{name} of {file}" for name, (file, _) in zip(names, pieces, strict=True)]
                notes.append("Some ids occur in several files. They are separate episodes unless their rows go on.")
        groups = [str(_label(key[: self._groups])) for _, key in pieces] if self._groups else None
        shared = np.array([numbers[key] for _, key in pieces])
        return replace(markers, ids=ids, names=names, groups=groups, whole=self._whole, shared=shared)


def _label(key: tuple[object, ...]) -> object:
    values = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in key]
    values = [int(value) if isinstance(value, float) and value % 1 == 0 else value for value in values]
    return values[0] if len(values) == 1 else "/".join(map(str, values))


def _counts_on(merged: np.ndarray, ids: np.ndarray, steps: np.ndarray) -> bool:
    """Whether each id's step numbers, taken from all the files, follow each other with none twice and none left out."""
    size = merged.max() + 1
    low = np.full(size, np.inf)
    high = np.full(size, -np.inf)
    count = np.zeros(size)
    for start in range(0, len(ids), BLOCK_ELEMENTS):
        block = merged[ids[start : start + BLOCK_ELEMENTS]]
        numbers = steps[start : start + BLOCK_ELEMENTS]
        np.minimum.at(low, block, numbers)
        np.maximum.at(high, block, numbers)
        count += np.bincount(block, minlength=size)
    return bool((count == high - low + 1)[np.bincount(merged) > 1].all())


def similar_spellings(labels: Iterable[object], noun: str, kind: str) -> list[str]:
    """Warn of labels that differ only in letter case, spacing, punctuation or the way that a number is written."""
    first_spelling: dict[tuple[object, ...], str] = {}
    for label in labels:
        label = label.decode(errors="replace") if isinstance(label, bytes) else label
        if isinstance(label, str):
            tokens = re.findall(r"^-|\d+(?:\.\d+)?|[^\W\d_]+", unicodedata.normalize("NFKC", label).casefold())
            key = tuple(Decimal(token) if token[0].isdecimal() else token for token in tokens)
            other = first_spelling.setdefault(key, label)
            if other != label:
                return [
                    f"The {noun} {other!r} and {label!r} are read as two {kind}. If they are one, spell them alike."
                ]
    return []
