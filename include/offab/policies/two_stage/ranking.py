"""Scores the pools of all the policies that share a ranker, in one pass over distinct pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from offab.config.policies import (
    ExpressionPolicy,
    ModelPolicy,
    Policy,
    PolicySettings,
    PythonPolicy,
    RankerPolicy,
    SamplingSettings,
)
from offab.config.policies.retrieval import RETRIEVAL_FEATURES, RETRIEVAL_SCORE
from offab.errors import InputError, format_suggestion
from offab.policies.expressions import parse_expression
from offab.policies.retrievers.base import MaterializedPools
from offab.policies.scorers.model import list_model_features
from offab.policies.staged import StagedTable
from offab.policies.staging import StagingContext
from offab.policies.two_stage.distinct_pairs import (
    load_joined_features,
    materialize_distinct_pairs,
)
from offab.policies.two_stage.retrieved_pools import RetrievedPools, stage_retrieved_pools
from offab.policies.two_stage.sources import StagedSource, stage_source
from offab.runtime.parallel import map_in_threads
from offab.sources.patterns import has_date_placeholder
from offab.storage.files import compute_digest

type Scorer = Callable[[StagingContext, Any, MaterializedPools], StagedTable]
type _Results = dict[RetrievedPools, StagedTable | InputError]
# The settings that don't affect a pair's score.
_UNSCORED_FIELDS = {
    *SamplingSettings.model_fields,
    *PolicySettings.model_fields,
    *("retrieval", "key", "fallback"),
}


class _Ranker(NamedTuple):
    description: str  # for error messages
    features: list[str] | None  # None for a function that takes them all
    is_pointwise: bool  # whether an item's score is independent of the rest of its pool

    @property
    def retrieval_features(self) -> list[str]:
        return [name for name in RETRIEVAL_FEATURES if name in (self.features or [name])]


def compute_ranker_digest(policy: Policy) -> str:
    """Return a digest that is equal for policies that give equal pools equal scores."""
    return compute_digest(policy.model_dump_json(exclude=_UNSCORED_FIELDS))[:10]


def group_by_ranker(policies: Mapping[str, Policy]) -> list[list[str]]:
    """Return the names of the policies with `retrieval`, in groups that are staged together."""
    groups: dict[object, list[str]] = {}
    for name, policy in policies.items():
        if isinstance(policy, RankerPolicy) and policy.retrieval:
            # `proportional` also rejects negative scores, and a function's lists aren't scores.
            is_proportional = policy.sampling == "proportional"
            key = (compute_ranker_digest(policy), is_proportional) if policy.sampling else name
            groups.setdefault(key, []).append(name)
    return list(groups.values())


def stage_two_stage_policy(staging: StagingContext, score_pools: Scorer) -> StagedTable:
    """Return this policy's result. The first call for its `ranker_group` stages them all."""
    results = staging.shared.memo(
        ("ranker", *staging.ranker_group), lambda: _stage_group(staging, score_pools)
    )
    if isinstance(result := results[staging.name], InputError):
        raise result
    return result


def _stage_group(
    staging: StagingContext, score_pools: Scorer
) -> dict[str, StagedTable | InputError]:
    ranker, policies = _inspect_ranker(staging), staging.ranker_group

    def retrieve_pools(name: str) -> RetrievedPools | InputError:
        try:
            return _retrieve_pools(replace(staging, name=name, policy=policies[name]), ranker)
        except InputError as error:
            return error

    retrievals = dict(zip(policies, map_in_threads(retrieve_pools, policies), strict=True))
    passes: dict[object, dict[RetrievedPools, None]] = {}
    for pools in retrievals.values():
        if isinstance(pools, RetrievedPools):
            passes.setdefault(pools.columns if ranker.is_pointwise else pools, {})[pools] = None
    results: _Results = {}
    for members in passes.values():
        results |= _score_isolating_errors(staging, ranker, list(members), score_pools)
    return {
        name: pools if isinstance(pools, InputError) else results[pools]
        for name, pools in retrievals.items()
    }


def _inspect_ranker(staging: StagingContext) -> _Ranker:
    policy = staging.policy
    if isinstance(policy, ExpressionPolicy):
        expression = parse_expression(policy.score, policy.parameters)
        return _Ranker(expression.source, expression.columns, not expression.has_window)
    if isinstance(policy, ModelPolicy):
        columns = [*load_joined_features(staging, ())[0].names, *staging.log.columns]
        features = list_model_features(staging, policy, [*columns, *RETRIEVAL_FEATURES])
        return _Ranker(policy.path, features, is_pointwise=True)
    assert isinstance(policy, PythonPolicy)
    return _Ranker(policy.callable, policy.features, is_pointwise=False)


