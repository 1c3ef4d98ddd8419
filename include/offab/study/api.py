"""The Python interface to studies, which the commands and the DAGs also call.

Numeric libraries are imported inside the functions, so that importing this module is fast.
"""

from __future__ import annotations  # or inspect.signature would need the deferred imports

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offab.config.base import validate_settings
from offab.config.project import Project
from offab.config.study import AnalysisSettings, OnlineResults
from offab.errors import InputError
from offab.runtime.tempdirs import create_temporary_directory
from offab.study.results import StudyResult

if TYPE_CHECKING:
    import pandas as pd

    from offab.study.track_record import TrackRecord

Names = str | Sequence[str]


def study(
    results: str | Path | pd.DataFrame,
    metric: Names,
    kpi: Names = (),
    *,
    count: Names = (),
    hypotheses: Mapping[str, Mapping[str, str]] = {},
    **columns: Any,
) -> StudyResult:
    """Test each offline `metric` against each rate (`kpi`) and each `count`.

    Both are written SUCCESSES/TRIALS. `hypotheses` and `columns` take the keys of `hypotheses` and
    `results` in studies/NAME.yaml.
    """
    from offab.study.analysis import analyse_observations
    from offab.study.observations import load_observations

    rates, counts = _to_list(kpi), _to_list(count)
    if duplicates := set(rates) & set(counts):
        raise InputError(
            f"KPI '{min(duplicates)}' is declared as a rate and as a count. "
            "Remove it from `kpi` or `count`."
        )
    if not rates + counts:
        raise InputError(
            "`kpi` and `count` are empty. Name a KPI, such as --kpi clicks/impressions or "
            "--count units/users."
        )
    kpis = {name: {"rate": name} for name in rates} | {name: {"count": name} for name in counts}
    raw_settings = {"metrics": _to_list(metric), "kpis": kpis, "hypotheses": dict(hypotheses)}
    settings = validate_settings(AnalysisSettings, raw_settings, "The study")

    def analyse_file(path: str, root: Path) -> StudyResult:
        column_settings = {
            key: str(value) if isinstance(value, Path) else value for key, value in columns.items()
        }
        source = validate_settings(OnlineResults, {**column_settings, "path": path}, "The study")
        if source.offline and root != Path():
            source = source.model_copy(update={"offline": str(Path(source.offline).resolve())})
        return analyse_observations(load_observations(source, root, settings), settings)

    if isinstance(results, str | Path):
        return analyse_file(str(results), Path())
    # A data frame is written to a file, so that the same reader validates it.
    with create_temporary_directory() as directory:
        results.to_parquet(Path(directory, "results.parquet"))
        return analyse_file("results.parquet", Path(directory))


def track_record(project: Project | str | Path, metric: Names = ()) -> TrackRecord:
    """Score each estimator and offline `metric` against the online results in the project's queue.

    A metric is a tag's name, with `:down` if lower is better. The default is every numeric tag.
    """
    from offab.queue import Queue
    from offab.study.track_record import compute_track_record

    project = project if isinstance(project, Project) else Project.load(project)
    entries = Queue.open(project).entries(["finished"])
    return compute_track_record(entries, project.settings.goal, _to_list(metric) or None)


def _to_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
