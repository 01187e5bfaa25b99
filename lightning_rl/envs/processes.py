"""Starting env processes, keeping them alive until their run has saved, and ending them."""

import ctypes
import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.queues import Queue
from types import TracebackType
from typing import NoReturn

import gymnasium as gym
import psutil
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from lightning_rl.envs.members import make_prepared
from lightning_rl.errors import ActorDiedError, UsageError
from lightning_rl.seeding import derive_seed, seed_globals

CHECK_SECONDS = 0.5
PR_SET_PDEATHSIG = 1


def _signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


# What schedulers send before they requeue a job.
REQUEUE_SIGNALS = _signals("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
REQUEUE_SIGNALS += range(signal.SIGRTMIN, signal.SIGRTMAX + 1) if sys.platform == "linux" else ()


def outlast_stop_signals(parent: int) -> None:
    """In a worker: ignore Ctrl-C and requeue signals, obey only the parent's SIGTERM, and end when the parent does.

    A terminal, torchrun and SLURM signal every process of a job at once, and the run cannot finish its rollout and save
    without its envs. Only Linux tells who sent a signal.
    """
    for number in (*_signals("SIGINT", "SIGQUIT"), *REQUEUE_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=_watch, args=(parent, os.getppid()), daemon=True).start()


def _watch(parent: int, starter: int) -> None:
    # Under a fork server the process that started this one is not the parent. After a fork, only its id tells.
    owner = multiprocessing.parent_process()
    while os.getppid() == starter and (owner is None or owner.is_alive()):
        if sys.platform != "linux":
            time.sleep(CHECK_SECONDS)
        elif (sent := signal.sigtimedwait({signal.SIGTERM}, CHECK_SECONDS)) and sent.si_pid == parent:
            break
    os._exit(128 + signal.SIGTERM)


def die_with_starting_thread() -> None:
    """In a worker: have Linux kill it when the thread that started it ends, even if the env hangs holding the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class OutlastOnArrival:
    """Calls `outlast_stop_signals` in the process that unpickles it, which reaches workers that a user started."""

    def __reduce__(self) -> tuple[Callable[[int], None], tuple[int]]:
        return outlast_stop_signals, (os.getpid(),)


@contextmanager
def requeue_signals_blocked() -> Iterator[None]:
    """Processes that are started in this block never get a requeue signal. This one gets it afterwards."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, REQUEUE_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


# How long a failing worker gets to report its error, or to be seen to have ended.
GRACE_SECONDS = 5


@contextmanager
def safe_to_fork() -> Iterator[None]:
    """Keep a process that is forked in this block from collecting this one's garbage.

    A discarded simulator that owned threads, as envpool's do, crashes a child that frees it.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Workers:
    """Watches an `AsyncVectorEnv`. Within `with workers:`, the failure of one ends all and is told in one line."""

    def __init__(self, vector: AsyncVectorEnv, name: str) -> None:
        self.vector, self.name = vector, name
        self.failure: Exception | None = None
        self.busy = False  # Whether a call was cut short, so that answers are still under way.

    def take_over_errors(self) -> None:
        """Read the workers' errors here. Gymnasium would print a traceback for each."""
        if not isinstance(self.vector.error_queue, _Errors):
            self.vector.error_queue = _Errors(self.vector.error_queue, self.name)  # type: ignore[assignment]

    @property
    def usable(self) -> bool:
        """Whether the workers can be asked something."""
        return not (self.vector.closed or self.busy)

    def __enter__(self) -> None:
        if self.failure is not None:
            raise self.failure
        self.busy = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.busy = False
        elif isinstance(error, ActorDiedError | UsageError):
            self._fail(error)
        elif isinstance(error, EOFError | OSError) and (death := self._find_death()):
            self._fail(death)

    def _fail(self, error: Exception) -> NoReturn:
        self.failure = error
        self.kill()
        raise error from None

    def _find_death(self) -> ActorDiedError | None:
        processes = getattr(self.vector, "processes", [])
        ended = processes and multiprocessing.connection.wait([each.sentinel for each in processes], GRACE_SECONDS)
        for index, process in enumerate(processes):
            if process.sentinel in ended:
                process.join()
                return ActorDiedError(f"The process of {self.name} (env {index}) died: {_ending(process.exitcode)}.")
        return None

    def kill(self) -> None:
        """End the workers and whatever they started, without waiting for an answer."""
        if self.vector.closed:
            return
        self.vector.closed = True
        started = [process for process in getattr(self.vector, "processes", []) if process.pid is not None]
        for process in started:
            if process.is_alive():
                _kill_tree(process.pid)
        for pipe in filter(None, getattr(self.vector, "parent_pipes", [])):
            pipe.close()
        for process in started:
            process.join()
            process.close()  # An ended process keeps two pipes open.


def _kill_tree(pid: int) -> None:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()


def _ending(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"it was killed by {name}" + ", which often means that memory ran out" * (name == "SIGKILL")


class _Errors:
    """Stands in for the queue of the workers' exceptions, and raises the first that it is asked for."""

    def __init__(self, queue: Queue, name: str) -> None:
        self.queue, self.name = queue, name

    def get(self) -> NoReturn:
        try:
            index, _, error, trace = self.queue.get(timeout=GRACE_SECONDS)
        except Exception:  # An exception can fail to pickle, or to unpickle, in any way.
            raise ActorDiedError(f"A process of {self.name} died of an exception that cannot be pickled.") from None
        if isinstance(error, UsageError):
            raise error
        places = re.findall(r'File "(.*)", line (\d+)', trace)
        place = f" ({places[-1][0]}, line {places[-1][1]})" if places else ""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ActorDiedError(f"The process of {self.name} (env {index}) died: {cause}{place}")


class EnvProcesses(AsyncVectorEnv):
    """One process for each env, as `stepping="subprocess"` asks. `sample` is one of the envs, for its spaces.

    Args:
        shared: Whether observations come through shared memory, which holds only arrays.
    """

    def __init__(
        self, name: str, make: Callable[[], gym.Env], sample: gym.Env, num_envs: int, seed: int, shared: bool = True
    ) -> None:
        spaces = (sample.observation_space, sample.action_space)
        bound = threading.current_thread() is threading.main_thread()
        makers = [
            functools.partial(_in_worker, make, index, derive_seed(seed, "worker", index), os.getpid(), bound, spaces)
            for index in range(num_envs)
        ]
        # TorchRL makes "spawn" the default, which imports torch again in every worker and needs a __main__ guard.
        context = "fork" if sys.platform == "linux" else None
        workers = Workers(self, name)
        try:
            with workers:
                super().__init__(makers, shared_memory=shared, context=context, autoreset_mode=AutoresetMode.DISABLED)
        except BaseException:
            workers.kill()
            raise


def _in_worker(
    make: Callable[[], gym.Env], index: int, seed: int, parent: int, bound: bool, spaces: tuple[gym.Space, gym.Space]
) -> gym.Env:
    if os.getpid() == parent:  # Gymnasium makes one env here, for its spaces.
        return make()
    outlast_stop_signals(parent)
    if bound:
        die_with_starting_thread()
    seed_globals(seed)
    try:
        return make_prepared(make, index)
    except Exception as error:
        return _Unmade(error, *spaces)


class _Unmade(gym.Env):
    """Takes the place of an env that could not be made, since a worker reports only the errors that come later."""

    def __init__(self, error: Exception, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.error, self.observation_space, self.action_space = error, observation_space, action_space

    def reset(self, **kwargs: object) -> NoReturn:
        raise self.error
