"""The rules that every row must satisfy, derived from the columns that a run reads."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from offab.limits import MAX_POSITIONS
from offab.log.spec import LogSpec
from offab.storage.partitioning import WEIGHT_COLUMN

RuleKind = Literal[
    "not_null",
    "position",
    "probability",
    "finite",
    "binary",
    "count",
    "weight",
    "unique_row",
    "unique_position",
    "unique_item",
]

_MAX_FLOAT = sys.float_info.max
_NAME_TEMPLATES: dict[RuleKind, str] = {
    "not_null": "{} has no empty cells",
    "position": "{} is within a list",
    "probability": "{} is a probability above 0",
    "finite": "{} is finite",
    "binary": "{} is 0 or 1",
    "count": "{} is a whole number from 0",
    "weight": "{} is above 0",
    "unique_row": "no row is a duplicate",
    "unique_position": "a request has one item at each position",
    "unique_item": "a request shows an item once",
}
_RANGES: dict[RuleKind, dict[str, Any]] = {
    "position": {"min_value": 1, "max_value": MAX_POSITIONS},
    "probability": {"min_value": 0, "strict_min": True, "max_value": 1},
    "finite": {"min_value": -_MAX_FLOAT, "max_value": _MAX_FLOAT},
    "weight": {"min_value": 0, "strict_min": True, "max_value": _MAX_FLOAT},
}


@dataclass(frozen=True)
class Rule:
    """A constraint on one column or, if `column` is empty, a uniqueness constraint on several."""

    kind: RuleKind
    column: str = ""

    @property
    def name(self) -> str:
        """The name of its check in a run's result."""
        column = "log.weight" if self.column == WEIGHT_COLUMN else self.column
        return _NAME_TEMPLATES[self.kind].format(column)

    @property
    def expectation(self) -> tuple[str, dict[str, Any]]:
        """The name of a class in great_expectations.expectations, and its arguments."""
        arguments = {"column": self.column or self.derived_column}
        if self.kind in _RANGES:
            return "ExpectColumnValuesToBeBetween", arguments | _RANGES[self.kind]
        if self.kind == "binary":
            return "ExpectColumnValuesToBeInSet", arguments | {"value_set": [0.0, 1.0]}
        if self.kind == "count":
            return "ExpectColumnPairValuesToBeEqual", {
                "column_A": self.column,
                "column_B": self.derived_column,
                "ignore_row_if": "either_value_is_missing",
            }
        if self.kind == "not_null":
            return "ExpectColumnValuesToNotBeNull", arguments
        return "ExpectColumnValuesToBeUnique", arguments

    @property
    def derived_column(self) -> str:
        """The name of the column that is computed for a count or uniqueness rule."""
        return f"_{self.kind} {self.column}"


def list_rules(spec: LogSpec) -> list[Rule]:
    """Return the distinct rules for `spec`, in the order in which they are reported."""
    return list(dict.fromkeys(_iter_rules(spec)))


def _iter_rules(spec: LogSpec) -> Iterator[Rule]:
    settings = spec.settings
    declared = [name for name, source_column in settings.columns if source_column]
    for column in (*declared, *spec.label_columns, *spec.metrics, *spec.propensity_columns):
        yield Rule("not_null", column)
    yield Rule("position", "position")
    for column, metric in spec.metrics.items():
        yield Rule(metric.kind if metric.kind in ("binary", "count") else "finite", column)
    for column in spec.propensity_columns:
        yield Rule("probability", column)
    if settings.weight:
        yield from (Rule("not_null", WEIGHT_COLUMN), Rule("weight", WEIGHT_COLUMN))
    yield Rule("unique_row")
    if "request_id" in declared:
        if settings.has_positions or spec.is_ranked:
            yield Rule("unique_position")
        yield Rule("unique_item")
    elif spec.is_ranked and not settings.has_positions and {"user_id", "timestamp"} <= {*declared}:
        yield Rule("unique_position")  # the user id and the timestamp identify the request
