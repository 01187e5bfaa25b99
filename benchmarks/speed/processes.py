"""The processes that are timed: a peer's, this checkout's or the last release's.

Nothing here imports torch, since a process inherits the peak memory of the one that starts it.
"""

import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
RELEASE = "a147960"
CALL = "from benchmarks.peers.timing import main; from benchmarks.speed.{0} import {1}; main({1})"


class FailedError(Exception):
    """A process ended without its result."""


@dataclass(frozen=True)
class Command:
    """A command, with the environment variables that it changes. None takes a variable away."""

    arguments: list[str]
    variables: dict[str, str | None] = field(default_factory=dict)

    def setting(self, **variables: str | None) -> "Command":
        return replace(self, variables=self.variables | variables)

    def caching_in(self, folder: str) -> "Command":
        """Inductor keeps its precompiled headers in the temporary folder, wherever its cache is."""
        return self.setting(TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)

    @property
    def environment(self) -> dict[str, str]:
        return {name: value for name, value in (os.environ | self.variables).items() if value is not None}


def python(package: Path, *arguments: str) -> Command:
    """Run Python on one thread, with the `lightning_rl` that lies in the folder `package`."""
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([str(package), str(CHECKOUT)])}
    variables["PYTHONDONTWRITEBYTECODE"] = None  # An installed package has its bytecode.
    return Command([sys.executable, "-P", *arguments], variables)  # Without -P, the working folder's package would win.


def call(package: Path, function: str, settings: dict) -> Command:
    """Run a function of these benchmarks, such as "training.in_turns", as a peer's script runs its own."""
    return python(package, "-c", CALL.format(*function.split(".")), json.dumps(settings))


def release_in(folder: Path) -> Path:
    """Return a folder with the release's package. It is taken from git into `folder` unless it is there."""
    release = folder.resolve() / RELEASE
    if not release.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "lightning_rl"], cwd=CHECKOUT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release, filter="data")
    return release


def run(command: Command, folder: str | Path | None = None) -> dict:
    """Return the times of a process from start to exit, with those of its children, over the JSON that it prints."""
    cpu_started = _children_cpu_seconds()
    started = time.perf_counter()
    result = subprocess.run(
        command.arguments, env=command.environment, cwd=folder, input="", capture_output=True, text=True
    )
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": _children_cpu_seconds() - cpu_started}
    if result.returncode:
        raise FailedError(result.stderr)
    printed = [line for line in result.stdout.split("\n") if line.startswith('{"')]
    return {"printed": json.loads(printed[-1]) if printed else {}} | times


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def laps(command: Command) -> Iterator[dict]:
    """Yield the laps of a process that has `Turns`. One that ran a compiler starts again, for its peak memory."""
    for may_restart in (True, False):
        with closing(_laps(command)) as each:
            for lap in each:
                if lap.pop("child_seconds") > 1 and may_restart:
                    break
                may_restart = False
                yield lap


def _laps(command: Command) -> Iterator[dict]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command.arguments, env=command.environment, stderr=errors, text=True, **pipes) as process:
            for line in process.stdout:
                if line.startswith('{"'):
                    yield json.loads(line)
                    print(file=process.stdin, flush=True)
        errors.seek(0)
        raise FailedError(errors.read() if process.returncode else "The run was over before its last lap.")
