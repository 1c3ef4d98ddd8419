"""A run's outcome in one or two sentences."""

from collections import Counter

from offab.report.messages import count_verdicts, find_placement, get_uplift_scale
from offab.report.numbers import format_count, is_finite
from offab.results import Decision, RunResult

# For a dry run, or a result stored without `queue.places`, the verdict implies the queue state.
_STATE_BY_VERDICT = {"promote": "queued", "review": "review"}


def format_headline(result: RunResult) -> str:
    """Return the headline, which recommends an online test only for queued candidates."""
    selected = [decision for decision in result.decisions if decision.verdict in _STATE_BY_VERDICT]
    queued, reviews = (
        [decision for decision in selected if _get_queue_state(result, decision) == state]
        for state in ("queued", "review")
    )
    if testable := [
        decision
        for decision in queued
        if not decision.online_test or decision.online_test.is_feasible
    ]:
        headline = _format_test_headline(result, testable, len(reviews))
        return " ".join([headline, *_explain_other_promotions(result, testable)])
    if queued:
        review_sentence = (
            f" {_format_review_clause(result, reviews, is_additional=True)}." if reviews else ""
        )
        gain = _format_gain(result, queued[0]) or "is ahead"
        name = queued[0].candidate
        return f"{name} {gain}, but the traffic can't test so small a gain.{review_sentence}"
    if reviews:
        prefix = (
            "Nothing is promoted yet" if len(reviews) == len(selected) else "Nothing new is queued"
        )
        subject = "It" if len(reviews) == 1 else f"The best, {reviews[0].candidate},"
        gain = _format_gain(result, reviews[0])
        gain_sentence = f" {subject} {gain}, if its assumptions hold." if gain else ""
        return f"{prefix}: {_format_review_clause(result, reviews)}.{gain_sentence}"
    return (
        _format_unqueued_headline(result, selected)
        if selected
        else _format_no_selection_headline(result)
    )


def _get_queue_state(result: RunResult, decision: Decision) -> str | None:
    placement = find_placement(result, decision)
    return placement.state if placement else _STATE_BY_VERDICT[decision.verdict]


def _format_gain(result: RunResult, decision: Decision) -> str:
    uplift = decision.expected_uplift if is_finite(decision.expected_uplift) else decision.uplift
    if not is_finite(uplift):
        return ""
    magnitude = get_uplift_scale(result).format_uplift(abs(uplift), sign="")
    return f"is expected to {'raise' if uplift >= 0 else 'lower'} {result.goal} by {magnitude}"


def _format_test_headline(result: RunResult, queued: list[Decision], review_count: int) -> str:
    best = queued[0]
    if len(queued) == 1:
        action, subject = f"Test {best.candidate} online", best.candidate if review_count else "it"
    else:
        action = f"Test {len(queued):,} of the {len(result.decisions):,} candidates online"
        subject = f"the best, {best.candidate},"
    if review_count:
        action += f", and review {review_count:,} more"
    condition = ", if its assumptions hold" if best.verdict == "review" else ""
    gain = _format_gain(result, best)
    return f"{action}: {subject} {gain}{condition}." if gain else f"{action}."


def _explain_other_promotions(result: RunResult, recommended: list[Decision]) -> list[str]:
    """Return a sentence on the promoted candidates that the headline doesn't count, if any."""
    causes = {
        "queued": "with too small a gain to test",
        "review": "awaiting review",
        "running": "already being tested",
        "finished": "already tested",
    }
    names = {decision.candidate for decision in recommended}
    counts = Counter(
        causes.get(_get_queue_state(result, decision) or "", "not in the queue")
        for decision in result.decisions
        if decision.verdict == "promote" and decision.candidate not in names
    )
    parts = ", ".join(f"{count:,} {cause}" for cause, count in counts.items())
    return [f"Also promoted: {parts}."] if counts else []


def _format_review_clause(
    result: RunResult, reviews: list[Decision], is_additional: bool = False
) -> str:
    if len(reviews) == 1:
        return f"{reviews[0].candidate} needs a person's review"
    quantifier = "more" if is_additional else f"of the {len(result.decisions):,} candidates"
    return f"{len(reviews):,} {quantifier} need a person's review"


def _format_unqueued_headline(result: RunResult, selected: list[Decision]) -> str:
    states = {_get_queue_state(result, decision) for decision in selected}
    is_single = len(selected) == 1
    subject = (
        f"the pick, {selected[0].candidate},"
        if is_single
        else f"the {format_count(len(selected), 'pick')}"
    )
    verb = "is" if is_single else "are"
    if states == {"running"}:
        predicate = f"{verb} already being tested online"
    elif states <= {"running", "finished"}:
        predicate = f"{'has' if is_single else 'have'} already gone to an online test"
    elif states & {"running", "finished"}:
        predicate = "have already gone to an online test, or have no place in the queue"
    else:
        predicate = f"{'has' if is_single else 'have'} no place in the queue"
    return f"Nothing new is queued: {subject} {predicate}."


def _format_no_selection_headline(result: RunResult) -> str:
    counts, total = count_verdicts(result), len(result.decisions)
    only_name = result.decisions[0].candidate if total == 1 else None
    all_candidates = f"the {total:,} candidates"
    if counts["unreliable"] == total:
        return (
            f"Nothing is promoted: this log can't judge {only_name or f'any of {all_candidates}'}."
        )
    if counts["reject"] == total:
        rejected = f"{only_name} is" if only_name else f"all {total:,} candidates are"
        return f"Nothing is promoted: {rejected} rejected."
    unproven = f"{only_name} isn't" if only_name else f"none of {all_candidates} is"
    guardrail_clause = (
        " and within the guardrails"
        if any(decision.guardrails for decision in result.decisions)
        else ""
    )
    return f"Nothing is promoted: {unproven} proven better than production{guardrail_clause}."
