"""Logs that are Python objects, in memory or from a file: flat arrays, episodes, or single transitions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from lightning_rl.datasets.arrays import count_rows, declared_size, has_parts
from lightning_rl.datasets.columns import Columns, format_columns, match_columns, used_names
from lightning_rl.datasets.container import Trajectories, Unreadable
from lightning_rl.datasets.formats.arrays import from_episodes, from_flat
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.tables.rows import Table, from_records
from lightning_rl.datasets.tables.steps import from_tables

_TUPLE_SIZES = range(4, 8)
_SAMPLED = 200
_PARTS = ("observations", "actions", "rewards", "next_observations")


def from_object(source: object, options: ReadOptions) -> Trajectories:
    """Read a dict of flat arrays, or any iterable of episodes or of transitions. The format says which it was."""
    if isinstance(source, Mapping):
        return replace(from_flat(_with_next(source), options), format="flat arrays")
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise Unreadable(f"it holds a {type(source).__name__}, not a list of episodes or a dict of arrays")
    items = iter(source)
    first = next(items, items)
    if first is items:
        raise Unreadable("it holds no steps")
    items = chain([first], items)
    if _is_list_of_steps(first, options):
        episodes = [list(episode) if isinstance(episode, Iterable) else [episode] for episode in items]
        ids = np.repeat(np.arange(len(episodes)), [len(episode) for episode in episodes])
        return _from_transitions(list(chain(*episodes)), ids, options)
    if is_step(first, options):
        return _from_transitions(list(items), None, options)
    return replace(from_episodes(items, options), format="episodes")


def _with_next(source: Mapping[str, Any]) -> Mapping[str, object]:
    """TorchRL keeps what a step led to under "next"."""
    after = source.get("next")
    if not isinstance(after, Mapping):
        return source
    outcome = {
        name if name in ("reward", "done", "terminated", "truncated") else f"next_{name}": after[name] for name in after
    }
    about_actions = {name for name in source if str(name).startswith("action_")} - {"action_mask"}
    return {name: value for name, value in source.items() if name != "next" and name not in about_actions} | outcome


def _is_list_of_steps(item: object, options: ReadOptions) -> bool:
    if not isinstance(item, list | tuple) or not item:
        return False
    return all(is_step(step, options) for step in item[:3]) and not _is_numbers(item[0])


def _is_numbers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, int | float | np.generic) for item in value)


def _fields(step: Any) -> Any:
    """Return a named tuple or a dataclass as a dict."""
    if hasattr(step, "_asdict"):
        return step._asdict()
    return vars(step) if is_dataclass(step) else step


def is_step(item: object, options: ReadOptions) -> bool:
    """Whether this is one transition: a short tuple, or a dict whose entries cannot have a row for each step."""
    item = _fields(item)
    if not isinstance(item, Mapping):
        return isinstance(item, list | tuple) and len(item) in _TUPLE_SIZES
    names = [name for name in item if isinstance(name, str)]
    try:
        given = options.with_columns(format_columns(names, options.rules)).columns
        roles = match_columns(names, given, "key", options.rules)
    except Unreadable:
        return not all(map(_is_list, item.values())) and not any(map(_is_matrix, item.values()))
    seen, action, reward, after = (item[roles[role][0]] if role in roles else None for role in _PARTS)
    if not all(_is_list(part) for part in (seen, action, reward) if part is not None):
        return True
    if _is_matrix(seen) or isinstance(seen, Mapping) or (reward is not None and count_rows(reward) != 1):
        return False
    steps = count_rows(action if reward is None else reward)
    return count_rows(seen) not in ((steps, steps + 1) if after is None else (steps,))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | Mapping) or len(getattr(value, "shape", ())) > 0


def _is_matrix(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 1 or (isinstance(value, list) and any(map(_is_list, value[:1])))


def _from_transitions(steps: list[Any], ids: np.ndarray | None, options: ReadOptions) -> Trajectories:
    steps = [_fields(step) for step in steps]
    notes = []
    named = isinstance(steps[0], Mapping)
    for index, step in enumerate(steps):
        if not (isinstance(step, Mapping) if named else isinstance(step, list | tuple) and len(step) == len(steps[0])):
            raise Unreadable(f"transition {index} is not laid out like the first")
    pairs = (step.items() if named else enumerate(step) for step in steps)
    rows = [{str(name): _plain(value) for name, value in each} for each in pairs]
    if not named:
        options.check_size(declared_size(steps))
        options = options.with_columns(_by_position(_columns(rows), options.columns or {}))
        places = ", ".join(f"{role}: {names}" for role, names in (options.columns or {}).items() if names != [])
        notes.append(f"The parts of each transition are taken to be {{{places}}}. If not, give columns in that form.")
    if ids is not None:
        options = options.with_columns({"episode": "episode"})
        for row, episode in zip(rows, ids.tolist(), strict=True):
            row["episode"] = episode
    roles = match_columns(chain(*rows), options.columns, "key", options.rules)
    options.check_size(len(rows) * sum(declared_size(rows[0].get(name)) for name in used_names(roles)))
    if "next_observations" in roles and not roles.keys() & {"terminals", "dones"}:
        ends = [row.get(roles["next_observations"][0]) is None for row in rows]
        if any(ends):
            options = replace(options, columns={**(options.columns or {}), "terminals": "terminals"})
            for row, end in zip(rows, ends, strict=True):
                row["terminals"] = end
    seen, action = (rows[0].get(roles[role][0]) for role in _PARTS[:2])
    if not named and (isinstance(seen, Mapping) or has_parts(action)):
        data = from_flat(_columns(rows), options)
    else:
        data = from_tables([Table("", partial(from_records, dict(enumerate(rows)), "transition"))], options)
        if not named and not data.categories:  # Places are no names.
            data = replace(data, observation_names=None, action_names=None)
    return replace(data, format="transitions", notes=notes + data.notes)


def _columns(rows: list[dict[str, object]]) -> dict[str, list[Any]]:
    """Return rows that all have the same keys by those keys."""
    return {name: [row[name] for row in rows] for name in rows[0]}


def _plain(value: Any) -> object:
    """Return a tensor as an array, an array with no axes as a number, and a batch of one vector as that vector."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    shape = getattr(value, "shape", (0,))
    if shape == ():
        return value.item()
    return value[0] if len(shape) == 2 and shape[0] == 1 else value


