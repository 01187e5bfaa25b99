"""Playing whole episodes with a policy, and the metrics that describe them."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from lightning_rl.envs.arrays import as_numpy
from lightning_rl.envs.base import Envs, Episode
from lightning_rl.envs.infos import SUCCESS, info_metrics
from lightning_rl.networks.modes import evaluating, full_precision
from lightning_rl.policy.acting import Acting
from lightning_rl.policy.actors import Actors
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Spaces
from lightning_rl.tensors import Arrays

# Without a step limit a good policy may never finish.
LONGEST_UNLIMITED_EPISODE = 10_000


def play(
    envs: Envs,
    actors: Actors,
    episodes: int,
    seed: int,
    device: torch.device | str = "cpu",
    explore: bool = False,
    settings: Mapping[str, object] | None = None,
) -> list[Episode]:
    """Play `episodes` episodes in all, stepping the envs as one batch. Training's random streams are not moved.

    Each env plays a fixed share, since taking the first episodes to finish would favour short ones. They are returned
    env by env.

    Args:
        settings: Values for the actors' settings: one number, or one for each env.
    """
    left = shares(episodes, envs.num_envs)
    played: list[Episode] = []
    with isolated(seed), evaluating(list(actors.modules())), full_precision(torch.device(device)):
        acting = Acting(actors, envs.num_envs, device, explore, settings)
        envs.play_as(actors, explore)
        envs.start(seed)
        while left.any():
            envs.finished.clear()
            envs.step(in_env_units(acting(envs.seen), actors, envs.spaces), np.flatnonzero(left))
            if envs.step_limit is None:
                _cut_endless(envs, np.flatnonzero((envs.lengths >= LONGEST_UNLIMITED_EPISODE) & (left > 0)))
            for episode in envs.finished:
                left[episode.env] -= 1
                played.append(episode)
    return sorted(played, key=lambda episode: episode.env)


def shares(episodes: int, players: int) -> np.ndarray:
    """Deal `episodes` out in turn, and return how many each of `players` envs or ranks gets."""
    return episodes // players + (np.arange(players) < episodes % players)


def in_env_units(actions: Arrays, actors: Actors, spaces: Spaces) -> Arrays:
    """Restate actions against the env's bounds, where an actor was trained with others, such as a log's range."""
    for actor, group in zip(actors, spaces.groups, strict=True):
        if actor.group.action != group.action:
            key = group.key("action")
            actions[key] = group.action.restate(as_numpy(actions[key]), actor.group.action)
    return actions


def _cut_endless(envs: Envs, endless: np.ndarray) -> None:
    if len(endless):
        warnings.warn(
            f"{envs.name} has no step limit, so evaluation episodes are cut after {LONGEST_UNLIMITED_EPISODE} steps. "
            "Choose one with eval_max_episode_steps, or with evaluate's --max_episode_steps.",
            stacklevel=1,
        )
        envs.record(endless)
        envs.reset(endless)


def normalized_score(metrics: dict[str, float], reference: Sequence[float] | None) -> dict[str, float]:
    """Add "normalized_score" to a summary, if the returns that count as 0 and as 100 are known."""
    if not reference:
        return metrics
    low, high = reference
    return metrics | {"normalized_score": 100 * (metrics["return"] - low) / (high - low)}


def warn_of_missing_infos(envs: Envs, episodes: Sequence[Episode]) -> None:
    """Warn of each of `info_keys` that the envs have not given."""
    for metric in info_metrics(envs.info_keys):
        if metric.reduction != "last" and not envs.info_report.given[metric.key].any():
            warnings.warn(f"info_keys names {metric.key!r}, but no step had a number under it.", stacklevel=1)
        elif not any(metric.name in episode.info for episode in episodes):
            hint = " After a colon, it takes last, sum or mean." * (":" in metric.key)
            warnings.warn(
                f"info_keys names {metric.key!r}, but no episode ended with a number under it.{hint}", stacklevel=1
            )


def metric_names(envs: Envs) -> list[str]:
    """Return all that a summary of these envs' episodes may have."""
    returns = np.zeros(max(1, len(envs.spaces.agents)))
    episode = Episode(0, returns, 0, dict.fromkeys(envs.metric_names, 0.0))
    return [*summarize([episode], envs.spaces), *envs.metric_names]


def summarize(episodes: Sequence[Episode], spaces: Spaces) -> dict[str, float]:
    """Return the mean and deviation of return and length, and the mean of each `info` key.

    With many agents, "return" is the mean over the agents that took part, "team_return" their sum, and
    "return/<agent>" one agent's.
    """
    if not episodes:
        return {}
    returns = np.stack([episode.returns for episode in episodes])
    means, lengths = np.nanmean(returns, 1), [episode.length for episode in episodes]
    metrics = {
        "return": means.mean(),
        "return_std": means.std(),
        "length": np.mean(lengths),
        "length_std": np.std(lengths),
    }
    if spaces.multi_agent:
        metrics["team_return"] = np.nansum(returns, 1).mean()
        for agent, own in zip(spaces.agents, returns.T, strict=True):
            if not np.isnan(own).all():
                metrics[f"return/{agent}"] = np.nanmean(own)
    for key in dict.fromkeys(key for episode in episodes for key in episode.info):
        values = [episode.info[key] for episode in episodes if key in episode.info]
        count = len(episodes) if key == SUCCESS else len(values)  # An episode that does not say so has failed.
        metrics[f"info_{key}" if key in metrics else key] = np.sum(values) / count
    return {name: float(value) for name, value in metrics.items()}
