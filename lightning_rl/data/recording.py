"""Playing episodes with a policy and keeping every step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_rl.data.evaluation import LONGEST_UNLIMITED_EPISODE, in_env_units, shares
from lightning_rl.datasets.arrays import as_mapping
from lightning_rl.datasets.container import MASK, PartPath
from lightning_rl.datasets.writing import RecordedEpisode
from lightning_rl.envs.arrays import Array, as_numpy
from lightning_rl.envs.base import Envs
from lightning_rl.errors import UsageError
from lightning_rl.networks.modes import evaluating, full_precision
from lightning_rl.policy.acting import Acting
from lightning_rl.policy.actors import Actors, random_action
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Group
from lightning_rl.tensors import Arrays, Key, as_tensors, nest


def record(
    envs: Envs,
    actors: Actors,
    episodes: int,
    seed: int,
    noise: float = 0.0,
    explore: bool = False,
    settings: Mapping[str, object] | None = None,
) -> list[RecordedEpisode]:
    """Do as `record_agents` does, for an env with one agent."""
    if envs.spaces.multi_agent:
        raise UsageError(f"{envs.name} has several agents, and the dataset formats hold one agent's episodes.")
    return [agents[""] for agents in record_agents(envs, actors, episodes, seed, noise, explore, settings)]


def record_agents(
    envs: Envs,
    actors: Actors,
    episodes: int,
    seed: int,
    noise: float = 0.0,
    explore: bool = False,
    settings: Mapping[str, object] | None = None,
    device: torch.device | str = "cpu",
) -> list[dict[str, RecordedEpisode]]:
    """Play `episodes` whole episodes, a fixed share in each env, and return them in the order that they ended.

    Each holds the steps of every agent that took part, by its name. A single agent's name is empty.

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
    if envs.step_limit is None:
        envs.cut_at = LONGEST_UNLIMITED_EPISODE
    with isolated(seed), evaluating(actors.modules()), full_precision(torch.device(device)):
        acting = Acting(actors, envs.num_envs, device, explore, settings)
        envs.play_as(actors, explore)
        envs.start(seed)
        while len(active := np.flatnonzero(left)):
            seen = _on_host(envs.seen)
            actions = in_env_units(acting(seen), actors, envs.spaces)
            actions = {x.key("action"): _disturb(actions[x.key("action")], x, seen, noise) for x in groups}
            present = [each for env in active for each in recorders[env] if each.note_choice(seen, actions)]
            envs.step(actions, active)
            outcome, raw = _on_host(envs.outcome), {name: as_numpy(x) for name, x in envs.raw_rewards.items()}
            for recorder in present:
                recorder.note_outcome(outcome, raw)
            for env in active[outcome["done",][active, 0]]:
                finished.append({each.name: each.take_episode() for each in recorders[env] if each.rewards})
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
        self.group, self.name = group, name
        self.place = (env, group.agents.index(name)) if group.agents else (env,)
        self.frames: list[dict[PartPath, np.ndarray]] = []
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []

    def note_choice(self, seen: Arrays, actions: Arrays) -> bool:
        """Keep what the agent sees and does, and return whether it is there."""
        if self.group.agents and not seen[self.group.key("mask")][self.place]:
            return False
        self.frames.append(self._frame(seen))
        self.actions.append(self.group.action.to_env(actions[self.group.key("action")][self.place]))
        return True

    def note_outcome(self, outcome: Arrays, raw_rewards: dict[str, np.ndarray]) -> None:
        """Keep what the action led to, with the reward from beneath any reward wrappers."""
        self.rewards.append(raw_rewards.get(self.group.name, outcome[self.group.key("reward")])[self.place][0])
        self._final, self._terminated = self._frame(outcome), outcome[self.group.key("terminated")][self.place][0]

    def take_episode(self) -> RecordedEpisode:
        """Return the steps so far, and start again."""
        frames = (*self.frames, self._final)
        observations = {path: np.stack([frame[path] for frame in frames]) for path in self._final}
        actions = self.group.action.structured(np.stack(self.actions))
        masks = observations.pop(MASK) if self.group.masked else None
        episode = RecordedEpisode(observations, actions, np.array(self.rewards), bool(self._terminated), masks)
        self.frames, self.actions, self.rewards = [], [], []
        return episode

    def _frame(self, arrays: Arrays) -> dict[PartPath, np.ndarray]:
        """Copy the newest frame, and its mask."""
        parts = {}
        for part in self.group.observation:
            values = arrays[self.group.key("observation", part.name)][self.place]
            parts[part.path] = np.array(values[-1] if self.group.frame_stack > 1 else values, part.dtype)
        if self.group.masked:
            parts[MASK] = np.array(arrays[self.group.key("action_mask")][self.place], bool)
        return parts
