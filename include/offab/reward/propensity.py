"""Learned propensities of an unknown logging policy. Only the standard estimators use them."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from offab.reward.features import FOLD_COUNT, Features
from offab.reward.model import suppress_fit_warnings
from offab.reward.target_encoding import lookup_values


@dataclass(frozen=True)
class _FoldModel:
    items: np.ndarray  # codes, ascending
    popularity: np.ndarray  # each item's log odds of being logged rather than a negative sample
    coefficients: np.ndarray  # of the policies' scores, and then of the popularity


@dataclass(frozen=True)
class LoggingPolicyModel:
    """A cross-fitted logistic regression of logged items against random ones of their contexts."""

    folds: list[_FoldModel]

    @classmethod
    def fit(cls, logged: Features, negative_samples: Features) -> LoggingPolicyModel:
        features = Features.concat([logged, negative_samples])
        is_logged, folds = np.arange(len(features)) < len(logged), features.fold[features.context]
        return cls([_fit_fold(features, is_logged, folds != fold) for fold in range(FOLD_COUNT)])

    def predict_scores(self, features: Features) -> np.ndarray:
        """Return each action's out-of-fold logit, for a softmax over its context."""
        scores, folds = np.zeros(len(features)), features.fold[features.context]
        for fold, model in enumerate(self.folds):
            if len(model.items):
                popularity = lookup_values(features.items, model.items, model.popularity, default=0)
                logits = model.coefficients @ np.vstack([features.scores, popularity])
                scores[folds == fold] = logits[folds == fold]
        return scores


def _fit_fold(features: Features, is_logged: np.ndarray, is_training: np.ndarray) -> _FoldModel:
    items, item = np.unique(features.items[is_training], return_inverse=True)
    if not len(items):
        return _FoldModel(items, np.empty(0), np.empty(0))
    target = is_logged[is_training]
    positives, negatives = (np.bincount(item, mask, len(items)) + 1 for mask in (target, ~target))
    # Leave-one-out odds, because a predicted row never contributes to its item's odds.
    popularity = np.log((positives[item] - target) / (negatives[item] - ~target))
    inputs = np.vstack([features.scores[:, is_training], popularity], dtype=np.float32).T
    with suppress_fit_warnings():
        classifier = LogisticRegression(solver="newton-cholesky", tol=1e-3).fit(inputs, target)
    return _FoldModel(items, np.log(positives / negatives), classifier.coef_[0])
