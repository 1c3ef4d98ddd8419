"""Runs the Great Expectations suite in log.expectations, on the log's own column names."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from great_expectations.exceptions import GreatExpectationsError
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

from offab.errors import InputError
from offab.log.columns import RAW_PREFIX
from offab.log.reader import read_log
from offab.log.scan import scan_partition
from offab.log.spec import LogSpec
from offab.quality.suite import get_exception_message, validate_frame
from offab.results import QualityCheck
from offab.sources.base import Partition
from offab.sources.files import require_files
from offab.sources.formats.reader import Reader
from offab.sources.parsing import Column, ColumnValueError, to_numbers
from offab.storage.partitioning import PINNED_COLUMN
from offab.storage.spill import concat_tables

MAX_SUITE_BYTES = 2**22
# The expectations whose outcome for a row depends on no other row, so that batches can be summed.
_ROW_WISE_PATTERN = re.compile(
    r"expect_column_values_to_(not_)?(be_(between|in_set|null|\w+_parseable)|match_\w+)"
    r"|expect_column_value_lengths_to_(be_between|equal)"
    r"|expect_column_pair_values_(a_to_be_greater_than_b|to_be_equal|to_be_in_set)"
    r"|expect_multicolumn_(sum_to_equal|values_to_be_equal)"
    r"|expect_select_column_values_to_be_unique_within_record"
)


def run_custom_suite(spec: LogSpec, partitions: Sequence[Partition]) -> list[QualityCheck]:
    """Return a check for each expectation, evaluated on the whole window.

    Row-wise expectations are streamed. The columns of the others are held in memory.
    """
    expectations, reader = _load_expectations(spec), _open_first_reader(spec, partitions)
    columns = [_list_columns(expectation, reader.columns) for expectation in expectations]
    counts = {
        index: Counter[str]()
        for index, expectation in enumerate(expectations)
        if _ROW_WISE_PATTERN.fullmatch(expectation.expectation_type)
    }
    row_wise_expectations = [expectations[index] for index in counts]
    retained_columns = sorted(
        {name for index, names in enumerate(columns) if index not in counts for name in names}
    )
    retained_tables, row_count = [], 0
    for table in _read_raw_columns(spec, partitions, sorted(set().union(*columns)), reader):
        results = _validate(spec, table.to_pandas(), row_wise_expectations)
        for counter, result in zip(counts.values(), results, strict=True):
            counter.update(
                {
                    key: value
                    for key, value in result.result.items()
                    if key.endswith("_count") and value
                }
            )
        retained_tables.append(table.select(retained_columns))
        row_count += len(table)
    retained = concat_tables(retained_tables) if retained_columns else None

    def check_expectation(index: int, expectation: Any) -> QualityCheck:
        if index in counts:
            return _check_row_counts(expectation, counts[index])
        if columns[index] and retained:
            frame = retained.select(columns[index]).to_pandas()
        elif "row_count" in expectation.expectation_type:
            frame = pd.DataFrame(index=range(row_count))
        else:
            frame = pd.DataFrame(columns=reader.columns)
        (result,) = _validate(spec, frame, [expectation])
        observed = result.result.get("observed_value")
        # A value that isn't a number may be a user's id, which a report must not contain.
        detail = f"It found {observed:g}." if isinstance(observed, int | float) else ""
        failing_rows = result.result.get("unexpected_count") or 0
        return _make_check(expectation, result.success, failing_rows, detail)

    return [check_expectation(index, expectation) for index, expectation in enumerate(expectations)]


def _load_expectations(spec: LogSpec) -> list[Any]:
    path = spec.settings.expectations or ""
    files = require_files(path, spec.root)
    if len(files) > 1 or files[0].size > MAX_SUITE_BYTES:
        raise InputError(
            f"log.expectations must name one file, of {MAX_SUITE_BYTES >> 20} MB at most, but "
            f"{path} matches {len(files)}, of {sum(file.size for file in files):,} bytes."
        )
    try:
        with files[0].open() as stream:
            suite = json.load(stream)
        # An ExpectationSuite would silently drop the expectations that it doesn't know.
        return [
            ExpectationConfiguration(**entry).to_domain_obj() for entry in suite["expectations"]
        ]
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        GreatExpectationsError,
    ) as error:
        raise InputError(
            f"{path} isn't a Great Expectations suite: {' '.join(str(error).split())[:300]}. "
            "Save the suite's `to_json_dict()` as JSON."
        ) from None


def _open_first_reader(spec: LogSpec, partitions: Sequence[Partition]) -> Reader:
    """Return the first reader that has rows. It is closed, so only its schema is valid."""
    readers = []

    def record_reader(reader: Reader) -> dict[str, str]:
        readers.append(reader)
        return {"first": reader.columns[0]}

    expected_columns = [spec.settings.columns.item_id, *spec.metrics]
    for partition in partitions:
        batches = scan_partition(
            spec, spec.settings, partition, None, record_reader, bool, 1, expected_columns
        )
        if next(batches, False):
            break
    return readers[-1]


def _list_columns(expectation: Any, source_columns: list[str]) -> list[str]:
    """Return the columns whose values it reads, with those of `source_columns` in its condition."""
    expectation_type, arguments = expectation.expectation_type, expectation.configuration.kwargs
    if expectation_type.startswith(("expect_table_column", "expect_column_to_exist")):
        return []
    names = [arguments.get(key) for key in ("column", "column_A", "column_B")]
    condition = str(arguments.get("row_condition") or "")
    names += [
        name for name in source_columns if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", condition)
    ]
    return list(dict.fromkeys(filter(None, [*names, *(arguments.get("column_list") or ())])))


def _read_raw_columns(
    spec: LogSpec, partitions: Sequence[Partition], names: list[str], first_reader: Reader
) -> Iterator[pa.Table]:
    """Yield the unpinned impressions, with the source's own values except for the timestamp."""
    raw_spec = replace(spec.minimal, raw_columns=names)
    for rows in (rows for partition in partitions for rows in read_log(raw_spec, partition)):
        if PINNED_COLUMN in rows.column_names:
            rows = rows.filter(pc.invert(rows[PINNED_COLUMN]))
        table = rows.select([RAW_PREFIX + name for name in names])
        if names:  # renaming no columns would lose the row count
            table = table.rename_columns(names)
        for index, name in enumerate(names):
            if name == spec.settings.columns.timestamp:
                table = table.set_column(index, name, rows["timestamp"])
            elif first_reader.is_untyped:
                column = _infer_type(table[name], first_reader.decimal_comma)
                table = table.set_column(index, name, column)
        yield table