def _by_position(columns: Mapping[str, Sequence[Any]], given: Columns) -> Columns:
    """Name the parts of tuples that start with the observation and the action, and go on in any usual order."""
    roles = match_columns(columns, {"observations": "0", "actions": "1", "rewards": [], **given}, "part")
    seen = columns[roles["observations"][0]]
    rest = [name for name in columns if name not in used_names(roles)]

    def likeness(name: str) -> tuple[int, bool]:
        """Count how often a part is the observation of the next tuple. Failing that, its shape may show it."""
        pairs = [(x, y) for x, y in zip(columns[name][:_SAMPLED], seen[1:], strict=False) if type(x) is type(y)]
        alike = _outline(columns[name][0]) == _outline(seen[0]) and (_is_list(seen[0]) or len(rest) > 2)
        joins = sum(repr(after) == repr(following) for after, following in pairs)
        return (joins if 2 * joins >= len(pairs) else 0), alike

    if "next_observations" not in given and rest and any(max(map(likeness, rest))):
        roles["next_observations"] = [rest.pop(rest.index(max(rest, key=likeness)))]
    rest = [name for name in rest if not isinstance(columns[name][0], Mapping)]  # An env's `info`.
    rest.sort(key=lambda name: np.asarray(columns[name][0]).dtype == bool)
    if "rewards" not in given and rest:
        roles["rewards"] = [rest.pop(0)]
    flags = zip(["dones"] if len(rest) == 1 else ["terminals", "timeouts"], rest, strict=False)
    return dict(flags) | {role: names[0] if len(names) == 1 else names for role, names in roles.items()}


def _outline(value: Any) -> object:
    return list(value) if isinstance(value, Mapping) else np.shape(np.asarray(value, object))
