"""Estimates with bootstrap intervals.

Questions on one norm are not independent, so a resample draws whole clusters. NaN marks a
measurement that failed: it is left out, and never counts as zero.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel


class Estimate(BaseModel, frozen=True):
    """A value, its 95% interval, and how many items it rests on.

    The value is None with no item. The interval is None for a count, or with a single cluster.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int = 0


def mean(values: ArrayLike, clusters: Sequence[Hashable], *, resamples: int = 2000) -> Estimate:
    """The mean of the values that are not NaN. For a paired comparison, pass differences."""
    values = np.asarray(values, float)
    kept = np.isfinite(values)
    if not kept.any():
        return Estimate()
    index = _cluster_index(clusters)[kept]
    sizes = np.bincount(index)
    sums, sizes = np.bincount(index, values[kept])[sizes > 0], sizes[sizes > 0]
    replicas = [sums[d].sum(1) / sizes[d].sum(1) for d in _draws(len(sizes), resamples)]
    return _estimate(values[kept].mean(), np.concatenate([[], *replicas]), kept.sum())


def student_mean(values: Sequence[float]) -> Estimate:
    """The mean of a few independent values, such as seeds: too few for a bootstrap."""
    from scipy.special import stdtrit  # Slow to import.

    if len(values) < 2:
        return Estimate(value=next(iter(values), None), n=len(values))
    n, centre = len(values), float(np.mean(values))
    half = stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(n)
    return Estimate(value=centre, low=centre - half, high=centre + half, n=n)


def clustered_interval(values: ArrayLike, clusters: Sequence[Hashable]) -> tuple[float, float]:
    """The ends of `mean`'s interval as plain numbers, which are NaN where it has none."""
    estimate = mean(values, clusters)
    if estimate.low is None or estimate.high is None:
        return math.nan, math.nan
    return estimate.low, estimate.high


def bootstrap(
    statistic: Callable[[np.ndarray], float],
    clusters: Sequence[Hashable],
    *,
    resamples: int = 2000,
) -> Estimate:
    """Any statistic, given as a function of the indices of the items in a resample."""
    if not len(clusters):
        return Estimate()
    index = _cluster_index(clusters)
    members = [np.flatnonzero(index == cluster) for cluster in range(index.max() + 1)]
    replicas = [
        statistic(np.concatenate([members[cluster] for cluster in draw]))
        for block in _draws(len(members), resamples)
        for draw in block
    ]
    return _estimate(statistic(np.arange(len(index))), np.array(replicas), len(index))


def _cluster_index(clusters: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(cluster, len(numbers)) for cluster in clusters], int)


def _draws(clusters: int, resamples: int) -> Iterator[np.ndarray]:
    """Blocks of [resample, cluster drawn], of a size that fits in memory."""
    rng, block = np.random.default_rng(0), max(1, 2**20 // clusters)
    for start in range(0, resamples if clusters > 1 else 0, block):
        yield rng.integers(clusters, size=(min(block, resamples - start), clusters))


def _estimate(value: float, replicas: np.ndarray, n: int) -> Estimate:
    replicas = replicas[np.isfinite(replicas)]
    if not np.isfinite(value):
        return Estimate(n=n)
    low, high = np.percentile(replicas, [2.5, 97.5]) if len(replicas) else (None, None)
    return Estimate(value=value, low=low, high=high, n=n)


def mean_of_known(values: ArrayLike, axis: int = -1) -> np.ndarray:
    """The mean along an axis without its NaNs, and NaN where there is nothing else."""
    values = np.asarray(values, float)
    counts = np.sum(~np.isnan(values), axis)
    return np.nansum(values, axis) / np.where(counts, counts, np.nan)
