"""The stages that turn what a backend wrote into a step of a rollout. Each owns its entries of that step.

A stage's `seen` and `outcome` are its parts of those of `Envs`. Its `begin` starts new episodes in the envs that
`Buffers.rows` names, and its `step` follows a step of the backend.

Most arrays here hold a few numbers, so the time goes to numpy's calls. `x[...] = y` takes half as long as `x[:] = y`.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy

import numpy as np
import torch

from lightning_rl.envs.arrays import Array
from lightning_rl.envs.backends.base import Backend, Buffers, EnvTraits, Farewell
from lightning_rl.envs.episodes import Episode, InfoReport, Progress, Snapshot, read_episodes
from lightning_rl.errors import RunError
from lightning_rl.spaces import Group
from lightning_rl.tensors import Key

ACTION = ("action",)
COST = ("cost",)
DONE = ("done",)
IS_INIT = ("is_init",)
ALL = slice(None)
RewardFunction = Callable[[Array], Array]


class FiniteChecks:
    """Checks arrays at once. Tensors wait for the one read of each step, so that the host waits only once.

    Attributes:
        frame: The backend's entries that hold floats, after a reset.
        step: The same, after a step.
    """

    def __init__(self, traits: EnvTraits, buffers: Buffers, progress: Progress) -> None:
        self.frame = _floats(buffers.frame)
        self.step = _floats(buffers.results | buffers.frame)
        self._traits = traits
        self._progress = progress
        self._unchecked: list[tuple[Key, torch.Tensor]] = []

    def check(self, entries: Iterable[tuple[Key, Array]]) -> None:
        """Check entries of a step, or under `ACTION` what the policy chose."""
        for key, values in entries:
            if self._traits.device is not None:
                self._unchecked.append((key, values.clone()))
            elif False in np.isfinite(values).tobytes():  # Quicker than any reduction of numpy's.
                raise self._error(key, values)

    def read(self, done: torch.Tensor) -> np.ndarray:
        """Bring `done` to the host, and in the same copy the outcome of the checks that were put off."""
        unchecked = self._unchecked
        self._unchecked = []
        sound = torch.stack([values.isfinite().all() for _, values in unchecked])
        flags = np.array(torch.cat([done, sound]).tolist())
        for index in np.flatnonzero(~flags[len(done) :]):
            key, values = unchecked[index]
            raise self._error(key, values.numpy(force=True))
        return flags[: len(done)]

    def _error(self, key: Key, values: np.ndarray) -> RunError:
        traits = self._traits
        frames = self._progress.frames
        index = np.argwhere(~np.isfinite(values))[0]
        if key is ACTION:
            return RunError(
                f"The policy gave {traits.name} an action of {values[tuple(index)]} at frame {frames}, so its "
                "weights have diverged. Try a lower lr, or observations and rewards of a smaller scale."
            )
        if key is COST:
            return RunError(
                f"cost is {traits.spaces.cost!r}, but in the info of {traits.name} that key was missing, NaN or "
                f"infinite at frame {frames}. Name a key that every step's info has, with 0 where the step costs "
                "nothing. To evaluate without a cost, give cost=''."
            )
        entry = repr(".".join(key))
        for group in traits.spaces.groups:
            if group.agents and group.name == key[0]:
                entry = f"{'.'.join(key[1:])!r} for agent {group.agents[index[1]]!r}"
        return RunError(
            f"{traits.name} (env {index[0]} of {traits.num_envs}) gave {values[tuple(index)]} in {entry} at frame "
            f"{frames}. It was not trained on. Mend the env."
        )


def _floats(arrays: Mapping[Key, Array]) -> list[tuple[Key, Array]]:
    return [(key, values) for key, values in arrays.items() if "float" in str(values.dtype)]


class Stacking:
    """Observations, action masks and the scene. With `frame_stack`, an observation is a stack of frames."""

    def __init__(self, traits: EnvTraits, buffers: Buffers) -> None:
        self._arrays = buffers.arrays
        masks = {group.key("mask") for group in traits.spaces.groups}
        self._in_scene = {key: part.key("state") for key, part in traits.spaces.scene.items()}
        # Views of the backend's frame, in which a stacked entry is a stack of one.
        self._newest = {self._in_scene.get(key, key): x for key, x in buffers.frame.items() if key not in masks}
        self._stacked: dict[Key, Group] = {}
        self.seen = {key: deepcopy(values) for key, values in self._newest.items()}
        for group in traits.spaces.groups:
            if group.frame_stack > 1:
                self._allocate_stacks(group, buffers)
        self.outcome = deepcopy(self.seen)
        self._copies = [copy for key in self._newest for copy in self._copies_for(key)]

    def _allocate_stacks(self, group: Group, buffers: Buffers) -> None:
        for part in group.observation:
            key = group.key("observation", part.name)
            self._stacked[key] = group
            self._newest[key] = self._newest[key][(ALL,) * _stack_axis(group) + (None,)]
            self.seen[key] = buffers.zeros((*group.agent_shape, group.frame_stack, *part.shape), part.stored_dtype)

    def _copies_for(self, key: Key) -> list[tuple[Array, Array]]:
        """Return the target and the source of each copy that takes in an entry's newest frame."""
        newest = self._newest[key]
        seen = self.seen[key]
        outcome = self.outcome[key]
        if key not in self._stacked:
            return [(outcome, newest), (seen, newest)]
        leading = (ALL,) * _stack_axis(self._stacked[key])
        older = (outcome[*leading, :-1], seen[*leading, 1:])
        return [older, (outcome[*leading, -1:], newest), (seen, outcome)]

    def begin(self, rows: Array) -> None:
        """Fill each stack with the first frame."""
        for key, newest in self._newest.items():
            self._arrays.put(self.seen[key], rows, newest)

    def step(self) -> None:
        """Take in the newest frame."""
        for target, source in self._copies:
            target[...] = source

    def follow_agents(self, joined: Mapping[Key, Array], farewells: Iterable[Farewell]) -> None:
        """Start a new stack for each agent whose "is_init" is set, and end the step of one that left where it left."""
        for key, group in self._stacked.items():
            self._arrays.put(self.seen[key], joined[group.key("is_init")][..., 0], self._newest[key])
        for given_as, place, values in farewells:
            key = self._in_scene.get(given_as, given_as)
            self.outcome[key][(*place, -1) if key in self._stacked else place] = values


