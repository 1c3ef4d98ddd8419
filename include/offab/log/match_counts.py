"""The outcome of attribution, in a module that imports no numeric library."""

from datetime import datetime
from typing import NamedTuple

from offab.config.log import LogSettings


class MatchCounts(NamedTuple):
    """The number of one metric's events with each outcome of attribution."""

    attributed: int
    early: int  # timestamped before their impression
    late: int  # outside the attribution window
    unknown: int  # with ids that no impression has
    cutoff: datetime | None = None  # later impressions may still get responses


class LossCluster(NamedTuple):
    """An item, a day or an arm that loses more responses than the rest of the log."""

    label: str  # such as "item '9'"
    lost: int  # in excess of the rest's rate
    attributed: int


def are_unknown_ids_lost(settings: LogSettings, metric: str) -> bool:
    """Return whether a response whose ids no impression has counts against log.max_unmatched.

    Users also act on items that weren't shown, and a sampled log lacks some that were.
    """
    if (responses := settings.responses.get(metric)) is None:
        return True
    return "request_id" in settings.get_match_columns(responses) and not settings.weight
