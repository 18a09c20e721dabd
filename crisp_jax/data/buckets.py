"""Chooses a few static shapes that hold a dataset with little padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crisp_jax.data.collate import Shape

_LEAST_SAVING = 0.01  # A further bucket costs a compilation, so it must save this share.


class Bucket(NamedTuple):
    shape: Shape
    members: list[int]


def plan_buckets(shapes: Sequence[Shape], *, max_buckets: int, batch_size: int = 1) -> list[Bucket]:
    """Splits the examples again and again where that saves the most padded tokens.

    One side of each cut is whole batches, so an epoch has at most one batch that isn't full.
    """
    if not shapes:
        return []
    sizes = np.array(shapes)
    buckets = [np.arange(len(sizes))]
    while len(buckets) < max_buckets:
        cuts = [_best_cut(sizes, members, batch_size) for members in buckets]
        best = max(range(len(cuts)), key=lambda i: cuts[i][0])
        saving, halves = cuts[best]
        if saving <= _LEAST_SAVING * sum(_running_cost(sizes[b], batch_size)[-1] for b in buckets):
            break
        buckets[best : best + 1] = halves
    return [Bucket(tuple(sizes[b].max(0).tolist()), sorted(b.tolist())) for b in buckets]


def _running_cost(sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """The padded tokens of a bucket that holds the first 1, 2, ... of these examples."""
    P, G, R = np.maximum.accumulate(sizes).T
    counts = np.arange(1, len(sizes) + 1)
    rows = np.where(counts < batch_size, counts, -(-counts // batch_size) * batch_size)
    return (P + G * R) * rows


def _best_cut(sizes: np.ndarray, members: np.ndarray, step: int) -> tuple[int, list[np.ndarray]]:
    best: tuple[int, list[np.ndarray]] = 0, [members]
    whole = np.arange(step, len(members), step)
    cuts = np.union1d(whole, len(members) - whole)
    for axis in range(3 if len(cuts) else 0):
        order = members[np.argsort(sizes[members, axis], kind="stable")]
        below = _running_cost(sizes[order], step)
        above = _running_cost(sizes[order[::-1]], step)[::-1]
        savings = below[-1] - below[cuts - 1] - above[cuts]
        if savings.max() > best[0]:
            best = int(savings.max()), np.split(order, [cuts[savings.argmax()]])
    return best
