"""Plain-text messages about a run, shared by the report, the terminal and notifications."""

import math
import re
from collections import Counter

from offab.report.numbers import UpliftScale, format_count, format_number, is_finite
from offab.report.terms import VERDICTS
from offab.results import (
    Decision,
    QualityCheck,
    Reason,
    RewardQuality,
    RunFailure,
    RunRecord,
    RunResult,
)
from offab.results.online import OnlineProgress, OnlineTest
from offab.results.queue import QueuePlacement

_FORM_FIELDS = {"--date": "Last day", "--batch": "Batch", "--dry-run": "Dry run"}


def get_uplift_scale(result: RunResult, metric: str | None = None) -> UpliftScale:
    """Return the scale of the uplifts of `metric`, which defaults to the goal."""
    return UpliftScale(result.get_baseline_value(metric or result.goal))


def get_reference_name(result: RunResult, metric: str | None = None) -> str:
    """Return "the baseline" if its value differs from the log's mean, else "production"."""
    metric = metric or result.goal
    baseline, mean = result.get_baseline_value(metric), result.production.get(metric)
    is_different = is_finite(baseline) and is_finite(mean) and not math.isclose(baseline, mean)
    return "the baseline" if is_different else "production"


def find_placement(result: RunResult, decision: Decision) -> QueuePlacement | None:
    """Return the candidate's queue placement, or None if the run recorded none."""
    placements = list_placements(result)
    return next(
        (placement for placement in placements if placement.candidate == decision.candidate), None
    )


def list_placements(result: RunResult) -> list[QueuePlacement]:
    return result.queue.places if result.queue else result.queue_preview


def is_lower_better(result: RunResult, metric: str | None = None) -> bool:
    return result.directions.get(metric or result.goal) == "down"


def count_verdicts(result: RunResult) -> dict[str, int]:
    """Return the number of candidates with each verdict, including zeros."""
    counts: Counter[str] = Counter(decision.verdict for decision in result.decisions)
    return {verdict: counts[verdict] for verdict in VERDICTS}


def format_verdict_counts(result: RunResult) -> str:
    counts = count_verdicts(result).items()
    return f"Verdicts: {', '.join(f'{count:,} {verdict}' for verdict, count in counts if count)}."


def count_funnel_steps(result: RunResult) -> list[tuple[int, str]]:
    """Return (candidate_count, label) for each step from evaluation to promotion."""
    counts, candidate_count = count_verdicts(result), len(result.decisions)
    reliable_count = candidate_count - counts["unreliable"]
    return [
        (candidate_count, "evaluated"),
        (reliable_count, "judged"),
        (reliable_count - counts["reject"], "not rejected"),
        (counts["promote"], "promoted"),
        *([(counts["review"], "for review")] if counts["review"] else []),
    ]


def format_forest_caption(result: RunResult) -> str:
    """Return the caption of the forest plot of uplifts, with the caveats that apply."""
    plotted = [decision for decision in result.decisions if is_finite(decision.uplift)]
    units = "" if get_uplift_scale(result).is_relative else ", in the metric's own units"
    sentences = [
        f"Each dot is a candidate's estimated change against {get_reference_name(result)}{units}."
    ]
    if is_lower_better(result):
        sentences.append(f"Lower {result.goal} is better, so the best candidates are on the left.")
    if any(is_finite(decision.uplift_low) for decision in plotted):
        sentences.append(
            "Its line is the 95% interval: where that crosses zero, the log can't tell them apart."
        )
    else:
        sentences.append("This log gives no valid intervals, so read the dots as a rough order.")
    if any(
        guardrail.status == "broken" for decision in plotted for guardrail in decision.guardrails
    ):
        sentences.append("One that breaks a guardrail is rejected, however good it looks here.")
    if any(decision.verdict == "unreliable" for decision in plotted):
        sentences.append("Trust neither the dot nor the line of an unreliable candidate.")
    if missing_count := len(result.decisions) - len(plotted):
        sentences.append(f"Not drawn: {format_count(missing_count, 'candidate')} with no estimate.")
    return " ".join(sentences)


def format_window(record: RunRecord) -> str:
    if record.first_day is None:
        return "the whole log"
    return (
        str(record.date)
        if record.first_day == record.date
        else f"{record.first_day} to {record.date}"
    )


def format_run_summary(result: RunResult) -> str:
    """Return the log's size and window, the goal, and the goal's value in production."""
    goal, unit = result.goal, _format_goal_unit(result)
    text = (
        f"Based on {format_count(result.rows, 'row')} from {format_count(result.users, 'user')} "
        f"({format_window(result)}). The goal is {goal}, and "
        f"{'lower' if is_lower_better(result) else 'higher'} is better. "
        f"Production's {goal} is {format_number(result.production.get(goal))}{unit}."
    )
    if get_reference_name(result) != "production":
        text += (
            " Uplifts are against the baseline, which is production's main policy without its "
            f"exploration, and whose {goal} is {format_number(result.get_baseline_value(goal))}."
        )
    return text


def _format_goal_unit(result: RunResult) -> str:
    metric_settings = result.provenance.settings.get("metrics", {}).get(result.goal, {})
    if (
        metric_settings.get("any")
        or metric_settings.get("distinct")
        or metric_settings.get("per") == "request"
    ):
        return " per request"
    if (
        metric_settings.get("ratio")
        or metric_settings.get("coverage")
        or metric_settings.get("share")
    ):
        return ""
    return " per user" if metric_settings.get("per") == "user" else " per item shown"


