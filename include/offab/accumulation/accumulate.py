"""Reduces a block to its sufficient statistics."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import numpy as np

from offab.accumulation.competition import CompetitionStatistics
from offab.accumulation.logging_checks import (
    compute_duplicate_slate_statistics,
    compute_fit_statistics,
)
from offab.accumulation.new_items import NewItemStatistics, find_known_actions, measure_new_items
from offab.accumulation.paired_sums import PairedSums
from offab.accumulation.plan import EstimationPlan, ResponseKey
from offab.accumulation.slate_metrics import SlateMeasurement
from offab.accumulation.statistics import (
    GAINS,
    CandidateStatistics,
    LoggingStatistics,
    ResponseMoments,
    ShardStatistics,
    SlateMetricStatistics,
)
from offab.accumulation.subset import BlockState, EvaluationSubset
from offab.propensity.logged import LoggedPropensities, TargetPolicy
from offab.propensity.logging_policy import LoggingPolicy
from offab.propensity.logging_spec import LoggingKind
from offab.propensity.policy import PolicyPropensities
from offab.propensity.reference import ProductionRanking
from offab.reward.arm_assignment import ArmSums, sum_shared_items
from offab.reward.predictions import BlockPredictions, RewardPredictions
from offab.stats.clustered import Term


class CandidateResult(NamedTuple):
    """One candidate's result on one block."""

    statistics: CandidateStatistics
    goal_gains: np.ndarray | None = None  # (caps, users); None if the candidate is invalid


