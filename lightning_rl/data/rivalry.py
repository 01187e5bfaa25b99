"""Noticing agents that play against each other in a run that treats them as one side."""

import warnings
from collections.abc import Sequence

import numpy as np

from lightning_rl.envs.episodes import Episode
from lightning_rl.spaces import Spaces

# Two agents look opposed if their returns correlate below this, over at least the first number of episodes.
OPPOSED, FEWEST_EPISODES, MOST_EPISODES = -0.8, 30, 500


class Rivalry:
    """Warns, once, if the returns of a run's first episodes sum to 0 or move against each other."""

    def __init__(self, spaces: Spaces, env_name: str) -> None:
        self.spaces, self.env_name = spaces, env_name
        self._returns: list[np.ndarray] = []
        self._watching = len(spaces.agents) > 1

    def note(self, episodes: Sequence[Episode]) -> None:
        """Take in training episodes that have ended."""
        if self._watching:  # In an episode against the pool, only one side's return is known.
            episodes = [episode for episode in episodes if "win_rate" not in episode.info]
        if not (self._watching and episodes):
            return
        self._returns += [np.nan_to_num(episode.returns) for episode in episodes[:MOST_EPISODES]]
        pair = opposed_pair(np.stack(self._returns))
        self._watching = pair is None and len(self._returns) < MOST_EPISODES
        if pair is None:
            return
        one, other = (self.spaces.agents[place] for place in pair)
        if self.spaces.turn_based:
            advice = "To measure it against something fixed, give eval_fixed_agents={'*': 'random'}."
        else:
            advice = (
                "Agents with equal spaces also share one network, and team rewards cancel out. Give teams, such as "
                f"{{'first': [{one!r}], 'second': [{other!r}]}}, or for self-play eval_fixed_agents={{'*': 'random'}}."
            )
        warnings.warn(
            f"The rewards of {one!r} and {other!r} in {self.env_name} look opposed, so eval/return, which is the mean "
            f"over all agents, cannot tell how good the policy is or pick best.ckpt. {advice}",
            stacklevel=1,
        )


def opposed_pair(returns: np.ndarray) -> tuple[int, int] | None:
    """Return the places of two agents that look opposed, given returns of `[episodes, agents]`."""
    sizes = np.abs(returns).sum(1)
    if sizes.any() and (np.abs(returns.sum(1)) <= 1e-5 * sizes).all():
        widest = returns[sizes.argmax()]
        first, second = sorted((int(widest.argmax()), int(widest.argmin())))
        return first, second
    if len(returns) < FEWEST_EPISODES:
        return None
    scores = (returns - returns.mean(0)) / np.maximum(returns.std(0), 1e-6)
    correlations = scores.T @ scores / len(returns)
    first, second = sorted(divmod(int(correlations.argmin()), len(correlations)))
    return (first, second) if correlations.min() < OPPOSED else None
