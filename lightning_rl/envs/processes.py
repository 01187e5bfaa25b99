"""Processes that hold envs, ours and Gymnasium's: starting them, asking them, and telling of a failure in one line."""

import functools
import math
import multiprocessing
import os
import pickle
import re
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue
from types import TracebackType
from typing import Any, NoReturn, Protocol

from gymnasium.vector import AsyncVectorEnv
from gymnasium.vector.utils import CloudpickleWrapper

from lightning_rl.errors import ActorDiedError, UsageError
from lightning_rl.processes import die_with_starting_thread, end_all, fatal_signal, first_to_end, outlast_stop_signals
from lightning_rl.seeding import derive_seed, seed_globals

# How long a worker gets to report its error, to be seen to have ended, or to close its envs.
GRACE_SECONDS = 5
# How long a process with a core of its own looks for a message before it sleeps. Waking it takes about 40 µs.
SPIN_SECONDS = 5e-4


def deal(num_envs: int, processes: int) -> list[range]:
    """Return the envs of each process. Where they do not divide evenly, the last has the fewest."""
    ends = [math.ceil(num_envs * number / processes) for number in range(processes + 1)]
    return [range(start, stop) for start, stop in pairwise(ends)]


class Pool(Protocol):
    """Processes with a pipe to each, as an `AsyncVectorEnv` has them."""

    processes: list[Any]
    parent_pipes: list[Any]
    closed: bool


class Workers:
    """Watches a pool. Within `with workers:`, the failure of one process ends all and is told in one line.

    Args:
        shares: The envs that each process holds.
    """

    def __init__(self, pool: Pool, name: str, shares: Sequence[range]) -> None:
        self.pool = pool
        self.name = name
        self.shares = shares
        self.failure: Exception | None = None
        self.busy = False  # Whether a call was cut short, so that answers are still under way.

    @property
    def usable(self) -> bool:
        """Whether the workers can be asked something."""
        return not (self.pool.closed or self.busy)

    def __enter__(self) -> None:
        if self.failure is not None:
            raise self.failure
        if self.pool.closed:
            raise UsageError(f"The processes of {self.name} ended with the run. Reach its envs from a callback.")
        self.busy = True

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.busy = False
        elif isinstance(error, ActorDiedError | UsageError):
            self._fail(error)
        elif isinstance(error, EOFError | OSError) and (dead := first_to_end(self.pool.processes, GRACE_SECONDS)):
            dead.join()
            self._fail(self.death(self.pool.processes.index(dead), _ending(dead.exitcode or 0)))

    def _fail(self, error: Exception) -> NoReturn:
        self.failure = error
        self.kill()
        raise error from None

    def death(self, number: int, cause: str) -> ActorDiedError:
        """Return the error that tells of a process's end."""
        share = self.shares[number]
        envs = f"env {share[0]}" if len(share) == 1 else f"envs {share[0]} to {share[-1]}"
        return ActorDiedError(f"The process of {self.name} ({envs}) died: {cause}")

    def kill(self) -> None:
        """End the workers and whatever they started, without waiting for an answer."""
        pool = self.pool
        if pool.closed:
            return
        pool.closed = True
        end_all(pool.processes)
        for pipe in filter(None, pool.parent_pipes):
            pipe.close()
        for process in pool.processes:
            process.close()  # An ended process keeps two pipes open.


def _ending(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}."
    name = fatal_signal(status)
    hint = ", which often means that memory ran out" if name == "SIGKILL" else ""
    return f"it was killed by {name}{hint}."


def _cause(error: BaseException, trace: str) -> str:
    """Write an exception and its place in one line."""
    places = re.findall(r'File "(.*)", line (\d+)', trace)
    place = f" ({places[-1][0]}, line {places[-1][1]})" if places else ""
    return " ".join(f"{type(error).__name__}: {error}".split()) + place