def format_difference_caption(result: RunResult) -> str:
    share = (
        f", as a share of {get_reference_name(result)}'s {result.goal}"
        if get_uplift_scale(result).is_relative
        else ""
    )
    return (
        f"The difference is the first candidate's {result.goal} minus the second's{share}. Both "
        "are estimated on the same users, so for similar candidates it is much more precise than "
        "their own intervals suggest."
    )


def list_alerts(result: RunResult) -> list[Reason]:
    """Return the alerts of running online tests, each prefixed with the name of its test."""
    tests = result.online.tests if result.online else []
    alerts_by_test = [(f"Online test of {test.candidate}", test.alerts) for test in tests]
    if result.screening:
        alerts_by_test.append(
            (f"Screening test {result.screening.number}", result.screening.alerts)
        )
    return [
        alert.model_copy(update={"message": f"{name}: {alert.message}"})
        for name, alerts in alerts_by_test
        for alert in alerts
    ]


def get_test_outcome(test: OnlineProgress) -> str:
    """Return "broken" if a guardrail is broken, or else a complete test's outcome or its status."""
    if any(effect.status == "broken" for effect in test.effects):
        return "broken"
    if test.result is None:
        return test.status
    return {"better": "won", "worse": "lost"}.get(test.result.status, "inconclusive")


def list_test_results(result: RunResult) -> list[str]:
    """Return a sentence for each online test that this run found complete."""
    phrases = {"broken": "broke a guardrail", "inconclusive": "was inconclusive"}
    return [
        f"The online test of {test.candidate} is complete, and it "
        f"{phrases.get(outcome := get_test_outcome(test), outcome)}: {test.result.metric} "
        f"changed by {UpliftScale(test.result.control).format_estimate(test.result)}."
        for test in (result.online.tests if result.online else [])
        if test.result
    ]


def format_test_plan(plan: OnlineTest, scale: UpliftScale) -> str:
    """As `plan.summary`, but with its uplift on `scale`, like the estimates beside it."""
    if plan.is_feasible:
        return plan.summary
    return (
        f"The traffic can't test a gain this small in a reasonable time. Even {plan.size}, could "
        f"detect no less than {scale.format_uplift(plan.uplift)}."
    )


def is_in_notices(result: RunResult, assumption: str) -> bool:
    """Return whether one of the run's notices states a candidate's `assumption`."""
    return any(assumption in notice.message for notice in result.notices)


def list_notices(result: RunResult) -> list[Reason]:
    """Return the notices of the offline evaluation, followed by those of the online tests."""
    return [*result.notices, *(result.online.notices if result.online else [])]


def replace_options_with_form_fields(message: str) -> str:
    """Replace command-line options in `message` with the fields of Airflow's trigger form.

    A whole command between backticks keeps its options.
    """

    def replace_option(match: re.Match[str]) -> str:
        field = _FORM_FIELDS.get(match[0].strip("`"))
        return f'the form\'s "{field}" field' if field else match[0]

    return re.sub(r"`[^`]*`|--[a-z-]+", replace_option, message)


def format_queue_changes(result: RunResult) -> str:
    if result.queue is None:
        return "This was a dry run: the queue is unchanged."
    changes = {
        "Queued": result.queue.queued,
        "Awaiting review": result.queue.awaiting_review,
        "Withdrawn": result.queue.withdrawn,
    }
    parts = [f"{change}: {', '.join(names)}." for change, names in changes.items() if names]
    return " ".join(parts) or "This run added nothing to the queue, and withdrew nothing."


def get_first_line(message: str) -> str:
    """Return the first line of `message`. Later lines may quote rows of the log."""
    return message.strip().partition("\n")[0]


def format_failure_cause(failure: RunFailure) -> str:
    """Return the names of the failed quality checks, or else the error's first line."""
    if failed_checks := [
        check.name for check in failure.quality if not (check.passed or check.is_warning)
    ]:
        check_count = format_count(len(failed_checks), "quality check")
        return f"The log failed {check_count}: {'; '.join(failed_checks)}."
    return get_first_line(failure.message)


def format_quality_note(check: QualityCheck) -> str:
    """Return a note or a warning about a check that didn't stop the run."""
    if check.passed:
        return f"Note: {check.message}"
    rows = f" on {format_count(check.failing_rows, 'row')}" if check.failing_rows else ""
    return f"Warning: the check '{check.name}' failed{rows}. {check.message}".strip()


def format_primary_reason(decision: Decision) -> str:
    return get_first_line(decision.reasons[0].message) if decision.reasons else ""


def format_online_calibration(result: RunResult) -> str:
    """Describe how the online results changed this run's estimates. Requires a calibration."""
    calibration, scale = result.online_calibration, get_uplift_scale(result)
    assert calibration
    text = (
        f"The estimates of {result.goal} are calibrated on "
        f"{format_count(len(calibration.tests), 'finished online test')}. Each is moved "
        f"{'up' if calibration.shift > 0 else 'down'} by {abs(calibration.shift):.2f} times its "
        f"assumed error, and that error is multiplied by {calibration.scale:.2f}."
    )
    shifts = [
        decision.uplift - decision.uncalibrated.uplift
        for decision in result.decisions
        if decision.uncalibrated and decision.uplift is not None
    ]
    if shifts:
        text += f" The largest move in this run is {scale.format_uplift(max(shifts, key=abs))}."
    return text


def format_reward_quality(quality: RewardQuality) -> str:
    scores = {"AUC": quality.auc, "R\N{SUPERSCRIPT TWO}": quality.r_squared}
    parts = [f"{name} {score:.3f}" for name, score in scores.items() if is_finite(score)]
    return ", ".join([quality.model, format_count(quality.rows, "row"), *parts])
