"""Playing whole episodes with a policy, keeping their steps, and the metrics that describe them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_rl.data.rules import Rule, RulePlayer
from lightning_rl.datasets.arrays import as_mapping
from lightning_rl.datasets.container import MASK, PartPath
from lightning_rl.datasets.formats.writing import RecordedEpisode
from lightning_rl.envs.arrays import Array, as_numpy
from lightning_rl.envs.backends.base import SelfPlay
from lightning_rl.envs.batch import Envs
from lightning_rl.envs.episodes import SUCCESS, Episode, info_metrics, step_costs
from lightning_rl.errors import UsageError
from lightning_rl.networks.modes import evaluating, full_precision
from lightning_rl.policy.actors import Acting, Actors, random_action
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Group, Spaces
from lightning_rl.tensors import Arrays, Key, as_tensors, nest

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
    first_number: int = 0,
) -> list[Episode]:
    """Play `episodes` episodes in all, stepping the envs as one batch. Training's random streams are not moved.

    Each env plays a fixed share, since taking the first episodes to finish would favour short ones. They are returned
    env by env.

    Args:
        settings: Values for the actors' settings: one number, or one for each env.
        first_number: As for `Envs.start`.
    """
    with isolated(seed), evaluating(list(actors.modules())), full_precision(torch.device(device)):
        acting = Acting(actors, envs.num_envs, device, explore, settings)

        def step(active: np.ndarray) -> None:
            with torch.inference_mode():
                actions = acting(envs.seen)
            envs.step(in_env_units(actions, actors, envs.spaces), active)

        envs.start(seed, first_number, SelfPlay(actors, explore))
        return _play_out(envs, episodes, step)


def play_rule(envs: Envs, rule: Rule, episodes: int, seed: int) -> list[Episode]:
    """Do as `play` does, with the user's own code as the policy."""
    with isolated(seed):
        player = RulePlayer(rule, envs)
        envs.start(seed, self_play=SelfPlay(Actors(), explore=False, player=player))
        return _play_out(envs, episodes, lambda active: envs.step(player.actions(active), active, in_env_units=True))


def _play_out(envs: Envs, episodes: int, step: Callable[[np.ndarray], None]) -> list[Episode]:
    """Call `step` with the envs that have yet to finish their share, until there are none."""
    left = shares(episodes, envs.num_envs)
    played: list[Episode] = []
    envs.statistics.take_finished()
    while len(active := left.nonzero()[0]):
        step(active)
        if envs.traits.step_limit is None and envs.progress.longest >= LONGEST_UNLIMITED_EPISODE:
            _cut_endless(envs, active[envs.progress.lengths[active] >= LONGEST_UNLIMITED_EPISODE])
        for episode in envs.statistics.take_finished():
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
        envs.statistics.record(endless)
        envs.reset(endless)


def normalized_score(metrics: dict[str, float], reference: Sequence[float] | None) -> dict[str, float]:
    """Add "normalized_score" to a summary, if the returns that count as 0 and as 100 are known."""
    if not reference:
        return metrics
    low, high = reference
    return metrics | {"normalized_score": 100 * (metrics["return"] - low) / (high - low)}


def warn_of_missing_infos(envs: Envs, episodes: Sequence[Episode]) -> None:
    """Warn of each of `info_keys` that the envs have not given."""
    for metric in info_metrics(envs.traits.info_keys):
        if metric.reduction != "last" and not envs.statistics.infos.given[metric.key].any():
            warnings.warn(f"info_keys names {metric.key!r}, but no step had a number under it.", stacklevel=1)
        elif not any(metric.name in episode.info for episode in episodes):
            hint = " After a colon, it takes last, sum or mean." if ":" in metric.key else ""
            warnings.warn(
                f"info_keys names {metric.key!r}, but no episode ended with a number under it.{hint}", stacklevel=1
            )


