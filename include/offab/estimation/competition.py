"""Competition between the responses in one list: a user who clicks may stop reading.

Weights by item and position assume no competition, so they overstate an uplift by the responses
that each extra one displaces at lower positions. That loss is largest at the top and 0 at the last
position, so a reordering can appear as a gain. The loss is modelled as a fixed share of the
responses expected at lower positions.
"""

from offab.accumulation.competition import (
    COVARIANCE_DEFICIT,
    SQUARED_RESIDUAL,
    SQUARED_RESIDUAL_BY_LATER_RESPONSES,
    CompetitionStatistics,
)
from offab.stats.clustered import ClusteredSums
from offab.stats.constants import MIN_COMPETITION_SHARE
from offab.stats.intervals import UpliftEstimate


def estimate_lost_share(statistics: CompetitionStatistics) -> float:
    """Return the mean share of an extra response that is lost; 0 unless it is significant."""
    return _estimate_group_share(_select_group(statistics))


def estimate_competition_rate(statistics: CompetitionStatistics) -> float:
    """Return the loss from one extra response, for each response expected at lower positions."""
    sums = _select_group(statistics)
    if not (share := _estimate_group_share(sums)):
        return 0.0
    variance = sums.compute_mean(SQUARED_RESIDUAL)
    return share * (variance / sums.compute_mean(SQUARED_RESIDUAL_BY_LATER_RESPONSES)).value


def _select_group(statistics: CompetitionStatistics) -> ClusteredSums:
    """Return the sums of the group of users that shows more competition."""
    groups = statistics.returning_users, statistics.single_request_users
    return max(groups, key=_estimate_group_share)


def _estimate_group_share(sums: ClusteredSums) -> float:
    if not sums.totals[sums.terms.index(SQUARED_RESIDUAL_BY_LATER_RESPONSES)]:
        return 0.0
    ratio = sums.compute_mean(COVARIANCE_DEFICIT) / sums.compute_mean(SQUARED_RESIDUAL)
    share = UpliftEstimate.from_linearized(ratio, sums.user_count)
    is_measurable = share.value > MIN_COMPETITION_SHARE and share.is_significant()
    return min(share.value, 1.0) if is_measurable else 0.0
