"""How far episodes have come, their results, and the metrics that they take from `info`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_rl.envs.arrays import Array, NumpyArrays, as_index
from lightning_rl.envs.gym_spaces import MAPPINGS
from lightning_rl.errors import UsageError
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Spaces
from lightning_rl.tensors import move

SUCCESS = "is_success"
REDUCTIONS = ("last", "sum", "mean")


class Start(NamedTuple):
    """The seed of a new episode, and the number by which it takes its turn among the seats of a game."""

    seed: int
    number: int


class Progress:
    """Where a batch of envs stands.

    Attributes:
        frames: The frames of the whole run, which gains `frames_per_step` at each step.
        counts: How many episodes each env has begun.
    """

    def __init__(self, num_envs: int, frames_per_step: int) -> None:
        self.frames_per_step = frames_per_step
        self.seed = 0
        self.frames = 0
        self.counts = np.zeros(num_envs, np.int64)
        self._first_number = 0
        self._steps = 0
        self._began = np.zeros(num_envs, np.int64)  # The step at which each env's episode did.
        self._first_began = 0

    @property
    def lengths(self) -> np.ndarray:
        """The steps so far in each env's episode."""
        return self._steps - self._began

    @property
    def longest(self) -> int:
        """The largest of `lengths`."""
        return self._steps - self._first_began

    def start(self, seed: int, first_number: int) -> None:
        """Count episodes from the first again."""
        self.seed = seed
        self.counts[:] = 0
        self._first_number = first_number

    def go_to(self, seed: int, frames: int, counts: ArrayLike) -> None:
        """Take up a saved place."""
        self.seed = seed
        self.frames = frames
        self.counts[:] = counts

    def starts(self, indices: np.ndarray) -> Iterator[Start]:
        """Yield the next episode of each of these envs. Envs that take no seeds never ask, and so save the work."""
        for index in indices.tolist():
            count = int(self.counts[index])
            yield Start(derive_seed(self.seed, index, count), self._first_number + index + count)

    def begin(self, indices: np.ndarray) -> None:
        """Count a new episode in these envs."""
        rows = as_index(indices)
        self.counts[rows] += 1
        self._began[rows] = self._steps
        self._first_began = self._began.item(self._began.argmin())

    def step(self) -> None:
        """Count a step in all envs."""
        self.frames += self.frames_per_step
        self._steps += 1


@dataclass(frozen=True)
class Episode:
    """The raw result of a finished episode.

    Attributes:
        returns: Each agent's summed reward, in the order of `Spaces.agents`; NaN for one that never took part.
        info: Its other metrics by name, such as those from `info`.
    """

    env: int
    returns: np.ndarray
    length: int
    info: dict[str, float]


class Snapshot(NamedTuple):
    """Some envs' episodes at one moment.

    Attributes:
        returns: `[envs, agents]`.
        infos: For each env, the chosen `info` keys' values as it gave them.
        players: For each env, who played each agent, as a `Scoreboard` takes it.
    """

    envs: np.ndarray
    lengths: np.ndarray
    returns: Array
    infos: list[dict[str, object]]
    players: list[list[int]] | None = None


def read_episodes(
    snapshots: Sequence[Snapshot], score: Callable[[Episode, list[int] | None], Episode] | None = None
) -> list[Episode]:
    """Return the snapshots' episodes, as `score` rates them. All their tensors come to the host in one copy."""
    values = [each.returns for each in snapshots]
    values += [value for each in snapshots for info in each.infos for value in info.values()]
    fetched = move({id(x): x for x in values if isinstance(x, Tensor)}, "cpu")

    def on_host(value: object) -> Array:
        return fetched[id(value)].double().tolist() if id(value) in fetched else value

    episodes = []
    for each in snapshots:
        returns = on_host(each.returns)
        for row, info in enumerate(each.infos):
            numbers = {key: number for key, x in info.items() if math.isfinite(number := as_number(on_host(x)))}
            episode = Episode(each.envs.item(row), np.asarray(returns[row]), each.lengths.item(row), numbers)
            players = each.players[row] if each.players else None
            episodes.append(score(episode, players) if score else episode)
    return episodes


@dataclass(frozen=True)
class InfoMetric:
    """One of `info_keys`: an entry of `info`, and whether its "last" value, its "sum" or its "mean" is wanted."""

    key: str
    reduction: str = "last"

    @property
    def name(self) -> str:
        """What it is logged as."""
        return self.key if self.reduction == "last" else f"{self.key}_{self.reduction}"


def step_costs(episodes: Sequence[Episode], spaces: Spaces) -> np.ndarray:
    """Return a number for each episode. Their mean is the cost of a step over all steps, and has their standard error.

    That cost is a ratio of two sums, and each number is an episode's term in its linearisation.
    """
    means = np.array([episode.info[InfoMetric(spaces.cost, "mean").name] for episode in episodes])
    lengths = np.array([episode.length for episode in episodes])
    cost = np.average(means, weights=lengths)
    return cost + (means - cost) * lengths / lengths.mean()


