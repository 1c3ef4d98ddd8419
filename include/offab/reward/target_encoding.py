"""Target encoding: a categorical feature, such as the item, as one number."""

from dataclasses import dataclass

import numpy as np

from offab.kernels import hashing

_INNER_FOLD_COUNT = 5


@dataclass(frozen=True)
class TargetEncoder:
    """Each category's mean residual, shrunk towards 0 by empirical Bayes.

    scikit-learn's TargetEncoder shrinks by each category's own variance, so it doesn't shrink a
    category with no clicks, however few its rows. With rare clicks that is most categories.
    """

    categories: np.ndarray  # codes, ascending
    effects: np.ndarray

    @classmethod
    def fit(
        cls, codes: np.ndarray, residual: np.ndarray, user: np.ndarray
    ) -> tuple[TargetEncoder, np.ndarray]:
        """Return the encoder, and each training row's encoding from the other folds of users."""
        categories, category = np.unique(codes, return_inverse=True)
        cell = category * _INNER_FOLD_COUNT + user % _INNER_FOLD_COUNT
        fold_counts, fold_sums = (
            np.bincount(cell, weights, len(categories) * _INNER_FOLD_COUNT).reshape(
                -1, _INNER_FOLD_COUNT
            )
            for weights in (None, residual)
        )
        counts, sums = fold_counts.sum(axis=1, keepdims=True), fold_sums.sum(axis=1, keepdims=True)
        variance = residual.var()
        between_variance = ((sums**2 / counts).sum() - len(categories) * variance) / len(codes)
        pseudo_count = variance / between_variance if between_variance > 0 else np.inf
        out_of_fold = (sums - fold_sums) / (counts - fold_counts + pseudo_count + 1)
        effects = (sums / (counts + pseudo_count + 1)).ravel()
        return cls(categories, effects), out_of_fold.ravel()[cell]

    def transform(self, codes: np.ndarray) -> np.ndarray:
        """Return each code's effect; 0 for a category that wasn't in the training rows."""
        return lookup_values(codes, self.categories, self.effects, default=0)


def lookup_values(
    codes: np.ndarray, sorted_keys: np.ndarray, values: np.ndarray, default: float
) -> np.ndarray:
    """Return the value of each of `codes`, or `default`. Each distinct code is searched once."""
    inverse, first_indices = hashing.factorize(codes)
    indices = hashing.search_sorted_exact(codes[first_indices], sorted_keys)
    return np.where(indices >= 0, values[indices], default)[inverse]
