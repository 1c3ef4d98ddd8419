"""The entries and the audit log as CSV, escaped against spreadsheet formula injection."""

from collections.abc import Sequence
from typing import Any

from offab.queue.records import Entry, Event, Evidence, OnlineResult
from offab.report.csv_writer import format_csv

_NESTED_ENTRY_FIELDS = ("latest", "when_queued", "online", "progress", "broken_guardrails")
_NESTED_EVIDENCE_FIELDS = (
    "estimates",
    "assumptions",
    "plan",
    "declaration",
    "metrics",
    "tags",
    "control_tags",
    "control",
)
_ENTRY_COLUMNS = [name for name in Entry.model_fields if name not in _NESTED_ENTRY_FIELDS]
_EVIDENCE_COLUMNS = [
    name
    for name in Evidence.model_fields
    if name not in (*_NESTED_EVIDENCE_FIELDS, *_ENTRY_COLUMNS)
]
_ONLINE_FIELDS = list(OnlineResult.model_fields)


def format_entries_csv(entries: Sequence[Entry], project: str) -> str:
    """Return a row for each entry, with its `latest` evidence and its online result flattened."""
    estimators = sorted({name for entry in entries for name in entry.offline.estimates})
    tags = sorted({name for entry in entries for name in entry.offline.tags})
    control_tags = sorted({name for entry in entries for name in entry.offline.control_tags})
    header = [
        "project",
        *_ENTRY_COLUMNS,
        *_EVIDENCE_COLUMNS,
        "assumptions",
        *(f"online_{name}" for name in _ONLINE_FIELDS),
        *(f"{name}_uplift" for name in estimators),
        "outcome",
        "broken_guardrails",
        "control",
        *(f"tag_{name}" for name in tags),
        *(f"control_tag_{name}" for name in control_tags),
    ]

    def build_row(entry: Entry) -> list[Any]:
        fields = entry.model_dump(mode="json")
        return [
            project,
            *map(fields.get, _ENTRY_COLUMNS),
            *map(fields["latest"].get, _EVIDENCE_COLUMNS),
            " ".join(fields["latest"]["assumptions"]),
            *map((fields["online"] or {}).get, _ONLINE_FIELDS),
            *map(fields["latest"]["estimates"].get, estimators),
            entry.outcome,
            ";".join(entry.broken_guardrails),
            entry.control,
            *map(entry.offline.tags.get, tags),
            *map(entry.offline.control_tags.get, control_tags),
        ]

    return format_csv([header, *map(build_row, entries)])


def format_events_csv(events: Sequence[Event], project: str) -> str:
    rows = ([project, *event.model_dump(mode="json").values()] for event in events)
    return format_csv([["project", *Event.model_fields], *rows])
