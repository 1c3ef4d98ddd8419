"""How a response changes with the user's earlier impressions of the item (docs/method.md).

The repeat count isn't random, so the curve is fitted twice, with opposite biases:

- The *within* fit compares rows whose (user, item) pairs have the same total of impressions. It is
  unbiased by relevance, but biased if a response changes whether the item is shown again.
- The *between* fit conditions only on what precedes the row, and on the predicted relevance. It is
  biased by the relevance that the reward model misses, and much less by such feedback.

The log shows an effect if the within fit is significant and the between fit confirms it. If it
doesn't, the repeats are confounded, and only a decline in the between fit is evidence of an effect.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from offab.propensity.history import RepeatCounts
from offab.results import RepeatStatus
from offab.stats.constants import (
    MIN_REPEAT_EFFECT,
    MIN_RESPONSES,
    MIN_USERS,
    REPEAT_ALPHA,
    REPEAT_KNOTS,
    REPEAT_STEP_EFFECT,
)
from offab.stats.sparse_poisson import CurveEstimate, Regressor, fit_curve, interpolate_knots

_REQUEST_KNOTS = np.r_[0, 2 ** np.arange(16)]  # REPEAT_KNOTS is a prefix, so the two are collinear
_TOTAL_BIN_EDGES = np.unique(np.geomspace(1, 2**14, 70).round())  # exact up to 10
_PROPENSITY_BIN_EDGES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.95)
_RELEVANCE_BIN_COUNT = 10
_MAX_DAY_BINS = 60
_MIN_RELATIVE_RELEVANCE = 1e-3


@dataclass(frozen=True)
class RepeatCurve:
    """The factor on one response, by repeat count from 0. The last applies to larger counts too."""

    factors: np.ndarray  # their mean over the log's rows is 1
    log_covariance: np.ndarray  # (counts, counts): of log(factors / factors[0])
    row_shares: np.ndarray  # by count: its share of the log's rows
    # The lowest and highest mean factor of a policy that never repeats, always does, or is logged.
    mean_factor_range: tuple[float, float]

    def clip_counts(self, repeat_counts: np.ndarray) -> np.ndarray:
        """Return each count's index in `factors`."""
        return np.minimum(repeat_counts, len(self.factors) - 1)

    def get_factors(self, repeat_counts: np.ndarray) -> np.ndarray:
        return self.factors[self.clip_counts(repeat_counts)]


@dataclass(frozen=True)
class RepeatTest:
    """Every response has a curve or none has, so that a ratio's two parts are corrected alike."""

    status: RepeatStatus
    curves: dict[str, RepeatCurve] = field(default_factory=dict)  # by response


@dataclass(frozen=True)
class RepeatSample:
    """The rows that the curves are fitted on. Each array has one value for each row."""

    counts: RepeatCounts
    user: np.ndarray  # the user's index, from 0
    position: np.ndarray
    day_codes: np.ndarray
    arm_indices: np.ndarray
    # The declared probability that the logging policy shows the row's item at any position.
    inclusion_probabilities: np.ndarray | None


def fit_repeat_curves(
    sample: RepeatSample,
    responses: Mapping[str, np.ndarray],
    predict_relevance: Callable[[str], np.ndarray],
) -> RepeatTest:
    """Test the responses for an effect of repeats, and return their curves if any shows one.

    Args:
        responses: By name, each row's value. Negative ones count as 0.
        predict_relevance: Returns the reward model's prediction of a response on each row. It is
            called only if a within fit is significant.
    """
    is_repeat = sample.counts.earlier_impressions > 0
    targets = {name: values.clip(0) for name, values in responses.items() if values.max() > 0}
    tested = [
        name
        for name, target in targets.items()
        if np.count_nonzero(target[is_repeat]) >= MIN_RESPONSES
    ]
    user_count = int(np.count_nonzero(np.bincount(sample.user, is_repeat)))
    if not tested or user_count < MIN_USERS:
        return RepeatTest("untested")
    fitter = _CurveFitter(sample)
    within = {name: fitter.fit_within(target) for name, target in targets.items()}
    alpha = REPEAT_ALPHA / len(tested)  # Bonferroni's correction

    def is_significant(estimate: CurveEstimate) -> bool:
        return fitter.compute_p_value(estimate, user_count) < alpha

    if not (significant := [name for name in tested if is_significant(within[name])]):
        is_informative = any(_is_informative(within[name]) for name in tested)
        return RepeatTest("not_found" if is_informative else "untested")
    between = {
        name: fitter.fit_between(target, predict_relevance(name))
        for name, target in targets.items()
    }
    if any(fitter.is_confirmed(within[name], between[name]) for name in significant):
        curves = {name: fitter.build_curve(within[name], between[name]) for name in targets}
        return RepeatTest("found", curves)
    fits = [between[name] for name in significant]
    if not any(is_significant(fit) and fitter.is_declining(fit) for fit in fits):
        return RepeatTest("confounded")
    # Dropping clicked items leaves less relevant ones, which may explain the whole decline.
    curves = {
        name: fitter.build_curve(*(fit._replace(values=fit.values * x) for x in (0, 2)))
        for name, fit in between.items()
    }
    return RepeatTest("confounded", curves)


