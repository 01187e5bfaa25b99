"""The entries of `info` that a goal reward reads, which are stored with each step for hindsight."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_rl.envs.arrays import as_numpy
from lightning_rl.envs.base import Envs
from lightning_rl.errors import UsageError
from lightning_rl.tensors import Arrays, Key

KEY_PREFIX = "info["


class WatchedInfo(dict[str, Any]):
    """An `info` that reports each look for an entry that it lacks. `on_missing` may add the entry, or raise."""

    def __init__(self, entries: Mapping[str, Any], on_missing: Callable[["WatchedInfo", str], None]) -> None:
        super().__init__(entries)
        self.on_missing = on_missing

    def __contains__(self, key: Any) -> bool:
        if not super().__contains__(key):
            self.on_missing(self, key)
        return super().__contains__(key)

    def __missing__(self, key: str) -> Any:
        if key in self:
            return self[key]
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __bool__(self) -> bool:
        return True  # Or `info and info["cost"]` would never look.

    def __reduce__(self) -> tuple[Any, ...]:
        """Go to an env in another process as a plain dict."""
        return dict, (list(self.items()),)


@dataclass(frozen=True)
class InfoEntry:
    """A number or an array in `info`. It is stored as float32, and as NaN at a step that lacks it."""

    path: tuple[str, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "float64"

    @property
    def name(self) -> str:
        """Its name as `info_keys` has it."""
        return ".".join(self.path)

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)

    @property
    def key(self) -> Key:
        """Its key in a replay, and under a rollout's "next"."""
        return (f"{KEY_PREFIX}{self.name}]",)

    def restore(self, stored: np.ndarray) -> Any:
        """Return one step's value with its shape, and its type if that holds it. A cost of 0 may later be 0.5."""
        typed = stored.astype(self.dtype)
        return (typed if (typed == stored).all() else stored).reshape(self.shape)[()]


@dataclass(frozen=True)
class GoalInfos:
    """What is stored of each step's `info`.

    Attributes:
        read: The names that the env's goal methods were seen to look for.
        examples: What they found there at some steps.
    """

    entries: tuple[InfoEntry, ...] = ()
    read: tuple[str, ...] = ()
    examples: tuple[dict[str, Any], ...] = field(default=({},), compare=False)

    @property
    def keys(self) -> list[Key]:
        """The entries' keys."""
        return [entry.key for entry in self.entries]

    def attach(self, envs: Envs) -> None:
        """Have some envs put the entries into their `outcome`."""
        shapes = {entry.key: (entry.size,) for entry in self.entries}
        envs.watch_steps(self._write, shapes)

    def _write(self, envs: Envs) -> None:
        if envs.lacks_final_observation():
            raise UsageError(
                f"hindsight_goals needs what an episode's last step achieved, but {envs.name} resets itself and gives "
                "no final observation. Have it give one, or set hindsight_goals to 0."
            )
        for entry in self.entries:
            rows = np.full(envs.outcome[entry.key].shape, np.nan, np.float32)
            for index in range(envs.num_envs):
                if (value := as_numpy(envs.info(index, entry.name))) is None:
                    continue
                if np.size(value) != rows.shape[1] or np.asarray(value).dtype.kind not in "fiub":
                    raise UsageError(
                        f"hindsight_goals stores info[{entry.name!r}] of {envs.name} as {rows.shape[1]} number(s), but "
                        f"a step gave {value!r}. Give it numbers of one shape at every step."
                    )
                rows[index] = np.ravel(value)
            envs.outcome[entry.key][:] = envs.arrays.of(rows)

    def unpack(self, stored: Arrays, shape: tuple[int, ...]) -> np.ndarray:
        """Return an `info` for each of some steps, from entries of `[*shape, size]`. Those of a log have none."""
        infos = np.full(shape, self.watched({}), object)
        entries = [entry for entry in self.entries if entry.key in stored]
        for place in np.ndindex(shape) if entries else ():
            info = infos[place] = self.watched({})
            for entry in entries:
                if not np.isnan(values := stored[entry.key][place]).all():
                    holder = functools.reduce(lambda outer, name: outer.setdefault(name, {}), entry.path[:-1], info)
                    holder[entry.path[-1]] = entry.restore(values)
        return infos

    def watched(self, info: Mapping[str, Any]) -> WatchedInfo:
        """Return an `info` in which a look for an entry that is never stored is an error."""
        return WatchedInfo(info, self._require_stored)

    def _require_stored(self, info: WatchedInfo, name: str) -> None:
        if name not in self.read and not any(entry.path[0] == name for entry in self.entries):
            raise UsageError(
                f"The env's goal reward reads info[{name!r}], which hindsight_goals has not stored. Add it to the "
                "DataModule's info_keys."
            )


class InfoTrial:
    """Learns which entries some methods read, by showing them the `info` of an env's steps.

    Attributes:
        read: The names that they have looked for.
    """

    def __init__(self, ask: Callable[[WatchedInfo], None]) -> None:
        self.ask = ask
        self.read: set[str] = set()
        self._entries: dict[str, InfoEntry] = {}
        self._examples: list[dict[str, Any]] = []
        ask(WatchedInfo({}, lambda _, name: self.read.add(name)))

    def note(self, envs: Envs) -> None:
        """Show the methods the first env's last step."""
        info = WatchedInfo({}, functools.partial(self._look_up, envs))
        self.ask(info)
        self._examples.append(dict(info.items()))

    def _look_up(self, envs: Envs, info: WatchedInfo, name: str) -> None:
        self.read.add(name)
        if (value := self._numbers(envs, (name,))) is not None:
            info[name] = value

    def _numbers(self, envs: Envs, path: tuple[str, ...]) -> Any:
        """Return a copy of an entry that holds numbers, or a dict of those beneath it, and note their shapes."""
        value = as_numpy(envs.info(0, ".".join(path)))
        if isinstance(value, Mapping):
            inner = {name: self._numbers(envs, (*path, name)) for name in map(str, value) if name[:1] != "_"}
            return {name: numbers for name, numbers in inner.items() if numbers is not None}
        values = np.array(value)
        if values.dtype.kind in "fiub":
            entry = InfoEntry(path, values.shape, values.dtype.name)
            self._entries[entry.name] = entry
            return values[()]
        if value is not None and len(path) == 1:
            raise UsageError(
                f"The goal reward of {envs.name} reads info[{path[0]!r}], which is {value!r}, but hindsight_goals "
                "stores only numbers. Make it a number or an array."
            )
        return None

    def result(self, named: list[str]) -> GoalInfos:
        """Return what is to be stored: what was read, and the entries that are `named`. An unseen one is a number."""
        entries = dict(self._entries)
        seen = {entry.path[0] for entry in entries.values()}
        for name in self.read - seen:
            entries[name] = InfoEntry((name,))
        for name in named:
            entries.setdefault(name, InfoEntry(tuple(name.split("."))))
        ordered = tuple(entries[name] for name in sorted(entries))
        return GoalInfos(ordered, tuple(sorted(self.read)), tuple(self._examples) or ({},))
