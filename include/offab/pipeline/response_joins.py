"""The join of the log's response tables to its impressions, computed once for a cache entry."""

from typing import TYPE_CHECKING

from offab.pipeline import artifacts
from offab.pipeline.run import Run

if TYPE_CHECKING:
    from offab.log.attribution import Attribution


def load_response_joins(run: Run) -> dict[str, Attribution]:
    """Return the attribution of each table under `log.responses`, by metric.

    An event's impression may be in any partition, so the join covers all partitions at once.
    """
    if not run.plan.settings.log.responses:
        return {}
    from offab.log.attribution import attribute_responses

    return run.load_or_compute(
        artifacts.RESPONSE_JOINS, lambda: attribute_responses(run.log_spec, run.plan.partitions)
    )
