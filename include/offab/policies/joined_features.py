"""Joins the user and item feature tables to pools, for the scorers that read features."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from offab.errors import InputError
from offab.kernels import hashing
from offab.log.impressions import compute_table_buckets
from offab.log.pool_features import cast_features, resolve_untyped, to_feature, unify_feature_types
from offab.log.pools import RESERVED_COLUMNS
from offab.policies.staged import ITEM_FEATURES, USER_FEATURES
from offab.policies.staging import StagingContext
from offab.sources.factory import open_table_readers
from offab.sources.parsing import Column, add_column_context, to_keys
from offab.storage.partitioning import BucketRange
from offab.storage.spill import concat_tables, read_spill, write_spill


class JoinedFeatures:
    """A left join with the feature tables: users' are spilled by bucket, and items' kept in memory.

    A pool's own column takes precedence over a feature of the same name. An id that a table lacks
    gets nulls.
    """

    def __init__(
        self,
        staging: StagingContext,
        requested_features: Collection[str] | None,
        pool_columns: Collection[str],
        errors_by_feature: dict[str, str],
        file_prefix: str,
    ) -> None:
        """Read `requested_features` (None for all). Add unusable ones to `errors_by_feature`."""
        self._staging, self._requested_features = staging, requested_features
        self._errors_by_feature = errors_by_feature
        self._excluded_columns = {*pool_columns, *errors_by_feature, *RESERVED_COLUMNS}
        self._schemas: dict[str, pa.Schema] = {}  # by id column
        paths = staging.shared.feature_table_paths
        self._paths = {"user_id": paths.get(USER_FEATURES), "item_id": paths.get(ITEM_FEATURES)}
        self._user_files: list[str] = []
        if "user_id" in staging.log.columns:
            bucketed_tables = (
                (table.drop_columns("user_id"), compute_table_buckets(table, staging.log))
                for table in self._read_tables("user_id")
            )
            self._user_files = write_spill(
                staging.work_directory, f"{file_prefix}.users", bucketed_tables, staging.log.shards
            )
        item_tables = list(self._read_tables("item_id"))
        self._item_table = self._sort_by_id("item_id", item_tables) if item_tables else None

    @property
    def names(self) -> list[str]:
        return [name for schema in self._schemas.values() for name in schema.names]

    @property
    def user_feature_names(self) -> list[str]:
        return self._schemas.get("user_id", pa.schema([])).names

    def join_user_features(self, requests: pa.Table, buckets: BucketRange) -> pa.Table:
        """Append the user features to `requests`, whose rows all belong to `buckets`."""
        if self._user_files:
            users = np.unique(hashing.encode_ids(requests["user_id"]))
            tables = read_spill(self._staging.work_directory, self._user_files, buckets, users)
            user_table = self._sort_by_id("user_id", list(tables))
            names = self._schemas["user_id"].names
            for name, column in _lookup_columns(user_table, requests["user_id"], names).items():
                requests = requests.append_column(name, column)
        return requests

    def lookup_item_features(
        self, item_ids: Column, names: list[str], keeps_untyped: bool
    ) -> dict[str, Column]:
        """Return the features `names`, each aligned with `item_ids`."""
        assert self._item_table is not None
        table = self._item_table
        if not keeps_untyped:
            table = pa.table({name: resolve_untyped(table[name]) for name in ("context", *names)})
        return _lookup_columns(table, item_ids, names)

    def _read_tables(self, key: str) -> Iterator[pa.Table]:
        """Yield the id column `key`, its codes as `context`, and the selected features."""
        path = self._paths[key]
        for reader_context in open_table_readers(path, self._staging.root, [key]) if path else ():
            with reader_context as reader:
                if reader.is_empty:
                    continue
                stored_key = reader.require_column(key, "Rename the column.")
                names = [
                    name for name in reader.columns if self._is_selected(name, key, stored_key)
                ]
                for table in reader.read_batches([stored_key, *names]) if names else ():
                    columns = {}
                    for name in names:
                        try:
                            with add_column_context(reader.name, name):
                                columns[name] = to_feature(
                                    table[name], reader.is_untyped, reader.decimal_comma
                                )
                        except InputError as error:
                            self._errors_by_feature[name] = str(error)
                    self._merge_schema(key, pa.table(columns).schema)
                    ids = to_keys(table[stored_key])
                    yield pa.table({key: ids, "context": hashing.encode_ids(ids), **columns})

    def _is_selected(self, name: str, key: str, stored_key: str) -> bool:
        if name == stored_key or name in self._excluded_columns:
            return False
        if name.startswith("__index_level_"):  # written by pandas
            return False
        if key == "item_id" and name in self.user_feature_names:
            paths = " and ".join(map(str, self._paths.values()))
            self._errors_by_feature[name] = f"Both {paths} have a column '{name}'. Rename one."
            return False
        return self._requested_features is None or name in self._requested_features

    def _merge_schema(self, key: str, schema: pa.Schema) -> None:
        """Widen the types seen so far to hold `schema`, and drop the features that conflict."""
        fields = []
        for field in self._schemas.get(key, schema):
            try:
                types = [field.type, schema.field(field.name).type]
                fields.append(field.with_type(unify_feature_types(types)))
            except pa.ArrowException, KeyError:
                self._errors_by_feature.setdefault(
                    field.name,
                    f"{self._paths[key]} mixes types in column '{field.name}'. Give it one type.",
                )
        self._schemas[key] = pa.schema(fields)

    def _sort_by_id(self, key: str, tables: list[pa.Table]) -> pa.Table:
        """Concatenate `tables` in ascending order of the ids' codes."""
        schema = self._schemas[key].append(pa.field("context", pa.int64()))
        table = concat_tables(cast_features(table, schema) for table in tables)
        table = (table or schema.empty_table()).sort_by("context").combine_chunks()
        if (np.diff(table["context"].to_numpy()) == 0).any():
            message = f"{self._paths[key]} lists one {key} twice. Keep one row for each."
            self._errors_by_feature.update(dict.fromkeys(self._schemas[key].names, message))
        return table


def _lookup_columns(table: pa.Table, ids: Column, names: list[str]) -> dict[str, Column]:
    indices = hashing.search_sorted_exact(hashing.encode_ids(ids), table["context"].to_numpy())
    rows = pa.array(indices, mask=indices < 0)
    return {name: table[name].take(rows) for name in names}
