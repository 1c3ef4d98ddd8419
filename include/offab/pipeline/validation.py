"""`offab check`: finds the errors that would stop a run or fail a candidate, without estimating."""

from offab.errors import InputError
from offab.pipeline.blocks import read_blocks
from offab.pipeline.input_files import collect_item_tables
from offab.pipeline.metric_definitions import read_item_table
from offab.pipeline.run import Run
from offab.pipeline.stage_policies import load_inputs
from offab.runtime.progress import map_with_progress
from offab.storage.partitioning import BucketRange


def validate_item_tables(run: Run) -> None:
    """Read the item tables, which are the only data that `prepare_run` leaves unread."""
    for table in collect_item_tables(run.plan.settings).values():
        read_item_table(table, run.plan.root)


def find_invalid_candidates(run: Run) -> dict[str, str]:
    """Join every policy to every shard, and return the first error of each invalid candidate.

    Raises InputError if production is inconsistent with the log.
    """
    inputs = load_inputs(run)
    errors = inputs.get_staging_errors()

    def join_shard(shard: BucketRange) -> None:
        for reader in read_blocks(inputs, shard):
            reader.build_arms().compute_declared_propensities()
            for name in inputs.valid_candidates:
                try:
                    reader.validate_candidate(name)
                except InputError as error:
                    errors.setdefault(name, str(error))

    map_with_progress("Joining the models to the log", join_shard, inputs.log.shards)
    return errors
