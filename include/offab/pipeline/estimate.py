"""The step compute_estimators: merged statistics become estimates, evidence and a result."""

from offab.accumulation.statistics import ShardStatistics
from offab.estimation.batch import is_pooling_rejected
from offab.estimation.diagnostics.assessment import assess_log
from offab.estimation.inputs import CandidateInfo, EstimationInputs
from offab.pipeline import artifacts
from offab.pipeline.accumulate import accumulate_shards, load_merged_statistics
from offab.pipeline.check import require_passed_checks
from offab.pipeline.estimation_plan import (
    build_estimator_options,
    get_assumed_model_error,
    list_responses_by_metric,
    list_slice_labels,
)
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.pipeline.fit import load_fitted_models
from offab.pipeline.online_results import add_online_tests
from offab.pipeline.online_screening import analyze_screening_tests
from offab.pipeline.result import build_run_result
from offab.pipeline.run import ALL_WORK, Run, TaskShare
from offab.pipeline.side_table_joins import require_matched_side_tables
from offab.pipeline.stage_policies import load_inputs, require_valid_candidate
from offab.propensity.logging_spec import LoggingKind, get_arm_label
from offab.results import RunResult
from offab.reward.fitted import FittedModels


def estimate_run(run: Run) -> None:
    """Compute and store the run's result, unless it is already stored."""
    run.compute_if_absent(
        artifacts.UNPUBLISHED_RESULT, lambda: add_online_tests(run, _compute_result(run))
    )


def accumulate_unpooled_share(run: Run, share: TaskShare) -> None:
    """If the pooling test fails, do `share` of the second accumulation for `estimate_run`."""
    evaluation = load_inputs(run)
    statistics = load_merged_statistics(run, len(evaluation.log.shards))
    inputs = _build_estimation_inputs(run, evaluation, load_fitted_models(run), statistics)
    if is_pooling_rejected(inputs, assess_log(inputs)):
        accumulate_shards(run, share, allow_pooling=False)


def _compute_result(run: Run) -> RunResult:
    """If the pooling test fails, accumulates the shards that no share has accumulated again."""
    evaluation, models = load_inputs(run), load_fitted_models(run)
    shard_count = len(evaluation.log.shards)
    statistics = load_merged_statistics(run, shard_count)
    inputs = _build_estimation_inputs(run, evaluation, models, statistics)
    assessment = assess_log(inputs)
    if pooling_rejected := is_pooling_rejected(inputs, assessment):
        accumulate_shards(run, ALL_WORK, allow_pooling=False)
        statistics = load_merged_statistics(run, shard_count, allow_pooling=False)
        inputs = _build_estimation_inputs(run, evaluation, models, statistics)
        assessment = assess_log(inputs)
    return build_run_result(
        run.plan,
        evaluation.log,
        inputs,
        assessment,
        pooling_rejected=pooling_rejected,
        quality_checks=require_passed_checks(run),
        joins=[
            *run.load(artifacts.PASSED_CHECKS).response_joins,
            *require_matched_side_tables(run),
        ],
        reward_models=[model.quality for model in models.models.values()],
        screenings=analyze_screening_tests(run),
    )


def _build_estimation_inputs(
    run: Run, evaluation: EvaluationInputs, models: FittedModels, statistics: ShardStatistics
) -> EstimationInputs:
    """Raises InputError if no candidate is valid."""
    settings, batch, logging = run.plan.settings, run.plan.batch, evaluation.logging
    errors = evaluation.get_staging_errors() | {
        name: candidate.errors[0]
        for name, candidate in statistics.candidates.items()
        if candidate.errors
    }
    require_valid_candidate(run, errors)
    candidates = {
        name: CandidateInfo(
            version=evaluation.staged[name].version,
            variant=batch.variants.get(name),
            can_leak=policy.can_leak,
            is_leaking=name in models.leaking,
            input_error=errors.get(name),
        )
        for name, policy in batch.candidates.items()
    }
    return EstimationInputs(
        statistics=statistics,
        candidates=candidates,
        metrics=settings.metrics,
        goal=settings.goal,
        metric_responses=list_responses_by_metric(evaluation, models),
        summaries=models.summaries,
        slice_labels=list_slice_labels(evaluation),
        assumed_model_error=get_assumed_model_error(evaluation),
        weight_kind=settings.estimators.weights,
        estimator_options=build_estimator_options(evaluation),
        is_logging_policy_unknown=evaluation.logging.kind is LoggingKind.UNKNOWN,
        has_synthetic_propensities=evaluation.logging.has_synthetic_propensities,
        repeat_status=models.repeat_status,
        arm_labels=list(map(get_arm_label, logging.arms)) if logging.arm_column else [],
        baseline_arm_index=list(logging.arms).index(models.traffic.baseline_arm)
        if logging.arm_column
        else 0,
        user_level_responses={
            name for name, response in models.responses.items() if response.level == "user"
        },
    )
