"""Statistics over seeds: the interquartile mean, bootstrap intervals and the band around a mean curve."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.errors import UsageError

CONFIDENCE = 0.95
RESAMPLES = 2000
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
    from scipy import stats

    return stats.trim_mean(scores, 0.25, axis=-1)


def estimate(scores: ArrayLike, statistic: Callable[[np.ndarray], np.ndarray] = mean) -> Estimate:
    """`statistic` of one score per seed, with its 95% percentile bootstrap interval."""
    values = np.asarray(scores, dtype=float)
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise UsageError(f"scores must be a list of finite numbers, one per seed, not {values.tolist()}.")
    if values.size == 1:
        return Estimate(float(statistic(values)), None, None)
    low, high = _interval(values, statistic)
    return Estimate(float(statistic(values)), float(low), float(high))


def summarize_scores(scores: ArrayLike) -> dict[str, dict[str, float | None]]:
    """The mean and the interquartile mean of one score per seed, each with its interval, as plain data."""
    return {statistic.__name__: estimate(scores, statistic)._asdict() for statistic in (mean, interquartile_mean)}


def as_curve(x: ArrayLike, y: ArrayLike) -> Curve:
    """Check two sequences and return them as a curve."""
    curve = Curve(np.asarray(x, dtype=float), np.asarray(y, dtype=float))
    if curve.x.ndim != 1 or curve.x.shape != curve.y.shape or not curve.x.size:
        raise UsageError(f"A curve needs as many x as y, at least one, not shapes {curve.x.shape} and {curve.y.shape}.")
    if not np.isfinite(curve).all() or (np.diff(curve.x) < 0).any():
        raise UsageError("A curve needs finite numbers and rising x. Drop the other points and sort the rest.")
    return curve


def band(curves: Sequence[Curve]) -> Band:
    """The mean of the curves and its 95% bootstrap interval, over the stretch of x that all of them cover.

    Curves are interpolated linearly and never extended. The band is empty if they share no stretch.
    """
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(x >= start) & (x <= end)]
    if x.size > BAND_POINTS:
        x = np.linspace(start, end, BAND_POINTS)
    values = np.stack([np.interp(x, *curve) for curve in curves], axis=-1)
    return Band(x, mean(values), *_interval(values, mean))


def _interval(scores: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The bootstrap interval along the last axis. Sorting makes it independent of the order of the runs."""
    from scipy import stats

    if scores.shape[-1] == 1 or not scores.size:  # SciPy needs two runs to draw from.
        return statistic(scores), statistic(scores)
    return stats.bootstrap(
        (np.sort(scores),),
        lambda resampled, axis: statistic(np.moveaxis(resampled, axis, -1)),
        n_resamples=RESAMPLES,
        batch=RESAMPLES // 10,
        axis=-1,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
