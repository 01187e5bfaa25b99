"""Keeping numbers from work that is being recorded, since its graph would hold their values for good."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from lightning_rl.errors import NotCompilableError

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_USES = ("bool", "int", "float", "index", "hash", "neg", "eq", "ne", "lt", "le", "gt", "ge")


@contextmanager
def hidden(attributes: Sequence[tuple[object, str, str]]) -> Iterator[None]:
    """Run a block in which any use of some attributes fails. Each is an owner, a name, and what a user calls it."""
    values = [getattr(owner, name) for owner, name, _ in attributes]
    for owner, name, label in attributes:
        setattr(owner, name, _Unusable(label))
    try:
        yield
    finally:
        for (owner, name, _), value in zip(attributes, values, strict=True):
            setattr(owner, name, value)


class _Unusable:
    """A use that is not among its methods fails as well, though with a less helpful message."""

    def __init__(self, label: str) -> None:
        self.label = label

    def refuse(self, *_: object) -> NoReturn:
        raise NotCompilableError(f"loss reads {self.label}, which changes; hand it over in the batch or a buffer")


for _use in (*_USES, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(_Unusable, f"__{_use}__", _Unusable.refuse)
