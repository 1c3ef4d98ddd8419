"""The statistics of the track record: agreement of offline values with online results."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from offab.results import Record
from offab.sessions.front import MetricEstimate

ALPHA = 0.05
MIN_TESTS = 4  # the minimum for a correlation's confidence interval
UNKNOWN = MetricEstimate(value=None)


class Score(Record):
    """One offline predictor against the online outcomes, with 95% intervals.

    A winner's online interval excludes 0 in the goal's direction, and it broke no guardrail.
    """

    tests: int
    correlation: MetricEstimate  # Pearson's, of the offline with the online improvement
    precision: MetricEstimate  # the share of winners among those predicted better
    false_negative_rate: MetricEstimate  # the share of winners not predicted better
    trusted: bool

    @property
    def sort_key(self) -> tuple[bool, float]:
        """Trusted first, and then by the correlation's lower bound."""
        return not self.trusted, 1 if self.correlation.low is None else -self.correlation.low


@dataclass(frozen=True)
class Correlation:
    """Pearson's correlation, with one-sided p-values for a positive association."""

    estimate: MetricEstimate = UNKNOWN
    pearson_p: float = 1.0
    kendall_p: float = 1.0  # one outlier can dominate Pearson's correlation, but not Kendall's


def compute_correlation(offline: NDArray, online: NDArray) -> Correlation:
    """Correlate two arrays of shape (tests,). Unknown for few tests or a constant array."""
    if len(online) < MIN_TESTS or _is_constant(offline) or _is_constant(online):
        return Correlation()
    pearson = stats.pearsonr(offline, online)
    low, high = pearson.confidence_interval(1 - ALPHA)
    return Correlation(
        MetricEstimate(value=pearson.statistic, low=low, high=high),
        float(pearson.pvalue / 2 if pearson.statistic > 0 else 1),
        float(stats.kendalltau(offline, online, alternative="greater").pvalue),
    )


def _is_constant(values: NDArray) -> bool:
    """Equal differences of decimals may differ by rounding errors."""
    return bool(np.ptp(values) <= 1e-12 * np.abs(values).max())


def estimate_proportion(flags: NDArray[np.bool_]) -> MetricEstimate:
    """Return the share of true `flags`, with Wilson's interval."""
    if not flags.size:
        return UNKNOWN
    low, high = stats.binomtest(int(flags.sum()), flags.size).proportion_ci(1 - ALPHA, "wilson")
    return MetricEstimate(value=flags.mean(), low=low, high=high)
