"""Logs that keep each episode's arrays apart."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from lightning_rl.datasets.actions import as_actions, describe_actions
from lightning_rl.datasets.arrays import as_column, as_parts, check_rows, declared_size
from lightning_rl.datasets.columns import END_FLAGS, Roles, joined_names, listed, match_columns
from lightning_rl.datasets.container import ActionParts, PartPath, Parts, Trajectories, Unreadable, part_name
from lightning_rl.datasets.endings import endings_of, kept_apart, logged_next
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
    seen: dict[str, None] = {}
    for index, episode in enumerate(episodes):
        try:
            if not isinstance(episode, Mapping):
                raise Unreadable(f"it is a {type(episode).__name__}, not a dict of arrays")
            # Keys are joined in the order in which they first appeared, whatever their order in this episode.
            seen |= dict.fromkeys(key for key in episode if isinstance(key, str))
            keys = tuple(key for key in seen if key in episode)
            if keys not in roles_by_keys:
                roles_by_keys[keys] = match_columns(keys, options.columns, "key")
            roles = roles_by_keys[keys]
            size += sum(declared_size(episode[x]) for role in roles if role != "next_observations" for x in roles[role])
            options.check_size(size)
            with on_disk(None):
                actions, own_parts = as_actions(episode, roles)
                arrays, following = _load(episode, roles, actions)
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
        action_parts = {
            x: (shape, whole and action_parts.get(x, own_parts[x])[1]) for x, (shape, whole) in own_parts.items()
        }
        labels.append(index)
        lengths.append(steps)
        endings.append(_ending(episode, roles))
        groups.append("/".join(np.ravel(episode[name])[:1].astype(str)[0] for name in roles.get("group", ())))
        precision.add_source(episode, roles)
        if following is not None:
            with on_disk(None):
                rows, parts = kept_apart(
                    {x: arrays["observations", *x] for x in following}, following, np.array([steps])
                )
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
    return Trajectories(
        {path[1:]: part for path, part in arrays.items()},
        actions,
        rewards,
        np.array(lengths),
        labels=labels,
        notes=[*notes, *precision.notes],
        observation_names=joined_names(roles["observations"]),
        action_names=joined_names(roles["actions"]),
        endings=np.concatenate(endings),
        jump_rows=jump_rows.finish().astype(np.int64, copy=False),
        jump_observations={path: part.finish() for path, part in jump_parts.items()},
        groups=groups if "group" in roles else None,
        action_parts=action_parts,
    )


def _ending(episode: Mapping[str, object], roles: Roles) -> np.ndarray:
    flags = {
        role: np.array([any(np.ravel(np.asarray(episode[name]))[-1] == 1 for name in roles[role])])
        for role in END_FLAGS
        if role in roles
    }
    return endings_of(flags, 1)


def _load(episode: Mapping[str, object], roles: Roles, actions: np.ndarray) -> tuple[_Episode, Parts | None]:
    """Return an episode's arrays, and its next observations if it has them."""
    arrays: _Episode = {_ACTIONS: actions}
    steps = len(arrays[_ACTIONS])
    if "rewards" in roles:
        arrays[_REWARDS] = as_column(episode[roles["rewards"][0]], "rewards").astype(np.float32, copy=False)
    parts = as_parts(episode, roles["observations"])
    for path, part in parts.items():
        arrays["observations", *path] = part[:-1] if len(part) == steps + 1 else part
    # A flag may also be one value for the whole episode.
    flags = {name: np.asarray(episode[name]) for role in END_FLAGS for name in roles.get(role, ())}
    flags = {name: values for name, values in flags.items() if values.ndim}
    check_rows({_name(path): array for path, array in arrays.items()} | flags, steps, "actions")
    if all(len(part) == steps + 1 for part in parts.values()):
        return arrays, {path: part[1:] for path, part in parts.items()}
    return arrays, logged_next(episode, roles, parts)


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
