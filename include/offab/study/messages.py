"""Plain-text messages and table rows about a study, shared by the terminal and the report."""

from collections import Counter
from typing import TYPE_CHECKING

from offab.report.numbers import UNKNOWN, format_count, format_number
from offab.sessions.front import MetricEstimate
from offab.study.results import BestGroup, Design, Pair, RequiredSampleSize, StudyResult

if TYPE_CHECKING:
    from offab.study.scoring import Score
    from offab.study.track_record import TrackRecord

_MAX_LISTED_GROUPS = 5


def format_headline(result: StudyResult) -> str:
    """Return the study's outcome in one sentence, which is about the hypotheses if any exist."""
    pairs = result.pairs
    if result.sample_ratio and result.sample_ratio.mismatch:
        return "No verdict: the groups didn't get their planned shares of the users."
    hypothesis_pairs = [pair for pair in pairs if pair.hypothesis]
    if len(hypothesis_pairs) == 1:
        return _format_hypothesis_headline(hypothesis_pairs[0])
    if status_counts := Counter(pair.hypothesis.status for pair in pairs if pair.hypothesis):
        contradiction_clause = f", and contradicts {status_counts['contradicted']}" * bool(
            status_counts["contradicted"]
        )
        supported, total = status_counts["supported"], status_counts.total()
        return f"The test supports {supported} of {total} hypotheses{contradiction_clause}."
    if len(pairs) == 1:
        return _format_verdict_headline(pairs[0])
    verdicts = Counter(pair.verdict for pair in pairs)
    return (
        f"Of {len(pairs)} pairs of offline metric and KPI, the KPI rises with the metric in "
        f"{verdicts['predicts']}, falls in {verdicts['inverse']}, and is unproven in "
        f"{verdicts['unproven']}."
    )


def _format_hypothesis_headline(pair: Pair) -> str:
    assert pair.hypothesis
    verb = {"supported": "supports", "contradicted": "contradicts", "unproven": "doesn't settle"}
    return (
        f"The test {verb[pair.hypothesis.status]} the hypothesis that {pair.kpi} goes "
        f"{pair.hypothesis.direction} as {pair.metric} rises."
    )


def _format_verdict_headline(pair: Pair) -> str:
    return {
        "predicts": f"{pair.metric} predicts {pair.kpi}.",
        "inverse": f"{pair.metric} predicts {pair.kpi} inversely.",
        "unproven": f"That {pair.metric} predicts {pair.kpi} is unproven.",
    }[pair.verdict]


def format_effect(pair: Pair) -> str:
    """Return the percentage change of the KPI for +1% of the metric."""
    return UNKNOWN if pair.effect is None else f"{_format_signed(pair.effect)}%"


def format_effect_interval(pair: Pair) -> str:
    if pair.effect_low is None or pair.effect_high is None:
        return UNKNOWN
    return f"{_format_signed(pair.effect_low)}% to {_format_signed(pair.effect_high)}%"


def _format_signed(value: float) -> str:
    return f"{value:+.2f}" if 0.1 <= abs(value) < 100 else format_number(float(f"{value:.2g}"), "+")


def format_p_value(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def format_hypothesis(pair: Pair) -> str:
    """Return "NAME (DIRECTION): STATUS", or "" if the pair has no hypothesis."""
    hypothesis = pair.hypothesis
    return f"{hypothesis.name} ({hypothesis.direction}): {hypothesis.status}" if hypothesis else ""


def format_best_group(best_group: BestGroup) -> str:
    preference_clause = (
        f", at preference {format_preference(best_group.preference)}"
        if best_group.preference
        else ""
    )
    tied = ", ".join(best_group.tied_with[:_MAX_LISTED_GROUPS])
    if (omitted_count := len(best_group.tied_with) - _MAX_LISTED_GROUPS) > 0:
        tied += f" and {omitted_count:,} more"
    tie_sentence = f"The test can't tell it from {tied}." if tied else "It is clearly ahead."
    return (
        f"Best for {best_group.kpi}: {best_group.group}{preference_clause}, "
        f"with {format_number(best_group.value)}. {tie_sentence}"
    )


def format_sample_ratio(result: StudyResult) -> str:
    ratio = result.sample_ratio
    if ratio is None:
        return (
            "The split of users wasn't checked. That needs a column of users or of user ids, and "
            "a day on which every group ran."
        )
    outcome = "don't match" if ratio.mismatch else "match"
    return f"The groups' sizes {outcome} their planned shares (p {format_p_value(ratio.p_value)})."


def format_preference(preference: tuple[float, ...]) -> str:
    return f"({', '.join(f'{weight:.3g}' for weight in preference)})"


def format_test_size(design: Design) -> str:
    groups = format_count(len(design.groups), "group")
    if design.is_too_weak:
        return (
            f"The model is too weak to test: its best recall@{design.front.k} is "
            f"{format_number(design.front.best_recall)}, and recommending the most popular items "
            f"gives {format_number(design.front.popularity['recall'].value)}. Train it for "
            "longer or on more sessions, and then design again."
        )
    if design.users_per_group is None:
        return f"Test {groups}. Their size can't be planned yet."
    days = f", for about {format_count(design.days, 'day')}" if design.days else ""
    unsized_count = sum(sample_size.users_per_group is None for sample_size in design.needs)
    unsized_sentence = (
        f" That leaves {format_count(unsized_count, 'pair')} unplanned." if unsized_count else ""
    )
    return f"Test {groups} of {design.users_per_group:,} users each{days}.{unsized_sentence}"


def format_power_statement(design: Design) -> str:
    return (
        f"Each pair has an 80% chance of a verdict if +1% of its metric moves its KPI by "
        f"{format_number(design.effect)}%."
    )


def format_sample_size(sample_size: RequiredSampleSize) -> str:
    return sample_size.obstacle or f"{sample_size.users_per_group:,}"


def format_hash_rule(design: Design) -> str:
    return (
        f'Take the first 4 bytes of SHA-256("{design.salt}:USER_ID") as a big-endian number, '
        f"modulo {len(design.groups)}: 0 is {next(iter(design.groups))}, and so on in order."
    )


def list_scores(record: TrackRecord) -> list[tuple[str, Score]]:
    """Return (label, score) for each offline metric, each estimator, and the gate."""
    estimators = [*record.estimators, record.gate] if record.gate.tests else []
    return [
        *(
            (score.metric + " (lower is better)" * (score.direction == "down"), score)
            for score in record.metrics
        ),
        *(
            (f"offab: {score.estimator}" if record.metrics else score.estimator, score)
            for score in estimators
        ),
    ]


def format_score_rows(record: TrackRecord) -> list[list[str]]:
    """Return a row under SCORE_HEADERS for each of `list_scores`."""
    return [
        [
            label,
            str(score.tests),
            _format_with_interval(score.correlation, "{:.2f}"),
            _format_with_interval(score.precision, "{:.0%}"),
            _format_with_interval(score.false_negative_rate, "{:.0%}"),
            "yes" if score.trusted else "no",
        ]
        for label, score in list_scores(record)
    ]


SCORE_HEADERS = ["Predictor", "Tests", "Correlation", "Precision", "False negatives", "Trusted"]


def _format_with_interval(estimate: MetricEstimate, template: str) -> str:
    if estimate.value is None:
        return UNKNOWN
    return f"{template} ({template}, {template})".format(
        estimate.value, estimate.low, estimate.high
    )
