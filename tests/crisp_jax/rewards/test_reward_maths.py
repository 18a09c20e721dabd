import dataclasses

import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.objectives.advantages import group_advantages
from crisp_jax.rewards.calibration import Calibration, calibrate
from crisp_jax.rewards.mixing import mix, penalise_invalid
from data_gen.common.errors import InputError

SCORES = np.random.default_rng(0).normal(3, 2, 101)


@pytest.mark.parametrize(
    ("method", "scale"),
    [("iqr", scipy.stats.iqr), ("mad", scipy.stats.median_abs_deviation)],
)
def test_calibration_matches_scipy(method, scale):
    fitted = dataclasses.replace(Calibration.fit(SCORES, "w"), method=method, temperature=2.0)
    expected = scipy.special.expit((SCORES - np.median(SCORES)) / 2 / scale(SCORES, scale="normal"))
    np.testing.assert_allclose(calibrate(SCORES, fitted.sigmoid), expected, atol=1e-4)


def test_the_clip_bounds_the_sigmoids_argument():
    sigmoid = dataclasses.replace(Calibration.fit(SCORES, "w"), clip=2.0).sigmoid
    ends = calibrate(np.array([-1e9, 1e9]), sigmoid)
    np.testing.assert_allclose(ends, scipy.special.expit([-2, 2]), rtol=1e-6)


def test_an_extreme_score_does_not_move_the_calibration():
    wild = np.where(SCORES.max() == SCORES, 1e9, SCORES)
    assert Calibration.fit(wild, "w") == Calibration.fit(SCORES, "w")


def test_equal_scores_fall_back_on_the_floor():
    assert calibrate(np.array(2.0), Calibration.fit([2.0] * 5, "w").sigmoid) == 0.5


def test_calibration_can_be_switched_off():
    off = dataclasses.replace(Calibration.fit(SCORES, "w"), method="none")
    np.testing.assert_allclose(calibrate(SCORES, off.sigmoid), SCORES, rtol=1e-6)


def test_a_calibration_from_other_weights_is_refused(models, tmp_path):
    own, other = ModelFolder(models(labels=1)), ModelFolder(models(labels=1, seed=1))
    fitted = Calibration.fit(SCORES, own.files.fingerprint())
    fitted.save(tmp_path / "c.json")
    assert Calibration.load(tmp_path / "c.json", own) == fitted
    with pytest.raises(InputError, match="other weights.*crisp calibrate"):
        Calibration.load(tmp_path / "c.json", other)


def test_both_mixes_match_their_formulas():
    assert mix(0.5, 0.8, 0.2, convex=False) == pytest.approx(0.5 + 0.16)
    assert mix(0.5, 0.8, 0.2, convex=True) == pytest.approx(0.4 + 0.16)


@given(
    rewards=arrays("float32", (3, 4), elements=st.integers(0, 8).map(lambda n: n / 8)),
    valid=arrays(bool, (3, 4)),
    divide=st.booleans(),
)
def test_advantages_match_a_plain_loop(rewards, valid, divide):
    noisy = np.where(valid, rewards, np.nan)
    ours = group_advantages(
        penalise_invalid(noisy, valid, margin=0.05), threshold=1e-4, divide_by_std=divide
    )
    for row, ok, result in zip(rewards.astype(float), valid, ours, strict=True):
        row = np.where(ok, row, row[ok].min() - 0.05) if ok.any() else 0 * row
        expected = (row - row.mean()) / (row.std(ddof=1) + 1e-6 if divide else 1)
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_rounding_is_not_amplified_into_advantages():
    rewards = np.array([[0.5, 0.500001, 0.5]], "float32")
    assert not group_advantages(rewards, threshold=1e-4, divide_by_std=True).any()
