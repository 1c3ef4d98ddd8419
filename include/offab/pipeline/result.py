"""Assembles a `RunResult` from the estimates and the gate's decisions."""

from offab.config.parameters import mask_secrets
from offab.estimation import offset_findings, reasons, reported
from offab.estimation.calibration import calibrate_evidence
from offab.estimation.competition import estimate_lost_share
from offab.estimation.diagnostics.assessment import LogAssessment
from offab.estimation.evidence_builder import build_evidence
from offab.estimation.inputs import EstimationInputs
from offab.estimation.retrieval import iter_retrieval_effects
from offab.gate.comparison import compare_pairs
from offab.gate.decide import decide_batch
from offab.gate.screening import apply_screenings, restrict_offline_notices
from offab.pipeline.run import RunPlan
from offab.results import (
    JoinMatch,
    PositionBias,
    Provenance,
    QualityCheck,
    Reason,
    RewardQuality,
    RunResult,
)
from offab.results.screening import ScreeningProgress
from offab.stats.calibration import fit_calibration
from offab.storage.partitioning import LogLayout
from offab.version import __version__

_MIN_REPORTED_USERS_PER_DRAW = 2


def build_run_result(
    plan: RunPlan,
    log: LogLayout,
    inputs: EstimationInputs,
    assessment: LogAssessment,
    *,
    pooling_rejected: bool,
    quality_checks: list[QualityCheck],
    joins: list[JoinMatch],
    reward_models: list[RewardQuality],
    screenings: list[ScreeningProgress],
) -> RunResult:
    """Return the run's result, without its online tests and queue changes."""
    settings, tests = plan.settings, plan.calibration_tests
    calibration = fit_calibration(tests) if tests else None
    offline_batch = build_evidence(inputs, assessment)
    batch = [calibrate_evidence(evidence, calibration) for evidence in offline_batch]
    diagnostics = [reported.build_diagnostics(inputs, evidence) for evidence in batch]
    estimates = [row for evidence in batch for row in reported.iter_estimates(inputs, evidence)]
    batch = apply_screenings(batch, screenings)
    logged_levels, baseline_levels = reported.compute_metric_levels(inputs)
    repeat_effect = offset_findings.build_repeat_effect(inputs)
    arm_assignment = offset_findings.build_arm_assignment(inputs, assessment)
    offset_notices = offset_findings.list_offset_notices(repeat_effect, arm_assignment)
    position_bias = _build_position_bias(inputs, assessment, pooling_rejected)
    notices = _build_notices(inputs, assessment) + offset_notices
    notices += _list_curve_notices(plan, position_bias)
    return RunResult(
        **dict(plan.header),
        quality=quality_checks,
        joins=joins,
        rows=log.row_count,
        users=inputs.statistics.logging.sums[settings.goal].user_count,
        goal=settings.goal,
        directions={name: metric.direction for name, metric in settings.metrics.items()},
        top=settings.gate.top,
        production=logged_levels,
        baseline=baseline_levels,
        estimates=estimates,
        decisions=decide_batch(batch, settings.gate),
        diagnostics=list(filter(None, diagnostics)),
        reward_models=reward_models,
        retrieval=list(iter_retrieval_effects(inputs, offline_batch)),
        notices=restrict_offline_notices(notices, batch),
        online_calibration=calibration,
        repeat_effect=repeat_effect,
        arm_assignment=arm_assignment,
        position_bias=position_bias,
        screening=screenings[-1] if screenings else None,
        pairs=compare_pairs(batch),
        provenance=Provenance(
            code_version=__version__,
            seed=settings.seed,
            shards=len(log.shards),
            settings=mask_secrets(settings.model_dump(mode="json", exclude_none=True)),
            candidates=mask_secrets(
                plan.batch.model_dump(mode="json", exclude_none=True)["candidates"]
            ),
            fingerprints=plan.fingerprints,
            production_digest=plan.production_digest,
        ),
    )


def _build_notices(inputs: EstimationInputs, assessment: LogAssessment) -> list[Reason]:
    notices = list(filter(None, (assessment.mismatch, assessment.no_randomness)))
    response, competition = inputs.goal_response, inputs.statistics.logging.competition
    if response and response in competition and not inputs.has_slate_weights:
        lost_share = estimate_lost_share(competition[response])
        notices += [reasons.explain_competition(lost_share)] if lost_share else []
    if assessment.users_per_draw >= _MIN_REPORTED_USERS_PER_DRAW:
        notices.append(reasons.explain_cached_lists(assessment.users_per_draw))
    return notices


def _list_curve_notices(plan: RunPlan, position_bias: PositionBias | None) -> list[Reason]:
    """Return a notice if the goal's responses contradict log.position_bias."""
    is_declared = plan.settings.log.position_bias is not None
    if not (is_declared and position_bias and position_bias.source != "declared"):
        return []
    if max(position_bias.attention) == min(position_bias.attention):  # a signed response
        return []
    message = (
        "log.position_bias falls faster than the log's responses do, which would mean that "
        "production puts its worst items first. So this run doesn't use it."
    )
    remedy = "Measure the curve again on this surface, or remove log.position_bias."
    return [Reason(code="position_bias_contradicted", message=message, remedy=remedy)]


_SOURCE_MESSAGES = {
    "declared": "The curve is that of log.position_bias.",
    "randomized": "The curve was measured from the randomness in production's lists.",
    "assumed": (
        "The curve is an assumption, because this log can't tell position bias from the quality of "
        "production's ranking. The intervals span the plausible curves. To measure it, swap two "
        "neighbouring items at random on a few percent of the requests, and give the result as "
        "log.position_bias."
    ),
}


def _build_position_bias(
    inputs: EstimationInputs, assessment: LogAssessment, pooling_rejected: bool
) -> PositionBias | None:
    """Return the goal's examination factors; None with one position or no reward model."""
    response, positions = inputs.goal_response, inputs.slice_labels["position"]
    if response is None or len(positions) == 1:
        return None
    candidates = inputs.select_evaluated().values()
    estimators = {candidate.responses[response].estimator for candidate in candidates}
    if "dr_pooled" in estimators:
        message = (
            "The gate pools each item's rows over the positions, which narrows the intervals. "
            "That assumes that a position changes every item's responses by the same factor."
        )
        if assessment.is_randomized:
            message += " The log's randomness doesn't contradict that."
    elif "dr_paired" not in estimators:
        return None
    elif pooling_rejected:
        message = (
            "The log shows that a position changes some items' responses more than others'. So "
            "the gate uses separate weights for each position, and its intervals are wider."
        )
    else:
        message = (
            "The gate uses separate weights for each position. Pooling needs production's "
            "probability of every item, a response that is rarely negative, and no other "
            "estimators.weights."
        )
    examination = inputs.summaries[response].examination
    return PositionBias(
        positions=list(map(int, positions)),
        attention=(examination.by_position / examination.by_position[0]).tolist(),
        is_pooled="dr_pooled" in estimators,
        message=f"{_SOURCE_MESSAGES[examination.source]} {message}",
        source=examination.source,
    )
