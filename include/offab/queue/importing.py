"""Importing past online tests as finished entries, each paired with its own control."""

import datetime as dt
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from offab.config.evaluation import PRODUCTION
from offab.config.project import Project
from offab.config.tags import TagValue
from offab.errors import InputError, format_suggestion
from offab.queue.actions import Queue
from offab.queue.admission import get_half_width
from offab.queue.errors import ConfirmationRequired
from offab.queue.lookup import check_text
from offab.queue.naming import store_queue_name
from offab.queue.past_tests import PastTest, read_past_tests
from offab.queue.recording import (
    EntryResolver,
    finish_entry,
    list_broken_guardrails,
    require_no_result,
)
from offab.queue.records import Entry, EntryKey, Evidence, get_entry_key
from offab.queue.result_parsing import parse_online_result

IMPORTED_VERSION = "imported"


def import_tests(
    project: Project, path: str | Path, *, by: str, replace: bool = False, confirm: bool = False
) -> list[Entry]:
    """Store each test of the table `path` as a finished entry, all or none, and return them.

    A repeat changes only the metrics. Another result needs `replace`, and an implausibly large one
    needs `confirm`.
    """
    rows, queue = read_past_tests(str(path)), Queue.open(project)
    entries: dict[EntryKey, Entry] = {}
    with queue.begin_write(by) as repository:
        store_queue_name(project, repository.project)
        importer = _Importer(queue, EntryResolver(repository, project), rows, replace, confirm)
        for row in rows:
            try:
                if not row.result:
                    _require_used_as_control(row, rows)
                    continue
                stored, entry = importer.find_entry(row)
                if get_entry_key(entry) in entries:
                    raise InputError(
                        f"An earlier row has version '{entry.version}' of '{entry.candidate}' too. "
                        "Give each test of one candidate its own value in a column `version`."
                    )
                entry = repository.save_entry(stored, importer.finish(row, entry), by)
                entries[get_entry_key(entry)] = entry
            except ConfirmationRequired as error:
                raise type(error)(f"{row.location}: {error.cause}") from None
            except InputError as error:
                raise InputError(f"{row.location}: {error}") from None
    return list(entries.values())


def _require_used_as_control(row: PastTest, rows: Sequence[PastTest]) -> None:
    if not any(other.control == row.candidate for other in rows):
        raise InputError(
            f"'{row.candidate}' has no uplift, and no row names it in the column `control`. Give "
            "its result, or remove the row."
        )