def mean_cost(episodes: Sequence[Episode], spaces: Spaces) -> dict[str, float]:
    """Return the "cost" of a step over all steps of these episodes, and "cost_high", two standard errors above it."""
    if not (spaces.cost and episodes):
        return {}
    costs = step_costs(episodes, spaces)
    error = costs.std() / math.sqrt(max(1, len(costs) - 1))
    return {"cost": float(costs.mean()), "cost_high": float(costs.mean() + 2 * error)}


def as_info_keys(info_keys: object) -> tuple[str, ...]:
    """Return the argument as a tuple, if it is one key or several."""
    keys = [info_keys] if isinstance(info_keys, str) else info_keys
    if isinstance(keys, Mapping) or not isinstance(keys, Iterable) or not all(isinstance(key, str) for key in keys):
        raise UsageError(f"info_keys must be a list such as ['miss', 'costs.energy:sum'], not {info_keys!r}.")
    return tuple(keys)


def info_metrics(info_keys: Sequence[str]) -> list[InfoMetric]:
    """Read keys of the form "outer.inner" or "outer.inner:sum"."""
    parts = [(text, *text.rpartition(":")) for text in info_keys]
    each = [InfoMetric(key, end) if key and end in REDUCTIONS else InfoMetric(text) for text, key, _, end in parts]
    return list(dict.fromkeys(each))


def totalled_keys(info_keys: Sequence[str]) -> list[str]:
    """Return the entries that must be read at every step."""
    return list(dict.fromkeys(each.key for each in info_metrics(info_keys) if each.reduction != "last"))


def locate(info: object, key: str) -> tuple[Mapping[str, Any], str]:
    """Return the dict that holds an entry, and its name there. Dots lead into nested dicts, unless a name has them."""
    if not isinstance(info, MAPPINGS):
        return {}, key
    if key not in info and "." in key:
        for at in (at for at, letter in enumerate(key) if letter == "."):
            holder, name = locate(info.get(key[:at]), key[at + 1 :])
            if name in holder:
                return holder, name
    return info, key


def find(info: object, key: str) -> object:
    """Return an entry of one env's `info`, or None."""
    holder, name = locate(info, key)
    return holder.get(name)


def as_number(value: Any) -> float:
    """Return a number or the mean of several, and NaN for anything else."""
    if isinstance(value, int | float):
        return float(value)
    try:
        return float(np.mean(value.tolist() if isinstance(value, Tensor) else np.asarray(value, np.float64)))
    except (TypeError, ValueError):
        return math.nan


def held_step_keys(key: str) -> tuple[str, str]:
    """Name the entries in which a step that holds an action gives the sum and the count of its steps' values."""
    return f"lightning_rl/sum/{key}", f"lightning_rl/count/{key}"


class InfoReport:
    """What each env's episode reports of `info`. Sums and means are kept up step by step.

    Attributes:
        metrics: Those that `info_keys` asks for, and "is_success".
        totalled: The entries that are read at every step.
        given: For each of those, whether any step of each env has ever had it.
    """

    def __init__(self, info_keys: Sequence[str], arrays: NumpyArrays, num_envs: int) -> None:
        self.metrics = info_metrics([*info_keys, SUCCESS])
        self.totalled = totalled_keys(info_keys)
        self.arrays = arrays
        self.sums = {key: arrays.zeros((num_envs,), np.float64) for key in self.totalled}
        self.counts = {key: arrays.zeros((num_envs,), np.float64) for key in self.totalled}
        self.given = {key: arrays.zeros((num_envs,), bool) for key in self.totalled}
        self._tells_success = False

    def add(self, key: str, values: Array, counts: Array) -> None:
        """Add each env's sum of `counts` values, which is NaN where its step had none."""
        xp = self.arrays.xp
        given = xp.isfinite(values)
        self.sums[key] += xp.where(given, values, 0)
        self.counts[key] += xp.where(given, counts, 0)
        self.given[key] |= given

    def restart(self, rows: Array) -> None:
        """Start again in the envs whose flag is true."""
        for totals in (*self.sums.values(), *self.counts.values()):
            self.arrays.put(totals, rows, 0)

    def values(
        self, indices: Sequence[int], last: Callable[[int, str], object], may_have: Callable[[str], bool]
    ) -> list[dict[str, object]]:
        """Return these envs' metrics so far. `last` gives an entry of an env's last `info`, if it `may_have` it."""
        each: list[dict[str, object]] = [{} for _ in indices]
        for metric in self.metrics:
            if metric.reduction != "last" or may_have(metric.key):
                for own, index in zip(each, indices, strict=True):
                    value = last(index, metric.key) if metric.reduction == "last" else self._total(metric, index)
                    if value is not None:  # It is copied, as an env may reuse its arrays and lists.
                        own[metric.name] = value.detach().clone() if isinstance(value, Tensor) else copy(value)
        # An env may say so only when it succeeds, or only when it terminates. Its other episodes have failed.
        self._tells_success = self._tells_success or any(SUCCESS in own for own in each)
        return [own | {SUCCESS: own.get(SUCCESS, 0.0)} for own in each] if self._tells_success else each

    def _total(self, metric: InfoMetric, index: int) -> Array:
        """Return one env's sum, in which a step without the entry counts as 0, or its mean over the steps with it."""
        total = self.sums[metric.key][index]
        count = self.counts[metric.key][index]
        return total if metric.reduction == "sum" else total / self.arrays.xp.where(count > 0, count, np.nan)