def _stack_axis(group: Group) -> int:
    return 1 + len(group.agent_shape)


class Rewards:
    """The reward that is trained on, and the one that the agents are shown at the next step."""

    def __init__(
        self, traits: EnvTraits, buffers: Buffers, checks: FiniteChecks, reward_fn: RewardFunction | None
    ) -> None:
        self.seen: dict[Key, Array] = {}
        self.outcome: dict[Key, Array] = {}
        self._buffers = buffers
        self._checks = checks
        self._reward_fn = reward_fn
        self._shown: list[tuple[Array, Array]] = []  # Each group's "previous_reward", and its source.
        for group in traits.spaces.groups:
            reward = buffers.results[group.key("reward")]
            previous = buffers.zeros((*group.agent_shape, 1), np.float32)
            self.seen[group.key("previous_reward")] = previous
            self.outcome[group.key("reward")] = reward if reward_fn is None else deepcopy(reward)
            self._shown.append((previous, buffers.task_reward(group) if traits.normalizes_rewards else reward))

    def begin(self, rows: Array) -> None:
        """Show no reward at an episode's first step."""
        for previous in self.seen.values():
            self._buffers.arrays.put(previous, rows, 0)

    def step(self) -> None:
        """Take in the newest rewards."""
        for previous, source in self._shown:
            previous[...] = source
        if self._reward_fn is not None:
            for key, shaped in self.outcome.items():
                shaped[...] = self._reward_fn(self._buffers.results[key])
            self._checks.check(self.outcome.items())


class Costs:
    """The "cost" of a step, from `info`. That of a held action is the mean over the env's own steps."""

    def __init__(self, backend: Backend, key: str, checks: FiniteChecks, seen: Mapping[Key, Array]) -> None:
        self.outcome: dict[Key, Array] = {COST: backend.buffers.zeros((1,), np.float32)}
        self._backend = backend
        self._key = key
        self._checks = checks
        self._acted = seen.get(("mask",))  # A step that only resets an env has no cost.

    def step(self, active: np.ndarray) -> None:
        """Take in the newest costs of the envs that were stepped. This comes before `Endings.step`."""
        arrays = self._backend.buffers.arrays
        cost = self.outcome[COST]
        total, count = self._backend.info_totals(self._key)
        cost[:, 0] = total / count
        if self._acted is not None:
            arrays.put(cost, ~self._acted[:, 0], 0.0)
        if len(active) < len(cost):
            arrays.put(cost, self._backend.buffers.rows(np.setdiff1d(np.arange(len(cost)), active)), 0.0)
        self._checks.check(self.outcome.items())


