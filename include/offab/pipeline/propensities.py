"""`offab propensities`: writes the log's rows with each policy's propensity."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offab.config.evaluation import PRODUCTION
from offab.config.policies import LoggedPolicy
from offab.errors import InputError
from offab.kernels import hashing
from offab.log.impressions import Impressions
from offab.pipeline.blocks import BlockReader, read_blocks
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.pipeline.run import Run
from offab.pipeline.stage_policies import load_inputs, require_valid_candidate
from offab.propensity.logging_policy import build_logging_policy
from offab.propensity.logging_spec import LoggingKind
from offab.propensity.traffic import TrafficAllocation, measure_traffic
from offab.runtime.progress import map_with_progress
from offab.runtime.tempdirs import create_temporary_directory
from offab.storage.files import open_atomic
from offab.storage.partitioning import BucketRange
from offab.storage.spill import read_spill

_ID_COLUMNS = ("request_id", "user_id", "item_id")
_LEADING_COLUMNS = ("timestamp", "request_id", "user_id", "position", "item_id")
_ROWS_PER_BATCH = 2**18


def write_propensities(run: Run, output_path: Path) -> dict[str, str]:
    """Write a Parquet file in the log's order.

    Returns:
        The error of each invalid candidate, whose column is null.
    """
    inputs = load_inputs(run)
    errors, policies = inputs.get_staging_errors(), [PRODUCTION, *inputs.candidates]
    columns = _list_log_columns(run, inputs)
    if collisions := sorted(set(policies) & set(columns)):
        raise InputError(
            f"The candidate '{collisions[0]}' has the name of a log column. Rename it."
        )
    integer_columns = set(_ID_COLUMNS) & set(columns)  # until a block shows otherwise
    compute_production_propensities = _select_production_propensities(run, inputs)

    with create_temporary_directory() as directory:

        def write_shard(shard: BucketRange) -> None:
            for reader in read_blocks(inputs, shard):
                rows = reader.block.rows
                integer_columns.difference_update(
                    name
                    for name in _ID_COLUMNS
                    if name in columns and not hashing.are_integers(rows.table[name])
                )
                positions = pa.array(rows.logged_position + inputs.settings.log.first_position)
                arrays = [positions if name == "position" else rows.table[name] for name in columns]
                production = compute_production_propensities(reader)
                arrays.append(pa.array(production.logging))
                arrays += _build_candidate_columns(inputs, reader, production.baseline, errors)
                # The columns are numbered, because DuckDB's names are case-insensitive.
                table = pa.table({f"c{index}": array for index, array in enumerate(arrays)})
                table = table.append_column("row", rows.table["_row"])
                path = Path(directory, f"{rows.get_values('_row')[0]}.parquet")
                pq.write_table(table, path, use_dictionary=False)

        map_with_progress("Working out propensities", write_shard, inputs.log.shards)
        require_valid_candidate(run, errors)
        _merge_files(directory, output_path, columns, policies, integer_columns, set(errors))
    return errors


def _list_log_columns(run: Run, inputs: EvaluationInputs) -> list[str]:
    """A `logged` policy that is named after its column replaces that column."""
    omitted = {"day"} | {
        name
        for name, policy in run.policies.items()
        if isinstance(policy, LoggedPolicy) and policy.column == name
    }
    leading = [name for name in _LEADING_COLUMNS if name in inputs.log.columns]
    return [name for name in dict.fromkeys(leading + inputs.log.columns) if name not in omitted]


class _ProductionPropensities(NamedTuple):
    """Each by row."""

    logging: np.ndarray  # production's column: as declared, or learned if it is unknown
    baseline: np.ndarray  # which a candidate has where it falls back on production


def _select_production_propensities(
    run: Run, inputs: EvaluationInputs
) -> Callable[[BlockReader], _ProductionPropensities]:
    """Return the function that computes them on a block."""
    if inputs.logging.kind is not LoggingKind.UNKNOWN:
        log = inputs.log
        tables = read_spill(inputs.work_directory, log.files, (0, hashing.BUCKET_COUNT))
        traffic = measure_traffic(map(Impressions, tables), inputs.logging, log.position_count)
        return partial(_compute_declared_propensities, traffic)
    from offab.pipeline.fit import fit_models, load_fitted_models  # it imports scikit-learn

    fit_models(run)
    models = load_fitted_models(run)

    def compute_learned_propensities(reader: BlockReader) -> _ProductionPropensities:
        learned = reader.predict_rewards(models)[1].reported_logging_policy.row_propensities
        return _ProductionPropensities(learned, learned)

    return compute_learned_propensities


def _compute_declared_propensities(
    traffic: TrafficAllocation, reader: BlockReader
) -> _ProductionPropensities:
    arms = reader.build_arms()
    declared = arms.compute_declared_propensities()
    baseline = build_logging_policy(arms, traffic).baseline
    if baseline.mixture is None:  # `kind: logged` gives only the baseline's weights
        return _ProductionPropensities(declared, baseline.row_weights * declared)
    return _ProductionPropensities(declared, baseline.mixture.compute_row_propensities())


def _build_candidate_columns(
    inputs: EvaluationInputs,
    reader: BlockReader,
    baseline_propensities: np.ndarray,
    errors: dict[str, str],
) -> list[pa.Array]:
    """Return each candidate's propensities, null on its training days, and add to `errors`."""
    contexts, columns = reader.block.contexts, []
    for name, policy in inputs.candidates.items():
        column = pa.nulls(len(baseline_propensities), pa.float64())
        try:
            if name not in errors:
                candidate = reader.read_candidate(name)
                propensities = candidate.fallback.apply(
                    candidate.compute_row_propensities(),
                    baseline_propensities,
                    contexts.index_by_row,
                )
                is_evaluated = contexts.select_after(policy.last_training_day)
                column = pa.array(propensities, mask=~is_evaluated[contexts.index_by_row])
        except InputError as error:
            errors[name] = str(error)
        columns.append(column)
    return columns


def _merge_files(
    directory: str,
    output_path: Path,
    log_columns: list[str],
    policies: list[str],
    integer_columns: set[str],
    null_columns: set[str],
) -> None:
    """Sort the blocks' files by row number, out of core, into one file with named columns."""
    config: dict[str, Any] = {
        "temp_directory": f"{directory}/sort",
        "memory_limit": "2GB",
        "autoinstall_known_extensions": False,
    }
    with duckdb.connect(config=config) as database, open_atomic(output_path) as file:
        database.execute("SET TimeZone = 'UTC'")
        relation = database.read_parquet(f"{directory}/*.parquet").order("row")
        batches = relation.project("* EXCLUDE row").to_arrow_reader(_ROWS_PER_BATCH)
        schema = pa.schema(
            (name, pa.int64() if name in integer_columns else data_type)
            for name, data_type in zip(log_columns + policies, batches.schema.types, strict=True)
        )
        with pq.ParquetWriter(file, schema, use_dictionary=log_columns) as writer:
            for batch in batches:
                arrays = dict(zip(schema.names, batch.columns, strict=True))
                arrays |= {name: pa.nulls(len(batch), pa.float64()) for name in null_columns}
                writer.write_table(pa.table(arrays).cast(schema))
