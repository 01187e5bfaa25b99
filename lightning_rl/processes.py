"""Supervising child processes: keeping them until their run has saved, noticing a death, and ending them.

Env processes, actor processes and a sweep's runs all use this. None of them outlives its parent.
"""

import ctypes
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import NoReturn

import psutil

CHECK_SECONDS = 0.5
PR_SET_PDEATHSIG = 1


def _signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


TERMINAL_SIGNALS = _signals("SIGINT", "SIGQUIT")
# What schedulers send before they requeue a job.
REQUEUE_SIGNALS = _signals("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
if sys.platform == "linux":
    REQUEUE_SIGNALS += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)

# A forked process must not collect its parent's garbage: a discarded simulator that owned threads, as envpool's do,
# crashes a child that frees it. The small collection before the fork keeps one from falling due in between.
if sys.platform != "win32":
    os.register_at_fork(before=lambda: gc.collect(0), after_in_child=gc.freeze)


# In the parent.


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


def first_to_end(children: Sequence[BaseProcess], timeout: float | None = None) -> BaseProcess | None:
    """Wait for one of the children to end, and return it. It has not been joined."""
    if not children:
        return None
    ended = multiprocessing.connection.wait([child.sentinel for child in children], timeout)
    return next((child for child in children if child.sentinel in ended), None)


def fatal_signal(status: int) -> str:
    """Name the signal that a negative exit status stands for."""
    return next((known.name for known in signal.Signals if known == -status), f"signal {-status}")


def end_all(children: Iterable[BaseProcess]) -> None:
    """Kill the children and whatever they started, and wait until they have gone."""
    started = [child for child in children if child.pid is not None]
    for child in started:
        if child.is_alive():
            with suppress(psutil.Error):
                kill_family(psutil.Process(child.pid))
    for child in started:
        child.join()


def kill_family(process: psutil.Process) -> None:
    """Kill a process and all that it started. One that has ended is left alone, even if its id is in use again."""
    with suppress(psutil.Error):
        _kill([process, *process.children(recursive=True)])


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


# In the child.


def end_with_parent(parent: int, takes_sigterm: bool = False) -> None:
    """End this process, and all that it started, once the process with the id `parent` has gone.

    Args:
        takes_sigterm: Whether the watching thread takes a SIGTERM that is blocked, and obeys it if `parent` sent it.
    """
    is_own_child = os.getppid() == parent  # A fork server's children are not, and must outlast that server.
    threading.Thread(target=_watch, args=(parent, is_own_child, takes_sigterm), daemon=True).start()


def _watch(parent: int, is_own_child: bool, takes_sigterm: bool) -> NoReturn:
    while _parent_lives(parent, is_own_child):
        if sys.platform == "linux" and takes_sigterm:
            sent = signal.sigtimedwait({signal.SIGTERM}, CHECK_SECONDS)
            if sent is not None and sent.si_pid == parent:
                break
        else:
            time.sleep(CHECK_SECONDS)
    try:
        _kill(psutil.Process().children(recursive=True))
    finally:
        os._exit(128 + signal.SIGTERM)


def _parent_lives(parent: int, is_own_child: bool) -> bool:
    if is_own_child and os.getppid() != parent:  # A forked sibling may hold open the pipe that `is_alive` asks.
        return False
    owner = multiprocessing.parent_process()
    return owner is None or owner.is_alive()


def outlast_stop_signals(parent: int) -> None:
    """Ignore Ctrl-C and requeue signals, obey only the parent's SIGTERM, and end when the parent does.

    A terminal, torchrun and SLURM signal every process of a job at once, and the run cannot finish its rollout and save
    without its envs. Only Linux tells who sent a signal.
    """
    for number in (*TERMINAL_SIGNALS, *REQUEUE_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    end_with_parent(parent, takes_sigterm=True)


def die_with_starting_thread() -> None:
    """Have Linux kill this process when the thread that started it ends, even if it hangs while holding the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