class Endings:
    """Who has ended, who goes on and who has joined: the flags of a step, and "mask" where there are gaps.

    Attributes:
        done: `[envs]`, whether each env's episode ended at the last step.
    """

    def __init__(self, traits: EnvTraits, buffers: Buffers) -> None:
        self._buffers = buffers
        self._groups = traits.spaces.groups
        self._gaps = traits.gaps
        self._multi_agent = traits.spaces.multi_agent
        self.seen: dict[Key, Array] = {IS_INIT: ~buffers.zeros((1,), bool)}
        self.outcome: dict[Key, Array] = {DONE: buffers.zeros((1,), bool)}
        self._flags: list[tuple[Array, Array, Array]] = []
        for group in self._groups:
            shape = (*group.agent_shape, 1)
            terminated = self.outcome[group.key("terminated")] = buffers.results[group.key("terminated")]
            truncated = self.outcome[group.key("truncated")] = buffers.results[group.key("truncated")]
            done = self.outcome[group.key("done")] = buffers.zeros(shape, bool)
            self._flags.append((terminated, truncated, done))
            self.seen[group.key("is_init")] = ~buffers.zeros(shape, bool)
            if traits.gaps:
                self.seen[group.key("mask")] = ~buffers.zeros(shape, bool)
                self.outcome[group.key("mask")] = ~buffers.zeros(shape, bool)
        self.done = self.outcome[DONE][:, 0]
        self._is_init = self.seen[IS_INIT]

    def begin(self, rows: Array) -> None:
        """Mark a first step, and who is there for it."""
        for key, values in self.seen.items():
            self._buffers.arrays.put(values, rows, self._buffers.frame[key] if key[-1] == "mask" else True)

    def step(self, cut: np.ndarray | None) -> None:
        """Work out the flags. `cut` marks the envs that have reached a step limit of ours."""
        arrays = self._buffers.arrays
        self._is_init[...] = False
        if cut is not None:
            cut = arrays.of(cut.reshape((-1, 1, 1) if self._multi_agent else (-1, 1)))
        for terminated, truncated, done in self._flags:
            if cut is not None:
                truncated |= cut
            arrays.xp.logical_or(terminated, truncated, out=done)
        if self._gaps:
            for group, (terminated, _, done) in zip(self._groups, self._flags, strict=True):
                self._follow_presence(group, terminated, done, cut)
        if self._multi_agent:
            present = arrays.xp.concatenate([self.seen[group.key("mask")] for group in self._groups], 1)
            self.done[...] = ~present.any((1, 2))

    def _follow_presence(self, group: Group, terminated: Array, done: Array, cut: Array | None) -> None:
        mask = group.key("mask")
        acted = self.seen[mask]
        acts_next = self._buffers.frame[mask]
        if group.agents:
            going_on = acted & ~done
            self.seen[group.key("is_init")][...] = acts_next & ~going_on
        terminated |= ~acted
        done |= ~acted
        # Under "next" the mask marks those whose value counts, which includes an agent stopped by a time limit.
        self.outcome[mask][...] = (acted & ~terminated) | (acts_next & ~acted)
        acted[...] = acts_next if cut is None else acts_next & ~cut


