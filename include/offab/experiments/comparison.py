"""The difference in a ratio metric between two groups: stratified by period, adjusted by CUPED.

Variances come from the delta method, clustered by user across periods and groups.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from offab.experiments.periods import compute_harmonic_mean
from offab.stats.mergeable import Mergeable

# The 5% level is spent in two parts, as in the Haybittle-Peto rule. The union bound holds for any
# dependence between the analyses. That matters here: users return, so the daily estimates lack the
# independent increments that other group sequential boundaries assume.
FINAL_ALPHA = 0.04
INTERIM_ALPHA = 0.01  # divided equally among the analyses before the final one
MIN_USERS_PER_GROUP = 30  # for a confidence interval
_MIN_COVARIATE_USERS = 15  # in each group, with a nonzero covariate; fewer would overfit
_ROUNDING_TOLERANCE = 1e-12  # of a variance, relative to the terms that cancel in it

# A user's terms in one period and group. USERS and HAS_COVARIATE are indicators.
TERM_COUNT = 6
USERS, NUMERATOR, DENOMINATOR, PRE_NUMERATOR, PRE_DENOMINATOR, HAS_COVARIATE = range(TERM_COUNT)


@dataclass(frozen=True)
class ComparisonSums(Mergeable):
    """Sufficient statistics of one metric in one test. `+` merges disjoint sets of users."""

    totals: np.ndarray  # (periods, 2, TERM_COUNT): of the arm and of the control
    products: np.ndarray  # (totals.size, totals.size): users' outer products, summed

    @classmethod
    def from_user_terms(cls, terms: np.ndarray) -> ComparisonSums:
        """`terms` has shape (periods, 2, TERM_COUNT, users), and is 0 outside a user's group."""
        flat_terms = terms.reshape(len(terms) * 2 * TERM_COUNT, -1)
        return cls(terms.sum(axis=-1), flat_terms @ flat_terms.T)


@dataclass(frozen=True)
class Comparison:
    """The arm's value minus the control's."""

    uplift: float
    control: float
    variance: float  # of `uplift`, from each group's own variance
    unadjusted_variance: float  # the same without CUPED
    # At least `variance`. A small group with few responses underestimates its own variance. The
    # pooled variance doesn't, and the two agree for groups of equal size.
    interval_variance: float

    @property
    def variance_reduction(self) -> float:
        """The share of the variance that CUPED removed."""
        if not self.unadjusted_variance:
            return 0
        return max(1 - self.variance / self.unadjusted_variance, 0)

    def compute_margin_of_error(self, alpha: float, min_user_count: int) -> float | None:
        """Return the half-width of the two-sided t interval, given the smaller group's size.

        Returns None for too few users, or for a variance of 0: a lack of responses is no evidence
        that the groups are equal.
        """
        if min_user_count < MIN_USERS_PER_GROUP or not self.interval_variance:
            return None
        quantile = float(special.stdtrit(min_user_count - 1, 1 - alpha / 2))
        return quantile * self.interval_variance**0.5


def get_analysis_alpha(is_final: bool, max_days: int) -> float:
    """Return the significance level of one day's analysis, in a test of at most `max_days`."""
    return FINAL_ALPHA if is_final else INTERIM_ALPHA / max(max_days - 1, 1)


def compare_groups(
    sums: ComparisonSums, active_shares: np.ndarray | None = None
) -> Comparison | None:
    """Return the mean of the periods' differences, weighted by the sizes of their groups.

    Returns None if no period has two users and a nonzero denominator in both groups.

    Args:
        active_shares: For a total per user, the share of the test's users who visit in each
            period. The result is then scaled from one period to the total over all of them.
    """
    period_count = len(sums.totals)
    blocks = sums.products.reshape(*sums.totals.shape, *sums.totals.shape)
    weights, uplifts, controls = np.zeros((3, period_count))
    gradients = np.zeros((3, *sums.totals.shape))  # for the three variances of `Comparison`
    for index, totals in enumerate(sums.totals):
        if totals[:, USERS].min() >= 2 and totals[:, DENOMINATOR].all():
            products = np.array([blocks[index, group, :, index, group] for group in range(2)])
            uplifts[index], gradients[:, index] = _compare_period(totals, products)
            controls[index] = totals[1, NUMERATOR] / totals[1, DENOMINATOR]
            weights[index] = compute_harmonic_mean(*np.abs(totals[:, DENOMINATOR]))
    if not weights.any():
        return None
    weights /= weights.sum()
    if active_shares is not None and weights @ controls:
        weights *= (active_shares @ controls) / (weights @ controls)
    gradients *= weights[:, None, None]
    variances = (_compute_variance(gradient.ravel(), sums.products) for gradient in gradients)
    return Comparison(float(weights @ uplifts), float(weights @ controls), *variances)


def _compare_period(totals: np.ndarray, products: np.ndarray) -> tuple[float, np.ndarray]:
    """Return one period's difference, and its gradients in `totals` for the three variances.

    The first axis of both arguments is (arm, control).
    """
    pooled_totals, pooled_products = totals.sum(axis=0), products.sum(axis=0)
    values, unadjusted_gradients = _linearize_ratio(totals, NUMERATOR)
    gradients, pooled_gradient = unadjusted_gradients, _linearize_ratio(pooled_totals, NUMERATOR)[1]
    if totals[:, HAS_COVARIATE].min() >= _MIN_COVARIATE_USERS and totals[:, PRE_DENOMINATOR].all():
        covariate_gradient = _linearize_ratio(pooled_totals, PRE_NUMERATOR)[1]
        if covariate_variance := _compute_variance(covariate_gradient, pooled_products):
            slope = pooled_gradient @ pooled_products @ covariate_gradient / covariate_variance
            covariates, covariate_gradients = _linearize_ratio(totals, PRE_NUMERATOR)
            values = values - slope * covariates
            gradients = gradients - slope * covariate_gradients
            pooled_gradient = pooled_gradient - slope * covariate_gradient
    variance = sum(map(_compute_variance, gradients, products, strict=True))
    pooled_variance = _compute_variance(pooled_gradient, pooled_products) * (
        pooled_totals[USERS] * (1 / totals[:, USERS]).sum()
    )
    inflation = max(pooled_variance / variance, 1) ** 0.5 if variance else 1
    all_gradients = np.array([gradients, unadjusted_gradients, gradients * inflation])
    return values[0] - values[1], all_gradients * [[1], [-1]]


def _linearize_ratio(totals: np.ndarray, numerator: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ratio of a term to the next one, and its gradient with Bessel's correction."""
    denominators, user_counts = totals[..., numerator + 1], totals[..., USERS]
    ratios, gradients = totals[..., numerator] / denominators, np.zeros(totals.shape)
    gradients[..., numerator] = np.sqrt(user_counts / (user_counts - 1)) / denominators
    gradients[..., numerator + 1] = -ratios * gradients[..., numerator]
    return ratios, gradients


def _compute_variance(gradient: np.ndarray, products: np.ndarray) -> float:
    """Return exactly 0 for a constant metric, whose terms cancel up to rounding."""
    variance = float(gradient @ products @ gradient)
    return variance if variance > _ROUNDING_TOLERANCE * gradient**2 @ products.diagonal() else 0
