"""Measures on a few users what `offab screen` needs to size a test, so that it runs no model."""

import math

import numpy as np

from offab.experiments.screening.design import MAX_CONTENDERS, list_undecided
from offab.experiments.screening.forecast import compute_design_effects, compute_relative_variances
from offab.experiments.traffic import TrafficModel
from offab.pipeline.block_splitting import read_block_contexts
from offab.pipeline.fit import load_fitted_models
from offab.pipeline.run import Run
from offab.pipeline.screening_policies import BlockPolicies
from offab.pipeline.stage_policies import load_inputs
from offab.propensity.policy import PolicyPropensities
from offab.results import RunResult
from offab.results.screening import ScreeningForecast

_SAMPLE_ROWS = 5_000


def build_forecast(run: Run, result: RunResult, traffic: TrafficModel) -> ScreeningForecast | None:
    """Return None if no test is possible: it needs user ids, days and a goal that is a response."""
    inputs, models = load_inputs(run), load_fitted_models(run)
    log, goal = inputs.log, inputs.settings.metrics[result.goal]
    names = [decision.candidate for decision in list_undecided(result.decisions)][:MAX_CONTENDERS]
    responses = goal.get_response_columns(result.goal)
    if not (names and responses and log.days and log.unit_column == "user_id"):
        return None
    if not (traffic.periods_per_day and traffic.numerator_total):
        return None
    exposures: list[np.ndarray | None] = [None] * len(names)
    production = None
    is_pooled = not goal.any and all(
        models.responses[name].level == "item" and not models.summaries[name].is_signed
        for name in responses
    )
    if is_pooled:
        start, stop = log.shards[-1]  # its last bucket has rows
        bucket_count = math.ceil((stop - start) * _SAMPLE_ROWS * len(log.shards) / log.row_count)
        contexts = next(read_block_contexts(inputs, (max(stop - bucket_count, start), stop)))
        baseline_arm = models.traffic.baseline_arm
        policies = BlockPolicies(inputs, contexts, baseline_arm, [baseline_arm, *names])
        by_position = models.summaries[responses[0]].examination.exposure
        context_indices = policies.block.actions.context_indices
        action_weights = (contexts.row_counts / len(contexts.rows))[context_indices]

        def compute_exposure(policy: PolicyPropensities | None) -> np.ndarray | None:
            if policy is None:
                return None
            exposure = policy.compute_action_marginals() @ (by_position / by_position.sum())
            fallback = 0 if production is None else production
            return policy.fallback.apply(exposure * action_weights, fallback, context_indices)

        production = compute_exposure(policies.production)
        exposures = [compute_exposure(policies.read_policy(name)) for name in names]
    daily_total = traffic.numerator_total / traffic.sampling_rate / traffic.visits.shape[1]
    return ScreeningForecast(
        design_effects=compute_design_effects(exposures, production),
        relative_variances=compute_relative_variances(traffic, inputs.settings.online),
        daily_total=None if goal.ratio else daily_total * traffic.periods_per_day,
    )
