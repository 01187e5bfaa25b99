"""What a replay algorithm learns from: its replay, a log or both, and the pace at which frames earn updates."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from typing import Protocol

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from tensordict import TensorDict

from lightning_rl.datasets.container import Ending
from lightning_rl.distributed import World
from lightning_rl.envs.goals import Endings, Goals, InfoEntry
from lightning_rl.errors import UsageError
from lightning_rl.memory import require_memory
from lightning_rl.replay.buffer import Replay
from lightning_rl.replay.dealing import deal
from lightning_rl.replay.hindsight import Hindsight, steps_of, stored_steps
from lightning_rl.replay.log import LogSampler, TrainingSplit
from lightning_rl.replay.rows import RowSampler
from lightning_rl.replay.sampler import Choice, Draw, Mixture, Sampler, Window, draws_in_blocks
from lightning_rl.replay.storage import Place, allocate, replay_layout, row_bytes
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Key, Tensors

DEFAULT_REPLAY_STEPS = 1_000_000
DEFAULT_REPLAY_BYTES = 2**31
DEFAULT_TRANSITIONS = 128
DEFAULT_WINDOWS = 32


class RunLayout(Protocol):
    """What `Experience` reads of a run. On a log alone there are no envs."""

    @property
    def num_envs(self) -> int: ...

    @property
    def total(self) -> int | None: ...

    @property
    def world(self) -> World: ...

    @property
    def rng(self) -> np.random.Generator: ...


@dataclass(frozen=True)
class ReplaySettings:
    """What is stored and what a sample is. `OffPolicyAlgorithm` documents the fields that are its arguments.

    Attributes:
        memories: The key and shape of each recurrent state that a step has.
    """

    spaces: Spaces
    window: Window
    memories: Mapping[Key, tuple[int, ...]]
    batch_size: int | None = None
    replay_size: int | None = None
    replay_storage: Place = "memory"
    replay_folder: str | None = None
    prioritized: bool = False
    hindsight_goals: int = 0


@dataclass(frozen=True)
class Pace:
    """Frames are counted over all `ranks`, and updates on each, so that every rank makes the same number.

    Args:
        prefill: The first frames, which earn nothing.
        total: The frames of the whole run, if it has such a limit.
    """

    updates_per_frame: float
    prefill: int
    ranks: int
    total: int | None

    def earned(self, frames: int) -> int:
        """Return the updates that so many frames earn in all."""
        return math.floor(self.updates_per_frame / self.ranks * max(0, frames - self.prefill) + 1e-6)

    def between(self, before: int, after: int, last: bool) -> int:
        """Return the updates that a rollout adds. The `last` gets at least one, since a run must end on a batch."""
        return max(self.earned(after) - self.earned(before), int(last))

    def planned(self, rollout_frames: int, rollouts: int) -> int:
        """Return the updates that will have been made after so many rollouts of this size."""
        before = (rollouts - 1) * rollout_frames
        after = rollouts * rollout_frames
        return self.earned(before) + self.between(before, after, after >= (self.total or 0))


class Experience:
    """One rank's store of experience for one run. Rollouts go in through `add`, and batches come out of `sample`.

    Args:
        rollout_steps: The steps of each env in a rollout.
        device: Where batches go.

    Attributes:
        replay: The steps of this rank's envs, if it has any.
        log: The logged episodes, after `add_log`.
        goals: What the env would pay for other goals, after `use_goals`.
        stored_frames: The frames that all ranks have added since the replay was empty.
    """

    def __init__(
        self, settings: ReplaySettings, pace: Pace, run: RunLayout, rollout_steps: int, device: torch.device
    ) -> None:
        self.settings = settings
        self.pace = pace
        self.run = run
        self.rollout_steps = rollout_steps
        self.device = device
        self.stored_frames = 0
        self.goals: Goals | None = None
        self.log: LogSampler | None = None
        self._log_share = 0.0
        self._check_sizes()
        self.replay = self._open_replay() if run.num_envs else None

    def __getstate__(self) -> State:
        """Leave the steps, and the env behind the goals, out of a copy."""
        return vars(self) | {"replay": None, "log": None, "goals": None}

    # Taking experience in.

    def add(
        self,
        rollout: TensorDict,
        last: bool = False,
        check_goals: bool = False,
        store: Callable[[TensorDict], None] | None = None,
    ) -> int:
        """Store a rollout of `[envs, time]`, and return the updates that it earns, which are the same on every rank.

        Args:
            last: Whether the run ends with it.
            check_goals: Whether to refuse rewards that differ from those of `goals`.
            store: Is called in place of `extend`, and does at least what that does.
        """
        goals = self.goals
        if goals is not None and (check_goals or goals.learns_endings):
            steps = steps_of(rollout, goals)
            if check_goals:
                goals.require_rewards(steps, goals.name)
            goals.note_endings(steps)
        (store or self.extend)(rollout)
        before = self.stored_frames
        self.stored_frames += rollout.numel() * self.run.world.size
        return self.pace.between(before, self.stored_frames, last)

    def extend(self, rollout: TensorDict) -> None:
        """Put a rollout's steps into the replay, and count nothing."""
        assert self.replay is not None
        self.replay.extend(rollout)

    def add_log(self, split: TrainingSplit) -> LogSampler:
        """Draw `split.share` of each batch from these episodes, or all of it if there are no envs."""
        self.log = open_log(self.settings, split)
        self._log_share = split.share
        for note in self.log.data.ending_notes:
            rank_zero_info(f"{split.data.source}: {note}")
        return self.log

    def use_goals(self, goals: Goals, check_goals: bool = False) -> None:
        """Take the goals for hindsight, before the first rollout and after any log.

        Args:
            check_goals: Whether to refuse a log that cannot be relabelled.
        """
        self.goals = goals
        if self.replay is not None and goals.infos.entries:
            self.replay = None  # It is still empty, and may take much of a device's memory.
            self.replay = self._open_replay(goals.infos.entries)
        if self.log is None:
            return
        source = str(self.log.data.source)
        if check_goals and goals.infos.read:
            raise UsageError(
                f"{source}: the goal reward of {goals.name} reads {', '.join(goals.infos.read)} from info, which "
                "a log does not hold. Let it use the two goals alone, or set hindsight_goals to 0."
            )
        if check_goals or goals.learns_endings:
            for steps in stored_steps(self.log, goals):
                if check_goals:
                    goals.require_rewards(steps, source)
                goals.note_endings(steps)

    def reward_range(self) -> tuple[float, ...]:
        """Return the lowest and the highest stored reward, or nothing. What follows a terminal state counts as 0."""
        found = [] if self.replay is None else list(self.replay.reward_range())
        if self.log is not None and (rewards := self.log.data.rewards) is not None:
            found += [float(rewards.min()), float(rewards.max())] + [0.0] * bool(self.log.data.terminated.any())
        return (min(found), max(found)) if found else ()

    # Giving batches.

    @property
    def sampler(self) -> Sampler:
        """The replay, the log, or a mixture of the two, with hindsight if that is asked for."""
        if self.log is None:
            assert self.replay is not None
            return self._with_hindsight(self.replay)
        log = self._with_hindsight(self.log)
        return log if self.replay is None else Mixture(self._with_hindsight(self.replay), log, self._log_share)

    def _with_hindsight(self, source: RowSampler) -> Sampler:
        if not self.settings.hindsight_goals:
            return source
        assert self.goals is not None
        return Hindsight(source, self.goals, self.settings.hindsight_goals)

    def sample(self, count: int | None = None, beta: float = 1.0, through: Sampler | None = None) -> TensorDict:
        """Return a batch, as `Sampler.sample` describes it. This changes nothing but the run's generator.

        Args:
            count: The items in it, if not as many as the settings say.
            through: A wrapper of `sampler` to draw from.
        """
        sampler = self.sampler if through is None else through
        return sampler.sample(count or batch_items(self.settings), self.run.rng, self.device, beta)

    def draws(self, batches: int, count: int | None = None, beta: float = 1.0) -> Iterator[Draw | TensorDict]:
        """Do as `sample` does so many times, but on a CPU leave all that can be traced for later."""
        count = count or batch_items(self.settings)
        sampler = self.sampler
        if self.device.type != "cpu":
            return (self.sample(count, beta) for _ in range(batches))
        if sampler is self.log and not self.settings.prioritized:
            return draws_in_blocks(sampler, (count,), batches, self.run.rng)
        return (Draw((count,), sampler.choose(count, self.run.rng, beta), self._read) for _ in range(batches))

    def _read(self, choice: Choice) -> Tensors:
        return self.sampler.read(choice)

    # Sizes.

    @property
    def _reach(self) -> int:
        """The number of rows that one sample may touch."""
        window = self.settings.window
        return window.burn_in + window.length + window.n_steps + self.settings.spaces.groups[0].frame_stack

    @property
    def _step_bytes(self) -> int:
        """The size of a step without its entries of `info`, since a saved replay may hold others."""
        return row_bytes(replay_layout(self.settings.spaces, self.settings.memories))

    def _check_sizes(self) -> None:
        """Refuse a rollout, a sample or a batch that memory cannot hold."""
        window = self.settings.window
        spans = {"n_steps": window.n_steps, "sequence_length": window.length, "burn_in": window.burn_in}
        longest, steps = max(spans.items(), key=itemgetter(1))
        for name, count, rows in (
            ("rollout_steps", self.rollout_steps, self.run.num_envs),
            (longest, steps, 1),
            ("batch_size", self.settings.batch_size or 1, self._reach),
        ):
            require_memory(count * rows * self._step_bytes, f"{name}={count:,}", f"Lower {name}.")

    def _open_replay(self, infos: Sequence[InfoEntry] = ()) -> Replay:
        """Return an empty replay for this rank's envs, with room for some entries of `info`."""
        settings = self.settings
        envs = self.run.num_envs
        size = settings.replay_size or min(DEFAULT_REPLAY_STEPS, DEFAULT_REPLAY_BYTES // self._step_bytes)
        least = 2 * (self.rollout_steps + self._reach) * envs
        if size < least:
            raise UsageError(
                f"A replay of {size} steps is too small for these rollouts. Set replay_size to at least {least}."
            )
        layout = replay_layout(settings.spaces, settings.memories, infos)
        storage = allocate(layout, size - size % envs, settings.replay_storage, self.device, settings.replay_folder)
        return Replay(settings.spaces, storage, envs, settings.window, settings.prioritized)

    # Saving and resuming.

    def load_counters(self, stored_frames: int, pace: Pace) -> None:
        """Go on counting from a saved run, at its pace."""
        self.stored_frames = stored_frames
        self.pace = pace

    def state_dict(self) -> State | None:
        """Return the replay and the log's priorities, or None if there are neither."""
        state: State = {}
        if self.replay is not None:
            state |= self.replay.state_dict()
            if self.goals is not None:
                state["endings"] = asdict(self.goals.endings)
        if self.log is not None and (priorities := self.log.state_dict()):
            state["log"] = priorities
        return state or None

    def load_states(self, states: Sequence[State], world: World) -> bool:
        """Take this rank's share of some saved `state_dict`s, and return whether all of them found a place.

        The saved episodes are dealt out again among the ranks of `world`, unless one state fits as it is.
        """
        if not states:
            self._restore({})
            return True
        state = states[world.rank % len(states)]
        has_replay = "heads" in state
        if not has_replay or self.replay is None:
            self._restore(state)
            return not has_replay and len(states) <= world.size
        dropped = 0
        same_layout = len(states) == world.size == 1 and len(state["heads"]) == self.replay.num_envs
        if not same_layout:
            dealt, dropped = deal(states, self.replay, world)
            state = state | dealt
            if max(state["heads"]) < 0:  # There were fewer episodes and steps than ranks.
                self._restore({})
                return not dropped
        self._restore(state)
        return self.replay.fits(state) and not dropped

    def _restore(self, state: State) -> None:
        """Load what fits of `state`. If any rank's replay is lost, say that it will be filled again."""
        if self.log is not None and not self.log.load_state_dict(state.get("log")):
            rank_zero_warn("The log's priorities are missing, or are for other episodes. They start afresh.")
        if self.replay is None:
            return
        found = self.replay.fits(state)
        if found:
            self.replay.load_state_dict(state)
            self._restore_endings(self.replay, state)
        if not self.run.world.total(not found):
            return
        self.stored_frames = 0
        if self.run.world.rank == 0:
            warnings.warn(
                "The replay that belongs to this checkpoint is missing or damaged. It is refilled with "
                f"{self.pace.prefill} frames from the present policy before training goes on.",
                stacklevel=1,
            )

    def _restore_endings(self, replay: Replay, state: State) -> None:
        """Take back which goals end an episode, or learn it from a replay that was saved or dealt out without that."""
        if self.goals is None:
            return
        if "endings" in state:
            self.goals.endings = Endings(**state["endings"])
        elif self.goals.learns_endings:
            for steps in stored_steps(replay, self.goals):
                self.goals.note_endings(steps)


def batch_items(settings: ReplaySettings) -> int:
    """Return the number of transitions, or of windows, in a batch."""
    return settings.batch_size or (DEFAULT_WINDOWS if settings.window.length else DEFAULT_TRANSITIONS)


def open_log(settings: ReplaySettings, split: TrainingSplit) -> LogSampler:
    """Return a sampler of some logged episodes, whose batches are laid out as a replay's."""
    data = split.data
    if settings.hindsight_goals and (split.delayed or (data.terminated & ~data.has_final_observation).any()):
        remedy = "Leave delayed_rewards off." if split.delayed else "Add the next observations to the log."
        raise UsageError(
            f"{data.source}: hindsight_goals needs each step's own reward, and the observation that followed it. "
            f"{remedy}"
        )
    if split.delayed:  # The last reward is the whole return, so no value follows it.
        data = replace(data, endings=np.full(data.episodes, Ending.TERMINAL))
    return LogSampler(settings.spaces, data, split.episodes, settings.window, settings.memories, settings.prioritized)