@dataclass(frozen=True)
class _Importer:
    """Converts the rows of one table, within one transaction."""

    queue: Queue
    resolver: EntryResolver
    rows: Sequence[PastTest]
    replace: bool
    confirm: bool

    def find_entry(self, row: PastTest) -> tuple[Entry | None, Entry]:
        """Return the row's stored entry, and the entry to finish, with offab's estimate if any."""
        check_text(
            [row.candidate, row.version, row.experiment, row.control, *row.broken_guardrails]
        )
        check_text([*row.tags, *row.control_tags])
        version = row.version or row.experiment or IMPORTED_VERSION
        verdicts = self.resolver.list_verdicts(row.candidate, row.version)
        stored = self.resolver.repository.list_entries(candidate=row.candidate, version=version)
        if stored and (stored[0].state == "finished" or not verdicts):
            entry = stored[0]
            # A run may have evaluated the candidate since the first import.
            if entry.latest.verdict is None and len({record.version for record in verdicts}) == 1:
                evidence = verdicts[-1].evidence
                return entry, entry.replace(latest=evidence, when_queued=evidence, online=None)
            return entry, entry
        if verdicts:
            stored_entry, evaluated_entry = self.resolver.resolve(row.candidate, row.version)
            assert evaluated_entry
            return stored_entry, evaluated_entry
        settings = self.queue.project.settings
        goal = settings.metrics[settings.goal]
        evidence = Evidence(
            run_id="",
            batch="",
            date=row.date or self.queue.today,
            verdict=None,
            goal=settings.goal,
            direction=goal.direction,
            metrics={settings.goal: goal.model_dump(mode="json", exclude_none=True)},
        )
        return None, Entry(
            candidate=row.candidate,
            version=version,
            state="finished",
            reason="",
            latest=evidence,
            when_queued=evidence,
            changed_at=dt.datetime.now(dt.UTC),
        )

    def finish(self, row: PastTest, entry: Entry) -> Entry:
        """Return `entry` with the row's result, metrics and control."""
        if entry.state == "running" and row.date and row.date < (entry.first_day or row.date):
            raise InputError(
                f"This test of '{row.candidate}' ended on {row.date}, before its running test "
                f"began on {entry.first_day}. Give it its own value in a column `version`."
            )
        evidence = self._build_evidence(row, entry.latest)
        uplift, low, high = row.result
        online = parse_online_result(uplift, low, high, evidence, is_confirmed=self.confirm)
        broken = list_broken_guardrails(self.queue.project, entry, row.broken_guardrails)
        is_repeat = entry.online == online and set(broken) == set(entry.broken_guardrails)
        if not (is_repeat or self.replace):
            require_no_result(entry)
        last_day = self.queue.today if entry.state == "running" else entry.last_day
        entry = entry.replace(
            latest=evidence,
            experiment=entry.experiment or row.experiment,
            last_day=row.date or last_day,
            broken_guardrails=broken,
        )
        return entry if is_repeat else finish_entry(entry, online, "Imported.")

    def _build_evidence(self, row: PastTest, evidence: Evidence) -> Evidence:
        if evidence.verdict is None:
            is_relative = row.baseline is None and row.result[0].endswith("%")
            evidence = evidence.replace(
                baseline=1.0 if is_relative else row.baseline,
                is_relative=is_relative,
                date=row.date or evidence.date,
            )
        control_tags = evidence.control_tags
        if row.control == PRODUCTION and control_tags and not evidence.control:
            return evidence.replace(
                tags=evidence.tags | row.tags, control_tags=control_tags | row.control_tags
            )
        if row.control and row.control != evidence.control:
            control_tags = {}
            if evidence.verdict is not None:
                if evidence.control:
                    raise InputError(
                        f"'{row.candidate}' was imported with the control '{evidence.control}'. "
                        "Give its test against another control its own value in a column `version`."
                    )
                evidence = self._subtract_control_estimate(evidence, row.control)
        return evidence.replace(
            tags=evidence.tags | row.tags,
            control=row.control or evidence.control,
            control_tags=control_tags | self._find_control_tags(row) | row.control_tags,
        )

    def _find_control_tags(self, row: PastTest) -> dict[str, TagValue]:
        """Return the metrics of `row.control`, from its row in the table or else from the queue."""
        if row.control is None or row.control_tags:
            return {}
        if row.control == row.candidate:
            raise InputError(f"'{row.candidate}' is its own control. Correct the column `control`.")
        matches = [other for other in self.rows if other.candidate == row.control]
        # A table with a row per arm repeats the control in each experiment.
        matches = [other for other in matches if other.experiment == row.experiment] or matches
        tag_sets = [other.tags for other in matches] or [
            entry.latest.tags
            for entry in self.resolver.repository.list_entries(candidate=row.control)
        ]
        if any(tags != tag_sets[0] for tags in tag_sets):
            raise InputError(
                f"The control '{row.control}' has several rows or versions with different metrics. "
                "Give its metrics in this row, in columns such as control_ndcg."
            )
        if tag_sets:
            return tag_sets[0]
        if verdicts := self.resolver.list_verdicts(row.control, None):
            return verdicts[-1].evidence.tags
        # Without its metrics, a control that the whole table shares cancels in the correlation.
        if row.tags and len({other.control for other in self.rows if other.result}) > 1:
            names = [other.candidate for other in self.rows]
            raise InputError(
                f"The control '{row.control}' has no metrics. Add a row for it with no uplift, or "
                f"columns such as control_ndcg. {format_suggestion(row.control, names)}"
            )
        return {}

    def _subtract_control_estimate(self, evidence: Evidence, control: str) -> Evidence:
        """Return the estimates against `control`, if the same run evaluated it as a candidate."""
        for record in self.resolver.list_verdicts(control, None):
            other = record.evidence
            is_same_run = (other.run_id, other.batch) == (evidence.run_id, evidence.batch)
            if is_same_run and evidence.uplift is not None and other.uplift is not None:
                uplift = evidence.uplift - other.uplift
                margin = math.hypot(get_half_width(evidence), get_half_width(other))
                return evidence.replace(
                    uplift=uplift,
                    uplift_low=uplift - margin,
                    uplift_high=uplift + margin,
                    expected_uplift=None,
                    chance_better=None,
                    uncalibrated=None,
                    baseline=(evidence.baseline_value or 0) + other.uplift,
                    estimates={
                        name: value - other.estimates[name]
                        for name, value in evidence.estimates.items()
                        if name in other.estimates
                    },
                )
        return evidence
