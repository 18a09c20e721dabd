"""Estimates with bootstrap intervals, and the metrics that need more than a mean.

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


def best_of_n(rewards: ArrayLike, quality: ArrayLike) -> np.ndarray:
    """For N = 1, 2, ..., the expected quality of the top-rewarded one of N random candidates.

    Of the C(M, N) subsets of a pool of M, C(k, N) lie within its k lowest. So a tier of tied
    rewards with ranks a + 1 to b wins C(b, N) - C(a, N) of them, each of its members alike.
    """
    _, tier, sizes = np.unique(np.asarray(rewards), return_inverse=True, return_counts=True)
    tier_quality = np.bincount(tier, np.asarray(quality, float)) / sizes
    ends, total = [0, *np.cumsum(sizes).tolist()], len(tier)
    return np.array(
        [
            np.diff([math.comb(end, n) / math.comb(total, n) for end in ends]) @ tier_quality
            for n in range(1, total + 1)
        ]
    )


def wins(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """1 where the first is higher, 0 where it is lower, and a half for a tie."""
    return (np.sign(np.subtract(first, second, dtype=float)) + 1) / 2


def f1(truth: np.ndarray, said: np.ndarray, label: int) -> float:
    """One class's F1. NaN if it is neither true nor said anywhere."""
    total = np.sum(truth == label) + np.sum(said == label)
    return float(2 * np.sum((truth == label) & (said == label)) / total) if total else math.nan


def macro_f1(truth: np.ndarray, said: np.ndarray) -> float:
    """The mean F1 of the classes that occur."""
    return float(np.mean([f1(truth, said, label) for label in np.union1d(truth, said)]))


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    """The correlation of the ranks, where ties share their mean rank. NaN for a constant side."""
    from scipy import stats  # Slow to import.

    ranks = stats.rankdata([first, second], axis=1)
    return float(np.corrcoef(ranks)[0, 1]) if np.ptp(ranks, axis=1).all() else math.nan


def weighted_kappa(first: ArrayLike, second: ArrayLike) -> float:
    """Cohen's κ with quadratic weights: 1 - squared disagreement / that of unrelated raters."""
    a, b = np.asarray(first, float), np.asarray(second, float)
    by_chance = a.var() + b.var() + (a.mean() - b.mean()) ** 2
    return float(1 - np.mean((a - b) ** 2) / by_chance) if by_chance else math.nan
