"""Scores pools with a trained ranker in a worker process: `kind: model`."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa

from offab.config.policies import ModelPolicy
from offab.errors import InputError
from offab.kernels.hashing import SHARED_BUCKET, find_run_offsets
from offab.log.impressions import compute_table_buckets
from offab.policies.model_files import fetch_model
from offab.policies.offab_worker.arrays import unpack_array
from offab.policies.process import Worker, WorkerManager, pack_table
from offab.policies.retrievers.base import MaterializedPools, PoolBatch
from offab.policies.score_cache import ScoreCache, open_score_cache
from offab.policies.score_files import open_score_writer
from offab.policies.scorers.model_inputs import select_features, select_stored_features
from offab.policies.staged import StagedTable
from offab.policies.staging import StagingContext
from offab.policies.validation import are_valid_scores, validate_scores
from offab.runtime.parallel import iter_in_threads
from offab.sources.files import File
from offab.sources.patterns import has_date_placeholder
from offab.sources.tables import list_table_files
from offab.storage.files import compute_digest
from offab.storage.partitioning import BUCKET_COUNT, BucketRange, LogLayout
from offab.version import __version__

_WORKER_OPTIONS = {"features", "types", "categories", "missing", "output", "iterations"}
_SAMPLE_ROWS = 2_000  # that a model may inspect to resolve its features' types
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _LoadedModel:
    worker: Worker
    path: str
    kinds: dict[str, str | None]  # of the columns that it takes
    digest: str | None  # of all that a score depends on besides the features; None if unknown

    def predict(self, features: pa.Table) -> np.ndarray:
        return unpack_array(self.worker.call("predict", path=self.path, table=pack_table(features)))


def stage_model_scores(
    staging: StagingContext, policy: ModelPolicy, pools: MaterializedPools
) -> StagedTable:
    """Stage the model's prediction for each entry of `pools`, reusing those of its last run."""
    with ExitStack() as stack:
        paths = _resolve_model_paths(policy, staging.root, staging.log.days, stack)
        workers, score_store = staging.shared.workers, staging.shared.score_store
        lease = stack.enter_context(workers.lease_worker(staging.root, policy, policy.path))
        worker, first_batch = lease.worker, next(pools.iter_batches())
        models = {
            path: _load_model(worker, path, policy, pools, first_batch) for path in paths.values()
        }
        modules = worker.call("list_project_modules")
        lease.is_reusable = all(model.digest for model in models.values())
        writer = stack.enter_context(open_score_writer(staging.work_directory, pools.shared_pools))
        cache = None
        if score_store:
            cache_name = _compute_cache_name(policy, pools)
            cache = stack.enter_context(open_score_cache(score_store, cache_name))
        used_paths: dict[str, None] = {}
        entry_count = 0

        def prepare_batch(
            batch: PoolBatch,
        ) -> tuple[PoolBatch, list[tuple[str, np.ndarray | slice, pa.Table]]]:
            return batch, [
                (path, mask, _select_inputs(models[path], pools, batch, mask))
                for path, mask in _assign_models(policy, paths, batch)
            ]

        # A thread joins the next batch's features while the worker predicts.
        for batch, inputs in iter_in_threads(prepare_batch, pools.iter_batches(), max_threads=1):
            scores = np.empty(len(batch.entry_rows))
            for path, mask, features in inputs:
                scores[mask] = _predict(models[path], features, batch, mask, cache, staging.log)
                used_paths[path] = None
            if not are_valid_scores(scores, policy.sampling):
                entries = batch.select_entries([*pools.keys, "item_id"])
                validate_scores(policy.path, entries, scores, policy.sampling, "its prediction")
            writer.write(scores)
            entry_count += len(scores)
        for path in used_paths:
            worker.call("validate_pool", path=path)
        reused_count = cache.reused_count if cache else 0
        _logger.info("%s: reused %d of %d scores.", policy.path, reused_count, entry_count)
        return writer.finish().model_copy(update={"modules": modules})


def resolve_registry_uri(policy: ModelPolicy, root: Path, workers: WorkerManager) -> str:
    """Return the URI of the version that MLflow's alias or stage now names."""
    with workers.start_worker(root, policy, policy.path) as worker:
        return worker.call("resolve_registry_uri", uri=policy.path)


def list_model_modules(policy: ModelPolicy, root: Path, workers: WorkerManager) -> list[str]:
    """Load the model, and return the project's modules that this imports, as staging does."""
    with ExitStack() as stack:
        [path] = _resolve_model_paths(policy, root, None, stack).values()
        worker = stack.enter_context(workers.start_worker(root, policy, policy.path))
        worker.call("load_model", path=path, options=policy.model_dump(include={"features"}))
        return worker.call("list_project_modules")


