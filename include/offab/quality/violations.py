"""Decides whether a rule's violation stops the run, and gives its likely cause and remedy.

The messages are stored in results, so none of them contains a value from a row.
"""

from math import sqrt

from offab.limits import MAX_POSITIONS
from offab.log.spec import LogSpec
from offab.quality.findings import Findings, Violation
from offab.quality.messages import to_local_time
from offab.quality.rules import Rule

# The share of rows that may have the same user, item, position and second by coincidence.
_MAX_SAME_SECOND_SHARE = 0.002
_METRIC_REQUIREMENTS = {"finite": "finite", "binary": "0 or 1", "count": "a whole number from 0"}


def evaluate_violation(spec: LogSpec, rule: Rule, findings: Findings) -> tuple[bool, str]:
    """Return whether the check passes although some rows violate `rule`, and its message."""
    violation = findings.violations[rule.name]
    count = f"{violation.row_count:,} of {findings.row_count:,} rows"
    if rule.column:
        subject = f"The column '{spec.get_source_name(rule.column)}'"
        return False, f"{subject} {_describe_column_violation(spec, rule, violation, count)}"
    if rule.kind == "unique_item":
        return True, f"{count} repeat an item within a request, which a ranking never does."
    if rule.kind == "unique_position":
        return _evaluate_shared_positions(spec, findings, violation, count)
    if spec.settings.columns.request_id is None and _are_duplicates_coincidental(
        spec, findings, violation
    ):
        return (
            True,
            f"{count} equal another row, which chance explains in a log with no request id.",
        )
    return False, (
        f"{count} are duplicates: they have the ids, the position and the timestamp of another "
        f"row. Was a file loaded twice? Look in {', '.join(violation.source_names)}, and keep one "
        "copy of each row."
    )


def _describe_column_violation(spec: LogSpec, rule: Rule, violation: Violation, count: str) -> str:
    days = _describe_days(spec, violation)
    match rule.kind:
        case "not_null":
            return f"is empty in {count}{days}. {_explain_nulls(spec, rule, violation)}"
        case "position":
            return f"is out of range in {count}. {_explain_positions(spec, violation)}"
        case "probability":
            cause = _explain_probabilities(spec, violation)
            return f"isn't a probability above 0 in {count}{days}. {cause}"
        case "weight":
            return (
                f"isn't a finite number above 0 in {count}. Give the inverse of each row's "
                "sampling probability: 10 for a row that was kept with probability 0.1."
            )
    alternative = "" if rule.kind == "finite" else f", or the `kind` of metrics.{rule.column}"
    return f"isn't {_METRIC_REQUIREMENTS[rule.kind]} in {count}. Correct those rows{alternative}."


def _describe_days(spec: LogSpec, violation: Violation) -> str:
    if violation.time_range is None:
        return ""
    first, last = (to_local_time(spec, bound).date() for bound in violation.time_range)
    return f", on {first}" if first == last else f", from {first} to {last}"


def _explain_logging_outage(spec: LogSpec, violation: Violation) -> str | None:
    """Return a message if the invalid propensities are all the rows at one end of the log."""
    invalid, valid = violation.time_range, violation.valid_time_range
    if invalid and valid and violation.row_count > 1:
        if valid[1] <= invalid[0]:
            day = to_local_time(spec, invalid[0]).date()
            return (
                f"The propensities stop part of the way through the log, on {day}. "
                "Restore them, or end the window before that day with --date."
            )
        if invalid[1] <= valid[0]:
            day = to_local_time(spec, invalid[1]).date()
            return (
                f"The propensities start part of the way through the log, on {day}. "
                "Restore them, or shorten log.window_days."
            )
    return None


def _explain_nulls(spec: LogSpec, rule: Rule, violation: Violation) -> str:
    if rule.column in spec.propensity_columns:
        return _explain_logging_outage(spec, violation) or (
            "Every row needs its propensity: dropping those without one would bias the estimates. "
            "Restore them, or declare production's model instead."
        )
    if rule.column in spec.metrics:
        return "Write 0 where there was no response."
    if rule.column == "user_id":
        return (
            "Give each anonymous visitor an id, such as that of the session, or write "
            'log.anonymous_users: [""] to count each of their requests as a user.'
        )
    return "Fill in those cells."


def _explain_positions(spec: LogSpec, violation: Violation) -> str:
    low, high = violation.value_range or (0, 0)
    if low == 0 and spec.settings.first_position == 1:
        return "It counts positions from 0: set log.first_position to 0."
    if high > MAX_POSITIONS:
        return f"The limit is {MAX_POSITIONS} positions. Keep the top of each list."
    return "Positions can't be negative. Remove the items that weren't shown."


def _explain_probabilities(spec: LogSpec, violation: Violation) -> str:
    low, high = violation.value_range or (0, 0)
    if low < 0 and high <= 0:
        return "Negative values look like log-probabilities: give exp() of them."
    if low >= 0 and high > 1:
        return (
            "Values above 1 look like percentages, to be divided by 100, or like scores or weights."
            if high <= 100
            else "Values above 100 look like scores or weights: give the probabilities."
        )
    if low == high == 0:
        return _explain_logging_outage(spec, violation) or (
            "Production can't have shown an item whose probability was 0. "
            "Log the propensity unrounded, and remove items that another system placed."
        )
    return "They look like scores: give the probability of the item at its position."


def _evaluate_shared_positions(
    spec: LogSpec, findings: Findings, violation: Violation, count: str
) -> tuple[bool, str]:
    request_key = spec.get_source_name("request_id")
    if spec.settings.has_positions:
        return False, (
            f"{count} duplicate a {spec.get_source_name('position')} within one {request_key}, "
            "with different items. Give each list its own request id or, if the log has none, set "
            "log.columns.request_id to null."
        )
    if spec.settings.columns.request_id is None:
        request_key = f"{spec.get_source_name('user_id')} and {spec.get_source_name('timestamp')}"
        is_majority = 2 * violation.row_count > findings.row_count
        if not (is_majority and findings.subminute_rows):
            return (
                True,
                f"{count} share a {request_key} with another, and count as separate requests.",
            )
    return False, (
        f"{count} share a {request_key} with another item, but log.columns.position is null. Each "
        "would count as the top of a list, and models would be evaluated on their first item "
        "alone. Name the column that holds each item's position."
    )


def _are_duplicates_coincidental(spec: LogSpec, findings: Findings, violation: Violation) -> bool:
    """Return whether separate requests can account for the equal rows.

    Counts of independent arrivals follow a mixture of Poisson distributions, under which a
    non-zero count is more often odd than even. Copying a file makes every count even.
    """
    if findings.subsecond_rows:
        return False
    if spec.settings.columns.user_id and findings.subminute_rows:
        return violation.row_count / findings.row_count <= _MAX_SAME_SECOND_SHARE
    groups = findings.parity_counts.values()
    return any(group.odd for group in groups) and all(
        group.even - group.odd <= 4 * sqrt(group.even + group.odd) for group in groups
    )
