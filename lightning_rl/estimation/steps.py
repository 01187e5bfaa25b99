"""A log's transitions as plain matrices, and the actions that a policy would take along them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lightning_rl.datasets import LoggedActions
from lightning_rl.datasets.container import MASK, Parts, Trajectories
from lightning_rl.datasets.selection import require_episodes, require_rewards
from lightning_rl.errors import UsageError
from lightning_rl.labelled import by_name
from lightning_rl.networks.encoder import Encoder, one_hot
from lightning_rl.policy import Policy
from lightning_rl.policy.actors import Acting
from lightning_rl.spaces import Composite, Group, Space
from lightning_rl.tensors import Arrays, as_tensors, nest

# Of a larger log, a random sample of this size is used.
MOST_STEPS = 100_000
MOST_STARTS = 10_000
LARGEST_OBSERVATION = 256
BLOCK = 8192


class Steps:
    """A sample of a log's steps. Its *places* are where each of them led, and then the starts of episodes.

    Attributes:
        states: The standardised observation of each transition.
        actions: Continuous ones with the log's range as [-1, 1], and discrete ones as one-hot codes.
        places: The standardised observation at each place.
        episodes: The episode of each transition.
        open_ended: Whether the log lacks what followed each. Its reward counts, and its place means nothing.
        started: The episode of each start.
    """

    def __init__(self, data: Trajectories, group: Group, rng: np.random.Generator) -> None:
        rewards = require_rewards(data)
        require_episodes(data, "the estimate")
        size = sum(part.size for part in group.observation)
        if size > LARGEST_OBSERVATION or any(part.is_image for part in group.observation):
            raise UsageError(
                f"{data.source}: the estimate compares observations as vectors of up to {LARGEST_OBSERVATION} numbers, "
                "and these are images or larger. Evaluate the policy in an env."
            )
        if group.action.mixed:
            raise UsageError(
                f"{data.source}: the estimate cannot compare actions with both continuous and discrete parts, such as "
                f"{group.action}. Evaluate the policy in an env."
            )
        rows = _at_most(data.steps, MOST_STEPS, rng)
        origins = np.unique(data.origins)
        self.started = origins[_at_most(len(origins), MOST_STARTS, rng)]
        self.data = data
        self.group = group
        self.episodes = data.episode_of(rows)
        self.rewards = rewards[rows].astype(np.float32)
        self.terminal = data.is_terminal(rows)
        self.open_ended = rows - data.starts[self.episodes] == data.usable_lengths[self.episodes]
        following = data.next_observations(rows)
        first = data.starts[self.started]
        self._observed = {path: np.concatenate([following[path], x[first]]) for path, x in data.observations.items()}
        states = self._vectors({path: part[rows] for path, part in data.observations.items()})
        mean = states.mean(0, dtype=np.float64)
        deviation = states.std(0, dtype=np.float64)
        deviation = np.where(deviation > 0, deviation, 1.0)
        self.states = ((states - mean) / deviation).astype(np.float32)
        self.places = ((self._vectors(self._observed) - mean) / deviation).astype(np.float32)
        logged = LoggedActions(data, group.action).in_env_units(rows)
        self._range = Space.box(logged.shape[1:], logged.min(0), logged.max(0))
        self.actions = self._codes(logged)

    def __len__(self) -> int:
        return len(self.states)

    def _by_key(self, parts: Parts, group: Group) -> Arrays:
        shaped = ((part, parts[part.path].reshape(-1, *part.shape)) for part in group.observation)
        return {part.key("observation"): values.astype(part.stored_dtype) for part, values in shaped}

    def _vectors(self, parts: Parts) -> np.ndarray:
        observation = nest(as_tensors(self._by_key(parts, self.group)))["observation"]
        return Encoder(self.group.observation, "none")(observation).vector.numpy()

    def _codes(self, actions: np.ndarray) -> np.ndarray:
        space = self.group.action
        if space.continuous:
            return self._range.from_env(actions.reshape(-1, space.size))
        return one_hot(torch.from_numpy(space.from_env(actions.reshape(-1, *space.shape))), space.choices).numpy()

    def actions_of(self, policy: Policy | Callable[[Any], Any]) -> np.ndarray:
        """Return the deterministic policy's action at each place, in the form of `actions`."""
        chosen = []
        for start in range(0, len(self.places), BLOCK):
            parts = {path: part[start : start + BLOCK] for path, part in self._observed.items()}
            chosen.append(self._act(policy, parts) if isinstance(policy, Policy) else self._call(policy, parts))
        actions = np.concatenate(chosen)
        if not np.isfinite(actions).all():
            raise UsageError("The policy gives actions that are not finite, so it has no return.")
        return self._codes(actions)

    def _act(self, policy: Policy, parts: Parts) -> np.ndarray:
        group = policy.spaces.groups[0]
        count = len(next(iter(parts.values())))
        seen = self._by_key(parts, group)
        seen |= {("is_init",): np.ones((count, 1), bool), ("previous_reward",): np.zeros((count, 1), np.float32)}
        if not group.action.continuous:
            seen[MASK] = parts.get(MASK, np.ones((count, group.action.width))).astype(bool)
        with torch.no_grad():
            actions = group.action.to_env(Acting(policy.actors, count, policy.device, explore=False)(seen)["action",])
        return self._flat(group.action.structured(actions))

    def _flat(self, actions: object) -> np.ndarray:
        """Put the parts of Dict and Tuple actions side by side."""
        return np.asarray(self.group.action.pick(actions) if isinstance(self.group.action, Composite) else actions)

    def _call(self, function: Callable[..., Any], parts: Parts) -> np.ndarray:
        space = self.group.action
        count = len(next(iter(parts.values())))
        shown = {(): parts[()]} if () in parts else parts
        given = nest({("all", *map(str, path)): part.copy() for path, part in shown.items()})["all"]
        masks = {"action_mask": parts[MASK] != 0} if MASK in parts and _takes_mask(function) else {}
        actions = self._flat(function(given, **masks))
        if actions.size != count * space.size:
            raise UsageError(
                f"A function that is estimated takes a batch of observations and gives an action of {space} for each. "
                f"For {count} it gave an array of shape {actions.shape}."
            )
        if actions.dtype.kind in "OU":
            actions = self._from_categories(actions.reshape(count, -1))
        return actions.reshape(count, *space.shape)

    def _from_categories(self, cells: np.ndarray) -> np.ndarray:
        names = self.data.action_names or ()
        if len(names) != cells.shape[1]:
            raise UsageError(
                f"A function that is estimated gave {cells[0].tolist()}, but the log's actions are numbers."
            )
        return by_name(dict(zip(names, cells.T, strict=True)), names, (len(names),), self.data.categories, False)


def _takes_mask(function: Callable[..., Any]) -> bool:
    with suppress(ValueError):  # Some built-in functions have no signature.
        return "action_mask" in inspect.signature(function).parameters
    return False


def _at_most(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return np.arange(total) if total <= count else np.sort(rng.choice(total, count, replace=False))
