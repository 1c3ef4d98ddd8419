"""The sample of rows on which the reward model is trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from offab.metrics.columns import MetricColumns
from offab.metrics.responses import Response
from offab.propensity.actions import ActionSpace
from offab.propensity.arm_overlap import ArmOverlap
from offab.propensity.contexts import get_day_codes
from offab.propensity.history import RequestHistory
from offab.propensity.logging_policy import LoggingPolicy
from offab.propensity.traffic import TrafficAllocation
from offab.reward.features import Features
from offab.reward.separation import SeparationStatistics

_MAX_USER_SHARE = 0.02  # of reward_model.sample_rows
_HASH_RANGE = 2**20
_ACTIONS_PER_CHUNK = 2**12


@dataclass(frozen=True, eq=False)
class SampledRows:
    """Logged rows with their features. The arrays are by row, except the last three fields."""

    features: Features  # of the logged actions
    # If the logging policy's scores are hidden: those of a random action of each row's context.
    negative_features: Features
    row_hashes: np.ndarray
    user_codes: np.ndarray
    positions: np.ndarray
    sample_weight: np.ndarray
    day_codes: np.ndarray
    logging_marginals: np.ndarray  # (rows, positions): of the logged item
    repeat_counts: np.ndarray  # (rows, fields of RepeatCounts); no columns if they aren't known
    arm_indices: np.ndarray
    overlap_weights: np.ndarray  # `ArmOverlap.weights`
    responses: dict[str, np.ndarray]
    score_products: np.ndarray  # the cross-products of the shared policies' scores, over actions
    action_count: int  # of the whole blocks
    separation: SeparationStatistics  # of the shared policies

    @classmethod
    def concat(cls, parts: Sequence[SampledRows], max_rows: int) -> SampledRows:
        """Return up to `max_rows` rows, ordered by hash so that the files' order has no effect."""
        order = np.argsort(np.concatenate([part.row_hashes for part in parts]))[:max_rows]

        def select_rows(arrays: list[np.ndarray]) -> np.ndarray:
            return np.concatenate(arrays)[order]

        features = Features.concat([part.features for part in parts]).select_actions(order)
        negatives = features.select_actions(order[:0])
        if any(len(part.negative_features) for part in parts):
            negatives = Features.concat([part.negative_features for part in parts])
            negatives = negatives.select_actions(order)
        return cls(
            features,
            negatives,
            row_hashes=select_rows([part.row_hashes for part in parts]),
            user_codes=select_rows([part.user_codes for part in parts]),
            positions=select_rows([part.positions for part in parts]),
            sample_weight=select_rows([part.sample_weight for part in parts]),
            day_codes=select_rows([part.day_codes for part in parts]),
            logging_marginals=select_rows([part.logging_marginals for part in parts]),
            repeat_counts=select_rows([part.repeat_counts for part in parts]),
            arm_indices=select_rows([part.arm_indices for part in parts]),
            overlap_weights=select_rows([part.overlap_weights for part in parts]),
            responses={
                name: select_rows([part.responses[name] for part in parts])
                for name in parts[0].responses
            },
            score_products=np.sum([part.score_products for part in parts], axis=0),
            action_count=sum(part.action_count for part in parts),
            separation=sum((part.separation for part in parts[1:]), parts[0].separation),
        )


def sample_block(
    logging_policy: LoggingPolicy,
    features: Features,
    columns: MetricColumns,
    responses: Mapping[str, Response],
    *,
    traffic: TrafficAllocation,
    shared_policy_count: int,
    sample_rows: int,
) -> SampledRows:
    """Return a block's rows, with the most active users subsampled.

    Args:
        features: Those of all the block's actions. Its first `shared_policy_count` policies are
            the ones that may be features of the shared model.
        sample_rows: The size of the whole sample, which bounds one user's rows.
    """
    block = logging_policy.block
    rows, actions = block.rows, block.actions
    row_hashes, user_sizes = rows.compute_row_hashes(), np.diff(rows.unit_offsets)
    keep_probabilities = np.repeat(_MAX_USER_SHARE * sample_rows / user_sizes, user_sizes)
    kept = np.flatnonzero(row_hashes % _HASH_RANGE < keep_probabilities * _HASH_RANGE)
    negative_actions = np.empty(0, np.int64)
    if logging_policy.arms.spec.has_hidden_scores:
        row_contexts = block.contexts.index_by_row[kept]
        negative_actions = _sample_actions(actions, row_contexts, row_hashes[kept])
    logged_actions = actions.index_by_row[kept]
    history = RequestHistory.from_block(block, columns)
    repeat_counts = np.stack(history.counts, axis=1) if history else np.empty((len(rows), 0))
    overlap = ArmOverlap.from_logging_policy(logging_policy, traffic)
    shared_scores = features.scores[:shared_policy_count]
    return SampledRows(
        features.select_actions(logged_actions),
        features.select_actions(negative_actions),
        row_hashes=row_hashes[kept],
        user_codes=rows.get_values("_unit")[kept],
        positions=rows.position[kept],
        sample_weight=rows.sample_weight[kept],
        day_codes=get_day_codes(rows)[kept],
        logging_marginals=logging_policy.action_marginals[logged_actions],
        repeat_counts=repeat_counts[kept].astype(np.int32),
        arm_indices=overlap.arm_indices[kept],
        overlap_weights=overlap.weights[kept],
        responses={
            name: response.get_values(columns)[kept] for name, response in responses.items()
        },
        score_products=_compute_cross_products(shared_scores),
        action_count=len(actions),
        separation=SeparationStatistics.from_block(
            shared_scores, features.log_rank, actions.index_by_row, block.position_count
        ),
    )


def _sample_actions(actions: ActionSpace, contexts: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return a uniformly random action of each context, independent of the tables' order."""
    order = np.lexsort((actions.items, actions.context_indices))
    return order[actions.offsets[contexts] + seeds % np.diff(actions.offsets)[contexts]]


def _compute_cross_products(scores: np.ndarray) -> np.ndarray:
    """Return scores @ scores.T in float64, converting one chunk at a time."""
    chunks = np.array_split(scores, scores.shape[1] // _ACTIONS_PER_CHUNK + 1, axis=1)
    converted = (chunk.astype(np.float64) for chunk in chunks)
    return np.sum([chunk @ chunk.T for chunk in converted], axis=0)
