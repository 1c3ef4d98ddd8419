"""The extract_logs step: writes the window's canonical rows, sorted into buckets of users."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.limits import MAX_SEGMENT_VALUES
from offab.log.attribution import Attribution, append_responses
from offab.log.impressions import assign_units
from offab.log.pinned import drop_pinned_rows
from offab.log.scan import SOURCE_COLUMN
from offab.log.source_days import SourceDays
from offab.pipeline import artifacts
from offab.pipeline.artifacts import PartitionSummary
from offab.pipeline.online_rows import read_routed_rows
from offab.pipeline.partition_reuse import copy_partition, find_stored_partitions
from offab.pipeline.response_joins import load_response_joins
from offab.pipeline.run import Run, TaskShare
from offab.runtime.progress import map_with_progress
from offab.sources.parsing import ColumnValueError, to_numbers
from offab.storage.checksums import ChecksumDirectory
from offab.storage.partitioning import (
    BUCKET_COUNT,
    LOGGED_POSITION_COLUMN,
    UNMATCHED_COLUMN_PREFIX,
    WEIGHT_COLUMN,
    BucketRange,
)
from offab.storage.spill import concat_tables, read_spill, write_spill

type _Chunk = tuple[pa.Table, np.ndarray]  # rows, and the bucket of each

_ROWS_PER_CHUNK = 2**18
# Above these bits, `_row` holds the partition's index in the run that extracted it. So it orders
# the partitions only in a scratch run, whose store has no earlier window.
_ROW_INDEX_BITS = 40
_INTERNAL_COLUMN_PREFIXES = (
    SOURCE_COLUMN,
    "_row",
    "_unit",
    WEIGHT_COLUMN,
    LOGGED_POSITION_COLUMN,
    UNMATCHED_COLUMN_PREFIX,
)
_logger = logging.getLogger(__name__)


def extract_partitions(run: Run, share: TaskShare) -> None:
    """Spill or copy each partition in `share`, and store its summary, unless that exists."""
    attributions, stored_partitions = load_response_joins(run), find_stored_partitions(run)
    keys, copied_indices = run.plan.partition_keys, []

    def copy_or_extract(index: int) -> PartitionSummary:
        for stored in stored_partitions.get(keys[index] or "", ()):
            if summary := copy_partition(run, index, stored, attributions):
                copied_indices.append(index)
                return summary
        return _extract_partition(run, index, attributions)

    def store_summary(index: int) -> None:
        run.compute_if_absent(artifacts.PARTITION_SUMMARY[index], lambda: copy_or_extract(index))

    indices = share.select(range(len(run.plan.partitions)))
    map_with_progress("Reading the log", store_summary, indices)
    _logger.info("The log: reused %d of %d partitions.", len(copied_indices), len(indices))


def remove_pinned_rows(
    run: Run, files: list[str], shards: list[BucketRange]
) -> list[PartitionSummary]:
    """Rewrite each shard without its pinned rows, and return the summaries in order.

    This works on shards, because a request's rows may lie in several partitions.
    """
    summaries = {}

    def rewrite_shard(shard: BucketRange) -> None:
        table = drop_pinned_rows(concat_tables(read_spill(run.work_directory, files, shard)))
        chunks = [(table.drop_columns("_bucket"), table["_bucket"].to_numpy())]
        summaries[shard] = _spill_chunks(run, f"log/unpinned-{shard[0]}", chunks)

    map_with_progress("Removing the pinned rows", rewrite_shard, shards)
    return [summaries[shard] for shard in shards]


def _extract_partition(
    run: Run, index: int, attributions: dict[str, Attribution]
) -> PartitionSummary:
    source_days, has_cut_rows = SourceDays(), False

    def read_chunks() -> Iterator[_Chunk]:
        nonlocal has_cut_rows
        first_row = index << _ROW_INDEX_BITS
        for table in read_routed_rows(run, run.plan.partitions[index], source_days):
            for start in range(0, len(table), _ROWS_PER_CHUNK):
                rows = table.slice(start, _ROWS_PER_CHUNK)
                chunk = append_responses(rows, attributions)
                has_cut_rows |= len(chunk) < len(rows)
                yield assign_units(chunk, first_row, run.plan.settings.log.anonymous_users)
                first_row += len(chunk)

    summary = _spill_chunks(run, f"log/{index}", read_chunks())
    summary.source_days, summary.has_cut_rows = source_days, has_cut_rows
    summary.selected_days = source_days.select_days(run.log_spec.days)
    return summary


def _spill_chunks(run: Run, name: str, chunks: Iterable[_Chunk]) -> PartitionSummary:
    settings, summary = run.plan.settings, PartitionSummary()
    label_columns = [*settings.segments, settings.estimators.strata or ""]
    row_counts = np.zeros(BUCKET_COUNT, np.int64)

    def summarize_chunks() -> Iterator[_Chunk]:
        for table, buckets in chunks:
            if len(table):
                _update_summary(summary, table, label_columns, settings.reward_model.features)
                row_counts[:] += np.bincount(buckets, minlength=BUCKET_COUNT)
                yield table, buckets

    directory = ChecksumDirectory(run.cache_directory.url)
    summary.files = write_spill(directory, name, summarize_chunks())
    summary.checksums = directory.checksums
    summary.rows_by_bucket = {
        int(bucket): int(row_counts[bucket]) for bucket in np.flatnonzero(row_counts)
    }
    return summary


def _update_summary(
    summary: PartitionSummary, table: pa.Table, label_columns: list[str], feature_columns: list[str]
) -> None:
    """Record what later steps must agree on across shards."""
    columns = {
        name for name in table.column_names if not name.startswith(_INTERNAL_COLUMN_PREFIXES)
    }
    summary.total_weight += (
        pc.sum(table[WEIGHT_COLUMN], min_count=0).as_py()
        if WEIGHT_COLUMN in table.column_names
        else len(table)
    )
    summary.columns = columns if summary.columns is None else summary.columns & columns
    summary.position_count = max(summary.position_count, pc.max(table["position"]).as_py() or 0)
    if "day" in columns:
        summary.days |= set(filter(None, pc.min_max(table["day"]).as_py().values()))
    for name in columns.intersection(label_columns):
        values = pc.unique(table[name]).cast(pa.string()).fill_null("")[: MAX_SEGMENT_VALUES + 1]
        if len(summary.labels.setdefault(name, set())) <= MAX_SEGMENT_VALUES:
            summary.labels[name].update(values.to_pylist())
    for name in set(feature_columns) - summary.text_features:
        try:
            to_numbers(table[name])
        except ColumnValueError:
            summary.text_features.add(name)
