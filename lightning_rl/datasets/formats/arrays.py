"""Logs that are named arrays: each episode's apart, or all in one with a row for each step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rl.datasets.arrays import (
    Precision,
    as_actions,
    as_column,
    as_parts,
    check_rows,
    column_widths,
    count_rows,
    declared_size,
    describe_actions,
    has_rows_of,
    nested_actions,
)
from lightning_rl.datasets.boundaries import (
    Ids,
    Markers,
    endings_of,
    ends_within,
    find_gaps,
    form_episodes,
    jumps,
    kept_apart,
    lengths_by_numbers,
    with_time_limits,
)
from lightning_rl.datasets.columns import END_FLAGS, FLAGS, MARKERS, Roles, joined_names, listed, match_columns
from lightning_rl.datasets.container import (
    MASK,
    ActionParts,
    PartPath,
    Parts,
    Rules,
    Trajectories,
    Unreadable,
    cut_lengths,
    lengths_of,
    part_labels,
    part_name,
)
from lightning_rl.datasets.masks import as_masks, with_found_masks
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.storage import BLOCK_ELEMENTS, Growing, by_blocks, is_on_disk, join, on_disk, row_blocks

_Episode = dict[PartPath, np.ndarray]
_ACTIONS = ("actions",)
_REWARDS = ("rewards",)


def from_episodes(episodes: Iterable[object], options: ReadOptions) -> Trajectories:
    """Read one mapping of arrays per episode. Observations may have one more row than the rest: the final one."""
    gathered = _Episodes(options)
    for index, item in enumerate(episodes):
        try:
            gathered.add(index, item)
        except Unreadable as error:
            raise Unreadable(f"episode {index}: {error}") from None
    return gathered.finish()


class _Episodes:
    """Gathers the arrays of one episode after another. The first that has steps settles their shapes."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._size = 0
        self._key_order: dict[str, int] = {}
        self._roles_by_keys: dict[tuple[str, ...], Roles] = {}
        self._roles: Roles = {}
        self._first: _Episode = {}
        self._widths: dict[str, int] = {}
        self._action_parts: ActionParts = {}
        self._precision = Precision()
        self._arrays: dict[PartPath, Growing] = defaultdict(Growing)
        self._step_numbers = Growing()
        self._jump_rows = Growing()
        self._jump_parts: dict[PartPath, Growing] = defaultdict(Growing)
        self._empty: list[int] = []
        # These have an entry for each mapping with steps, which its flags may divide into several episodes.
        self._labels: list[int] = []
        self._groups: list[str] = []
        self._lengths: list[np.ndarray] = []
        self._endings: list[np.ndarray] = []

    def add(self, index: int, item: object) -> None:
        """Take in one mapping."""
        if not isinstance(item, Mapping):
            raise Unreadable(f"it is a {type(item).__name__}, not a dict of arrays")
        options = self._options
        episode = with_found_masks(item, options)
        roles = self._roles = self._roles_of(episode)
        self._size += _size_of(episode, roles)
        options.check_size(self._size)
        with on_disk(None):
            actions, action_parts = as_actions(episode, roles)
            arrays, following = _load(episode, roles, actions, options.rules)
        steps = len(actions)
        if steps == 0:
            self._empty.append(index)
            return
        if self._first:
            self._check_alike(arrays, action_parts)
        else:
            self._first = arrays
            self._action_parts = dict(action_parts)
        self._widths = self._widths or column_widths(episode, roles)
        for path, (shape, whole) in action_parts.items():
            if not whole:
                self._action_parts[path] = (shape, False)

        observations = {path[1:]: part for path, part in arrays.items() if path[0] == "observations"}
        flags = _flags(episode, roles, steps)
        lengths, endings = _divide(flags, observations, following, arrays.get(_REWARDS), options)
        self._labels.append(index)
        self._groups.append("/".join(np.ravel(episode[name])[:1].astype(str)[0] for name in roles.get("group", ())))
        self._lengths.append(lengths)
        self._endings.append(endings)
        self._step_numbers.add(_step_numbers(episode, roles, steps))
        self._precision.add_source(episode, roles)
        if following is not None:
            self._add_jumps(observations, following, lengths)
        for path, array in arrays.items():
            self._arrays[path].add(array)

    def _roles_of(self, episode: Mapping[Any, object]) -> Roles:
        """Keys are joined in the order in which they first appeared, whatever their order in this episode."""
        names = [name for name in episode if isinstance(name, str)]
        for name in names:
            self._key_order.setdefault(name, len(self._key_order))
        keys = tuple(sorted(names, key=self._key_order.__getitem__))
        if keys not in self._roles_by_keys:
            self._roles_by_keys[keys] = match_columns(keys, self._options.columns, "key", self._options.rules)
        return self._roles_by_keys[keys]

    def _check_alike(self, arrays: _Episode, action_parts: ActionParts) -> None:
        first = self._first
        label = self._labels[0]
        if arrays.keys() != first.keys():
            ours, theirs = (listed([_name(path) for path in one]) for one in (arrays, first))
            raise Unreadable(f"it has {ours}, but episode {label} has {theirs}")
        for path, array in arrays.items():
            if array.shape[1:] != first[path].shape[1:]:
                shapes = f"{array.shape[1:]}, but {first[path].shape[1:]} in episode {label}"
                raise Unreadable(f"the rows of {_name(path)} have shape {shapes}")
        ours, theirs = map(describe_actions, (action_parts, self._action_parts))
        if ours != theirs:
            raise Unreadable(f"it has {ours}, but episode {label} has {theirs}")

    def _add_jumps(self, observations: Parts, following: Parts, lengths: np.ndarray) -> None:
        limit = self._options.episode_steps
        if limit and self._options.rules == Rules.CURRENT:  # Each part will need its final observation.
            lengths = cut_lengths(lengths, limit)
        with on_disk(None):
            rows, parts = kept_apart(observations, following, lengths)
        self._jump_rows.add(self._arrays[_ACTIONS].rows + rows)
        for path, part in parts.items():
            self._jump_parts[path].add(part)

    def finish(self) -> Trajectories:
        """Return the episodes."""
        if not self._first:
            raise Unreadable("it holds no steps")
        arrays = {path: self._arrays[path].finish() for path in self._first}
        actions = arrays.pop(_ACTIONS)
        rewards = arrays.pop(_REWARDS, None)
        notes = [f"Episodes with no steps are left out: {listed(self._empty)}."] if self._empty else []
        counts = np.array([len(each) for each in self._lengths])
        data = Trajectories(
            {path[1:]: part for path, part in arrays.items()},
            actions,
            rewards,
            np.concatenate(self._lengths),
            labels=part_labels(self._labels, counts),
            notes=[*notes, *self._precision.notes],
            observation_names=joined_names(self._roles["observations"]),
            action_names=joined_names(self._roles["actions"]),
            endings=np.concatenate(self._endings),
            jump_rows=self._jump_rows.finish().astype(np.int64, copy=False),
            jump_observations={path: part.finish() for path, part in self._jump_parts.items()},
            groups=np.repeat(self._groups, counts).tolist() if "group" in self._roles else None,
            widths=self._widths,
            action_parts=self._action_parts,
        )
        return _with_gaps(data, self._step_numbers.finish(), self._options)


