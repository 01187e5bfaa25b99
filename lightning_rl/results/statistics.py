"""Statistics over seeds and episodes: means, rates and paired differences with intervals, and a curve's band."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.errors import UsageError

CONFIDENCE = 0.95
BAND_POINTS = 500


class Curve(NamedTuple):
    """One run's values `y` at rising `x`."""

    x: np.ndarray
    y: np.ndarray


class Estimate(NamedTuple):
    """A statistic and its interval. One score gives no interval."""

    value: float
    low: float | None
    high: float | None


class Band(NamedTuple):
    """The mean over runs and its interval at each `x`."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean(scores: ArrayLike) -> np.ndarray:
    """The mean along the last axis."""
    return np.mean(np.asarray(scores), axis=-1)


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """The mean along the last axis without the lowest and highest `n // 4` scores, so the plain mean below 4."""
    ordered = np.sort(scores)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(-1)


def estimate(scores: ArrayLike, statistic: Callable[[np.ndarray], np.ndarray] = mean) -> Estimate:
    """`statistic` of one score per seed, with its 95% t interval. It is `mean` or `interquartile_mean`."""
    values = np.asarray(scores, dtype=float)
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise UsageError(f"scores must be a list of finite numbers, one per seed, not {values.tolist()}.")
    if values.size == 1:
        return Estimate(float(statistic(values)), None, None)
    value = float(statistic(np.sort(values)))
    margin = float(_margin(values, _trimmed(statistic, values.size)))
    return Estimate(value, value - margin, value + margin)


def are_outcomes(values: np.ndarray) -> bool:
    """Whether every value is 0 or 1, so that their mean is a rate."""
    return bool(np.isin(values, (0, 1)).all())


def rate(outcomes: np.ndarray) -> Estimate:
    """The share of ones, with Clopper and Pearson's interval. A t interval would have no width if all were alike."""
    from scipy.special import betaincinv

    count = len(outcomes)
    ones = int(outcomes.sum())
    if count == 1:
        return Estimate(float(ones), None, None)
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(ones, count - ones + 1, tail) if ones else 0.0
    high = betaincinv(ones + 1, count - ones, 1 - tail) if ones < count else 1.0
    return Estimate(ones / count, float(low), float(high))


def difference(scores: ArrayLike, best: ArrayLike, rivals: int = 2, of_rates: bool = False) -> Estimate:
    """The mean of `scores - best`, which are paired, with its t interval.

    The best was picked from among the `rivals` by these very scores. So the intervals are made to hold for all pairs of
    rivals at once (Bonferroni), and then it does not matter which were picked.

    Args:
        of_rates: Whether the scores are 0 or 1. The interval is then Bonett and Price's, which adds one pair that
            differs in each direction, and so has a width even if no pair differs.
    """
    from scipy.special import ndtri

    gaps = np.asarray(scores, dtype=float) - np.asarray(best, dtype=float)
    value = float(gaps.mean())
    if gaps.size == 1:
        return Estimate(value, None, None)
    confidence = 1 - (1 - CONFIDENCE) / math.comb(rivals, 2)
    if not of_rates:
        margin = float(_margin(gaps, confidence=confidence))
        return Estimate(value, value - margin, value + margin)
    padded = np.append(gaps, (-1, 1))
    middle = float(padded.mean())
    margin = float(ndtri((1 + confidence) / 2) * padded.std() / math.sqrt(padded.size))
    return Estimate(value, max(middle - margin, -1.0), min(middle + margin, 1.0))


def differences(groups: Sequence[Sequence[float | None]], best: int) -> list[dict[str, float | None] | None]:
    """Each group's `difference` from the group at `best`, seed by seed, as plain data.

    It is None for that group itself, and wherever a seed of either has failed.
    """
    whole = {index: np.array(scores) for index, scores in enumerate(groups) if None not in scores}
    found: list[dict[str, float | None] | None] = [None] * len(groups)
    for index in whole.keys() - {best} if best in whole else ():
        found[index] = difference(whole[index], whole[best], len(whole))._asdict()
    return found


