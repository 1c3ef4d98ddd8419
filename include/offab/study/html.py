"""Renders a study as a self-contained HTML page."""

from pathlib import Path
from typing import TYPE_CHECKING

from offab.report.page import render_template
from offab.study import figures, messages
from offab.study.results import Design, StudyResult

if TYPE_CHECKING:
    from offab.study.track_record import TrackRecord

_TEMPLATES = Path(__file__).with_name("templates")


def render_study(
    title: str,
    result: StudyResult | None = None,
    design: Design | None = None,
    track_record: TrackRecord | None = None,
) -> str:
    """Return the report on `result`, on `design`, or on both."""
    return render_template(
        _TEMPLATES / "study.html",
        title=title,
        result=result,
        design=design,
        track_record=track_record,
        figures=figures,
        messages=messages,
    )


def render_failure(title: str, message: str) -> str:
    """Return an error page with the first line of `message`. Later lines may quote users' rows."""
    first_line = message.partition("\n")[0]
    return render_template(_TEMPLATES / "failure.html", title=title, cause=first_line)
