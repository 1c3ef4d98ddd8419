"""CSV output that prevents formula injection and distinguishes null from an empty string."""

import csv
import io
from collections.abc import Iterable


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV text, with None as an unquoted empty field.

    Strings are always quoted, so a spreadsheet that splits on ";" finds no formula inside one.
    """
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_STRINGS).writerows(
        map(_escape_formula, row) for row in rows
    )
    return buffer.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
