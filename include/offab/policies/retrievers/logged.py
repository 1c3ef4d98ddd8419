"""Retrieves each request's logged pool (`log.pool`), materialized once for all policies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.policies import KeyedPolicy
from offab.errors import InputError
from offab.kernels import hashing
from offab.kernels.ragged import take_rows
from offab.log.pool_features import cast_features, unify_feature_types
from offab.log.pools import PoolReader, create_pool_reader, to_list_array
from offab.log.request_ids import require_unique_request_ids
from offab.policies.joined_features import JoinedFeatures
from offab.policies.logged_contexts import select_distinct_rows
from offab.policies.retrievers.base import MaterializedPools, write_pool_batches
from offab.policies.score_files import stage_shared_pools
from offab.policies.staging import StagingContext
from offab.runtime.parallel import map_in_threads
from offab.sources.base import Partition
from offab.storage.partitioning import BucketRange
from offab.storage.spill import concat_tables, read_spill, remove_spill, write_spill

_REQUEST_COLUMNS = ("user_id", "request_id", "timestamp", "day")  # taken from the extracted log
_MAX_VALUES_IN_MEMORY = 2**22  # entries x columns


def retrieve_logged_pools(staging: StagingContext, _policy: KeyedPolicy) -> MaterializedPools:
    """Return the pools of the window's requests. The first call in a task materializes them."""
    return staging.shared.memo("log.pool", lambda: _materialize_pools(staging))


def _materialize_pools(staging: StagingContext) -> MaterializedPools:
    """Spill the pools by bucket, then join each range of buckets to its requests and users."""
    spec, log, work_directory = staging.shared.pool_spec, staging.log, staging.work_directory
    reader, partitions = create_pool_reader(spec, log.columns)
    # The pools are shared, so they take no key or fallback from the policy that asked first.
    staging = replace(staging, policy=KeyedPolicy(key=reader.keys))
    prefix = f"models/requests-{uuid4().hex}"
    source = reader.pool.path or f"column '{reader.pool.items}' of the log"
    spills = map_in_threads(
        lambda index: _spill_partition(staging, reader, partitions[index], f"{prefix}.{index}"),
        range(len(partitions)),
    )
    schemas = [schema for spill in spills for schema in spill.schemas]
    if not schemas:
        raise InputError(f"log.pool: {source} holds no pools in the window. Correct log.pool.")
    errors = reader.errors_by_feature
    types = _unify_types(schemas, errors, source)
    joined_features = JoinedFeatures(staging, spec.requested_features, types, errors, prefix)
    spill_files = [file for spill in spills for file in spill.files]
    files: list[str] = []
    integer_ids = {"user_id", "request_id", "item_id"} & {*log.columns}

    def write_batches() -> Iterator[pa.Table]:
        """Write the nested batches to `files`, and yield the codes of their entries."""
        entry_counts = reduce(np.add, (spill.entry_counts for spill in spills))
        for buckets in _split_shards(log.shards, entry_counts.astype(np.int64) * len(types)):
            table = _join_requests(staging, spill_files, buckets, types, bool(reader.pool.items))
            if table is None:
                continue
            table = joined_features.join_user_features(table, buckets)
            files.append(f"{prefix}.ordered.{len(files)}")
            for requests in write_pool_batches(work_directory, files[-1], table):
                yield _encode_entries(requests, reader.keys, integer_ids)

    shared_pools = stage_shared_pools(staging, write_batches())
    remove_spill(work_directory, spill_files)  # often before the system has flushed them to disk
    if not files:
        raise InputError(
            f"log.pool: {source} has a pool for none of the window's requests. It is joined by "
            f"{' and '.join(reader.keys)}, compared as text."
        )
    staging.shared.verify_pool_files()
    columns = [*(name for name in _REQUEST_COLUMNS if name in log.columns), *types]
    return MaterializedPools(
        source=source,
        work_directory=work_directory,
        files=files,
        keys=reader.keys,
        shared_pools=shared_pools,
        pool_feature_names=[name for name in columns if name not in (*reader.keys, "item_id")],
        joined_features=joined_features,
        integer_ids=integer_ids,
        has_typed_items=not reader.has_untyped_files,
        errors_by_feature=errors,
        source_feature_names=reader.feature_names - set(errors),
    )


@dataclass(frozen=True)
class _SpilledPartition:
    files: list[str]
    schemas: set[pa.Schema]
    entry_counts: np.ndarray  # by bucket


