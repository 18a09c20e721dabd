"""Sorts examples into buckets of like size, from which a step takes its batch.

Buckets set no shapes. They decide the order of the examples, which a stored stage goes on with.
"""

from collections.abc import Sequence

import numpy as np

from crisp_jax.models.chat import EncodedGroup

_LEAST_SAVING = 0.01


def plan_buckets(
    groups: Sequence[EncodedGroup], *, max_buckets: int, batch_size: int
) -> list[list[int]]:
    """Splits the examples again and again where that most shrinks the buckets' bounding boxes.

    One side of each cut is whole batches, so an epoch has at most one batch that isn't full.
    """
    sizes = np.array([(len(p), len(rs), max(map(len, rs), default=1)) for p, rs, _ in groups])
    buckets = [np.arange(len(sizes))]
    while len(buckets) < max_buckets:
        cuts = [_best_cut(sizes, members, batch_size) for members in buckets]
        best = max(range(len(cuts)), key=lambda i: cuts[i][0])
        saving, halves = cuts[best]
        if saving <= _LEAST_SAVING * sum(_running_cost(sizes[b], batch_size)[-1] for b in buckets):
            break
        buckets[best : best + 1] = halves
    return [sorted(bucket.tolist()) for bucket in buckets]


def _running_cost(sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """The tokens in the box around the first 1, 2, ... of these examples."""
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