def _is_informative(estimate: CurveEstimate) -> bool:
    """Return whether the rows at least halve the prior error of the first repeat's effect."""
    return bool(estimate.covariance[0, 0] < (REPEAT_STEP_EFFECT / 2) ** 2)


def _trim_knots(knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the knots up to the first that is at least the largest value; at least two."""
    return knots[: max(knots.searchsorted(values.max()), 1) + 1]


class _CurveFitter:
    def __init__(self, sample: RepeatSample) -> None:
        self._sample, counts = sample, sample.counts
        knots = _trim_knots(np.array(REPEAT_KNOTS), counts.earlier_impressions)
        repeat_counts = np.minimum(counts.earlier_impressions, knots[-1])
        self._curve = Regressor(repeat_counts, knots)
        self._basis = interpolate_knots(np.arange(knots[-1] + 1), knots)[:, 1:]
        self._row_shares = np.bincount(repeat_counts, minlength=len(self._basis)) / len(sample.user)
        days = sample.day_codes - sample.day_codes.min()
        requests = counts.earlier_requests
        # A response that changes with the day, or over a user's requests whatever they show, isn't
        # an effect of repeats.
        self._controls = [
            Regressor(days // (days.max() // _MAX_DAY_BINS + 1)),
            Regressor(requests, _trim_knots(_REQUEST_KNOTS, requests)),
            Regressor(sample.position),
            Regressor(sample.arm_indices),
        ]

    def fit_within(self, target: np.ndarray) -> CurveEstimate:
        counts = self._sample.counts
        totals = counts.total_impressions, counts.total_requests
        strata = [Regressor(_TOTAL_BIN_EDGES.searchsorted(values)) for values in totals]
        return self._fit_curve(target, np.ones(len(target)), strata)

    def fit_between(self, target: np.ndarray, relevance: np.ndarray) -> CurveEstimate:
        relevance = np.maximum(relevance, _MIN_RELATIVE_RELEVANCE * target.mean(), dtype=np.float64)
        edges = np.quantile(relevance, np.linspace(0, 1, _RELEVANCE_BIN_COUNT + 1)[1:-1])
        strata = [Regressor(edges.searchsorted(relevance))]
        if (probabilities := self._sample.inclusion_probabilities) is not None:
            strata.append(Regressor(np.searchsorted(_PROPENSITY_BIN_EDGES, probabilities)))
        return self._fit_curve(target, relevance, strata)

    def compute_p_value(self, estimate: CurveEstimate, user_count: int) -> float:
        """Combine Wald tests of a constant curve against a trend, a step, and any other shape."""
        assert self._curve.knots is not None
        values, precision = estimate.values, np.linalg.inv(estimate.covariance)
        shapes = self._curve.knots[1:], np.ones(len(values))
        statistics = [(x @ precision @ values) ** 2 / (x @ precision @ x) for x in shapes]
        statistics.append(values @ precision @ values / len(values))
        p_values = special.fdtrc([1, 1, len(values)], user_count - 1, statistics)
        return len(p_values) * float(p_values.min())

    def is_confirmed(self, within: CurveEstimate, between: CurveEstimate) -> bool:
        """Return whether the fits' mean is larger than both their difference and the tolerance.

        For two curves of one shape, that requires the same sign and a ratio below 3.
        """
        effect = self._compute_deviation((within.values + between.values) / 2)
        disagreement = self._compute_deviation(within.values - between.values)
        return effect > max(disagreement, MIN_REPEAT_EFFECT)

    def is_declining(self, estimate: CurveEstimate) -> bool:
        """Return whether the mean log factor over the rows is below the first impression's."""
        return bool(self._row_shares @ self._basis @ estimate.values < -MIN_REPEAT_EFFECT)

    def build_curve(self, first: CurveEstimate, second: CurveEstimate) -> RepeatCurve:
        """Return two fits' mean. Its distance to either one counts as a standard deviation."""
        half_difference = (first.values - second.values) / 2
        covariance = (first.covariance + second.covariance) / 2
        covariance += np.outer(half_difference, half_difference)
        factors = np.exp(self._basis @ (second.values + half_difference))
        factors /= factors @ self._row_shares
        max_counts = np.minimum(self._sample.counts.earlier_requests, len(factors) - 1)
        means = float(factors[0]), float(factors[max_counts].mean()), 1.0
        log_covariance = self._basis @ covariance @ self._basis.T
        return RepeatCurve(factors, log_covariance, self._row_shares, (min(means), max(means)))

    def _fit_curve(
        self, target: np.ndarray, offset: np.ndarray, strata: list[Regressor]
    ) -> CurveEstimate:
        offset, controls = offset * target.sum() / offset.sum(), self._controls + strata
        user = self._sample.user
        return fit_curve(self._curve, controls, target, offset, user, REPEAT_STEP_EFFECT)

    def _compute_deviation(self, knot_values: np.ndarray) -> float:
        """Return the standard deviation of a log curve over the rows."""
        values = self._basis @ knot_values
        return float(np.sqrt(self._row_shares @ (values - self._row_shares @ values) ** 2))
