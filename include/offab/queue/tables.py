"""The schema after the latest migration. The `offab_` prefix allows a shared database."""

from sqlalchemy import JSON, Column, Date, DateTime, Index, Integer, MetaData, Table, Text

REVISION = "0004"
VERSION_TABLE = "offab_version"

metadata = MetaData()

entries = Table(
    "offab_entries",
    metadata,
    Column("project", Text, primary_key=True),
    Column("candidate", Text, primary_key=True),
    Column("version", Text, primary_key=True),
    Column("state", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("latest", JSON, nullable=False),
    Column("when_queued", JSON, nullable=False),
    Column("approved_by", Text),
    Column("withdrawn_by", Text),
    Column("experiment", Text),
    Column("online", JSON(none_as_null=True)),
    Column("changed_at", DateTime(timezone=True), nullable=False),
    Column("arm", Text),
    Column("arm_column", Text),
    Column("first_day", Date),
    Column("last_day", Date),
    Column("progress", JSON(none_as_null=True)),
    Column("reason_code", Text, nullable=False, server_default="verdict"),
    Column("broken_guardrails", JSON, nullable=False, server_default="[]"),
    Index("offab_entries_by_state", "project", "state"),
)

events = Table(
    "offab_events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("project", Text, nullable=False),
    Column("at", DateTime(timezone=True), nullable=False),
    Column("actor", Text, nullable=False),
    Column("candidate", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("from_state", Text),
    Column("to_state", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("run_id", Text),
    Column("batch", Text),
    Index("offab_events_by_candidate", "project", "candidate"),
    Index("offab_events_by_run", "project", "run_id"),
)

# Every verdict, with or without an entry. It gives each candidate's history, and prevents a
# backfill from overriding a later day.
verdicts = Table(
    "offab_verdicts",
    metadata,
    Column("project", Text, primary_key=True),
    Column("batch", Text, primary_key=True),
    Column("date", Date, primary_key=True),
    Column("candidate", Text, primary_key=True),
    Column("version", Text, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("reason", Text, nullable=False),
    Column("evidence", JSON, nullable=False),
    Index("offab_verdicts_by_candidate", "project", "candidate"),
    Index("offab_verdicts_by_date", "project", "date"),
)

screenings = Table(
    "offab_screenings",
    metadata,
    Column("project", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("state", Text, nullable=False),  # repeats that of `test`, for queries
    Column("test", JSON, nullable=False),
)

screening_events = Table(
    "offab_screening_events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("project", Text, nullable=False),
    Column("at", DateTime(timezone=True), nullable=False),
    Column("actor", Text, nullable=False),
    Column("number", Integer, nullable=False),
    Column("action", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("run_id", Text),
)
