"""Reaching envs in an actor process. TorchRL's collectors have no message for that, so a thread there answers."""

import json
import multiprocessing
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from lightning_rl.envs.access import Access, JoinedAccess
from lightning_rl.errors import ActorDiedError, RunError, UsageError


def _key() -> bytes:
    """Return the secret that a process shares with those that it starts."""
    return bytes(multiprocessing.current_process().authkey)


def serve(access: Access, stepping: threading.Lock, note: Path) -> None:
    """Answer the learner from now on, whenever `stepping` is free. The address goes in a file named after `note`."""
    listener = Listener(authkey=_key())
    note.with_suffix(f".{os.getpid()}.address").write_text(json.dumps([listener.address, access.count]))

    def answer_all() -> None:
        while True:
            with suppress(OSError, EOFError, multiprocessing.AuthenticationError), listener.accept() as connection:
                _answer(connection, access, stepping)

    threading.Thread(target=answer_all, daemon=True).start()


def _answer(connection: Connection, access: Access, stepping: threading.Lock) -> None:
    try:
        method, arguments = connection.recv()
        with stepping, warnings.catch_warnings(record=True, action="always") as caught:
            result = getattr(access, method)(*arguments)
            connection.send((result, [str(each.message) for each in caught], None))
    except Exception as error:  # The env's own exception may not survive pickling.
        failure = error if isinstance(error, UsageError) else RunError(f"{type(error).__name__}: {error}")
        connection.send((None, [], failure))


def reach(notes: Sequence[Path]) -> Access:
    """Return the access to all processes that called `serve` with one of `notes`."""
    files = [file for note in notes for file in sorted(note.parent.glob(f"{note.name}.*.address"))]
    if not files:
        raise UsageError("The actor processes ended with the run. Reach their envs from a callback.")
    return JoinedAccess([_RemoteAccess(*json.loads(file.read_text())) for file in files])


class _RemoteAccess(Access):
    def __init__(self, address: str, count: int) -> None:
        self.address, self.count = address, count

    def _ask(self, method: str, *arguments: object) -> Any:
        try:
            with Client(self.address, authkey=_key()) as connection:
                connection.send((method, arguments))
                result, notes, failure = connection.recv()
        except (OSError, EOFError):
            raise ActorDiedError("An actor process died: it no longer answers.") from None
        for note in notes:
            warnings.warn(note, stacklevel=1)
        if failure is not None:
            raise failure
        return result

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self._ask("get_attr", name)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        self._ask("set_attr", name, values)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, ...]:
        return self._ask("call", name, args, kwargs)
