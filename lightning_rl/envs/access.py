"""Reaching the attributes and methods of the envs in a batch, wherever those live."""

import functools
import inspect
import itertools
import json
import multiprocessing
import os
import pickle
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

from gymnasium.vector import AsyncVectorEnv
from torch import nn

from lightning_rl.errors import ActorDiedError, RunError, UsageError, suggestion

# Where the wrappers of Gymnasium, PettingZoo and TorchRL keep what they wrap.
INNER_ENVS = ("env", "aec_env", "base_env", "_env")
_ABSENT = object()
# For each attribute, one value for all envs or one for each.
Values = dict[str, list[Any]]


class Access(ABC):
    """Gives one result for each env, as Gymnasium's vector envs do.

    Attributes:
        count: The number of envs. A batch that is one object, such as a GPU simulator, counts as one.
    """

    count: int

    @abstractmethod
    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each env's attribute, from the outermost layer that has it."""

    @abstractmethod
    def set_attr(self, name: str, values: Sequence[object]) -> None:
        """Give each env its value, in the outermost layer that has the attribute."""

    @abstractmethod
    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, ...]:
        """Call each env's method. An attribute that is not callable is returned."""


def _layers(env: object) -> Iterator[object]:
    yield env
    for name in INNER_ENVS:
        if _owns(env, name) and hasattr(inner := getattr(env, name), "step"):
            yield from _layers(inner)
            return


def _owns(layer: object, name: str) -> bool:
    """Whether a layer has an attribute itself. Many wrappers show their env's, but setting one only hides that."""
    if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT:
        return True
    if not isinstance(layer, nn.Module):
        return False
    kept = (layer.named_children(), layer.named_buffers(recurse=False), layer.named_parameters(recurse=False))
    return any(name == own for own, _ in itertools.chain(*kept))


def _missing(env_name: str, name: str, known: Sequence[str] = ()) -> str:
    return f"{env_name} has no attribute {name!r}.{suggestion(name, known)}"


def _warn_of_new_attribute(missing: str) -> None:
    warnings.warn(f"{missing} It is added, but the env may never read it.", stacklevel=1)


class LocalAccess(Access):
    """For envs in this process.

    Args:
        hides_envs: Whether the one object is a batch, whose envs an attribute that it lacks would never reach.
    """

    def __init__(self, name: str, envs: Sequence[object], hides_envs: bool = False) -> None:
        self.name = name
        self.envs = envs
        self.hides_envs = hides_envs
        self.count = len(envs)

    def _holder(self, env: object, name: str) -> object | None:
        return next((layer for layer in _layers(env) if _owns(layer, name)), None)

    def _missing(self, env: object, name: str) -> str:
        return _missing(self.name, name, [each for layer in _layers(env) for each in dir(layer)])

    def _get(self, env: object, name: str) -> Any:
        holder = self._holder(env, name)
        if holder is None and not hasattr(env, name):
            raise UsageError(self._missing(env, name))
        return getattr(env if holder is None else holder, name)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return tuple(self._get(env, name) for env in self.envs)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        for env, value in zip(self.envs, values, strict=True):
            holder = self._holder(env, name)
            if holder is None and self.hides_envs:
                raise UsageError(
                    f"{self._missing(env, name)} It is a batch whose envs cannot be reached one by one. Pass a single "
                    "env with num_envs, and with stepping other than 'envpool'."
                )
            if holder is None:
                _warn_of_new_attribute(self._missing(env, name))
                holder = getattr(env, "unwrapped", env)
            setattr(holder, name, value)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, ...]:
        return tuple(found(*args, **kwargs) if callable(found) else found for found in self.get_attr(name))


class WorkerAccess(Access):
    """For the envs in an `AsyncVectorEnv`'s processes. Asking one for an attribute that it lacks would end it.

    Args:
        watched: A context that tells of a dead process.
    """

    def __init__(self, name: str, vector: AsyncVectorEnv, watched: AbstractContextManager[None]) -> None:
        self.name = name
        self.vector = vector
        self.watched = watched
        self.count = vector.num_envs

    def _ask(self, method: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        with self.watched:
            return self.vector.call(method, *args, **kwargs)

    def _require(self, name: str) -> None:
        if not all(self._ask("has_wrapper_attr", name)):
            raise UsageError(_missing(self.name, name))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        self._require(name)
        return self._ask("get_wrapper_attr", name)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        if not all(self._ask("has_wrapper_attr", name)):
            _warn_of_new_attribute(_missing(self.name, name))
        with self.watched:
            self.vector.set_attr(name, list(values))

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, ...]:
        self._require(name)
        if name in ("reset", "step", "close", "_setattr", "_check_spaces"):
            raise UsageError(f"The processes of {self.name} do not take {name} as a call. Give the env another method.")
        return self._ask(name, *args, **kwargs)


class JoinedAccess(Access):
    """For several batches, one after another."""

    def __init__(self, parts: Sequence[Access]) -> None:
        self.parts = parts
        self.count = sum(part.count for part in parts)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return tuple(value for part in self.parts for value in part.get_attr(name))

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        remaining = iter(values)
        for part in self.parts:
            part.set_attr(name, list(itertools.islice(remaining, part.count)))

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, ...]:
        return tuple(value for part in self.parts for value in part.call(name, args, kwargs))


def dealt(values: list[Any], count: int, first: int = 0) -> list[Any]:
    """Return the values of `count` envs, of which the first has the number `first`."""
    return [values[(first + index) % len(values)] for index in range(count)]


def set_all(access: Access, values: Values, batch: int = 0) -> None:
    """Give a batch of envs its share of the values. `batch` counts the equal batches before it."""
    for name, own in values.items():
        access.set_attr(name, dealt(own, access.count, batch * access.count))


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
                request = connection.recv_bytes()
                with stepping:
                    connection.send_bytes(answer(access, request))

    threading.Thread(target=answer_all, daemon=True).start()


def reach(notes: Sequence[Path]) -> Access:
    """Return the access to all processes that called `serve` with one of `notes`."""
    files = [file for note in notes for file in sorted(note.parent.glob(f"{note.name}.*.address"))]
    if not files:
        raise UsageError("The actor processes ended with the run. Reach their envs from a callback.")
    served = (json.loads(file.read_text()) for file in files)
    return JoinedAccess([RemoteAccess(functools.partial(_ask_actor, address), count) for address, count in served])


def _ask_actor(address: str, request: bytes) -> bytes:
    try:
        with Client(address, authkey=_key()) as connection:
            connection.send_bytes(request)
            return connection.recv_bytes()
    except (OSError, EOFError):
        raise ActorDiedError("An actor process died: it no longer answers.") from None


def answer(access: Access, request: bytes) -> bytes:
    """Do what a `RemoteAccess` asks, and return the result, the warnings and any failure."""
    try:
        method, arguments = pickle.loads(request)
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = getattr(access, method)(*arguments)
        return pickle.dumps((result, [str(each.message) for each in caught], None))
    except Exception as error:  # The env's own exception may not survive pickling.
        failure = error if isinstance(error, UsageError) else RunError(f"{type(error).__name__}: {error}")
        return pickle.dumps((None, [], failure))


class RemoteAccess(Access):
    """For envs in another process of ours.

    Args:
        deliver: Hands a request to `answer` in that process.
    """

    def __init__(self, deliver: Callable[[bytes], bytes], count: int) -> None:
        self.deliver = deliver
        self.count = count

    def _ask(self, method: str, *arguments: object) -> Any:
        result, notes, failure = pickle.loads(self.deliver(pickle.dumps((method, arguments))))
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
