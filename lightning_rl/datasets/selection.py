"""Choosing episodes. Each function takes and returns episode indices, so no data is copied."""

import numpy as np

from lightning_rl.datasets.container import Trajectories


def best_episodes(data: Trajectories, fraction: float, among: np.ndarray | None = None) -> np.ndarray:
    """Return the episodes of highest return that hold at most `fraction` of the steps, and at least the best one.

    Args:
        among: The episodes to choose from, if not all.
    """
    episodes = np.arange(data.episodes) if among is None else among
    if fraction >= 1:
        return episodes
    ranked = episodes[np.argsort(-data.returns[episodes], kind="stable")]
    steps = np.cumsum(data.lengths[ranked])
    count = np.searchsorted(steps, fraction * steps[-1] + 1e-6, side="right")
    return np.sort(ranked[: max(int(count), 1)])


def split_episodes(episodes: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return training and validation episodes. With a `fraction` above 0 and two episodes, each side gets one."""
    count = min(max(round(fraction * len(episodes)), fraction > 0), len(episodes) - 1)
    shuffled = np.random.default_rng(seed).permutation(episodes)
    return np.sort(shuffled[count:]), np.sort(shuffled[:count])


def rows_of(data: Trajectories, episodes: np.ndarray) -> np.ndarray:
    """Return which rows belong to `episodes`, as `[steps]` flags."""
    return np.repeat(np.isin(np.arange(data.episodes), episodes), data.lengths)
