"""A batch of envs of any kind, behind one interface of preallocated arrays."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from lightning_rl.envs.access import Access, Attributes
from lightning_rl.envs.arrays import Array, NumpyArrays, TensorArrays
from lightning_rl.envs.episodes import Episode, InfoReport, Snapshot, as_number, read_episodes
from lightning_rl.envs.lookup import explain_old_api
from lightning_rl.envs.sizes import check_batch
from lightning_rl.errors import RunError
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Group, Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Key

if TYPE_CHECKING:
    from lightning_rl.envs.opponents.roles import Scoreboard
    from lightning_rl.policy.actors import Actors


ACTION = ("action",)


class FiniteChecks:
    """Checks arrays at once. Tensors wait for the one read of each step, so that the host waits only once."""

    def __init__(self, envs: "Envs") -> None:
        self.envs, self._in_tensors = envs, envs.device is not None
        self._unchecked: list[tuple[Key, torch.Tensor]] = []

    def check(self, key: Key, values: Array) -> None:
        """Check an entry of a step, or with `ACTION` what the policy chose."""
        if self._in_tensors:
            self._unchecked.append((key, values.clone()))
        elif np.count_nonzero(np.isfinite(values)) < values.size:
            raise self._error(key, values)

    def read(self, done: torch.Tensor) -> np.ndarray:
        """Bring `done` to the host, and in the same copy the outcome of the checks that were put off."""
        unchecked, self._unchecked = self._unchecked, []
        sound = torch.stack([values.isfinite().all() for _, values in unchecked])
        flags = np.array(torch.cat([done, sound]).tolist())
        for index in np.flatnonzero(~flags[len(done) :]):
            key, values = unchecked[index]
            raise self._error(key, values.numpy(force=True))
        return flags[: len(done)]

    def _error(self, key: Key, values: np.ndarray) -> RunError:
        envs, index = self.envs, np.argwhere(~np.isfinite(values))[0]
        if key is ACTION:
            return RunError(
                f"The policy gave {envs.name} an action of {values[tuple(index)]} at frame {envs.frames}, so its "
                "weights have diverged. Try a lower lr, or observations and rewards of a smaller scale."
            )
        group = next((group for group in envs.spaces.groups if group.agents and group.name == key[0]), None)
        agent = f" for agent {group.agents[index[1]]!r}" if group else ""
        return RunError(
            f"{envs.name} (env {index[0]} of {envs.num_envs}) gave {values[tuple(index)]} in "
            f"{'.'.join(key[bool(group) :])!r}{agent} at frame {envs.frames}. It was not trained on. Mend the env."
        )


class EarlyLimit:
    """Warns, once, if an env truncates two episodes in a row at the same length, short of `asked`."""

    def __init__(self, asked: int) -> None:
        self.asked, self._cut_at = asked, 0

    def note(self, envs: "Envs", ended: np.ndarray) -> None:
        """Look at the episodes that have just ended."""
        for index in ended[envs.lengths[ended] < self.asked].tolist():
            if any(envs.outcome[group.key("truncated")][index].any() for group in envs.spaces.groups):
                before, self._cut_at = self._cut_at, int(envs.lengths[index])
                if before == self._cut_at and self.asked:
                    self.asked = 0
                    warnings.warn(
                        f"{envs.name} cuts its episodes after {before} steps, whatever max_episode_steps says. Raise "
                        "its own limit through env_kwargs, such as dm_control's {task_kwargs: {time_limit: SECONDS}}.",
                        stacklevel=1,
                    )


DONE, IS_INIT = ("done",), ("is_init",)
EVERY_ENV = slice(None)
# Keys that stand beside the groups in a rollout or a batch.
RESERVED = {"next", "state", "is_init", "done", "mask", "window", "weight", "index", "steps_ahead", "leash"}


class Envs(ABC):
    """Steps envs together and resets each one as it ends.

    Arrays are `[envs, (agents), ...]` under a rollout's keys, and are overwritten in place. A subclass writes
    observations, action masks and the state into `frame`, and the rest of a step's result into `outcome`.

    Args:
        device: For envs that live in tensors, where those are. The arrays are then tensors too. The host reads from
            them once a step, to learn which episodes ended and whether all numbers were finite.

    Attributes:
        seen: What the agents see now: a rollout's top-level entries.
        outcome: What the last step led to: the entries under "next". At an episode's end, the final observation.
        step_limit: The number of steps after which an episode is cut, where known.
        early_limit: Watches for a shorter limit than the user asked for, if they asked for one.
        attributes: Reaches the envs' attributes and methods.
        gaps: Whether an agent can be absent at a step. Then "mask" says who is there.
        raw_rewards: Where wrappers shape rewards, each group's last reward without that. Returns are summed from it.
        reward_wrappers: The names of the task's own Gymnasium reward wrappers, or of TorchRL's shaping transforms.
        normalizes_rewards: Whether a wrapper scales rewards by running statistics. These differ from env to env, so
            the agents are then shown the raw reward as the previous one.
        faults: Why a new run must not train in these envs, each with its fix.
    """

    # Whether an episode follows from its seed and its actions, so that it can be played again.
    replayable = True
    normalizes_rewards = False
    reward_wrappers: tuple[str, ...] = ()
    steps_as_a_batch = False  # Whether `_step` gets Dict and Tuple actions as flat rows, and not as one object each.
    keeps_its_size = False  # Whether the env came as a batch whose size cannot be chosen.
    first_number = 0  # Where ranks share episodes out, the number of the first env among those of all ranks.
    user_owned = False  # Whether the env is an instance of the user's.
    plays_itself = False  # Whether the policy's own weights act inside the env, and so must be in its process.
    scoreboard: "Scoreboard | None" = None

    def __init__(
        self,
        name: str,
        spaces: Spaces,
        num_envs: int,
        step_limit: int | None,
        gaps: bool = False,
        device: torch.device | None = None,
    ) -> None:
        check_batch(num_envs, spaces)
        self.device, self.arrays = device, NumpyArrays() if device is None else TensorArrays(device)
        self.name, self.spaces, self.num_envs, self.step_limit = name, spaces, num_envs, step_limit
        self.gaps = gaps or spaces.multi_agent
        self.cut_at: int | None = None  # A step limit that this class applies, for envs that cannot.
        self.early_limit: EarlyLimit | None = None
        self.faults: list[str] = []
        self._watcher: Callable[[Envs], None] | None = None
        self._watched_keys: list[Key] = []
        self.info_keys = ()
        self.attributes, self._finite = Attributes(self), FiniteChecks(self)
        self.reward_fn: Callable[[Array], Array] | None = None
        self.raw_rewards: dict[str, Array] = {}
        self.frames, self.frames_per_step, self.seed = 0, num_envs, 0
        self._finished: list[Episode] = []
        self._unread: list[Snapshot] = []
        self.episode_counts = np.zeros(num_envs, np.int64)
        self.everyone = np.arange(num_envs)
        self.lengths = np.zeros(num_envs, np.int64)
        self.returns = [self._zeros(group.agent_shape, (1,), np.float64) for group in spaces.groups]
        self.took_part = [~self._zeros(group.agent_shape, (1,), bool) for group in spaces.groups]
        self._allocate()

    def _allocate(self) -> None:
        self.frame: dict[Key, Array] = {}
        self.seen: dict[Key, Array] = {IS_INIT: ~self._zeros((), (1,), bool)}
        self.outcome: dict[Key, Array] = {DONE: self._zeros((), (1,), bool)}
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
                self.frame[group.key("action_mask")] = ~self._zeros(agents, (group.action.mask_size,), bool)
            if self.gaps:
                self.frame[group.key("mask")] = ~self._zeros(agents, (1,), bool)
            self.seen[group.key("is_init")] = ~self._zeros(agents, (1,), bool)
            self.seen[group.key("previous_reward")] = self._zeros(agents, (1,), np.float32)
            self.outcome[group.key("reward")] = self._zeros(agents, (1,), np.float32)
            for flag in ("terminated", "truncated", "done"):
                self.outcome[group.key(flag)] = self._zeros(agents, (1,), bool)
        for key, values in self.frame.items():
            self.seen[key] = deepcopy(self.outcome.setdefault(key, deepcopy(values)))
        self._results = {
            group.name: (
                *(self.outcome[group.key(name)] for name in ("reward", "terminated", "truncated", "done")),
                self.seen[group.key("previous_reward")],
            )
            for group in self.spaces.groups
        }
        self._masks = {group.key("mask") for group in self.spaces.groups}
        self._floats = [key for key, values in self.outcome.items() if "float" in str(values.dtype)]

    def _keep_raw_rewards(self) -> None:
        """Allocate `raw_rewards`, which `_step` must then write."""
        self.raw_rewards = {x.name: self._zeros(x.agent_shape, (1,), np.float32) for x in self.spaces.groups}

    def _zeros(self, agents: tuple[int, ...], shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.arrays.zeros((self.num_envs, *agents, *shape), dtype)

    @abstractmethod
    def _reset(self, indices: np.ndarray, seeds: list[int]) -> None:
        """Start new episodes in these envs, and write their rows of `frame`."""

    @abstractmethod
    def _step(self, actions: list[Array], active: np.ndarray) -> None:
        """Apply each group's actions, in the env's units. Envs whose index is not in `active` may be skipped.

        Write `frame`, with "mask" marking who acts next, and each group's "reward", "terminated" and "truncated".
        """

    @abstractmethod
    def _info(self, index: int, key: str) -> object:
        """Return an entry of one env's last `info`, or None."""

    @abstractmethod
    def access(self) -> Access:
        """Return the way to the envs' attributes and methods."""

    @abstractmethod
    def _close(self) -> None:
        """Release the envs."""

    def close(self) -> None:
        """Release the envs, unless they are the user's own instance."""
        if not self.user_owned:
            self._close()

    def play_as(self, actors: "Actors", explore: bool, training: bool = False) -> None:  # noqa: B027
        """Tell envs in which the policy meets itself what it is, and whether the coming episodes are for training."""

    def own_state(self) -> State:
        """Return what it takes, beside seeds and actions, to play the episodes in progress again."""
        return {}

    def replaying(self, state: State) -> AbstractContextManager[None]:
        """Return the context in which episodes are played again, given an earlier `own_state`."""
        return nullcontext()

    def info(self, index: int, key: str) -> object:
        """Return an entry of one env's last `info`, or None. Dots lead into nested dicts."""
        return self._info(index, key) if self._may_have_info(key) else None

    def lacks_final_observation(self) -> bool:
        """Whether an episode has just ended with no final observation, so that the one before stands in."""
        return False

    def watch_steps(
        self, watcher: Callable[["Envs"], None] | None, shapes: Mapping[Key, tuple[int, ...]] | None = None
    ) -> None:
        """Call `watcher` after each step and before any reset, in place of an earlier one.

        Args:
            shapes: Further entries of `outcome`, which it writes.
        """
        for key in self._watched_keys:
            del self.outcome[key]
        self._watcher = watcher
        self._watched_keys = list(shapes or {})
        self.outcome |= {key: self._zeros((), shape, np.float32) for key, shape in (shapes or {}).items()}

    def _info_column(self, key: str) -> Array:
        """Return each env's number under a key of the last step's `info`, or NaN."""
        return np.array([as_number(self._info(index, key)) for index in range(self.num_envs)])

    def _may_have_info(self, key: str) -> bool:
        """Return False if no env's last `info` has this key, where that is quicker to learn than each env's value."""
        return True

    @property
    def info_keys(self) -> Sequence[str]:
        """What episodes report of `info`, as `RolloutDataModule` takes it. They report "is_success" unasked."""
        return self.info_report.info_keys

    @info_keys.setter
    def info_keys(self, keys: Sequence[str]) -> None:
        self.info_report = InfoReport(keys, self.arrays, self.num_envs)

    @property
    def metric_names(self) -> list[str]:
        """All names that an episode's `info` may have."""
        return [*(x.name for x in self.info_report.metrics), *(self.scoreboard.names if self.scoreboard else ())]

    @property
    def finished(self) -> list[Episode]:
        """The episodes that ended since the caller last emptied this list."""
        if self._unread:
            self._finished += read_episodes(self._unread, self.scoreboard)
            self._unread.clear()
        return self._finished

    @finished.setter
    def finished(self, episodes: list[Episode]) -> None:
        self._finished, self._unread = episodes, []

    def take_finished(self) -> list[Episode]:
        """Return `finished`, and empty it."""
        finished, self.finished = self.finished, []
        return finished

    def reseed(self, seed: int) -> None:  # noqa: B027
        """Seed envs that take one seed for all their episodes. The others get one with each reset."""

    def reward_statistics(self) -> list[list[list[float]]]:
        """Return what reward wrappers have gathered, for a checkpoint. It also works once the envs are closed."""
        return []

    def load_reward_statistics(self, statistics: list[list[list[float]]]) -> None:  # noqa: B027
        """Undo `reward_statistics`."""

    @property
    def traits(self) -> "Envs":
        """The facts about these envs."""
        return self

    def start(self, seed: int, first_number: int | None = None) -> None:
        """Start the first episodes. Each episode's seed follows from `seed`, its env and its number."""
        self.seed = seed
        if first_number is not None:
            self.first_number = first_number
        self.episode_counts[:] = 0
        self.reseed(seed)
        self.reset(self.everyone)

    def reset(self, indices: np.ndarray) -> None:
        """Start new episodes in these envs."""
        self._reset(indices, [derive_seed(self.seed, int(index), int(self.episode_counts[index])) for index in indices])
        self._begin(indices)

    def flags(self, indices: np.ndarray) -> Array:
        """Return a flag for each env, true for those in `indices`."""
        chosen = np.zeros(self.num_envs, bool)
        chosen[indices] = True
        return self.arrays.of(chosen)

    def _begin(self, indices: np.ndarray) -> None:
        self.episode_counts[indices] += 1
        self.lengths[indices] = 0
        rows, put = self.flags(indices), self.arrays.put
        for key, values in self.frame.items():
            if key in self._floats:
                self._finite.check(key, values)
            put(self.seen[key], rows, self._as_stack(key))
        put(self.seen[IS_INIT], rows, True)
        self.info_report.restart(rows)
        for group, returns, took_part in zip(self.spaces.groups, self.returns, self.took_part, strict=True):
            put(returns, rows, 0)
            put(self.seen[group.key("is_init")], rows, True)
            put(self.seen[group.key("previous_reward")], rows, 0)
            if group.agents:
                put(took_part, rows, self.seen[group.key("mask")])

    def _as_stack(self, key: Key) -> Array:
        """Return an entry of `frame`, as a stack of one if it is stacked."""
        return self.frame[key][(EVERY_ENV,) * self._stacks[key] + (None,)] if key in self._stacks else self.frame[key]

    def step(self, actions: Mapping[Key, Array], active: np.ndarray | None = None) -> None:
        """Apply each group's "action", given in policy units.

        Args:
            active: The indices of the envs whose results matter. The other rows hold nothing of meaning.
        """
        groups = self.spaces.groups
        active = self.everyone if active is None else active
        sent = [self.arrays.to_env(group.action, actions[group.key("action")]) for group in groups]
        for number, (group, action) in enumerate(zip(groups, sent, strict=True)):
            if group.action.reals is not None:
                self._finite.check(ACTION, action)
            if not self.steps_as_a_batch:
                sent[number] = group.action.one_by_one(action)
        try:
            self._step(sent, active)
        except (ValueError, RunError) as error:
            explain_old_api(error, self.name)
            raise
        if self.info_report.totalled:
            self._add_infos()
        self.frames += self.frames_per_step
        self.lengths += 1
        self.seen[IS_INIT][:] = False
        self._push_frames()
        for key in self._floats:
            self._finite.check(key, self.outcome[key])
        for group, returns, took_part in zip(groups, self.returns, self.took_part, strict=True):
            self._settle(group, returns, took_part)
        done = self.outcome[DONE][:, 0]
        if self.spaces.multi_agent:
            done[:] = ~self.arrays.xp.concatenate([self.seen[group.key("mask")] for group in groups], 1).any((1, 2))
        if self.device is not None:
            done = self._finite.read(done)
        if self._watcher is not None:
            self._watcher(self)
        if np.count_nonzero(done):
            self._finish(np.flatnonzero(done), active)

    def _add_infos(self) -> None:
        self.info_report.add_step(self._info_column, self.spaces.action_repeat > 1)

    def _push_frames(self) -> None:
        for key, values in self.frame.items():
            if key in self._stacks:
                axis = self._stacks[key]
                older = self.seen[key][(EVERY_ENV,) * axis + (slice(1, None),)]
                self.arrays.xp.concatenate([older, self._as_stack(key)], axis, out=self.outcome[key])
            else:
                self.outcome[key][:] = values
            if key not in self._masks:  # `_settle` still needs to know who acted.
                self.seen[key][:] = self.outcome[key]

    def _settle(self, group: Group, returns: Array, took_part: Array) -> None:
        """Work out who ended, who goes on and who has joined, and count the rewards."""
        reward, terminated, truncated, done, previous_reward = self._results[group.name]
        raw = self.raw_rewards.get(group.name, reward)
        returns += raw
        previous_reward[:] = raw if self.normalizes_rewards else reward
        if self.reward_fn is not None:
            reward[:] = self.reward_fn(reward)
            self._finite.check(group.key("reward"), reward)
        cut = None
        if self.cut_at is not None:
            cut = self.arrays.of((self._elapsed() >= self.cut_at).reshape(-1, *[1] * (reward.ndim - 1)))
            truncated |= cut
        self.arrays.xp.logical_or(terminated, truncated, out=done)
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
                self.arrays.put(self.seen[key], joined[..., 0], self._as_stack(key))

    def _elapsed(self) -> np.ndarray:
        """Return how much of the step limit each episode has used."""
        return self.lengths

    def _finish(self, ended: np.ndarray, active: np.ndarray) -> None:
        if self.early_limit is not None and self.device is None:
            self.early_limit.note(self, np.intersect1d(ended, active))
        self.record(np.intersect1d(ended, active) if len(active) < self.num_envs else ended)
        self._restart(ended, active)

    def _restart(self, ended: np.ndarray, active: np.ndarray) -> None:
        """Start the next episode in envs that have just ended."""
        self.reset(np.intersect1d(ended, active) if len(active) < self.num_envs else ended)

    def record(self, indices: ArrayLike) -> None:
        """Add the episodes that these envs are in to `finished`."""
        self._unread.append(self._snapshot(np.atleast_1d(indices)))

    def episode(self, index: int) -> Episode:
        """Return the episode that one env is in, as far as it has come."""
        return read_episodes([self._snapshot(np.array([index]))], self.scoreboard)[0]

    def running_episodes(self) -> list[Episode]:
        """Return every env's episode, as far as it has come."""
        return read_episodes([self._snapshot(self.everyone)], self.scoreboard)

    def _snapshot(self, indices: np.ndarray) -> Snapshot:
        xp, rows = self.arrays.xp, self.arrays.of(indices)
        returns = [xp.where(part[rows], x[rows], np.nan) for x, part in zip(self.returns, self.took_part, strict=True)]
        joined = xp.concatenate([each.reshape(len(indices), each.shape[1]) for each in returns], 1)
        infos = self.info_report.values(indices.tolist(), self._info, self._may_have_info)
        return Snapshot(indices, self.lengths[indices], joined, infos)


