"""`offab pareto ...` and `offab metrics`: the session recommender and offline metrics."""

import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from offab import pareto
from offab.cli.options import AsJson, BatchName, ProjectDirectory
from offab.errors import InputError

if TYPE_CHECKING:
    from offab.sessions.clicks import Sessions
    from offab.sessions.front import Front, MetricEstimate, Point

app = typer.Typer(
    help="Train one session recommender that spans a front of trade-offs.", no_args_is_help=True
)

SessionsPath = Annotated[
    str, typer.Argument(metavar="SESSIONS", help="OTTO's JSON Lines, or a table of events.")
]
ModelDirectory = Annotated[
    str, typer.Option("--model", help="The directory of the model's checkpoint.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="NAME=YOURS", help="A column's name in SESSIONS."),
]
CustomBackbone = Annotated[
    str | None,
    typer.Option("--backbone", metavar="MODULE:NAME", help="A function or class that builds one."),
]
TopK = Annotated[int, typer.Option("--k", help="The length of a list.")]
Points = Annotated[int, typer.Option(help="How many preference vectors to evaluate.")]


@app.command()
def train(
    sessions: SessionsPath,
    model: ModelDirectory,
    settings: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    test_share: Annotated[float, typer.Option(help="The latest sessions, to hold out.")] = 0.1,
    test_from: Annotated[datetime | None, typer.Option(help="Or: hold out from then, UTC.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Replace the checkpoint.")] = False,
    column: Columns = None,
    backbone: CustomBackbone = None,
) -> None:
    """Train on the earlier sessions. Run it again to resume from the last checkpoint."""
    from rich.console import Console
    from rich.progress import Progress

    from offab.config.base import validate_settings
    from offab.config.yaml_files import read_yaml
    from offab.pareto.settings import Training

    pareto.require_extra()
    training = validate_settings(Training, (settings and read_yaml(settings)) or {}, str(settings))
    past, held_out = _read_sessions(sessions, column).split(test_share, test_from)
    with Progress(console=Console(stderr=True), disable=not sys.stderr.isatty()) as progress:
        bar = progress.add_task("Training")

        def update_progress(step: int, steps: int, loss: float) -> None:
            progress.update(bar, completed=step, total=steps, description=f"Loss {loss:.3f}")

        trained = pareto.train(
            past,
            training,
            model,
            backbone=_import_backbone(backbone),
            restart=restart,
            on_step=update_progress,
        )
    print(
        f"{model} holds a model of {len(trained.catalogue):,} items, trained on {len(past):,} "
        f"sessions from {past.period}. The {len(held_out):,} later ones are held out for "
        "`offab pareto evaluate`."
    )


@app.command()
def evaluate(
    sessions: SessionsPath,
    model: ModelDirectory,
    k: TopK = 20,
    points: Points = 21,
    column: Columns = None,
    backbone: CustomBackbone = None,
    as_json: AsJson = False,
) -> None:
    """Show the model's front, on the sessions that start after its training data."""
    trained = pareto.load(model, backbone=_import_backbone(backbone))
    held_out = trained.select_held_out(_read_sessions(sessions, column))
    front = pareto.evaluate(trained, held_out, k=k, points=points)
    if as_json:
        print(front.model_dump_json(indent=2))
        return
    _print_points(
        front, [("dominated" if point.dominated else "", point) for point in front.points]
    )


@app.command()
def export(
    sessions: SessionsPath,
    project: ProjectDirectory,
    model: ModelDirectory,
    batch: BatchName,
    groups: Annotated[int, typer.Option(help="How many points to pick along the front.")] = 5,
    pool: Annotated[int, typer.Option(help="How many items to score for each user.")] = 200,
    items: Annotated[str | None, typer.Option(help="A table of the item_id to allow.")] = None,
    temperature: Annotated[float, typer.Option(help="Of the candidates' softmax.")] = 1.0,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the batch.")] = False,
    k: TopK = 20,
    points: Points = 21,
    column: Columns = None,
    backbone: CustomBackbone = None,
) -> None:
    """Pick points spread along the front, and write them as candidates for `offab run`."""
    from offab.config.project import Project
    from offab.sessions.front import spread

    root, allowed = Project.load(project).root, _read_item_ids(items) if items else None
    trained = pareto.load(model, backbone=_import_backbone(backbone))
    all_sessions = _read_sessions(sessions, column)
    front = pareto.evaluate(trained, trained.select_held_out(all_sessions), k=k, points=points)
    selected = {f"{batch}-{n}": point for n, point in enumerate(spread(front, groups), start=1)}
    vectors = {name: point.preference for name, point in selected.items()}
    options: dict[str, Any] = {"pool": pool, "items": allowed, "temperature": temperature}
    file = pareto.export(trained, all_sessions, vectors, root, batch, replace=replace, **options)
    _print_points(front, list(selected.items()))
    print(f"Wrote {file}. Next: offab run {project} --batch {batch}")


def metrics(
    sessions: SessionsPath,
    lists: Annotated[
        str, typer.Argument(metavar="LISTS", help="A table of session_id, step, position, item_id.")
    ],
    k: TopK = 20,
    missing: Annotated[
        Literal["error", "miss", "skip"], typer.Option(help="What a click with no list counts as.")
    ] = "error",
    first_position: Annotated[int, typer.Option(min=0, max=1, help="The top of a list.")] = 1,
    column: Columns = None,
    list_column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=YOURS", help="A column's name in LISTS."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Recall@K, OD@K, their product, NDCG and MRR of any model's exported lists."""
    from offab.sessions.exported import measure_lists

    all_sessions, names = _read_sessions(sessions, column), _parse_column_mapping(list_column)
    result = measure_lists(
        lists, all_sessions, k=k, columns=names, first_position=first_position, missing=missing
    )
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    print(f"{result.clicks:,} clicks of {result.sessions:,} sessions; 95% intervals by session.")
    for name, estimate in result.metrics.items():
        print(f"{f'{name}@{k}':<12}{_format_estimate(estimate)}")
    if result.clicks_without_list:
        treatment = "count as misses" if missing == "miss" else "are left out"
        print(f"{result.clicks_without_list:,} clicks have no list, and {treatment}.")


def _read_sessions(path: str, columns: list[str] | None) -> Sessions:
    from offab.sessions.reading import read_sessions

    return read_sessions(path, columns=_parse_column_mapping(columns))


def _parse_column_mapping(pairs: list[str] | None) -> Mapping[str, str]:
    for pair in pairs or []:
        if "=" not in pair:
            raise InputError(f"Name a column as NAME=YOURS, such as item_id=sku, not '{pair}'.")
    return dict(pair.split("=", 1) for pair in pairs or [])


def _read_item_ids(path: str) -> list[str]:
    from offab.sources.tables import read_table

    tables = read_table(path, Path(), {"item_id": "id"})
    return [str(item) for table in tables for item in table["item_id"].unique().to_pylist()]


def _import_backbone(name: str | None) -> Any:
    from pkgutil import resolve_name

    if name is None:
        return None
    sys.path.append(str(Path.cwd()))
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"The backbone '{name}' can't be imported: {error}.") from None


def _print_points(front: Front, points: list[tuple[str, Point]]) -> None:
    rows = [
        (" ".join(f"{weight:.3f}" for weight in point.preference), point.metrics, note)
        for note, point in points
    ]
    rows.append(("popularity", front.popularity, ""))
    width = 6 * len(front.objectives) + 4
    print(f"{front.clicks:,} clicks of {front.sessions:,} sessions; 95% intervals by session.")
    titles = "".join(f"{f'{axis}@{front.k}':<27}" for axis in front.axes)
    print(f"{' '.join(front.objectives):<{width}}{titles}".rstrip())
    for label, estimates, note in rows:
        columns = "".join(f"{_format_estimate(estimates[axis]):<27}" for axis in front.axes)
        print(f"{label:<{width}}{columns}{note}".rstrip())
    print(f"Hypervolume of the whole front, from the origin: {front.hypervolume:.4g}")


def _format_estimate(estimate: MetricEstimate) -> str:
    if estimate.value is None:
        return "unknown"
    interval = "" if estimate.low is None else f" ({estimate.low:.4f} to {estimate.high:.4f})"
    return f"{estimate.value:.4f}{interval}"
