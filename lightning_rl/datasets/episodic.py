"""Logs that keep each episode's arrays apart."""

from collections.abc import Iterable, Mapping

import numpy as np

from lightning_rl.datasets.arrays import as_column, as_parts, as_vectors, check_rows, declared_size
from lightning_rl.datasets.columns import END_FLAGS, Roles, joined_names, listed, match_columns
from lightning_rl.datasets.container import PartPath, Parts, Trajectories, Unreadable, part_name
from lightning_rl.datasets.endings import endings_of, kept_apart, logged_next
from lightning_rl.datasets.options import ReadOptions

_Episode = dict[PartPath, np.ndarray]
_ACTIONS, _REWARDS = ("actions",), ("rewards",)


def from_episodes(episodes: Iterable[object], options: ReadOptions) -> Trajectories:
    """Read one mapping of arrays per episode. Observations may have one more row than the rest: the final one."""
    kept: list[_Episode] = []
    labels: list[int] = []
    empty, size, steps = [], 0, 0
    endings, jump_rows, jump_parts = [], [], []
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
            arrays, following = _load(episode, roles)
            if len(arrays[_ACTIONS]) == 0:
                empty.append(index)
                continue
            if kept:
                _check_alike(arrays, kept[0], labels[0])
        except Unreadable as error:
            raise Unreadable(f"episode {index}: {error}") from None
        kept.append(arrays)
        labels.append(index)
        endings.append(_ending(episode, roles))
        if following is not None:
            own = {path: arrays["observations", *path] for path in following}
            rows, parts = kept_apart(own, following, np.array([len(arrays[_ACTIONS])]))
            jump_rows.append(steps + rows)
            jump_parts.append(parts)
        steps += len(arrays[_ACTIONS])
    if not kept:
        raise Unreadable("it holds no steps")
    lengths = np.array([len(arrays[_ACTIONS]) for arrays in kept])
    joined = _join(kept, lengths)
    actions, rewards = joined.pop(_ACTIONS), joined.pop(_REWARDS, None)
    notes = [f"Episodes with no steps are left out: {listed(empty)}."] if empty else []
    observations = {path[1:]: part for path, part in joined.items()}
    return Trajectories(
        observations,
        actions,
        rewards,
        lengths,
        labels=labels,
        notes=notes,
        observation_names=joined_names(roles["observations"]),
        action_names=joined_names(roles["actions"]),
        endings=np.concatenate(endings),
        jump_rows=np.concatenate([np.zeros(0, np.int64), *jump_rows]),
        jump_observations={path: np.concatenate([x[path] for x in jump_parts]) for path in observations if jump_parts},
    )


def _ending(episode: Mapping[str, object], roles: Roles) -> np.ndarray:
    flags = {
        role: np.array([any(np.ravel(np.asarray(episode[name]))[-1] == 1 for name in roles[role])])
        for role in END_FLAGS
        if role in roles
    }
    return endings_of(flags, 1)


def _load(episode: Mapping[str, object], roles: Roles) -> tuple[_Episode, Parts | None]:
    """Return an episode's arrays, and its next observations if it has them."""
    arrays: _Episode = {_ACTIONS: as_vectors(episode, roles["actions"])}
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


def _join(episodes: list[_Episode], lengths: np.ndarray) -> _Episode:
    """Lay episodes end to end, emptying the list from its end so that memory is freed as the copy grows."""
    end = int(lengths.sum())
    joined = {}
    for path in episodes[0]:
        dtype = np.result_type(*{episode[path].dtype for episode in episodes})
        joined[path] = np.empty((end, *episodes[0][path].shape[1:]), np.float32 if dtype.kind == "f" else dtype)
    for length in lengths[::-1].tolist():
        for path, array in episodes.pop().items():
            joined[path][end - length : end] = array
        end -= length
    return joined
