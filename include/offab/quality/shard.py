"""Checks the rows of one shard against the built-in rules."""

from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.kernels.hashing import combine_codes, encode_ids
from offab.log.impressions import encode_rows
from offab.log.scan import SOURCE_COLUMN
from offab.log.spec import LogSpec
from offab.quality.findings import MAX_EXAMPLES, Findings, ParityCounts, Violation
from offab.quality.rules import Rule, list_rules
from offab.quality.suite import find_failing_rows
from offab.sources.parsing import Column, decode_dictionary
from offab.sources.parsing.timestamps import count_by_hour
from offab.storage.partitioning import (
    LOGGED_POSITION_COLUMN,
    UNMATCHED_COLUMN_PREFIX,
    WEIGHT_COLUMN,
)

_REQUEST_COLUMNS = ["timestamp", "request_id", "user_id"]
# The columns that each uniqueness rule requires to be unique within a request.
_UNIQUE_COLUMNS = {
    "unique_row": ["position", "item_id"],
    "unique_position": ["position"],
    "unique_item": ["item_id"],
}
_UNIQUE_ROW = Rule("unique_row")


def check_rows(spec: LogSpec, table: pa.Table) -> Findings:
    """Return the findings for a table of canonical rows, which must have all rows of its users."""
    if not len(table):
        return Findings()
    columns = table.column_names
    # The log may have no timestamp, or no column that identifies a request.
    has_requests = any(name in columns for name in _REQUEST_COLUMNS)
    rules = [
        rule
        for rule in list_rules(spec)
        if (rule.column in columns if rule.column else has_requests)
    ]
    failing_rows = _validate_table(table, [rule for rule in rules if rule != _UNIQUE_ROW])
    if _UNIQUE_ROW in rules:
        # A duplicate row violates both other uniqueness rules, so it is ruled out if either holds.
        if any(
            not len(rows) for rule, rows in failing_rows.items() if rule.kind in _UNIQUE_COLUMNS
        ):
            failing_rows[_UNIQUE_ROW] = np.empty(0, np.int64)
        else:
            failing_rows |= _validate_table(table, [_UNIQUE_ROW])
    metrics = [metric for metric in spec.settings.matched_metrics if metric in columns]
    findings = Findings(
        row_count=len(table),
        rows_by_day=_count_values(table["day"]) if "day" in columns else {},
        weight_by_day=_sum_weights_by_day(table),
        rows_by_hour=count_by_hour(table["timestamp"])
        if spec.days and "timestamp" in columns
        else {},
        position_range=_compute_range(table["position"]),
        violations={
            rule.name: _summarize_violation(spec, rule, table, rows)
            for rule, rows in failing_rows.items()
        },
        responses_by_day={metric: _count_responses_by_day(table, metric) for metric in metrics},
        unmatched_chosen={
            metric: pc.sum(table[UNMATCHED_COLUMN_PREFIX + metric]).as_py()
            for metric in metrics
            if UNMATCHED_COLUMN_PREFIX + metric in columns
        },
    )
    if _UNIQUE_ROW in rules and "request_id" not in columns:
        findings += _measure_equal_rows(table)
    return findings


def _validate_table(table: pa.Table, rules: list[Rule]) -> dict[Rule, np.ndarray]:
    columns = {rule.column: table[rule.column] for rule in rules if rule.column}
    if "position" in columns:  # Great Expectations would compare int32 values one at a time
        columns["position"] = columns["position"].cast(pa.int64())
    request_codes = encode_rows(table, _REQUEST_COLUMNS)
    for rule in rules:
        if rule.kind == "count":
            clipped = pc.max_element_wise(pc.min_element_wise(table[rule.column], 2.0**63), 0.0)
            columns[rule.derived_column] = pc.floor(clipped)
        elif not rule.column:
            # One hash replaces the columns: the compound expectation takes three times as long.
            codes = encode_rows(table, _UNIQUE_COLUMNS[rule.kind])
            columns[rule.derived_column] = combine_codes([request_codes, codes], len(table))
    frame = pa.table(columns).to_pandas(split_blocks=True, use_threads=False, date_as_object=False)
    return find_failing_rows(frame, rules)


def _count_responses_by_day(table: pa.Table, metric: str) -> dict[date, int]:
    """A log with no days has all its responses under `date.min`."""
    has_response = pc.not_equal(table[metric], 0.0)
    if "day" not in table.column_names:
        return {date.min: pc.sum(has_response, min_count=0).as_py()}
    return _count_values(table["day"].filter(has_response))


