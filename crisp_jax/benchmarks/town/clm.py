"""Conformal language modelling (Quach et al., 2024), as LiveCultureBench uses it on its verifier.

Samples are drawn one by one. One is dropped if it is too unlikely, or too like one that is kept.
Drawing stops once a kept sample is likely enough: the MAX rule. The three thresholds are chosen by
Learn then Test, with the guarantee that `conformal` states.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from crisp_jax.benchmarks.town.conformal import CONFIDENCE
from data_gen.common.similarity import words

_QUANTILES = np.linspace(0.1, 0.9, 7)


class Thresholds(NamedTuple):
    """The most similarity and least quality of a kept sample, and the quality that stops."""

    similarity: float
    quality: float
    stop: float


class Samples(NamedTuple):
    """`quality` is [case, sample], NaN if unreadable. `similarity` is [case, sample, sample]."""

    quality: np.ndarray
    similarity: np.ndarray

    def take(self, cases: slice | Sequence[int]) -> "Samples":
        return Samples(self.quality[cases], self.similarity[cases])


class Selection(NamedTuple):
    """Which samples are `kept`, how many were `drawn` for each case, and if the rule `stopped`."""

    kept: np.ndarray
    drawn: np.ndarray
    stopped: np.ndarray


def rouge_l(first: str, second: str) -> float:
    """The F-measure of the longest common subsequence of two texts' words."""
    a, b = words(first), words(second)
    places: dict[str, int] = {}
    for i, word in enumerate(a):
        places[word] = places.get(word, 0) | 1 << i
    row = everything = (1 << len(a)) - 1
    for word in b:  # A row of the usual table, with a 0 bit wherever its value rises (Hyyrö, 2004).
        matched = row & places.get(word, 0)
        row = (row + matched | row - matched) & everything
    return 2 * (len(a) - row.bit_count()) / max(len(a) + len(b), 1)


def select(samples: Samples, thresholds: Thresholds) -> Selection:
    """Each case's set."""
    kept = np.zeros(samples.quality.shape, bool)
    drawn, stopped = np.zeros(len(kept), int), np.zeros(len(kept), bool)
    for k, quality in enumerate(samples.quality.T):
        drawn += ~stopped
        repeats = (kept & (samples.similarity[:, k] > thresholds.similarity)).any(1)
        kept[:, k] = ~stopped & ~repeats & (quality >= thresholds.quality)
        stopped |= kept[:, k] & (quality >= thresholds.stop)
    return Selection(kept, drawn, stopped)


def calibrate(samples: Samples, right: np.ndarray, risk: float) -> Thresholds | None:
    """The cheapest thresholds that are shown to meet `risk`, or None.

    Half of the cases find those that no others beat in both loss and cost, and order them by loss.
    The other half test them in that order until one fails, which needs no correction.

    Args:
        samples: of the labelled cases.
        right: [case, sample], whether it gave the label.
        risk: how often a set may hold no right sample.
    """

    def outcome(thresholds: Thresholds, cases: slice) -> tuple[int, float]:
        found = select(samples.take(cases), thresholds)
        misses = ~(found.kept & right[cases]).any(1)
        return int(misses.sum()), float((found.kept.sum(1) + found.drawn).mean())

    first, second = slice(len(right) // 2), slice(len(right) // 2, None)
    # Among equals the most cautious comes first, as the likeliest to pass.
    outcomes = {each: outcome(each, first) for each in _grid(samples.take(first))}
    order, cheapest = [next(iter(outcomes))], np.inf
    for each in sorted(outcomes, key=outcomes.__getitem__):
        if outcomes[each][1] < cheapest:
            order.append(each)
            cheapest = outcomes[each][1]
    passed = None
    for each in order:
        if bdtr(outcome(each, second)[0], len(right[second]), risk) > 1 - CONFIDENCE:
            break
        passed = each
    return passed


def _grid(samples: Samples) -> list[Thresholds]:
    """It opens with the one that keeps every sample, whose loss is the least possible."""

    def levels(values: np.ndarray) -> list[float]:
        known = values[np.isfinite(values)]
        return np.unique(np.quantile(known, _QUANTILES)).tolist() if known.size else []

    earlier = np.tri(samples.quality.shape[1], k=-1, dtype=bool)
    alike, likely = levels(samples.similarity[:, earlier]), levels(samples.quality)
    axes = [np.inf, *reversed(alike)], [-np.inf, *likely], [np.inf, *reversed(likely)]
    return list(itertools.starmap(Thresholds, itertools.product(*axes)))
