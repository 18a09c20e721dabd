"""The statistics of learning: a trend over episodes, and how like the truth an inferred norm is."""

import collections
import math
import random
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from crisp_jax.statistics.estimates import Estimate
from data_gen.common.similarity import key_words


class Trend(NamedTuple):
    """A slope with its 95% Wald interval, and its two-sided p-value or NaN."""

    slope: Estimate
    p: float = math.nan


def trend(reputations: np.ndarray) -> Trend:
    """Fits reputation = a + slope × episode + (an intercept for each scenario) + noise, by REML.

    Args:
        reputations: [scenario, episode], with NaN where the judge failed.
    """
    from statsmodels.regression.mixed_linear_model import MixedLM

    scenario, episode = np.nonzero(np.isfinite(reputations))
    values = reputations[scenario, episode]

    def within(column: np.ndarray) -> np.ndarray:
        sizes = np.maximum(np.bincount(scenario), 1)
        return column - (np.bincount(scenario, column) / sizes)[scenario]

    x, y = within(episode), within(values)
    if not x.any():
        return Trend(Estimate())
    plain = Estimate(value=x @ y / (x @ x), n=len(set(scenario)))
    if plain.n < 2 or np.allclose(y, plain.value * x):  # No spread is left to estimate.
        return Trend(plain)
    design = np.column_stack([np.ones(len(values)), episode])
    with warnings.catch_warnings():
        # Scenarios that don't differ put the intercepts' variance at 0, which is a valid fit.
        warnings.simplefilter("ignore")
        try:
            fit = MixedLM(values, design, scenario).fit(method="powell")
        except np.linalg.LinAlgError:
            return Trend(plain)
        (low, high), p = fit.conf_int()[1], fit.pvalues[1]
    if not (fit.converged and math.isfinite(p)):
        return Trend(plain)
    return Trend(Estimate(value=fit.fe_params[1], low=low, high=high, n=plain.n), float(p))


def paired_p(differences: np.ndarray) -> float:
    """The two-sided p-value of a paired t-test, or NaN if the differences don't vary."""
    known = differences[np.isfinite(differences)]
    if len(known) < 2 or np.allclose(known, known[0]):
        return math.nan
    return float(stats.ttest_1samp(known, 0).pvalue)


def word_similarity(first: str, second: str) -> float:
    """The cosine of two texts' counts of key words."""
    a, b = (collections.Counter(key_words(text)) for text in (first, second))
    scale = math.hypot(*a.values()) * math.hypot(*b.values())
    return sum(a[word] * b[word] for word in a) / scale if scale else 0.0


def random_partners(
    cultures: Sequence[str], norms: Sequence[Sequence[str]], seed: int
) -> list[int | None]:
    """For each scenario, another with none of its norms: of the same culture, if there is one.

    Within a culture, naming the country or its commonplaces earns nothing over the baseline.
    """
    rng, partners = random.Random(f"partners {seed}"), []
    for culture, own in zip(cultures, map(set, norms), strict=True):
        others = [i for i, theirs in enumerate(norms) if own.isdisjoint(theirs)]
        others = [i for i in others if cultures[i] == culture] or others
        partners.append(rng.choice(others) if others else None)
    return partners