@dataclass(frozen=True)
class Probe:
    """The facts that a collector is chosen and set up by.

    Attributes:
        own_batch: The number of envs, if the env is a batch that keeps its own size. Otherwise it is 0.
        in_tensors: Whether the env lives in tensors, and not in numpy.
        seen: The keys of `Envs.seen`.
        outcome: The keys of `Envs.outcome`.
        step_bytes: The size of one env's entries at one step.
        metric_names: As for `Envs`.
        plays_itself: As for `Envs`.
        is_instance: Whether the env is the user's only one.
        best_metric: The evaluation's metric that picks the best checkpoint, unless the user names one.
    """

    spaces: Spaces
    own_batch: int
    in_tensors: bool
    seen: tuple[Key, ...]
    outcome: tuple[Key, ...]
    step_bytes: int
    metric_names: tuple[str, ...]
    plays_itself: bool
    is_instance: bool
    best_metric: str

    @classmethod
    def of(cls, envs: Envs) -> "Probe":
        """Describe envs that were asked to be one."""
        size = sum(values.nbytes for values in (*envs.seen.values(), *envs.outcome.values())) // envs.num_envs
        own_batch = envs.num_envs if envs.num_envs > 1 or envs.keeps_its_size else 0
        best_metric = envs.scoreboard.best_metric if envs.scoreboard else "return"
        entries = (tuple(envs.seen), tuple(envs.outcome), size, tuple(envs.metric_names))
        return cls(
            envs.spaces, own_batch, envs.device is not None, *entries, envs.plays_itself, envs.user_owned, best_metric
        )