class BlockAccumulator:
    """Computes what a block's candidates share, so that threads can then accumulate one each.

    Nothing in it changes after construction.

    Raises:
        InputError: estimators.weights needs more than is known of the baseline.
    """

    def __init__(
        self, logging_policy: LoggingPolicy, predictions: BlockPredictions, plan: EstimationPlan
    ) -> None:
        self._logging_policy, self._block = logging_policy, logging_policy.block
        self._predictions, self._fitted, self._plan = predictions, predictions.fitted, plan
        self._state = BlockState.from_predictions(logging_policy, predictions, plan)
        self._production_ranking = ProductionRanking.from_baseline(logging_policy.baseline)
        has_retrieval = any(candidate.has_retrieval for candidate in plan.candidates.values())
        self._known_actions = find_known_actions(logging_policy) if has_retrieval else np.empty(0)

        names_by_day: dict[date | None, list[str]] = {}
        for name, candidate in plan.candidates.items():
            names_by_day.setdefault(candidate.last_training_day, []).append(name)
        self._subsets: dict[str, EvaluationSubset] = {}
        unrestricted_names: list[str] = []
        for day, names in names_by_day.items():
            mask = self._block.contexts.select_after(day) & logging_policy.baseline.is_defined
            if mask.all():
                unrestricted_names += names
            else:
                subset = EvaluationSubset(self._state, mask, self._find_shared_keys(names), True)
                self._subsets |= dict.fromkeys(names, subset)
        # These are built even if no candidate uses them, so that an error in the baseline's
        # weights stops the run, and isn't reported as a candidate's.
        keys = {ResponseKey(name, name in self._fitted.models) for name in self._fitted.responses}
        self._all_rows = EvaluationSubset(
            self._state,
            np.ones(len(self._block.contexts), bool),
            sorted(keys | self._find_shared_keys(unrestricted_names)),
            is_sliced=bool(unrestricted_names),
        )
        self._subsets |= dict.fromkeys(unrestricted_names, self._all_rows)

    def accumulate_candidate(self, name: str, candidate: TargetPolicy) -> CandidateResult:
        """Raises InputError if estimators.weights needs more than is known of the candidate."""
        plan, subset = self._plan, self._subsets[name]
        responses, reference_sums = self._accumulate_responses(name, candidate)
        slate_gains = self._compute_slate_gains(subset, candidate)
        by_metric: dict[str, dict[Term, np.ndarray]] = {metric: {} for metric in plan.metrics}
        for metric, by_user in by_metric.items():
            for response in plan.metric_responses[metric]:
                by_user |= responses[response].by_user
            if metric in slate_gains:
                user_gains = subset.sum_by_user(slate_gains[metric].row_values)
                by_user |= dict.fromkeys(map(Term, GAINS), user_gains)
        goal_responses = plan.metric_responses[plan.goal]
        fallback_rows = monte_carlo_noise = 0.0
        if isinstance(candidate, PolicyPropensities):
            monte_carlo_noise = candidate.compute_monte_carlo_noise()
            if (uses_fallback := candidate.policy.joined.uses_fallback).any():
                row_contexts = self._block.contexts.index_by_row
                fallback_rows = float(subset.sample_weight @ uses_fallback[row_contexts])
        statistics = CandidateStatistics(
            sums={
                metric: subset.build_clustered_sums(metric, by_user)
                for metric, by_user in by_metric.items()
            },
            responses={response: sums.statistics for response, sums in responses.items()},
            slate_metrics=_get_statistics(slate_gains),
            baseline_slate_metrics=_get_statistics(subset.baseline_slate_metrics),
            slices=responses[goal_responses[0]].slices if goal_responses else {},
            fallback_rows=fallback_rows,
            monte_carlo_noise=monte_carlo_noise,
            is_random=candidate.is_random,
            new_items=self._measure_new_items(name, candidate, responses),
        )
        if reference_sums:
            against_reference = self._build_reference_statistics(subset, reference_sums)
            statistics = replace(statistics, against_reference=against_reference)
        return CandidateResult(statistics, self._compute_goal_gains(by_metric[plan.goal]))

    def build_statistics(self, results: Mapping[str, CandidateResult]) -> ShardStatistics:
        """Return the block's statistics, given the result of each candidate in the plan."""
        user_row_counts, cap_count = self._all_rows.user_row_counts, len(GAINS)
        gains = np.zeros((1 + cap_count * len(self._plan.batch), len(user_row_counts)))
        gains[0] = user_row_counts
        for index, name in enumerate(self._plan.batch):
            if name in results and (goal_gains := results[name].goal_gains) is not None:
                gains[1 + cap_count * index :][:cap_count] = goal_gains
        candidates = {name: result.statistics for name, result in results.items()}
        logging = self._build_logging_statistics()
        return ShardStatistics(logging, candidates, gains @ gains.T, gains.sum(axis=1))

    def _measure_new_items(
        self, name: str, candidate: TargetPolicy, responses: Mapping[str, PairedSums]
    ) -> NewItemStatistics | None:
        plan, goal = self._plan, None
        if not (plan.candidates[name].has_retrieval and isinstance(candidate, PolicyPropensities)):
            return None
        for response in plan.metric_responses[plan.goal][:1]:
            adjusted = self._predictions.predict_adjusted(response, name, candidate.policy)
            row_gains = responses[response].compute_row_gains()
            goal = adjusted or self._predictions.shared[response], row_gains
        return measure_new_items(
            candidate,
            self._known_actions,
            self._subsets[name].sample_weight,
            goal,
            is_pool_known=plan.logging.has_known_pools,
        )

    def _get_response_key(self, candidate: str, response: str) -> ResponseKey:
        is_logged = self._plan.candidates[candidate].is_logged
        return ResponseKey(response, response in self._fitted.models and not is_logged)

    def _find_shared_keys(self, candidates: list[str]) -> set[ResponseKey]:
        """Return the keys of the predictions that these candidates use without an adjustment."""
        return {
            self._get_response_key(candidate, response)
            for candidate in candidates
            for response in self._fitted.responses
            if (response, candidate) not in self._fitted.adjustments
        }

    def _build_reference_statistics(
        self, subset: EvaluationSubset, responses: Mapping[str, PairedSums]
    ) -> CandidateStatistics:
        goal = self._plan.goal
        by_user = {term: row for sums in responses.values() for term, row in sums.by_user.items()}
        return CandidateStatistics(
            sums={goal: subset.build_clustered_sums(goal, by_user)},
            responses={response: sums.statistics for response, sums in responses.items()},
        )

    def _accumulate_responses(
        self, name: str, candidate: TargetPolicy
    ) -> tuple[dict[str, PairedSums], dict[str, PairedSums]]:
        """Return each response's sums, and the goal's sums against the candidate's reference."""
        subset, reported_candidate = self._subsets[name], candidate
        policy = candidate.policy if isinstance(candidate, PolicyPropensities) else None
        if (
            isinstance(candidate, PolicyPropensities)
            and candidate.policy.is_top_k
            and self._plan.logging.kind is LoggingKind.TOP_K
        ):
            reported_candidate = candidate.to_softmax()  # as the logging policy's surrogate is
        goal_responses, reference = self._plan.metric_responses[self._plan.goal], None
        if self._production_ranking and isinstance(candidate, PolicyPropensities):
            reference = self._production_ranking.build_reference(candidate)
        sums, reference_sums = {}, {}
        for response in self._fitted.responses:
            adjusted = (
                self._predictions.predict_adjusted(response, name, policy) if policy else None
            )
            if adjusted:
                accumulator = subset.build_accumulator(adjusted)
            else:
                accumulator = subset.accumulators[self._get_response_key(name, response)]
            sums[response], against_reference = accumulator.compute_sums(
                candidate, reported_candidate, reference if response in goal_responses else None
            )
            if against_reference:
                reference_sums[response] = against_reference
        return sums, reference_sums

    def _compute_slate_gains(
        self, subset: EvaluationSubset, candidate: TargetPolicy
    ) -> dict[str, SlateMeasurement]:
        """Return, by slate metric, the measurement whose row values are minus the baseline's."""
        calculator, baseline = self._state.slate_metrics, subset.baseline_slate_metrics
        if calculator is None:
            return {}
        if isinstance(candidate, LoggedPropensities):  # its slates are unknown on every row
            unknown_rows = float(subset.sample_weight.sum())
            return {
                metric: SlateMeasurement(
                    np.zeros(len(values)),
                    SlateMetricStatistics(unknown_rows, statistics.impression_counts),
                )
                for metric, (values, statistics) in baseline.items()
            }
        slates = calculator.sample_candidate_slates(candidate)
        measurements = calculator.measure_slates(slates, subset.sample_weight)
        return {
            metric: SlateMeasurement(values - baseline[metric].row_values, statistics)
            for metric, (values, statistics) in measurements.items()
        }

    def _compute_goal_gains(self, by_user: Mapping[Term, np.ndarray]) -> np.ndarray:
        """Return values proportional to each user's influence on the goal, which may be a ratio."""
        responses = self._plan.metric_responses[self._plan.goal] or [""]
        numerator, *denominators = (
            np.stack([by_user[Term(column, response=response)] for column in GAINS])
            for response in responses
        )
        if not denominators:
            return numerator
        numerator_mean, denominator_mean = (self._fitted.summaries[name].mean for name in responses)
        return numerator * denominator_mean - denominators[0] * numerator_mean

    def _build_logging_statistics(self) -> LoggingStatistics:
        subset, logging, rows = self._all_rows, self._logging_policy, self._block.rows
        columns, propensities = self._predictions.columns, logging.row_propensities
        largest_user = int(subset.user_row_counts.argmax())
        user_id = rows.table[self._plan.unit_column or "_unit"][rows.unit_offsets[largest_user]]
        logged_metrics = {}
        if calculator := self._state.slate_metrics:
            slates = calculator.build_logged_slates()
            logged_metrics = calculator.measure_slates(slates, subset.sample_weight)
        return LoggingStatistics(
            sums={metric: subset.build_clustered_sums(metric, {}) for metric in self._plan.metrics},
            response_moments={
                response: self._compute_moments(predictions)
                for response, predictions in self._predictions.constant.items()
            },
            slate_metrics=_get_statistics(logged_metrics),
            baseline_slate_metrics=_get_statistics(subset.baseline_slate_metrics),
            competition=self._measure_competition(),
            min_propensity=float(propensities.min(initial=1, where=propensities > 0)),
            max_propensity=float(propensities.max()),
            fit=compute_fit_statistics(
                logging, columns, subset.counts, self._state.logging.item_buckets
            ),
            duplicate_slates=compute_duplicate_slate_statistics(
                logging, columns, self._plan.log_row_count
            ),
            monte_carlo_noise=sum(
                arm.compute_monte_carlo_noise() for arm in logging.arms.propensities.values()
            ),
            largest_user=(float(subset.user_row_counts[largest_user]), str(user_id)),
            arm_sums=self._sum_shared_items(),
            has_random_arm=any(
                arm.is_random and not arm.policy.shows_only_top_items
                for arm in logging.arms.propensities.values()
            ),
        )

    def _sum_shared_items(self) -> dict[str, ArmSums] | None:
        if not (overlap := self._state.arm_overlap):
            return None
        rows, history, sums = self._block.rows, self._state.history, {}
        for response in self._fitted.list_unsigned_models():
            summary = self._fitted.summaries[response]
            factors = summary.examination.by_position[rows.position]
            if summary.repeat_curve and history:
                factors *= summary.repeat_curve.get_factors(history.counts.earlier_impressions)
            relevance = self._predictions.shared[response].reward / factors
            user = self._predictions.columns.user
            sums[response] = sum_shared_items(overlap, relevance, rows.sample_weight, user)
        return sums

    def _compute_moments(self, predictions: RewardPredictions) -> ResponseMoments:
        values = predictions.response.get_values(self._predictions.columns)
        counts = predictions.unit_shares * self._block.rows.sample_weight
        moments = counts.sum(), counts @ values, counts @ values**2, values.min(), values.max()
        return ResponseMoments(*map(float, moments))

    def _measure_competition(self) -> dict[str, CompetitionStatistics]:
        """Return nothing for a sampled log, which distorts the pairs of responses in a slate."""
        rows, columns = self._block.rows, self._predictions.columns
        if not rows.has_column("request_id") or rows.has_column("_weight"):
            return {}
        statistics = {}
        for response, predictions in self._predictions.shared.items():
            summary = predictions.summary
            if predictions.response.level == "item" and not summary.is_signed:
                responses_below = summary.mean * summary.examination.responses_below
                statistics[response] = CompetitionStatistics.from_residuals(
                    predictions.residual,
                    responses_below[rows.position],
                    rows.position,
                    columns.request,
                    columns.user,
                )
        return statistics


def _get_statistics(
    measurements: Mapping[str, SlateMeasurement],
) -> dict[str, SlateMetricStatistics]:
    return {metric: measurement.statistics for metric, measurement in measurements.items()}
