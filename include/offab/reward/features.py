"""The reward model's features for a set of actions. An action is a (context, item) pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offab.config.evaluation import PRODUCTION
from offab.kernels import hashing
from offab.reward.rank_normalization import SUMMARY_COUNT

FOLD_COUNT = 3  # of cross-fitting
# These begin the names of the features that policies with `retrieval` supply. No policy's name can
# have a tab, which isn't printable.
RETRIEVER_PREFIX, RANKER_PREFIX = "\tretriever ", "\tranker "
_LARGE_VALUE_COUNT = 10_000_000


@dataclass(frozen=True)
class Features:
    """The main features are the policies' own scores, which every project has.

    The cached properties are pure functions of the fields, so threads may share an instance.
    """

    policies: list[str]
    scores: np.ndarray  # (policies, actions): rank-normalized, less the context's mean
    summaries: np.ndarray  # (policies, SUMMARY_COUNT, contexts): see `RankNormalizer`
    context: np.ndarray  # (actions,): the context's index
    fold: np.ndarray  # (contexts,): the cross-fitting fold of the context's user
    items: np.ndarray  # (actions,): the item's code
    log_rank: np.ndarray  # (actions,): see `compute_log_ranks`
    # From the `reward_model` settings, each (actions,). Floats are numeric, integers categorical.
    custom_features: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.items)

    @property
    def is_large(self) -> bool:
        """Whether training on these takes hundreds of megabytes for each fold."""
        return self.scores.size + len(self) * len(self.custom_features) >= _LARGE_VALUE_COUNT

    @cached_property
    def mean_score(self) -> np.ndarray:
        """Each action's mean score over the policies."""
        policy_count = len(self.policies)
        return np.full(policy_count, 1 / max(policy_count, 1), np.float32) @ self.scores

    @cached_property
    def logging_score(self) -> np.ndarray:
        """Each action's score under the logging policy; 0 if its scores aren't known."""
        return self.scores[self._is_logging].sum(axis=0)

    @cached_property
    def candidate_score(self) -> np.ndarray:
        """Each action's mean score over the other policies; 0 if there are none."""
        total = self.mean_score * np.float32(len(self.policies)) - self.logging_score
        return total / np.float32(max(self._is_logging.count(False), 1))

    @property
    def _is_logging(self) -> list[bool]:
        return [name.split("/")[0] == PRODUCTION for name in self.policies]

    @cached_property
    def spread(self) -> np.ndarray:
        """Each context's standard deviation of scores, averaged over the policies."""
        return self.summaries[:, 1].sum(axis=0) / max(len(self.policies), 1)

    @property
    def flat_summaries(self) -> np.ndarray:
        """`summaries` with shape (policies * SUMMARY_COUNT, contexts)."""
        return self.summaries.reshape(SUMMARY_COUNT * len(self.policies), len(self.fold))

    def select_policies(self, names: Sequence[str]) -> Features:
        if list(names) == self.policies:
            return self
        indices = [self.policies.index(name) for name in names]
        scores, summaries = self.scores[indices], self.summaries[indices]
        return replace(self, policies=list(names), scores=scores, summaries=summaries)

    def select_actions(self, indices: np.ndarray) -> Features:
        return replace(
            self,
            scores=self.scores.take(indices, axis=1),
            context=self.context[indices],
            items=self.items[indices],
            log_rank=self.log_rank[indices],
            custom_features={
                name: column[indices] for name, column in self.custom_features.items()
            },
        )

    @classmethod
    def concat(cls, parts: Sequence[Features]) -> Features:
        """Concatenate the actions and contexts of `parts`, which must have the same policies."""
        context_offsets = np.cumsum([0, *(len(part.fold) for part in parts[:-1])])
        contexts = [
            part.context + start for part, start in zip(parts, context_offsets, strict=True)
        ]
        return cls(
            parts[0].policies,
            np.concatenate([part.scores for part in parts], axis=1),
            np.concatenate([part.summaries for part in parts], axis=2),
            np.concatenate(contexts),
            np.concatenate([part.fold for part in parts]),
            np.concatenate([part.items for part in parts]),
            np.concatenate([part.log_rank for part in parts]),
            {
                name: np.concatenate([part.custom_features[name] for part in parts])
                for name in parts[0].custom_features
            },
        )


@dataclass(frozen=True)
class TrainingSample:
    """The logged rows that the reward model is fitted on. `features` has one action for each."""

    features: Features
    position: np.ndarray  # (rows,): the position's index, from 0
    user: np.ndarray  # (rows,): the user's index, from 0
    sample_weight: np.ndarray  # (rows,)
    row_shares: np.ndarray  # (positions,): each position's share of the whole log
    # Whether a logged item's score can differ from the mean of its context's shown items. If not,
    # as with one position, that summary is collinear with the score and is left out.
    has_lists: bool
    covariance: np.ndarray  # of the leading policies' scores, over whole pools
    offset: np.ndarray | None = None  # (rows,): a known factor on the response; see offsets.py

    def compute_row_factors(self, examination: np.ndarray) -> np.ndarray:
        """Return each row's expected response over its relevance."""
        factors = examination[self.position]
        return factors if self.offset is None else factors * self.offset

    @property
    def fold(self) -> np.ndarray:
        """Each row's cross-fitting fold."""
        return self.features.fold[self.features.context]

    @property
    def effective_item_count(self) -> float:
        """Kish's effective number of items, by their shares of the rows."""
        weights = np.bincount(hashing.factorize(self.features.items)[0], self.sample_weight)
        return float(weights.sum() ** 2 / (weights @ weights))

    def select_covariance(self, names: Sequence[str]) -> np.ndarray:
        indices = [self.features.policies.index(name) for name in names]
        return self.covariance[np.ix_(indices, indices)]

    def select_policies(self, names: Sequence[str]) -> TrainingSample:
        covariance = self.select_covariance(names)
        return replace(self, features=self.features.select_policies(names), covariance=covariance)