def _spill_partition(
    staging: StagingContext, reader: PoolReader, partition: Partition, file_prefix: str
) -> _SpilledPartition:
    schemas, entry_counts = set(), np.zeros(hashing.BUCKET_COUNT, np.int32)

    def iter_bucketed_tables() -> Iterator[tuple[pa.Table, np.ndarray]]:
        for table in reader.read_partition(partition):
            buckets, lists = staging.compute_buckets(table), table.drop_columns(staging.keys)
            if (is_shared := buckets == hashing.SHARED_BUCKET).any():
                raise InputError(
                    f"{partition.name}: several users of the log have one request_id, so it "
                    "doesn't identify a pool. Add a column user_id to the table.\n"
                    f"Example: request_id '{table['request_id'][is_shared.argmax()]}'"
                )
            schemas.add(lists.schema)
            np.add.at(entry_counts, buckets, pc.list_value_length(lists["item_id"]).to_numpy())
            yield lists.append_column("context", pa.array(staging.encode_contexts(table))), buckets

    shards = staging.log.shards
    files = write_spill(staging.work_directory, file_prefix, iter_bucketed_tables(), shards)
    return _SpilledPartition(files, schemas, entry_counts)


def _unify_types(
    schemas: list[pa.Schema], errors_by_feature: dict[str, str], source: str
) -> dict[str, pa.DataType]:
    """Return the common type of item_id and each usable feature. Record errors for the others."""
    types = {}
    for name in dict.fromkeys(name for schema in schemas for name in schema.names):
        variants = [schema.field(name).type for schema in schemas if name in schema.names]
        if len(variants) < len(schemas):
            message = f"{source} has '{name}' for some requests only. Log it for all."
            errors_by_feature.setdefault(name, message)
        elif name not in errors_by_feature:
            try:
                types[name] = unify_feature_types(variants)
            except pa.ArrowException:
                if name == "item_id":
                    types[name] = pa.large_list(pa.string())
                else:
                    errors_by_feature[name] = f"{source} mixes types in '{name}'. Give it one type."
    null_list, float_list = pa.large_list(pa.null()), pa.large_list(pa.float64())
    return {name: float_list if dtype == null_list else dtype for name, dtype in types.items()}


def _split_shards(shards: list[BucketRange], value_counts: np.ndarray) -> Iterator[BucketRange]:
    """Split `shards` into ranges whose pools fit in memory, given each bucket's value count."""
    range_indices = value_counts.cumsum() // _MAX_VALUES_IN_MEMORY
    for start, stop in shards:
        yield from pairwise((start + hashing.find_run_offsets(range_indices[start:stop])).tolist())


def _join_requests(
    staging: StagingContext,
    spill_files: list[str],
    buckets: BucketRange,
    types: dict[str, pa.DataType],
    has_whole_pool_per_row: bool,
) -> pa.Table | None:
    """Return one row for each logged request in `buckets` that has a pool, sorted by bucket."""
    log, work_directory = staging.log, staging.work_directory
    columns = [*(name for name in _REQUEST_COLUMNS if name in log.columns), "_bucket"]
    rows = concat_tables(
        table.select([*columns, "position", "item_id"])
        for table in read_spill(work_directory, log.files, buckets)
    )
    if rows is None:
        return None
    require_unique_request_ids(rows)
    requests = select_distinct_rows([rows.select(columns)], staging.keys)
    contexts = staging.encode_contexts(requests.select(staging.keys))
    schema = pa.schema({"context": pa.int64(), **types})
    pools = concat_tables(
        cast_features(table, schema)
        for table in read_spill(work_directory, spill_files, buckets, contexts)
    )
    if pools is None:
        return None
    request_indices = hashing.search_sorted_exact(pools["context"].to_numpy(), contexts)
    order = np.flatnonzero(request_indices >= 0)
    matches = request_indices[order]
    order = order[np.lexsort((matches, requests["_bucket"].to_numpy()[matches]))]
    run_offsets = hashing.find_run_offsets(request_indices[order])
    table = requests.take(request_indices[order[run_offsets[:-1]]]).drop_columns("_bucket")
    if has_whole_pool_per_row:  # a request's further rows are duplicates of its first
        order, run_offsets = order[run_offsets[:-1]], np.arange(len(run_offsets))
    for name in types:
        lists = take_rows(pools[name], order)
        offsets = lists.offsets.to_numpy()[run_offsets]
        table = table.append_column(name, to_list_array(offsets, lists.values))
    return table


def _encode_entries(requests: pa.Table, keys: list[str], integer_ids: set[str]) -> pa.Table:
    """Return each entry's key and item codes. Remove non-integer columns from `integer_ids`."""
    items = pc.list_flatten(requests["item_id"])
    id_columns = {name: requests[name] for name in integer_ids} | {"item_id": items}
    integer_ids -= {name for name in integer_ids if not hashing.are_integers(id_columns[name])}
    sizes = pc.list_value_length(requests["item_id"]).to_numpy()
    codes = {name: np.repeat(hashing.encode_ids(requests[name]), sizes) for name in keys}
    return pa.table(codes | {"item_id": hashing.encode_ids(items)})
