"""Scores how well each estimator and offline metric predicted the results in the queue."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from offab.report.numbers import format_count
from offab.results import Reason, Record
from offab.study.metric_scores import MetricScore, score_metrics
from offab.study.scoring import (
    ALPHA,
    MIN_TESTS,
    UNKNOWN,
    Score,
    compute_correlation,
    estimate_proportion,
)

if TYPE_CHECKING:
    from offab.queue.records import Entry

_ONLY_SELECTED_TESTED = Reason(
    code="no_turned_down_tested",
    message="False negatives show only if some candidates that the gate turned down are also "
    "tested online, and none was. Among its favourites alone, correlations also look weaker "
    "than they are.",
    remedy="Now and then, test a turned-down candidate picked at random, and give its result to "
    "offab queue record.",
)


class EstimatorScore(Score):
    """The score of one estimator's uplifts, or of the gate's verdicts."""

    estimator: str


class TrackRecord(Record):
    """The scores of the gate, of each estimator and of each offline metric on one goal."""

    schema_version: Literal[1] = Field(1, alias="schema")
    goal: str
    tests: int
    winners: int
    broken: int = 0  # tests that broke a guardrail; none of them is a winner
    turned_down: int  # tested although the verdict was neither promote nor review
    gate: EstimatorScore  # predicts better by the verdict promote or review
    estimators: list[EstimatorScore]  # trusted first, then by the correlation's lower bound
    metrics: list[MetricScore] = []  # in the same order
    summary: str
    notices: list[Reason]


def compute_track_record(
    finished_entries: Sequence[Entry], goal: str, metrics: Sequence[str] | None = None
) -> TrackRecord:
    """Score the `finished_entries` that have a result on `goal`. See `score_metrics`."""
    entries = [entry for entry in finished_entries if entry.online and entry.offline.goal == goal]
    evaluated = [entry for entry in entries if entry.verdict]
    gate, estimator_scores = _score_estimators(evaluated)
    metric_scores, metric_notices = score_metrics(entries, metrics)
    unselected_count = sum(entry.verdict not in ("promote", "review") for entry in evaluated)
    broken = [entry.candidate for entry in entries if entry.outcome == "broken"]
    sentences = [
        *([_format_metric_summary(metric_scores)] if metric_scores else []),
        *([_format_summary(estimator_scores, len(evaluated))] if evaluated else []),
    ]
    if entries and not sentences:
        sentences = ["No run evaluated these tests, and they have no offline metric to score."]
    return TrackRecord(
        goal=goal,
        tests=len(entries),
        winners=sum(entry.outcome == "won" for entry in entries),
        broken=len(broken),
        turned_down=unselected_count,
        gate=gate,
        estimators=estimator_scores,
        metrics=metric_scores,
        summary=" ".join(sentences) or "No online result is recorded yet.",
        notices=[
            *([_explain_broken_tests(broken)] if broken else []),
            *metric_notices,
            *_list_notices(len(evaluated), unselected_count, len(finished_entries) - len(entries)),
        ],
    )


def _score_estimators(entries: Sequence[Entry]) -> tuple[EstimatorScore, list[EstimatorScore]]:
    """Return the gate's score and each estimator's, over tests that a run evaluated."""
    names = sorted({name for entry in entries for name in entry.offline.estimates})
    signs = np.array([entry.offline.sign for entry in entries])
    online = signs * [entry.online.uplift for entry in entries if entry.online]
    is_winner = np.array([entry.outcome == "won" for entry in entries], bool)
    is_selected = np.array([entry.verdict in ("promote", "review") for entry in entries], bool)

    def score_estimator(
        name: str, uplifts: list[float | None], by_verdict: bool = False
    ) -> EstimatorScore:
        offline = np.array(uplifts, float) * signs
        has_estimate = np.isfinite(offline)
        is_predicted_better, is_usable = (
            (is_selected, np.ones_like(has_estimate)) if by_verdict else (offline > 0, has_estimate)
        )
        correlation = compute_correlation(offline[has_estimate], online[has_estimate])
        p_value = max(correlation.pearson_p, correlation.kendall_p)
        can_detect_false_negatives = not is_selected[is_usable].all()
        return EstimatorScore(
            estimator=name,
            tests=int(is_usable.sum()),
            correlation=correlation.estimate,
            precision=estimate_proportion(is_winner[is_usable & is_predicted_better]),
            false_negative_rate=estimate_proportion(~is_predicted_better[is_usable & is_winner])
            if can_detect_false_negatives
            else UNKNOWN,
            trusted=p_value * max(len(names), 1) <= ALPHA / 2,
        )

    scores = [
        score_estimator(name, [entry.offline.estimates.get(name) for entry in entries])
        for name in names
    ]
    gate = score_estimator("gate", [entry.offline.uplift for entry in entries], by_verdict=True)
    return gate, sorted(scores, key=lambda score: score.sort_key)


def _format_summary(scores: list[EstimatorScore], test_count: int) -> str:
    trusted = [score.estimator for score in scores if score.trusted]
    scope = f"over {format_count(test_count, 'online test')}"
    if not trusted:
        return f"No estimator has earned trust yet: {scope}, chance could explain any agreement."
    others = f" Also trusted: {', '.join(trusted[1:])}." if trusted[1:] else ""
    return f"{trusted[0]} has earned trust: {scope}, online results follow its uplifts.{others}"


def _format_metric_summary(scores: list[MetricScore]) -> str:
    trusted = [score.metric for score in scores if score.trusted]
    if trusted:
        others = f" So did {', '.join(trusted[1:])}." if trusted[1:] else ""
        tests = format_count(scores[0].tests, "online test")
        return f"{trusted[0]} predicted the results of {tests}.{others}"
    test_count = max(score.tests for score in scores)
    if test_count < MIN_TESTS:
        return (
            f"An offline metric needs {MIN_TESTS} online tests for a score, and has {test_count}."
        )
    return f"No offline metric is shown to predict the results of {test_count:,} online tests."


def _explain_broken_tests(candidates: list[str]) -> Reason:
    names = ", ".join(candidates[:10]) + (", ..." if candidates[10:] else "")
    message = (
        f"{format_count(len(candidates), 'test')} broke a guardrail, so "
        f"{'none of them counts' if candidates[1:] else 'it does not count'} as a winner: {names}."
    )
    return Reason(code="guardrail_broken", message=message)


def _list_notices(test_count: int, unselected_count: int, other_goal_count: int) -> list[Reason]:
    notices = []
    if unselected_count:
        message = (
            f"False negatives rest on {format_count(unselected_count, 'test')} of turned-down "
            "candidates. If these get tested less often than promoted ones, the true rate may be "
            "higher."
        )
        notices.append(Reason(code="few_turned_down_tested", message=message))
    elif test_count:
        notices.append(_ONLY_SELECTED_TESTED)
    if other_goal_count:
        message = f"Left out: {format_count(other_goal_count, 'result')} for an earlier goal."
        notices.append(Reason(code="other_goal", message=message))
    return notices
