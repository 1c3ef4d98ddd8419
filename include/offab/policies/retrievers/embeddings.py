"""Retrieves each user's top items by the dot product of embeddings: a two-tower model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from offab.config.policies import EmbeddingPolicy
from offab.config.policies.retrieval import is_numpy_file
from offab.errors import InputError
from offab.kernels import hashing
from offab.kernels.jit import kernel
from offab.kernels.top_k import update_top_k_heaps
from offab.policies.pools import Pools
from offab.policies.retrievers.base import PoolBatch
from offab.policies.retrievers.matrices import read_ids, read_matrix
from offab.policies.retrievers.vectors import extract_embeddings, get_value_columns
from offab.policies.staging import ScoredEntries, StagingContext
from offab.policies.validation import raise_for_invalid_rows
from offab.sources.parsing import Column
from offab.sources.tables import read_table
from offab.storage.partitioning import BucketRange
from offab.storage.spill import concat_tables, read_spill, write_spill

_USERS_PER_TILE, _ITEMS_PER_TILE = 256, 4_096
_ENTRIES_PER_BATCH = 2**20


@dataclass(frozen=True)
class _Catalog:
    """Item embeddings, sorted by item code so that ties don't depend on the file's row order."""

    codes: np.ndarray  # (item_count,)
    vectors: np.ndarray  # (item_count, dimension + has_bias), float32; the last is the bias
    has_bias: bool
    component_names: list[str]


@dataclass(frozen=True)
class EmbeddingRetriever:
    """Yields flat batches of the key columns, item_id and `score`, for the logged contexts."""

    staging: StagingContext
    policy: EmbeddingPolicy

    @property
    def source(self) -> str:
        return f"{self.policy.users} x {self.policy.items}"

    def iter_batches(self) -> Iterator[PoolBatch]:
        staging, policy = self.staging, self.policy
        catalogs = self._read_catalogs()
        exclusion_files, has_daily_exclusions = self._stage_exclusions()
        item_components = next(iter(catalogs.values())).component_names
        for users, vectors, bucket_range in self._iter_logged_users(item_components):
            biases, users = users["bias"].to_numpy(), users.drop_columns("bias")
            tables = read_spill(staging.work_directory, exclusion_files, bucket_range)
            exclusions = Pools.from_arrow(concat_tables(tables))
            user_days = hashing.encode_ids(users["day"]) if "day" in users.column_names else None
            if user_days is None and (has_daily_exclusions or None not in catalogs):
                raise InputError(f"{policy.users} has no days, but the items or the exclusions do.")
            contexts = staging.encode_contexts(users if has_daily_exclusions else _drop_day(users))
            exclusion_indices = hashing.search_sorted_exact(contexts, exclusions.contexts)
            for day in [None] if user_days is None else np.unique(user_days).tolist():
                catalog = self._select_catalog(catalogs, day, vectors.shape[1])
                rows = np.arange(len(users)) if day is None else np.flatnonzero(user_days == day)
                top_n = min(policy.retrieve, len(catalog.codes))
                for chunk in np.array_split(rows, -(-len(rows) * top_n // _ENTRIES_PER_BATCH)):
                    scores, items = _find_top_items(
                        vectors[chunk], catalog, top_n, exclusions, exclusion_indices[chunk]
                    )
                    scores += biases[chunk, np.newaxis]
                    is_filled = scores > -np.inf
                    table = users.take(np.repeat(chunk, is_filled.sum(axis=1)))
                    table = table.append_column(
                        "item_id", pa.array(catalog.codes[items[is_filled]])
                    )
                    yield PoolBatch(table.append_column("score", pa.array(scores[is_filled])))

    def iter_item_ids(self) -> Iterator[Column]:
        """Yield the items' ids as stored, since the batches hold only their codes."""
        staging, policy = self.staging, self.policy
        if policy.item_ids:
            yield read_ids(policy.item_ids, "item_id", staging.root, policy.columns)
        elif not is_numpy_file(policy.items):
            for table in read_table(
                policy.items,
                staging.root,
                {"item_id": "id"},
                rename=policy.columns,
                days=staging.log.days,
            ):
                yield table["item_id"]

    def _stage_exclusions(self) -> tuple[list[str], bool]:
        """Return the spill files of `exclude`, and whether that table changes by day."""
        if not self.policy.exclude:
            return [], False
        tables = self.staging.read_keyed_table(self.policy.exclude, {"item_id": "id"}, rename={})
        batches = (ScoredEntries(table, {}) for table in tables)
        staged = self.staging.write_pools(batches, f"{self.staging.file_prefix}.excluded")
        return staged.files, bool(staged.days)

    def _select_catalog(
        self, catalogs: dict[int | None, _Catalog], day: int | None, dimension: int
    ) -> _Catalog:
        """Return the latest catalog on or before `day`, and check its vectors' dimension."""
        policy = self.policy
        for first_day, catalog in reversed(catalogs.items()):
            if first_day is None or first_day <= (day or 0):
                if (item_dimension := catalog.vectors.shape[1] - catalog.has_bias) != dimension:
                    raise InputError(
                        f"{policy.users} has vectors of {dimension} numbers, and {policy.items} "
                        f"of {item_dimension}. Export both from the same model."
                    )
                return catalog
        raise InputError(f"{policy.items} has no vectors for {np.datetime64(day, 'D')}.")

    def _iter_logged_users(
        self, item_components: list[str]
    ) -> Iterator[tuple[pa.Table, np.ndarray, BucketRange]]:
        """Yield, by shard, the key codes, `bias` and vectors of logged and fallback contexts."""
        staging, fallback = self.staging, self.policy.fallback
        work_directory, shards = staging.work_directory, staging.log.shards
        prefix = f"{staging.file_prefix}.users"
        files = write_spill(
            work_directory, prefix, self._read_bucketed_users(item_components), shards
        )
        bucket_ranges = shards if staging.is_keyed_by_unit else [(0, hashing.BUCKET_COUNT)]
        logged_contexts = staging.iter_logged_contexts(staging.keys)
        for bucket_range, logged in zip(bucket_ranges, logged_contexts, strict=True):
            contexts = staging.encode_contexts(logged)
            if fallback and staging.keys and bucket_range == bucket_ranges[0]:
                fallback_keys = [np.array([hashing.encode_id(fallback)])] * len(staging.keys)
                contexts = np.sort(np.r_[contexts, hashing.combine_codes(fallback_keys, 1)])
            users = concat_tables(
                self._filter_contexts(table, contexts)
                for table in read_spill(work_directory, files, bucket_range)
            )
            if users is not None:
                values = users["vector"].combine_chunks().flatten().to_numpy()
                yield users.drop_columns("vector"), values.reshape(len(users), -1), bucket_range

    def _filter_contexts(self, users: pa.Table, sorted_contexts: np.ndarray) -> pa.Table:
        contexts = self.staging.encode_contexts(_drop_day(users))
        return users.filter(hashing.search_sorted_exact(contexts, sorted_contexts) >= 0)

    def _read_bucketed_users(
        self, item_components: list[str]
    ) -> Iterator[tuple[pa.Table, np.ndarray]]:
        staging, path, columns = self.staging, self.policy.users, get_value_columns("user")
        if is_numpy_file(path):
            policy = self.policy
            tables = read_matrix(path, policy.user_ids, policy.key[0], staging.root, policy.columns)
        else:
            tables = staging.read_keyed_table(path, columns, columns, other_columns_kind="feature")
        for table in tables:
            keys = [name for name in (*staging.keys, "day") if name in table.column_names]
            vectors, biases, _ = extract_embeddings(path, table, keys, "user", item_components)
            biases = np.zeros(len(table), np.float32) if biases is None else biases
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            key_codes = {name: hashing.encode_ids(table[name]) for name in keys}
            yield (
                pa.table({**key_codes, "vector": column, "bias": biases}),
                staging.compute_buckets(table),
            )

    def _read_catalogs(self) -> dict[int | None, _Catalog]:
        """Return the catalogs by first day, in ascending order. The key is None without days."""
        path, value_columns = self.policy.items, get_value_columns("item")
        table = concat_tables(
            read_matrix(
                path, self.policy.item_ids, "item_id", self.staging.root, self.policy.columns
            )
            if is_numpy_file(path)
            else read_table(
                path,
                self.staging.root,
                {"item_id": "id", "day": "day", **value_columns},
                optional=["day", *value_columns],
                rename=self.policy.columns,
                other_columns_kind="feature",
                days=self.staging.log.days,
            )
        )
        if table is None:
            raise InputError(f"{path} has no rows. Export the items' vectors.")
        keys = [name for name in ("item_id", "day") if name in table.column_names]
        codes = hashing.encode_ids(table["item_id"])
        vectors, biases, component_names = extract_embeddings(path, table, keys, "item")
        if biases is not None:
            vectors = np.column_stack([vectors, biases])
        days = hashing.encode_ids(table["day"]) if "day" in keys else np.zeros(len(table), np.int64)
        order = np.lexsort((codes, days))
        is_duplicate = np.r_[False, (np.diff(codes[order]) == 0) & (np.diff(days[order]) == 0)]
        problem, remedy = "an item is repeated", "Keep one vector for each item."
        raise_for_invalid_rows(path, table.select(keys).take(order), is_duplicate, problem, remedy)
        rows_by_day = np.split(order, hashing.find_run_offsets(days[order])[1:-1])
        return {
            int(days[rows[0]]) if "day" in keys else None: _Catalog(
                codes[rows], vectors[rows], biases is not None, component_names
            )
            for rows in rows_by_day
        }


