"""Translates a run's settings into the plain values that accumulation and estimation take."""

from offab.accumulation.plan import (
    STRATUM_EDGES,
    CandidatePlan,
    EstimationPlan,
    ReportedEstimatorPlan,
    ResponseKey,
    plan_response,
)
from offab.config.policies import LoggedPolicy
from offab.estimation.estimators import EstimatorOptions, list_required_terms
from offab.metrics.responses import list_metric_responses
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.reward.fitted import FittedModels
from offab.stats.constants import MODEL_ERROR


def build_estimation_plan(
    inputs: EvaluationInputs, models: FittedModels, *, allow_pooling: bool = True
) -> EstimationPlan:
    """Return the plan. It depends on stored artifacts only, so every task gets the same one.

    Raises:
        InputError: estimators.weights needs more than is known of the logging policy.
    """
    settings, options = inputs.settings, build_estimator_options(inputs)
    estimators = settings.estimators
    keys = [ResponseKey(name, uses_model=False) for name in models.responses]
    keys += [ResponseKey(name, uses_model=True) for name in models.models]
    responses = {
        key: plan_response(
            models.responses[key.response],
            models.summaries[key.response],
            uses_model=key.uses_model,
            logging=inputs.logging,
            weight_kind=estimators.weights,
            assumed_model_error=get_assumed_model_error(inputs),
            allow_pooling=allow_pooling,
        )
        for key in keys
    }
    metric_responses = list_responses_by_metric(inputs, models)
    is_goal_by_item = (
        settings.metrics[settings.goal].is_per_item
        and models.responses[metric_responses[settings.goal][0]].level == "item"
    )
    return EstimationPlan(
        logging=inputs.logging,
        batch=list(inputs.candidates),
        candidates={
            name: CandidatePlan(
                policy.last_training_day,
                isinstance(policy, LoggedPolicy),
                bool(policy.retrieval_sources),
            )
            for name, policy in inputs.valid_candidates.items()
        },
        metrics=settings.metrics,
        goal=settings.goal,
        metric_responses=metric_responses,
        responses=responses,
        weight_kind=estimators.weights,
        reported=ReportedEstimatorPlan(
            cap=options.cap,
            zero_capping=options.zero_capping,
            epsilon=estimators.epsilon,
            strata_column=estimators.strata,
            strata_labels=inputs.log.labels[estimators.strata] if estimators.strata else [],
            stratum_count=options.stratum_count,
            formula_terms=list_required_terms(options),
        ),
        slice_labels=list_slice_labels(inputs) if is_goal_by_item else {},
        unit_column=inputs.log.unit_column,
        log_row_count=inputs.log.row_count,
        seed=settings.seed,
    )


def build_estimator_options(inputs: EvaluationInputs) -> EstimatorOptions:
    settings, labels = inputs.settings.estimators, inputs.log.labels
    stratum_count = len(labels[settings.strata]) if settings.strata else len(STRATUM_EDGES) + 1
    return EstimatorOptions(settings.cap, settings.capping == "zero", stratum_count)


def get_assumed_model_error(inputs: EvaluationInputs) -> float:
    return inputs.settings.gate.model_error or MODEL_ERROR


def list_responses_by_metric(
    inputs: EvaluationInputs, models: FittedModels
) -> dict[str, list[str]]:
    """Return the names of each metric's responses."""
    return {
        name: [
            response.name for response in list_metric_responses(name, metric, models.definitions)
        ]
        for name, metric in inputs.settings.metrics.items()
    }


def list_slice_labels(inputs: EvaluationInputs) -> dict[str, list[str]]:
    """Return the labels of the days, the positions and each segment column."""
    log = inputs.log
    labels = {"day": list(map(str, log.days))} if log.days else {}
    labels["position"] = log.position_labels
    segments = inputs.settings.segments
    return labels | {name: log.labels[name] for name in segments if name not in labels}
