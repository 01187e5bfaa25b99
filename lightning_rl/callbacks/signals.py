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

    def install(self, *others: int) -> None:
        """Start listening, also to `others`, if this is the thread that may."""
        if threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGTERM, signal.SIGINT, *others)
            self._previous = {number: signal.signal(number, self._note) for number in numbers}

    def pass_on(self, number: int) -> None:
        """Run the handler that this one replaced."""
        if callable(handler := self._previous.get(number)):
            handler(number, None)

    def remove(self) -> None:
        """Put the earlier handlers back."""
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
