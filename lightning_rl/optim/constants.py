"""The Python numbers that a graph holds as constants. One that the loss reads must never change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

if TYPE_CHECKING:
    from lightning_rl.algorithms.base import Algorithm

_NUMBER = int | float | np.number | np.bool_


class Constants:
    """Watches the numeric attributes of a model, of its layers and of its `Run`."""

    def __init__(self, model: "Algorithm") -> None:
        self.model = model
        self._values: list[tuple[Any, str, object]] = [
            (owner, name, value) for owner in (*model.modules(), model.run) for name, value in _numbers(owner).items()
        ]

    def accept_modes(self) -> None:
        """Take each layer's present mode as its traced one. A target leaves training mode when it first runs."""
        self._values = [(x, name, x.training if name == "training" else value) for x, name, value in self._values]

    def changed(self) -> list[tuple[object, str]]:
        """Return the attributes that are no longer what they were."""
        return [(owner, name) for owner, name, value in self._values if getattr(owner, name) != value]

    def first_read(self, loss: Callable[[], object]) -> str | None:
        """Name a changed attribute that `loss` reads, if there is one. The others are no longer watched.

        The loss is run once for each, with a stand-in that fails at any use.
        """
        for owner, name in self.changed():
            with self._unusable(owner, name):
                try:
                    loss()
                except Exception:
                    return f"{'self' if owner is self.model else type(owner).__name__}.{name}"
            self._values = [entry for entry in self._values if not (entry[0] is owner and entry[1] == name)]
        return None

    @contextmanager
    def _unusable(self, owner: object, name: str) -> Iterator[None]:
        cls, attributes = type(self.model), vars(owner)
        before = {name: attributes[name]} if name in attributes else {}
        # `resting` may follow the update count, since each of its values has a graph of its own.
        self.model.__class__ = type("Probed", (cls,), {"resting": self.model.resting})
        attributes[name] = _Unusable()
        try:
            yield
        finally:
            self.model.__class__ = cls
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
