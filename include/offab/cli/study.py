"""The commands that compare offline numbers with online results."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offab.cli.options import AsJson, ProjectDirectory
from offab.errors import InputError

if TYPE_CHECKING:
    from offab.results import Record

app = typer.Typer()

StudyName = Annotated[
    str | None,
    typer.Option("--study", help="The NAME of studies/NAME.yaml. Default: the only one."),
]


def _make_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


@app.command("study")
def analyse_results_file(
    file: Annotated[str, typer.Argument(help="Online results: one row per group or event.")],
    metric: Annotated[
        list[str], _make_option("COLUMN", "An offline metric. Repeat it for several.")
    ],
    kpi: Annotated[
        list[str] | None, _make_option("SUCCESSES/TRIALS", "A rate, such as clicks/impressions.")
    ] = None,
    count: Annotated[list[str] | None, _make_option("COUNT/PER", "Such as units/users.")] = None,
    expect: Annotated[
        list[str] | None, _make_option("METRIC:KPI:up|down", "A hypothesis from before the test.")
    ] = None,
    group: Annotated[
        str | None, _make_option("COLUMN", "Names the groups. Default: group.")
    ] = None,
    day: Annotated[
        str | None, _make_option("COLUMN", "Names the days. Default: day or date.")
    ] = None,
    by_day: Annotated[bool, typer.Option(help="Compare the groups within each day.")] = True,
    leave_out: Annotated[list[str] | None, _make_option("GROUP", "Such as a control.")] = None,
    offline: Annotated[str | None, _make_option("FILE", "Each group's offline metrics.")] = None,
    users: Annotated[
        str | None, _make_option("COLUMN", "Counts users, to check the split.")
    ] = None,
    user_id: Annotated[str | None, _make_option("COLUMN", "Or: identifies users.")] = None,
    share: Annotated[str | None, _make_option("COLUMN", "Planned shares. Default: equal.")] = None,
    report: Annotated[Path | None, _make_option("FILE.html", "Write a report.")] = None,
    as_json: AsJson = False,
) -> None:
    """Test whether offline metrics predict the KPIs of an online test."""
    from offab.storage.files import open_atomic
    from offab.study import api, html, terminal

    if report and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"--report {report} must end in .html or .htm, such as {report.stem}.html."
        )
    result = api.study(
        file,
        metric,
        kpi or (),
        count=count or (),
        hypotheses={
            f"H{index}": _parse_hypothesis(text) for index, text in enumerate(expect or (), start=1)
        },
        group=group,
        day=day,
        by_day=by_day,
        leave_out=leave_out or [],
        offline=offline,
        users=users,
        user_id=user_id,
        share=share,
    )
    if report:
        result = result.model_copy(update={"report": str(report)})
        with open_atomic(report) as page:
            page.write(html.render_study(Path(file).name, result).encode())
    _print_record(result, terminal.print_result, as_json)


def _parse_hypothesis(text: str) -> dict[str, str]:
    parts = [part.strip() for part in text.rsplit(":", 2)]
    if len(parts) != 3:
        raise InputError(
            f"--expect takes METRIC:KPI:up or :down, such as recall:clicks/views:up, not '{text}'."
        )
    return dict(zip(("metric", "kpi", "direction"), parts, strict=True))


@app.command("study-design")
def design_study(
    project: ProjectDirectory,
    name: StudyName = None,
    replace: Annotated[bool, typer.Option("--replace", help="Allow other groups.")] = False,
    export: Annotated[bool, typer.Option("--export", help="Write the groups as a batch.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a study's model, pick test groups along its front, and size the online test."""
    from rich.console import Console
    from rich.progress import Progress

    from offab.study.terminal import print_design
    from offab.study.workflow import Study

    study, error_console = Study.open(project, name), Console(stderr=True)
    with Progress(
        console=error_console, transient=True, disable=not error_console.is_terminal
    ) as progress:
        task_id = progress.add_task("Training", total=None)
        study.train(
            replace=replace,
            on_step=lambda completed_steps, step_count, _: progress.update(
                task_id, completed=completed_steps, total=step_count
            ),
        )
    _print_record(study.design(replace=replace), print_design, as_json)
    if export:
        typer.echo(f"Batch for the offline gate: {study.export()}", err=as_json)


@app.command("study-assign")
def assign_users(
    project: ProjectDirectory,
    users: Annotated[str, typer.Argument(help="A table with the column user_id.")],
    out: Annotated[Path, _make_option("FILE.parquet", "Gets user_id and group.")],
    name: StudyName = None,
) -> None:
    """Write each user's group in a designed study."""
    from offab.study.workflow import Study

    row_counts = Study.open(project, name).assign(users, out)
    typer.echo(
        f"Wrote {out}: "
        + ", ".join(f"{row_count:,} in {group}" for group, row_count in row_counts.items())
    )


@app.command("study-analysis")
def analyse_study(
    project: ProjectDirectory, name: StudyName = None, as_json: AsJson = False
) -> None:
    """Analyse the online results of a project's study, and write its report."""
    from offab.study.terminal import print_result
    from offab.study.workflow import Study

    _print_record(Study.open(project, name).analyse(), print_result, as_json)


@app.command("track-record")
def show_track_record(
    project: ProjectDirectory,
    metric: Annotated[
        list[str] | None,
        _make_option("TAG[:down]", "An offline metric. Repeatable. Default: every numeric tag."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score each estimator and offline metric against the online results in the queue."""
    from offab.study import api, terminal

    _print_record(api.track_record(project, metric or ()), terminal.print_track_record, as_json)


def _print_record(record: Record, print_formatted: Callable[..., None], as_json: bool) -> None:
    from rich.console import Console

    if as_json:
        typer.echo(record.model_dump_json(indent=2))
    else:
        print_formatted(record, Console())