def _drop_day(table: pa.Table) -> pa.Table:
    return table.drop_columns("day") if "day" in table.column_names else table


def _find_top_items(
    user_vectors: np.ndarray,
    catalog: _Catalog,
    top_n: int,
    exclusions: Pools,
    exclusion_indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Run an exact maximum inner product search, in tiles that fit the CPU cache.

    Returns unsorted scores and catalog indices, both of shape (user_count, top_n). A score is -inf
    where a user has fewer than `top_n` items left.
    """
    if catalog.has_bias:
        user_vectors = np.pad(user_vectors, ((0, 0), (0, 1)), constant_values=1)
    scores = np.full((len(user_vectors), top_n), -np.inf, np.float32)
    items = np.zeros((len(user_vectors), top_n), np.int64)
    excluded_items = hashing.search_sorted_exact(exclusions.items, catalog.codes)
    for first_user in range(0, len(user_vectors), _USERS_PER_TILE):
        rows = slice(first_user, first_user + _USERS_PER_TILE)
        for first_item in range(0, len(catalog.codes), _ITEMS_PER_TILE):
            tile = user_vectors[rows] @ catalog.vectors[first_item : first_item + _ITEMS_PER_TILE].T
            _mask_excluded_items(
                tile, first_item, exclusion_indices[rows], exclusions.offsets, excluded_items
            )
            update_top_k_heaps(tile, first_item, scores[rows], items[rows])
    return scores, items


@kernel
def _mask_excluded_items(
    tile: np.ndarray,
    first_item: int,
    exclusion_indices: np.ndarray,
    offsets: np.ndarray,
    excluded_items: np.ndarray,
) -> None:
    for user, index in enumerate(exclusion_indices):
        if index >= 0:
            for item in excluded_items[offsets[index] : offsets[index + 1]]:
                if first_item <= item < first_item + tile.shape[1]:
                    tile[user, item - first_item] = -np.inf
