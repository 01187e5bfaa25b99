"""`call`, `get_attr` and `set_attr` for one set of a DataModule's envs."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning_rl.arguments import secrets_in
from lightning_rl.envs.access import Access
from lightning_rl.envs.saved_values import from_saved, to_saved
from lightning_rl.errors import UsageError
from lightning_rl.state import State

# For each attribute, one value for all envs or one for each.
Values = dict[str, list[Any]]


class EnvControl:
    """Reaches the training envs or the evaluation envs, as a Gymnasium vector env reaches its own.

    Args:
        reach: Returns the access to the envs. With false, it returns None where there are none in use.

    Attributes:
        values: What has been set. Envs that are made later get it before their first episode.
    """

    def __init__(self, reach: Callable[[bool], Access | None]) -> None:
        self._reach, self._restored = reach, set[str]()
        self.values: Values = {}

    def _access(self) -> Access:
        access = self._reach(True)
        assert access is not None
        return access

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of each env, and return the results. A resumed run does not repeat the call."""
        return self._access().call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each env."""
        return self._access().get_attr(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of each env, also in a resumed run. A list or a tuple has one value for each env."""
        own = list(values) if isinstance(values, list | tuple) else [values]
        if (access := self._reach(False)) is not None:
            _check_length(name, own, access.count, isinstance(values, list | tuple))
            access.set_attr(name, dealt(own, access.count))
        if not own:
            raise UsageError(f"set_attr got no value for {name!r}. To give every env an empty list, pass [[]].")
        if not _can_be_saved(name, own):
            warnings.warn(
                f"A checkpoint cannot hold this value of {name!r}, so set it again on a resume.", stacklevel=1
            )
        self.values[name] = own
        self._restored.discard(name)

    def check_count(self, count: int) -> None:
        """Refuse lists that were given before there were envs, unless they have a value for each."""
        for name, own in self.values.items():
            if name not in self._restored:
                _check_length(name, own, count, len(own) > 1)
            elif len(own) not in (1, count):
                warnings.warn(f"The {len(own)} saved values of {name!r} are dealt out to {count} envs.", stacklevel=1)

    def state_dict(self) -> State:
        """Return the values that a checkpoint can hold."""
        return {name: list(map(to_saved, own)) for name, own in self.values.items() if _can_be_saved(name, own)}

    def load_state_dict(self, state: State) -> None:
        """Take saved values, in place of any that were set before under their names."""
        self.values |= {name: [from_saved(value) for value in own] for name, own in state.items()}
        self._restored |= state.keys()


def _can_be_saved(name: str, values: list[Any]) -> bool:
    return all(map(to_saved, values)) and not secrets_in({name: values})


def _check_length(name: str, values: list[Any], count: int, one_for_each: bool) -> None:
    if one_for_each and len(values) not in (1, count):
        raise UsageError(
            f"set_attr takes a list or a tuple as one value for each env, but {name!r} has {len(values)} for {count} "
            "envs. To give every env the whole of it, put it in a list of its own: [value]."
        )


def dealt(values: list[Any], count: int, first: int = 0) -> list[Any]:
    """Return the values of `count` envs, of which the first has the number `first`."""
    return [values[(first + index) % len(values)] for index in range(count)]


def set_all(access: Access, values: Values, batch: int = 0) -> None:
    """Give a batch of envs its share of the values. `batch` counts the equal batches before it."""
    for name, own in values.items():
        access.set_attr(name, dealt(own, access.count, batch * access.count))
