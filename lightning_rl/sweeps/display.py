"""One progress bar for all the runs of a sweep."""

import sys
import threading
import warnings
from typing import Self

from tqdm.auto import tqdm

from lightning_rl.results.reports import number

FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}{postfix}]"


class Display:
    """Counts runs or trials, shows the latest evaluation of each live one, and prints a line as each ends."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._lock = threading.RLock()
        self._bar = tqdm(disable=True)
        self._unit = "runs"
        self._done = 0
        self._shares: dict[str, float] = {}
        self._values: dict[str, str] = {}
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._bar.close()
        if kind in (KeyboardInterrupt, SystemExit):
            self.say("Stopped. The same command goes on from here.")

    def begin(self, total: int, done: int, unit: str) -> None:
        """Start a bar, of whose `total` some were `done` by an earlier command."""
        self._bar.close()
        self._unit = unit
        self._done = done
        self._shares.clear()
        self._values.clear()
        self._bar = tqdm(
            desc=f"{done}/{total} {unit}",
            total=total,
            initial=done,
            bar_format=FORMAT,
            smoothing=0,
            miniters=0,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            dynamic_ncols=True,
            disable=not self.enabled,
        )

    def progress(self, name: str, share: float | None, value: float | None = None) -> None:
        """Note how far a run or trial has come, and its latest evaluation."""
        with self._lock:
            self._shares[name] = share or 0.0
            if value is not None:
                self._values[name] = number(value)
            self._draw()

    def end(self, name: str, outcome: str) -> None:
        """Note that a run or trial has ended."""
        with self._lock:
            self._shares.pop(name, None)
            self._values.pop(name, None)
            self.say(f"{name}: {outcome}")
            self.count(self._done + 1)

    def count(self, done: int) -> None:
        """Note how many have ended, which other workers add to."""
        with self._lock:
            self._done = done
            self._draw()

    def say(self, line: str) -> None:
        """Print a line above the bar."""
        if self.enabled:
            tqdm.write(line, file=sys.stderr)

    def warn(self, message: str) -> None:
        """Pass on a run's warning, unless another run gave the same."""
        with self._lock, tqdm.external_write_mode(sys.stderr):
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=1)

    def _draw(self) -> None:
        if self.enabled:
            bar = self._bar
            bar.set_description_str(f"{self._done}/{bar.total} {self._unit}", refresh=False)
            bar.set_postfix_str(", ".join(f"{name}: {value}" for name, value in self._values.items()), refresh=False)
            bar.update(min(bar.total, self._done + sum(self._shares.values())) - bar.n)
