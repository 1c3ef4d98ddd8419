"""Checks that responses which are matched by id were attributed to impressions."""

from offab.log.match_counts import LossCluster, MatchCounts, are_unknown_ids_lost
from offab.log.spec import LogSpec
from offab.quality.findings import Findings
from offab.quality.messages import format_days, format_local_time
from offab.results import QualityCheck
from offab.results.quality import JoinMatch

MIN_LOST_RESPONSES = 10  # fewer never fail the check, whatever their share
MIN_EXPECTED_RESPONSES = 30  # a day that should have this many fails the check if it has none
_MIN_CLUSTER_SHARE = 0.001  # of all responses; a cluster that loses fewer only gets a note


def check_responses(spec: LogSpec, metric: str, findings: Findings) -> QualityCheck:
    """Return the check of one metric under log.responses or log.chosen."""
    counts = _get_match_counts(metric, findings)
    summary = _describe_match_counts(spec, metric, counts)
    failure = _detect_no_responses(spec, metric, findings) or _detect_lost_responses(
        spec, metric, counts
    )
    if not failure and (clusters := findings.loss_clusters.get(metric)):
        cluster = max(clusters, key=lambda cluster: cluster.lost)
        summary += f" {_describe_cluster(cluster)}"
        if cluster.lost >= _MIN_CLUSTER_SHARE * counts.attributed:
            failure = (
                "That would bias the comparison of policies. Check how those responses spell their "
                "ids, and that no part of the log is missing. If they belong to other traffic, "
                f"raise log.max_unmatched, which is {spec.settings.max_unmatched:g}."
            )
    if counts.cutoff and not failure:
        summary += (
            f" Impressions after {format_local_time(spec, counts.cutoff)} are left out, "
            "since their responses may still come."
        )
    return QualityCheck(
        name=f"{metric} responses reach their impressions",
        passed=failure is None,
        message=f"{summary} {failure or ''}".strip(),
    )


def list_response_joins(spec: LogSpec, findings: Findings) -> list[JoinMatch]:
    """Return the matched share of each metric under log.responses or log.chosen."""
    settings, joins = spec.settings, []
    for metric in findings.responses_by_day:
        counts = _get_match_counts(metric, findings)
        if responses := settings.responses.get(metric):
            setting, source = f"log.responses.{metric}", responses.path or "a query"
            key = settings.get_match_columns(responses)
        elif settings.items:  # otherwise the unmatched ids aren't counted
            setting, source, key = f"log.chosen.{metric}", settings.chosen[metric], ["item_id"]
        else:
            continue
        total = counts.attributed + counts.early + counts.late + counts.unknown
        joins.append(
            JoinMatch.from_counts(setting, source, key, counts.attributed, total, "responses")
        )
    return joins


def _get_match_counts(metric: str, findings: Findings) -> MatchCounts:
    return findings.match_counts.get(metric) or MatchCounts(
        attributed=sum(findings.responses_by_day[metric].values()),
        early=0,
        late=0,
        unknown=round(findings.unmatched_chosen.get(metric, 0)),
    )


def _describe_cluster(cluster: LossCluster) -> str:
    total = cluster.lost + cluster.attributed
    return (
        f"They are concentrated on {cluster.label}, where about {cluster.lost:,} of {total:,} "
        "responses are lost."
    )


def _describe_match_counts(spec: LogSpec, metric: str, counts: MatchCounts) -> str:
    unmatched = counts.early + counts.late + counts.unknown
    total = unmatched + counts.attributed
    if not total or (metric in spec.settings.chosen and not spec.settings.items):
        return ""
    counts_by_cause = {
        "are stamped before it": counts.early,
        "are outside the attribution window": counts.late,
        "have ids that weren't shown": counts.unknown,
    }
    causes = ", ".join(f"{count:,} {cause}" for cause, count in counts_by_cause.items() if count)
    return (
        f"{unmatched / total:.1%} of {total:,} '{metric}' responses match no impression"
        f"{': ' if causes else ''}{causes}."
    )


def _detect_no_responses(spec: LogSpec, metric: str, findings: Findings) -> str | None:
    """Return a message if the whole log, or a day with enough rows, has no response."""
    settings, responses_by_day = spec.settings, findings.responses_by_day[metric]
    rate = sum(responses_by_day.values()) / findings.row_count
    remedy = "Restore the missing responses."
    if metric in settings.chosen:
        remedy = f"Check that '{settings.chosen[metric]}' spells ids as the lists do."
        if not rate and spec.metrics[metric].role != "guardrail":
            return f"No item that was shown has a '{metric}' response. {remedy}"
    elif not rate:
        keys = " and ".join(settings.get_match_columns(settings.responses[metric]))
        return (
            f"No '{metric}' response follows an impression with its {keys}. Check that both tables "
            f"use the same ids and clock, and the settings under log.responses.{metric}."
        )
    empty_days = [
        day
        for day, row_count in sorted(findings.rows_by_day.items())
        if rate * row_count >= MIN_EXPECTED_RESPONSES and not responses_by_day.get(day)
    ]
    if empty_days:
        return (
            f"No impression on {format_days(empty_days)} has a '{metric}' response, unlike those "
            f"of the other days. {remedy}"
        )
    return None


def _detect_lost_responses(spec: LogSpec, metric: str, counts: MatchCounts) -> str | None:
    """Return a message if the share of lost responses exceeds log.max_unmatched."""
    settings, responses = spec.settings, spec.settings.responses.get(metric)
    is_by_request = responses is None or "request_id" in settings.get_match_columns(responses)
    unknown = counts.unknown if are_unknown_ids_lost(settings, metric) else 0
    lost = counts.early + unknown
    if lost < MIN_LOST_RESPONSES or lost <= settings.max_unmatched * (lost + counts.attributed):
        return None
    if counts.early <= unknown:
        remedy = "Check that the ids are spelled alike, and that no part of the log is missing."
    elif is_by_request:
        remedy = f"Check `clock` and `skew_minutes` under log.responses.{metric}."
    else:
        remedy = "If the events' clocks are behind, match them by request_id."
    return (
        f"Losing {lost:,} responses would bias the estimates. {remedy} If they belong to other "
        f"traffic, raise log.max_unmatched, which is {settings.max_unmatched:g}."
    )
