"""Detects a candidate whose scores depend on the log's own responses.

A model without leakage may give high scores to the items that got a response, but it can't know
which items the logging policy drew. Its mean score over the logged rows therefore equals the
expectation under the logging policy. A model trained on the responses has another mean, as it
changes the scores of the drawn items with a response, or of those without one.
"""

import numpy as np

from offab.reward.features import Features, TrainingSample
from offab.stats.clustered import ROWS, ClusteredSums, Term
from offab.stats.intervals import UpliftEstimate

_EXCESS_SCORE = Term("excess score")


def is_leaking(
    sample: TrainingSample,
    candidate: str,
    logging_policies: list[str],
    has_response: np.ndarray,
    is_evaluated: np.ndarray,
) -> bool:
    """Return whether the scores depend on the response, in a way that also moves their mean.

    An undeclared filter can move the mean too, but doesn't depend on the responses. `has_response`
    and `is_evaluated` are masks of the sample's rows.
    """
    weight = sample.sample_weight * is_evaluated
    response_rate = weight[has_response].sum() / (weight.sum() or 1)
    if not (response_rate > 0 and weight.any(where=~has_response)):
        return False
    excess = _compute_excess_score(sample.features, candidate)
    # The logging policy's own excess score is noise or a temperature error, so it is regressed out.
    for name in logging_policies:
        covariate = _compute_excess_score(sample.features, name)
        weighted_covariate = weight * covariate
        slope = weighted_covariate @ excess / (weighted_covariate @ covariate or 1)
        excess = excess - covariate * slope
    total_weight, weighted_excess = weight.sum(), weight * excess
    with_response = weighted_excess[has_response].sum()
    without_response = weighted_excess.sum() - with_response
    gap = (with_response / response_rate - without_response / (1 - response_rate)) / total_weight
    if not abs(gap) > np.sqrt(weighted_excess @ excess / total_weight) / 2:
        return False
    by_user = np.stack([np.bincount(sample.user, column) for column in (weight, weighted_excess)])
    sums = ClusteredSums.from_user_sums((ROWS, _EXCESS_SCORE), by_user)
    mean = UpliftEstimate.from_linearized(
        sums.compute_mean(_EXCESS_SCORE), sums.effective_user_count
    )
    # A leak in the rows with a response moves the mean by gap * response_rate, and one in the other
    # rows by -gap * (1 - response_rate). Half of the smaller magnitude is required.
    return bool(
        abs(mean.value / gap) > min(response_rate, 1 - response_rate) / 2 and mean.is_significant()
    )


def _compute_excess_score(features: Features, policy: str) -> np.ndarray:
    """Return each logged item's score, less its context's expectation under the logging policy."""
    index = features.policies.index(policy)
    return features.scores[index] - features.summaries[index, -1].take(features.context)
