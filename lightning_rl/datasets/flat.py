"""Logs with one row per step, where ids or flags say how the rows form episodes."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal

import numpy as np

from lightning_rl.datasets.arrays import as_column, as_parts, as_vectors, declared_size
from lightning_rl.datasets.columns import END_FLAGS, FLAGS, Roles, joined_names, match_columns, needs_next_observations
from lightning_rl.datasets.container import Parts, Trajectories, Unreadable, part_labels, part_name
from lightning_rl.datasets.endings import endings_of, jumps, kept_apart, logged_next
from lightning_rl.datasets.options import ReadOptions

MARKERS = (*FLAGS, "episode", "step")


def from_flat(source: Mapping[str, object], options: ReadOptions, roles: Roles | None = None) -> Trajectories:
    """Read named arrays of equal length. Those with no role are never loaded."""
    roles = roles or match_columns(filter(lambda key: isinstance(key, str), source), options.columns, "key")
    if not any(role in roles for role in MARKERS) and options.episode_steps is None:
        raise Unreadable(
            "nothing says where episodes end. Name the ids or the end flags with columns: {episode: NAME} or "
            "{dones: NAME}, or set episode_steps"
        )
    counted = [name for role, names in roles.items() if role != "next_observations" for name in names]
    options.check_size(sum(declared_size(source[name]) for name in counted))

    observations = as_parts(source, roles["observations"])
    actions = as_vectors(source, roles["actions"])
    columns = {
        name: _labels(source[name]) if role in ("episode", "step") else as_column(source[name], repr(name))
        for role in ("rewards", *MARKERS)
        for name in roles.get(role, ())
    }
    ends = _flags(columns, [name for role in END_FLAGS for name in roles.get(role, ())])
    starts = _flags(columns, roles.get("episode_starts", []))
    parts = {part_name(path): part for path, part in observations.items()}
    _check_lengths(parts | {repr(name): column for name, column in columns.items()}, len(actions), ends)
    rewards, ids, steps = (
        columns[roles[role][0]] if role in roles else None for role in ("rewards", "episode", "step")
    )

    if steps is not None and steps.dtype.kind not in "iuf":
        raise Unreadable(f"{roles['step'][0]!r} holds no step numbers. Ignore it with columns: {{step: []}}")

    following = logged_next(source, roles, observations)
    notes: list[str] = []
    order, labels, unfinished = None, None, False
    if ids is not None:
        order, lengths, labels = _group(ids, steps, notes)
        if order is not None:
            observations = {path: part[order] for path, part in observations.items()}
            following = following and {path: part[order] for path, part in following.items()}
            actions, rewards = actions[order], None if rewards is None else rewards[order]
            ends, starts = (None if flags is None else flags[order] for flags in (ends, starts))
        if options.episode_steps is not None and lengths.max() > options.episode_steps and not options.as_released:
            # The ids name something that holds many episodes, such as a site, so the flags count too.
            last = _last_rows(len(actions), ends, starts, None)
            last[np.cumsum(lengths) - 1] = True
            labels = part_labels(labels, np.add.reduceat(last, np.cumsum(lengths) - lengths, dtype=int))
            lengths = _lengths(last)
        if ends is not None:
            unfinished = _compare_flags(ends, lengths, labels, order is not None, notes)
    else:
        last = _last_rows(len(actions), ends, starts, steps)
        if needs_next_observations(roles):
            last |= _hidden_timeouts(observations, following, options, notes)
        lengths, unfinished = _lengths(last), ends is not None and not last[-1]
    data = Trajectories(
        observations,
        actions,
        None if rewards is None else rewards.astype(np.float32, copy=False),
        lengths,
        labels=labels,
        notes=notes,
        last_unfinished=unfinished,
        observation_names=joined_names(roles["observations"]),
        action_names=joined_names(roles["actions"]),
    )
    data = options.cut(data)
    last = data.last_rows if order is None else order[data.last_rows]
    flags = {role: found[last] for role in END_FLAGS if (found := _flags(columns, roles.get(role, []))) is not None}
    data = replace(data, endings=endings_of(flags, data.episodes))
    if following is None:
        return data
    jump_rows, jump_observations = kept_apart(observations, following, data.lengths)
    return replace(data, jump_rows=jump_rows, jump_observations=jump_observations)


def _labels(value: object) -> np.ndarray:
    """Load ids or step numbers at full precision. They may be text."""
    array = np.asarray(value).reshape(-1)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise Unreadable(f"row {np.isfinite(array).argmin()} has no episode id or step number")
    return np.frompyfunc(str, 1, 1)(array) if array.dtype == object else array


def _flags(columns: Mapping[str, np.ndarray], names: list[str]) -> np.ndarray | None:
    """Return where any of the named flags is set, or None if there are none."""
    for name in names:
        wrong = np.flatnonzero((columns[name] != 0) & (columns[name] != 1))
        if len(wrong):
            episode = np.count_nonzero(columns[name][: wrong[0]])
            raise Unreadable(f"episode {episode}, row {wrong[0]}: {name!r} is {columns[name][wrong[0]]}, not 0 or 1")
    if not names:
        return None
    rows = min(len(columns[name]) for name in names)
    return np.logical_or.reduce([columns[name][:rows] != 0 for name in names])


def _check_lengths(arrays: Mapping[str, np.ndarray], rows: int, ends: np.ndarray | None) -> None:
    for name, array in arrays.items():
        if len(array) != rows:
            where = "" if ends is None else f"episode {np.count_nonzero(ends[: max(min(len(array), rows), 1) - 1])}: "
            raise Unreadable(f"{where}{name} has {len(array)} rows, but the actions have {rows}")
    if rows == 0:
        raise Unreadable("it holds no steps")


def _last_rows(rows: int, ends: np.ndarray | None, starts: np.ndarray | None, steps: np.ndarray | None) -> np.ndarray:
    last = np.zeros(rows, bool) if ends is None else ends.copy()
    if starts is not None:
        last[:-1] |= starts[1:]
    if steps is not None:
        falls = steps[1:] <= steps[:-1]
        unexplained = falls & ~last[:-1] & (steps[1:] > max(steps.min(), 1))
        if unexplained.any():
            row = int(unexplained.argmax()) + 1
            raise Unreadable(
                f"episode {np.count_nonzero(last[:row])}: step {steps[row]:g} follows step {steps[row - 1]:g}. "
                "Sort the rows, add episode ids, or ignore the step numbers with columns: {step: []}"
            )
        last[:-1] |= falls
    return last


def _hidden_timeouts(
    observations: Parts, following: Parts | None, options: ReadOptions, notes: list[str]
) -> np.ndarray | bool:
    """Find the resets of a log that flags no time limits: rows whose next observation is not the next row's."""
    if following is not None and (found := jumps(observations, following)).mean() < 0.5:
        notes.append("There are no timeouts, so episodes also end where the next observation is not the next row.")
        return found
    if options.episode_steps is None:
        notes.append(
            "There are no timeouts: episodes that reached a time limit run together. If so, set episode_steps."
        )
    return False


