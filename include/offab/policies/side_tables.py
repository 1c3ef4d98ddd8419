"""Stages the tables that aren't policies: user and item features, and unavailable items."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa

from offab.config.policies import TablePolicy
from offab.errors import InputError
from offab.kernels import hashing
from offab.log.impressions import compute_table_buckets
from offab.policies.staged import USER_FEATURES, StagedTable
from offab.policies.staging import ScoredEntries, StagingContext
from offab.sources.factory import create_source
from offab.sources.patterns import has_date_placeholder
from offab.sources.tables import read_table
from offab.sources.versions import require_current_versions
from offab.storage.files import Directory, to_safe_name
from offab.storage.partitioning import LogLayout
from offab.storage.spill import write_spill

_MIN_VERSIONS_FOR_INTERVAL = 3


def stage_features(
    name: str, path: str, root: Path, work_directory: Directory, log: LogLayout
) -> StagedTable:
    """Stage the table USER_FEATURES or ITEM_FEATURES for the reward model.

    Numeric columns stay floats, and text columns become int64 category codes.
    """
    key = "user_id" if name == USER_FEATURES else "item_id"
    if key not in log.columns:
        raise InputError(f"{path} describes users, but the log has no user_id.")
    is_numeric_by_feature: dict[str, bool] = {}

    def iter_bucketed_tables() -> Iterator[tuple[pa.Table, np.ndarray]]:
        for table in read_table(path, root, {key: "id"}, other_columns_kind="feature"):
            columns = {"context": hashing.encode_ids(table[key])}
            for column in table.drop_columns(key).column_names:
                feature, values = f"{key} {column}", table[column]
                is_numeric = pa.types.is_floating(values.type)
                if is_numeric_by_feature.setdefault(feature, is_numeric) != is_numeric:
                    raise InputError(
                        f"{path}: column '{column}' mixes numbers and text. Give it one type."
                    )
                columns[feature] = values if is_numeric else hashing.encode_ids(values)
            if name == USER_FEATURES:
                yield pa.table(columns), compute_table_buckets(table, log)
            else:
                yield pa.table(columns), np.full(len(table), hashing.SHARED_BUCKET, np.uint16)

    prefix = f"models/{to_safe_name(name)}"
    files = write_spill(work_directory, prefix, iter_bucketed_tables(), log.shards)
    return StagedTable(files=files, features=is_numeric_by_feature)


class UnavailableTable(TablePolicy):
    """The `unavailable` setting as a policy table with no values, so that it is staged like one."""

    VALUES = ()


def stage_unavailable_items(staging: StagingContext, path: str) -> StagedTable:
    """Stage each context's unavailable items as its pool. The table may be empty."""
    staging.require_key_columns()
    source, log_days = create_source(path, staging.root), staging.log.days or []
    if source.is_daily and (missing_days := set(log_days) - source.list_days()):
        raise InputError(
            f"{path} has no file for {min(missing_days)}, so every item would count as available "
            "on that day. Restore it or, if none was unavailable, add a file with no rows."
        )
    tables = staging.read_keyed_table(path, {"item_id": "id"}, allow_empty=True)
    staged = staging.write_pools(ScoredEntries(table, {}) for table in tables)
    # A day with no rows is valid, so only a table that ends before the window can be stale.
    if log_days and max(staged.dates, default=date.max) < log_days[0]:
        require_current_day_column(path, staged, log_days[:1])
    return staged


def require_current_day_column(path: str, staged: StagedTable, days: list[date]) -> None:
    """Raise InputError if a table's column `day` shows regular versions that stopped."""
    if len(staged.days) >= _MIN_VERSIONS_FOR_INTERVAL and not has_date_placeholder(path):
        require_current_versions(path, staged.dates, days)
