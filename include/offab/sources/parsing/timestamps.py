"""Parses timestamps and dates in any common notation, and rejects those that are ambiguous."""

import re
import warnings
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.sources.parsing.columns import (
    Column,
    ColumnValueError,
    decode_dictionary,
    find_first_value,
    matches_all,
    to_text,
)

UTC_TIMESTAMP = pa.timestamp("us", "UTC")
_NAIVE_TIMESTAMP = pa.timestamp("us")
_OFFSET_PATTERN = r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$"
_COMPACT_DATE_PATTERN = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)"
_ISO_REPLACEMENTS = (
    (r"^(\d{4})[/.](\d\d?)[/.](\d\d?)", r"\1-\2-\3"),
    (r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1"),
    (r"^(\d{4})-(\d)-", r"\1-0\2-"),
    (r"^(\d{4}-\d\d)-(\d)\b", r"\1-0\2"),
    (r" (\d:)", r" 0\1"),
    (r"(:\d\d)[.,](\d{1,6})\d*", r"\1.\2"),
    (r" ?(UTC|GMT|z)$", "Z"),
    (r" ([+-]\d\d:?\d\d)$", r"\1"),
)


def to_timestamps(
    column: Column, source_timezone: str = "UTC", timestamp_format: str | None = None
) -> Column:
    """Return `column` as timestamp[us, UTC].

    Args:
        source_timezone: The time zone of values that have no offset.
        timestamp_format: A strptime format for text. By default it is detected.
    """
    column = decode_dictionary(column)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _to_utc(column, source_timezone)
    if column.null_count == len(column):
        return pa.nulls(len(column), UTC_TIMESTAMP)
    if timestamp_format:
        return _parse_with_formats(to_text(column), [timestamp_format], source_timezone)
    if pa.types.is_floating(column.type):
        return _parse_epoch(pc.if_else(pc.is_nan(column), None, column))
    text = to_text(column)
    if matches_all(text, _COMPACT_DATE_PATTERN + r"(\d{6})?$"):
        text = pc.replace_substring_regex(text, _COMPACT_DATE_PATTERN, r"\1-\2-\3")
        text = pc.replace_substring_regex(text, r"(-\d\d)(\d\d)(\d\d)(\d\d)$", r"\1 \2:\3:\4")
    elif pa.types.is_integer(column.type):
        return _parse_epoch(column)
    elif matches_all(text, r"^\d{1,18}$"):
        return _parse_epoch(text.cast(pa.int64()))
    elif matches_all(text, r"^\d+([.,]\d+)?$"):
        return _parse_epoch(pc.replace_substring(text, ",", ".").cast(pa.float64()))
    return _parse_text(text, source_timezone)


def to_days(timestamps: Column, timezone: str = "UTC") -> Column:
    """Return the date32 of each UTC timestamp in `timezone`."""
    if timezone != "UTC":
        timestamps = pc.add(timestamps, _compute_utc_offsets(timestamps, timezone))
    return timestamps.cast(_NAIVE_TIMESTAMP).cast(pa.date32())


def count_by_hour(timestamps: Column) -> Counter[int]:
    """Return the number of timestamps in each hour, keyed by whole hours since the epoch."""
    counts = pc.divide(timestamps.drop_null().cast(pa.int64()), 3600 * 10**6).value_counts()
    return Counter(dict(zip(*(field.to_pylist() for field in counts.flatten()), strict=True)))


def _compute_utc_offsets(timestamps: Column, timezone: str) -> Column:
    """Use zoneinfo, since Arrow lacks some zones. Offsets change only on a quarter of an hour."""
    tzinfo = datetime.strptime(timezone, "%z").tzinfo if timezone[0] in "+-" else ZoneInfo(timezone)
    assert tzinfo
    quarters = pc.floor_temporal(timestamps.cast(_NAIVE_TIMESTAMP), 15, "minute")
    distinct = pc.unique(quarters).drop_null()
    times = distinct.to_numpy().clip(np.datetime64("1000"), np.datetime64("9000")).tolist()
    if timestamps.type.tz:
        offsets = [time.replace(tzinfo=UTC).astimezone(tzinfo).utcoffset() for time in times]
    else:
        offsets = list(map(tzinfo.utcoffset, times))
    return pa.array(offsets, pa.duration("us")).take(pc.index_in(quarters, distinct))


def _to_utc(timestamps: Column, source_timezone: str) -> Column:
    if getattr(timestamps.type, "tz", None) is None:
        timestamps = timestamps.cast(_NAIVE_TIMESTAMP, safe=False)
        if source_timezone != "UTC":
            timestamps = pc.subtract(timestamps, _compute_utc_offsets(timestamps, source_timezone))
    return timestamps.cast(UTC_TIMESTAMP, safe=False)


def _parse_epoch(values: Column) -> Column:
    """The magnitude identifies the unit, from seconds to nanoseconds, up to the year 5000."""
    magnitudes = pc.abs(values.cast(pa.float64(), safe=False))
    if (example := find_first_value(values, pc.greater(magnitudes, 9e18))) is not None:
        raise ColumnValueError(
            f"holds {example}, which isn't a time. Use ISO 8601, or epoch seconds."
        )
    low, high = pc.min_max(magnitudes).as_py().values()
    # A spreadsheet counts days from 1900, so these are the years 2000 to 2064.
    is_serial_date_range = low and low > 36_500 and high < 60_000
    if is_serial_date_range and pc.any(pc.not_equal(pc.floor(magnitudes), magnitudes)).as_py():
        raise ColumnValueError(
            f"holds {low}, a spreadsheet's count of days. Format the column as dates."
        )
    factor = pc.if_else(
        pc.less(magnitudes, 1e11), 10**6, pc.if_else(pc.less(magnitudes, 1e14), 10**3, 1)
    )
    divisor = pc.if_else(pc.less(magnitudes, 1e17), 1, 10**3)
    if pa.types.is_floating(values.type):
        scaled = pc.round(pc.multiply(values.cast(pa.float64()), factor)).cast(pa.int64())
    else:
        scaled = pc.multiply(values.cast(pa.int64()), factor)
    return pc.divide(scaled, divisor).cast(UTC_TIMESTAMP)


def _parse_text(text: Column, source_timezone: str) -> Column:
    with suppress(pa.ArrowInvalid):
        return _parse_iso(text, source_timezone)
    distinct = normalized = pc.unique(text).drop_null()
    for pattern, replacement in _ISO_REPLACEMENTS:
        normalized = pc.replace_substring_regex(normalized, pattern, replacement)
    try:
        timestamps = _parse_iso(normalized, source_timezone)
    except pa.ArrowInvalid:
        formats = _infer_formats(distinct[0].as_py())
        timestamps = _parse_with_formats(distinct, formats, source_timezone)
    return timestamps.take(pc.index_in(text, distinct))


def _parse_iso(text: Column, source_timezone: str) -> Column:
    has_offset = pc.match_substring_regex(text, _OFFSET_PATTERN)
    aware = pc.if_else(has_offset, text, None).cast(UTC_TIMESTAMP)
    naive = pc.if_else(has_offset, None, text).cast(_NAIVE_TIMESTAMP)
    return pc.coalesce(aware, _to_utc(naive, source_timezone))


def _infer_formats(example: str) -> list[str]:
    """Return the strptime formats that `example` may have."""
    from pandas.tseries.api import guess_datetime_format

    meridiem = re.search(r" ?[AP]M$", example, re.IGNORECASE)  # pandas fails on 12 AM
    with warnings.catch_warnings(action="ignore"):
        inferred = guess_datetime_format(example[: meridiem.start()] if meridiem else example)
    if inferred and meridiem:
        inferred = inferred.replace("%H", "%I") + meridiem[0][:-2] + "%p"
    if inferred is None or inferred.startswith("%Y"):
        return [inferred or "ISO8601"]
    if "%m" not in inferred:  # the month is a name, which may be abbreviated
        return [inferred.replace("%B", "%b"), inferred.replace("%b", "%B")]
    return [inferred, inferred.replace("%d", "%_").replace("%m", "%d").replace("%_", "%m")]


def _parse_with_formats(text: Column, formats: list[str], source_timezone: str) -> Column:
    """Use the format that parses every value. If two do, their results must be equal."""
    results = [_parse_with_format(text, candidate, source_timezone) for candidate in formats]
    best, *alternatives = sorted(results, key=lambda timestamps: timestamps.null_count)
    if example := find_first_value(text, best.is_null()):
        raise ColumnValueError(
            f"holds {example!r}, which isn't a time, or isn't in the format of the other values. "
            "Use ISO 8601 (2026-03-01T09:30:00Z) or epoch seconds, or set log.timestamp_format."
        )
    for alternative in alternatives:
        if alternative.null_count == best.null_count and (
            example := find_first_value(text, pc.not_equal(best, alternative))
        ):
            raise ColumnValueError(
                f"holds {example!r}, in which the day or the month may come first. Use ISO 8601, "
                f"or set log.timestamp_format to '{formats[0]}' or '{formats[1]}'."
            )
    return best


def _parse_with_format(text: Column, timestamp_format: str, source_timezone: str) -> Column:
    """Return null for a value that doesn't match `timestamp_format`."""
    import pandas as pd

    has_offset = "%z" in timestamp_format.lower() or timestamp_format.endswith(
        ("Z", "UTC", "GMT", "ISO8601")
    )
    try:
        timestamps = pd.to_datetime(
            text.to_pandas(), format=timestamp_format, errors="coerce", utc=has_offset
        )
    except ValueError as error:
        raise ColumnValueError(
            f"can't be read as '{timestamp_format}': {error}. Correct the format."
        ) from None
    return _to_utc(pa.array(timestamps), source_timezone)
