"""Scores pools with SQL expressions: `kind: scores` without a `path`."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa

from offab.config.evaluation import PRODUCTION
from offab.config.policies import ExpressionPolicy
from offab.errors import InputError
from offab.policies.expressions import (
    POOL_INDEX_COLUMN,
    Expression,
    evaluate_expressions,
    parse_expression,
)
from offab.policies.retrievers.base import MaterializedPools
from offab.policies.score_files import open_score_writer
from offab.policies.staged import StagedTable
from offab.policies.staging import StagingContext
from offab.policies.validation import are_valid_scores, validate_scores


def stage_expression_scores(
    staging: StagingContext, _policy: ExpressionPolicy, pools: MaterializedPools
) -> StagedTable:
    """Return this policy's result. The first call for its `expression_group` stages them all."""
    group = staging.expression_group
    results = staging.shared.memo(("expressions", *group), lambda: _stage_group(staging, pools))
    if isinstance(result := results[staging.name], InputError):
        raise result
    return result


def _stage_group(
    staging: StagingContext, pools: MaterializedPools
) -> dict[str, StagedTable | InputError]:
    """Evaluate the group in one pass over the pools. An expression that fails is dropped."""
    policies = staging.expression_group
    errors: dict[str, InputError] = {}
    active: dict[str, Expression] = {}
    for name, policy in policies.items():
        try:
            active[name] = _parse_and_validate(policy, pools, name.split("/")[0] == PRODUCTION)
        except InputError as error:
            errors[name] = error
    columns = [column for expression in active.values() for column in expression.columns]
    columns = list(dict.fromkeys(columns))
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(open_score_writer(staging.work_directory, pools.shared_pools))
            for name in active
        }
        for batch in pools.iter_batches():
            table = batch.select_entries(columns)
            table = table.append_column(POOL_INDEX_COLUMN, pa.array(batch.entry_rows))
            for name, scores in _evaluate_isolating_errors(active, table, errors).items():
                expression, sampling = active[name], policies[name].sampling
                try:
                    if not are_valid_scores(scores, sampling):
                        entries = batch.select_entries(
                            [*pools.keys, "item_id", *expression.columns]
                        )
                        validate_scores(pools.source, entries, scores, sampling, expression.source)
                    writers[name].write(scores)
                except InputError as error:
                    errors[name] = error
            active = {name: active[name] for name in active if name not in errors}
            if not active:
                break
        return {**{name: writers[name].finish() for name in active}, **errors}


def _parse_and_validate(
    policy: ExpressionPolicy, pools: MaterializedPools, is_production: bool
) -> Expression:
    expression = parse_expression(policy.score, policy.parameters)
    expression.check_name_conflicts(pools.column_names)
    pools.require_columns(expression.columns, expression.source)
    joined_names = [name for name in expression.columns if name in pools.joined_feature_names]
    if joined_names and not (policy.trained_until or is_production or policy.retrieval):
        raise InputError(
            f"{expression.source} reads '{joined_names[0]}' from a feature table, which may hold "
            "data from after the request. Set trained_until to the last day that the table "
            "covers, or to `earlier`."
        )
    return expression


def _evaluate_isolating_errors(
    expressions: dict[str, Expression], table: pa.Table, errors: dict[str, InputError]
) -> dict[str, np.ndarray]:
    """Return the scores of the expressions that succeed, and add the others' errors to `errors`."""
    if not expressions:
        return {}
    try:
        scores = evaluate_expressions(list(expressions.values()), table)
        return dict(zip(expressions, scores, strict=True))
    except InputError as error:
        if len(expressions) == 1:
            errors.update(dict.fromkeys(expressions, error))
            return {}
    scores_by_name: dict[str, np.ndarray] = {}
    for name, expression in expressions.items():
        scores_by_name |= _evaluate_isolating_errors({name: expression}, table, errors)
    return scores_by_name
