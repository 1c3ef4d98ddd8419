"""Scores offline metrics, such as NDCG, against online results. Their values are entries' tags."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from offab.config.tags import TagValue
from offab.errors import InputError, format_suggestion
from offab.report.numbers import format_count
from offab.results import Reason, Record
from offab.study.scoring import ALPHA, UNKNOWN, Score, compute_correlation, estimate_proportion

if TYPE_CHECKING:
    from offab.queue.records import Entry


class MetricPoint(Record):
    """One test: the metric's value or difference, and the online uplift with its interval."""

    candidate: str
    value: float
    uplift: float
    uplift_low: float
    uplift_high: float
    outcome: str


class MetricScore(Score):
    """The score of one offline metric. A positive correlation means that it predicts."""

    metric: str
    direction: Literal["up", "down"]  # of an improvement in the metric
    is_paired: bool  # whether each value is the difference from the test's own control
    is_relative: bool  # whether the online uplifts are shares of the control's value
    points: list[MetricPoint]


@dataclass(frozen=True)
class _Observation:
    entry: Entry
    value: float
    control_value: float | None
    baseline: float | None  # the goal's value in the control; None if it is 0 or unknown


def list_metric_names(entries: Iterable[Entry]) -> list[str]:
    """Return the tags that are numbers on any of `entries`, sorted."""
    tag_sets = [entry.offline.tags for entry in entries]
    return sorted(
        {name for tags in tag_sets for name in tags if _get_number(tags, name) is not None}
    )


def score_metrics(
    entries: Sequence[Entry], metrics: Sequence[str] | None
) -> tuple[list[MetricScore], list[Reason]]:
    """Return the scores, best first, and notices. `entries` are finished tests of one goal.

    Each of `metrics` is NAME, or NAME:down if lower is better. None selects every numeric tag.
    """
    known_names = list_metric_names(entries)
    directions = dict(_parse_metric(text, known_names) for text in metrics or known_names)
    # Bonferroni's correction, but never above the level at which the interval excludes 0.
    alpha = ALPHA / max(len(directions), 2)
    scores, notices = [], []
    for name, direction in directions.items():
        score = _score_metric(entries, name, direction, alpha)
        scores.append(score)
        notices += _list_notices(score, len(entries))
    return sorted(scores, key=lambda score: score.sort_key), notices


def _parse_metric(text: str, known_names: list[str]) -> tuple[str, Literal["up", "down"]]:
    name, _, suffix = text.rpartition(":")
    if text in known_names or suffix not in ("up", "down"):
        name, suffix = text, "up"
    if name not in known_names:
        raise InputError(
            f"No finished test has a number for the metric '{name}'. "
            f"{format_suggestion(name, known_names)} Add it to the candidates' `tags`, or as a "
            "column of the table for `offab queue import`."
        )
    return name, "down" if suffix == "down" else "up"


def _get_number(tags: Mapping[str, TagValue], name: str) -> float | None:
    value = tags.get(name)
    return None if value is None or isinstance(value, str) else float(value)


def _select_observations(
    entries: Sequence[Entry], metric: str
) -> tuple[list[_Observation], bool, bool]:
    """Return the comparable tests, whether they are paired, and whether uplifts are relative.

    Differences can't be mixed with levels, nor percentages with absolute uplifts. Each choice
    prefers the first kind, and reads no result.
    """
    from offab.queue.messages import get_online_scale

    observations = [
        _Observation(
            entry,
            value,
            _get_number(entry.offline.control_tags, metric),
            get_online_scale(entry).baseline or None,
        )
        for entry in entries
        if (value := _get_number(entry.offline.tags, metric)) is not None
    ]
    paired = [test for test in observations if test.control_value is not None]
    # Levels are comparable only against one control.
    has_several_controls = len({test.control_value for test in paired}) > 1
    is_paired = has_several_controls or 2 * len(paired) >= len(observations)
    observations = paired if is_paired else observations
    relative = [test for test in observations if test.baseline]
    absolute = [test for test in observations if not test.entry.offline.is_relative]
    is_relative = len(relative) >= len(absolute)
    return relative if is_relative else absolute, is_paired, is_relative


def _score_metric(
    entries: Sequence[Entry], metric: str, direction: Literal["up", "down"], alpha: float
) -> MetricScore:
    observations, is_paired, is_relative = _select_observations(entries, metric)
    points = []
    for test in observations:
        assert test.entry.online and test.entry.outcome
        divisor = abs(test.baseline or 1) if is_relative else 1
        points.append(
            MetricPoint(
                candidate=test.entry.candidate,
                value=test.value - (test.control_value or 0) if is_paired else test.value,
                outcome=test.entry.outcome,
                **{name: value / divisor for name, value in test.entry.online},
            )
        )
    offline = np.array([point.value for point in points]) * (1 if direction == "up" else -1)
    signs = np.array([test.entry.offline.sign for test in observations])
    correlation = compute_correlation(offline, signs * [point.uplift for point in points])
    is_winner = np.array([point.outcome == "won" for point in points], bool)
    is_predicted_better = offline > 0
    can_detect_false_negatives = is_paired and not is_predicted_better.all()
    return MetricScore(
        metric=metric,
        direction=direction,
        is_paired=is_paired,
        is_relative=is_relative,
        points=points,
        tests=len(points),
        correlation=correlation.estimate,
        precision=estimate_proportion(is_winner[is_predicted_better]) if is_paired else UNKNOWN,
        false_negative_rate=estimate_proportion(~is_predicted_better[is_winner])
        if can_detect_false_negatives
        else UNKNOWN,
        trusted=correlation.pearson_p <= alpha and correlation.kendall_p <= ALPHA,
    )


def _list_notices(score: MetricScore, test_count: int) -> list[Reason]:
    name, notices = score.metric, []
    if not score.is_paired:
        notices.append(
            Reason(
                code="metric_unpaired",
                message=f"The controls have no {name}, so it is used as given. That is right only "
                "if all the tests had one control, or if it is already a difference.",
                remedy=f"Import a column control_{name}, or add the tag to production.",
            )
        )
    if omitted_count := test_count - score.tests:
        notices.append(
            Reason(
                code="metric_missing",
                message=f"Left out of {name}: {format_count(omitted_count, 'test')} with no value "
                "for the candidate or its control, or with an uplift in other units.",
                remedy=f"Import the columns {name}, control_{name} and baseline.",
            )
        )
    if score.correlation.high is not None and score.correlation.high < 0:
        notices.append(
            Reason(
                code="metric_inverse",
                message=f"Online results were worse where {name} was better.",
                remedy=f"If lower is better, give the metric as {name}:down."
                if score.direction == "up"
                else None,
            )
        )
    return notices
