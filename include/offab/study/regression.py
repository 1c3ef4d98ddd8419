"""One KPI regressed on one offline metric, over the groups of an online test.

Wilm and Normann (RecSys 2025) use a logistic regression and its Wald test. That test counts every
impression as evidence, so it is right only if the groups differ in nothing but the metric. Here
it is one of several fits, and the p-values and the interval are the most conservative of them.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM, GLMResults
from statsmodels.regression.linear_model import WLS

Floats = NDArray[np.float64]

ALPHA = 0.05
# With few groups and skewed differences between them, a 5% t test has a type I error rate of about
# 6%. Verdicts and intervals use this lower level, so that the actual rate stays within ALPHA.
NOMINAL_ALPHA = 0.04


@dataclass(frozen=True)
class Outcomes:
    """One KPI's totals, of shape (group_count,): a binomial rate, or a Poisson count per trial."""

    successes: Floats
    trials: Floats
    is_count: bool = False
    # If the groups' errors are correlated: the eigenvectors (as columns) and the eigenvalues of the
    # sampling covariance of their log rates.
    covariance_eigenpairs: tuple[Floats, Floats] | None = None

    @property
    def rates(self) -> Floats:
        return self.successes / self.trials

    @property
    def pooled_rate(self) -> float:
        return float(self.successes.sum() / self.trials.sum())

    @property
    def variance_factor(self) -> float:
        """The variance of one trial divided by its mean: 1 - p for a rate, and 1 for a count."""
        return 1.0 if self.is_count else 1 - self.pooled_rate

    @property
    def family(self) -> families.Family:
        return families.Poisson() if self.is_count else families.Binomial()

    def compute_linked_rates(self) -> tuple[Floats, Floats]:
        """Return each group's log odds (log rate for a count), and its sampling variance."""
        # A pseudocount of half an event at the pooled rate keeps an empty group's value finite
        # without biasing the slope.
        pseudo_trials = 0.5 / min(self.pooled_rate, self.variance_factor)
        rates = (self.successes + pseudo_trials * self.pooled_rate) / (self.trials + pseudo_trials)
        return self.family.link(rates), 1 / (self.trials * self.pooled_rate * self.variance_factor)


@dataclass(frozen=True)
class SlopeEstimate:
    slope: float
    standard_error: float
    degrees_of_freedom: float

    def compute_p_value(self, sign: int) -> float:
        """Return the one-sided p-value for the alternative that the slope has this `sign`."""
        statistic = self.slope / max(self.standard_error, 1e-9)  # the error of an exact fit is 0
        return float(special.stdtr(self.degrees_of_freedom, -sign * statistic))

    def compute_margin(self, alpha: float) -> float:
        """Return the distance to the one-sided confidence bound at level 1 - `alpha`."""
        return self.standard_error * float(special.stdtrit(self.degrees_of_freedom, 1 - alpha))


@dataclass(frozen=True)
class RegressionResult:
    """Slopes are per unit of the metric, in log odds for a rate and in logs for a count."""

    intercept: float
    slope: float
    slope_low: float
    slope_high: float
    wald_p: float
    p_positive: float  # one-sided, with the group as the unit
    p_negative: float
    dispersion: float  # Pearson's chi-squared per degree of freedom; 1 without overdispersion


def fit_regression(
    metric: Floats, outcomes: Outcomes, positive_alpha_share: float = 0.5
) -> RegressionResult | None:
    """Regress `outcomes` on `metric`, of shape (group_count,).

    Return None if no finite slope exists, as under complete separation. `positive_alpha_share` is
    the share of alpha spent on testing for a positive slope, and thus on the lower bound.
    """
    if _is_separated(metric, outcomes):
        return None
    mean, scale = float(metric.mean()), float(metric.std())
    design_matrix = np.column_stack([np.ones_like(metric), (metric - mean) / scale])
    if (event_fit := _fit_event_level_glm(design_matrix, outcomes)) is None:
        return None
    wald_fit = SlopeEstimate(float(event_fit.params[1]), float(event_fit.bse[1]), np.inf)
    fits = [wald_fit, *_iter_group_level_fits(design_matrix, outcomes)]
    return RegressionResult(
        intercept=float(event_fit.params[0]) - wald_fit.slope * mean / scale,
        slope=wald_fit.slope / scale,
        slope_low=min(
            fit.slope - fit.compute_margin(NOMINAL_ALPHA * positive_alpha_share) for fit in fits
        )
        / scale,
        slope_high=max(
            fit.slope + fit.compute_margin(NOMINAL_ALPHA * (1 - positive_alpha_share))
            for fit in fits
        )
        / scale,
        wald_p=float(event_fit.pvalues[1]),
        p_positive=max(fit.compute_p_value(+1) for fit in fits),
        p_negative=max(fit.compute_p_value(-1) for fit in fits),
        dispersion=float(event_fit.pearson_chi2 / event_fit.df_resid),
    )


def _fit_event_level_glm(design_matrix: Floats, outcomes: Outcomes) -> GLMResults | None:
    model = GLM(outcomes.rates, design_matrix, outcomes.family, var_weights=outcomes.trials)
    with warnings.catch_warnings():
        # statsmodels warns of separation at any exact fit, so convergence is checked instead.
        warnings.simplefilter("ignore")
        try:
            fit = model.fit(tol_criterion="params", rtol=1e-8)
        except ValueError:  # divergence, on rates that are orders of magnitude off any line
            return None
        return fit if fit.converged and np.isfinite([*fit.bse, fit.pearson_chi2]).all() else None


def _iter_group_level_fits(design_matrix: Floats, outcomes: Outcomes) -> Iterator[SlopeEstimate]:
    """Yield a weighted least squares fit for each plausible between-group variance.

    With the true variance in the weights, the t test on group_count - 2 degrees of freedom is
    exact. A plug-in estimate from a few groups of unequal size rejects too often. The variance
    therefore runs from 0 to its upper 95% bound, or until the weights are within 5% of each other.
    """
    values, sampling_variances = outcomes.compute_linked_rates()
    if outcomes.covariance_eigenpairs:
        eigenvectors, variances = outcomes.covariance_eigenpairs
        values, design_matrix, sampling_variances = (
            eigenvectors.T @ values,
            eigenvectors.T @ design_matrix,
            variances / outcomes.variance_factor,
        )
    degrees_of_freedom = len(values) - 2
    between_variance, min_deviance = 0.0, np.inf
    while True:
        variances = sampling_variances + between_variance
        fit = WLS(values, design_matrix, weights=1 / variances).fit()
        yield SlopeEstimate(float(fit.params[1]), float(fit.bse[1]), degrees_of_freedom)
        # -2 log of the restricted likelihood of this variance.
        deviance = (
            fit.ssr + np.log(variances).sum() - np.linalg.slogdet(fit.normalized_cov_params)[1]
        )
        min_deviance = min(min_deviance, deviance)
        if (
            deviance - min_deviance > special.chdtri(1, ALPHA)
            or variances.max() < 1.05 * variances.min()
        ):
            return
        between_variance = max(4 * between_variance, sampling_variances.min())


def _is_separated(metric: Floats, outcomes: Outcomes) -> bool:
    succeeded = metric[outcomes.successes > 0]
    failed = metric if outcomes.is_count else metric[outcomes.successes < outcomes.trials]
    if not (succeeded.size and failed.size):
        return True
    return bool(failed.max() <= succeeded.min() or succeeded.max() <= failed.min())
