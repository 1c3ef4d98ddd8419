"""Extrapolation of the log's user count and goal variance to a test of any duration."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offab.experiments.capping import TotalsHistogram, compute_cap_weights

Floats = float | np.ndarray

# The grid over which the parameters of `_compute_new_user_counts` are fitted.
_SCALES = np.geomspace(0.05, 200, 60)
_EXPONENTS = np.r_[0, np.geomspace(0.05, 8, 60)]
_DEFAULT_EXPONENT = 2.0  # for exponentially distributed visit rates; used with two periods or one


@dataclass(frozen=True)
class TrafficModel:
    """A sample of the log's users. Each array has shape (users, periods).

    The `days` argument of each method is the test's duration, or None for a single period.
    """

    numerators: np.ndarray  # of the goal
    denominators: np.ndarray
    visits: np.ndarray  # whether the user has rows in the period
    periods_per_day: int | None = 1  # None: the log has no days, and is a single period
    sampling_rate: float = 1  # the sample's share of all users
    is_per_user: bool = False  # the goal's denominator is the number of users
    variance_factor: float = 1  # the ratio of the whole log's variance to the sample's

    def cap_users(self) -> TrafficModel:
        """Return the model with each user's totals capped, as the analysis of a test caps them."""
        totals = np.array([self.numerators.sum(axis=1), self.denominators.sum(axis=1)])
        caps = TotalsHistogram.from_totals(totals).compute_caps()
        weights = compute_cap_weights(totals, caps)[:, None]
        denominators = self.denominators * (1 if self.is_per_user else weights)
        return replace(self, numerators=self.numerators * weights, denominators=denominators)

    def predict_user_count(self, days: int | None) -> float:
        """Return the number of distinct users in the whole traffic."""
        period_count, logged_period_count = self._count_periods(days), self.visits.shape[1]
        if period_count <= logged_period_count:
            return float(self._cumulative_user_counts[period_count - 1]) / self.sampling_rate
        later_periods = np.arange(logged_period_count, period_count)
        new_user_counts = _compute_new_user_counts(later_periods, *self._new_user_parameters)
        return float(self._cumulative_user_counts[-1] + new_user_counts.sum()) / self.sampling_rate

    def predict_value(self, days: int | None) -> float:
        """Return the goal's value."""
        if self.is_per_user:
            sample_size = self.predict_user_count(days) * self.sampling_rate
            return self._scale_total(self.numerator_total, days) / sample_size
        return self.numerator_total / self.denominator_total

    def predict_variance(self, days: int | None) -> tuple[float, float]:
        """Return the variance of the goal's value over the whole traffic, in two parts.

        The first is transient: noise within periods. The second is persistent: it comes from
        lasting differences between users, and doesn't shrink with the duration.
        """
        period_count, products = self._count_periods(days), self._lagged_products
        lags = np.arange(1, period_count)
        # Beyond the log's length, the autocovariance is assumed to equal that of its longest lags.
        plateau = self._plateau
        cross_products = np.r_[products[1:], np.full(period_count, plateau)][: len(lags)]
        total = period_count * products[0] + 2 * (period_count - lags) @ cross_products
        if self.is_per_user:
            denominator = self.predict_user_count(days) * self.sampling_rate
            total -= denominator * self.predict_value(days) ** 2
        else:
            denominator = self._scale_total(self.denominator_total, days)
        total = max(float(total), 0)
        transient = min(total, period_count * float(products[0] - plateau))
        scale = self.variance_factor * self.sampling_rate / denominator**2
        return transient * scale, (total - transient) * scale

    def predict_explained_share(self, cuped_days: int) -> float:
        """Return the share of the persistent variance that CUPED removes.

        That is the reliability of a user's value over the `cuped_days` before a test, of which
        only as many as the log has are assumed to exist.
        """
        days = min(cuped_days, self.visits.shape[1])
        if not (days and self._plateau and self.periods_per_day == 1):
            return 0
        transient, persistent = self.predict_variance(days)
        # An autocovariance that decays with the lag doesn't reach from those days into the test.
        lasting_share = self._plateau / max(self._lagged_products[1:].mean(), self._plateau)
        return float(lasting_share**2 * persistent / ((transient + persistent) or 1))

    def _count_periods(self, days: int | None) -> int:
        return days * self.periods_per_day if days and self.periods_per_day else 1

    def _scale_total(self, logged_total: float, days: int | None) -> float:
        return logged_total * self._count_periods(days) / self.visits.shape[1]

    @cached_property
    def numerator_total(self) -> float:
        return float(self.numerators.sum())

    @cached_property
    def denominator_total(self) -> float:
        return float(self.denominators.sum())

    @cached_property
    def _lagged_products(self) -> np.ndarray:
        """For each lag, the sum over users of the product of residuals that many periods apart."""
        residuals = self.numerators
        if not self.is_per_user:
            residuals = residuals - self.predict_value(None) * self.denominators
        products = residuals.T @ residuals
        return np.array([np.diagonal(products, lag).mean() for lag in range(len(products))])

    @property
    def _plateau(self) -> float:
        """The mean of `_lagged_products` at the longest lags."""
        products = self._lagged_products
        return max(products[len(products) // 2 :].mean(), 0) if len(products) > 1 else 0

    @cached_property
    def _cumulative_user_counts(self) -> np.ndarray:
        """The distinct users in 1, 2, 3, ... consecutive periods, averaged over the first one."""
        has_visited, counts = np.ascontiguousarray(self.visits.T), []
        while len(has_visited):
            counts.append(np.count_nonzero(has_visited) / len(has_visited))
            has_visited = has_visited[1:] | has_visited[:-1]
        return np.array(counts)

    @cached_property
    def _new_user_parameters(self) -> tuple[float, float, float]:
        """The arguments of `_compute_new_user_counts` with the least chi-squared error."""
        # The periods wrap around, so that each weekday has the same weight at every lag.
        has_visited, counts = np.ascontiguousarray(self.visits.T), [0.0]
        for _ in range(len(has_visited)):
            counts.append(np.count_nonzero(has_visited) / len(has_visited))
            has_visited = has_visited | np.roll(has_visited, 1, axis=0)
        observed = np.diff(counts)
        grid = np.meshgrid(_SCALES, _EXPONENTS if len(observed) > 2 else _DEFAULT_EXPONENT)
        scales, exponents = (values.reshape(-1, 1) for values in grid)
        curves = _compute_new_user_counts(np.arange(len(observed)), observed[0], scales, exponents)
        best_index = ((curves - observed) ** 2 / (observed + 1)).sum(axis=1).argmin()
        return observed[0], scales[best_index, 0], exponents[best_index, 0]


def _compute_new_user_counts(
    periods: np.ndarray, initial_count: float, scale: Floats, exponent: Floats
) -> np.ndarray:
    """Return the number of first visits in each period, for gamma-distributed visit rates.

    `exponent` is 0 if no user returns.
    """
    return initial_count * (1 + periods / scale) ** -exponent
