"""Whether a run's returns have risen. Only differences are compared, and only with noise, so units do not matter."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.state import State

# The standard errors by which a mean must lead. The more comparisons a claim is picked from, the more it needs.
ON_SAME_EPISODES = 2.0
CLEARLY = 2.5
FROM_A_PEAK = 5.0
# Numbers that differ by a smaller share are equal, as a mean may have been taken in float32.
ROUNDING = 3e-7
# A series keeps so many of its first values, and all values in at most so many sums.
FIRST_VALUES = 64
BLOCKS = 256
# The fewest episodes that can stand for a run's start.
FEWEST_EPISODES = 4
# The share of a run's gain that is too small to count, and the share that a trained policy may lose.
SMALL_SHARE = 0.1
LOST_SHARE = 0.25

Origin = Literal["untrained", "trained", "unknown"]
Baseline = Literal["random", "idle"]
# Returns what the run's own policy, or a baseline, earns in each evaluation episode. None says that it cannot play.
Play = Callable[[Baseline | Literal["own"]], np.ndarray | None]


class Mean(NamedTuple):
    """A mean and its standard error."""

    value: float
    error: float = 0.0

    @classmethod
    def of(cls, values: np.ndarray, least_deviation: float = 0.0) -> Self:
        """Summarise one or more values."""
        return cls(float(values.mean()), max(_deviation(values), least_deviation) / math.sqrt(len(values)))

    def beats(self, other: "Mean", errors: float = CLEARLY, by: float = 0.0) -> bool:
        """Whether it is higher by more than so many standard errors, and by more than `by`."""
        rounding = ROUNDING * max(abs(self.value), abs(other.value))
        return self.value - other.value > max(errors * math.hypot(self.error, other.error), by, rounding)


def _deviation(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else 0.0


def gains(own: np.ndarray, other: np.ndarray) -> bool:
    """Whether one policy does better than another that played the same episodes."""
    leads = own - other
    leads = leads[np.isfinite(leads)]
    return len(leads) > 0 and Mean.of(leads).beats(Mean(0.0), ON_SAME_EPISODES)


class Trend(NamedTuple):
    """How a series began and ended, its best stretch, and whether it ended above its start."""

    start: Mean
    peak: Mean
    end: Mean
    rose: bool

    @property
    def fell(self) -> bool:
        """Whether it ended far below its best."""
        return self.peak.beats(self.end, FROM_A_PEAK)


@dataclass
class Series:
    """Any number of values in little room. What it holds does not depend on how many were added at a time.

    Attributes:
        sums: Those of each `block` values in a row. When they are too many, neighbours are joined.
    """

    first: list[float] = field(default_factory=list)
    sums: list[float] = field(default_factory=list)
    block: int = 1
    count: int = 0
    low: float = math.inf
    high: float = -math.inf

    def add(self, values: ArrayLike) -> None:
        """Append those of the values that are finite."""
        new = np.asarray(values, np.float64).ravel()
        new = new[np.isfinite(new)]
        if not len(new):
            return
        self.first += new[: FIRST_VALUES - len(self.first)].tolist()
        self.low = min(self.low, float(new.min()))
        self.high = max(self.high, float(new.max()))
        starts = np.concatenate([np.arange(len(self.sums)) * self.block, self.count + np.arange(len(new))])
        self.count += len(new)
        while self.count > BLOCKS * self.block:
            self.block *= 2
        self.sums = np.bincount(starts // self.block, np.concatenate([self.sums, new])).tolist()

    @property
    def constant(self) -> bool:
        """Whether no two of its values differ."""
        return self.count < 2 or not Mean(self.high).beats(Mean(self.low))

    def trend(self, fewest: int) -> Trend | None:
        """Compare its end with starts of `fewest` values or more. Return None if it is too short for that.

        A quick learner shows in the shortest start, and a small gain under much noise in the longest.
        """
        if self.count < max(4, 2 * fewest):
            return None
        means = np.array(self.sums[: self.count // self.block]) / self.block
        half = len(means) // 2
        stretch = max(len(means) // 10, min(half, 5))
        end = Mean.of(means[-stretch:])
        # A few first values may lie close together by chance, so they count as no steadier than the last.
        deviation = _deviation(means[-stretch:])
        first = np.array(self.first[: self.count // 2])
        single_deviation = deviation * math.sqrt(self.block)
        starts = [*_prefixes(first, fewest, single_deviation), *_prefixes(means[:half], fewest, deviation)]
        start = Mean.of(first[: max(fewest, self.count // 10)], single_deviation)
        stretches = [Mean.of(part, deviation) for part in np.array_split(means, len(means) // stretch)]
        peak = max(start, *stretches)
        # The second half has less noise than the end, and stands for it unless the series has fallen.
        later = Mean.of(means[-half:])
        ends = [end] if later.beats(end) or peak.beats(end, FROM_A_PEAK) else [end, later]
        return Trend(start, peak, end, any(last.beats(earlier) for last in ends for earlier in starts))


def _prefixes(values: np.ndarray, length: int, least_deviation: float) -> Iterator[Mean]:
    while length <= len(values):
        yield Mean.of(values[:length], least_deviation)
        length *= 2


@dataclass
class Record:
    """What is kept of a run in order to judge it. In its series and evaluations, higher is better.

    Attributes:
        origin: What its first weights were. That is "unknown" if it was resumed from a checkpoint with no record.
        episodes: The return of each training episode.
        means: What stands in for those: the reward per step in each epoch while few episodes have ended, a
            federation's logged returns, or minus the loss of imitating a log.
        totals: The reward and the steps of all training episodes at the end of the last epoch, and its frame.
        ended: The reward and the steps of those that have ended.
        best_metric: Its first value and its latest.
        latest: The last logged value of each metric that points to a cause.
        opposed: Whether the agents' returns move against each other.
    """

    origin: Origin = "untrained"
    episodes: Series = field(default_factory=Series)
    means: Series = field(default_factory=Series)
    evaluations: list[Mean] = field(default_factory=list)
    totals: tuple[float, int, int] = (0.0, 0, 0)
    ended: tuple[float, int] = (0.0, 0)
    best_metric: list[float] = field(default_factory=list)
    latest: dict[str, float] = field(default_factory=dict)
    opposed: bool = False

    def state_dict(self) -> State:
        """Return it as primitives."""
        return asdict(self) | {"evaluations": [tuple(each) for each in self.evaluations]}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Undo `state_dict`."""
        series = {name: Series(**state[name]) for name in ("episodes", "means")}
        fields: State = state | series | {"evaluations": [Mean(*each) for each in state["evaluations"]]}
        return cls(**fields)


