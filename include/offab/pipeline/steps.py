"""`STEPS`, the one table of a run's steps. The DAG makes a task of each, and the others call them.

A step keeps all its state in the run's artifacts, so it is safe to retry. Each imports its
implementation when it is called, so that a task loads only the libraries that it uses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate

from offab.config.policies import ProcessSettings
from offab.pipeline import artifacts
from offab.pipeline.failures import report_input_errors
from offab.pipeline.input_files import InputKind
from offab.pipeline.run import ALL_WORK, Run, TaskShare
from offab.results import RunResult
from offab.runtime.imports import import_modules
from offab.sources.snapshots import pin_snapshots


@dataclass(frozen=True)
class Step:
    """One step of the pipeline, as a parallel part and a serial part. Either may be absent.

    Attributes:
        task_id: The id of its Airflow task.
        process_share: Does one task's share of the work. Shares may run on different workers.
        finalize: Runs once for the batch, after every share has finished.
    """

    task_id: str
    process_share: Callable[[Run, TaskShare], None] | None = None
    finalize: Callable[[Run], RunResult | None] | None = None

    def execute(self, run: Run) -> None:
        """Do the whole step in this process."""
        if self.process_share:
            self.process_share(run, ALL_WORK)
        if self.finalize:
            self.finalize(run)


def _decorate_step[**P, T](
    function: Callable[Concatenate[Run, P], T],
) -> Callable[Concatenate[Run, P], T]:
    """Make a step read tables at the plan's snapshots, and store its InputError as a failure."""

    @wraps(function)
    def call_step(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        with pin_snapshots(run.plan.snapshots):
            return function(run, *args, **kwargs)

    return report_input_errors(call_step)


@_decorate_step
def extract_logs(run: Run, share: TaskShare = ALL_WORK) -> None:
    """Write the window's rows in canonical form, bucketed by user, unless they are cached."""
    if not run.is_log_checked:
        import_modules("offab.pipeline.extract")
        from offab.pipeline.extract import extract_partitions

        extract_partitions(run, share)


@_decorate_step
def check_shards(run: Run, share: TaskShare = ALL_WORK) -> None:
    """Run the quality suite on each shard, and store its findings."""
    if not run.is_log_checked:
        import_modules("great_expectations")
        from offab.pipeline.check import check_shard_groups

        check_shard_groups(run, share)


@_decorate_step
def require_quality(run: Run) -> None:
    """Merge the shards' findings, and raise QualityError if a check fails."""
    from offab.pipeline.check import require_passed_checks

    require_passed_checks(run)


@_decorate_step
def load_models(run: Run, share: TaskShare = ALL_WORK) -> None:
    """Read or run each policy and side table, and stage it by shard."""
    from offab.pipeline.check import require_passed_checks
    from offab.pipeline.stage_policies import stage_policies

    require_passed_checks(run)
    stage_policies(run, share)


@_decorate_step
def check_joins(run: Run) -> None:
    """Raise InputError if a side table matches the log and the staged pools poorly."""
    from offab.pipeline.side_table_joins import require_matched_side_tables

    require_matched_side_tables(run)


@_decorate_step
def fit_reward_model(run: Run) -> None:
    """Fit the reward models and the examination model on a sample of the log."""
    import_modules("offab.pipeline.fit")
    from offab.pipeline.fit import fit_models

    fit_models(run)
    run.require_inputs_unchanged(InputKind.ITEM_TABLE, InputKind.REWARD_ESTIMATOR)


@_decorate_step
def simulate_propensities(run: Run, share: TaskShare = ALL_WORK) -> None:
    """Compute each policy's propensities on each shard, and reduce them to statistics."""
    import_modules("offab.pipeline.accumulate")
    from offab.pipeline.accumulate import accumulate_shards

    accumulate_shards(run, share)


@_decorate_step
def accumulate_unpooled(run: Run, share: TaskShare = ALL_WORK) -> None:
    """If the test of pooling fails, accumulate the shards again with weights by position."""
    if share.count > 1:  # a single task does it in `compute_estimators`, and tests only once
        from offab.pipeline.estimate import accumulate_unpooled_share

        accumulate_unpooled_share(run, share)


@_decorate_step
def compute_estimators(run: Run) -> None:
    """Merge the shards' statistics into estimates and verdicts, and analyze the online tests."""
    from offab.pipeline import estimate

    estimate.estimate_run(run)
    run.require_inputs_unchanged(InputKind.ITEM_TABLE)  # the online analysis reads them again


@_decorate_step
def gate_candidates(run: Run) -> RunResult:
    """Apply the verdicts to the queue, store the result and its report, and close the run."""
    from offab.pipeline.publish import publish_run

    return publish_run(run)


STEPS = (
    EXTRACT_LOGS := Step("extract_logs", process_share=extract_logs),
    CHECK_QUALITY := Step("check_quality", process_share=check_shards, finalize=require_quality),
    LOAD_MODELS := Step("load_models", process_share=load_models, finalize=check_joins),
    FIT_REWARD_MODEL := Step("fit_reward_model", finalize=fit_reward_model),
    Step("simulate_propensities", process_share=simulate_propensities),
    COMPUTE_ESTIMATORS := Step(
        "compute_estimators", process_share=accumulate_unpooled, finalize=compute_estimators
    ),
    GATE_CANDIDATES := Step("gate_candidates", finalize=gate_candidates),
)


def execute_steps(run: Run, first_step: Step, last_step: Step) -> None:
    """Execute `STEPS` from `first_step` to `last_step` inclusive, in this process."""
    for step in STEPS[STEPS.index(first_step) : STEPS.index(last_step) + 1]:
        step.execute(run)


def prepare_run(run: Run) -> None:
    """Execute the steps that leave the log checked and the policies staged."""
    execute_steps(run, EXTRACT_LOGS, LOAD_MODELS)


def estimate_run(run: Run) -> RunResult:
    """Execute the steps from a prepared run to its verdicts, and return the unpublished result."""
    execute_steps(run, FIT_REWARD_MODEL, COMPUTE_ESTIMATORS)
    return run.load(artifacts.UNPUBLISHED_RESULT)


def run_pipeline(run: Run) -> RunResult:
    """Execute every step, reusing the artifacts that exist, and return the published result."""
    if not run.is_published:  # publishing removes the earlier steps' artifacts
        execute_steps(run, EXTRACT_LOGS, COMPUTE_ESTIMATORS)
    return gate_candidates(run)


@_decorate_step
def load_models_during_checks(run: Run, wait_for_checks: Callable[[], bool]) -> None:
    """Do `load_models` while another process does `check_shards`. A failed check cancels it.

    Args:
        wait_for_checks: Blocks until that process ends, and returns whether it checked every shard.
    """
    from offab.pipeline.check import require_passed_checks
    from offab.pipeline.stage_policies import stage_policies

    def finish_checks() -> None:
        if not wait_for_checks():
            check_shards(run)
        require_passed_checks(run)

    if any(isinstance(policy, ProcessSettings) for policy in run.policies.values()):
        finish_checks()  # users' code never receives a log that fails its checks
    stage_policies(run, ALL_WORK, concurrent_task=finish_checks)
