"""Choosing episodes by their indices, and refusing a log that lacks what a way of learning needs."""

from collections.abc import Sequence

import numpy as np

from lightning_rl.datasets.columns import listed
from lightning_rl.datasets.container import Trajectories
from lightning_rl.errors import UsageError, suggestion
from lightning_rl.labelled import as_word

# The share of episodes that may be broken up before their returns and starts mislead.
_MOST_BROKEN = 0.1
# Rewards that are left out stand out if they are this many times as large as the others, and chance cannot explain it.
_MOST_RATIO = 3.0
_LEAST_CHANCE = 1e-4
_STANDARD_ERRORS = 5.0
_SAMPLED = 2**20


def require_order(data: Trajectories, user: str) -> None:
    """Refuse single transitions for a `user` of steps that follow each other."""
    if data.shuffled:
        raise UsageError(
            f"{data.source}: {user} needs steps that follow each other, but the next observations show that these "
            "rows are single transitions. Do without it, or log them in order or with episode ids and step numbers. "
            "If they are in order, ignore the next observations with columns: {next_observations: []}."
        )


def require_episodes(data: Trajectories, user: str) -> None:
    """Refuse pieces of episodes for a `user` of their returns or starts."""
    require_order(data, user)
    if data.breaks > max(_MOST_BROKEN * (data.episodes - data.breaks), 1):
        raise UsageError(
            f"{data.source}: {user} needs whole episodes, but at {data.breaks} places the row below is not the next "
            "step. Log every step, in order. If a gap in the step numbers does end an episode, set max_gap."
        )


def require_rewards(data: Trajectories) -> np.ndarray:
    """Return the rewards, or refuse a log that has none."""
    if data.rewards is None:
        raise UsageError(f"{data.source}: it has no rewards, so no values can be learned from it. It suits BC.")
    return data.rewards


def require_transitions(data: Trajectories, episodes: np.ndarray) -> None:
    """Refuse episodes from which no value can be learned, or only without rewards that matter."""
    rewards = require_rewards(data)
    if not data.usable_lengths[episodes].any():
        raise UsageError(
            f"{data.source}: its episodes have one step each, and it does not say what followed. Add next "
            "observations, or set episodes_end=True if each episode really ends there."
        )
    dropped = data.last_rows[data.usable_lengths < data.lengths]
    if data.checked and not data.ends_settled and len(dropped) and _stand_out(data, rewards, dropped):
        raise UsageError(
            f"{data.source}: {len(dropped)} episodes seem to be cut off with no final observation, so their last "
            f"steps would be left out. But the rewards there, {rewards[dropped].mean():.3g} on average, are unlike the "
            "others. If the task is over at each episode's end, set episodes_end=True. If not, add the next "
            "observations and any next_action_mask, or set episodes_end=False to learn without those rewards."
        )


def _stand_out(data: Trajectories, rewards: np.ndarray, dropped: np.ndarray) -> bool:
    """Whether the rewards of some last steps are far larger than the others, or all leap one way."""
    from scipy.stats import binom  # It is slow to import.

    kept = np.random.default_rng(0).choice(data.steps, _SAMPLED) if data.steps > _SAMPLED else np.arange(data.steps)
    kept = kept[~np.isin(kept, dropped)]
    if not len(kept):
        return True
    usual = np.median(rewards[kept])
    ours = np.abs(rewards[dropped] - usual, dtype=np.float64)
    theirs = np.abs(rewards[kept] - usual, dtype=np.float64)
    if ours.mean() > _MOST_RATIO * theirs.mean():
        large = ours >= ours.mean() * (1 - 1e-9)
        if binom.sf(large.sum() - 1, len(ours), (theirs >= ours[large].min()).mean()) < _LEAST_CHANCE:
            return True
    # Rewards often drift during an episode, so a bonus shows in the change from the step before.
    leaps, changes = (_changes(data, rewards, rows) for rows in (dropped, kept))
    if not len(leaps) or not len(changes):
        return False
    error = max(leaps.std(), changes.std()) / np.sqrt(len(leaps))
    return bool(abs(leaps.mean() - changes.mean()) > max(_STANDARD_ERRORS * error, rewards[kept].std() / 2))


def _changes(data: Trajectories, rewards: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return how the rewards of those rows differ from the ones before them in their episodes."""
    rows = rows[~np.isin(rows, data.starts)]
    return rewards[rows].astype(np.float64) - rewards[rows - 1]


def best_episodes(data: Trajectories, fraction: float, among: np.ndarray | None = None) -> np.ndarray:
    """Return the episodes of highest return that hold at most `fraction` of the steps, and at least the best one.

    Args:
        among: The episodes to choose from, if not all.
    """
    episodes = np.arange(data.episodes) if among is None else among
    if fraction >= 1:
        return episodes
    require_episodes(data, "top_fraction")
    returns = np.bincount(data.origins, data.returns)[data.origins]  # A piece has that of its whole episode.
    ranked = episodes[np.argsort(-returns[episodes], kind="stable")]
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
    names = sorted(set(data.groups))
    chosen = [as_word(name) for name in held_out]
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
