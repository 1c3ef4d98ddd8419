"""False discovery control, Holm's correction and empirical Bayes shrinkage."""

import numpy as np
import pytest

from offab.stats.multiplicity import adjust_holm, apply_benjamini_hochberg, compute_posterior_means


@pytest.mark.parametrize("count", [0, 1, 2, 40])
@pytest.mark.parametrize("seed", range(5))
def test_discoveries_agree_with_the_step_up_definition(seed, count):
    p_values = np.random.default_rng(seed).random(count) ** 4
    passing = [p for rank, p in enumerate(sorted(p_values), start=1) if p <= 0.1 * rank / count]
    expected = p_values <= max(passing, default=-1)
    np.testing.assert_array_equal(apply_benjamini_hochberg(p_values, 0.1), expected, strict=True)


def test_an_undefined_p_value_is_no_discovery():
    assert apply_benjamini_hochberg(np.array([np.nan, 0.001]), 0.1).tolist() == [False, True]


def test_holms_adjusted_p_values_are_monotonic():
    adjusted = adjust_holm({"a": 0.01, "b": 0.04, "c": 0.03})
    assert adjusted == pytest.approx({"a": 0.03, "c": 0.06, "b": 0.06})


def test_copies_of_the_baseline_dont_shrink_other_gains_to_zero():
    means = compute_posterior_means(np.array([0, 0, 0, 2.0, 2.0]), np.array([0, 0, 0, 1.0, 1.0]))
    assert means[-1] > 0.5


def test_posterior_means_remove_the_winners_curse():
    rng, raw_errors, corrected_errors = np.random.default_rng(0), [], []
    for _ in range(300):
        truth = rng.normal(0, 1, 50)
        gains = truth + rng.normal(size=50)
        means = compute_posterior_means(gains, np.ones(50))
        raw_errors.append(gains.max() - truth[gains.argmax()])
        corrected_errors.append(means.max() - truth[means.argmax()])
    assert np.mean(raw_errors) > 1.3
    assert abs(np.mean(corrected_errors)) < 0.15
