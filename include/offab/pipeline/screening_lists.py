"""Writes each arm's lists as a table, for serving that reads precomputed lists.

The policies are staged on a stand-in log with one request for each user whom their files know,
since the real log lacks the users who haven't come lately.
"""

import datetime as dt
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offab.config.batch import Batch
from offab.config.log import LogSettings
from offab.config.metrics import Metric
from offab.config.online import OnlineSettings
from offab.config.policies import KeyedPolicy, Policy, UnknownPolicy
from offab.config.policies.retrieval import EmbeddingSettings, is_numpy_file
from offab.config.project import EstimatorSettings, Project, StoreSettings
from offab.errors import InputError
from offab.kernels import hashing
from offab.log.reader import read_log
from offab.pipeline.block_splitting import read_block_contexts
from offab.pipeline.extract import extract_partitions
from offab.pipeline.log_spec import build_log_spec
from offab.pipeline.online_claims import build_screening_spec
from offab.pipeline.planning import find_last_logged_day, plan_run
from offab.pipeline.run import ALL_WORK
from offab.pipeline.screening_policies import BlockPolicies
from offab.pipeline.stage_policies import load_inputs, stage_policies
from offab.policies.distributions import ScoreDistribution
from offab.policies.retrievers.matrices import read_ids, read_matrix
from offab.propensity.policy import PolicyPropensities
from offab.results.screening import ScreeningTest
from offab.runtime.tempdirs import create_temporary_directory
from offab.sources.tables import read_table
from offab.storage.files import open_atomic

_SCHEMA_NAMES = ("arm", "user_id", "position", "item_id")


def write_lists(project: Project, test: ScreeningTest, path: Path, *, all_users: bool) -> int:
    """Write a Parquet file of `arm`, `user_id`, `position` and `item_id`, and return its row count.

    Each arm has the users whom `test.assign_arm` gives it, or with `all_users` every user.
    """
    if path.suffix != ".parquet":
        raise InputError(f"The lists are written as Parquet, so {path} must end in .parquet.")
    spec = build_screening_spec(project, test)
    dropped_arms = test.progress.arms_to_drop if test.progress else []
    policies = {arm: policy for arm, policy in spec.policies.items() if arm not in dropped_arms}
    for arm in spec.errors.keys() - dropped_arms:
        raise InputError(f"The arm {arm} has no lists, because {spec.errors[arm]}.")
    if test.state != "running" or not policies:
        raise InputError(f"Screening test {test.number} has no arm left to serve.")
    for arm, policy in policies.items():
        if not isinstance(policy, KeyedPolicy) or set(policy.key) - {"user_id", "day"}:
            raise InputError(
                f"The lists of the arm {arm} depend on more than user_id, so they can't be "
                "precomputed. Serve the candidates as they are declared."
            )
    day = max(test.first_day, find_last_logged_day(project) + dt.timedelta(days=1))
    users, items, position_count = _collect_ids(project, list(policies.values()), day)
    arms = pa.array([test.assign_arm(user) for user in users.to_pylist()], pa.string())
    if not all_users:
        users, arms = users.filter(arms.is_valid()), arms.drop_null()
    if not len(users):
        raise InputError(f"No known user is in an arm of screening test {test.number}.")
    user_ids, item_ids, row_count = _IdDecoder(users), _IdDecoder(items), 0
    types = pa.string(), user_ids.type, pa.int64(), item_ids.type
    schema = pa.schema(zip(_SCHEMA_NAMES, types, strict=True))
    with (
        create_temporary_directory() as directory,
        open_atomic(path) as file,
        pq.ParquetWriter(file, schema) as writer,
    ):
        stand_in = _write_stand_in(project, Path(directory), users, day, position_count)
        for arm, user_codes, positions, item_codes in _iter_lists(stand_in, policies, day):
            columns = pa.repeat(arm, len(positions)), user_ids.decode(user_codes), positions
            table = pa.table([*columns, item_ids.decode(item_codes)], schema=schema)
            if not all_users:
                arm_users = users.filter(pc.equal(arms, arm)).cast(user_ids.type)
                table = table.filter(pc.is_in(table["user_id"], arm_users))
            writer.write_table(table)
            row_count += len(table)
    return row_count


class _IdDecoder:
    """Maps codes back to the text `ids`. If all are integers, every code stands for itself."""

    def __init__(self, ids: pa.Array) -> None:
        self.type = pa.int64() if hashing.are_integers(pa.chunked_array([ids])) else pa.string()
        codes = hashing.encode_ids(ids)
        self._codes, self._ids = np.sort(codes), ids.take(np.argsort(codes))

    def decode(self, codes: np.ndarray) -> pa.Array:
        if self.type == pa.int64():
            return pa.array(codes)
        if ((indices := hashing.search_sorted_exact(codes, self._codes)) < 0).any():
            raise InputError(
                "A contender shows an item whose id is in neither its tables nor the log. List "
                "every item in reward_model.item_features."
            )
        return self._ids.take(indices)