def _size_of(source: Mapping[str, object], roles: Roles) -> int:
    """Return the bytes of the arrays that are kept. Of the next observations, few rows are."""
    return sum(declared_size(source[name]) for role in roles if role != "next_observations" for name in roles[role])


def _divide(
    flags: dict[str, np.ndarray],
    observations: Parts,
    following: Parts | None,
    rewards: np.ndarray | None,
    options: ReadOptions,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the length and the `Ending` of each episode that the flags of one dict mark."""
    last = np.zeros(count_rows(observations), bool)
    last[-1] = True
    if options.rules == Rules.CURRENT and any(values[:-1].any() for values in flags.values()):
        unjoined = None if following is None else jumps(observations, following)
        last |= ends_within(flags, last, unjoined, rewards)
    lengths = lengths_of(last)
    return lengths, endings_of({role: values[last] for role, values in flags.items()}, len(lengths))


def _with_gaps(data: Trajectories, numbers: np.ndarray, options: ReadOptions) -> Trajectories:
    """Note where the step numbers skip some, if each episode has them."""
    if options.rules < Rules.CURRENT or len(numbers) < data.steps:
        return data
    last = np.zeros(data.steps, bool)
    last[data.last_rows] = True
    notes = list(data.notes)
    gap_rows = find_gaps(Markers({}), numbers, last, options, notes)
    data = replace(data, notes=notes, gap_rows=gap_rows)
    if options.max_gap is not None and len(gap_rows):
        return data.cut_after(gap_rows)
    return with_time_limits(data, lengths_by_numbers(data, numbers), options)


def _flags(episode: Mapping[str, object], roles: Roles, steps: int) -> dict[str, np.ndarray]:
    """Return each kind of end flag at each step. One value for the whole episode is that of its last step."""
    flags = {role: np.zeros(steps, bool) for role in END_FLAGS if role in roles}
    for role, flagged in flags.items():
        for name in roles[role]:
            values = np.atleast_1d(np.asarray(episode[name]))
            flagged[-len(values) :] |= values.reshape(len(values), -1)[:, -1] == 1
    return flags


def _step_numbers(episode: Mapping[str, object], roles: Roles, steps: int) -> np.ndarray:
    """Return the number of each step, or none unless the episode has a rising one for each."""
    if "step" in roles and count_rows(episode[roles["step"][0]]) in (steps, steps + 1):
        with suppress(ValueError, TypeError, Unreadable):
            numbers = np.asarray(episode[roles["step"][0]], np.float64)[:steps].reshape(steps)
            if (np.diff(numbers) > 0).all():
                return numbers
    return np.zeros(0)


def _load(
    episode: Mapping[str, object], roles: Roles, actions: np.ndarray, rules: Rules
) -> tuple[_Episode, Parts | None]:
    """Return an episode's arrays, and its next observations if it has them."""
    arrays: _Episode = {_ACTIONS: actions}
    steps = len(arrays[_ACTIONS])
    if "rewards" in roles:
        arrays[_REWARDS] = as_column(episode[roles["rewards"][0]], "rewards").astype(np.float32, copy=False)
    parts = as_parts(episode, roles["observations"])
    masks = as_masks(episode, roles.get("action_mask", ()))
    for path, part in (parts | masks).items():
        arrays["observations", *path] = part[:-1] if len(part) == steps + 1 else part
    # A flag may also be one value for the whole episode.
    flags = {name: np.asarray(episode[name]) for role in END_FLAGS for name in roles.get(role, ())}
    flags = {name: values for name, values in flags.items() if values.ndim}
    check_rows({_name(path): array for path, array in arrays.items()} | flags, steps, "actions")
    if all(len(part) == steps + 1 for part in parts.values()):
        following: Parts | None = {path: part[1:] for path, part in parts.items()}
    else:
        following = _logged_next(episode, roles, parts, rules)
    if following is not None and masks and len(masks[MASK]) == steps + 1:
        following[MASK] = masks[MASK][1:]
    return arrays, following


def _name(path: PartPath) -> str:
    return part_name(path[1:]) if path[0] == "observations" else str(path[0])


def from_flat(source: Mapping[str, object], options: ReadOptions) -> Trajectories:
    """Read named arrays of equal length. Those with no role are never loaded."""
    source = with_found_masks(source, options)
    roles = match_columns(filter(lambda key: isinstance(key, str), source), options.columns, "key", options.rules)
    if options.one_of_many and _is_one_episode(source, roles):
        return from_episodes([source], options)
    options.check_size(_size_of(source, roles))

    observations = as_parts(source, roles["observations"])
    actions, action_parts = as_actions(source, roles)
    columns = {
        name: _labels(source[name]) if role in ("episode", "group", "step") else as_column(source[name], repr(name))
        for role in ("rewards", "group", *MARKERS)
        for name in roles.get(role, ())
    }
    flags = {role: _column_flags(columns, roles[role]) for role in FLAGS if role in roles}
    following = _logged_next(source, roles, observations, options.rules)
    observations |= as_masks(source, roles.get("action_mask", ()))
    parts = {part_name(path): part for path, part in observations.items()}
    _check_lengths(parts | {repr(name): column for name, column in columns.items()}, len(actions), flags)
    rewards, steps = (columns[roles[role][0]] if role in roles else None for role in ("rewards", "step"))
    if steps is not None and (steps.dtype.kind not in "iufM" or len(roles["step"]) > 1):
        raise Unreadable(f"{roles['step'][0]!r} holds no step numbers. Ignore it with columns: {{step: []}}")

    markers = Markers(flags, steps)
    notes = list[str]()
    ids = Ids(roles)
    if steps is not None and steps.dtype.kind == "M":
        seconds = by_blocks(lambda times: (times - np.datetime64(0, "s")) / np.timedelta64(1, "s"), steps)
        markers = Markers(flags, seconds, timed=True)
    if ids.columns:
        for start in range(0, len(actions), BLOCK_ELEMENTS):
            block = [columns[name][start : start + BLOCK_ELEMENTS] for name in ids.columns]
            ids.add("", block, len(block[0]))
        markers = ids.mark(markers, notes)
    if rewards is not None and rewards.dtype != np.float32:
        rewards = by_blocks(lambda block: block.astype(np.float32), rewards)
    data = Trajectories(
        observations,
        actions,
        rewards,
        np.array([len(actions)]),
        observation_names=joined_names(roles["observations"]),
        action_names=joined_names(roles["actions"]),
        widths=column_widths(source, roles),
        action_parts=action_parts,
    )
    data = form_episodes(data, following, markers, options)
    precision = Precision()
    precision.add_source(source, roles)
    return replace(data, notes=[*notes, *data.notes, *precision.notes])


def _is_one_episode(source: Mapping[str, object], roles: Roles) -> bool:
    """Whether a file has nothing that could divide it, or has a final observation after those of its steps."""
    if not roles.keys() & {*MARKERS, "next_observations"}:
        return True
    return count_rows(source[roles["observations"][0]]) == count_rows(nested_actions(source, roles)) + 1


def _labels(value: Any) -> np.ndarray:
    """Load ids or step numbers at full precision. They may be text."""
    mapped = is_on_disk() and has_rows_of(value, "iuf")
    array = (join(row_blocks(value)) if mapped else np.asarray(value)).reshape(-1)
    if array.dtype.kind in "fM" and not np.isfinite(array).all():
        raise Unreadable(f"row {np.isfinite(array).argmin()} has no episode id or step number")
    return array


def _column_flags(columns: Mapping[str, np.ndarray], names: list[str]) -> np.ndarray:
    """Return where any of the named flags is set."""
    for name in names:
        wrong = np.flatnonzero((columns[name] != 0) & (columns[name] != 1))
        if len(wrong):
            episode = np.count_nonzero(columns[name][: wrong[0]])
            raise Unreadable(f"episode {episode}, row {wrong[0]}: {name!r} is {columns[name][wrong[0]]}, not 0 or 1")
    rows = min(len(columns[name]) for name in names)
    return by_blocks(lambda *blocks: np.logical_or.reduce(blocks), *(columns[name][:rows] for name in names))


def _check_lengths(arrays: Mapping[str, np.ndarray], rows: int, flags: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if len(array) != rows:
            shared = max(min(len(array), rows), 1) - 1
            ends = [np.flatnonzero(flags[role][:shared]) for role in END_FLAGS if role in flags]
            where = f"episode {len(np.unique(np.concatenate(ends)))}: " if ends else ""
            raise Unreadable(f"{where}{name} has {len(array)} rows, but the actions have {rows}")
    if rows == 0:
        raise Unreadable("it holds no steps")


def _logged_next(source: Mapping[str, object], roles: Roles, observations: Parts, rules: Rules) -> Parts | None:
    """Return the next observations, if the source has them in the shapes of the observations."""
    names = roles.get("next_observations", [])
    if not names or sum(declared_size(source[name]) for name in names) > 8 * declared_size(observations):
        return None
    try:
        following = as_parts(source, names)
    except Unreadable:
        return None
    if rules == Rules.CURRENT and following.keys() == observations.keys():
        following = {path: _shaped_like(part, observations[path], names) for path, part in following.items()}
    shapes = [{path: part.shape for path, part in parts.items()} for parts in (following, observations)]
    if shapes[0] != shapes[1]:
        return None
    masks = as_masks(source, roles.get("next_action_mask", ()) if "action_mask" in roles else ())
    if masks and masks[MASK].shape != (count_rows(following), *as_masks(source, roles["action_mask"])[MASK].shape[1:]):
        raise Unreadable("its next masks have another shape than its masks")
    return following | masks


def _shaped_like(following: np.ndarray, observations: np.ndarray, names: list[str]) -> np.ndarray:
    if following.squeeze().shape == observations.squeeze().shape:
        return following.reshape(observations.shape)
    if len(following) == len(observations):
        raise Unreadable(
            f"the rows of {listed(names)} have shape {following.shape[1:]}, but the observations' have "
            f"{observations.shape[1:]}. If those are no next observations, give columns: {{next_observations: []}}"
        )
    return following
