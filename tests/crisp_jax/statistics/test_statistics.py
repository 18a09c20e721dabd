import itertools

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from crisp_jax.statistics import estimates, measures

quick = settings(derandomize=True, max_examples=60, deadline=None)
ratings = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=3, max_size=30).filter(
    lambda rows: all(len(set(side)) > 1 for side in zip(*rows, strict=True))
)


@quick
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5)), min_size=1, max_size=7))
def test_best_of_n_equals_brute_force_with_ties(pool):
    def picked(subset):
        top = max(reward for reward, _ in subset)
        return np.mean([quality for reward, quality in subset if reward == top])

    expected = [
        np.mean([picked(subset) for subset in itertools.combinations(pool, n)])
        for n in range(1, len(pool) + 1)
    ]
    np.testing.assert_allclose(measures.best_of_n(*zip(*pool, strict=True)), expected)


def test_best_of_n_does_not_overflow_on_a_large_pool():
    curve = measures.best_of_n(np.arange(256), np.arange(1, 257))
    n = np.arange(1, 257)
    np.testing.assert_allclose(curve, n * 257 / (n + 1))  # The mean maximum of n serial numbers.


@quick
@given(ratings)
def test_spearman_and_kappa_match_scipy_and_scikit_learn(rows):
    a, b = zip(*rows, strict=True)
    kappa = cohen_kappa_score(a, b, weights="quadratic", labels=[1, 2, 3, 4, 5])
    assert measures.weighted_kappa(a, b) == pytest.approx(kappa, abs=1e-9)
    assert measures.spearman(a, b) == pytest.approx(scipy.stats.spearmanr(a, b)[0], abs=1e-9)


def test_agreement_with_a_constant_is_undefined():
    assert np.isnan(measures.spearman([3, 3, 3], [1, 2, 3]))
    assert np.isnan(measures.weighted_kappa([3, 3], [3, 3]))


def test_interval_matches_scipy_for_independent_items():
    values = np.random.default_rng(1).exponential(size=80)
    ours = estimates.mean(values, range(80), resamples=20000)
    theirs = scipy.stats.bootstrap([values], np.mean, method="percentile", n_resamples=20000, rng=0)
    np.testing.assert_allclose([ours.low, ours.high], theirs.confidence_interval, atol=0.01)


def test_copies_within_a_cluster_do_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=20)
    once = estimates.clustered_interval(values, list(range(20)))
    copied = estimates.clustered_interval(np.repeat(values, 9), np.repeat(range(20), 9))
    np.testing.assert_allclose(copied, once)


def test_interval_covers_the_truth_on_clustered_data():
    rng, clusters = np.random.default_rng(0), np.repeat(range(50), 4)
    samples = (np.repeat(rng.normal(size=50), 4) + rng.normal(size=200) for _ in range(300))
    found = [estimates.mean(sample, clusters, resamples=300) for sample in samples]
    assert 0.91 <= np.mean([e.low <= 0 <= e.high for e in found]) <= 0.98


def test_the_general_bootstrap_agrees_with_the_fast_mean():
    values, clusters = np.random.default_rng(0).normal(size=30), np.arange(30) % 7
    general = estimates.bootstrap(lambda chosen: values[chosen].mean(), clusters)
    assert general.model_dump() == pytest.approx(estimates.mean(values, clusters).model_dump())


def test_a_failed_measurement_is_left_out_and_is_no_zero():
    found = estimates.mean([4, np.nan, 2], "abc")
    assert (found.value, found.n) == (3, 2)
    assert estimates.mean([np.nan], "a").value is None


def test_one_cluster_has_no_interval():
    assert estimates.mean([1, 5], "aa").model_dump() == {
        "value": 3,
        "low": None,
        "high": None,
        "n": 2,
    }


@given(st.lists(st.lists(st.integers(1, 5), max_size=4), max_size=12))
def test_ordinal_alpha_equals_its_definition_by_coincidences(units):
    coincide = np.zeros((6, 6))
    for unit in units:
        for a, b in itertools.permutations(unit, 2):
            coincide[a, b] += 1 / (len(unit) - 1)
    n = coincide.sum(1)
    between = [
        [n[min(a, b) : max(a, b) + 1].sum() - (n[a] + n[b]) / 2 for b in range(6)] for a in range(6)
    ]
    expected = (np.outer(n, n) * np.square(between)).sum()
    if expected < 1e-9:
        assert np.isnan(measures.ordinal_alpha(units))
    else:
        observed = (n.sum() - 1) * (coincide * np.square(between)).sum()
        assert measures.ordinal_alpha(units) == pytest.approx(1 - observed / expected, abs=1e-9)
