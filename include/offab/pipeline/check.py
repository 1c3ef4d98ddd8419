"""The check_quality step: checks each group of shards, and then the log as a whole.

Numeric libraries and Great Expectations are imported only where rows are read.
"""

from functools import partial
from itertools import batched

from pydantic import RootModel

from offab.log.match_counts import LossCluster
from offab.pipeline import artifacts
from offab.pipeline.artifacts import PassedChecks
from offab.pipeline.failures import QualityError
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.log_shards import get_extracted_arm_column, iter_log_shards
from offab.pipeline.response_joins import load_response_joins
from offab.pipeline.run import Run, TaskShare
from offab.quality.findings import Findings
from offab.quality.responses import list_response_joins
from offab.quality.verdict import evaluate_findings
from offab.results import QualityCheck
from offab.runtime.progress import map_with_progress
from offab.storage.cache import LogCache
from offab.storage.partitioning import BucketRange, LogLayout

_SHARDS_PER_GROUP = 2  # each call of the suite has a fixed cost


def check_shard_groups(run: Run, share: TaskShare) -> None:
    """Store the findings of each group of shards in `share`, unless they exist already."""
    from offab.storage.spill import concat_tables, read_spill

    layout = load_log_layout(run)
    groups = _group_shards(layout)

    def compute_findings(index: int) -> Findings:
        from offab.quality.shard import check_rows

        table = concat_tables(read_spill(run.work_directory, layout.files, groups[index]))
        assert table is not None
        return check_rows(run.log_spec, table.drop_columns(["_row", "_unit", "_bucket"]))

    def check_group(index: int) -> None:
        run.compute_if_absent(artifacts.QUALITY_FINDINGS[index], lambda: compute_findings(index))

    map_with_progress("Checking its quality", check_group, share.select(range(len(groups))))


def require_passed_checks(run: Run) -> list[QualityCheck]:
    """Return the checks of the whole log, or raise QualityError if one failed."""
    return run.load_or_compute(artifacts.PASSED_CHECKS, lambda: _check_log(run)).checks


def _check_log(run: Run) -> PassedChecks:
    group_count = len(_group_shards(load_log_layout(run)))
    findings = sum(
        (run.load(artifacts.QUALITY_FINDINGS[index]) for index in range(group_count)),
        Findings(),
    )
    findings.match_counts = {
        metric: attribution.match_counts for metric, attribution in load_response_joins(run).items()
    }
    if findings.row_count:
        findings.loss_clusters = {
            metric: _find_loss_clusters(run, metric, findings)
            for metric in findings.responses_by_day
        }
    custom_checks = []
    if run.plan.settings.log.expectations and findings.row_count:
        from offab.quality.custom_suite import run_custom_suite

        custom_checks = run_custom_suite(run.log_spec, run.plan.partitions)
    checks, failure = evaluate_findings(run.log_spec, findings, custom_checks)
    if failure:
        raise QualityError(failure, checks)
    keys = RootModel[list[str | None]](run.plan.partition_keys)
    run.compute_if_absent(artifacts.PARTITION_KEYS, lambda: keys)
    files_digest = LogCache(run.project).compute_files_digest(run.plan.cache_entry)
    joins = list_response_joins(run.log_spec, findings)
    return PassedChecks(checks=checks, response_joins=joins, files_digest=files_digest)


def _find_loss_clusters(run: Run, metric: str, findings: Findings) -> list[LossCluster]:
    from offab.log.unmatched_events import UnmatchedEvents
    from offab.quality.loss_clusters import find_loss_clusters

    settings, read_shards = run.plan.settings, partial(iter_log_shards, run)
    if attribution := load_response_joins(run).get(metric):
        unmatched = attribution.unmatched_events
    elif findings.unmatched_chosen.get(metric):
        unmatched = UnmatchedEvents.from_chosen(read_shards(), metric)
    else:
        return []
    return find_loss_clusters(
        read_shards, metric, unmatched, get_extracted_arm_column(run), settings.log.max_unmatched
    )


def _group_shards(layout: LogLayout) -> list[BucketRange]:
    groups = batched(layout.shards, _SHARDS_PER_GROUP, strict=False)
    return [(group[0][0], group[-1][1]) for group in groups]