def _summarize_violation(
    spec: LogSpec, rule: Rule, table: pa.Table, row_indices: np.ndarray
) -> Violation:
    needs_times = "timestamp" in table.column_names and rule.kind in ("not_null", "probability")
    if not len(row_indices):
        is_propensity = needs_times and rule.column in spec.propensity_columns
        return Violation(
            valid_time_range=_compute_range(table["timestamp"]) if is_propensity else None
        )
    failing = table.take(row_indices)
    source_names = pc.unique(decode_dictionary(failing[SOURCE_COLUMN])).to_pylist()
    violation = Violation(
        row_count=len(failing),
        examples=_format_examples(spec, rule, failing),
        source_names=sorted(source_names)[:MAX_EXAMPLES],
    )
    if rule.column and rule.kind != "not_null":
        violation.value_range = _compute_range(failing[rule.column].cast(pa.float64()))
    if needs_times:
        is_valid = np.ones(len(table), bool)
        is_valid[row_indices] = False
        violation.time_range = _compute_range(failing["timestamp"])
        violation.valid_time_range = _compute_range(table["timestamp"].filter(is_valid))
    return violation


def _format_examples(spec: LogSpec, rule: Rule, failing: pa.Table) -> list[str]:
    """Show the first rows with the log's own column names and position numbers."""
    candidates = dict.fromkeys([*_REQUEST_COLUMNS, "position", "item_id", rule.column])
    names = [name for name in candidates if name in failing.column_names]
    table = pa.table({name: decode_dictionary(failing[name]) for name in failing.column_names})
    lines = []
    for row in table.sort_by([(name, "ascending") for name in names])[:MAX_EXAMPLES].to_pylist():
        row["position"] = row.pop(LOGGED_POSITION_COLUMN, row["position"])
        if row["position"] is not None:
            row["position"] -= 1 - spec.settings.first_position
        fields = (f"{spec.get_source_name(name)}={_format_value(row[name])}" for name in names)
        lines.append(f"{', '.join(fields)} (in {row[SOURCE_COLUMN]})")
    return lines


def _format_value(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    return "(empty)" if value is None else repr(value[:60] if isinstance(value, str) else value)


def _compute_range(column: Column) -> tuple | None:
    bounds = pc.min_max(column)
    return (bounds["min"].as_py(), bounds["max"].as_py()) if bounds["min"].is_valid else None


def _sum_weights_by_day(table: pa.Table) -> dict[date, float]:
    if not {"day", WEIGHT_COLUMN} <= set(table.column_names):
        return {}
    sums = table.group_by("day", use_threads=False).aggregate([(WEIGHT_COLUMN, "sum")]).drop_null()
    return dict(zip(*sums.to_pydict().values(), strict=True))


def _count_values(column: Column) -> dict[Any, int]:
    entries = column.drop_null().value_counts().to_pylist()
    return {entry["values"]: entry["counts"] for entry in entries}


def _measure_equal_rows(table: pa.Table) -> Findings:
    """Measure what distinguishes copies from coincidences, in a log with no request id."""
    codes = encode_rows(table, _REQUEST_COLUMNS + _UNIQUE_COLUMNS["unique_row"])
    _, inverse, counts = np.unique(codes, return_inverse=True, return_counts=True)
    sources = decode_dictionary(table[SOURCE_COLUMN])
    days = table["day"] if "day" in table.column_names else pa.repeat("", len(table))
    parities = pa.table({"source": sources, "day": days, "odd": counts[inverse] % 2})
    codes_by_source = combine_codes([codes, encode_ids(sources)], len(table))
    distinct = parities.take(np.unique(codes_by_source, return_index=True)[1])
    sums = distinct.group_by(["source", "day"]).aggregate([("odd", "sum"), ("odd", "count")])
    findings = Findings(
        parity_counts={
            f"{source} {day}": ParityCounts(odd=odd, even=count - odd)
            for source, day, odd, count in map(dict.values, sums.to_pylist())
        }
    )
    if "timestamp" in table.column_names:
        microseconds = table["timestamp"].drop_null().cast(pa.int64()).to_numpy()
        findings.subsecond_rows = int(np.count_nonzero(microseconds % 10**6))
        findings.subminute_rows = int(np.count_nonzero(microseconds % (60 * 10**6)))
    return findings