def metric_names(envs: Envs) -> list[str]:
    """Return all that a summary of these envs' episodes may have."""
    returns = np.zeros(max(1, len(envs.spaces.agents)))
    episode = Episode(0, returns, 0, dict.fromkeys(envs.statistics.metric_names, 0.0))
    return [*summarize([episode], envs.spaces), *envs.statistics.metric_names]


def summarize(episodes: Sequence[Episode], spaces: Spaces) -> dict[str, float]:
    """Return the mean and deviation of return and length, and the mean of each `info` key.

    With many agents, "return" is the mean over the agents that took part, "team_return" their sum, and
    "return/<agent>" one agent's.
    """
    if not episodes:
        return {}
    returns = np.array([episode.returns for episode in episodes])
    means = np.nanmean(returns, 1) if spaces.multi_agent else returns[:, 0]
    lengths = np.array([episode.length for episode in episodes])
    metrics = {
        "return": means.mean(),
        "return_std": means.std(),
        "length": lengths.mean(),
        "length_std": lengths.std(),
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


def by_episode(episodes: Sequence[Episode], spaces: Spaces) -> dict[str, np.ndarray]:
    """Return each episode's part in the means of `summarize`, with NaN where it has no value for a metric."""
    rows = [summarize([episode], spaces) for episode in episodes]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("return_std", "length_std"))
    columns = {name: np.array([row.get(name, 0.0 if name == SUCCESS else np.nan) for row in rows]) for name in names}
    return columns | {"cost": step_costs(episodes, spaces)} if spaces.cost else columns


def record_agents(
    envs: Envs,
    actors: Actors,
    episodes: int,
    seed: int,
    noise: float = 0.0,
    explore: bool = False,
    settings: Mapping[str, object] | None = None,
    device: torch.device | str = "cpu",
    first_number: int = 0,
) -> list[dict[str, RecordedEpisode]]:
    """Play `episodes` whole episodes, a fixed share in each env, and return them in the order that they ended.

    Each holds the steps of every agent that took part, by its name. A single agent's name is empty. An agent that ends
    and comes back has an entry for each life: the second is under "name#2", and so on.

    Args:
        noise: For continuous actions, the deviation of added Gaussian noise in half-widths of the bounds. For discrete
            ones, the chance of a random legal action. An action with both kinds of parts gets both.
    """
    groups = envs.spaces.groups
    if noise > 1 and not all(group.action.continuous for group in groups):
        raise UsageError(f"With discrete actions, noise is the chance of a random one and at most 1, not {noise:g}.")
    left = shares(episodes, envs.num_envs)
    recorders = [
        [_Recorder(group, env, name) for group in groups for name in group.agents or [""]] for env in range(len(left))
    ]
    finished = []
    with isolated(seed), evaluating(actors.modules()), full_precision(torch.device(device)):
        acting = Acting(actors, envs.num_envs, device, explore, settings)
        envs.start(seed, first_number, SelfPlay(actors, explore), LONGEST_UNLIMITED_EPISODE)
        while len(active := np.flatnonzero(left)):
            seen = _on_host(envs.seen)
            actions = in_env_units(acting(seen), actors, envs.spaces)
            actions = {x.key("action"): _disturb(actions[x.key("action")], x, seen, noise) for x in groups}
            sent = {x.name: x.action.to_env(actions[x.key("action")]) for x in groups}
            present = [each for env in active.tolist() for each in recorders[env] if each.note_choice(seen, sent)]
            envs.step(actions, active)
            outcome = _on_host(envs.outcome)
            raw = {name: as_numpy(x) for name, x in envs.backend.buffers.raw_rewards.items()}
            for recorder in present:
                recorder.note_outcome(outcome, envs.seen, raw)
            for env in active[outcome["done",][active, 0]]:
                finished.append({name: life for each in recorders[env] for name, life in each.take_lives().items()})
                left[env] -= 1
    return finished


