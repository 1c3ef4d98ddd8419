"""The table of policy kinds: each settings class with its retriever, scorer and distribution.

To add a kind, declare its settings in `config/policies/`, where the property `files` lists its
input files, and add a row to `POLICY_KINDS`. A policy's `retrieval` replaces its kind's retriever.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from offab.config.policies import (
    EmbeddingPolicy,
    ExpressionPolicy,
    KeyedPolicy,
    ListTablePolicy,
    ModelPolicy,
    Policy,
    ProbabilityTablePolicy,
    PythonPolicy,
    SamplingSettings,
    ScoreTablePolicy,
    ThompsonPolicy,
    UniformPolicy,
)
from offab.config.policies.retrieval import LOGGED_POOL, RETRIEVAL_FEATURES
from offab.errors import InputError
from offab.policies import distributions
from offab.policies.distributions import DistributionOptions, ScoreDistribution, SlateDistribution
from offab.policies.expressions import parse_expression
from offab.policies.pools import Pools
from offab.policies.retrievers.embeddings import EmbeddingRetriever
from offab.policies.retrievers.items import create_item_retriever
from offab.policies.retrievers.logged import retrieve_logged_pools
from offab.policies.retrievers.table import TableRetriever
from offab.policies.scorers import expression, function, model, table, tabulated
from offab.policies.staged import StagedTable
from offab.policies.staging import StagingContext
from offab.policies.two_stage.ranking import stage_two_stage_policy


@dataclass(frozen=True)
class PolicyKind[P: KeyedPolicy, R]:
    """The three stages of the policies with settings P, whose retriever has the type R."""

    create_retriever: Callable[[StagingContext, P], R]
    stage_values: Callable[[StagingContext, P, R], StagedTable]
    build_distribution: Callable[[Pools, P, DistributionOptions], SlateDistribution]


POLICY_KINDS: dict[type[KeyedPolicy], PolicyKind[Any, Any]] = {
    ScoreTablePolicy: PolicyKind(
        TableRetriever.from_policy,
        table.stage_table_scores,
        distributions.build_score_distribution,
    ),
    ExpressionPolicy: PolicyKind(
        retrieve_logged_pools,
        expression.stage_expression_scores,
        distributions.build_score_distribution,
    ),
    ModelPolicy: PolicyKind(
        retrieve_logged_pools,
        model.stage_model_scores,
        distributions.build_score_distribution,
    ),
    EmbeddingPolicy: PolicyKind(
        EmbeddingRetriever,
        table.stage_retrieval_scores,
        distributions.build_score_distribution,
    ),
    PythonPolicy: PolicyKind(
        # Without a pool, the function does its own retrieval.
        lambda staging, policy: retrieve_logged_pools(staging, policy) if policy.pool else None,
        function.stage_function_output,
        distributions.build_function_distribution,
    ),
    ListTablePolicy: PolicyKind(
        TableRetriever.from_policy,
        tabulated.stage_lists,
        distributions.build_list_distribution,
    ),
    ProbabilityTablePolicy: PolicyKind(
        TableRetriever.from_policy,
        tabulated.stage_probabilities,
        distributions.build_probability_distribution,
    ),
    ThompsonPolicy: PolicyKind(
        TableRetriever.from_policy,
        tabulated.stage_beta_parameters,
        distributions.build_thompson_distribution,
    ),
    UniformPolicy: PolicyKind(
        create_item_retriever,
        tabulated.stage_items,
        distributions.build_uniform_distribution,
    ),
}
# Settings that don't affect the staged scores.
_POST_STAGING_FIELDS = {*SamplingSettings.model_fields, "version", "trained_until", "tags"}


def stage_policy(staging: StagingContext) -> StagedTable:
    """Run the retriever and the scorer of `staging.policy`. Raise InputError on invalid input."""
    policy = staging.policy
    kind = POLICY_KINDS[type(policy)]
    if not policy.uses_pool:
        staging.require_key_columns()
    if policy.retrieval_sources:
        return stage_two_stage_policy(staging, kind.stage_values)

    def retrieve_and_score() -> StagedTable:
        return kind.stage_values(staging, policy, kind.create_retriever(staging, policy))

    sampling = getattr(policy, "sampling", None)
    if not sampling or isinstance(policy, ExpressionPolicy):  # expressions share work in groups
        return retrieve_and_score()
    # Policies that differ only in their sampling, as in a temperature sweep, share their scores.
    # `proportional` is kept apart because it also rejects negative scores.
    declaration = policy.model_dump_json(exclude=_POST_STAGING_FIELDS)
    memo_key = (declaration, sampling == "proportional", _list_ambiguous_keys(staging))
    return staging.shared.memo(memo_key, retrieve_and_score)


def _list_ambiguous_keys(staging: StagingContext) -> tuple[str, ...]:
    """A function is refused if it has a parameter of one of these names, whatever its scores."""
    return staging.grid_keys if isinstance(staging.policy, PythonPolicy) else ()


def build_distribution(
    pools: Pools, policy: KeyedPolicy, options: DistributionOptions
) -> SlateDistribution:
    """Return the policy's distribution on its staged `pools`. May raise InvalidPoolError."""
    if not len(pools.items):
        return ScoreDistribution(pools, np.empty(0), options.position_count, None)
    return POLICY_KINDS[type(policy)].build_distribution(pools, policy, options)


def list_required_features(policies: Iterable[Policy]) -> set[str] | None:
    """Return the pool features that `policies` read, or None if one doesn't declare its own."""
    names: set[str] = set()
    for policy in policies:
        if LOGGED_POOL in policy.retrieval_sources:
            names.update(RETRIEVAL_FEATURES)
        elif isinstance(policy, ExpressionPolicy) and policy.uses_pool:
            with suppress(InputError):  # raised again when the policy is staged
                names.update(parse_expression(policy.score, policy.parameters).columns)
        elif isinstance(policy, ModelPolicy | PythonPolicy) and policy.uses_pool:
            if policy.features is None:
                return None
            names.update(policy.features)
    return names
