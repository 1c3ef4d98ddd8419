"""Selects a batch's features as the text or the numbers that a model or a function takes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError
from offab.log.pool_features import UNTYPED, resolve_untyped
from offab.policies.retrievers.base import PoolBatch
from offab.sources.parsing import Column, ColumnValueError, find_first_value, is_text, to_numbers

_MAX_EXACT_FLOAT = 2**53
# Text that parses as a number, but is as likely to be a category: a code, or a flag as a word.
_CODE_PATTERN = r"^\s*(0\d+|(?i:y|n|t|f|yes|no))\s*$"


def select_stored_features(batch: PoolBatch, names: list[str]) -> pa.Table:
    """Return the entries' columns `names`, with ids as stored and untyped text as text."""
    entries = replace(batch, integer_ids=(), keeps_untyped=True).select_entries(names)
    return pa.table({name: _convert_column(entries[name], "text") for name in names})


def select_features(
    batch: PoolBatch, kinds: Mapping[str, str | None], source: str, *, is_strict: bool = True
) -> pa.Table:
    """Return the entries' columns `kinds`, for the policy that `source` describes.

    Args:
        kinds: `text`, `number`, or None to keep the stored type. Numbers that are needed as text
            are left to the worker, which knows the model's categories.
        is_strict: Whether to raise InputError for untyped text that has two meanings and no kind.
    """
    integer_ids = [name for name in batch.integer_ids if kinds.get(name) != "text"]
    batch = replace(batch, integer_ids=integer_ids, keeps_untyped=True)
    entries, columns = batch.select_entries(list(kinds)), {}
    for name, kind in kinds.items():
        try:
            if kind is None and is_strict and entries[name].type == UNTYPED:
                _reject_codes(name, resolve_untyped(entries[name], as_text=True))
            columns[name] = _convert_column(entries[name], kind)
        except ColumnValueError as error:
            raise InputError(f"{source}: the feature '{name}' {error}") from None
    return pa.table(columns)


def _reject_codes(name: str, text: Column) -> None:
    if example := find_first_value(text, pc.match_substring_regex(text, _CODE_PATTERN)):
        raise ColumnValueError(
            f"holds {example!r} in a file without types, and the model doesn't record whether it "
            f"takes text or numbers. Set `types: {{{name}: text}}` or `types: {{{name}: number}}`."
        )


def _convert_column(stored: Column, kind: str | None) -> Column:
    column = resolve_untyped(stored, as_text=kind == "text")
    if kind == "number" and is_text(column):
        try:
            column = to_numbers(column)
        except ColumnValueError as error:
            raise ColumnValueError(
                f"is taken as numbers, but {error} If the model was trained on the codes of its "
                "categories, list them under `categories`."
            ) from None
    if kind == "text" and pa.types.is_boolean(column.type) and column.null_count:
        return column.dictionary_encode()  # otherwise it is sent as floats, and True becomes "1"
    is_integer = pa.types.is_integer(stored.type)
    may_be_rounded = stored.null_count if is_integer else column.type != stored.type
    if kind and may_be_rounded and _has_large_numbers(column):
        # The worker gets a dictionary as Python integers, which lose no digits beside a null.
        with suppress(pa.ArrowInvalid):
            integers = stored if is_integer else resolve_untyped(stored, True).cast(pa.int64())
            return integers.dictionary_encode()
    return column


def _has_large_numbers(column: Column) -> bool:
    if is_text(column):
        return False
    return any(abs(bound or 0) >= _MAX_EXACT_FLOAT for bound in pc.min_max(column).as_py().values())
