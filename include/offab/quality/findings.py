"""What the checks measured on a set of rows. Findings merge with `+`, in any order."""

from datetime import date, datetime
from typing import Annotated, Any

from pydantic import BaseModel

from offab.log.match_counts import LossCluster, MatchCounts
from offab.stats.mergeable import KEEP_FIRST, Mergeable, merge_with

MAX_EXAMPLES = 3


def _merge_ranges(left: tuple[Any, Any], right: tuple[Any, Any]) -> tuple[Any, Any]:
    return min(left[0], right[0]), max(left[1], right[1])


def _merge_examples(left: list[str], right: list[str]) -> list[str]:
    return sorted({*left, *right})[:MAX_EXAMPLES]


_RANGE_UNION, _FIRST_EXAMPLES = merge_with(_merge_ranges), merge_with(_merge_examples)


class Violation(Mergeable, BaseModel, ser_json_inf_nan="constants"):
    """The rows that violate one rule. Each range is a minimum and a maximum."""

    row_count: int = 0
    examples: Annotated[list[str], _FIRST_EXAMPLES] = []
    source_names: Annotated[list[str], _FIRST_EXAMPLES] = []
    value_range: Annotated[tuple[float, float] | None, _RANGE_UNION] = None
    time_range: Annotated[tuple[datetime, datetime] | None, _RANGE_UNION] = None
    # Of the rows that satisfy the rule.
    valid_time_range: Annotated[tuple[datetime, datetime] | None, _RANGE_UNION] = None


class ParityCounts(Mergeable, BaseModel):
    """The number of distinct rows that occur an odd and an even number of times."""

    odd: int = 0
    even: int = 0


class Findings(Mergeable, BaseModel, ser_json_inf_nan="constants"):
    """Counts and ranges of some of the log's rows.

    Attributes:
        weight_by_day: The total sample weight, in a sampled log.
        rows_by_hour: Keyed by whole hours since the epoch.
        violations: By rule name, for every rule that was checked.
        parity_counts: By source name and day, in a log with no request id.
        subsecond_rows: Rows whose timestamp has a fraction of a second.
        subminute_rows: Rows whose timestamp isn't a whole minute.
        responses_by_day: Rows with a response, for each metric that is matched by id.
        unmatched_chosen: Ids under log.chosen that weren't shown, by metric.
        match_counts: The outcome of attribution over the whole log, by metric.
        loss_clusters: Where the unmatched responses are concentrated, by metric.
    """

    row_count: int = 0
    rows_by_day: dict[date, int] = {}
    weight_by_day: dict[date, float] = {}
    rows_by_hour: dict[int, int] = {}
    position_range: Annotated[tuple[int, int] | None, _RANGE_UNION] = None
    violations: dict[str, Violation] = {}
    parity_counts: dict[str, ParityCounts] = {}
    subsecond_rows: int = 0
    subminute_rows: int = 0
    responses_by_day: dict[str, dict[date, int]] = {}
    unmatched_chosen: dict[str, float] = {}
    match_counts: Annotated[dict[str, MatchCounts], KEEP_FIRST] = {}
    loss_clusters: Annotated[dict[str, list[LossCluster]], KEEP_FIRST] = {}
