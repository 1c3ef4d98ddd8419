from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from benchmarks.study_errors import CLEAR, UNRELATED, draw_unequal_sizes, simulate_rejection_rates
from offab.study.regression import Outcomes, fit_regression

METRIC = np.array([0.30, 0.32, 0.34, 0.36, 0.38])


def make_outcomes(successes, trials=1e4, is_count=False):
    successes = np.array(successes, float)
    return Outcomes(successes, np.broadcast_to(trials, successes.shape) * 1.0, is_count)


def test_slope_and_wald_p_match_maximum_likelihood():
    successes, trials = np.array([30, 66, 35, 90, 41]), np.array([1e3, 2e3, 1e3, 2e3, 1e3])
    design = np.column_stack([np.ones(5), METRIC])
    weights = optimize.fsolve(
        lambda w: design.T @ (successes - trials * special.expit(design @ w)), [-3, 0]
    )
    fitted = special.expit(design @ weights)
    error = np.linalg.inv(design.T * (trials * fitted * (1 - fitted)) @ design)[1, 1] ** 0.5

    regression = fit_regression(METRIC, make_outcomes(successes, trials))

    assert [regression.intercept, regression.slope] == pytest.approx(weights, rel=1e-6)
    assert regression.wald_p == pytest.approx(2 * stats.norm.sf(weights[1] / error), rel=1e-4)


def test_count_is_fitted_per_unit_of_exposure():
    users = np.array([1e6, 5e6, 2e6, 1e6, 9e6])
    regression = fit_regression(
        METRIC, make_outcomes(users * np.exp(0.5 + 2 * METRIC), users, is_count=True)
    )
    assert (regression.intercept, regression.slope) == pytest.approx((0.5, 2))


def test_equal_groups_give_the_ordinary_t_test_on_log_odds():
    successes = np.array([30_100, 33_050, 31_800, 36_300, 35_900])
    reference = stats.linregress(METRIC, special.logit(successes / 1e6))
    assert 2 * fit_regression(METRIC, make_outcomes(successes, 1e6)).p_positive == pytest.approx(
        reference.pvalue, 1e-3
    )


def test_exact_fit_to_small_counts_is_not_significant():
    assert fit_regression(METRIC, make_outcomes([10, 11, 12, 13, 14], 100)).p_positive > 0.1


def test_tiny_group_does_not_mask_a_significant_slope():
    metric = np.append(METRIC, 0.4)
    regression = fit_regression(
        metric, make_outcomes([30_100, 32_050, 33_800, 36_300, 37_900, 0], [1e6] * 5 + [20])
    )
    assert regression.p_positive < 0.001


@pytest.mark.parametrize(
    "successes", [[0] * 5, [100] * 5, [0, 0, 0, 0, 7], [7, 0, 0, 0, 0], [0, 0, 50, 100, 100]]
)
def test_separated_data_gives_no_slope(successes):
    assert fit_regression(METRIC, make_outcomes(successes, 100)) is None


def test_divergent_fit_gives_no_slope():
    metric = np.array([1.434, 8.902, 7.766, 7.833, 8.948, 8.090, 3.083])
    successes = [2_480_055, 0, 2_672_022, 0, 25_058_427, 8_665, 11]
    trials = [49_557_907, 720, 26_699_558_700, 4_856, 25_083_585, 8_674, 18]
    assert fit_regression(metric, make_outcomes(successes, trials, is_count=True)) is None


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 10**6), st.integers(1, 10**8)), min_size=3, max_size=8),
    st.sampled_from([1e-9, 0.01, 100, 1e9]),
    st.booleans(),
)
def test_affine_transform_of_the_metric_changes_only_the_slope(groups, unit, is_count):
    successes, failures = np.array(groups).T
    observed, metric = (
        make_outcomes(successes, successes + failures, is_count),
        np.arange(len(groups)),
    )

    reference, transformed = (
        fit_regression(1.0 * metric, observed),
        fit_regression(-unit * (metric + 5), observed),
    )

    assume(reference and transformed)
    assert reference.slope_low <= reference.slope <= reference.slope_high
    assert -unit * transformed.slope == pytest.approx(reference.slope, rel=1e-4, abs=1e-6)
    assert transformed.p_negative == pytest.approx(reference.p_positive, abs=1e-4)


@pytest.mark.parametrize(
    "name", ["5 groups of a million trials", "5 groups of 10,000 to 10 million trials"]
)
def test_group_noise_inflates_the_wald_test_but_not_the_verdict(name):
    verdict, wald = simulate_rejection_rates(UNRELATED[name], 1_000)
    assert verdict <= 0.05 + 2 * (0.05 * 0.95 / 1_000) ** 0.5
    assert wald > 0.7


@pytest.mark.parametrize("scenario", [CLEAR, replace(CLEAR, sizes=draw_unequal_sizes)])
def test_strong_relation_over_five_groups_is_detected(scenario):
    assert simulate_rejection_rates(scenario, 100)[0] >= 0.95
