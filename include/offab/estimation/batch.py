"""Builds the paired estimators, and runs the two tests that use the whole batch."""

from offab.accumulation.statistics import CandidateStatistics, LoggingStatistics
from offab.estimation.bias_bounds import RewardRange
from offab.estimation.competition import estimate_competition_rate
from offab.estimation.diagnostics.assessment import LogAssessment
from offab.estimation.inputs import EstimationInputs
from offab.estimation.paired import RANKING_CAP_INDEX, PairedEstimator, estimate_batch_model_error
from offab.stats.constants import POOLING_ALPHA, POOLING_TOLERANCE


def build_paired_estimators(
    inputs: EstimationInputs,
    assessment: LogAssessment,
    candidate: CandidateStatistics,
    metric: str,
    model_error: float,
) -> list[PairedEstimator]:
    """Return an estimator for each of the metric's responses; none for a slate metric."""
    logging, estimators = inputs.statistics.logging, []
    for index, response in enumerate(inputs.metric_responses[metric]):
        is_denominator = index > 0
        sign = inputs.metrics[metric].sign * (-1 if is_denominator else 1)
        statistics, competition = candidate.responses[response], logging.competition.get(response)
        estimators.append(
            PairedEstimator(
                sums=candidate.sums[metric],
                response=response,
                statistics=statistics,
                summary=inputs.summaries[response],
                reward_range=_compute_reward_range(logging, metric, response, sign),
                model_error=model_error,
                competition_rate=estimate_competition_rate(competition) if competition else 0.0,
                monte_carlo_variance=inputs.compute_monte_carlo_variance(
                    candidate, response, statistics.caps[RANKING_CAP_INDEX]
                ),
                users_per_draw=assessment.users_per_draw,
                is_randomized=assessment.is_randomized,
                has_slate_weights=inputs.has_slate_weights or statistics.estimator == "is_lists",
                arms=assessment.arms,
                repeat_curves=()
                if response in inputs.user_level_responses
                else list(inputs.repeat_curves.values()),
            )
        )
    return estimators


def _compute_reward_range(
    logging: LoggingStatistics, metric: str, response: str, sign: int
) -> RewardRange:
    """Convert the moments from per item, request or user to per row, and include 0 in the range."""
    moments, row_count = logging.response_moments[response], logging.sums[metric].row_count
    mean, root_mean_square, minimum, maximum = (
        value * moments.count / row_count
        for value in (
            moments.mean,
            moments.root_mean_square,
            min(moments.minimum, 0),
            max(moments.maximum, 0),
        )
    )
    return RewardRange(mean, root_mean_square, minimum, maximum, sign)


def estimate_model_errors(inputs: EstimationInputs, assessment: LogAssessment) -> dict[str, float]:
    """Return the reward model's relative error by metric: as assumed, or as measured if larger.

    Candidates that may have been trained on the log's responses are left out of the measurement.
    """
    assumed_error = inputs.assumed_model_error
    leak_free = [
        candidate
        for name, candidate in inputs.select_evaluated().items()
        if not (inputs.candidates[name].is_leaking or inputs.candidates[name].can_leak)
    ]
    errors = {}
    for metric in inputs.metrics:
        measured_error = estimate_batch_model_error(
            paired.measure_model_error()
            for candidate in leak_free
            for paired in build_paired_estimators(
                inputs, assessment, candidate, metric, assumed_error
            )
        )
        errors[metric] = max(assumed_error, measured_error)
    return errors


def is_pooling_rejected(inputs: EstimationInputs, assessment: LogAssessment) -> bool:
    """Return whether per-position weights change any candidate's pooled estimate significantly.

    The test isn't made if `estimators.weights` is set, or if the logging policy doesn't fit.
    """
    if inputs.weight_kind is not None or assessment.mismatch:
        return False
    pooled = [
        paired
        for name, candidate in inputs.select_evaluated().items()
        if not inputs.candidates[name].is_leaking
        for metric in inputs.metrics
        for paired in build_paired_estimators(
            inputs, assessment, candidate, metric, inputs.assumed_model_error
        )
        if paired.statistics.estimator == "dr_pooled"
    ]
    alpha = POOLING_ALPHA / max(len(pooled), 1)  # Bonferroni's correction
    return any(
        paired.pooling_contrast.is_significant(
            POOLING_TOLERANCE * abs(paired.reward_range.mean), alpha
        )
        for paired in pooled
    )
