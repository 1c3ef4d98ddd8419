"""Checks that the arms' users respond as production's do, and bounds the bias if they don't."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from offab.experiments.screening.blocks import PRODUCTION_INDEX, ScreeningBlock
from offab.experiments.screening.estimator import ALL_ARMS, ScreeningEstimator
from offab.results import Reason
from offab.stats.constants import ARM_TOLERANCE, MIN_RESPONSES
from offab.stats.intervals import UpliftEstimate

_ALPHA = 0.001  # of each of the three tests in `_select_unbalanced`
_REMEDY = "Assign users by a hash of their id, and not by country or device."

# Relative differences from production's users, by arm index, and at ALL_ARMS for all together.
type _Differences = dict[int, UpliftEstimate]


@dataclass(frozen=True)
class Imbalance:
    """The differences between the arms' users and production's in one response.

    Attributes:
        bounds: On the relative difference, by arm index, and at ALL_ARMS for all together. A bound
            is 0 unless the difference is significant.
    """

    bounds: np.ndarray
    alerts: list[Reason]

    def compute_bias(self, arm: int, response_shares: np.ndarray) -> float:
        """Return the bound on a contender's relative bias.

        `response_shares` is, by arm, the weighted response of its rows in the contender's gain,
        relative to the baseline. Other arms' users matter only that much.
        """
        borrowed = self.bounds * response_shares
        borrowed[[ALL_ARMS, arm]] = 0
        return float(max(self.bounds[ALL_ARMS], self.bounds[arm] + borrowed.sum()))


def measure_imbalance(
    estimator: ScreeningEstimator,
    blocks: Iterable[ScreeningBlock],
    response: str,
    arm_names: Sequence[str],
) -> Imbalance:
    """`arm_names` are the contenders', without production."""
    bounds, findings = np.zeros(len(arm_names) + 1), {}
    causes = {
        "before the test": _estimate_earlier_differences(blocks, response, len(bounds)),
        "on the same items, so the users differ or the items of a list affect each other": (
            estimator.estimate_arm_differences(response)
        ),
    }
    for cause, differences in causes.items():
        for arm, difference in _select_unbalanced(differences).items():
            if (bound := max(-difference.low, difference.high)) > bounds[arm]:
                bounds[arm], findings[arm] = bound, (difference.value, cause)
    messages = []
    if ALL_ARMS in findings:
        value, cause = findings.pop(ALL_ARMS)
        messages.append(
            f"The arms' users differ from production's by {value:+.0%} in '{response}' {cause}. "
            f"Each interval is widened by at least {bounds[ALL_ARMS]:.0%}."
        )
    for cause in causes:
        if arms := [
            f"{arm_names[arm - 1]} by {value:+.0%}"
            for arm, (value, arm_cause) in sorted(findings.items())
            if arm_cause == cause
        ]:
            messages.append(
                f"Some arms' users differ from production's in '{response}' {cause}: "
                f"{', '.join(arms)}. The intervals that use their rows are widened."
            )
    alert = Reason(code="arms_differ", message=" ".join(messages), remedy=_REMEDY)
    return Imbalance(bounds, [alert] if messages else [])


def _select_unbalanced(differences: _Differences) -> _Differences:
    """Test all arms' users together, then each arm, and then the remaining arms jointly.

    The joint test (Fisher's method) detects small differences of either sign in many arms. It
    can't tell which arms have them, so it selects all.
    """
    p_values = {
        arm: difference.scale(np.sign(difference.value)).compute_p_value(ARM_TOLERANCE)
        for arm, difference in differences.items()
    }
    selected = [ALL_ARMS] * (p_values.pop(ALL_ARMS, 1) < _ALPHA)
    selected += [arm for arm, p_value in p_values.items() if p_value * len(p_values) < _ALPHA]
    if remaining := [arm for arm in p_values if arm not in selected]:
        statistic = -2 * np.log([p_values[arm] for arm in remaining]).sum()
        if special.chdtrc(2 * len(remaining), statistic) < _ALPHA:
            selected += remaining
    return {arm: differences[arm] for arm in selected}


def _estimate_earlier_differences(
    blocks: Iterable[ScreeningBlock], response: str, arm_count: int
) -> _Differences:
    """Return the differences on the days before the test, except those with few responses."""
    sums = np.zeros((7, arm_count))
    for block in blocks:
        if response in block.earlier_totals:
            totals, units = block.earlier_totals[response][:, block.user[block.user_starts]]
            arms = np.maximum.reduceat(block.arm, block.user_starts)
            columns = units > 0, totals != 0, totals, units, totals**2, totals * units, units**2
            sums += [np.bincount(arms, column, arm_count) for column in columns]
    production = sums[:, PRODUCTION_INDEX].copy()
    sums[:, ALL_ARMS] = sums.sum(axis=1) - production
    differences = {arm: _compare_rates(sums[:, arm], production) for arm in range(arm_count)}
    return {arm: difference for arm, difference in differences.items() if difference}


def _compare_rates(sums: np.ndarray, production: np.ndarray) -> UpliftEstimate | None:
    """Return the relative difference of two groups' rates, from their users' sums.

    The group's variance is at least production's, since few responses understate their own.
    """
    user_count, responding_count, total, units = sums[:4]
    if not (user_count and production[2] > 0):
        return None
    size_ratio, rate = user_count / production[0], production[2] / production[3]
    if (responding_count := max(responding_count, size_ratio * production[1])) < MIN_RESPONSES:
        return None
    group_squares, squares = map(_sum_squared_residuals, (sums, production))
    variance = max(group_squares, size_ratio * squares) / units**2 + squares / production[3] ** 2
    return UpliftEstimate(total / units / rate - 1, variance**0.5 / rate, responding_count - 1)


def _sum_squared_residuals(sums: np.ndarray) -> float:
    _, _, total, units, squared_totals, products, squared_units = sums
    rate = total / units
    return max(squared_totals - 2 * rate * products + rate**2 * squared_units, 0)
