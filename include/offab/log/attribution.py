"""Last-touch attribution: each event goes to the latest matching impression before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError
from offab.kernels.hashing import combine_codes, search_sorted_exact
from offab.log.events import get_context_columns, read_events, require_complete_event_days
from offab.log.impressions import encode_rows
from offab.log.match_counts import MatchCounts, are_unknown_ids_lost
from offab.log.partitions import LogPartition
from offab.log.reader import read_impressions
from offab.log.scan import filter_keeping_nulls
from offab.log.spec import LogSpec
from offab.log.unmatched_events import UnmatchedEvents
from offab.runtime.tempdirs import create_temporary_directory
from offab.sources.base import Partition
from offab.sources.parsing.timestamps import to_days
from offab.sources.time_range import TimeRange
from offab.storage.partitioning import LOGGED_POSITION_COLUMN

_MICROSECOND, _MICROSECONDS_PER_MINUTE = timedelta(microseconds=1), 60 * 10**6
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_GAP_FACTOR = 20  # valid events may be this many times further apart than on average
_MAX_DELAYED_SHARE = 0.05  # of attributed events; see _SELECT_FIRST_LOST_TIME
_DUCKDB_CONFIG: dict[str, Any] = {
    "memory_limit": "400MB",
    "threads": 2,
    "autoinstall_known_extensions": False,
}

# `key` encodes the `match` columns, `code` identifies an impression, and `t` is in microseconds.
_CREATE_TABLES = """
SET enable_progress_bar = false;
CREATE TABLE impressions (key LONG, t LONG, position LONG, code LONG, item LONG);
CREATE TABLE events (key LONG, context LONG, item LONG, user_code LONG, t LONG, value DOUBLE)
"""
# A key's impressions divide time into intervals, the first of which has no impression. Each
# distinct event joins the interval that contains it. Simultaneous impressions count as the top one.
_ATTRIBUTE_EVENTS = f"""
CREATE TABLE attributions AS
WITH top_impressions AS (
    SELECT key, t, arg_min(code, position) AS code FROM impressions SEMI JOIN events USING (key)
    GROUP BY ALL
), intervals AS (
    SELECT *, lead(t) OVER by_time AS next_t, lead(code) OVER by_time AS next_code
    FROM (
        FROM top_impressions
        UNION ALL SELECT DISTINCT key, -(1::LONG << 62), NULL FROM top_impressions
    )
    WINDOW by_time AS (PARTITION BY key ORDER BY t)
), matched_events AS (
    SELECT DISTINCT key, t, value FROM events SEMI JOIN top_impressions USING (key)
    WHERE value IS NOT NULL
)
SELECT CASE WHEN matched_events.t - intervals.t <= $within THEN code
            WHEN $by_request AND next_t - matched_events.t <= $skew THEN next_code
       END AS impression_code,
    if($by_request, code IS NULL, coalesce(next_t - matched_events.t <= $skew, false)) AS is_early,
    if(impression_code IS NULL AND is_early, key, NULL) AS early_key,
    if($by_request AND impression_code IS NULL AND NOT is_early,
       (matched_events.t - intervals.t) // {_MICROSECONDS_PER_MINUTE}, NULL) AS late_minutes,
    count(*) AS event_count, fsum(value) AS total
FROM matched_events ASOF JOIN intervals USING (key, t) GROUP BY ALL
"""
_SELECT_TOTALS = """
SELECT impression_code, sum(total) FROM attributions WHERE impression_code IS NOT NULL
GROUP BY 1 ORDER BY 1
"""
# An unknown key counts only from the time when its impression would have been read. That is after
# the attribution window or, if it is longer, after the delay that few late events exceed, since
# impressions before the first have late events too. That delay is capped at half the time range.
_SELECT_FIRST_LOST_TIME = f"""
WITH delays AS (
    SELECT late_minutes, sum(event_count) OVER (ORDER BY late_minutes DESC) AS later_count
    FROM attributions WHERE late_minutes IS NOT NULL
), long_delay AS (
    SELECT coalesce(max(late_minutes), 0) * {_MICROSECONDS_PER_MINUTE} FROM delays
    WHERE later_count > {_MAX_DELAYED_SHARE}
        * (SELECT sum(event_count) FROM attributions WHERE impression_code IS NOT NULL)
)
SELECT coalesce(min(t), 0) + greatest($within, least((FROM long_delay), (max(t) - min(t)) // 2))
FROM impressions
"""
_SELECT_MATCH_COUNTS = """
SELECT coalesce(sum(event_count) FILTER (impression_code IS NOT NULL), 0) AS attributed,
    coalesce(sum(event_count) FILTER (impression_code IS NULL AND is_early), 0) AS early,
    coalesce(sum(event_count) FILTER (impression_code IS NULL AND NOT is_early), 0) AS late,
    (SELECT count(value) FROM events ANTI JOIN impressions USING (key)
     WHERE t BETWEEN $first_lost_time AND (SELECT max(t) FROM impressions)) AS unknown,
    EXISTS (FROM events WHERE value NOT IN (0, 1)) AS has_amounts
FROM attributions
"""
# The rows of `UnmatchedEvents.table`, with a timestamp in place of the day.
_SELECT_UNMATCHED_EVENTS = """
WITH unmatched AS (
    SELECT *, true AS is_lost FROM events SEMI JOIN attributions ON key = early_key
    UNION ALL
    SELECT *, $is_unknown_lost AND t >= $first_lost_time FROM events
    ANTI JOIN impressions USING (key)
)
SELECT min(context) AS context, item, coalesce(min(user_code), 0) AS "user", min(t) AS t,
    bool_or(is_lost) AS is_lost, item IN (SELECT item FROM impressions) AS is_item_logged
FROM unmatched WHERE value IS NOT NULL AND t <= $last_time GROUP BY key, item
HAVING bool_or(is_lost) OR NOT is_item_logged
"""
_SELECT_EVENTS_BY_MINUTE = f"""
SELECT max(t) AS latest, count(*) FROM events GROUP BY t // {_MICROSECONDS_PER_MINUTE}
ORDER BY latest
"""


@dataclass(frozen=True)
class Attribution:
    """One metric's events, summed by the impression that they are attributed to."""

    match_columns: list[str]
    impression_codes: np.ndarray  # in ascending order
    totals: np.ndarray  # one for each of `impression_codes`
    match_counts: MatchCounts
    unmatched_events: UnmatchedEvents


def attribute_responses(
    spec: LogSpec, partitions: Sequence[LogPartition]
) -> dict[str, Attribution]:
    """Return the attribution of each metric under log.responses, over all of a run's partitions."""
    return {
        metric: _attribute_metric(spec, partitions, metric) for metric in spec.settings.responses
    }


def append_responses(table: pa.Table, attributions: dict[str, Attribution]) -> pa.Table:
    """Return `table` with a column for each metric, and without the rows after any cutoff."""
    for metric, attribution in attributions.items():
        if cutoff := attribution.match_counts.cutoff:
            table = filter_keeping_nulls(table, pc.less_equal(table["timestamp"], cutoff))
        codes = _encode_impressions(table, attribution.match_columns)["code"]
        indices = search_sorted_exact(codes, attribution.impression_codes)
        # An impression with no event has the index -1, which selects the appended 0.
        table = table.append_column(metric, pa.array(np.append(attribution.totals, 0)[indices]))
    return table


def _attribute_metric(
    spec: LogSpec, partitions: Sequence[LogPartition], metric: str
) -> Attribution:
    import duckdb

    responses, kind = spec.settings.responses[metric], spec.metrics[metric].kind
    match_columns = spec.settings.get_match_columns(responses)
    parameters = {
        "within": responses.attribution_window // _MICROSECOND,
        "skew": int(responses.skew_minutes * _MICROSECONDS_PER_MINUTE),
        "by_request": "request_id" in match_columns,
    }
    # The database is on disk, so that memory use doesn't grow with the number of events.
    with (
        create_temporary_directory() as directory,
        duckdb.connect(f"{directory}/join", config=_DUCKDB_CONFIG) as database,
    ):
        database.execute(_CREATE_TABLES)
        cutoff = _load_events(spec, metric, partitions[0].event_partitions[metric], database)
        for table in _read_eligible_impressions(
            spec, partitions, match_columns, responses.attribution_window
        ):
            table = table.filter(table["timestamp"].is_valid())
            codes = _encode_impressions(table, match_columns)
            codes["item"] = encode_rows(table, ["item_id"] if "item_id" in match_columns else [])
            database.from_arrow(pa.table(codes)).insert_into("impressions")
        database.execute(_ATTRIBUTE_EVENTS, parameters)
        result = database.execute(_SELECT_FIRST_LOST_TIME, {"within": parameters["within"]})
        ((first_lost_time,),) = result.fetchall()
        result = database.execute(_SELECT_MATCH_COUNTS, {"first_lost_time": first_lost_time})
        ((attributed, early, late, unknown, has_amounts),) = result.fetchall()
        impression_codes, totals = database.sql(_SELECT_TOTALS).fetchnumpy().values()
        unmatched_events = _select_unmatched_events(spec, metric, first_lost_time, cutoff, database)
    is_binary = kind == "binary" or not (kind or responses.value or has_amounts)
    return Attribution(
        match_columns,
        impression_codes,
        np.minimum(totals, 1) if is_binary else totals,
        MatchCounts(attributed, early, late, unknown, cutoff),
        unmatched_events,
    )


def _select_unmatched_events(
    spec: LogSpec, metric: str, first_lost_time: int, cutoff: datetime | None, database: Any
) -> UnmatchedEvents:
    """Events after `cutoff` are omitted, as the impressions are."""
    settings, responses = spec.settings, spec.settings.responses[metric]
    ((last_time, has_users),) = database.sql(
        "SELECT coalesce(max(t), 0), "
        "EXISTS (FROM events WHERE user_code IS NOT NULL) FROM impressions"
    ).fetchall()
    parameters = {
        "is_unknown_lost": are_unknown_ids_lost(settings, metric),
        "first_lost_time": first_lost_time,
        "last_time": min(last_time, (cutoff - _EPOCH) // _MICROSECOND) if cutoff else last_time,
    }
    table = database.sql(_SELECT_UNMATCHED_EVENTS, params=parameters).to_arrow_table()
    days = to_days(table["t"].cast(pa.timestamp("us", "UTC")), settings.timezone)
    return UnmatchedEvents(
        table.drop_columns("t").append_column("day", days),
        get_context_columns(settings.get_match_columns(responses)),
        has_users,
        (_EPOCH + first_lost_time * _MICROSECOND).astimezone(ZoneInfo(settings.timezone)).date(),
    )


def _load_events(
    spec: LogSpec, metric: str, partitions: list[Partition], database: Any
) -> datetime | None:
    """Fill the table `events`, and return the cutoff.

    The cutoff is the latest impression time whose attribution window the events cover, or None
    if they cover that of every impression.
    """
    require_complete_event_days(spec, metric)
    responses, window = spec.settings.responses[metric], spec.window
    required = window and TimeRange(_EPOCH, window.end + responses.attribution_window)
    for partition in partitions:
        # Later partitions are read only until the watermark passes the required range.
        if (
            not required
            or partition.may_overlap(required, spec.settings.timezone)
            or _compute_watermark(database) < required.end
        ):
            for events in read_events(spec, metric, partition):
                database.from_arrow(events).insert_into("events")
    if responses.complete:
        return None
    if (watermark := _compute_watermark(database)) == _EPOCH:
        since = f" on or after {spec.days[0]}" if spec.days else ""
        raise InputError(
            f"{responses.location or 'The query'} has no '{metric}' responses{since}. "
            f"Correct log.responses.{metric}, or wait for them to arrive."
        )
    if required and watermark >= required.end:
        return None
    return watermark - responses.attribution_window


def _read_eligible_impressions(
    spec: LogSpec,
    partitions: Sequence[Partition],
    match_columns: list[str],
    attribution_window: timedelta,
) -> Iterator[pa.Table]:
    """Unless events match by request, an impression after the window may be the last touch."""
    window = spec.window
    yield from read_impressions(spec.minimal, partitions, window)
    if window and "request_id" not in match_columns:
        later = TimeRange(window.end, window.end + attribution_window)
        yield from read_impressions(spec.minimal, spec.list_partitions(spec.settings, later), later)


def _encode_impressions(table: pa.Table, match_columns: list[str]) -> dict[str, np.ndarray]:
    """Return the columns of the DuckDB table `impressions`, except `item`."""
    if LOGGED_POSITION_COLUMN in table.column_names:
        table = table.drop_columns("position").rename_columns({LOGGED_POSITION_COLUMN: "position"})
    columns = {
        "key": encode_rows(table, match_columns),
        "t": encode_rows(table, ["timestamp"]),
        "position": encode_rows(table, ["position"]),
    }
    return columns | {"code": combine_codes(list(columns.values()), len(table))}


def _compute_watermark(database: Any) -> datetime:
    """Return the time up to which the events are taken to be complete, or the epoch for none.

    It is that of the latest event which others closely precede. An isolated event may come from
    a device whose clock is wrong.
    """
    times, counts = database.sql(_SELECT_EVENTS_BY_MINUTE).fetchnumpy().values()
    if not len(times):
        return _EPOCH
    cumulative, total = counts.cumsum(), counts.sum()
    mean_gap = np.ptp(times[cumulative.searchsorted([0.1 * total, 0.9 * total])]) / (0.8 * total)
    is_dense = np.ones(len(times), bool)
    for event_count in (5, max(5, total // 200)):
        durations = times - times[cumulative.searchsorted(cumulative - event_count)]
        limit = max(_MAX_GAP_FACTOR * event_count * mean_gap, 10 * _MICROSECONDS_PER_MINUTE)
        is_dense &= durations <= limit
    return _EPOCH + int(times[is_dense][-1]) * _MICROSECOND
