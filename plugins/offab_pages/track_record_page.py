"""The track record page: each finished test's offline estimate against its online result."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from offab.queue import Entry
from offab.queue.messages import get_offline_scale, get_online_scale
from offab_pages import charts
from offab_pages.host import ServedQueue
from offab_pages.rendering import render_project_page

router = APIRouter()

_TITLES_AND_NOTES = {
    "promote": ("Promotions", "The log's own randomness showed that these beat the baseline."),
    "review": ("Reviews", "These rested on an assumption that the log couldn't check."),
    "hold": ("Turned down", "The gate didn't select these. A winner here is a false negative."),
    "imported": ("Past tests", "These were imported, and no run evaluated them."),
}


@dataclass(frozen=True)
class VerdictGroup:
    """The finished tests that have one `charts.get_verdict_class`."""

    verdict_class: str
    title: str
    note: str
    entries: Sequence[Entry]

    def count_outcome(self, outcome: str) -> int:
        return sum(entry.outcome == outcome for entry in self.entries)

    @property
    def mean_uplifts(self) -> tuple[float, float] | None:
        """The mean relative uplift offline and online, over the tests that have both."""
        offline_uplifts, online_uplifts = [], []
        for entry in self.entries:
            offline_scale, online_scale = get_offline_scale(entry.offline), get_online_scale(entry)
            if entry.online and offline_scale.is_relative and online_scale.is_relative:
                offline = offline_scale.scale_uplift(entry.offline.uplift)
                online = online_scale.scale_uplift(entry.online.uplift)
                if offline is not None and online is not None:
                    offline_uplifts.append(offline)
                    online_uplifts.append(online)
        return (fmean(offline_uplifts), fmean(online_uplifts)) if offline_uplifts else None


@router.get("/track-record")
def show_track_record(
    request: Request, queue: ServedQueue, metric: Annotated[list[str] | None, Query()] = None
) -> Response:
    """`metric` is as for `offab track-record --metric`."""
    # These import SciPy, which no other page needs.
    from offab.study.messages import list_scores
    from offab.study.metric_scores import list_metric_names
    from offab.study.track_record import compute_track_record

    finished, goal = queue.entries(["finished"]), queue.project.settings.goal
    tests = [entry for entry in finished if entry.offline.goal == goal]
    groups = [
        VerdictGroup(
            verdict_class,
            title,
            note,
            [entry for entry in tests if charts.get_verdict_class(entry) == verdict_class],
        )
        for verdict_class, (title, note) in _TITLES_AND_NOTES.items()
    ]
    record = compute_track_record(finished, goal, list(filter(None, metric or [])))
    return render_project_page(
        request,
        "track_record.html",
        queue,
        groups=groups,
        tests=tests,
        axis=charts.build_axis([entry.offline for entry in tests], tests),
        record=record,
        scores=list_scores(record),
        metric_names=list_metric_names(tests),
    )
