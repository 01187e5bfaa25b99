"""Choosing episodes. Each function takes and returns episode indices, so no data is copied."""

from collections.abc import Sequence

import numpy as np

from lightning_rl.datasets.columns import listed
from lightning_rl.datasets.container import Trajectories
from lightning_rl.datasets.needs import require_episodes
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.labelled import as_word


def best_episodes(data: Trajectories, fraction: float, among: np.ndarray | None = None) -> np.ndarray:
    """Return the episodes of highest return that hold at most `fraction` of the steps, and at least the best one.

    Args:
        among: The episodes to choose from, if not all.
    """
    episodes = np.arange(data.episodes) if among is None else among
    if fraction >= 1:
        return episodes
    require_episodes(data, "top_fraction")
    ranked = episodes[np.argsort(-data.returns[episodes], kind="stable")]
    steps = np.cumsum(data.lengths[ranked])
    count = np.searchsorted(steps, fraction * steps[-1] + 1e-6, side="right")
    return np.sort(ranked[: max(int(count), 1)])


def split_episodes(episodes: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return training and validation episodes. With a `fraction` above 0 and two episodes, each side gets one."""
    count = min(max(round(fraction * len(episodes)), fraction > 0), len(episodes) - 1)
    shuffled = np.random.default_rng(seed).permutation(episodes)
    return np.sort(shuffled[count:]), np.sort(shuffled[:count])


def split_groups(
    data: Trajectories, fraction: float, seed: int, held_out: Sequence[object] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Return training and validation episodes that share no group: those `held_out`, or else a `fraction` of them."""
    if data.groups is None:
        raise UsageError(f"{data.source}: validation_groups needs the groups' column. Give columns: {{group: NAME}}.")
    names, chosen = sorted(set(data.groups)), [as_word(name) for name in held_out]
    for name in chosen:
        if name not in names:
            raise UsageError(f"{data.source}: it has no group {name!r} among {listed(names)}.{suggestion(name, names)}")
    if set(chosen) == set(names):
        raise UsageError(f"{data.source}: validation_groups names every group, which leaves none to train on.")
    chosen = chosen or [names[index] for index in split_episodes(np.arange(len(names)), fraction, seed)[1]]
    validating = np.isin(data.groups, chosen)
    return np.flatnonzero(~validating), np.flatnonzero(validating)


def groups_of(data: Trajectories, episodes: np.ndarray) -> set[str]:
    """Return the groups that those episodes belong to."""
    return {data.groups[episode] for episode in episodes} if data.groups else set()


def rows_of(data: Trajectories, episodes: np.ndarray) -> np.ndarray:
    """Return which rows belong to `episodes`, as `[steps]` flags."""
    return np.repeat(np.isin(np.arange(data.episodes), episodes), data.lengths)
