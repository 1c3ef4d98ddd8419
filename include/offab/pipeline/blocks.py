"""Reads a shard's blocks, and the policies and features that go with each.

The layers below the pipeline compute on what this returns, and read nothing themselves.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from offab.config.evaluation import PRODUCTION
from offab.config.policies import KeyedPolicy, LoggedPolicy
from offab.errors import InputError
from offab.pipeline.block_splitting import read_block_contexts
from offab.pipeline.custom_features import read_custom_features
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.pipeline.policy_join import PolicyJoiner
from offab.pipeline.retrieval_features import (
    merge_ranker_scores,
    select_retriever_scores,
)
from offab.propensity.actions import ActionSpace
from offab.propensity.arms import Arms, find_served_contexts
from offab.propensity.block import Block
from offab.propensity.contexts import Contexts
from offab.propensity.joined_policy import JoinedPolicy
from offab.propensity.logged import LoggedPropensities, TargetPolicy, get_logged_propensities
from offab.propensity.logging_policy import LoggingPolicy, build_logging_policy
from offab.propensity.policy import AlignedPolicy, PolicyPropensities
from offab.reward.block_features import FeatureBuilder
from offab.reward.features import RANKER_PREFIX, RETRIEVER_PREFIX
from offab.reward.fitted import FittedModels
from offab.reward.predictions import BlockPredictions, predict_block
from offab.storage.partitioning import BucketRange

_MAX_CACHED_POOL_ENTRIES = 12_000_000
_MAX_CACHED_ALIGNMENTS = 8  # more are cached while they fit in _MAX_CACHED_POOL_ENTRIES


def read_blocks(inputs: EvaluationInputs, shard: BucketRange) -> Iterator[BlockReader]:
    """Yield a reader for each of the shard's blocks, one at a time."""
    return (BlockReader(inputs, contexts) for contexts in read_block_contexts(inputs, shard))


