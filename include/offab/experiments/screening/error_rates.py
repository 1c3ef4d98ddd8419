"""The division of a screening test's error rates among its daily analyses (alpha spending).

The parts add up to 1, so the bound holds however the days' estimates are correlated. They are no
martingale, because users return.
"""

INTERVAL_ALPHA = 0.05  # two-sided, for all of one contender's intervals on one metric
PLANNED_DAY_SHARE = 0.5


def compute_alpha_share(day_count: int, planned_days: int, max_days: int) -> float:
    """Return the share of an error rate that the analysis of `day_count` days spends."""
    if day_count == planned_days:
        return PLANNED_DAY_SHARE
    return (1 - PLANNED_DAY_SHARE) / (max_days - 1)
