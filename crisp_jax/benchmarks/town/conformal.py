"""Conformal sampling: how many times to ask a verifier, so that one of its answers is right.

A case's set holds the distinct answers among its first k samples, and its loss is 1 if the true
answer is not among them. k is chosen by Learn then Test, as in conformal language modelling: with
probability `CONFIDENCE` over the labelled cases, the expected loss on new ones is at most the risk.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import bdtr

CONFIDENCE = 0.95
Samples = Sequence[Hashable | None]  # None is a reply that could not be read.


def answer_set(samples: Samples, k: int) -> set[Hashable]:
    """The distinct answers among the first `k` samples."""
    return set(samples[:k]) - {None}


def set_losses(samples: Sequence[Samples], truths: Sequence[Hashable], k: int) -> np.ndarray:
    """For each case, whether its set lacks the true answer."""
    return np.array([truth not in row[:k] for row, truth in zip(samples, truths, strict=True)])


def fewest_cases(risk: float) -> int:
    """Below this many cases, even a verifier that is never wrong can't be shown to meet `risk`."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - risk))


def samples_needed(
    samples: Sequence[Samples], truths: Sequence[Hashable], risk: float
) -> int | None:
    """The least k that is shown to meet `risk`, or None if all the samples are too few.

    Each k gets an exact binomial test of "the loss is above the risk". Going from the most samples
    down and stopping at the first failure needs no correction for the number of tests.
    """
    needed = None
    for k in range(min(map(len, samples), default=0), 0, -1):
        misses = int(set_losses(samples, truths, k).sum())
        if bdtr(misses, len(truths), risk) > 1 - CONFIDENCE:
            break
        needed = k
    return needed
