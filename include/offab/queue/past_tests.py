"""Reading a table of past online tests. docs/queue.md describes its columns."""

import datetime as dt
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from offab.config.tags import MAX_TAGS, TagValue, parse_tag_value
from offab.errors import InputError

MAX_TESTS = 10_000
_RESULT_COLUMNS = ("uplift", "uplift_low", "uplift_high")
_TEXT_COLUMNS = ("candidate", "version", "experiment", "control", "broken_guardrails")
_RESERVED_COLUMNS = (*_RESULT_COLUMNS, *_TEXT_COLUMNS, "baseline", "date")
_CONTROL_PREFIX = "control_"
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?\s*%?")
# What people type for "no guardrail was broken", in lower case.
_NO_GUARDRAIL = (
    "",
    "-",
    "\N{EN DASH}",
    "\N{EM DASH}",
    "0",
    "false",
    "n/a",
    "na",
    "no",
    "none",
    "null",
)


@dataclass(frozen=True)
class PastTest:
    """One row. The uplift and its bounds are text, because they may be percentages."""

    location: str  # the file and the row, for error messages
    candidate: str
    result: tuple[str, ...]  # uplift, low, high; empty in a row that only describes a control
    version: str | None = None
    experiment: str | None = None
    control: str | None = None
    baseline: float | None = None  # the goal's value in the control group
    date: dt.date | None = None
    broken_guardrails: list[str] = field(default_factory=list)
    tags: dict[str, TagValue] = field(default_factory=dict)
    control_tags: dict[str, TagValue] = field(default_factory=dict)


def read_past_tests(path: str) -> list[PastTest]:
    """Return each row of a table in any format that a log may have."""
    from offab.sources.files import require_files
    from offab.sources.formats import open_file

    tests: list[PastTest] = []
    for file in require_files(path, Path()):
        with open_file(file, ["candidate", *_RESULT_COLUMNS]) as reader:
            for name in ("candidate", *_RESULT_COLUMNS):
                reader.require_column(name, "Rename the column.")
            reserved = {reader.find_column(name): name for name in _RESERVED_COLUMNS}
            names = {
                column: reserved.get(column, column.strip())
                for column in reader.stored_columns
                if column.strip() and not column.startswith(("Unnamed: ", "__index_level_"))
            }
            names |= _match_control_columns(names)
            if len(names) > MAX_TAGS:
                raise InputError(f"{reader.name} has over {MAX_TAGS} columns. Remove some.")
            row_number = 0
            for batch in reader.read_batches(names):
                if len(tests) + len(batch) > MAX_TESTS:
                    raise InputError(f"{path} has over {MAX_TESTS:,} rows. Give one row per test.")
                for row in batch.to_pylist():
                    row_number += 1
                    cells = {
                        name: _format_cell(row[column], name, reader.decimal_comma)
                        for column, name in names.items()
                    }
                    tests.append(_parse_row(cells, f"{reader.name}, row {row_number:,}"))
    if not any(test.result for test in tests):
        raise InputError(f"{path} has no row with an uplift. Give one row per test.")
    return tests


def _match_control_columns(names: Mapping[str, str]) -> dict[str, str]:
    """Return the name control_NAME for each column that has it in another case or with spaces."""
    from offab.sources.formats.reader import normalize_column_name

    control_names = [f"{_CONTROL_PREFIX}{name}" for name in names.values()]
    by_normalized_name = {normalize_column_name(name): name for name in control_names}
    return {
        column: by_normalized_name.get(normalize_column_name(name), name)
        for column, name in names.items()
        if name not in control_names
    }


def _format_cell(value: Any, name: str, has_decimal_comma: bool) -> str:
    """Return a cell of the column `name` as text, and a missing value as ""."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = ";".join(map(str, value)) if isinstance(value, list) else str(value).strip()
    number = text.replace("\N{MINUS SIGN}", "-")
    if name in _TEXT_COLUMNS or not _NUMBER.fullmatch(number):
        return text
    number = "".join(number.split())
    return number.replace(",", ".") if has_decimal_comma else number


def _parse_row(cells: Mapping[str, str], location: str) -> PastTest:
    if not cells["candidate"]:
        raise InputError(f"{location}: the column 'candidate' is empty. Name the tested model.")
    result = tuple(cells[name] for name in _RESULT_COLUMNS)
    if any(result) and not all(result):
        raise InputError(
            f"{location}: the column '{_RESULT_COLUMNS[result.index('')]}' is empty. Give the "
            "uplift and both bounds of its 95% interval."
        )
    values: dict[str, Any] = {}
    for name, text in cells.items():
        if text and name not in (*_RESULT_COLUMNS, *_TEXT_COLUMNS):
            try:
                values[name] = _parse_cell(name, text)
            except ValueError as error:
                raise InputError(f"{location}, column '{name}': {error}.") from None
    baseline, date = values.pop("baseline", None), values.pop("date", None)
    guardrails = map(str.strip, cells.get("broken_guardrails", "").split(";"))
    # control_ndcg is the control's metric only beside a column ndcg.
    control_columns = {f"{_CONTROL_PREFIX}{name}": name for name in cells}
    return PastTest(
        location=location,
        candidate=cells["candidate"],
        result=result if all(result) else (),
        version=cells.get("version") or None,
        experiment=cells.get("experiment") or None,
        control=cells.get("control") or None,
        baseline=baseline,
        date=date,
        broken_guardrails=[name for name in guardrails if name.casefold() not in _NO_GUARDRAIL],
        tags={name: value for name, value in values.items() if name not in control_columns},
        control_tags={
            control_columns[name]: value
            for name, value in values.items()
            if name in control_columns
        },
    )


def _parse_cell(name: str, text: str) -> TagValue | dt.date:
    if name == "date":
        try:
            return dt.datetime.fromisoformat(text).date()
        except ValueError:
            raise ValueError(f"{text[:40]!r} isn't a date such as 2026-03-01") from None
    if text.endswith("%") and not isinstance(percent := parse_tag_value(text[:-1]), str):
        return float(Decimal(str(percent)) / 100)
    value = parse_tag_value(text)
    if name == "baseline" and isinstance(value, str):
        raise ValueError(f"{text[:40]!r} isn't the control's value of the goal, such as 0.05")
    return value
