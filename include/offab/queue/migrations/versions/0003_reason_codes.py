"""Add `reason_code` and `broken_guardrails` to `offab_entries`, derived from the stored rows."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# For each state: (prefix of `reason`, code), in the wording that formats 0001 and 0002 stored.
# The first match wins, and the empty prefix matches any reason.
_CODES_BY_STATE = {
    "review": [("", "verdict")],
    "queued": [
        ("Approved by gate.approve", "auto_approved"),
        ("Approved", "approved"),
        ("", "verdict"),
    ],
    "running": [("", "claimed")],
    "finished": [("", "result_recorded")],
    "withdrawn": [
        ("No room in the queue: it gave its place", "evicted"),
        ("No room", "no_capacity"),
        ("Replaced by version", "superseded"),
        ("Withdrawn", "withdrawn"),
        ("Test abandoned", "abandoned"),
        ("May return", "withdrawal_lifted"),
        ("", "verdict_changed"),
    ],
}


def upgrade() -> None:
    _add_reason_code()
    _add_broken_guardrails()


def _add_reason_code() -> None:
    op.add_column(
        "offab_entries", sa.Column("reason_code", sa.Text, nullable=False, server_default="verdict")
    )
    entries = sa.table("offab_entries", *map(sa.column, ("state", "reason", "reason_code")))
    # Not LIKE, which is case-insensitive in SQLite.
    cases = [
        (
            (entries.c.state == state)
            & (sa.func.substr(entries.c.reason, 1, len(prefix)) == prefix),
            code,
        )
        for state, codes in _CODES_BY_STATE.items()
        for prefix, code in codes
    ]
    op.execute(entries.update().values(reason_code=sa.case(*cases)))


def _add_broken_guardrails() -> None:
    op.add_column(
        "offab_entries",
        sa.Column("broken_guardrails", sa.JSON, nullable=False, server_default="[]"),
    )
    key_names = ("project", "candidate", "version")
    entries = sa.table(
        "offab_entries",
        *map(sa.column, key_names),
        sa.column("progress", sa.JSON),
        sa.column("broken_guardrails", sa.JSON),
    )
    connection = op.get_bind()
    query = sa.select(entries).where(entries.c.progress.is_not(None))
    for row in connection.execute(query).mappings().all():
        effects = row["progress"]["effects"]
        if names := [effect["metric"] for effect in effects if effect["status"] == "broken"]:
            statement = entries.update().filter_by(**{name: row[name] for name in key_names})
            connection.execute(statement.values(broken_guardrails=names))
