"""Infers a project's settings from the first rows of its log."""

import os
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from offab.config.log import UNDECIDED
from offab.errors import InputError
from offab.limits import MAX_METRICS
from offab.scaffold.column_names import (
    AMOUNT_WORDS,
    GOAL_WORDS,
    PROBABILITY_PATTERN,
    PRODUCTION_PATTERN,
    SYNONYMS,
    find_synonym,
    find_word_index,
    has_word,
)
from offab.scaffold.draft import ProjectDraft
from offab.scaffold.list_columns import flatten_list_columns
from offab.sources.factory import create_source
from offab.sources.formats.reader import Reader, normalize_column_name
from offab.sources.parsing import Column, to_numbers

_SAMPLE_ROWS = 5_000
_MISSING_COLUMN_REMEDIES = {
    "user_id": "If the log has one, set log.columns.user_id, or intervals will be too narrow.",
    "request_id": "If the log has one, set log.columns.request_id.",
    "position": "If a request shows several items, set log.columns.position.",
}


def infer_project(log_path: str, project_directory: Path) -> ProjectDraft:
    """Return the settings that the log suggests. `log_path` starts at the working directory."""
    source = create_source(log_path, Path.cwd())
    words = " ".join(SYNONYMS.values()).split()
    expected_columns = [*words, *(f"{word}_id" for word in words)]
    reader_context, *_ = source.open_readers(source.list_partitions()[0], expected_columns).values()
    with reader_context as reader:
        sample = _read_sample(reader)
    draft = ProjectDraft(log={"path": _to_project_path(log_path, project_directory)})
    sample = flatten_list_columns(sample, draft)
    source_columns = _infer_columns(sample, draft, reader.name)
    numbers = {
        name: _parse_numbers(column, reader.decimal_comma)
        for name, column in sample.items()
        if name not in source_columns.values()
    }
    position = source_columns.get("position")
    if position and pc.min(_parse_numbers(sample[position])).as_py() == 0:
        draft.log["first_position"] = 0
    _infer_production(numbers, draft)
    _infer_metrics(
        {name: column for name, column in numbers.items() if name not in draft.propensity_columns},
        draft,
    )
    return draft


def _read_sample(reader: Reader) -> dict[str, Column]:
    names = [name for name in reader.columns if name.strip() and reader.columns.count(name) == 1]
    table = next(reader.read_batches(names, _SAMPLE_ROWS), None)
    if table is None:
        raise InputError(f"{reader.name} is empty: it has no rows. Name a file that has some.")
    return {name: table[name][:_SAMPLE_ROWS] for name in names}


def _to_project_path(log_path: str, project_directory: Path) -> str:
    """A URL, or an absolute path outside the project, stays absolute."""
    if "://" in log_path:
        return log_path
    path, root = Path(log_path).resolve(), project_directory.resolve()
    is_external = Path(log_path).is_absolute() and not path.is_relative_to(root)
    return str(path) if is_external else os.path.relpath(path, root)


def _infer_columns(
    sample: Mapping[str, Column], draft: ProjectDraft, source_name: str
) -> dict[str, str]:
    """Set `draft.columns`, and return the sample's name for each canonical column that it has."""
    source_columns: dict[str, str] = {}
    for name in SYNONYMS:
        unassigned = [column for column in sample if column not in source_columns.values()]
        column = find_synonym(name, unassigned)
        if name == "item_id":
            column = draft.columns.pop(name, column)
        elif name == "request_id" and "items" in draft.log and "id" in sample:
            column = column or "id"
        if name == "item_id" and draft.log.get("items") == UNDECIDED:
            continue
        if column:
            source_columns[name] = column
            if normalize_column_name(column) != name and column != draft.log.get("items"):
                draft.columns[name] = column.strip()
                draft.warnings.append(f"'{column}' is taken for {name}.")
        elif name == "item_id":
            options = ", ".join(option[:60] for option in list(sample)[:20])
            draft.warnings.append(
                f"Set log.columns.item_id to one of {source_name}'s columns: {options}."
            )
        elif not (name == "position" and "items" in draft.log):
            draft.columns[name] = None
            if name in _MISSING_COLUMN_REMEDIES:
                draft.warnings.append(f"No {name} was found. {_MISSING_COLUMN_REMEDIES[name]}")
    return source_columns


def _parse_numbers(column: Column, decimal_comma: bool = False) -> Column:
    """Return only the values that are numbers."""
    return to_numbers(column, decimal_comma=decimal_comma, lenient=True).drop_null()


def _infer_production(numbers: Mapping[str, Column], draft: ProjectDraft) -> None:
    columns = [name for name in numbers if PROBABILITY_PATTERN.search(name) and len(numbers[name])]
    columns.sort(key=lambda name: not PRODUCTION_PATTERN.search(name))
    if columns and draft.ranking_score and not PRODUCTION_PATTERN.search(columns[0]):
        columns = []  # lists that are sorted by a score are deterministic, and have no propensities
    draft.propensity_columns = columns
    if columns:
        warning = (
            f"'{columns[0]}' is taken for the probability that production showed the "
            "item at its position. A predicted probability of a click is not that."
        )
    elif draft.ranking_score:
        warning = f"Production is taken to show the top items by '{draft.ranking_score}'."
    else:
        draft.is_production_unknown = True
        warning = (
            "No propensities were found, so production is declared unknown. If you have its "
            "scores or its formula, declare them: the estimates will be more certain."
        )
    draft.warnings.append(warning)


def _infer_metrics(numbers: Mapping[str, Column], draft: ProjectDraft) -> None:
    binary = [
        name
        for name, column in numbers.items()
        if name not in draft.chosen and pc.all(pc.is_in(column, pa.array([0.0, 1.0]))).as_py()
    ]
    numeric = [name for name, column in numbers.items() if len(column)]
    goals = [name for name in (*draft.chosen, *binary) if has_word(name, GOAL_WORDS)]
    goals += [
        name for name in numeric if normalize_column_name(name).removesuffix("s") in GOAL_WORDS
    ]
    goals.sort(key=lambda name: find_word_index(name, GOAL_WORDS))
    amounts = [name for name in numeric if has_word(name, AMOUNT_WORDS)]
    metrics = [*goals, *amounts] or binary[:1]
    draft.metrics = list(dict.fromkeys(metrics))[:MAX_METRICS] or draft.metrics
    draft.warnings.append(
        f"'{metrics[0]}' is taken for the goal."
        if metrics
        else "No response was found. Name its column in metrics, or its table in log.responses."
    )