def list_model_features(
    staging: StagingContext, policy: ModelPolicy, columns: list[str]
) -> list[str]:
    """Load the model of each day, and return the features that any of them takes of `columns`."""
    with ExitStack() as stack:
        paths = _resolve_model_paths(policy, staging.root, staging.log.days, stack).values()
        workers = staging.shared.workers
        lease = stack.enter_context(workers.lease_worker(staging.root, policy, policy.path))
        call = lease.worker.call
        options = policy.model_dump(include=_WORKER_OPTIONS) | {"pool_columns": columns}
        features = [call("load_model", path=path, options=options) for path in paths]
        lease.is_reusable = all(call("describe_dependencies", path=path) for path in paths)
        return list(dict.fromkeys(name for names in features for name in names))


def _load_model(
    worker: Worker, path: str, policy: ModelPolicy, pools: MaterializedPools, batch: PoolBatch
) -> _LoadedModel:
    """Load the model at `path`, and resolve its features' types on the first rows of `batch`."""
    options = policy.model_dump(include=_WORKER_OPTIONS) | {"pool_columns": pools.column_names}
    features = worker.call("load_model", path=path, options=options)
    pools.require_columns(features, policy.path)
    sample = select_stored_features(batch, features).slice(0, _SAMPLE_ROWS)
    kinds = worker.call("resolve_types", path=path, sample=pack_table(sample))
    dependencies = worker.call("describe_dependencies", path=path)
    digest = dependencies and compute_digest(__version__, pa.__version__, dependencies)
    return _LoadedModel(worker, path, kinds, digest)


def _select_inputs(
    model: _LoadedModel, pools: MaterializedPools, batch: PoolBatch, mask: np.ndarray | slice
) -> pa.Table:
    """Return the model's features of the entries in `mask`."""
    if pools.has_typed_items and model.kinds.get("item_id") is None:  # keep the stored type
        batch = replace(batch, integer_ids=pools.integer_ids - {"item_id"})
    entries = select_features(batch, model.kinds, model.worker.source)
    return entries if isinstance(mask, slice) or mask.all() else entries.filter(mask)


def _predict(
    model: _LoadedModel,
    features: pa.Table,
    batch: PoolBatch,
    mask: np.ndarray | slice,
    cache: ScoreCache | None,
    log: LogLayout,
) -> np.ndarray:
    """Return the scores of `features`, which are those of the whole pools that `mask` selects."""
    if not (cache and model.digest):
        return model.predict(features)
    offsets, buckets = find_run_offsets(batch.entry_rows[mask]), _compute_bucket_range(batch, log)
    return cache.compute_scores(model.digest, model.predict, features, offsets, buckets)


def _compute_cache_name(policy: ModelPolicy, pools: MaterializedPools) -> str:
    """Return a name that is stable across runs. It locates scores, and doesn't validate them."""
    declaration = policy.model_dump_json(include={"path", "interpreter", *_WORKER_OPTIONS})
    return compute_digest(declaration, pools.source, pools.keys)


def _compute_bucket_range(batch: PoolBatch, log: LogLayout) -> BucketRange:
    """Return the range of the contexts' buckets, or all buckets if they have none of their own."""
    if log.unit_column in batch.table.column_names:
        buckets = compute_table_buckets(batch.table, log)
        if len(buckets := buckets[buckets != SHARED_BUCKET]):
            return int(buckets.min()), int(buckets.max()) + 1
    return 0, BUCKET_COUNT


def _assign_models(
    policy: ModelPolicy, paths: dict[date, str], batch: PoolBatch
) -> list[tuple[str, np.ndarray | slice]]:
    """Return each model's path and a mask of its entries: those from its day to the next one's."""
    if not has_date_placeholder(policy.path):
        return [(paths[date.min], slice(None))]
    days = batch.select_entries(["day"])["day"].to_numpy()
    model_indices = np.searchsorted(np.array(list(paths), "datetime64[D]"), days, "right") - 1
    if model_indices.min() < 0:
        raise InputError(f"{policy.path} has no model for {days.min()} or an earlier day. Add one.")
    return [
        (path, model_indices == index)
        for index, path in enumerate(paths.values())
        if index in model_indices
    ]


def _resolve_model_paths(
    policy: ModelPolicy, root: Path, days: list[date] | None, stack: ExitStack
) -> dict[date, str]:
    """Return the path from which the worker loads each model, by first day in ascending order."""
    if not policy.files:  # an MLflow URI
        return {date.min: policy.path}
    is_daily = has_date_placeholder(policy.path)
    if is_daily and not days:
        raise InputError(f"{policy.path} changes by day, but the log has no timestamp. Add one.")
    files_by_day: dict[date, list[File]] = {}
    for file in list_table_files(policy.path, root, days):
        files_by_day.setdefault(file.day if file.day and is_daily else date.min, []).append(file)
    return {
        day: fetch_model(policy.path, files_by_day[day], root, stack)
        for day in sorted(files_by_day)
    }
