"""Noting what is set on a batch's envs, so that a resumed run sets it again at the same frames."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lightning_rl.arguments import secrets_in, to_plain, unsaved, untag
from lightning_rl.envs.access import Access
from lightning_rl.envs.backends.base import Backend
from lightning_rl.envs.episodes import Progress
from lightning_rl.errors import UsageError

# The frame count at which an attribute was set, its name, and each env's value as `to_saved` gives it.
Change = tuple[int, str, list[Any]]
BEFORE_THE_START = -1


class Attributes(Access):
    """Reaches a batch's envs, and notes what is set.

    Attributes:
        changes: Those since the oldest running episode began, and each attribute's last one before that.
    """

    def __init__(self, backend: Backend, progress: Progress) -> None:
        self.backend = backend
        self._progress = progress
        self.changes: list[Change] = []
        self._latest: dict[str, Sequence[object]] = {}
        self._due: list[Change] = []

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.backend.access().count

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.backend.access().get_attr(name)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, ...]:
        return self.backend.access().call(name, args, kwargs)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        started = self._progress.counts.any()
        replayable = self.backend.traits.replayable
        first_change = started and name not in self._latest
        if replayable and first_change and can_be_saved(name, values):
            with suppress(UsageError):  # The attribute is new.
                self._note(BEFORE_THE_START, name, self.get_attr(name))
        self.backend.access().set_attr(name, values)
        self._latest[name] = values
        if replayable:
            self._note(self._progress.frames if started else BEFORE_THE_START, name, values)

    def _note(self, frames: int, name: str, values: Sequence[object]) -> None:
        progress = self._progress
        oldest = progress.frames - progress.longest * progress.frames_per_step
        earlier = {each[1]: each for each in self.changes if each[0] < oldest}
        self.changes = [*earlier.values(), *(each for each in self.changes if each[0] >= oldest)]
        if can_be_saved(name, values):
            self.changes.append((frames, name, [to_saved(value) for value in values]))

    def rewind(self, changes: Sequence[Change]) -> None:
        """Take over saved changes, which `advance` then makes."""
        self.changes = list(changes)
        self._due = sorted(changes, key=lambda change: change[0])

    def advance(self, frames: float) -> None:
        """Make the saved changes that came before the frame count reached `frames`."""
        while self._due and self._due[0][0] < frames:
            _, name, saved = self._due.pop(0)
            self.backend.access().set_attr(name, [from_saved(each) for each in saved])

    def catch_up(self) -> None:
        """Make the remaining saved changes, and then set again what was set on these envs, if that is newer.

        A value that the saved changes end with is not set twice, as the env may have moved on from it since.
        """
        self.advance(float("inf"))
        made = {name: saved for _, name, saved in self.changes}
        for name, values in self._latest.items():
            if name not in made or not all(map(is_saved_form, made[name], values)):
                self.set_attr(name, values)


def can_be_saved(name: str, values: Sequence[object]) -> bool:
    """Whether a checkpoint may hold these values of an attribute. It never holds a secret."""
    return all(map(to_saved, values)) and not secrets_in({name: list(values)})


def to_saved(value: object) -> tuple[str, Any] | None:
    """Return a copy of `value` as tensors and primitives, or None if it has no such form."""
    if isinstance(value, torch.Tensor):
        return str(value.device), value.detach().cpu().clone()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fib":
        return "array", torch.from_numpy(value.copy())
    plain = to_plain({"env_kwargs": {"value": value}})["env_kwargs"]["value"]  # An env's arguments keep their types.
    return None if unsaved(plain) else ("plain", plain)


def is_saved_form(saved: tuple[str, Any], value: object) -> bool:
    """Whether `saved` is what `to_saved` gives for `value`."""
    if (own := to_saved(value)) is None or own[0] != saved[0]:
        return False
    return bool(own[1] == saved[1]) if own[0] == "plain" else torch.equal(own[1], saved[1])


def from_saved(saved: tuple[str, Any]) -> Any:
    """Undo `to_saved`. A tensor goes back to its device if this machine has one of that kind."""
    kind, value = saved
    if kind == "plain":
        return _from_plain(value)
    if kind == "array":
        return value.numpy().copy()
    device = torch.device(kind)
    here = torch.accelerator.current_accelerator(check_available=True)
    return value.to(device.type if here is not None and here.type == device.type else "cpu", copy=True)


def _from_plain(value: object) -> object:
    if isinstance(value, list):
        return [_from_plain(item) for item in value]
    return untag({key: _from_plain(item) for key, item in value.items()}) if isinstance(value, dict) else value
