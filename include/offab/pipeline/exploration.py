"""`offab explore`: prices the ways to randomize production on one block, and a screening test."""

from offab.config.evaluation import PRODUCTION
from offab.config.policies import SamplingSettings
from offab.errors import InputError
from offab.experiments.exploration import (
    OptionEvaluator,
    RandomizationOption,
    compute_outside_pool_share,
    infer_top_k_policy,
)
from offab.experiments.exploration_advice import ExplorationComparison
from offab.experiments.screening.design import price_screening_test
from offab.pipeline.blocks import read_blocks
from offab.pipeline.estimation_plan import get_assumed_model_error
from offab.pipeline.fit import load_inputs_and_models
from offab.pipeline.run import Run
from offab.pipeline.steps import estimate_run
from offab.propensity.policy import PolicyPropensities

_UNKNOWN_POOL_NOTE = (
    "Production's pool isn't known, so these prices draw random items from those that the "
    "candidates rank, and may understate the cost. To use any option but a screening test, "
    "production must log its ranking and be declared with it."
)


def compare_exploration_options(run: Run, uplift: float, traffic: float) -> ExplorationComparison:
    """Price each option on a prepared run. Raises InputError if none can be priced.

    Args:
        uplift: The relative gain that the screening test is sized for.
        traffic: The share of the users in the screening test.
    """
    result = estimate_run(run)
    try:
        comparison = _evaluate_first_block(run)
    except InputError as error:
        comparison = ExplorationComparison([], {}, [str(error)])
    try:
        price = price_screening_test(result, run.plan.settings, traffic=traffic, uplift=uplift)
    except InputError as error:
        comparison.notes.append(f"A screening test can't be priced. {error}")
    else:
        names = [decision.candidate for decision in result.decisions]
        comparison.options.append(RandomizationOption.from_screening(price, names))
    if not comparison.options:
        raise InputError(" ".join(comparison.notes))
    return comparison


def _evaluate_first_block(run: Run) -> ExplorationComparison:
    """Price each way to randomize on the first block, which is a random sample of the users."""
    inputs, models = load_inputs_and_models(run)
    settings, reader = inputs.settings, next(read_blocks(inputs, inputs.log.shards[0]))
    goal, declared = settings.metrics[settings.goal], settings.production
    if not (goal.is_per_item and goal.get_response_columns(settings.goal)[0] in models.models):
        raise InputError(
            "Pricing randomness needs a goal that is a response to each item, and candidates that "
            "aren't of kind `logged`."
        )
    logging_policy, block_predictions = reader.predict_rewards(models)
    is_pool_unknown = inputs.logging.has_synthetic_propensities and inputs.logging.has_hidden_scores
    if is_pool_unknown:
        production, include_softmax = infer_top_k_policy(logging_policy), False
    elif isinstance(declared, SamplingSettings) and declared.sampling:
        production = logging_policy.arms.propensities[PRODUCTION]
        include_softmax = declared.sampling != "proportional"
    else:
        raise InputError(
            "Pricing randomness needs a production that is `unknown`, or one policy with "
            "`sampling` and no test running."
        )
    predictions = block_predictions.shared[goal.get_response_columns(settings.goal)[0]]
    if not predictions.summary.mean:
        raise InputError(
            f"The log's mean '{settings.goal}' is 0, so nothing can be relative to it."
        )
    names = inputs.candidates_with_pools
    candidates = {
        name: PolicyPropensities.from_policy(policy)
        for name, policy in zip(names, reader.iter_policies(names), strict=True)
        if policy  # `offab check` reports the invalid ones
    }
    evaluator = OptionEvaluator(
        production,
        candidates,
        predictions,
        include_softmax=include_softmax,
        goal_sign=goal.sign,
        log_row_count=inputs.log.row_count,
        assumed_model_error=get_assumed_model_error(inputs),
        position_numbers=list(map(int, inputs.log.position_labels)),
    )
    outside_pool_shares = {
        name: compute_outside_pool_share(production, candidate)
        for name, candidate in candidates.items()
    }
    notes = [_UNKNOWN_POOL_NOTE] if is_pool_unknown else []
    return ExplorationComparison(evaluator.evaluate_options(), outside_pool_shares, notes)
