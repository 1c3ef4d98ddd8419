"""Removes users' rows from a result, before it is stored beyond the run's working files."""

from typing import Any

from offab.errors import remove_examples
from offab.results.base import Record


def remove_example_rows[T: Record](record: T) -> T:
    """Return a copy of `record` in which no `message`, at any depth, has example lines."""
    return _redact_value(record)


def _redact_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_redact_value, value))
    if not isinstance(value, Record):
        return value
    changes = {
        name: remove_examples(field) if isinstance(field, str) else _redact_value(field)
        for name, field in value
        if name == "message" or isinstance(field, list | Record)
    }
    return value.model_copy(update=changes) if changes else value
