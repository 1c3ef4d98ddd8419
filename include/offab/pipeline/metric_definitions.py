"""Resolves the parts of the metrics' definitions that depend on data."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from offab.config.metrics import ItemGroup, ItemGroups, ItemTableSettings
from offab.errors import InputError, format_suggestion
from offab.kernels import hashing
from offab.log.impressions import Impressions
from offab.metrics.columns import LEVELS, Level, MetricColumns, MetricDefinitions
from offab.metrics.items import ItemTable
from offab.metrics.sampled_logs import require_estimable_metrics
from offab.pipeline import artifacts
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.run import Run
from offab.sources.tables import ColumnKind, read_table
from offab.storage.spill import concat_tables, read_spill


def load_metric_definitions(run: Run) -> MetricDefinitions:
    """Return the run's definitions, which the first call computes and stores."""
    return run.load_or_compute(artifacts.METRIC_DEFINITIONS, lambda: _compute_definitions(run))


def _compute_definitions(run: Run) -> MetricDefinitions:
    item_tables = {
        name: read_item_table(metric.item_table, run.plan.root)
        for name, metric in run.plan.settings.metrics.items()
        if metric.item_table
    }
    settings, definitions = run.plan.settings, MetricDefinitions(_infer_levels(run), item_tables)
    if settings.log.weight:
        for rows in _iter_shard_rows(run):
            columns = MetricColumns(rows, definitions)
            require_estimable_metrics(columns, settings.metrics, settings.log)
    return definitions


def _iter_shard_rows(run: Run) -> Iterator[Impressions]:
    log = load_log_layout(run)
    for shard in log.shards:
        table = concat_tables(read_spill(run.work_directory, log.files, shard))
        assert table is not None
        yield Impressions.from_unsorted_table(table)


def _infer_levels(run: Run) -> dict[str, Level]:
    """Return the finest level that any shard shows for each response column.

    One request whose rows differ determines a column, so the first shard is nearly always enough.
    """
    undecided = list(run.plan.settings.responses)
    shard_levels: dict[str, set[Level | None]] = {column: set() for column in undecided}
    for rows in _iter_shard_rows(run):
        metric_columns = MetricColumns(rows, MetricDefinitions({}, {}))
        for column in undecided:
            shard_levels[column].add(metric_columns.infer_level(column))
        if not (undecided := [name for name in undecided if "item" not in shard_levels[name]]):
            break
    return {
        column: next((level for level in LEVELS if level in levels), "item")
        for column, levels in shard_levels.items()
    }


def read_item_table(settings: ItemTableSettings, root: Path) -> ItemTable:
    """Read the items and their groups. Without a group column, each item is its own group."""
    path, column = settings.path, settings.column if isinstance(settings, ItemGroups) else "item_id"
    column_kinds: dict[str, ColumnKind] = {"item_id": "id", column: "id"}
    table = concat_tables(read_table(path, root, column_kinds))
    if table is None:
        raise InputError(f"{path} has no rows. Give it one for each item.")
    group_codes, row_groups = np.unique(hashing.encode_ids(table[column]), return_inverse=True)
    items, first_rows, row_items = np.unique(
        hashing.encode_ids(table["item_id"]), return_index=True, return_inverse=True
    )
    item_groups = row_groups[first_rows]
    if (is_conflict := row_groups != item_groups[row_items]).any():
        raise InputError(
            f"{path}: an item has two values in column '{column}'. Keep one row for each item."
            f"\nExample: item_id '{table['item_id'][int(is_conflict.argmax())]}'"
        )
    if not isinstance(settings, ItemGroup):
        return ItemTable(items, item_groups + 1)
    (index,) = hashing.search_sorted_exact(
        np.array([hashing.encode_id(settings.value)]), group_codes
    )
    if index < 0:
        hint = format_suggestion(settings.value, map(str, table[column].unique().to_pylist()))
        raise InputError(f"{path}: column '{column}' never holds '{settings.value}'. {hint}")
    return ItemTable(items, item_groups + 1, selected_group=int(index) + 1)