class EpisodeStatistics:
    """Sums each episode's rewards and entries of `info`, and keeps the results of those that have ended.

    Args:
        seen: `Envs.seen`, whose masks say who takes part.

    Attributes:
        returns: Each group's returns so far, from beneath any shaping.
    """

    def __init__(self, backend: Backend, progress: Progress, seen: Mapping[Key, Array]) -> None:
        traits = backend.traits
        buffers = backend.buffers
        groups = traits.spaces.groups
        self.returns = [buffers.zeros((*group.agent_shape, 1), np.float64) for group in groups]
        self.infos = InfoReport(traits.info_keys, buffers.arrays, traits.num_envs)
        self._backend = backend
        self._arrays = buffers.arrays
        self._progress = progress
        self._sums = list(zip(self.returns, map(buffers.task_reward, groups), strict=True))
        self._presence = [  # With many agents, who took part in each episode, and who is there now.
            (~buffers.zeros((*group.agent_shape, 1), bool), seen[group.key("mask")]) for group in groups if group.agents
        ]
        self._finished: list[Episode] = []
        self._unread: list[Snapshot] = []  # Reading them makes the host wait for a device, so that is put off.

    def begin(self, rows: Array) -> None:
        """Start the sums again."""
        self.infos.restart(rows)
        for returns in self.returns:
            self._arrays.put(returns, rows, 0)
        for took_part, present in self._presence:
            self._arrays.put(took_part, rows, present)

    def step(self) -> None:
        """Add the newest rewards and entries of `info`."""
        for returns, reward in self._sums:
            returns += reward
        for key in self.infos.totalled:
            self.infos.add(key, *self._backend.info_totals(key))

    def follow_agents(self) -> None:
        """Note the agents that have joined."""
        for took_part, present in self._presence:
            took_part |= present

    @property
    def metric_names(self) -> list[str]:
        """All names that an episode's `info` may have."""
        names = [metric.name for metric in self.infos.metrics]
        scoreboard = self._backend.traits.scoreboard
        return names + scoreboard.names if scoreboard else names

    def record(self, indices: np.ndarray) -> None:
        """Add the episodes that these envs are in to `finished`."""
        self._unread.append(self._snapshot(indices))

    @property
    def finished(self) -> list[Episode]:
        """The episodes that ended since the last `take_finished`."""
        if self._unread:
            self._finished += self._read(self._unread)
            self._unread = []
        return self._finished

    def take_finished(self) -> list[Episode]:
        """Return `finished`, and empty it."""
        finished = self.finished
        self._finished = []
        return finished

    def running(self) -> list[Episode]:
        """Return every env's episode, as far as it has come."""
        return self._read([self._snapshot(np.arange(self._backend.traits.num_envs))])

    def _read(self, snapshots: list[Snapshot]) -> list[Episode]:
        scoreboard = self._backend.traits.scoreboard
        return read_episodes(snapshots, scoreboard.score if scoreboard else None)

    def _snapshot(self, indices: np.ndarray) -> Snapshot:
        infos = self.infos.values(indices.tolist(), self._backend.info, self._backend.may_have_info)
        own = Snapshot(indices, self._progress.lengths[indices], self._returns_in(self._arrays.of(indices)), infos)
        return self._backend.with_other_players(own)

    def _returns_in(self, indices: Array) -> Array:
        """Return `[envs, agents]`, with NaN for an agent that has not taken part."""
        if not self._presence:
            return self.returns[0][indices]
        xp = self._arrays.xp
        by_group = [
            xp.where(took_part[indices], returns[indices], np.nan)[..., 0]
            for returns, (took_part, _) in zip(self.returns, self._presence, strict=True)
        ]
        return xp.concatenate(by_group, 1)


class EarlyLimit:
    """Warns, once, if an env truncates two episodes in a row at the same length, short of `asked`."""

    def __init__(self, backend: Backend, asked: int) -> None:
        traits = backend.traits
        self._name = traits.name
        self._truncated = [backend.buffers.results[group.key("truncated")] for group in traits.spaces.groups]
        self._asked = asked
        self._last_cut = 0
        self._warned = False

    def note(self, ended: np.ndarray, lengths: np.ndarray) -> None:
        """Look at the episodes that have just ended."""
        for index in ended[lengths[ended] < self._asked].tolist():
            if not any(flags[index].any() for flags in self._truncated):
                continue
            if lengths[index] == self._last_cut and not self._warned:
                self._warned = True
                warnings.warn(
                    f"{self._name} cuts its episodes after {self._last_cut} steps, whatever max_episode_steps says. "
                    "Raise its own limit through env_kwargs, such as dm_control's "
                    "{task_kwargs: {time_limit: SECONDS}}.",
                    stacklevel=1,
                )
            self._last_cut = int(lengths[index])
