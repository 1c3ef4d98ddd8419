"""The diagnostics of the log as a whole, which apply to every candidate."""

from dataclasses import dataclass

from offab.accumulation.statistics import CandidateStatistics
from offab.estimation import reasons
from offab.estimation.bias_bounds import PROBABILITY_TOLERANCE
from offab.estimation.diagnostics import mismatch
from offab.estimation.inputs import EstimationInputs
from offab.estimation.offset_bounds import ArmAssessment
from offab.results import Reason


@dataclass(frozen=True)
class LogAssessment:
    no_randomness: Reason | None  # set if the logging policy has no usable randomness
    users_per_draw: float  # above 1 if the logged lists are cached
    mismatch: Reason | None  # set if the log contradicts the declared logging policy
    arms: ArmAssessment | None  # None if no importance weight could use the arms' assignment

    @property
    def is_randomized(self) -> bool:
        return self.no_randomness is None


def assess_log(inputs: EstimationInputs) -> LogAssessment:
    arm_sums = inputs.statistics.logging.arm_sums
    arms = None
    if arm_sums is not None:
        arms = ArmAssessment.from_sums(arm_sums, inputs.summaries, inputs.baseline_arm_index)
    no_randomness = _check_randomness(inputs, arms)
    duplicate_slates = None if no_randomness else inputs.statistics.logging.duplicate_slates
    users_per_draw = mismatch.estimate_users_per_draw(duplicate_slates)
    failure = _check_declaration(inputs, users_per_draw)
    return LogAssessment(no_randomness, users_per_draw, failure, arms)


def check_candidate_weights(
    inputs: EstimationInputs, candidate: CandidateStatistics, users_per_draw: float
) -> Reason | None:
    """Test the mean importance weight on each response, and return the first failure."""
    if inputs.has_synthetic_propensities or inputs.weight_kind == "position_based":
        return None
    failures = (
        mismatch.check_mean_weight(candidate.sums[metric], response, users_per_draw)
        for metric, responses in inputs.metric_responses.items()
        for response in responses
        if candidate.responses[response].estimator != "is_lists"
    )
    return next(filter(None, failures), None)


def _check_randomness(inputs: EstimationInputs, arms: ArmAssessment | None) -> Reason | None:
    if inputs.is_logging_policy_unknown:
        return reasons.UNKNOWN_PRODUCTION
    if arms and not inputs.statistics.logging.has_random_arm:  # the assignment is all there is
        return None if arms.is_confirmed else reasons.DETERMINISTIC_PRODUCTION
    if arms and arms.is_rejected and not arms.is_corrected:
        return reasons.ARMS_NOT_RANDOM
    are_all_certain = inputs.statistics.logging.min_propensity > 1 - PROBABILITY_TOLERANCE
    is_deterministic = inputs.has_synthetic_propensities or are_all_certain
    return reasons.DETERMINISTIC_PRODUCTION if is_deterministic else None


def _check_declaration(inputs: EstimationInputs, users_per_draw: float) -> Reason | None:
    """Test the logging policy's fit. Wrong weights for most candidates also count against it."""
    fit = inputs.statistics.logging.fit
    if fit is None:
        return None
    positions = inputs.slice_labels["position"]
    if failure := mismatch.check_logging_policy_fit(fit, users_per_draw, positions):
        return failure
    candidates = inputs.select_evaluated().values()
    failure_count = sum(
        bool(check_candidate_weights(inputs, candidate, users_per_draw)) for candidate in candidates
    )
    if failure_count > max(len(candidates) / 2, 1):
        return mismatch.make_mismatch_reason(
            f"the mean importance weight is wrong for {failure_count} of {len(candidates)} "
            "candidates."
        )
    return None
