"""Rollouts from TorchRL's collectors, from actor processes, or from any collector that is called as they are."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.collectors import AsyncCollector, Collector, MultiAsyncCollector, MultiCollector
from torchrl.data import MultiStep
from torchrl.envs import EnvBase, ExplorationType

from lightning_rl.data.collector import check_episode_length, check_rollout_fits, load_progress, save_progress
from lightning_rl.data.learner import Learner, Run
from lightning_rl.envs.access import Access, reach
from lightning_rl.envs.as_torchrl import ENDINGS, EPISODE, PLACE, TorchRLEnvMaker, episode_of, key_in_next
from lightning_rl.envs.batch import Envs, Probe
from lightning_rl.envs.episodes import Episode
from lightning_rl.errors import ActorDiedError, UsageError
from lightning_rl.networks.given import copy_modules
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.actors import Actors
from lightning_rl.seeding import derive_seed, isolated
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Key, Tensors, as_arrays, flatten, move, to_tensordict

EnvMakers = Callable[[], EnvBase] | Sequence[Callable[[], EnvBase]]
CollectorFactory = Callable[..., Iterable[TensorDict]]
# The number of the rollout whose weights an action was chosen with.
VERSION = ("policy_version",)
TAKEN_OVER = {
    "init_random_frames": "Give a replay algorithm prefill_frames.",
    "max_frames_per_traj": "Give the DataModule max_episode_steps.",
    "reset_at_each_iter": "Give the DataModule max_episode_steps.",
    "set_truncated": "Values already bootstrap at the end of a rollout.",
    "split_trajs": "The algorithm cuts rollouts into sequences itself.",
}
# Names that TorchRL gives a meaning at any depth of a step, and those that stand beside the groups at its top.
TORCHRL_NAMES = {"shape", "device", "dtype", "space", "_reset", "_step"}
TAKEN_FOR_PARTS = {*TORCHRL_NAMES, *ENDINGS, "reward"}
TAKEN_FOR_GROUPS = {*TORCHRL_NAMES, *PLACE, *EPISODE, *VERSION, "terminated"}
STOCK = functools.partial(Collector, use_buffers=False, track_traj_ids=False, auto_register_policy_transforms=False)


class TorchRLCollector:
    """Runs a collector, and turns its batches into the rollouts that `TightCollector` would give.

    Args:
        factory: The collector's class, or a function that makes it. None is TorchRL's `Collector` on the live weights.
            Any other acts with a copy of the actors, which is refreshed every `refresh_interval` rollouts.
        open_envs: Opens one process's envs, given the process's number and a seed.
        share: The number of envs that `open_envs` opens.
    """

    def __init__(
        self,
        factory: CollectorFactory | None,
        open_envs: Callable[[int, int], Envs],
        probe: Probe,
        learner: Learner,
        run: Run,
        share: int,
        workers: int = 0,
        refresh_interval: int = 1,
    ) -> None:
        self.factory = factory
        self.learner = learner
        self.run = run
        self.share = share
        self.probe = probe
        self.refresh_interval = refresh_interval if learner.accepts_stale_rollouts else 1
        self._class = factory.func if isinstance(factory, functools.partial) else factory
        self._refuse_if_stale(self._class)
        _refuse_taken_names(probe.spaces)
        run.num_envs = share * max(1, workers)
        learner.begin(run)
        self._make_policy(probe, in_processes=bool(workers) or _is_a(self._class, MultiCollector))
        self._folder = tempfile.TemporaryDirectory(prefix="lightning_rl_")
        seeds = [derive_seed(run.derive("envs"), worker, learner.frames) for worker in range(workers)]
        first_seed = derive_seed(run.derive("envs"), learner.frames) if learner.frames else run.derive("envs")
        memory = learner.actors.initial_memory(1, "cpu")
        self._makers = [
            TorchRLEnvMaker(functools.partial(open_envs, number), seed, memory, Path(self._folder.name, str(number)))
            for number, seed in enumerate(seeds or [first_seed])
        ]
        self._sources = {key: key for key in (*probe.seen, *memory, *(x.key("action") for x in probe.spaces.groups))}
        self._sources |= {("next", *key): key_in_next(key) for key in probe.outcome}
        self._collector: Any = None
        self._rollouts = 0
        self._episodes: list[Episode] = []
        self._running: list[Episode] = []
        try:
            check_rollout_fits(probe, run.num_envs, learner.rollout_size().steps)
            self._start()
        except BaseException:
            self.shutdown()
            raise

    def _make_policy(self, probe: Probe, in_processes: bool) -> None:
        learner = self.learner
        actors = learner.actors
        device = torch.device("cpu") if in_processes else learner.device
        if self.factory is not None:
            actors = copy_modules(actors).to(device).eval().requires_grad_(False)
        self.policy = ExploringActors(actors, probe.seen, device, learner.precision)
        if self.factory is not None and device.type == "cpu":
            self.policy.share_memory()

    def _refuse_if_stale(self, cls: object) -> None:
        if not self.learner.accepts_stale_rollouts and _is_a(cls, MultiAsyncCollector):
            raise self._stale()

    def _stale(self) -> UsageError:
        return UsageError(
            f"The collector acts with stale weights, which {type(self.learner).__name__} cannot learn from. Use one "
            "that waits for each update, such as torchrl.collectors.MultiSyncCollector, or an algorithm with a replay."
        )

    def _start(self) -> None:
        makers = self._makers
        learner = self.learner
        run = self.run
        several = len(makers) > 1 or (_is_a(self._class, MultiCollector) and not _is_a(self._class, AsyncCollector))
        frames = self.share * len(makers) * max(1, learner.rollout_size().steps)
        threads = torch.get_num_threads()
        with isolated(), evaluating(self.policy.modules()):  # A collector tries its policy out.
            envs = makers if several else makers[0]
            try:
                self._collector = (self.factory or STOCK)(envs, self.policy, frames_per_batch=frames, total_frames=-1)
            except (TypeError, ValueError) as error:
                if isinstance(error, UsageError) or self.factory is None:
                    raise
                raise UsageError(
                    f"The collector cannot be made: {first_line(error)}. It is called with "
                    f"({'[env_maker, ...]' if several else 'env_maker'}, policy, frames_per_batch={frames}, "
                    "total_frames=-1)."
                ) from error
        torch.set_num_threads(threads)
        self._refuse_if_stale(type(self._collector))
        _refuse_options(self._collector)
        self._processes = getattr(self._collector, "num_workers", 0)
        if self._processes > len(makers):  # The factory repeated a maker, so its copies need seeds of their own.
            with isolated():
                self._collector.set_seed(makers[0].seed)
            self._collector.reset()
            run.num_envs = self.share * self._processes
            learner.begin(run)
        self._sequencer = Sequencer(self.share, max(1, self._processes), checked=self.factory is not None)
        self._batches = iter(self._collector)

    def collect(self) -> TensorDict:
        """Return the next rollout, `[envs, time]`, on the envs' device."""
        if self.factory is not None and self._rollouts % self.refresh_interval == 0:
            self.update_policy_weights_()
        self._rollouts += 1
        size = self.learner.rollout_size()
        with evaluating(self.policy.modules()):
            rollout = self._whole_episodes(size.episodes) if size.episodes else self._steps(size.steps)
        return to_tensordict(rollout, rollout["is_init",].shape[:2])

    def update_policy_weights_(self) -> None:
        """Give the collector the learner's weights, normalisers and exploration rate."""
        self.policy.actors.load_state_dict(self.learner.actors.state_dict())
        for own, learned in zip(self.policy.actors.buffers(), self.learner.actors.buffers(), strict=True):
            own.copy_(learned)  # Some are not saved.
        self.policy.version.fill_(self._rollouts)
        if hasattr(self._collector, "update_policy_weights_"):
            self._collector.update_policy_weights_()

    def _steps(self, count: int) -> Tensors:
        while self._sequencer.ready < count:
            self._sequencer.add(self._next_batch())
        # What is left over would be stale by the next rollout.
        steps = self._sequencer.take(count if self.learner.accepts_stale_rollouts else self._sequencer.ready)
        if (
            self.factory is not None
            and not self.learner.accepts_stale_rollouts
            and (steps[VERSION] != self._rollouts - 1).any()
        ):
            raise self._stale()
        if self._processes:
            (table,) = as_arrays({EPISODE: steps["next", *EPISODE]}).values()
            for env, time in np.argwhere(table[..., 0]).tolist():
                self._episodes.append(episode_of(env, table[env, time], self.probe.metric_names))
            self._running = [episode_of(env, row, self.probe.metric_names) for env, row in enumerate(table[:, -1])]
        return {key: steps[source] for key, source in self._sources.items()}

    def _next_batch(self) -> Tensors:
        try:
            batch = next(self._batches, None)
        except (RuntimeError, OSError, EOFError) as error:
            if not self._processes:
                raise
            for number, maker in enumerate(self._makers):
                if maker.error_file.exists():
                    raise ActorDiedError(f"Actor process {number} died: {maker.error_file.read_text()}") from None
            if isinstance(error, ActorDiedError):
                raise
            raise ActorDiedError(f"An actor process died: {first_line(error)}") from None
        if batch is None:
            raise UsageError(
                "The collector ran out of frames. Let it keep total_frames=-1: the DataModule ends the run."
            )
        flat = flatten(batch)
        wanted = [*self._sources.values(), PLACE, VERSION, ("next", *EPISODE)]
        if missing := [key for key in wanted if key not in flat]:
            raise UsageError(
                f"The collector's batches lack {'.'.join(missing[0])!r}. Let it keep every entry of a step."
            )
        return {key: flat[key].flatten(0, batch.ndim - 1) for key in wanted}

    def _whole_episodes(self, count: int) -> Tensors:
        """Step until each env has played `count` episodes from their starts. "mask" marks their steps."""
        parts: list[Tensors] = []
        begun: Any = 0
        left: Any = count
        while not parts or left.any():
            check_episode_length(len(parts) // (count + 1), "the env")
            part = self._steps(1)
            real = part.get(("mask",), True)
            numbers = begun + (part["is_init",] & real).cumsum(1)
            part["mask",] = (numbers >= 1) & (numbers <= count) & real
            begun = numbers[:, -1:]
            left = left - (part["next", "done"] & part["mask",]).sum(1)
            part["next", "done"] = part["next", "done"] | ~part["mask",]
            parts.append(part)
        return {key: torch.cat([part[key] for part in parts], 1) for key in parts[0]}

    def access(self) -> Access:
        """Return the way to the envs' attributes and methods."""
        if self._processes:
            return reach([maker.error_file for maker in self._makers])
        return self._makers[0]().envs.attributes

    def take_episodes(self) -> list[Episode]:
        """Return the episodes that ended since the last call."""
        if self._processes:
            episodes = self._episodes
            self._episodes = []
            return episodes
        return self._makers[0]().envs.statistics.take_finished()

    def running_episodes(self) -> list[Episode]:
        """Return the episodes in progress, as far as they had come in the last rollout."""
        return self._running if self._processes else self._makers[0]().envs.statistics.running()

    def state_dict(self) -> State:
        """Return the episodes in progress. Those in other processes, or ahead of the learner, are not saved."""
        env = self._makers[0].local
        if self._processes or env is None or env.steps != self._sequencer.taken:
            return {}
        return save_progress(env.history, env.memory)

    def load_state_dict(self, state: State) -> bool:
        """Go on with the saved episodes. Return False if new ones had to be started."""
        if self._processes:
            return False
        env = self._makers[0]()
        self._stop()  # It holds the observations from before.
        restored = load_progress(state, env.history, env.memory)
        env.count_from_zero()
        self._start()
        return restored

    def _stop(self) -> None:
        collector = self._collector
        self._collector = None
        threads = torch.get_num_threads()
        if isinstance(collector, MultiCollector):
            collector.shutdown(timeout=3, raise_on_error=False)
        elif hasattr(collector, "shutdown"):
            collector.shutdown()
        torch.set_num_threads(threads)

    def shutdown(self) -> None:
        """End the collector, and close the envs."""
        self._stop()
        for maker in self._makers:
            if maker.local is not None:
                maker.local.envs.close()
        self._folder.cleanup()


class ExploringActors(TensorDictModuleBase):
    """The policy that a collector gets. It writes each group's action, and the new memory under "next"."""

    version: Tensor

    def __init__(
        self,
        actors: Actors,
        seen: Sequence[Key],
        device: torch.device,
        precision: Callable[[], AbstractContextManager[object]],
    ) -> None:
        super().__init__()
        self.actors = actors
        self._seen = seen
        self._memory = list(actors.initial_memory(1, "cpu"))
        self.register_buffer("version", torch.zeros((), dtype=torch.int64, device=device))
        self.precision = precision
        self.in_keys = [key for key in (*seen, *self._memory) if key[-1] != "is_init"]  # Or TorchRL adds a tracker.
        self.out_keys = [*(x.group.key("action") for x in actors), *(("next", *key) for key in self._memory), VERSION]

    def __getstate__(self) -> State:
        """Leave the Trainer's autocast out of a copy for another process."""
        return {**super().__getstate__(), "precision": nullcontext}

    def forward(self, tensordict: TensorDict) -> TensorDict:
        given = flatten(tensordict)
        with torch.no_grad(), self.precision():
            outputs = self.actors(move({x: given[x] for x in (*self._seen, *self._memory)}, self.version.device), True)
        outputs[VERSION] = self.version.repeat(tensordict.shape)
        for key, values in move(outputs, given["is_init",].device).items():
            tensordict.set(("next", *key) if key in self._memory else key, values)
        return tensordict


class Sequencer:
    """Queues the steps of each process's envs, and hands out the same number of steps from all of them.

    Args:
        share: The envs in each process.
        checked: Whether to make sure that every step arrives once and in order. That makes the host wait for a device.

    Attributes:
        taken: The steps of each env that have been handed out.
    """

    def __init__(self, share: int, processes: int, checked: bool) -> None:
        self.share = share
        self.processes = processes
        self.checked = checked
        self.taken = 0
        self._queues: dict[int, list[Tensors]] = {}
        self._counts: dict[int, int] = {}

    @property
    def ready(self) -> int:
        """How many steps of each env are waiting."""
        return min(self._counts.values()) - self.taken if len(self._counts) == self.processes else 0

    def add(self, batch: Tensors) -> None:
        """Take in a batch whose leading axes have been flattened. Within one process, time was the last of them."""
        if not self.checked:
            self._queue(0, batch)
            return
        seeds = batch[PLACE][:, 0]
        for seed in seeds.unique().tolist():
            own = seeds == seed
            self._queue(seed, {key: values[own] for key, values in batch.items()})

    def _queue(self, seed: int, steps: Tensors) -> None:
        first = self._counts.get(seed, 0)
        count = len(steps[PLACE]) // self.share
        self._counts[seed] = first + count
        if self.checked:
            in_order = torch.arange(first, first + count, device=steps[PLACE].device).repeat(self.share)
            if len(self._counts) > self.processes or not torch.equal(steps[PLACE][:, 1], in_order):
                raise UsageError(
                    "The collector must yield each step of its envs once and in order, with time as the last axis. One "
                    "that steps them in several processes must give their number as its num_workers."
                )
        self._queues.setdefault(seed, []).append({key: x.unflatten(0, (self.share, count)) for key, x in steps.items()})

    def take(self, count: int) -> Tensors:
        """Return the next `count` steps of every env, as `[envs, time]`."""
        self.taken += count
        return _join([self._take_from(queue, count) for _, queue in sorted(self._queues.items())], 0)

    @staticmethod
    def _take_from(queue: list[Tensors], count: int) -> Tensors:
        parts = []
        while count:
            part = queue.pop(0)
            if part[PLACE].shape[1] > count:
                queue.insert(0, {key: values[:, count:] for key, values in part.items()})
                part = {key: values[:, :count] for key, values in part.items()}
            parts.append(part)
            count -= part[PLACE].shape[1]
        return _join(parts, 1)


def _join(parts: list[Tensors], axis: int) -> Tensors:
    return parts[0] if len(parts) == 1 else {key: torch.cat([x[key] for x in parts], axis) for key in parts[0]}


class ActorProcesses:
    """A collector that yields one batch from each process in turn. Each goes on to its next batch at once.

    One `AsyncCollector` for each process, unlike one `MultiAsyncCollector`, keeps a fast process from running ahead.
    The policy's weights must be in shared memory.
    """

    def __init__(
        self, makers: EnvMakers, policy: Callable[[TensorDict], TensorDict], frames_per_batch: int, total_frames: int
    ) -> None:
        makers = makers if isinstance(makers, Sequence) else [makers]
        self.num_workers = len(makers)
        self._collectors: list[AsyncCollector] = []
        options = {"frames_per_batch": frames_per_batch // len(makers), "num_threads": torch.get_num_threads()}
        try:
            for maker in makers:  # TorchRL would give a module a copy of the weights, so it gets a function.
                self._collectors.append(AsyncCollector(maker, functools.partial(policy), trust_policy=True, **options))
        except BaseException:
            self.shutdown()
            raise

    def __iter__(self) -> Iterator[TensorDict]:
        for number, batches in itertools.cycle(enumerate(map(iter, self._collectors))):
            try:
                yield next(batches)
            except (RuntimeError, OSError, EOFError) as error:
                raise ActorDiedError(f"Actor process {number} died: {first_line(error)}") from None

    def shutdown(self) -> None:
        """End the processes."""
        while self._collectors:
            self._collectors.pop().shutdown(timeout=3, raise_on_error=False)


def _refuse_taken_names(spaces: Spaces) -> None:
    for name in TAKEN_FOR_GROUPS & {group.name for group in spaces.groups}:
        raise UsageError(f"TorchRL's collectors cannot hold a group called {name!r}. Give it another name with teams.")
    parts = [*spaces.scene.values(), *(part for group in spaces.groups for part in group.observation)]
    for name in TAKEN_FOR_PARTS & {part.name for part in parts}:
        raise UsageError(
            f"TorchRL's collectors cannot hold a part of an observation called {name!r}. Rename it in the env."
        )


def _refuse_options(collector: object) -> None:
    """Refuse the options of TorchRL's collectors that would do, behind its back, what the library does itself."""
    advice = {name: fix for name, fix in TAKEN_OVER.items() if (getattr(collector, name, None) or 0) > 0}
    if isinstance(getattr(collector, "postproc", None), MultiStep):
        advice["postproc=MultiStep"] = "Give the algorithm n_steps."
    if getattr(collector, "exploration_type", None) not in (None, ExplorationType.RANDOM):
        advice["exploration_type"] = "The algorithm's own arguments set its exploration."
    for name, fix in advice.items():
        raise UsageError(f"The collector's {name} cannot be used, so leave it out. {fix}")


def _is_a(cls: object, kind: type) -> bool:
    return isinstance(cls, type) and issubclass(cls, kind)


def first_line(error: Exception) -> str:
    """Return an error's message, without any traceback that TorchRL has put into it."""
    return str(error).partition("\n")[0] or type(error).__name__
