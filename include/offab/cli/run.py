"""The commands that work on a batch: `run`, `propensities`, `check` and `explore`."""

import json
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from offab.cli.options import AsJson, BatchName, LastDay, ProjectDirectory
from offab.errors import InputError

if TYPE_CHECKING:
    from offab.results import RunResult

app = typer.Typer()

_REQUIREMENT_UNMET_STATUS = 3


@app.command("run")
def run_batches(
    project_directory: ProjectDirectory,
    batch: Annotated[
        str | None,
        typer.Option(
            help="The NAME of batches/NAME.yaml, or a .yaml file. Default: every active batch."
        ),
    ] = None,
    date: LastDay = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Leave the queue unchanged.")] = False,
    require: Annotated[
        Literal["promote", "review"] | None,
        typer.Option(help="Exit with status 3 unless a candidate gets this verdict or a better."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate batches of candidates on the log, and queue the best."""
    from offab.cli.quality_process import start_quality_process

    results, error_messages = [], []
    with start_quality_process() as prepare_concurrently:
        # Imported here, so that the child process has already started.
        from offab.cli.progress import show_progress_bars
        from offab.config.project import Project
        from offab.orchestration.batch_selection import require_active_batches, resolve_batch
        from offab.pipeline import plan_run, run_pipeline
        from offab.pipeline.planning import make_header

        project = Project.load(project_directory)
        # The batches share one day and one run id.
        header = make_header(project, "", date and date.date(), dry_run=dry_run, run_id=None)
        for reference in require_active_batches(project) if batch is None else [batch]:
            try:
                name, candidates = resolve_batch(project, reference, Path())
                run = plan_run(
                    project,
                    name,
                    header.date,
                    dry_run=dry_run,
                    run_id=header.run_id,
                    candidates=candidates,
                )
                try:
                    with show_progress_bars():
                        prepare_concurrently(run)
                        results.append(run_pipeline(run))
                finally:
                    run.close()  # a command's run is never retried
                    prepare_concurrently = lambda run: None  # noqa: E731 - the child takes one run
            except InputError as error:
                if batch is not None:
                    raise
                error_messages.append(f"Batch {reference}: {error}")
    _print_results(results, as_json=as_json, as_array=batch is None)
    if error_messages:
        raise InputError("\n".join(error_messages))
    if require and not any(result.has_verdict(require) for result in results):
        print(f"No candidate reached the verdict `{require}`.", file=sys.stderr)
        raise typer.Exit(_REQUIREMENT_UNMET_STATUS)


def _print_results(results: list[RunResult], *, as_json: bool, as_array: bool) -> None:
    if as_json:
        documents = ",".join(result.model_dump_json() for result in results)
        print(f"[{documents}]" if as_array else documents)
        return
    from rich.console import Console

    from offab.report.terminal import print_results

    for index, result in enumerate(results):
        if index:
            print()
        print_results(result, Console())


@app.command("propensities")
def export_propensities(
    project_directory: ProjectDirectory,
    batch: BatchName,
    output_path: Annotated[
        Path, typer.Option("--out", dir_okay=False, help="The Parquet file to write.")
    ],
    date: LastDay = None,
) -> None:
    """Write the log's rows with each policy's probability of showing them."""
    from offab.cli.progress import show_progress_bars
    from offab.config.project import Project
    from offab.pipeline.input_files import find_input_with_file
    from offab.pipeline.propensities import write_propensities
    from offab.pipeline.scratch import prepare_scratch_run

    if output_path.suffix != ".parquet":
        raise InputError(
            f"--out is written as Parquet, so end its name with .parquet: {output_path}"
        )
    project = Project.load(project_directory)
    if output_path.exists() and (run_input := find_input_with_file(project, output_path)):
        raise InputError(
            f"--out would replace {output_path}, an input of the project ({run_input.label}). "
            "Name a new file."
        )
    with show_progress_bars(), prepare_scratch_run(project, batch, date and date.date()) as run:
        errors = write_propensities(run, output_path)
    for name, error in errors.items():
        print(f"Column {name} is empty: {error}", file=sys.stderr)
    print(f"Wrote {output_path}")


@app.command("check")
def check_project(
    project_directory: ProjectDirectory,
    batch: Annotated[str | None, typer.Option(help="One batch. Default: all.")] = None,
    date: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="The window's last day. Default: the log's last."),
    ] = None,
) -> None:
    """Validate the configuration, the log and the models. Estimates and stores nothing."""
    from offab.cli.progress import show_progress_bars
    from offab.config.batch import find_batch_files, load_batch
    from offab.config.project import Project
    from offab.pipeline.check import require_passed_checks
    from offab.pipeline.planning import find_last_logged_day
    from offab.pipeline.scratch import prepare_run_in_directory
    from offab.pipeline.validation import find_invalid_candidates, validate_item_tables
    from offab.report.terminal import format_quality_notes
    from offab.runtime.tempdirs import create_temporary_directory

    project = Project.load(project_directory)
    batch_names = [batch] if batch else find_batch_files(project)
    candidate_counts = {name: len(load_batch(project, name).candidates) for name in batch_names}
    if not candidate_counts:
        raise InputError(f"{project.root / 'batches'} has no batch. Add NAME.yaml with candidates.")
    day = date.date() if date else find_last_logged_day(project)
    window = f" up to {day}" if project.settings.log.window_days else ""
    error_messages = []
    with create_temporary_directory() as directory:
        for name, candidate_count in candidate_counts.items():
            with show_progress_bars():
                run = prepare_run_in_directory(directory, project, name, day)
                validate_item_tables(run)
                errors = find_invalid_candidates(run)
                notes = format_quality_notes(require_passed_checks(run))
            run.close()
            print(
                f"Batch {name}: the log{window}, production, and "
                f"{candidate_count - len(errors)} of {candidate_count} candidates are valid.",
                *notes,
                sep="\n",
            )
            error_messages += [
                f"{name}, candidate {candidate}: {error}" for candidate, error in errors.items()
            ]
    if error_messages:
        raise InputError("\n".join(error_messages))


@app.command("explore")
def plan_exploration(
    project_directory: ProjectDirectory,
    batch: BatchName,
    date: LastDay = None,
    uplift: Annotated[
        float,
        typer.Option(
            min=0.001, max=1, help="The relative uplift that a log should be able to prove."
        ),
    ] = 0.1,
    traffic: Annotated[float, typer.Option(help="The share of users in a screening test.")] = 0.05,
    as_json: AsJson = False,
) -> None:
    """Tell what each way to explore would cost, and which candidates it would let you judge."""
    from offab.cli.exploration import print_exploration_options
    from offab.cli.progress import show_progress_bars
    from offab.config.project import Project
    from offab.pipeline.exploration import compare_exploration_options
    from offab.pipeline.scratch import prepare_scratch_run

    project = Project.load(project_directory)
    with show_progress_bars(), prepare_scratch_run(project, batch, date and date.date()) as run:
        comparison = compare_exploration_options(run, uplift, traffic)
    if as_json:
        print(json.dumps([option.model_dump() for option in comparison.options]))
        print(*comparison.list_advice(uplift), sep="\n", file=sys.stderr)
    else:
        print_exploration_options(comparison, uplift)