class EnvProcesses:
    """A process for each share of a batch. It makes an object that holds those envs, and calls its methods when asked.

    Args:
        make: Makes that object for a number of envs. It has a `close` method.
        own_cores: Whether each process, and this one, has a core to itself.
    """

    def __init__(
        self, name: str, shares: Sequence[range], make: Callable[[int], object], seed: int, own_cores: bool
    ) -> None:
        self._spins = own_cores and sys.platform == "linux"
        self.processes: list[Any] = []
        self.parent_pipes: list[Any] = []
        self.closed = False
        self.workers = Workers(self, name, shares)
        try:
            for share in shares:
                self._start(functools.partial(make, len(share)), derive_seed(seed, "worker", share.start))
        except BaseException:
            self.workers.kill()
            raise

    def _start(self, make: Callable[[], Any], seed: int) -> None:
        # TorchRL makes "spawn" the default, which imports torch again in every worker and needs a __main__ guard.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
        bound = threading.current_thread() is threading.main_thread()
        ours, theirs = context.Pipe()
        self.parent_pipes.append(ours)
        arguments = (CloudpickleWrapper(make), theirs, seed, os.getpid(), bound, self._spins)
        self.processes.append(context.Process(target=_work, args=arguments, daemon=True))
        with theirs:
            self.processes[-1].start()

    def send(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> None:
        """Have the processes with these numbers call a method, each with its own arguments. `receive` must follow."""
        requests = {number: _packed((method, own)) for number, own in arguments.items()}
        interrupted = self.workers.busy
        with self.workers:
            if interrupted:  # The answers that are under way would be taken for those to this call.
                raise ActorDiedError(f"The processes of {self.workers.name} were interrupted, and cannot go on.")
            for number, request in requests.items():
                self.parent_pipes[number].send_bytes(request)

    def receive(self, numbers: Iterable[int]) -> dict[int, Any]:
        """Wait for what the calls in these processes return."""
        with self.workers:
            return {number: self._answer(number) for number in numbers}

    def _answer(self, number: int) -> object:
        result, failure = pickle.loads(_next_message(self.parent_pipes[number], self._spins))
        if failure is not None:
            raise failure if isinstance(failure, UsageError) else self.workers.death(number, failure)
        return result

    def close(self) -> None:
        """Let the processes close their envs, and end them."""
        try:
            with suppress(ActorDiedError):
                if self.workers.usable:
                    self.send("close", dict.fromkeys(range(len(self.processes)), ()))
                    deadline = time.monotonic() + GRACE_SECONDS
                    for pipe in self.parent_pipes:
                        pipe.poll(max(0, deadline - time.monotonic()))
        finally:
            self.workers.kill()


def _packed(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)  # A pipe's own `send` would move tensors to shared memory.


def _next_message(pipe: Connection, spins: bool) -> bytes:
    if spins:
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        deadline = time.perf_counter() + SPIN_SECONDS
        while not waiting.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()  # On a crowded machine, others run meanwhile.
    return pipe.recv_bytes()


def _work(make: Callable[[], object], pipe: Connection, seed: int, parent: int, bound: bool, spins: bool) -> None:
    """Answer the parent's calls. The first makes the envs, so that a failure to make them is an answer too."""
    outlast_stop_signals(parent)
    if bound:
        die_with_starting_thread()
    seed_globals(seed)
    made = functools.cache(make)
    with suppress(EOFError, OSError):  # The parent has gone.
        while True:
            request = _next_message(pipe, spins)
            try:
                method, arguments = pickle.loads(request)
                answer = _packed((getattr(made(), method)(*arguments), None))
            except UsageError as error:
                answer = _packed((None, error))
            except Exception as error:
                answer = _packed((None, _cause(error, traceback.format_exc())))
            pipe.send_bytes(answer)


def take_over(vector: AsyncVectorEnv, workers: Workers) -> None:
    """Have a user's processes outlast stop signals, and read their errors here. Gymnasium would print each one."""
    if not isinstance(vector.error_queue, _Errors):
        vector.error_queue = _Errors(vector.error_queue, workers)  # type: ignore[assignment]
    vector.set_attr("lightning_rl_signals", OutlastOnArrival())


class OutlastOnArrival:
    """Calls `outlast_stop_signals` in the process that unpickles it, which reaches workers that a user started."""

    def __reduce__(self) -> tuple[Callable[[int], None], tuple[int]]:
        return outlast_stop_signals, (os.getpid(),)


class _Errors:
    """Stands in for the queue of the workers' exceptions, and raises the first that it is asked for."""

    def __init__(self, queue: Queue, workers: Workers) -> None:
        self.queue = queue
        self.workers = workers

    def get(self) -> NoReturn:
        try:
            index, _, error, trace = self.queue.get(timeout=GRACE_SECONDS)
        except Exception:  # An exception can fail to pickle, or to unpickle, in any way.
            name = self.workers.name
            raise ActorDiedError(f"A process of {name} died of an exception that cannot be pickled.") from None
        if isinstance(error, UsageError):
            raise error
        raise self.workers.death(index, _cause(error, trace))
