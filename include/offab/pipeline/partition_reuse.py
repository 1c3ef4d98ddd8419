"""Copies the partitions that an earlier run extracted, where extracting would give the same rows.

The rows of a partition depend on its key, which planning computes, and on three things that are
compared here: the days that the window selects from it, its responses, and at times its index.
"""

from contextlib import suppress
from dataclasses import dataclass

from offab.log.attribution import Attribution, append_responses
from offab.pipeline import artifacts
from offab.pipeline.artifacts import PartitionSummary
from offab.pipeline.run import Run
from offab.storage.cache import LogCache
from offab.storage.checksums import copy_file
from offab.storage.files import Directory
from offab.storage.partitioning import BUCKET_COUNT
from offab.storage.spill import read_spill


@dataclass(frozen=True)
class StoredPartition:
    """A partition in a cache entry that has passed its checks."""

    entry: Directory
    index: int


def find_stored_partitions(run: Run) -> dict[str, list[StoredPartition]]:
    """Return the partitions of the intact cache entries by their key, newest first."""
    partitions: dict[str, list[StoredPartition]] = {}
    if any(run.plan.partition_keys):
        for entry in LogCache(run.project).list_intact_entries():
            with suppress(OSError, ValueError):  # it is of another version, or is being removed
                for index, key in enumerate(artifacts.PARTITION_KEYS.read(entry).root):
                    if key:
                        partitions.setdefault(key, []).append(StoredPartition(entry, index))
    return partitions


def copy_partition(
    run: Run, index: int, stored: StoredPartition, attributions: dict[str, Attribution]
) -> PartitionSummary | None:
    """Copy `stored`, which has the key of partition `index`, and return its new summary.

    Returns None if it has other rows than the run needs, is damaged, or has been removed.
    """
    try:
        summary = artifacts.PARTITION_SUMMARY[stored.index].read(stored.entry)
    except OSError, ValueError:
        return None
    if (
        summary.has_cut_rows
        or summary.selected_days != summary.source_days.select_days(run.log_spec.days)
        or (stored.index != index and _has_row_units(summary))
    ):
        return None

    def rename(name: str) -> str:
        return f"log/{index}.{name.partition('.')[2]}"

    for name, checksum in summary.checksums.items():
        if not copy_file(stored.entry, name, run.work_directory, rename(name), checksum):
            return None
    summary.files = list(map(rename, summary.files))
    summary.checksums = {rename(name): checksum for name, checksum in summary.checksums.items()}
    return summary if _has_current_responses(run, summary, attributions) else None


def _has_row_units(summary: PartitionSummary) -> bool:
    """Whether `assign_units` may have used row numbers, which include the partition's index."""
    return summary.columns is not None and not summary.columns & {"request_id", "timestamp"}


def _has_current_responses(
    run: Run, summary: PartitionSummary, attributions: dict[str, Attribution]
) -> bool:
    """Whether this run's join gives each row the stored responses, and cuts off no row."""
    files = summary.files if attributions else []
    metrics = list(attributions)
    return all(
        append_responses(table.drop_columns(metrics), attributions)
        .select(metrics)
        .equals(table.select(metrics))
        for table in read_spill(run.work_directory, files, (0, BUCKET_COUNT))
    )
