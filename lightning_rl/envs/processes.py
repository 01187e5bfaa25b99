"""Gymnasium's env processes: starting them, and telling of a failure in one line."""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from multiprocessing.queues import Queue
from types import TracebackType
from typing import NoReturn

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from lightning_rl.envs.members import make_prepared
from lightning_rl.errors import ActorDiedError, UsageError
from lightning_rl.processes import die_with_starting_thread, end_all, fatal_signal, first_to_end, outlast_stop_signals
from lightning_rl.seeding import derive_seed, seed_globals

# How long a failing worker gets to report its error, or to be seen to have ended.
GRACE_SECONDS = 5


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
        self.error = error
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, **kwargs: object) -> NoReturn:
        raise self.error


class Workers:
    """Watches an `AsyncVectorEnv`. Within `with workers:`, the failure of one ends all and is told in one line."""

    def __init__(self, vector: AsyncVectorEnv, name: str) -> None:
        self.vector = vector
        self.name = name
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
        dead = first_to_end(processes, GRACE_SECONDS)
        if dead is None:
            return None
        dead.join()
        ending = _ending(dead.exitcode or 0)
        return ActorDiedError(f"The process of {self.name} (env {processes.index(dead)}) died: {ending}.")

    def kill(self) -> None:
        """End the workers and whatever they started, without waiting for an answer."""
        if self.vector.closed:
            return
        self.vector.closed = True
        processes = getattr(self.vector, "processes", [])
        end_all(processes)
        for pipe in filter(None, getattr(self.vector, "parent_pipes", [])):
            pipe.close()
        for process in processes:
            process.close()  # An ended process keeps two pipes open.


def _ending(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    name = fatal_signal(status)
    hint = ", which often means that memory ran out" if name == "SIGKILL" else ""
    return f"it was killed by {name}{hint}"


class OutlastOnArrival:
    """Calls `outlast_stop_signals` in the process that unpickles it, which reaches workers that a user started."""

    def __reduce__(self) -> tuple[Callable[[int], None], tuple[int]]:
        return outlast_stop_signals, (os.getpid(),)


class _Errors:
    """Stands in for the queue of the workers' exceptions, and raises the first that it is asked for."""

    def __init__(self, queue: Queue, name: str) -> None:
        self.queue = queue
        self.name = name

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
