"""The reward model's features for a block's actions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from offab.propensity.block import Block
from offab.propensity.logging_policy import LoggingPolicy
from offab.propensity.marginal_kernels import sum_over_positions
from offab.propensity.policy import AlignedPolicy
from offab.reward.features import RETRIEVER_PREFIX, Features
from offab.reward.logging_ranks import RankProxies, compute_log_ranks
from offab.reward.rank_normalization import SUMMARY_COUNT, RankNormalizer

_NORMALIZER_SAMPLE_ACTIONS = 30_000


def fit_normalizer(policy: AlignedPolicy | None) -> RankNormalizer:
    """Fit a normalizer to a policy's scores. None is a candidate whose input is invalid.

    The sample is the core actions of the block's first users, so the files' order has no effect.
    """
    if policy is None:
        return RankNormalizer.from_scores(np.empty(0))
    block, actions = policy.block, policy.block.actions
    core_offsets = np.r_[0, np.cumsum(actions.core_ends - actions.offsets[:-1])]
    user_offsets = core_offsets[block.contexts.first_rows.searchsorted(block.rows.unit_offsets)]
    user_count = int(user_offsets.searchsorted(_NORMALIZER_SAMPLE_ACTIONS))
    action_count = user_offsets[min(user_count, len(user_offsets) - 1)]
    sampled = np.flatnonzero(actions.compute_core_mask())[:action_count]
    has_pool = policy.pool_indices[actions.context_indices[sampled]] >= 0
    entries = policy.score_entries[sampled][has_pool]
    scores = np.where(entries >= 0, policy.distribution.scores[entries], -np.inf)
    return RankNormalizer.from_scores(scores)


@dataclass(frozen=True, eq=False)
class FeatureBuilder:
    """Builds the features of one block, for any subset of the policies."""

    block: Block
    normalizers: Mapping[str, RankNormalizer]  # by policy
    custom_features: dict[str, np.ndarray]  # by name, and then by action
    impression_shares: np.ndarray  # by action: its expected share of its context's rows
    log_ranks: np.ndarray  # by action
    logging_arms: Collection[str]
    proxies: RankProxies

    @classmethod
    def from_logging_policy(
        cls,
        logging_policy: LoggingPolicy,
        normalizers: Mapping[str, RankNormalizer],
        custom_features: dict[str, np.ndarray],
    ) -> FeatureBuilder:
        block = logging_policy.block
        weights = block.sum_by_context_position(block.rows.sample_weight)
        position_shares = weights / weights.sum(axis=1, keepdims=True)
        impression_shares = sum_over_positions(
            block.actions.offsets, logging_policy.action_marginals, position_shares
        )
        log_ranks = compute_log_ranks(logging_policy)
        proxies = RankProxies.from_log_ranks(block, log_ranks)
        log_ranks[proxies.actions] = log_ranks[proxies.proxy_actions]
        arms = logging_policy.arms.spec.arms
        return cls(block, normalizers, custom_features, impression_shares, log_ranks, arms, proxies)

    def build_features(
        self, names: list[str], policies: Iterable[AlignedPolicy | None]
    ) -> Features:
        """Return the features with the scores of the policies called `names`.

        `policies` is consumed one at a time, so a generator bounds the memory. None is a candidate
        whose input is invalid, and its features are 0.
        """
        actions, contexts = self.block.actions, self.block.contexts
        scores = np.empty((len(names), len(actions)), np.float32)
        summaries = np.zeros((len(names), SUMMARY_COUNT, len(contexts)), np.float32)
        for index, (name, policy) in enumerate(zip(names, policies, strict=True)):
            if policy is None:
                scores[index] = 0
                continue
            context_summaries = self.normalizers[name].normalize_into(
                policy.distribution.scores,
                policy.score_entries,
                actions.offsets,
                self.impression_shares,
                scores[index],
                actions.core_ends,
            )
            if name.removeprefix(RETRIEVER_PREFIX) in self.logging_arms:
                scores[index, self.proxies.actions] = scores[index, self.proxies.proxy_actions]
            summaries[index] = context_summaries * (policy.pool_indices >= 0)
        return Features(
            names,
            scores,
            summaries,
            actions.context_indices,
            contexts.folds,
            actions.items,
            self.log_ranks,
            self.custom_features,
        )
