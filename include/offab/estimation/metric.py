"""Combines the changes in a metric's responses into the metric's uplift over the baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from offab.accumulation.statistics import (
    BASELINE,
    COUNT,
    DENOMINATOR,
    GAINS,
    NUMERATOR,
    EstimatorName,
    SlateMetricStatistics,
)
from offab.config.metrics import Metric
from offab.estimation.any_response import AnyResponseCurve
from offab.estimation.bias_bounds import (
    UNSEEN_ITEMS_BOUND,
    compute_shared_draws_bound,
)
from offab.estimation.paired import (
    PROOF_CAP_INDEX,
    RANKING_CAP_INDEX,
    PairedEstimator,
    ResponseChange,
)
from offab.results import Support
from offab.stats.clustered import ClusteredSums, Term
from offab.stats.constants import ANY_METRIC_ERROR, MIN_UNSEEN_SHARE
from offab.stats.intervals import BiasBound, UpliftEstimate
from offab.stats.linearized import LinearizedValue

_RELATIVE_STEP = 1e-6  # of the finite differences, relative to the response's root mean square


@dataclass(frozen=True)
class MetricEstimate:
    """The gate's two estimates of one candidate's uplift on one metric, in the metric's units."""

    estimator: EstimatorName | Literal["screening"]
    baseline: float  # the metric's value under the baseline
    best: UpliftEstimate  # ranks the batch, and is the one reported
    proof: UpliftEstimate | None  # relies only on the log's randomness; None if there is none
    cap_index: int = RANKING_CAP_INDEX  # of the cap that `best` uses
    model_share: float | None = None  # of the candidate's probability, left to the reward model
    support: Support | None = None  # None unless the candidate shows unseen items


def compute_baseline_value(sums: ClusteredSums) -> LinearizedValue:
    """Return the metric on the log's rows, weighted to the baseline."""
    return sums.compute_mean(NUMERATOR) / sums.compute_mean(DENOMINATOR)


def compute_metric_uplift(
    metric: Metric, sums: ClusteredSums, changes: Sequence[LinearizedValue]
) -> LinearizedValue:
    """Return the metric's uplift, given the change in each of its responses as a mean over rows.

    For an `any` metric with weights by item, the result is the argument of `AnyResponseCurve`.
    """
    if not metric.ratio:
        return changes[0] / sums.compute_mean(COUNT)
    numerator, denominator = (
        sums.compute_mean(term) / sums.compute_mean(BASELINE) + change
        for term, change in zip((NUMERATOR, DENOMINATOR), changes, strict=True)
    )
    return numerator / denominator - compute_baseline_value(sums)


def estimate_response_metric(
    metric: Metric, estimators: Sequence[PairedEstimator]
) -> MetricEstimate:
    """Estimate a metric from one estimator for each of its responses.

    Raises ZeroDivisionError for a ratio whose denominator is 0.
    """
    by_cap = {
        cap_index: _combine_changes(
            metric, estimators, [estimator.estimate_best(cap_index) for estimator in estimators]
        )
        for cap_index in (RANKING_CAP_INDEX, PROOF_CAP_INDEX)
    }
    # The implied variance is a floor of both errors, so sampling noise barely affects this choice.
    cap_index = min(by_cap, key=lambda index: by_cap[index].total_error)
    first, proof = estimators[0], None
    if first.is_randomized:
        changes = [estimator.estimate_proof() for estimator in estimators]
        proof = _combine_changes(metric, estimators, changes)
    return MetricEstimate(
        estimator=first.statistics.estimator,
        baseline=compute_baseline_value(first.sums).value,
        best=by_cap[cap_index],
        proof=proof,
        cap_index=cap_index,
        model_share=first.compute_uncovered_mass(cap_index).mass if first.has_model else None,
        support=_describe_support(metric, estimators, cap_index),
    )


def _build_curve(metric: Metric, estimator: PairedEstimator) -> AnyResponseCurve | None:
    """Return None unless it is an `any` metric, which whole-list weights estimate directly."""
    if metric.any and estimator.statistics.estimator != "is_lists":
        return AnyResponseCurve.from_sums(estimator.sums)
    return None


def _compute_derivatives(
    metric: Metric, estimators: Sequence[PairedEstimator], means: Sequence[LinearizedValue]
) -> list[float]:
    """Return the derivative of `compute_metric_uplift` in each of `means`."""
    sums, derivatives = estimators[0].sums, []
    uplift = compute_metric_uplift(metric, sums, means).value
    for index, estimator in enumerate(estimators):
        step = _RELATIVE_STEP * (estimator.reward_range.root_mean_square or 1)
        perturbed = [*means[:index], means[index] + step, *means[index + 1 :]]
        derivatives.append((compute_metric_uplift(metric, sums, perturbed).value - uplift) / step)
    return derivatives


