"""A process for each run: started quickly, given its share of the machine, and never outliving the sweep."""

import atexit
import contextlib
import importlib.util
import multiprocessing
import os
import pickle
import queue
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

from lightning_rl.errors import RunError, UsageError
from lightning_rl.processes import end_with_parent, fatal_signal, first_to_end, kill_family

T = TypeVar("T")
# A function in a run's process calls this with a kind of news and its values, and gets the sweep's answer.
Tell = Callable[..., Any]
Listeners = Mapping[str, Callable[..., object]]

PRELOAD = ["lightning_rl.sweeps.preloading"]
CAN_FORK = sys.platform == "linux"
_STARTING = threading.Lock()  # `multiprocessing` keeps its children in a list that is not safe for threads.


class StoppedError(Exception):
    """Unwinds a job's thread once the sweep is stopping. Its run is left to be resumed."""


def start_server() -> None:
    """Begin the imports that each run would otherwise repeat, in a process that the runs are forked from."""
    if CAN_FORK:
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(PRELOAD)
        forkserver.ensure_running()


def gpu_share(gpus: Sequence[str], slot: int, devices: object) -> list[str]:
    """Deal the GPUs out to the jobs in turn. A run that lists its devices, or asks for all, sees every one."""
    count = "1" if devices in (None, "auto") else str(devices)
    if not count.isdigit() or int(count) >= len(gpus):
        return list(gpus)
    return [gpus[(slot * int(count) + index) % len(gpus)] for index in range(int(count))]


class Processes:
    """Calls functions in new processes, from up to `jobs` threads.

    Args:
        prelude: Is called first in each process.
        secrets: Texts to leave out of the processes' errors and warnings.

    Attributes:
        stopping: Is set once the sweep has been interrupted or has failed.
    """

    def __init__(self, jobs: int, prelude: Callable[[], None], secrets: Sequence[str] = ()) -> None:
        import torch

        count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
        self._threads = max(1, torch.get_num_threads() // jobs)
        # An import may wake a GPU's driver, which then fails in a forked process.
        forking = CAN_FORK and not count and not torch.xpu.is_available()
        self._context: Any = multiprocessing.get_context("forkserver" if forking else "spawn")
        if forking:
            start_server()
        self.jobs = jobs
        self.stopping = threading.Event()
        self._prelude = prelude
        self._secrets = secrets
        self._live: set[psutil.Process] = set()
        self._slots: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(jobs):
            self._slots.put(slot)

    def each(self, job: Callable[[T], object], items: Iterable[T]) -> None:
        """Do `job` for each item, side by side. On an error, Ctrl-C or SIGTERM, the runs save and stop."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, usual or signal.SIG_DFL)
            pool = ThreadPoolExecutor(self.jobs)
            try:
                for future in wait([pool.submit(job, item) for item in items], return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self._stop(pool)
                raise
            pool.shutdown()

    def _stop(self, pool: ThreadPoolExecutor) -> None:
        try:
            with _STARTING:
                self.stopping.set()
            for process in list(self._live):
                with contextlib.suppress(psutil.Error):
                    process.terminate()
            pool.shutdown(cancel_futures=True)
        finally:  # After a second signal, nothing is waited for.
            for process in list(self._live):
                kill_family(process)

    def pause(self, seconds: float) -> None:
        """Wait, unless the sweep is stopping."""
        if self.stopping.wait(seconds):
            raise StoppedError

    def call(self, work: Callable[[Tell], T], listeners: Listeners, log: Path | None, devices: object = None) -> T:
        """Return what `work` returns in a new process. If that fails or dies, raise a `UsageError` or `RunError`."""
        slot = self._slots.get()
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(gpu_share(self._gpus, slot, devices))} if self._gpus else {}
        ours, theirs = self._context.Pipe()
        arguments = (theirs, pickle.dumps((self._prelude, work)), os.environ | gpus, self._threads, log, self._secrets)
        process = self._context.Process(target=_serve, args=(os.getpid(), *arguments))
        try:
            with ours:
                with theirs:
                    handle = self._start(process)
                try:
                    outcome = _listen(ours, handle, listeners)
                finally:
                    kill_family(handle)
                    self._live.discard(handle)
                    first_to_end([process])
                    with _STARTING:
                        process.join()
        finally:
            self._slots.put(slot)
        if outcome is None or isinstance(outcome[0], Exception):
            self.pause(0 if outcome else 1)  # A signal to the whole job may reach a run before it reaches the sweep.
            raise outcome[0] if outcome else RunError(_death(process.exitcode))
        return outcome[0]

    def _start(self, process: Any) -> psutil.Process:
        with _STARTING:
            self.pause(0)
            # With the command in its place, the new process does not run the user's script again.
            script = sys.modules["__main__"]
            sys.modules["__main__"] = _command()
            try:
                process.start()
            finally:
                sys.modules["__main__"] = script
            handle = psutil.Process(process.pid)
            self._live.add(handle)
        return handle


def _command() -> Any:
    spec = importlib.util.find_spec("lightning_rl.__main__")
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def _listen(pipe: Connection, process: psutil.Process, listeners: Listeners) -> list[Any] | None:
    """Answer a process's news until it sends its outcome, which is returned in a list, or dies."""
    while pipe.poll(1) or process.is_running():
        try:
            if not pipe.poll():
                continue
            kind, *values = pipe.recv()
        except (EOFError, ConnectionError):
            break
        if kind == "outcome":
            return values
        answer = listeners[kind](*values)
        with contextlib.suppress(ConnectionError):
            pipe.send(answer)
    return None


def _death(status: int) -> str:
    if status == -signal.SIGTERM or status > 128:
        return "The run's process was told to stop."
    if status >= 0:
        return f"The run's process exited with status {status}."
    name = fatal_signal(status)
    hint = " It may have run out of memory." if name == "SIGKILL" else ""
    return f"The run's process was ended by {name}.{hint}"


def _serve(
    sweep: int,
    pipe: Connection,
    pickled: bytes,
    variables: Mapping[str, str],
    threads: int,
    log: Path | None,
    secrets: Sequence[str],
) -> None:
    """The whole life of a run's process. Its work stays pickled, and so imports nothing, until its GPUs are set."""
    end_with_parent(sweep)
    os.environ.clear()
    os.environ.update(variables)
    with (log or Path(os.devnull)).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)  # Env workers start as they do under `fit`.
    sys.modules["__main__"] = _command()  # Lightning starts further ranks by running this.
    own = os.getpid()
    talking = threading.Lock()

    def tell(*news: object) -> object:
        with talking:
            pipe.send(news)
            return pipe.recv()

    def censored(message: object) -> str:
        text = str(message)
        for secret in sorted(secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text

    def show_warning(message: object, *args: object, **kwargs: object) -> None:
        message = censored(message)
        print("warning:", message, file=sys.stderr)
        if os.getpid() == own:
            tell("warning", " ".join(message.split()))

    import torch

    torch.set_num_threads(threads)
    warnings.showwarning = show_warning
    try:
        prelude, work = pickle.loads(pickled)
        prelude()
        outcome = work(tell)
    except (UsageError, RunError) as error:
        print(f"error: {censored(error)}", file=sys.stderr)
        outcome = (UsageError if isinstance(error, UsageError) else RunError)(censored(error))
    except Exception as error:
        print(censored(traceback.format_exc()), end="", file=sys.stderr)
        outcome = RunError(f"{type(error).__name__}: {censored(error)}")
    finally:
        atexit._run_exitfuncs()  # A forked process would skip them, and W&B closes its run in one.
        sys.stdout.flush()
    pipe.send(("outcome", outcome))
