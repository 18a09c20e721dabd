import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crisp_jax.benchmarks.town.conformal import answer_set, fewest_cases, samples_needed, set_losses

SAMPLES = 8


@pytest.mark.parametrize("risk", [0.05, 0.1, 0.2])
def test_the_risk_stays_under_its_target_over_200_splits(risk):
    # Each case has its own chance of a right answer, so a verifier's mistakes repeat.
    rng = np.random.default_rng(0)
    truths, skill = rng.integers(2, size=5000), rng.beta(3, 1.2, size=(5000, 1))
    samples = np.where(rng.random((5000, SAMPLES)) < skill, truths[:, None], 1 - truths[:, None])
    missed = ~np.logical_or.accumulate(samples == truths[:, None], axis=1)
    assert missed[:, 0].mean() > risk  # One sample, with no calibration, would not do.
    losses, counts = [], []
    for seed in range(200):
        fit, test = np.split(np.random.default_rng(seed).permutation(5000), [300])
        counts.append(samples_needed(samples[fit].tolist(), truths[fit].tolist(), risk))
        losses.append(missed[test, counts[-1] - 1].mean())
    assert np.mean(losses) <= risk
    assert np.mean(np.array(losses) > risk) <= 0.05
    assert np.mean(counts) < SAMPLES - 2  # It does not get there by always taking them all.


@given(st.floats(0.02, 0.9))
def test_a_faultless_verifier_is_certified_from_the_fewest_cases_and_no_fewer(risk):
    n = fewest_cases(risk)
    assert samples_needed([[1, 1]] * n, [1] * n, risk) == 1
    assert samples_needed([[1, 1]] * (n - 1), [1] * (n - 1), risk) is None


def test_the_binomial_test_turns_where_a_table_says():
    # For n = 100 and p = 0.1, P(at most 4) is 0.024 and P(at most 5) is 0.058.
    for misses, needed in ((4, 1), (5, 2)):
        samples = [[0, 1]] * misses + [[1, 1]] * (100 - misses)
        assert samples_needed(samples, [1] * 100, 0.1) == needed


def test_an_unreadable_sample_is_in_no_set():
    assert answer_set([None, False, False, True], 3) == {False}
    assert set_losses([[None, False]], [False], 1).tolist() == [True]