def _lengths(last: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(np.append(last[:-1], True)), prepend=-1)


def _group(
    ids: np.ndarray, steps: np.ndarray | None, notes: list[str]
) -> tuple[np.ndarray | None, np.ndarray, list[object]]:
    """Return the order that gathers each episode's rows (None if they are in it), the lengths and the labels."""
    import pandas as pd

    episode, names = pd.factorize(ids.astype(ids.dtype.newbyteorder("="), copy=False), use_na_sentinel=False)
    labels = [int(name) if isinstance(name, float) and name % 1 == 0 else name for name in names.tolist()]
    notes += _similar_ids(labels)
    order = np.argsort(episode, kind="stable") if steps is None else np.lexsort((steps, episode))
    if steps is not None:
        same, ordered = np.diff(episode[order]) == 0, steps[order]
        repeated = same & (ordered[1:] == ordered[:-1])
        if repeated.any():
            row = order[repeated.argmax()]
            raise Unreadable(f"episode {labels[episode[row]]}: step {steps[row]:g} occurs twice")
        gaps = same & (np.diff(ordered) > 1.5 * np.median(np.diff(ordered)[same])) if same.any() else same
        if gaps.any():
            row = order[gaps.argmax()]
            notes.append(
                f"Episode {labels[episode[row]]} lacks the step after {steps[row]:g}; gaps in all: {gaps.sum()}."
            )
    if (np.diff(order) == 1).all():
        return None, np.bincount(episode), labels
    notes.append("The rows were out of order, and are sorted by episode" + " and step" * (steps is not None) + ".")
    return order, np.bincount(episode), labels


def _similar_ids(labels: list[object]) -> list[str]:
    """Warn of ids that differ only in letter case, spacing, punctuation or the way that a number is written."""
    first_spelling: dict[tuple[object, ...], str] = {}
    for label in labels:
        label = label.decode(errors="replace") if isinstance(label, bytes) else label
        if isinstance(label, str):
            tokens = re.findall(r"^-|\d+(?:\.\d+)?|[^\W\d_]+", unicodedata.normalize("NFKC", label).casefold())
            key = tuple(Decimal(token) if token[0].isdecimal() else token for token in tokens)
            if (other := first_spelling.setdefault(key, label)) != label:
                return [f"The ids {other!r} and {label!r} are read as two episodes. If they are one, spell them alike."]
    return []


def _compare_flags(ends: np.ndarray, lengths: np.ndarray, labels: list[object], moved: bool, notes: list[str]) -> bool:
    """Check end flags against the episodes that ids gave. Return whether the last episode is unfinished."""
    last = np.cumsum(lengths) - 1
    inside = np.setdiff1d(np.flatnonzero(ends), last)
    if len(inside):
        label = labels[np.searchsorted(last, inside[0])]
        if moved:
            raise Unreadable(f"episode {label}: rows follow its end flag, so two episodes share that id")
        notes.append(f"Episode {label} has an end flag before its last row. The ids decide where episodes end.")
    return bool(ends.any() and not ends[-1])