def _retrieve_pools(staging: StagingContext, ranker: _Ranker) -> RetrievedPools:
    staging.require_key_columns()
    sources = [stage_source(staging, source) for source in staging.policy.retrieval_sources]
    columns = _list_context_columns(staging, ranker, sources)
    _require_features(staging, ranker, columns)
    if RETRIEVAL_SCORE in (ranker.features or ()) and not any(s.has_scores for s in sources):
        raise InputError(
            f"{ranker.description} needs '{RETRIEVAL_SCORE}', but {sources[0].description} has no "
            "column 'score'. Add it, or give its name under the source's `columns`."
        )
    return stage_retrieved_pools(staging, sources, columns)


def _list_context_columns(
    staging: StagingContext, ranker: _Ranker, sources: Sequence[StagedSource]
) -> tuple[str, ...]:
    """Return the log columns on which the pool or the ranker's features depend."""
    policy, log_columns, features = staging.policy, staging.log.columns, ranker.features or ()
    request_columns = {"user_id", "request_id", "day", *staging.shared.pool_spec.request_features}
    columns = {*policy.key, *request_columns.intersection(features, log_columns)}
    is_daily_model = isinstance(policy, ModelPolicy) and has_date_placeholder(policy.path)
    if is_daily_model or any(source.staged.days for source in sources):
        columns.add("day")
    if "timestamp" in features or any(source.staged.valid_from_times for source in sources):
        if "request_id" not in log_columns:
            raise InputError(
                "the feature 'timestamp' or a source with valid_from gives each request its own "
                "pool, but the log has no request_id. Add one, or use `day` instead."
            )
        columns.add("request_id")
    return tuple(sorted(columns.union(*(source.staged.keys for source in sources))))


def _require_features(staging: StagingContext, ranker: _Ranker, columns: Sequence[str]) -> None:
    joined_features, errors = load_joined_features(staging, columns)
    known_names = [*columns, "item_id", *RETRIEVAL_FEATURES, *joined_features.names, *errors]
    known_names += ["timestamp"] * ("timestamp" in staging.log.columns)
    for name in ranker.features or ():
        if name not in known_names:
            cause = (
                " A feature of log.pool exists only for the items that production retrieved."
                if staging.shared.pool_spec.log.pool
                else ""
            )
            raise InputError(
                f"{ranker.description} needs '{name}' for retrieved items, which is in neither "
                f"reward_model.user_features nor reward_model.item_features.{cause} Add it to one "
                "of those tables, or use a ranker without it. "
                f"{format_suggestion(name, known_names)}"
            )


def _score_isolating_errors(
    staging: StagingContext,
    ranker: _Ranker,
    retrievals: Sequence[RetrievedPools],
    score_pools: Scorer,
) -> _Results:
    """If the ranker fails on some pair, score each retrieval alone, so the others still succeed."""
    try:
        records = _score_retrievals(staging, ranker, retrievals, score_pools)
        return dict(zip(retrievals, records, strict=True))
    except InputError as error:
        if len(retrievals) == 1:
            return {retrievals[0]: error}
    results: _Results = {}
    for retrieval in retrievals:
        results |= _score_isolating_errors(staging, ranker, [retrieval], score_pools)
    return results


def _score_retrievals(
    staging: StagingContext,
    ranker: _Ranker,
    retrievals: Sequence[RetrievedPools],
    score_pools: Scorer,
) -> list[StagedTable]:
    policy, features = staging.policy, ranker.retrieval_features
    assert isinstance(policy, ExpressionPolicy | ModelPolicy | PythonPolicy)
    is_function = isinstance(policy, PythonPolicy)
    pairs = staging.shared.memo(
        ("distinct pairs", is_function, *retrievals, *features),
        lambda: materialize_distinct_pairs(staging, retrievals, features),
    )
    # Each pass has its own name, for a function's files and for the memo of a formula's scores.
    name = f"{staging.name}#{compute_digest(pairs.index_file)[:10]}"
    group = {name: policy} if isinstance(policy, ExpressionPolicy) else {}
    if is_function and not policy.sampling:  # alone in its group, and its name seeds its draws
        name = staging.name
    scored = score_pools(replace(staging, name=name, expression_group=group), policy, pairs.pools)
    records = [scored] if is_function else pairs.distribute_scores(scored)
    ranker_digest = compute_ranker_digest(policy) if ranker.is_pointwise and not features else None
    return [record.model_copy(update={"ranker": ranker_digest}) for record in records]