def _collect_ids(
    project: Project, policies: list[Policy], day: dt.date
) -> tuple[pa.Array, pa.Array, int]:
    """Return the distinct users and items of the log and the tables, and the log's list length."""
    ids: dict[str, list[pa.Array]] = {"user_id": [], "item_id": []}
    spec, position_count = build_log_spec(project, find_last_logged_day(project)), 1
    spec = replace(spec, label_columns=[], propensity_columns=[])
    for partition in spec.list_partitions(spec.settings, spec.window):
        for rows in read_log(spec, partition):
            position_count = max(position_count, pc.max(rows["position"]).as_py() or 0)
            for column, chunks in ids.items():
                chunks.append(pc.unique(rows[column]).cast(pa.string()))
    features = project.settings.reward_model
    tables = {"user_id": features.user_features, "item_id": features.item_features}
    sources = [source for policy in policies for source in (policy, *policy.retrieval_sources)]
    for column, chunks in ids.items():
        columns = [read_ids(path, column, project.root, {})] if (path := tables[column]) else []
        for source in sources:
            columns += _iter_source_ids(source, column, project.root, day)
        chunks += [pc.unique(values).cast(pa.string()) for values in columns]
    users, items = (pc.unique(pa.chunked_array(chunks, pa.string())) for chunks in ids.values())
    placeholders = [getattr(source, "fallback", None) for source in sources]
    placeholders += [None, *project.settings.log.anonymous_users]
    is_placeholder = pc.is_in(users, pa.array(placeholders, pa.string()))
    return users.filter(pc.invert(is_placeholder)), items.drop_null(), position_count


def _iter_source_ids(source: object, column: str, root: Path, day: dt.date) -> Iterator[pa.Array]:
    """Yield the values of `column` in a policy's own table, or in a retrieval source's."""
    rename = getattr(source, "columns", None)  # only the settings of tables have it
    if rename is None or (column == "user_id" and column not in getattr(source, "key", ())):
        return
    path, ids_path = getattr(source, "path", ""), None
    if isinstance(source, EmbeddingSettings):
        is_user = column == "user_id"
        path, ids_path = (
            (source.users, source.user_ids) if is_user else (source.items, source.item_ids)
        )
    if is_numpy_file(path):
        tables = read_matrix(path, ids_path, column, root, rename)
    else:
        explode = column if column == "item_id" else None
        tables = read_table(path, root, {column: "id"}, rename=rename, days=[day], explode=explode)
    yield from (pc.unique(table[column]) for table in tables)


def _write_stand_in(
    project: Project, directory: Path, users: pa.Array, day: dt.date, position_count: int
) -> Project:
    """Return `project` with a log in `directory` that has one row for each of `users`."""
    settings, count = project.settings, len(users)
    noon = dt.datetime.combine(day, dt.time(12), dt.UTC)
    columns = {
        "timestamp": pa.repeat(noon, count),
        "request_id": np.arange(count),
        "user_id": users,
        "position": np.full(count, position_count),
        "item_id": np.zeros(count, np.int64),
        "click": np.zeros(count),
    }
    pq.write_table(pa.table(columns), directory / "log.parquet")
    changes = {
        "log": LogSettings.model_validate(
            {"path": str(directory / "log.parquet"), "window_days": 1}
        ),
        "metrics": {"click": Metric(role="goal")},
        "production": UnknownPolicy(kind="unknown"),
        "unavailable": None,  # serving filters the lists, as it does production's
        "estimators": EstimatorSettings(),
        "reward_model": settings.reward_model.model_copy(update={"features": []}),
        "segments": [],
        "online": OnlineSettings(),
        "store": StoreSettings(url=str(directory)),
    }
    return Project(project.root, settings.model_copy(update=changes))


def _iter_lists(
    stand_in: Project, policies: dict[str, Policy], day: dt.date
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield an arm with the user's code, the position from 1 and the item's code of each entry."""
    batch, store = Batch.model_construct(candidates=policies), stand_in.settings.store
    run = plan_run(stand_in, "lists", day, dry_run=True, candidates=batch, store=store)
    extract_partitions(run, ALL_WORK)
    stage_policies(run, ALL_WORK)
    inputs = load_inputs(run)
    for arm, error in inputs.get_staging_errors().items():
        raise InputError(f"{arm}: {error}")
    for shard in inputs.log.shards:
        for contexts in read_block_contexts(inputs, shard):
            reader, users = BlockPolicies(inputs, contexts), contexts.rows.get_codes("user_id")
            for arm in policies:
                policy = reader.read_policy(arm)
                assert policy
                entries = _select_entries(arm, policy, hashing.hash_values(users))
                rows, positions = np.nonzero(entries >= 0)
                items = policy.policy.distribution.pools.items[entries[rows, positions]]
                yield arm, users[rows], positions + 1, items


def _select_entries(arm: str, policy: PolicyPropensities, seeds: np.ndarray) -> np.ndarray:
    """Return the pool entry at each row's positions, or -1. Ties are broken at random."""
    block, distribution = policy.policy.block, policy.policy.distribution
    pool_indices = policy.policy.pool_indices[block.contexts.index_by_row]
    if isinstance(distribution, ScoreDistribution) and distribution.is_top_k:
        return distribution.sample_slates(pool_indices, seeds)
    if policy.is_random:
        raise InputError(
            f"The arm {arm} draws a new list for each request, so its lists can't be precomputed. "
            "Serve the candidates as they are declared."
        )
    pools = distribution.pools
    by_pool = np.full((len(pools.offsets), block.position_count), -1)  # the last is for index -1
    entries, positions = np.nonzero(policy.marginals[: len(pools.items)])
    by_pool[pools.entry_pool_indices[entries], positions] = entries
    return by_pool[pool_indices]