def _combine_changes(
    metric: Metric, estimators: Sequence[PairedEstimator], changes: Sequence[ResponseChange]
) -> UpliftEstimate:
    """Return the uplift. Each change's bounds are scaled by the uplift's derivative in it."""
    sums, means = estimators[0].sums, [change.mean for change in changes]
    uplift = compute_metric_uplift(metric, sums, means)
    pairs = list(zip(changes, _compute_derivatives(metric, estimators, means), strict=True))
    extra_variance = sum(change.extra_variance * derivative**2 for change, derivative in pairs)
    bounds = [bound.scale(derivative) for change, derivative in pairs for bound in change.bounds]
    if curve := _build_curve(metric, estimators[0]):
        # The curve assumes that gains are distributed over requests as the responses are.
        deviation = ANY_METRIC_ERROR * abs(uplift.value)
        bounds.append(BiasBound.from_standard_deviation("which requests gain", deviation))
    standard_error = math.sqrt(uplift.variance + extra_variance)
    degrees_of_freedom = sums.effective_user_count - 1
    estimate = UpliftEstimate(uplift.value, standard_error, degrees_of_freedom, tuple(bounds))
    return curve.convert_estimate(estimate) if curve else estimate


def _describe_support(
    metric: Metric, estimators: Sequence[PairedEstimator], cap_index: int
) -> Support | None:
    """Return how the uplift depends on the unseen items' rate of the metric's first response."""
    first = estimators[0]
    unseen_share, unseen_value = first.unseen
    if unseen_share < MIN_UNSEEN_SHARE:
        return None
    means = [estimator.estimate_best(cap_index).mean for estimator in estimators]
    if not (derivative := _compute_derivatives(metric, estimators, means)[0]):
        return None
    uplift = compute_metric_uplift(metric, first.sums, means).value
    curve = _build_curve(metric, first)
    convert = curve.compute_uplift if curve else float
    # The change in the first response if the unseen items had no response.
    seen_change = uplift / derivative - unseen_value
    has_seen_items = unseen_share < 1 - MIN_UNSEEN_SHARE
    seen_value = first.reward_range.mean + seen_change
    bound = first.reward_range.compute_bound(UNSEEN_ITEMS_BOUND, unseen_share, unseen_value)
    worst, best = (bound.low, bound.high)[:: first.reward_range.sign]
    return Support(
        unseen_share=min(unseen_share, 1),
        known_rate=seen_value / (1 - unseen_share) if has_seen_items else None,
        assumed_rate=unseen_value / unseen_share,
        break_even_rate=-seen_change / unseen_share,
        uplift_if_worst=convert(uplift + derivative * worst),
        uplift_if_best=convert(uplift + derivative * best),
    )


def estimate_slate_metric(
    sums: ClusteredSums, candidate: SlateMetricStatistics, baseline: SlateMetricStatistics
) -> MetricEstimate:
    """Estimate `distinct`, `share` or `coverage`, which need neither weights nor randomness."""
    if candidate.impression_counts is None or baseline.impression_counts is None:
        level, max_value = compute_baseline_value(sums).value, 1 / sums.compute_mean(COUNT).value
        change = sums.compute_mean(Term(GAINS[RANKING_CAP_INDEX])) / sums.compute_mean(COUNT)
        uplift = UpliftEstimate.from_linearized(change, sums.effective_user_count)
    else:
        level, max_value = compute_coverage(baseline), 1.0
        # The sampling noise is estimated from the items shown exactly once by the two policies.
        counts = candidate.impression_counts + baseline.impression_counts
        standard_error = math.sqrt(2 * np.count_nonzero(counts == 1)) / len(counts)
        uplift = UpliftEstimate(
            compute_coverage(candidate) - level, standard_error, sums.effective_user_count - 1
        )
    value, unknown_share = level + uplift.value, candidate.unknown_rows / sums.row_count
    endpoints = -unknown_share * value, unknown_share * (max_value - value)
    bounds = (
        BiasBound.from_endpoints(UNSEEN_ITEMS_BOUND, *endpoints, is_worst_case=True),
        compute_shared_draws_bound(0, level),
    )
    uplift = replace(uplift, bounds=bounds)
    support = Support(unseen_share=unknown_share) if unknown_share >= MIN_UNSEEN_SHARE else None
    return MetricEstimate("exact", level, uplift, uplift, support=support)


def compute_coverage(statistics: SlateMetricStatistics) -> float:
    """Return the share of the catalogue's items that were shown at least once."""
    assert statistics.impression_counts is not None
    return float(np.mean(statistics.impression_counts > 0))