@dataclass(frozen=True)
class Shortfall:
    """How a run failed to learn.

    Attributes:
        start: What it began with, or what the `baseline` earns.
        peak: What it reached on the way, if that was clearly better than both.
        in_training: Whether the numbers come from training, and not from evaluations.
    """

    start: float
    end: float
    peak: float | None = None
    baseline: Baseline | None = None
    in_training: bool = False


def shortfall_in_play(record: Record, trend: Trend | None, play: Play) -> Shortfall | None:
    """Judge a run that has been evaluated. Where its curves leave a doubt, baselines play the same episodes.

    Flat evaluations fit a run that had learned by the first of them, and one that never did. So do training returns
    that rise only because the exploration has died down.
    """
    evaluations = record.evaluations
    first = evaluations[0]
    last = evaluations[-1]
    gain = 0.0 if trend is None else trend.end.value - trend.start.value
    early = max(evaluations[: math.ceil(len(evaluations) / 4)])
    still_rose = last.beats(early, by=SMALL_SHARE * gain)
    lost = record.origin == "trained" and first.beats(last)
    beats_chance = still_rose if trend is None else trend.rose and not trend.end.beats(last)
    if beats_chance and still_rose:
        return None
    if lost or not beats_chance:
        random = play("random")
        own = play("own")
        if random is None or own is None:
            return None
        chance = Mean.of(random)
        if not gains(own, random):
            return Shortfall(chance.value, float(own.mean()), _peak(max(evaluations), chance, last), "random")
        if lost and first.beats(last, by=LOST_SHARE * (first.value - chance.value)):
            return Shortfall(first.value, last.value)
        gain = float(own.mean()) - chance.value
    idle = play("idle")
    own = None if idle is None else play("own")
    if idle is None or own is None or gains(own, idle):
        return None
    lead = Mean.of(own - idle)
    if lead.value + ON_SAME_EPISODES * lead.error >= SMALL_SHARE * gain:  # Noise may hide a real lead.
        return None
    still = Mean.of(idle)
    return Shortfall(still.value, float(own.mean()), _peak(max(evaluations), still, last), "idle")


def shortfall_in_curves(origin: Origin, trend: Trend, evaluations: list[Mean], short: bool) -> Shortfall | None:
    """Judge a run by its training returns. Evaluations, if it has any, can overrule them.

    Args:
        short: Whether it made so few updates that an evaluation may beat training only by leaving out the exploration.
    """
    start, peak, end, rose = trend
    last = evaluations[-1] if evaluations else None
    if origin == "unknown" or (last is not None and not short and last.beats(start)):
        return None
    if origin == "trained":
        lost = trend.fell and not rose and (last is None or peak.beats(last))
        return Shortfall(peak.value, end.value, in_training=True) if lost else None
    if rose:
        fell_at_last = last is not None and end.beats(last) and max(evaluations).beats(last) and not last.beats(start)
        return Shortfall(start.value, last.value, max(evaluations).value) if last and fell_at_last else None
    if last is not None and last.beats(evaluations[0]) and not start.beats(last):
        return None
    return Shortfall(start.value, end.value, _peak(peak, start, end) if trend.fell else None, in_training=True)


def _peak(best: Mean, start: Mean, end: Mean) -> float | None:
    return best.value if best.beats(start) and best.beats(end) else None
