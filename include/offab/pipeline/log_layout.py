"""Merges the summaries of the extracted partitions into the log's layout."""

from datetime import date, timedelta
from itertools import count, islice
from math import isfinite

from offab.config.log import LogSettings
from offab.config.project import ProjectSettings
from offab.errors import InputError
from offab.limits import MAX_POSITIONS, MAX_SEGMENT_VALUES
from offab.pipeline import artifacts
from offab.pipeline.artifacts import PartitionSummary
from offab.pipeline.run import Run
from offab.storage.partitioning import BUCKET_COUNT, LogLayout, plan_shards


def load_log_layout(run: Run) -> LogLayout:
    """Return the extracted log's files, shards and columns. Call it after `extract_logs`."""
    return run.load_or_compute(artifacts.LOG_LAYOUT, lambda: _build_layout(run))


def _build_layout(run: Run) -> LogLayout:
    settings = run.plan.settings
    summaries = [
        run.load(artifacts.PARTITION_SUMMARY[index]) for index in range(len(run.plan.partitions))
    ]
    if settings.log.pinned:
        from offab.pipeline.extract import remove_pinned_rows

        shards = plan_shards(_count_rows_by_bucket(summaries))
        summaries = remove_pinned_rows(run, _list_files(summaries), shards)
    summaries = [summary for summary in summaries if summary.files]

    rows_by_bucket = _count_rows_by_bucket(summaries)
    position_count = max((summary.position_count for summary in summaries), default=0)
    total_weight = sum(summary.total_weight for summary in summaries)
    column_sets = [summary.columns or set() for summary in summaries]
    columns = set.intersection(*column_sets) if summaries else set()
    text_features = set().union(*(summary.text_features for summary in summaries))
    return LogLayout(
        files=_list_files(summaries),
        shards=plan_shards(rows_by_bucket),
        row_count=sum(rows_by_bucket),
        total_weight=total_weight if isfinite(total_weight) else 0,  # a quality check then fails
        columns=sorted(columns),
        days=_list_days(summaries) if "day" in columns else None,
        position_count=position_count,
        position_labels=_list_position_labels(settings.log, min(position_count, MAX_POSITIONS)),
        anonymous_users=settings.log.anonymous_users,
        labels=_merge_labels(settings, summaries, columns) if summaries else {},
        numeric_features=[
            name for name in settings.reward_model.features if name not in text_features
        ],
    )


def _list_files(summaries: list[PartitionSummary]) -> list[str]:
    return [file for summary in summaries for file in summary.files]


def _count_rows_by_bucket(summaries: list[PartitionSummary]) -> list[int]:
    rows_by_bucket = [0] * BUCKET_COUNT
    for summary in summaries:
        for bucket, row_count in summary.rows_by_bucket.items():
            rows_by_bucket[bucket] += row_count
    return rows_by_bucket


def _list_days(summaries: list[PartitionSummary]) -> list[date] | None:
    """Return every day from the first that has rows to the last."""
    days = [day for summary in summaries for day in summary.days]
    if not days:
        return None
    first_day, last_day = min(days), max(days)
    return [first_day + timedelta(days=offset) for offset in range((last_day - first_day).days + 1)]


def _list_position_labels(log: LogSettings, position_count: int) -> list[str]:
    """Skips `pinned_positions`, but not the rows of a `pinned` column, which vary by request."""
    unpinned_positions = (
        position for position in count(log.first_position) if position not in log.pinned_positions
    )
    return [str(position) for position in islice(unpinned_positions, position_count)]


def _merge_labels(
    settings: ProjectSettings, summaries: list[PartitionSummary], columns: set[str]
) -> dict[str, list[str]]:
    """Return the sorted values of each segment and strata column."""
    labels = {}
    prefix = "offab.yaml: `segments` or `estimators.strata` names the column"
    for name in filter(None, (*settings.segments, settings.estimators.strata)):
        if name not in columns:
            raise InputError(
                f"{prefix} '{name}', which the log, or one of its files, doesn't have."
            )
        labels[name] = sorted(set().union(*(summary.labels.get(name, ()) for summary in summaries)))
        if len(labels[name]) > MAX_SEGMENT_VALUES:
            raise InputError(
                f"{prefix} '{name}', which has more than {MAX_SEGMENT_VALUES} values. "
                "Group its values, or choose a coarser column."
            )
    return labels
