"""SIGTERM and Ctrl-C as a flag."""

import signal
import threading
from types import FrameType
from typing import Any


class StopSignals:
    """Notes a request to stop, for the ranks to agree on between two updates. A second Ctrl-C stops at once.

    Lightning's own handler does not save, and communicates from inside the handler, which can deadlock.
    """

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        """Start listening, if this is the thread that may."""
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}

    def remove(self) -> None:
        """Put the earlier handlers back."""
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
