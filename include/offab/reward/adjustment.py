"""A per-candidate correction to the reward model, for scores that the shared model doesn't use.

Scores that may have been trained on the log's responses would bias the other candidates' estimates
if the shared model used them. Without them, the model can't capture what the candidate predicts
better than the logging policy.
"""

from dataclasses import dataclass, replace

import numpy as np

from offab.reward.features import Features
from offab.reward.poisson import make_poisson_regressor

_MIN_RELATIVE_RELEVANCE = 1e-3


@dataclass(frozen=True)
class CandidateAdjustment:
    """A log-linear factor on the shared model's relevance, too small to need cross-fitting."""

    coefficients: np.ndarray
    intercept: float
    mean: float  # of the relevance above `floor`
    floor: float  # `RewardModel.floor`
    has_lists: bool  # `TrainingSample.has_lists`

    @classmethod
    def fit(
        cls,
        features: Features,
        relevance: np.ndarray,
        examination: np.ndarray,
        response: np.ndarray,
        sample_weight: np.ndarray,
        floor: float,
        has_lists: bool,
    ) -> CandidateAdjustment | None:
        """Return the fitted adjustment; None if no row with a positive weight has a response.

        `features` holds only the candidate's scores. The arrays have one value for each row, and
        `relevance` is the shared model's.
        """
        target = np.maximum(response - floor, 0)
        if not sample_weight @ target:
            return None
        if not (mean := float(np.average(relevance - floor, weights=sample_weight))):
            return None
        unfitted = cls(np.empty(0), 0, mean, floor, has_lists)
        offset = unfitted._normalize(relevance) * examination
        regressor = make_poisson_regressor(target / mean, sample_weight)
        inputs = unfitted._build_inputs(features, relevance).T
        regressor.fit(inputs, target / mean / offset, sample_weight * offset)
        intercept = float(regressor.intercept_)
        return replace(unfitted, coefficients=regressor.coef_, intercept=intercept)

    def __call__(self, features: Features, relevance: np.ndarray) -> np.ndarray:
        """Return the adjusted `relevance`. `features` holds only the candidate's scores."""
        factor = np.exp(
            self.coefficients @ self._build_inputs(features, relevance) + self.intercept
        )
        return ((relevance - self.floor) * factor + self.floor).astype(np.float32)

    def _normalize(self, relevance: np.ndarray) -> np.ndarray:
        return np.maximum((relevance - self.floor) / self.mean, _MIN_RELATIVE_RELEVANCE)

    def _build_inputs(self, features: Features, relevance: np.ndarray) -> np.ndarray:
        """Return an array of shape (inputs, actions)."""
        summaries = features.flat_summaries[: None if self.has_lists else -1, features.context]
        log_relevance = np.log(self._normalize(relevance))
        return np.vstack([features.scores, log_relevance, summaries], dtype=np.float32)
