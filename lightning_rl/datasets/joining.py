"""Laying the episodes of several sources end to end."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.datasets.arrays import describe_actions
from lightning_rl.datasets.columns import listed
from lightning_rl.datasets.container import MASK, Rules, Trajectories, Unreadable, part_name
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import Growing

_SHARED = ("discrete", "spaces", "env", "reference_returns")  # Kept only where all the logs agree.
_MOST_NOTES = 20


def concatenate(logs: Iterable[Trajectories], options: ReadOptions) -> Trajectories:
    """Return the episodes of all the logs, which must have the same observations and actions."""
    arrays: dict[object, Growing] = defaultdict(Growing)
    labels: list[object] = []
    groups: list[str] = []
    notes: dict[str, list[str]] = defaultdict(list)
    formats: dict[str, None] = {}
    first = before = None
    may_join = options.rules == Rules.CURRENT and not options.episode_steps
    unended = []  # The episodes that go on in the next log.
    for log in logs:
        first = first or log
        _check_alike(log, first)
        if before is not None and may_join and _goes_on(before, log):
            unended.append(len(labels) - 1)
        before = log
        for name, array in _arrays(log, first_row=arrays["actions"].rows).items():
            arrays[name].add(array)
        options.check_size(sum(array.nbytes for array in arrays.values()))
        labels += [f"{label} of {log.source}" for label in log.labels or range(log.episodes)]
        groups += log.groups or ()
        formats[log.format] = None
        for note in log.notes:
            notes[note].append(log.source)
        differing: dict[str, Any] = {name: None for name in _SHARED if getattr(first, name) != getattr(log, name)}
        first = replace(first, **differing)
    assert first is not None
    joined: dict[object, Any] = {name: array.finish() for name, array in arrays.items()}
    data = replace(
        first,
        observations={path: joined["observations", path] for path in first.observations},
        jump_observations={path: joined["jumps", path] for path in first.observations},
        rewards=joined.get("rewards"),
        **{name: joined[name] for name in ("actions", "lengths", "endings", "jump_rows", "gap_rows", "break_rows")},
        format=", ".join(formats),
        labels=labels,
        groups=groups if len(groups) == len(labels) else None,
        notes=[f"In {listed(sources, 2)}: {note}" for note, sources in list(notes.items())[:_MOST_NOTES]],
        last_unfinished=log.last_unfinished,
    )
    ended = np.delete(np.arange(data.episodes), unended)
    return replace(
        data,
        lengths=np.diff(data.last_rows[ended], prepend=-1),
        endings=data.known_endings[ended],
        labels=[labels[episode] for episode in ended],
        groups=data.groups and [groups[episode] for episode in ended],
    )


def _arrays(log: Trajectories, first_row: int) -> dict[object, np.ndarray]:
    """Return all that a log adds to the joined arrays."""
    arrays: dict[object, np.ndarray] = {
        "actions": log.actions,
        "lengths": log.lengths,
        "endings": log.known_endings,
        "jump_rows": first_row + log.jump_rows,
        "gap_rows": first_row + log.gap_rows,
        "break_rows": first_row + log.break_rows,
    }
    if log.rewards is not None:
        arrays["rewards"] = log.rewards
    for path, part in log.observations.items():
        arrays["observations", path] = part
        arrays["jumps", path] = log.jump_observations.get(path, part[:0])
    return arrays


def _goes_on(before: Trajectories, after: Trajectories) -> bool:
    """Whether one log's last episode has no end flag, and led to the first observation of the next log."""
    if not (before.last_unfinished and before.has_final_observation[-1]):
        return False
    if before.labels and after.labels and before.labels[-1] != after.labels[0]:
        return False
    paths = after.observations.keys() - {MASK}
    return all(np.array_equal(before.jump_observations[path][-1], after.observations[path][0]) for path in paths)


def _check_alike(log: Trajectories, first: Trajectories) -> None:
    """Refuse a log whose steps cannot stand beside those of the `first`."""
    ours = _outline(log)
    theirs = _outline(first)
    for role in ("observations", "actions"):
        if log.names_of(role) and first.names_of(role) and log.names_of(role) != first.names_of(role):
            ours, theirs = (f"the columns {listed(each.names_of(role))}" for each in (log, first))
    if ours != theirs:
        raise Unreadable(f"{log.source} has {ours}, but {first.source} has {theirs}")


def _outline(log: Trajectories) -> str:
    arrays = {part_name(path): part for path, part in log.observations.items()} | {"actions": log.actions}
    outline = [f"{name} of shape {array.shape[1:]}" for name, array in arrays.items()]
    if log.action_parts:
        outline.append(describe_actions(log.action_parts))
    outline += [f"the words {listed(categories, 1000)} in {name!r}" for name, categories in log.categories.items()]
    outline.append("no rewards" if log.rewards is None else "rewards")
    return ", ".join(outline)