class BlockReader:
    """Builds one `Block`, and reads policies onto it on demand.

    All candidates wouldn't fit in memory at once, so its caches are bounded. Threads may share it:
    a race repeats some work, and changes no result.

    Raises:
        InputError: Production can't be joined to the block's rows.
    """

    def __init__(self, inputs: EvaluationInputs, contexts: Contexts) -> None:
        self._inputs, self._contexts = inputs, contexts
        self._joiner = PolicyJoiner(inputs, contexts)
        self._joined_candidates: dict[str, JoinedPolicy] = {}
        self._joined_entry_count = 0
        self._alignments: dict[tuple[int, int], AlignedPolicy] = {}
        self._aligned_entry_count = 0
        self._served = find_served_contexts(contexts, inputs.logging)
        arms = {
            name: self._join_arm(name, policy)
            for name, policy in inputs.settings.production_policies.items()
            if isinstance(policy, KeyedPolicy)
        }
        candidates = self._iter_joined_candidates(inputs.list_candidates_with_own_pools())
        if inputs.logging.has_known_pools:
            secondary = inputs.list_secondary_top_k_arms()
            primary = [joined for name, joined in arms.items() if name not in secondary]
            actions = ActionSpace.from_policies(contexts, primary, map(arms.__getitem__, secondary))
            actions = actions.add_candidates(candidates)
        else:
            actions = ActionSpace.from_policies(contexts, chain(arms.values(), candidates))
        self.block = Block.from_actions(contexts, actions, inputs.log.position_count)
        # The arms are kept in any case, so their alignments add no memory to the cache.
        self._max_cached_alignments = _MAX_CACHED_ALIGNMENTS + max(len(arms) - 1, 0)
        self._arms = {name: self._align_policy(joined) for name, joined in arms.items()}

    def build_arms(self) -> Arms:
        """Compute the marginals of the logging policy's arms."""
        return Arms.from_policies(self.block, self._inputs.logging, self._served, self._arms)

    def read_candidate(self, name: str) -> TargetPolicy:
        """Return a candidate's propensities. Raises InputError if its input is invalid."""
        policy = self._inputs.candidates[name]
        if isinstance(policy, LoggedPolicy):
            is_evaluated = self._contexts.select_after(policy.last_training_day)
            values = get_logged_propensities(self._contexts, policy.column, is_evaluated)
            return LoggedPropensities.from_values(self._contexts, values)
        return PolicyPropensities.from_policy(self._align_policy(self._join_candidate(name)))

    def validate_candidate(self, name: str) -> None:
        """Raise what `read_candidate` would, without computing any marginal."""
        if isinstance(self._inputs.candidates[name], LoggedPolicy):
            self.read_candidate(name)
        else:
            self._join_candidate(name)

    def iter_policies(
        self, names: Iterable[str], derived_features: Mapping[str, list[str]] = {}
    ) -> Iterator[AlignedPolicy | None]:
        """Yield each named arm, candidate or derived feature, or None if its input is invalid."""
        for name in names:
            if name.startswith(RANKER_PREFIX):
                yield merge_ranker_scores(self.block, self.iter_policies(derived_features[name]))
            elif name.startswith(RETRIEVER_PREFIX):
                [policy] = self.iter_policies(derived_features[name])
                yield select_retriever_scores(policy) if policy else None
            else:
                try:
                    yield self._arms.get(name) or self._align_policy(self._join_candidate(name))
                except InputError:
                    yield None  # `read_candidate` raises it again, and then it is reported

    def read_custom_features(self) -> dict[str, np.ndarray]:
        return read_custom_features(self._inputs, self.block)

    def predict_rewards(self, models: FittedModels) -> tuple[LoggingPolicy, BlockPredictions]:
        """Return the block's logging policy, and the fitted models' predictions on it."""
        logging_policy = build_logging_policy(self.build_arms(), models.traffic)
        builder = FeatureBuilder.from_logging_policy(
            logging_policy, models.normalizers, self.read_custom_features()
        )
        names = models.shared_policies
        features = builder.build_features(names, self.iter_policies(names, models.derived_features))
        return logging_policy, predict_block(logging_policy, models, builder, features)

    def _join_arm(self, name: str, policy: KeyedPolicy) -> JoinedPolicy:
        """Also join it to the contexts that other arms served, where it has pools for them."""
        served = self._served[name]
        if served.all():
            return self._joiner.join_policy(name, policy, served)
        lenient_policy = policy.model_copy(update={"fallback": policy.fallback or PRODUCTION})
        joined = self._joiner.join_policy(name, lenient_policy, np.ones(len(served), bool))
        if (served & (joined.pool_indices < 0)).any():
            self._joiner.join_policy(name, policy, served)  # raises the error for a missing pool
        return replace(joined, uses_fallback=joined.uses_fallback & (joined.pool_indices >= 0))

    def _join_candidate(self, name: str) -> JoinedPolicy:
        """The result is cached within a budget, since the features and the weights both use it."""
        if joined := self._joined_candidates.get(name):
            return joined
        policy = self._inputs.candidates[name]
        assert isinstance(policy, KeyedPolicy)
        is_evaluated = self._contexts.select_after(policy.last_training_day)
        joined = self._joiner.join_policy(name, policy, is_evaluated)
        self._joined_entry_count += len(joined.distribution.pools.items)
        if self._joined_entry_count < _MAX_CACHED_POOL_ENTRIES:
            self._joined_candidates[name] = joined
        return joined

    def _iter_joined_candidates(self, names: Iterable[str]) -> Iterator[JoinedPolicy]:
        for name in names:
            try:
                yield self._join_candidate(name)
            except InputError:
                continue  # `read_candidate` raises it again, and then it is reported

    def _align_policy(self, joined: JoinedPolicy) -> AlignedPolicy:
        """Policies usually share their pools, and then their entries too."""
        if cached := self._alignments.get(joined.pools_identity):
            return replace(cached, joined=joined)
        aligned = AlignedPolicy(self.block, joined, self.block.actions.locate_entries(joined))
        self._aligned_entry_count += len(self.block.actions) + len(joined.distribution.pools.items)
        is_within_budget = self._aligned_entry_count < _MAX_CACHED_POOL_ENTRIES
        if is_within_budget or len(self._alignments) < self._max_cached_alignments:
            # The entry keeps the pools alive, so their identity stays unique.
            self._alignments[joined.pools_identity] = aligned
        return aligned
