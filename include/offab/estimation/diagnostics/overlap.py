"""Checks that the log has enough users, responses and overlap for a valid interval."""

import math

import numpy as np

from offab.accumulation.statistics import TOP_ROW_COUNT
from offab.estimation.paired import RANKING_CAP_INDEX, PairedEstimator
from offab.results import Reason
from offab.stats.clustered import ClusteredSums
from offab.stats.constants import (
    MAX_UNSEEN_SHARE,
    MIN_EFFECTIVE_ROWS,
    MIN_EFFECTIVE_USERS,
    MIN_RESPONSES,
    MIN_USERS,
)

_LONGER_LOG_REMEDY = "Increase log.window_days, or wait for more traffic."
_OVERLAP_REMEDY = "Randomise production more (`offab explore` says how much), or test it online."
_PROPENSITY_REMEDY = "Check the smallest of production's probabilities, and the candidate's."
_RANGE_TOLERANCE = 1e-9


def check_user_count(
    sums: ClusteredSums, largest_user_share: float, largest_user_id: str
) -> Reason | None:
    """Check the number of users, and their effective number given their shares of the rows."""
    if sums.user_count < MIN_USERS:
        message = f"The log has {sums.user_count:,} users, and an interval needs {MIN_USERS}."
        return Reason(code="few_users", message=message, remedy=_LONGER_LOG_REMEDY)
    effective_count = min(sums.effective_user_count, largest_user_share**-2)
    if effective_count >= MIN_EFFECTIVE_USERS:
        return None
    return Reason(
        code="few_users",
        message="A few users produced most of the log, so the effective number of users is only "
        f"{effective_count:.1f}. The id '{largest_user_id}' has {largest_user_share:.0%} of the "
        "rows.",
        remedy="If that id stands for visitors who aren't signed in, list it under "
        "log.anonymous_users. If it is a robot, leave its rows out.",
    )


def run_overlap_checks(estimator: PairedEstimator, cap_index: int) -> list[Reason]:
    """Return the checks that one of the goal's responses fails at the best estimate's cap."""
    results = (
        _check_response_count(estimator),
        _check_unseen_share(estimator),
        _check_effective_sample_size(estimator, cap_index),
        _check_max_weight(estimator, cap_index),
        _check_top_rows(estimator, cap_index),
        _check_range(estimator, cap_index),
    )
    return list(filter(None, results))


def has_few_responses(estimator: PairedEstimator) -> bool:
    """Return whether the estimate depends on too few rows for its interval to be valid."""
    return bool(_check_response_count(estimator) or _check_top_rows(estimator, RANKING_CAP_INDEX))


def _get_checked_cap(estimator: PairedEstimator, cap_index: int) -> float:
    """Without a reward model nothing replaces the clipped mass, so raw weights are checked."""
    return estimator.get_cap(cap_index) if estimator.has_model else math.inf


def _compute_candidate_value(estimator: PairedEstimator, cap_index: int) -> float:
    return estimator.reward_range.mean + estimator.compute_gain(cap_index).value


def _check_response_count(estimator: PairedEstimator) -> Reason | None:
    response_count = estimator.statistics.response_count
    if response_count >= MIN_RESPONSES:
        return None
    message = f"The log has {response_count} responses, and an estimate needs {MIN_RESPONSES}."
    return Reason(code="few_responses", message=message, remedy=_LONGER_LOG_REMEDY)


def _check_unseen_share(estimator: PairedEstimator) -> Reason | None:
    share = estimator.unseen.mass if estimator.statistics.weight_histogram.max_weight else 1.0
    if share < MAX_UNSEEN_SHARE:
        return None
    message = f"{min(share, 1):.0%} of its recommendations are items that production never shows."
    remedy = f"Check that it spells ids as the log does: 007 isn't 7. {_OVERLAP_REMEDY}"
    if estimator.statistics.estimator == "is_lists":
        message = "The goal describes a whole list, and production never showed its lists."
        remedy = "Make the goal a response to each item, or a metric of the lists themselves."
    return Reason(code="no_overlap", message=message, remedy=remedy)


def _check_effective_sample_size(estimator: PairedEstimator, cap_index: int) -> Reason | None:
    histogram = estimator.statistics.weight_histogram
    size = histogram.compute_effective_sample_size(_get_checked_cap(estimator, cap_index))
    if size >= MIN_EFFECTIVE_ROWS:
        return None
    message = (
        f"Its weights leave an effective sample of {size:.0f} of {histogram.row_count:,} rows."
    )
    remedy = _OVERLAP_REMEDY
    if histogram.compute_mean(math.inf) > 0.5:
        message += " Production is random enough to show its items, but the log is too short."
        remedy = _LONGER_LOG_REMEDY
    return Reason(code="low_effective_sample_size", message=message, remedy=remedy)


def _check_max_weight(estimator: PairedEstimator, cap_index: int) -> Reason | None:
    histogram, cap = estimator.statistics.weight_histogram, _get_checked_cap(estimator, cap_index)
    max_weight = min(histogram.max_weight, cap)
    _, _, sum_of_squares = histogram.compute_moments(cap)
    if max_weight**2 <= sum_of_squares / 2:
        return None
    message = f"One row, of weight {max_weight:,.3g}, holds most of the weights' variance."
    return Reason(code="heavy_tail", message=message, remedy=_PROPENSITY_REMEDY)


def _check_top_rows(estimator: PairedEstimator, cap_index: int) -> Reason | None:
    weights, responses = estimator.statistics.top_rows.T
    capped_weights = np.minimum(weights, _get_checked_cap(estimator, cap_index))
    contribution = capped_weights @ np.abs(responses) / estimator.sums.row_count
    reward_range = estimator.reward_range
    scale = reward_range.root_mean_square if estimator.summary.is_signed else abs(reward_range.mean)
    if contribution <= max(abs(_compute_candidate_value(estimator, cap_index)), scale) / 2:
        return None
    message = f"More than half of the estimate comes from {TOP_ROW_COUNT} rows."
    remedy = f"{_PROPENSITY_REMEDY} For money, limit the largest amounts."
    return Reason(code="rests_on_few_rows", message=message, remedy=remedy)


def _check_range(estimator: PairedEstimator, cap_index: int) -> Reason | None:
    value = _compute_candidate_value(estimator, cap_index)
    minimum, maximum = estimator.reward_range.minimum, estimator.reward_range.maximum
    if minimum - _RANGE_TOLERANCE <= value <= maximum + _RANGE_TOLERANCE:
        return None
    message = f"The estimate, {value:.4g}, is outside the range of {minimum:g} to {maximum:g}."
    return Reason(code="out_of_range", message=message, remedy=_PROPENSITY_REMEDY)
