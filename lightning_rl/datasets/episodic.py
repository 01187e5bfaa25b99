"""Logs that keep each episode's arrays apart."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lightning_rl.datasets.actions import as_actions, describe_actions
from lightning_rl.datasets.arrays import as_column, as_parts, check_rows, column_widths, count_rows, declared_size
from lightning_rl.datasets.boundaries import Markers, find_gaps
from lightning_rl.datasets.columns import END_FLAGS, Roles, joined_names, listed, match_columns
from lightning_rl.datasets.container import (
    MASK,
    ActionParts,
    PartPath,
    Parts,
    Trajectories,
    Unreadable,
    cut_lengths,
    part_labels,
    part_name,
)
from lightning_rl.datasets.endings import endings_of, ends_within, jumps, kept_apart, logged_next
from lightning_rl.datasets.masks import as_masks, with_found_masks
from lightning_rl.datasets.options import ReadOptions
from lightning_rl.datasets.precision import Precision
from lightning_rl.datasets.storage import Growing, on_disk

_Episode = dict[PartPath, np.ndarray]
_ACTIONS, _REWARDS = ("actions",), ("rewards",)


def from_episodes(episodes: Iterable[object], options: ReadOptions) -> Trajectories:
    """Read one mapping of arrays per episode. Observations may have one more row than the rest: the final one."""
    joined: dict[PartPath, Growing] = defaultdict(Growing)
    jump_parts: dict[PartPath, Growing] = defaultdict(Growing)
    jump_rows, precision, size = Growing(), Precision(), 0
    labels: list[int] = []
    first: _Episode = {}
    action_parts: ActionParts = {}
    lengths, endings, groups, empty = [], [], [], []
    roles_by_keys: dict[tuple[str, ...], Roles] = {}
    seen: dict[str, int] = {}
    widths: dict[str, int] = {}
    numbers = Growing()
    for index, item in enumerate(episodes):
        try:
            if not isinstance(item, Mapping):
                raise Unreadable(f"it is a {type(item).__name__}, not a dict of arrays")
            episode = with_found_masks(item, options)
            # Keys are joined in the order in which they first appeared, whatever their order in this episode.
            keys = tuple(
                sorted((x for x in episode if isinstance(x, str)), key=lambda x: seen.setdefault(x, len(seen)))
            )
            if keys not in roles_by_keys:
                roles_by_keys[keys] = match_columns(keys, options.columns, "key", options.earlier)
            roles = roles_by_keys[keys]
            size += sum(declared_size(episode[x]) for role in roles if role != "next_observations" for x in roles[role])
            options.check_size(size)
            with on_disk(None):
                actions, own_parts = as_actions(episode, roles)
                arrays, following = _load(episode, roles, actions, options.earlier)
            if (steps := len(arrays[_ACTIONS])) == 0:
                empty.append(index)
                continue
            if first:
                _check_alike(arrays, first, labels[0])
                if (ours := describe_actions(own_parts)) != (theirs := describe_actions(action_parts)):
                    raise Unreadable(f"it has {ours}, but episode {labels[0]} has {theirs}")
        except Unreadable as error:
            raise Unreadable(f"episode {index}: {error}") from None
        first = first or arrays
        widths = widths or column_widths(episode, roles["observations"]) | column_widths(episode, roles["actions"])
        action_parts = {
            x: (shape, whole and action_parts.get(x, own_parts[x])[1]) for x, (shape, whole) in own_parts.items()
        }
        labels.append(index)
        observations = {path[1:]: part for path, part in arrays.items() if path[0] == "observations"}
        own_lengths, own_endings = _divide(_flags(episode, roles, steps), observations, following, options)
        lengths.append(own_lengths)
        endings.append(own_endings)
        numbers.add(_step_numbers(episode, roles, steps))
        groups.append("/".join(np.ravel(episode[name])[:1].astype(str)[0] for name in roles.get("group", ())))
        precision.add_source(episode, roles)
        if following is not None:
            if options.episode_steps and not options.earlier:  # Each part will need its final observation.
                own_lengths = cut_lengths(own_lengths, options.episode_steps)
            with on_disk(None):
                rows, parts = kept_apart(observations, following, own_lengths)
            jump_rows.add(joined[_ACTIONS].rows + rows)
            for path, part in parts.items():
                jump_parts[path].add(part)
        for path, array in arrays.items():
            joined[path].add(array)
    if not first:
        raise Unreadable("it holds no steps")
    arrays = {path: joined[path].finish() for path in first}
    actions, rewards = arrays.pop(_ACTIONS), arrays.pop(_REWARDS, None)
    notes = [f"Episodes with no steps are left out: {listed(empty)}."] if empty else []
    counts = np.array([len(each) for each in lengths])
    data = Trajectories(
        {path[1:]: part for path, part in arrays.items()},
        actions,
        rewards,
        np.concatenate(lengths),
        labels=part_labels(labels, counts),
        notes=[*notes, *precision.notes],
        observation_names=joined_names(roles["observations"]),
        action_names=joined_names(roles["actions"]),
        endings=np.concatenate(endings),
        jump_rows=jump_rows.finish().astype(np.int64, copy=False),
        jump_observations={path: part.finish() for path, part in jump_parts.items()},
        groups=np.repeat(groups, counts).tolist() if "group" in roles else None,
        widths=widths,
        action_parts=action_parts,
    )
    return _with_gaps(data, numbers.finish(), options)


def _divide(
    flags: dict[str, np.ndarray], observations: Parts, following: Parts | None, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the length and the `Ending` of each episode that the flags of one dict mark."""
    last = np.zeros(count_rows(observations), bool)
    last[-1] = True
    if not options.earlier and any(values[:-1].any() for values in flags.values()):
        last |= ends_within(flags, last, following is not None and jumps(observations, following))
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    return lengths, endings_of({role: values[last] for role, values in flags.items()}, len(lengths))


def _with_gaps(data: Trajectories, numbers: np.ndarray, options: ReadOptions) -> Trajectories:
    """Note where the step numbers skip some, if each episode has them."""
    if options.earlier or len(numbers) < data.steps:
        return data
    last = np.zeros(data.steps, bool)
    last[data.last_rows] = True
    notes = list(data.notes)
    gap_rows = find_gaps(Markers({}), numbers, last, options, notes)
    data = replace(data, notes=notes, gap_rows=gap_rows)
    return data.cut_after(gap_rows) if options.max_gap is not None and len(gap_rows) else data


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
    episode: Mapping[str, object], roles: Roles, actions: np.ndarray, earlier: bool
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
        following = logged_next(episode, roles, parts, earlier)
    if following is not None and masks and len(masks[MASK]) == steps + 1:
        following[MASK] = masks[MASK][1:]
    return arrays, following


def _name(path: PartPath) -> str:
    return part_name(path[1:]) if path[0] == "observations" else str(path[0])


def _check_alike(arrays: _Episode, first: _Episode, label: int) -> None:
    if arrays.keys() != first.keys():
        ours, theirs = (listed([_name(path) for path in one]) for one in (arrays, first))
        raise Unreadable(f"it has {ours}, but episode {label} has {theirs}")
    for path, array in arrays.items():
        if array.shape[1:] != first[path].shape[1:]:
            shapes = f"{array.shape[1:]}, but {first[path].shape[1:]} in episode {label}"
            raise Unreadable(f"the rows of {_name(path)} have shape {shapes}")
