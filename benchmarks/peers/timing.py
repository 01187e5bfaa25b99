"""What every peer's script shares: its argument, its clocks and its last line of output."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]


class Stopwatch:
    """Times a warm-up from its construction until `begin_steady`, and a steady part from there until `result`."""

    def __init__(self) -> None:
        self._started = time.perf_counter()

    def begin_steady(self, frames: int) -> None:
        self._frames, self._wall, self._cpu = frames, time.perf_counter(), time.process_time()

    def result(self, frames: int) -> dict[str, float]:
        return {
            "frames": frames - self._frames,
            "seconds": time.perf_counter() - self._wall,
            "cpu_seconds": time.process_time() - self._cpu,
            "warmup_seconds": self._wall - self._started,
        }


def use_one_thread() -> None:
    """Hold the numerical libraries to one thread on the CPU. They read these variables when they are imported."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


def main(measure: Callable[[Settings], dict[str, Any]]) -> None:
    """Call `measure` with the settings on the command line, and print its result as JSON."""
    try:
        (settings,) = map(json.loads, sys.argv[1:])
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        sys.exit("Give one argument: a workload from benchmarks/speed/settings.py, as a JSON object.")
    print(json.dumps(measure(settings)))
