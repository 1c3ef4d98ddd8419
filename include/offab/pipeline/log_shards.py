"""Streams the extracted log, for the checks that need all of its shards."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offab.config.policies import MultiPolicyProduction
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.run import Run

if TYPE_CHECKING:
    import pyarrow as pa


def iter_log_shards(run: Run) -> Iterator[pa.Table]:
    """Yield the rows of each shard."""
    from offab.storage.spill import concat_tables, read_spill

    layout = load_log_layout(run)
    for shard in layout.shards:
        yield concat_tables(read_spill(run.work_directory, layout.files, shard))


def get_extracted_arm_column(run: Run) -> str | None:
    """Return the column that names the policy of each extracted row, if there are several."""
    production = run.plan.settings.production
    return production.column if isinstance(production, MultiPolicyProduction) else None
