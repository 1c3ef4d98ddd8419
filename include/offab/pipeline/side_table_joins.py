"""Matches the ids of the features, the item tables and `unavailable` with the log and the pools."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.project import ProjectSettings
from offab.errors import InputError
from offab.kernels.hashing import encode_ids
from offab.pipeline import artifacts
from offab.pipeline.artifacts import PassedJoins
from offab.pipeline.input_files import InputKind, collect_item_tables
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.log_shards import get_extracted_arm_column, iter_log_shards
from offab.pipeline.run import Run
from offab.quality.id_matching import IdMatcher
from offab.quality.side_tables import SideTableJoin
from offab.results.quality import JoinMatch
from offab.sources.tables import read_table
from offab.storage.partitioning import BucketRange, LogLayout
from offab.storage.spill import read_spill

_SAMPLE_ROWS = 25_000


def require_matched_side_tables(run: Run) -> list[JoinMatch]:
    """Return each side table's matched share, or raise InputError if one is poor or lopsided.

    Call it after every policy is staged.
    """
    return run.load_or_compute(artifacts.PASSED_JOINS, lambda: _match_side_tables(run)).joins


def _list_joins(settings: ProjectSettings) -> list[SideTableJoin]:
    model = settings.reward_model
    joins = [
        SideTableJoin(f"reward_model.{name}_features", path, f"{name}_id", "lookup")
        for name, path in (("user", model.user_features), ("item", model.item_features))
        if path
    ]
    subsets = {
        f"metrics.{name}" for name, metric in settings.metrics.items() if not metric.distinct
    }
    joins += [
        SideTableJoin(setting, table.path, "item_id", "subset" if setting in subsets else "lookup")
        for setting, table in collect_item_tables(settings).items()
    ]
    if unavailable := settings.unavailable:
        joins += [
            SideTableJoin("unavailable", unavailable.path, column, "exclusion", unavailable.columns)
            for column in ("item_id", *unavailable.key)
            if column != "day"
        ]
    return joins


def _match_side_tables(run: Run) -> PassedJoins:
    settings = run.plan.settings
    if not (joins := _list_joins(settings)):
        return PassedJoins(joins=[])
    matchers = [(join, IdMatcher(_read_ids(run, join))) for join in joins]
    run.require_inputs_unchanged(InputKind.SIDE_TABLE, InputKind.ITEM_TABLE)
    anonymous_codes = encode_ids(pa.array(settings.log.anonymous_users, pa.string()))
    group_columns = {"day": "day", "arm": get_extracted_arm_column(run)}
    for shard in iter_log_shards(run):
        for join, matcher in matchers:
            rows = shard
            if join.column == "user_id" and len(anonymous_codes):
                rows = shard.filter(~np.isin(encode_ids(shard["user_id"]), anonymous_codes))
            groups = {
                dimension: rows[column]
                for dimension, column in group_columns.items()
                if column in rows.column_names
            }
            matcher.add_log_rows(rows[join.column], groups)

    # Pools are far larger than the log, so ranges after the first are read only to avoid a failure.
    item_matchers = [(join, matcher) for join, matcher in matchers if join.column == "item_id"]
    for buckets in _list_bucket_ranges(load_log_layout(run)):
        item_matchers = [pair for pair in item_matchers if not pair[1].is_matched.all()]
        for items in _read_pool_items(run, buckets) if item_matchers else ():
            for _, matcher in item_matchers:
                matcher.add_pool_items(items)
        item_matchers = [
            (join, matcher)
            for join, matcher in item_matchers
            if join.detect_failure(matcher, settings.log.min_matched)
        ]
    for join, matcher in matchers:
        if message := join.detect_failure(matcher, settings.log.min_matched):
            raise InputError(message)
    return PassedJoins(joins=[join.summarize_match(matcher) for join, matcher in matchers])


def _list_bucket_ranges(log: LogLayout) -> list[BucketRange]:
    """Return the shards. If there are several, the first range has about _SAMPLE_ROWS rows."""
    (start, stop), *others = log.shards
    middle = start + math.ceil((stop - start) * _SAMPLE_ROWS * len(log.shards) / log.row_count)
    return [(start, middle), (middle, stop), *others] if others and middle < stop else log.shards


def _read_ids(run: Run, join: SideTableJoin) -> Iterator[pa.ChunkedArray]:
    tables = read_table(
        join.path,
        run.plan.root,
        {join.column: "id"},
        rename=join.column_mapping,
        days=load_log_layout(run).days if join.kind == "exclusion" else None,
        remedy="Rename the column.",
        allow_empty=True,
    )
    return (table[join.column] for table in tables)


def _read_pool_items(run: Run, buckets: BucketRange) -> Iterator[np.ndarray]:
    """Yield the item codes of every policy's pools. Files that policies share are read once."""
    staged_tables = (run.load(artifacts.STAGED_TABLE[name]) for name in run.policies)
    files = sorted({file for staged in staged_tables for file in staged.files})
    for table in read_spill(run.work_directory, files, buckets):
        yield encode_ids(pc.list_flatten(table["item"]))
