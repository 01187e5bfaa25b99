"""What every side of a benchmark shares: its argument, its stopwatch and its lines of output."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Settings = dict[str, Any]


class Reading(NamedTuple):
    frames: int
    wall: float
    cpu: float


def _read(frames: int) -> Reading:
    return Reading(frames, time.perf_counter(), time.process_time())


class Stopwatch:
    """Times a lap of a run, which starts at the first mark after the warm-up and lasts at least `seconds`."""

    def __init__(self, warmup_frames: int, seconds: float) -> None:
        self.warmup_frames = warmup_frames
        self.seconds = seconds
        self._start: Reading | None = None
        self._latest: Reading | None = None

    def mark(self, frames: int) -> bool:
        """Note that the run has made these frames and all of their updates. Return whether the lap is over."""
        if self._start is None:
            if frames >= self.warmup_frames:
                self._start = self._latest = _read(frames)
            return False
        if frames == self._latest.frames:
            return False
        self._latest = _read(frames)
        return self._latest.wall - self._start.wall >= self.seconds

    def lap(self) -> dict[str, float]:
        """Return the frames and the times from the lap's start to the latest mark."""
        return {
            "frames": self._latest.frames - self._start.frames,
            "seconds": self._latest.wall - self._start.wall,
            "cpu_seconds": self._latest.cpu - self._start.cpu,
        }


class Turns(Stopwatch):
    """Prints each lap, and holds the run until a line of input asks for the next. The input's end ends the process."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings["warmup_frames"], settings["lap_seconds"])

    def mark(self, frames: int) -> bool:
        if super().mark(frames):
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            child_seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
            print(f"\n{json.dumps(self.lap() | {'peak_mb': peak_mb, 'child_seconds': child_seconds})}", flush=True)
            if not sys.stdin.readline():
                sys.exit()
            self._start = self._latest = _read(frames)
        return False


def use_one_thread() -> None:
    """Hold the numerical libraries to one thread on the CPU. They read these variables when they are imported."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


def main(measure: Callable[[Settings], dict[str, Any] | None]) -> None:
    """Call `measure` with the settings on the command line, and print its result as JSON."""
    try:
        (settings,) = map(json.loads, sys.argv[1:])
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        sys.exit("Give one argument: a workload from benchmarks/speed/settings.py, as a JSON object.")
    print(json.dumps(measure(settings)))
