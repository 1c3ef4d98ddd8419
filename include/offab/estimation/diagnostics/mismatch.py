"""Goodness-of-fit tests of the declared logging policy against the log.

Each test requires a difference that is both significant and above a tolerance, so that a very large
log doesn't fail on a negligible one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from offab.accumulation.statistics import (
    CHECKED_WEIGHTS,
    EXPECTED_CHECKED_WEIGHT,
    LOGGING_FIT_TERMS,
    DuplicateSlateStatistics,
    LoggingPolicyFitStatistics,
)
from offab.estimation.estimators import Formula
from offab.propensity.messages import format_pinned_position_remedy
from offab.results import Reason
from offab.stats.clustered import ClusteredSums
from offab.stats.constants import (
    DIAGNOSTIC_ALPHA,
    ITEM_SHARE_TOLERANCE,
    MAX_IMPOSSIBLE_ROW_SHARE,
    MEAN_WEIGHT_TOLERANCE,
    MIN_PROBABILITY_SUM,
    TEMPERATURE_TOLERANCE,
)
from offab.stats.intervals import UpliftEstimate

_, _SCORE, _SCORE_VARIANCE, _PROBABILITY_SUM, _IS_IMPOSSIBLE = LOGGING_FIT_TERMS
# With correct weights the first is 0, and the others are at most 0.
_WEIGHT_GAPS = (
    Formula(lambda v, z: v - z, CHECKED_WEIGHTS[0], EXPECTED_CHECKED_WEIGHT),
    *(Formula(lambda w: w - 1, term) for term in CHECKED_WEIGHTS),
)

_MIN_EXPECTED_COUNT = 10  # for a cell of a chi-squared test
# These select a remedy, and don't affect a verdict.
_SAMPLED_LOG_GAP_SHARE = 0.1
_PINNED_DEFICIT_STEP = 0.5
_UNPINNED_DEFICIT = 0.1

_FILTER_REMEDY = (
    "The likely cause is a filter in serving, such as for items out of stock or already bought. "
    "Declare those items under `unavailable`."
)
_TEMPERATURE_REMEDY = (
    "Check production's `temperature` or `epsilon`, and that its scores are this window's."
)
_SAMPLED_LOG_REMEDY = (
    "Lists have rows missing, so the likely cause is a sampled log. "
    "Set log.weight to a column that says how many rows each one stands for."
)


class _FitFailure(NamedTuple):
    description: str
    remedy: str


def estimate_users_per_draw(duplicates: DuplicateSlateStatistics | None) -> float:
    """Return how many users share one draw of a list; above 1 if a cache repeats lists in time."""
    if duplicates is None or not duplicates.request_count:
        return 1.0
    expected = duplicates.expected_pairs
    excess = duplicates.observed_pairs - expected
    is_significant = excess > -special.ndtri(DIAGNOSTIC_ALPHA) * np.sqrt(2 * expected + 2)
    is_significant &= excess > expected  # a policy that changes within a day gives a small excess
    excess_pairs = float((excess * is_significant).max())
    return 1 + excess_pairs / duplicates.squared_block_shares / duplicates.request_count


def check_logging_policy_fit(
    fit: LoggingPolicyFitStatistics, users_per_draw: float, position_labels: Sequence[str]
) -> Reason | None:
    """Return the first failed test, with the remedy for its most likely cause."""
    failure = (
        _check_probability_sum(fit)
        or _check_impossible_rows(fit)
        or _check_temperature(fit, users_per_draw)
        or _check_item_shares(fit, users_per_draw)
    )
    if failure is None:
        return None
    # At a pinned position, the logged items' propensities fall far below their expectation.
    observed, expected = fit.by_position
    deficit = 1 - observed / np.maximum(expected, 1e-12)
    steps = np.diff(np.r_[0, deficit * (expected > 0)])
    remedy = failure.remedy
    if fit.position_gap_count > _SAMPLED_LOG_GAP_SHARE * fit.sums.row_count:
        remedy = _SAMPLED_LOG_REMEDY
    elif steps.max() > _PINNED_DEFICIT_STEP and deficit.min() < _UNPINNED_DEFICIT:
        remedy = format_pinned_position_remedy(position_labels[int(steps.argmax())])
    return make_mismatch_reason(failure.description, remedy)


def make_mismatch_reason(description: str, remedy: str = _TEMPERATURE_REMEDY) -> Reason:
    return Reason(
        code="production_mismatch",
        message="The log doesn't look as if the declared production policy produced it: "
        + description,
        remedy=f"{remedy} If production can't be declared as it served, use kind: logged or "
        "kind: unknown.",
    )


def _check_probability_sum(fit: LoggingPolicyFitStatistics) -> _FitFailure | None:
    total = fit.sums.compute_mean(_PROBABILITY_SUM).value
    if total >= MIN_PROBABILITY_SUM:
        return None
    return _FitFailure(
        f"its probabilities sum to {total:.2f} at a position where something was always shown.",
        "Add the items that its table leaves out.",
    )


def _check_impossible_rows(fit: LoggingPolicyFitStatistics) -> _FitFailure | None:
    share = fit.sums.compute_mean(_IS_IMPOSSIBLE).value
    if share <= MAX_IMPOSSIBLE_ROW_SHARE:
        return None
    return _FitFailure(f"{share:.0%} of the rows aren't its top items.", _FILTER_REMEDY)


def _check_temperature(
    fit: LoggingPolicyFitStatistics, users_per_draw: float
) -> _FitFailure | None:
    """Run the score test for propensities a**(1 + x) instead of a."""
    information = fit.sums.compute_mean(_SCORE_VARIANCE).value
    if information < 1e-9:
        return None
    exponent = fit.sums.compute_mean(_SCORE) / information  # estimates x
    # If improbable items are rare and none was logged, the sample variance is far too small. The
    # floor treats the rows of one list as perfectly correlated.
    min_error = math.sqrt(fit.by_position.shape[1] / (information * fit.sums.row_count))
    standard_error = max(exponent.standard_error, min_error) * math.sqrt(users_per_draw)
    estimate = UpliftEstimate(exponent.value, standard_error, fit.sums.user_count - 1)
    if not estimate.is_significant(TEMPERATURE_TOLERANCE):
        return None
    if exponent.value > 0:
        return _FitFailure(
            "its likeliest items were shown too often, as at a lower temperature.",
            _TEMPERATURE_REMEDY,
        )
    return _FitFailure(
        "its likeliest items were shown too seldom.",
        f"{_TEMPERATURE_REMEDY} If those are right: "
        f"{_FILTER_REMEDY[0].lower()}{_FILTER_REMEDY[1:]}",
    )


def _check_item_shares(
    fit: LoggingPolicyFitStatistics, users_per_draw: float
) -> _FitFailure | None:
    """Run a chi-squared test of the impressions by bucket of items, scaled by a design effect."""
    design_effect = (1 + max(fit.excess_repeats, 0) / fit.sums.row_count) * users_per_draw
    is_tested = fit.expected_counts >= _MIN_EXPECTED_COUNT * design_effect
    degrees_of_freedom = int(is_tested.sum())
    if degrees_of_freedom < 2:
        return None
    observed, expected = fit.observed_counts[is_tested], fit.expected_counts[is_tested]
    statistic = float(((observed - expected) ** 2 / expected).sum())
    critical_value = design_effect * special.chdtri(degrees_of_freedom, DIAGNOSTIC_ALPHA)
    if (statistic - critical_value) / expected.sum() < ITEM_SHARE_TOLERANCE**2:
        return None
    deviation = np.sqrt((statistic - design_effect * degrees_of_freedom) / expected.sum())
    description = f"items were shown about {deviation:.0%} more or less often than it says."
    return _FitFailure(description, _FILTER_REMEDY)


def check_mean_weight(sums: ClusteredSums, response: str, users_per_draw: float) -> Reason | None:
    """Test that the capped weights average z; or, where z isn't known, at most 1."""
    exact_gap, *upper_gaps = (
        formula(sums, response) if formula.is_computable(sums, response) else None
        for formula in _WEIGHT_GAPS
    )
    gaps = [exact_gap] if exact_gap else [gap for gap in upper_gaps if gap and gap.value > 0]
    for gap in gaps:
        standard_error = gap.standard_error * math.sqrt(users_per_draw)
        estimate = UpliftEstimate(gap.value, standard_error, sums.user_count - 1)
        if estimate.is_significant(MEAN_WEIGHT_TOLERANCE):
            return Reason(
                code="weights_mismatch",
                message=f"Its mean importance weight differs by {gap.value:+.2f} from the one that "
                "correct probabilities would give. Either it was made from this log's own rows, or "
                "the probabilities aren't as declared.",
                remedy="Declare its trained_until, or export it as it was before the window. "
                "Check that both policies give the probability of that item at that position.",
            )
    return None
