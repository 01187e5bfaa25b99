"""Noticing, and undoing, what some work does in Python. A graph would repeat none of it."""

import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from copy import copy
from functools import partial
from operator import call, itemgetter
from typing import Any, Self, TextIO

from lightning_rl.compile.python_state import Readers, reachable


class Attributes:
    """The Python state that some objects can reach, as it is now. A block that fails gets it back.

    That is their attributes, the containers, arrays, generators and other objects in those, the attributes of their
    classes, and the variables that their methods and hooks name. What the block prints or logs is held back until it
    has succeeded.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self._pieces = reachable(owners)
        self._output = _HeldOutput()

    def __enter__(self) -> Self:
        self._output.hold()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._output.release(show=error is None)
        if error is not None:
            for piece in self._pieces:
                piece.restore()

    def first_changed(self) -> str | None:
        """Name something that the block has changed so far."""
        for piece in self._pieces:
            if name := piece.changed():
                return name
        return "what is printed or logged" if self._output.used else None

    def numbers(self) -> Readers:
        """Return a way to read each number in that state."""
        return {place: read for piece in self._pieces for place, read in piece.numbers().items()}


class _HeldOutput:
    """What this thread prints or logs. Text to stderr is only noticed, since a warning is given just once."""

    def __init__(self) -> None:
        self.used = False
        self._thread = threading.get_ident()
        self._held: list[Callable[[], object]] = []
        self._redirections = ExitStack()

    def hold(self) -> None:
        stack = self._redirections
        stack.enter_context(redirect_stdout(_Stream(sys.stdout, self, self._held.append)))
        stack.enter_context(redirect_stderr(_Stream(sys.stderr, self, call)))
        factory = logging.getLogRecordFactory()
        logging.setLogRecordFactory(partial(self._make_record, factory))
        stack.callback(logging.setLogRecordFactory, factory)

    def release(self, show: bool) -> None:
        self._redirections.close()
        if show:
            self.show()

    def show(self) -> None:
        while self._held:
            self._held.pop(0)()

    def notice(self) -> bool:
        """Note some output, and return whether it is the block's."""
        own = threading.get_ident() == self._thread
        self.used |= own
        return own

    def _make_record(self, factory: Callable[..., logging.LogRecord], *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = factory(*args, **kwargs)
        if self.notice():
            self._held.append(partial(logging.getLogger(record.name).handle, copy(record)))
            record.levelno = logging.NOTSET - 1  # No handler takes it.
        return record


class _Stream:
    """Stands in for stdout or stderr, and gives the block's writes to `take`."""

    def __init__(self, stream: TextIO, output: _HeldOutput, take: Callable[[Any], object]) -> None:
        self._stream = stream
        self._output = output
        self._take = take

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not self._output.notice():
            return self._stream.write(text)
        self._take(partial(self._stream.write, text))
        return len(text)

    def flush(self) -> None:
        self._output.show()  # Or a debugger would wait with no prompt.
        self._stream.flush()


class Numbers:
    """Watches the numbers that work may read, for a change that comes with no hook, as from an env or a thread."""

    def __init__(self) -> None:
        self._readers: Readers = {}
        self._values: list[object] = []
        self._unread: set[Hashable] = set()
        self._joined: list[Callable[[], object]] = []
        self._joined_values: list[object] = []

    def changed(self) -> bool:
        """Whether one has changed since `watch`. This takes a few microseconds."""
        try:
            return list(map(call, self._joined)) != self._joined_values
        except KeyError:
            return True

    def watch(self, state: Attributes) -> None:
        """Start from a state in which the work is right. A number that it has survived a change of is left out."""
        pairs = zip(self._readers.items(), self._values, strict=True)
        self._unread.update(place for (place, read), value in pairs if read() != value)
        self._readers = {place: read for place, read in state.numbers().items() if place not in self._unread}
        self._values = list(map(call, self._readers.values()))
        self._joined = _join(self._readers.values())
        self._joined_values = list(map(call, self._joined))


def _join(readers: Iterable[Any]) -> list[Callable[[], object]]:
    """Put one reader in the place of all that look up a key in the same dict."""
    joined = []
    tables: dict[int, tuple[Any, list[Hashable]]] = {}
    for read in readers:
        table = getattr(getattr(read, "func", None), "__self__", None)
        if type(table) is dict:
            tables.setdefault(id(table), (table, []))[1].extend(read.args)
        else:
            joined.append(read)
    return joined + [partial(itemgetter(*keys), table) for table, keys in tables.values()]
