"""A batch of envs of any kind, behind one interface of preallocated arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from lightning_rl.envs.old_api import explain_old_api
from lightning_rl.envs.sizes import check_batch
from lightning_rl.errors import RunError
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Group, Spaces
from lightning_rl.tensors import Arrays, Key

DONE, IS_INIT = ("done",), ("is_init",)
EVERY_ENV = slice(None)


@dataclass(frozen=True)
class Episode:
    """The raw result of a finished episode.

    Attributes:
        returns: Each agent's summed reward, in the order of `Spaces.agents`; NaN for one that never took part.
        info: The chosen `info` keys' values at the last step. With many agents, the mean over each one's last step.
    """

    env: int
    returns: np.ndarray
    length: int
    info: dict[str, float]


class Envs(ABC):
    """Steps envs together and resets each one as it ends.

    Arrays are `[envs, (agents), ...]` under a rollout's keys, and are overwritten in place. A subclass writes
    observations, action masks and the state into `frame`, and the rest of a step's result into `outcome`.

    Attributes:
        seen: What the agents see now: a rollout's top-level entries.
        outcome: What the last step led to: the entries under "next". At an episode's end, the final observation.
        finished: The episodes that ended since the caller last emptied this list.
        step_limit: The number of steps after which an episode is cut, where known.
        gaps: Whether an agent can be absent at a step. Then "mask" says who is there.
        raw_reward: Under reward wrappers, the last step's reward from beneath them, which returns are summed from.
        normalizes_rewards: Whether a wrapper scales rewards by running statistics. These differ from env to env, so
            the agents are then shown the raw reward as the previous one.
        normalizes_observations: Whether a wrapper does so to observations.
    """

    # Whether an episode follows from its seed and its actions, so that it can be played again.
    replayable = True
    normalizes_rewards = normalizes_observations = False

    def __init__(self, name: str, spaces: Spaces, num_envs: int, step_limit: int | None, gaps: bool = False) -> None:
        check_batch(num_envs, spaces)
        self.name, self.spaces, self.num_envs, self.step_limit = name, spaces, num_envs, step_limit
        self.gaps = gaps or spaces.multi_agent
        self.cut_at: int | None = None  # A step limit that this class applies, for envs that cannot.
        self.info_keys: Sequence[str] = ()
        self.reward_fn: Callable[[np.ndarray], np.ndarray] | None = None
        self.raw_reward: np.ndarray | None = None
        self.frames, self.frames_per_step, self.seed = 0, num_envs, 0
        self.finished: list[Episode] = []
        self.episode_counts = np.zeros(num_envs, np.int64)
        self.everyone = np.arange(num_envs)
        self.lengths = np.zeros(num_envs, np.int64)
        self.returns = [np.zeros((num_envs, *group.agent_shape, 1)) for group in spaces.groups]
        self.took_part = [np.ones(returns.shape, bool) for returns in self.returns]
        self._allocate()

    def _allocate(self) -> None:
        self.frame: Arrays = {}
        self.seen: Arrays = {IS_INIT: np.ones((self.num_envs, 1), bool)}
        self.outcome: Arrays = {DONE: np.zeros((self.num_envs, 1), bool)}
        self._stacks: dict[Key, int] = {}
        for part in self.spaces.state:
            self.frame[part.key("state")] = self._zeros((), part.shape, part.stored_dtype)
        for group in self.spaces.groups:
            agents = group.agent_shape
            for part in group.observation:
                key = group.key("observation", part.name)
                self.frame[key] = self._zeros(agents, part.shape, part.stored_dtype)
                if group.frame_stack > 1:
                    self._stacks[key] = 1 + len(agents)
                    self.outcome[key] = self._zeros(agents, (group.frame_stack, *part.shape), part.stored_dtype)
            if group.masked:
                self.frame[group.key("action_mask")] = ~self._zeros(agents, (group.action.width,), bool)
            if self.gaps:
                self.frame[group.key("mask")] = ~self._zeros(agents, (1,), bool)
            self.seen[group.key("is_init")] = ~self._zeros(agents, (1,), bool)
            self.seen[group.key("previous_reward")] = self._zeros(agents, (1,), np.float32)
            self.outcome[group.key("reward")] = self._zeros(agents, (1,), np.float32)
            for flag in ("terminated", "truncated", "done"):
                self.outcome[group.key(flag)] = self._zeros(agents, (1,), bool)
        for key, values in self.frame.items():
            self.seen[key] = self.outcome.setdefault(key, values.copy()).copy()
        self._results = {
            group.name: (
                *(self.outcome[group.key(name)] for name in ("reward", "terminated", "truncated", "done")),
                self.seen[group.key("previous_reward")],
            )
            for group in self.spaces.groups
        }
        self._masks = {group.key("mask") for group in self.spaces.groups}
        self._floats = [key for key, values in self.outcome.items() if values.dtype.kind == "f"]

    def _zeros(self, agents: tuple[int, ...], shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.zeros((self.num_envs, *agents, *shape), dtype)

    @abstractmethod
    def _reset(self, indices: np.ndarray, seeds: list[int]) -> None:
        """Start new episodes in these envs, and write their rows of `frame`."""

    @abstractmethod
    def _step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        """Apply each group's actions, in the env's units. Envs whose index is not in `active` may be skipped.

        Write `frame`, with "mask" marking who acts next, and each group's "reward", "terminated" and "truncated".
        """

    @abstractmethod
    def _info(self, index: int, key: str) -> object:
        """Return an entry of one env's last `info`, or None."""

    @abstractmethod
    def close(self) -> None:
        """Release the envs."""

    def reseed(self, seed: int) -> None:  # noqa: B027
        """Seed envs that take one seed for all their episodes. The others get one with each reset."""

    def reward_statistics(self) -> list[list[list[float]]]:
        """Return what reward wrappers have gathered, for a checkpoint. It also works once the envs are closed."""
        return []

    def load_reward_statistics(self, statistics: list[list[list[float]]]) -> None:  # noqa: B027
        """Undo `reward_statistics`."""

    def start(self, seed: int) -> None:
        """Start the first episodes. Each episode's seed follows from `seed`, its env and its number."""
        self.seed = seed
        self.episode_counts[:] = 0
        self.reseed(seed)
        self.reset(self.everyone)

    def reset(self, indices: np.ndarray) -> None:
        """Start new episodes in these envs."""
        self._reset(indices, [derive_seed(self.seed, int(index), int(self.episode_counts[index])) for index in indices])
        self._begin(indices)

    def _begin(self, indices: np.ndarray) -> None:
        self.episode_counts[indices] += 1
        self.lengths[indices] = 0
        for key, values in self.frame.items():
            self._check_finite(key, values)
            first = values[indices]
            self.seen[key][indices] = np.expand_dims(first, self._stacks[key]) if key in self._stacks else first
        self.seen[IS_INIT][indices] = True
        for group, returns, took_part in zip(self.spaces.groups, self.returns, self.took_part, strict=True):
            returns[indices] = 0
            self.seen[group.key("is_init")][indices] = True
            self.seen[group.key("previous_reward")][indices] = 0
            if group.agents:
                took_part[indices] = self.seen[group.key("mask")][indices]

    def step(self, actions: Arrays, active: np.ndarray | None = None) -> None:
        """Apply each group's "action", given in policy units.

        Args:
            active: The indices of the envs whose results matter. The other rows hold nothing of meaning.
        """
        groups = self.spaces.groups
        active = self.everyone if active is None else active
        try:
            self._step([group.action.to_env(actions[group.key("action")]) for group in groups], active)
        except (ValueError, RunError) as error:
            explain_old_api(error, self.name)
            raise
        self.frames += self.frames_per_step
        self.lengths += 1
        self.seen[IS_INIT][:] = False
        self._push_frames()
        for key in self._floats:
            self._check_finite(key, self.outcome[key])
        for group, returns, took_part in zip(groups, self.returns, self.took_part, strict=True):
            self._settle(group, returns, took_part)
        done = self.outcome[DONE][:, 0]
        if self.spaces.multi_agent:
            done[:] = ~np.any([self.seen[group.key("mask")].any((1, 2)) for group in groups], 0)
        if np.count_nonzero(done):
            self._finish(np.flatnonzero(done), active)

    def _push_frames(self) -> None:
        for key, values in self.frame.items():
            if key in self._stacks:
                axis = self._stacks[key]
                older = self.seen[key][(EVERY_ENV,) * axis + (slice(1, None),)]
                np.concatenate([older, np.expand_dims(values, axis)], axis, out=self.outcome[key])
            else:
                self.outcome[key][:] = values
            if key not in self._masks:  # `_settle` still needs to know who acted.
                self.seen[key][:] = self.outcome[key]

    def _settle(self, group: Group, returns: np.ndarray, took_part: np.ndarray) -> None:
        """Work out who ended, who goes on and who has joined, and count the rewards."""
        reward, terminated, truncated, done, previous_reward = self._results[group.name]
        raw = reward if self.raw_reward is None else self.raw_reward
        returns += raw
        previous_reward[:] = raw if self.normalizes_rewards else reward
        if self.reward_fn is not None:
            reward[:] = self.reward_fn(reward)
            self._check_finite(group.key("reward"), reward)
        cut = None if self.cut_at is None else (self.lengths >= self.cut_at).reshape(-1, *[1] * (reward.ndim - 1))
        if cut is not None:
            truncated |= cut
        np.logical_or(terminated, truncated, out=done)
        if not self.gaps:
            return
        acted, acts_next = self.seen[group.key("mask")], self.frame[group.key("mask")]
        going_on = acted & ~done
        joined = acts_next & ~going_on
        terminated |= ~acted
        done |= ~acted
        # Under "next" the mask marks those whose value counts, which includes an agent stopped by a time limit.
        self.outcome[group.key("mask")][:] = (acted & ~terminated) | (acts_next & ~acted)
        acted[:] = acts_next if cut is None else acts_next & ~cut
        if group.agents:
            took_part |= acted
            self.seen[group.key("is_init")][:] = joined
            for key in self._stacks.keys() & {group.key("observation", part.name) for part in group.observation}:
                self.seen[key][joined[..., 0]] = self.frame[key][joined[..., 0]][:, None]

    def _finish(self, ended: np.ndarray, active: np.ndarray) -> None:
        for index in ended:
            if index in active:
                self.record(int(index))
        self._restart(ended, active)

    def _restart(self, ended: np.ndarray, active: np.ndarray) -> None:
        """Start the next episode in envs that have just ended."""
        self.reset(np.intersect1d(ended, active) if len(active) < self.num_envs else ended)

    def record(self, index: int) -> None:
        """Add the episode that one env is in to `finished`."""
        self.finished.append(self.episode(index))

    def episode(self, index: int) -> Episode:
        """Return the episode that one env is in, as far as it has come."""
        returns = [
            np.where(part[index], total[index], np.nan)
            for total, part in zip(self.returns, self.took_part, strict=True)
        ]
        values = {key: self._info(index, key) for key in self.info_keys}
        info = {key: number for key, value in values.items() if math.isfinite(number := _as_number(value))}
        return Episode(index, np.concatenate(returns).ravel(), int(self.lengths[index]), info)

    def _check_finite(self, key: Key, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:
            index = np.argwhere(~np.isfinite(values))[0]
            group = next((group for group in self.spaces.groups if group.agents and group.name == key[0]), None)
            agent = f" for agent {group.agents[index[1]]!r}" if group else ""
            raise RunError(
                f"{self.name} (env {index[0]} of {self.num_envs}) gave {values[tuple(index)]} in "
                f"{'.'.join(key[bool(group) :])!r}{agent} at frame {self.frames}. It was not trained on. Mend the env."
            )


def _as_number(value: object) -> float:
    try:
        return float(np.mean(np.asarray(value, np.float64)))
    except (TypeError, ValueError):
        return math.nan