def summarize_scores(scores: Sequence[float | None], mode: str = "max") -> dict[str, dict[str, float | None] | None]:
    """The mean and the interquartile mean of one score per seed, each with its interval, as plain data.

    A seed that failed has the score None, and counts as worse than any other. A statistic that depends on how much
    worse is None: the mean always, and the interquartile mean if more fail than it drops at one end.

    Args:
        mode: Whether the "max" or the "min" is best.
    """
    finished = [score for score in scores if score is not None]
    failed = len(scores) - len(finished)
    worst = min if mode == "max" else max
    summary: dict[str, dict[str, float | None] | None] = {}
    for statistic in (mean, interquartile_mean):
        summary[statistic.__name__] = None
        if failed <= _trimmed(statistic, len(scores)):
            summary[statistic.__name__] = estimate(finished + [worst(finished)] * failed, statistic)._asdict()
    return summary


def ranks(groups: Sequence[Sequence[float | None]], mode: str = "max") -> list[int]:
    """Each group's place, from 1: first by its share of failed seeds, and then by the mean of its others."""

    def badness(scores: Sequence[float | None]) -> tuple[float, float]:
        finished = [score for score in scores if score is not None]
        average = float(mean(finished)) if finished else 0.0
        return 1 - len(finished) / len(scores), -average if mode == "max" else average

    keys = list(map(badness, groups))
    ordered = sorted(keys)
    return [bisect.bisect_left(ordered, key) + 1 for key in keys]


def as_curve(x: ArrayLike, y: ArrayLike) -> Curve:
    """Check two sequences and return them as a curve."""
    curve = Curve(np.asarray(x, dtype=float), np.asarray(y, dtype=float))
    if curve.x.ndim != 1 or curve.x.shape != curve.y.shape or not curve.x.size:
        raise UsageError(f"A curve needs as many x as y, at least one, not shapes {curve.x.shape} and {curve.y.shape}.")
    if not np.isfinite(curve).all() or (np.diff(curve.x) < 0).any():
        raise UsageError("A curve needs finite numbers and rising x. Drop the other points and sort the rest.")
    return curve


def band(curves: Sequence[Curve]) -> Band:
    """The mean of the curves and its 95% t interval, over the stretch of x that all of them cover.

    Curves are interpolated linearly and never extended. The band is empty if they share no stretch.
    """
    start = max(curve.x[0] for curve in curves)
    end = min(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(x >= start) & (x <= end)]
    if x.size > BAND_POINTS:
        x = np.linspace(start, end, BAND_POINTS)
    values = np.stack([np.interp(x, *curve) for curve in curves], axis=-1)
    middle = mean(values)
    margin = _margin(values) if len(curves) > 1 else 0.0
    return Band(x, middle, middle - margin, middle + margin)


def _trimmed(statistic: Callable[[np.ndarray], np.ndarray], count: int) -> int:
    """How many of `count` scores a statistic drops at each end."""
    return count // 4 if statistic is interquartile_mean else 0


def _margin(scores: np.ndarray, trimmed: int = 0, confidence: float = CONFIDENCE) -> np.ndarray:
    """Half the width of the t interval of a mean along the last axis, which drops `trimmed` scores at each end.

    With h scores kept, it is t(h - 1) * sqrt(S / (h (h - 1))). S is the sum of squared deviations once each dropped
    score is replaced by the nearest kept one (Tukey and McLaughlin).
    """
    from scipy.special import stdtrit  # `scipy.stats` takes ten times as long to import.

    ordered = np.sort(scores)
    count = ordered.shape[-1]
    kept = count - 2 * trimmed
    winsorized = ordered[..., np.arange(count).clip(trimmed, count - 1 - trimmed)]
    squares = count * winsorized.var(axis=-1)
    return stdtrit(kept - 1, (1 + confidence) / 2) * np.sqrt(squares / (kept * (kept - 1)))
