"""Replaces `ranker: production` and `retrieval: production` with production's own settings.

A candidate's stored declaration is then complete, and its version changes with production's files.
"""

from typing import Any

from offab.config.evaluation import PRODUCTION
from offab.config.policies.kinds import (
    EmbeddingPolicy,
    ExpressionPolicy,
    ModelPolicy,
    Policy,
    PolicySettings,
    PythonPolicy,
    ScoreTablePolicy,
    UnknownPolicy,
)
from offab.config.policies.production import MultiPolicyProduction, ProductionSettings
from offab.config.policies.retrieval import (
    LOGGED_POOL,
    ContextSettings,
    EmbeddingSettings,
    TableRetrieval,
)
from offab.config.policies.sampling import MonteCarloSettings, SamplingSettings

type Declaration = dict[str, Any]
_SAMPLING_FIELDS = set(SamplingSettings.model_fields)
# A grid with one of these keys gives each point a source of its own.
_GRID_SOURCE_KEYS = {"retrieval", "retrieval.path", "retrieval.users", "retrieval.items"}


def resolve_ranker(declaration: Declaration, production: ProductionSettings | None) -> Declaration:
    """Return `declaration` with production's scorer for `ranker`. Raise ValueError if it has none.

    The declaration's own settings take precedence. Its default retrieval is production's.
    """
    if "ranker" not in declaration:
        return declaration
    own = {key: value for key, value in declaration.items() if key != "ranker"}
    if declaration["ranker"] != PRODUCTION or "kind" in own:
        raise ValueError(
            "ranker takes only the word production, and replaces kind. Declare any other ranker "
            "with kind"
        )
    policy = _get_main_policy(production, "ranker")
    if not isinstance(policy, ExpressionPolicy | ModelPolicy | PythonPolicy) or not (
        policy.uses_pool or policy.retrieval
    ):
        raise ValueError(
            f"ranker: production needs production to rank a pool by a formula, a model or a "
            f"function, but this production of kind {policy.kind} can't score other items. "
            "Declare the ranker in the candidate, with kind"
        )
    excluded = {*PolicySettings.model_fields, "retrieval", *_SAMPLING_FIELDS}
    ranker = policy.model_dump(
        exclude_defaults=True, exclude=excluded if policy.retrieval else {*excluded, "key"}
    )
    grid_keys = set(grid) if isinstance(grid := own.get("grid"), dict) else set()
    if not {"sampling", "policy.sampling"} & {*own, *grid_keys}:
        ranker |= _remove_exploration(policy)
    if not _GRID_SOURCE_KEYS & grid_keys:
        ranker["retrieval"] = PRODUCTION
    if isinstance(own.get("parameters"), dict):
        own["parameters"] = ranker.get("parameters", {}) | own["parameters"]
    return ranker | own


def resolve_retrieval(
    declaration: Declaration, production: ProductionSettings | None
) -> Declaration:
    """Return `declaration` with production's sources for the word `production` in `retrieval`."""
    retrieval = declaration.get("retrieval")
    sources = retrieval if isinstance(retrieval, list | tuple) else [retrieval]
    if PRODUCTION not in sources:
        return declaration
    production_sources = _list_sources(_get_main_policy(production, "retrieval"))
    resolved = [
        element
        for source in sources
        for element in (production_sources if source == PRODUCTION else [source])
    ]
    if resolved != [LOGGED_POOL]:
        return declaration | {"retrieval": resolved}
    # With no other source, it is a policy over log.pool, and has the logged features.
    needs_pool = {"pool": True} if declaration.get("kind") == "python" else {}
    return {key: value for key, value in declaration.items() if key != "retrieval"} | needs_pool


def _get_main_policy(production: ProductionSettings | None, setting: str) -> Policy:
    if production is None:
        raise ValueError(f"{setting}: production needs a project")
    if isinstance(production, UnknownPolicy):
        raise ValueError(
            f"{setting}: production needs production's settings, but its kind is unknown. "
            f"Declare the {setting} in the candidate"
        )
    if not isinstance(production, MultiPolicyProduction):
        return production
    if production.baseline is None and len(production.policies) > 1:
        raise ValueError(
            f"{setting}: production could mean any of {', '.join(production.policies)}. "
            "Set production.baseline in offab.yaml"
        )
    return production.policies[production.baseline or next(iter(production.policies))]


def _remove_exploration(policy: SamplingSettings) -> Declaration:
    """Return the baseline's sampling settings. A softmax has no form without its randomness."""
    if policy.sampling in ("top_k", "epsilon_greedy"):
        return {"sampling": "top_k"}
    kept_fields = {"sampling", "temperature", "method", *MonteCarloSettings.model_fields}
    return policy.model_dump(exclude_defaults=True, include=kept_fields)


def _list_sources(policy: Policy) -> list[Declaration | str]:
    """Return the declarations of the sources that give `policy` its pool."""
    if policy.retrieval_sources:
        return policy.model_dump(exclude_defaults=True)["retrieval"]
    if policy.uses_pool:
        return [LOGGED_POOL]
    if isinstance(policy, ScoreTablePolicy):
        fields = {*ContextSettings.model_fields, *TableRetrieval.model_fields}
        return [policy.model_dump(exclude_defaults=True, include=fields)]
    if isinstance(policy, EmbeddingPolicy):
        source = policy.model_dump(exclude_defaults=True, include={*EmbeddingSettings.model_fields})
        return [source | {"top_n": policy.retrieve}]
    raise ValueError(
        f"retrieval: production needs production's pool, which isn't declared for its kind "
        f"{policy.kind}. Give the pool as a table, with retrieval: {{path: ...}}"
    )
