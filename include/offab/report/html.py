"""Renders a run as a self-contained HTML page, or as an HTML fragment for a notebook."""

import json

from offab.report import candidate_messages, figures, messages, screening, terms
from offab.report.candidates import group_by_candidate, select_top_candidates
from offab.report.comparison import build_script_data
from offab.report.headline import format_headline
from offab.report.page import render_template
from offab.report.sweeps import iter_sweep_figures
from offab.results import Provenance, RunFailure, RunResult

_MAX_SUMMARY_ROWS = 10


def render_report(record: RunResult | RunFailure) -> str:
    """Return the contents of report.html, which loads no external resource."""
    context = {
        "run": record,
        "messages": messages,
        "is_airflow_run": not record.run_id.startswith("cli-"),
    }
    if isinstance(record, RunFailure):
        return render_template("failure.html", **context)
    return render_template(
        "report.html",
        headline=format_headline(record),
        candidates=group_by_candidate(record),
        sweep_figures=list(iter_sweep_figures(record)),
        comparison_data=build_script_data(record),
        provenance_sections=_format_provenance_sections(record.provenance),
        candidate_messages=candidate_messages,
        figures=figures,
        screening_messages=screening,
        terms=terms,
        **context,
    )


def render_summary(result: RunResult) -> str:
    """Return the headline and a table of the top candidates, with no style sheet or script."""
    return render_template(
        "summary.html",
        run=result,
        headline=format_headline(result),
        candidates=select_top_candidates(group_by_candidate(result), _MAX_SUMMARY_ROWS),
        messages=messages,
    )


def _format_provenance_sections(provenance: Provenance) -> dict[str, str]:
    sections = {
        "Settings": provenance.settings,
        "Candidates as declared": provenance.candidates,
        "Fingerprints of the inputs": provenance.fingerprints,
    }
    return {
        title: "\n".join(f"{key}: {_format_setting(value)}" for key, value in section.items())
        for title, section in sections.items()
        if section
    }


def _format_setting(value: object) -> str:
    """Return `value` on one line, in YAML's flow style, without keys whose value is None."""
    if isinstance(value, str):
        return value
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    items = (f"{key}: {_format_setting(item)}" for key, item in value.items() if item is not None)
    return f"{{{', '.join(items)}}}"