def as_arrays_by_role(episode: RecordedEpisode) -> dict[str, Any]:
    """Return an episode as a `TrajectoryDataModule` reads it. The observations end with the final one."""
    observations = nest({("observations", *map(str, path)): part for path, part in episode.observations.items()})
    terminated, truncated = episode.flags()
    steps = {"rewards": episode.rewards, "terminated": terminated, "truncated": truncated}
    if episode.masks is not None:
        steps["action_mask"] = episode.masks
    return observations | {"actions": as_mapping(episode.actions)} | steps


def _on_host(arrays: Mapping[Key, Array]) -> Arrays:
    return {key: as_numpy(values) for key, values in arrays.items()}


def _disturb(actions: np.ndarray, group: Group, seen: Arrays, noise: float) -> np.ndarray:
    reals = group.action.size - len(group.action.choices)
    noisy = actions[..., :reals] + noise * torch.randn(*actions.shape[:-1], reals).numpy()
    if group.action.continuous:
        return noisy
    random = random_action(group, group.of(nest(as_tensors(seen)))).numpy()
    actions = np.where(torch.rand(*actions.shape[:-1], 1).numpy() < noise, random, actions)
    actions[..., :reals] = noisy
    return actions


class _Recorder:
    """Keeps the steps of one agent in one env."""

    def __init__(self, group: Group, env: int, name: str) -> None:
        self.group = group
        self.name = name
        self.place = (env, group.agents.index(name)) if group.agents else (env,)
        self._frames: list[dict[PartPath, np.ndarray]] = []
        self._actions: list[np.ndarray] = []
        self._rewards: list[float] = []
        self._lives: list[RecordedEpisode] = []

    def note_choice(self, seen: Arrays, sent: Mapping[str, np.ndarray]) -> bool:
        """Keep what the agent sees, and its part of each group's actions in the env's units. Return if it is there."""
        if self.group.agents and not seen[self.group.key("mask")][self.place]:
            return False
        self._frames.append(self._frame(seen))
        self._actions.append(sent[self.group.name][self.place])
        return True

    def note_outcome(self, outcome: Arrays, present: Mapping[Key, Array], raw_rewards: dict[str, np.ndarray]) -> None:
        """Keep what the action led to, with the reward from beneath any reward wrappers.

        Args:
            present: `Envs.seen` after the step, whose masks say who goes on.
        """
        group = self.group
        self._rewards.append(raw_rewards.get(group.name, outcome[group.key("reward")])[self.place][0])
        has_ended = outcome[group.key("done")][self.place][0]
        has_left = bool(group.agents) and not present[group.key("mask")][self.place][0]
        if has_ended or has_left or outcome["done",][self.place[0], 0]:
            self._end_life(self._frame(outcome), bool(outcome[group.key("terminated")][self.place][0]))

    def _end_life(self, final: dict[PartPath, np.ndarray], terminated: bool) -> None:
        observations = {path: np.stack([frame[path] for frame in (*self._frames, final)]) for path in final}
        actions = self.group.action.structured(np.stack(self._actions))
        masks = observations.pop(MASK) if self.group.masked else None
        self._lives.append(RecordedEpisode(observations, actions, np.array(self._rewards), terminated, masks))
        self._frames = []
        self._actions = []
        self._rewards = []

    def take_lives(self) -> dict[str, RecordedEpisode]:
        """Return the agent's lives in an episode that has ended, and start again."""
        lives = self._lives
        self._lives = []
        return {self.name if number == 1 else f"{self.name}#{number}": life for number, life in enumerate(lives, 1)}

    def _frame(self, arrays: Arrays) -> dict[PartPath, np.ndarray]:
        """Copy the newest frame, and its mask."""
        parts = {}
        for part in self.group.observation:
            values = arrays[self.group.key("observation", part.name)][self.place]
            parts[part.path] = np.array(values[-1] if self.group.frame_stack > 1 else values, part.dtype)
        for part in self.group.privileged:
            parts[part.path] = np.array(arrays[self.group.of_all_agents(part).key("state")][self.place], part.dtype)
        if self.group.masked:
            parts[MASK] = np.array(arrays[self.group.key("action_mask")][self.place], bool)
        return parts
