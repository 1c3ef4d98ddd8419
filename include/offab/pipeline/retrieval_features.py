"""The reward model's features from policies with `retrieval`: retrievers' and rankers' scores.

A policy's own scores cover only its pool. A shared ranker's cover the union of the pools, and a
retriever's say what the ranker doesn't know. Each is given to the reward model as a policy's are.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from offab.policies.distributions import ScoreDistribution
from offab.policies.staged import StagedTable
from offab.propensity.block import Block
from offab.propensity.policy import AlignedPolicy
from offab.reward.features import RANKER_PREFIX, RETRIEVER_PREFIX


def list_retrieval_features(
    names: Iterable[str], staged: Mapping[str, StagedTable]
) -> dict[str, list[str]]:
    """Return each feature that the policies `names` supply, with the policies that it reads."""
    retrievers: dict[tuple[str, ...], str] = {}
    rankers: dict[str, list[str]] = {}
    for name in names:
        if staged[name].retrieval_feature:
            retrievers.setdefault(tuple(staged[name].files), name)
        if ranker := staged[name].ranker:
            rankers.setdefault(RANKER_PREFIX + ranker, []).append(name)
    shared_rankers = {feature: users for feature, users in rankers.items() if len(users) > 1}
    return shared_rankers | {RETRIEVER_PREFIX + name: [name] for name in retrievers.values()}


def select_retriever_scores(policy: AlignedPolicy) -> AlignedPolicy:
    """Return the policy that ranks the same pools by their retriever's scores."""
    distribution, scores = policy.distribution, policy.joined.retrieval_scores
    assert isinstance(distribution, ScoreDistribution)
    return (
        policy if scores is None else policy.with_distribution(replace(distribution, scores=scores))
    )


def merge_ranker_scores(block: Block, policies: Iterable[AlignedPolicy | None]) -> AlignedPolicy:
    """Return a policy with the scores of all of `policies`, which share a ranker."""
    scores = np.full(len(block.actions), -np.inf)
    for policy in filter(None, policies):
        actions = np.flatnonzero(policy.score_entries >= 0)
        scores[actions] = policy.distribution.scores[policy.score_entries[actions]]
    distribution = ScoreDistribution(block.actions.to_pools(), scores, block.position_count, 0.0)
    return AlignedPolicy.from_action_distribution(block, distribution)
