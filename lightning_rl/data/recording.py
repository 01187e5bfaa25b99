"""Playing episodes with a policy and keeping every step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_rl.data.evaluation import LONGEST_UNLIMITED_EPISODE, in_env_units, shares
from lightning_rl.datasets.container import PartPath
from lightning_rl.datasets.writing import RecordedEpisode
from lightning_rl.envs.base import Envs
from lightning_rl.errors import UsageError
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.acting import Acting
from lightning_rl.policy.actors import Actors, random_action
from lightning_rl.seeding import isolated
from lightning_rl.spaces import Group
from lightning_rl.tensors import Arrays, as_tensors, nest

ACTION = ("action",)


def record(
    envs: Envs,
    actors: Actors,
    episodes: int,
    seed: int,
    noise: float = 0.0,
    explore: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> list[RecordedEpisode]:
    """Play `episodes` whole episodes, a fixed share in each env, and return them in the order that they ended.

    Args:
        noise: For continuous actions, the deviation of added Gaussian noise in half-widths of the bounds. For discrete
            ones, the chance of a random legal action.
    """
    if envs.spaces.multi_agent:
        raise UsageError(f"{envs.name} has several agents, and the dataset formats hold one agent's episodes.")
    group = envs.spaces.groups[0]
    if noise > 1 and not group.action.continuous:
        raise UsageError(f"With discrete actions, noise is the chance of a random one and at most 1, not {noise:g}.")
    left = shares(episodes, envs.num_envs)
    steps: list[list[tuple[Any, ...]]] = [[] for _ in left]
    finished: list[RecordedEpisode] = []
    if envs.step_limit is None:
        envs.cut_at = LONGEST_UNLIMITED_EPISODE
    with isolated(seed), evaluating(list(actors.modules())):
        acting = Acting(actors, envs.num_envs, "cpu", explore, settings)
        envs.start(seed)
        while len(active := np.flatnonzero(left)):
            before = {index: _observation(group, envs.seen, index) for index in active.tolist()}
            chosen = _disturb(in_env_units(acting(envs.seen), actors, envs.spaces)[ACTION], group, envs.seen, noise)
            envs.step({ACTION: chosen}, active)
            sent = group.action.to_env(chosen)
            for index in active.tolist():
                steps[index].append((before[index], sent[index], envs.outcome["reward",][index, 0]))
                if envs.outcome["done",][index, 0]:
                    finished.append(_episode(steps[index], group, envs.outcome, index))
                    steps[index] = []
                    left[index] -= 1
    return finished


def _disturb(actions: np.ndarray, group: Group, seen: Arrays, noise: float) -> np.ndarray:
    if group.action.continuous:
        return actions + noise * torch.randn(actions.shape).numpy()
    random = random_action(group, nest(as_tensors(seen))).numpy()
    return np.where(torch.rand(len(actions), 1).numpy() < noise, random, actions)


def _observation(group: Group, arrays: Arrays, index: int) -> dict[PartPath, np.ndarray]:
    """Copy one env's newest frame."""
    parts = {}
    for part in group.observation:
        values = arrays[group.key("observation", part.name)][index]
        parts[part.path] = np.array(values[-1] if group.frame_stack > 1 else values, part.dtype)
    return parts


def _episode(steps: list[tuple[Any, ...]], group: Group, outcome: Arrays, index: int) -> RecordedEpisode:
    frames, actions, rewards = zip(*steps, strict=True)
    frames = (*frames, _observation(group, outcome, index))
    observations = {path: np.stack([frame[path] for frame in frames]) for path in frames[0]}
    return RecordedEpisode(observations, np.stack(actions), np.array(rewards), bool(outcome["terminated",][index, 0]))
