"""Turns the findings for the whole log into checks, and decides whether the run may continue."""

from collections.abc import Iterator, Sequence

from offab.log.spec import LogSpec
from offab.quality.coverage import check_every_day, check_not_empty
from offab.quality.findings import Findings
from offab.quality.responses import check_responses
from offab.quality.rules import list_rules
from offab.quality.violations import evaluate_violation
from offab.results import QualityCheck


def evaluate_findings(
    spec: LogSpec, findings: Findings, custom_checks: Sequence[QualityCheck] = ()
) -> tuple[list[QualityCheck], str | None]:
    """Return every check, and an error message if one failed. Only the latter quotes rows."""
    checks = [*_iter_checks(spec, findings), *custom_checks]
    failed_checks = [check for check in checks if not (check.passed or check.is_warning)]
    if not failed_checks:
        return checks, None
    lines = [f"The log failed {len(failed_checks)} of {len(checks)} quality checks."]
    for check in failed_checks:
        lines.append(f"- {check.message}")
        if violation := findings.violations.get(check.name):
            lines += [f"    {example}" for example in violation.examples]
    return checks, "\n".join(lines)


def _iter_checks(spec: LogSpec, findings: Findings) -> Iterator[QualityCheck]:
    cutoffs = (counts.cutoff for counts in findings.match_counts.values())
    cutoff = min(filter(None, cutoffs), default=None)
    yield check_not_empty(spec, findings, cutoff)
    if not findings.row_count:
        return
    # A missing or unparsable column would have raised during extraction.
    yield QualityCheck(name="the columns exist and can be read", passed=True, message="")
    if spec.days:
        yield check_every_day(spec, findings, cutoff)
    yield from _iter_rule_checks(spec, findings)
    yield _check_first_position(spec, findings)
    for metric in findings.responses_by_day:
        yield check_responses(spec, metric, findings)


def _iter_rule_checks(spec: LogSpec, findings: Findings) -> Iterator[QualityCheck]:
    for rule in list_rules(spec):
        if (violation := findings.violations.get(rule.name)) is None:
            continue
        passed, message = (
            evaluate_violation(spec, rule, findings) if violation.row_count else (True, "")
        )
        yield QualityCheck(
            name=rule.name, passed=passed, failing_rows=violation.row_count, message=message
        )
        if rule.kind == "unique_row" and not passed:
            return  # duplicates also violate the remaining rules, which are those on requests


def _check_first_position(spec: LogSpec, findings: Findings) -> QualityCheck:
    column, passed, message = spec.get_source_name("position"), True, ""
    if findings.position_range and findings.position_range[0] > 1:
        if spec.settings.first_position == 0:
            passed = False
            message = f"log.first_position is 0, but '{column}' is never 0. Remove the setting."
        else:
            message = f"The column '{column}' is never 1: the top of each list isn't evaluated."
    return QualityCheck(name="lists start at the top", passed=passed, message=message)
