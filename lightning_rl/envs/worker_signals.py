"""Keeping env processes alive until the run that owns them has saved, and no longer than that run."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