def _infer_type(text: Column, decimal_comma: bool) -> Column:
    """A column of numbers becomes numeric, unless it has codes such as 007."""
    if not pc.any(pc.match_substring_regex(text, r"^0\d")).as_py():
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.int64())
        with suppress(ColumnValueError):
            return to_numbers(text, decimal_comma=decimal_comma)
    return text


def _validate(spec: LogSpec, frame: pd.DataFrame, expectations: list[Any]) -> list[Any]:
    results = validate_frame(frame, expectations, "BASIC")
    for expectation, result in zip(expectations, results, strict=True):
        if message := get_exception_message(result):
            raise InputError(
                f"{spec.settings.expectations}: {_get_check_name(expectation)} can't run. "
                f"Correct it, or remove it.\n    {message.strip()[:300]}"
            )
    return results


def _check_row_counts(expectation: Any, counts: Counter[str]) -> QualityCheck:
    """`mostly` is a share of the whole log, not of each batch."""
    evaluated = counts["element_count"] - counts["missing_count"]
    failing = counts["unexpected_count"]
    passed = not failing or (evaluated - failing) / evaluated >= expectation.mostly
    return _make_check(expectation, passed, failing, f"{failing:,} of {evaluated:,} rows break it.")


def _make_check(expectation: Any, passed: bool, failing_rows: int, detail: str) -> QualityCheck:
    name = _get_check_name(expectation)
    if passed:
        message = detail if failing_rows else ""
    else:
        message = f"Your expectation {name} isn't met. {detail}".strip()
    return QualityCheck(
        name=name,
        passed=passed,
        failing_rows=failing_rows,
        message=message,
        is_warning=expectation.severity != "critical",
    )


def _get_check_name(expectation: Any) -> str:
    columns = ", ".join(_list_columns(expectation, [])) or getattr(expectation, "column", "")
    suffix = f"({columns})" if columns else ""
    return expectation.description or expectation.expectation_type + suffix
