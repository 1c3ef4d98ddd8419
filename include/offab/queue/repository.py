"""All of the queue's queries."""

import datetime as dt
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from offab.queue.records import Entry, Event, ScreeningEvent, VerdictRecord, get_sort_key
from offab.queue.tables import entries, events, screening_events, screenings, verdicts
from offab.results import Record
from offab.results.screening import ScreeningTest


@dataclass(frozen=True)
class QueueRepository:
    """One project's rows, within one transaction.

    `filters` maps a column to a value, to a list of values, or to None for no condition.
    `run_fields` are the `run_id` and `batch` of an audit event.
    """

    connection: sa.Connection | None  # None: the queue doesn't exist, and every list is empty
    project: str

    def has_rows(self) -> bool:
        """Return whether the project has an entry, a verdict or a screening test."""
        tables = entries, verdicts, screenings
        queries = (self._build_select(table, {}).exists() for table in tables)
        return bool(self._execute(sa.select(sa.or_(*queries))).scalar())

    def list_entries(self, **filters: Any) -> list[Entry]:
        """Return entries in the order of `get_sort_key`."""
        query = self._build_select(entries, filters)
        return sorted(self._fetch_records(Entry, query), key=get_sort_key)

    def list_events(self, limit: int | None = None, **filters: Any) -> list[Event]:
        """Return the last `limit` events, oldest first."""
        query = self._build_select(events, filters).order_by(events.c.id.desc()).limit(limit)
        return self._fetch_records(Event, query)[::-1]

    def list_verdicts(self, **filters: Any) -> list[VerdictRecord]:
        """Return verdicts, oldest first."""
        query = self._build_select(verdicts, filters)
        return self._fetch_records(
            VerdictRecord, query.order_by(verdicts.c.date, verdicts.c.started_at)
        )

    def list_evaluated_after(self, date: dt.date) -> set[tuple[str, str, str]]:
        """Return the (batch, candidate, version) of each verdict for a day after `date`."""
        query = self._build_select(verdicts, {}).where(verdicts.c.date > date)
        query = query.with_only_columns(*verdicts.c["batch", "candidate", "version"])
        return {tuple(row) for row in self._execute(query.distinct())}

    def list_latest_verdicts(self) -> list[VerdictRecord]:
        """Return the verdicts of each batch's latest day."""
        latest_days = (
            sa.select(verdicts.c.batch, sa.func.max(verdicts.c.date))
            .where(verdicts.c.project == self.project)
            .group_by(verdicts.c.batch)
        )
        is_latest = sa.tuple_(verdicts.c.batch, verdicts.c.date).in_(latest_days)
        return self._fetch_records(VerdictRecord, self._build_select(verdicts, {}).where(is_latest))

    def replace_verdicts(self, batch: str, date: dt.date, records: Iterable[VerdictRecord]) -> None:
        """Store `records`, and delete any earlier run's verdicts for the same batch and day."""
        key = {"batch": batch, "date": date}
        self._execute(verdicts.delete().where(*self._build_conditions(verdicts, key)))
        rows = [self._to_row(record.without_settings()) | key for record in records]
        if rows:
            self._execute(verdicts.insert(), rows)

    def log_event(
        self, before: Entry | None, after: Entry, actor: str, **run_fields: str | None
    ) -> Event:
        """Append an event with `after.reason` to the audit log."""
        event = Event(
            at=dt.datetime.now(dt.UTC),
            actor=actor,
            candidate=after.candidate,
            version=after.version,
            from_state=before.state if before else None,
            to_state=after.state,
            reason=after.reason,
            **run_fields,
        )
        self._execute(events.insert(), self._to_row(event))
        return event

    def save_entry(
        self, before: Entry | None, after: Entry, actor: str, **run_fields: str | None
    ) -> Entry:
        """Insert or update an entry, and return it as stored.

        A change of an audited field is logged, and sets `changed_at`.
        """
        if before is None or _get_audited_fields(before) != _get_audited_fields(after):
            after = after.replace(changed_at=self.log_event(before, after, actor, **run_fields).at)
        if before is None:
            self._execute(entries.insert(), self._to_row(after))
        elif before != after:
            key = {"candidate": after.candidate, "version": after.version}
            conditions = self._build_conditions(entries, key)
            self._execute(entries.update().where(*conditions).values(self._to_row(after)))
        return after

    def list_screening_tests(self, **filters: Any) -> list[ScreeningTest]:
        """Return screening tests, oldest first."""
        query = self._build_select(screenings, filters).order_by(screenings.c.number)
        rows = self._execute(query).mappings().all() if self.connection else []
        return [ScreeningTest.model_validate(row["test"]) for row in rows]

    def save_screening_test(self, test: ScreeningTest, *, is_new: bool) -> None:
        key = {"number": test.number}
        row = {"state": test.state, "test": test.model_dump(mode="json")}
        if is_new:
            self._execute(screenings.insert(), row | key | {"project": self.project})
        else:
            conditions = self._build_conditions(screenings, key)
            self._execute(screenings.update().where(*conditions).values(row))

    def list_screening_events(self, limit: int | None = None) -> list[ScreeningEvent]:
        """Return the last `limit` events, oldest first."""
        query = self._build_select(screening_events, {}).order_by(screening_events.c.id.desc())
        return self._fetch_records(ScreeningEvent, query.limit(limit))[::-1]

    def log_screening_event(self, event: ScreeningEvent) -> None:
        self._execute(screening_events.insert(), self._to_row(event))

    def _to_row(self, record: Record) -> dict[str, Any]:
        json_columns = {
            name: value.model_dump(mode="json")
            for name, value in record
            if isinstance(value, Record)
        }
        return dict(record) | json_columns | {"project": self.project}

    def _build_conditions(
        self, table: sa.Table, filters: dict[str, Any]
    ) -> list[sa.ColumnElement[bool]]:
        return [
            table.c[name].in_(value) if isinstance(value, list | tuple) else table.c[name] == value
            for name, value in (filters | {"project": self.project}).items()
            if value is not None
        ]

    def _build_select(self, table: sa.Table, filters: dict[str, Any]) -> sa.Select[Any]:
        return sa.select(table).where(*self._build_conditions(table, filters))

    def _fetch_records[R: Record](self, record_type: type[R], query: sa.Select[Any]) -> list[R]:
        rows = self._execute(query).mappings().all() if self.connection else []
        return [record_type.model_validate(dict(row)) for row in rows]

    def _execute(self, statement: sa.Executable, parameters: Any = None) -> sa.Result[Any]:
        assert self.connection is not None
        return self.connection.execute(statement, parameters)


def _get_audited_fields(entry: Entry) -> tuple[object, ...]:
    # A run logs a running test's broken guardrail as an alert.
    result = entry.online and (entry.online, entry.broken_guardrails)
    return entry.state, entry.approved_by, entry.withdrawn_by, entry.arm, entry.first_day, result
