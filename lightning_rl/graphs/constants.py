"""What a graph takes to be fixed: the Python numbers that its work reads, and which tensors the layers have."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import is_
from typing import Any, NoReturn

import numpy as np
from torch import nn

_NUMBER = int | float | np.number | np.bool_
# No number of these layers changes what they do, and looking at each one's would slow a small update.
_PLAIN = (nn.Linear, nn.ReLU, nn.Tanh, nn.Identity, nn.Flatten, nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Slots:
    """Watches which tensor each parameter and buffer is. Pruning, for one, puts others in their places."""

    def __init__(self, module: nn.Module) -> None:
        named = [*module.named_parameters(), *module.named_buffers()]
        self._owners = [module.get_submodule(path.rpartition(".")[0]) for path, _ in named]
        self._names, self._tensors = [path.rpartition(".")[2] for path, _ in named], [x for _, x in named]

    def changed(self) -> bool:
        """Whether one has been replaced or removed."""
        return not all(map(is_, map(getattr, self._owners, self._names, repeat(None)), self._tensors))


class Constants:
    """Watches the numeric attributes of some objects. The first is called "self"."""

    def __init__(self, owners: Sequence[object], ignored: Sequence[str] = ()) -> None:
        self._first = owners[0]
        owners = [owner for owner in owners if type(owner) not in _PLAIN]
        watched = [(owner, name) for owner in owners for name in _numbers(owner) if name not in ignored]
        self._owners, self._names = [owner for owner, _ in watched], [name for _, name in watched]
        self._values = self._read()

    def _read(self) -> list[object]:
        return list(map(getattr, self._owners, self._names))

    def accept_modes(self) -> None:
        """Take each layer's present mode as its traced one. A target leaves training mode when it first runs."""
        entries = zip(self._names, self._values, self._read(), strict=True)
        self._values = [now if name == "training" else before for name, before, now in entries]

    def changed(self) -> bool:
        """Whether an attribute is no longer what it was."""
        return self._read() != self._values

    def first_read(self, work: Callable[[], object]) -> str | None:
        """Name a changed attribute that `work` reads, if there is one. The others are no longer watched.

        The work is run once for each, with a stand-in that fails at any use.
        """
        for index, now in reversed(list(enumerate(self._read()))):
            if now == self._values[index]:
                continue
            owner, name = self._owners[index], self._names[index]
            with _unusable(owner, name):
                try:
                    work()
                except Exception:
                    return f"{'self' if owner is self._first else type(owner).__name__}.{name}"
            del self._owners[index], self._names[index], self._values[index]
        return None


@contextmanager
def _unusable(owner: object, name: str) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = _Unusable()
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


class _Unusable:
    """It has no arithmetic and no order, and it refuses the two things that every object can do."""

    def __bool__(self) -> NoReturn:
        raise TypeError

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError


def _numbers(owner: object) -> dict[str, Any]:
    own_classes = [cls for cls in type(owner).__mro__ if cls.__module__.partition(".")[0] not in ("torch", "lightning")]
    attributes = {name: value for holder in (*reversed(own_classes), owner) for name, value in vars(holder).items()}
    return {name: value for name, value in attributes.items() if isinstance(value, _NUMBER)}
