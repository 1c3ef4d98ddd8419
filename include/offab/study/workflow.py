"""A project's study from end to end: train, design the online test, and analyse its results.

All state is in the project's store, under studies/NAME, so each step may run on another machine
and is safe to retry. Numeric libraries are imported inside the methods that need them.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offab import pareto
from offab.config.base import validate_settings
from offab.config.batch import find_batch_files
from offab.config.location import ProjectDirectory, ProjectLocation, has_only_studies
from offab.config.project import Project
from offab.config.study import SessionData, StudySettings, find_study, load_study
from offab.errors import InputError
from offab.pareto.settings import Training
from offab.sessions.front import Front, Point, spread
from offab.sources.inventory import compute_content_digest
from offab.storage import archive
from offab.storage.files import Directory, compute_digest, open_atomic, to_safe_name
from offab.storage.gitignore import write_gitignore
from offab.study.api import track_record
from offab.study.results import Design, StudyResult

if TYPE_CHECKING:
    from offab.sessions.clicks import Sessions

DESIGN_FILE, ANALYSIS_FILE = "design.json", "study.json"
_POINTS_PER_GROUP = 4  # the front is sampled densely, so that groups can be evenly spaced


def get_report_directory(project: ProjectLocation, run_id: str) -> Directory:
    """Return the directory in the store for the report and JSON of the study run `run_id`."""
    return archive.get_run_directory(project, run_id, "study")


@dataclass(frozen=True)
class Study:
    """One study of a project, declared in `file`."""

    project: Project | ProjectDirectory  # the latter if it has no log, and so no queue
    file: Path
    settings: StudySettings

    @classmethod
    def open(
        cls, project: Project | ProjectDirectory | str | Path, name: str | None = None
    ) -> Study:
        """Load studies/NAME.yaml. `name` may be None if the project has only one study."""
        if isinstance(project, str | Path):
            project_type = ProjectDirectory if has_only_studies(Path(project)) else Project
            project = project_type.load(project)
        file = find_study(project, name)
        return cls(project, file, load_study(file))

    @property
    def name(self) -> str:
        return self.file.stem

    def train(
        self, *, replace: bool = False, on_step: Callable[[int, int, float], None] | None = None
    ) -> pareto.Recommender:
        """Resume training from the last checkpoint, or return the model if it is finished."""
        self._load_reusable_design(
            replace
        )  # raises on a conflicting design, before training starts
        return pareto.train(self._split[0], self._training, self._checkpoint, on_step=on_step)

    def design(self, *, replace: bool = False, run_id: str | None = None) -> Design:
        """Train if necessary, select the groups along the front, and size the online test.

        A test may be running on the stored groups, so changing them requires `replace=True`.
        """
        from offab.study.html import render_study

        stored_design = self._load_reusable_design(replace)
        front, groups = (
            (stored_design.front, stored_design.groups)
            if stored_design
            else self._select_groups(replace)
        )
        report_directory = get_report_directory(self.project, run_id or _generate_run_id())
        design = self._build_design(front, groups).model_copy(
            update={"report": report_directory.get_path(archive.REPORT)}
        )
        write_gitignore(self.project.store_url)
        for directory in report_directory, self._directory:
            directory.write(DESIGN_FILE, design.model_dump_json(indent=2))
        archive.replace_report(report_directory, render_study(self._title, design=design))
        return design

    def load_design(self) -> Design:
        """Return the stored design. Raise InputError if there is none."""
        if not self._directory.exists(DESIGN_FILE):
            raise InputError(
                f"The study '{self.name}' has no design yet. Run `offab study-design`, or the DAG "
                "offab_study_design."
            )
        design = Design.model_validate_json(self._directory.read(DESIGN_FILE))
        # The store may be mounted at a different path on this machine.
        checkpoint = self._directory.get_path(design.checkpoint.rpartition("/")[2])
        return design.model_copy(update={"checkpoint": checkpoint})

    def assign(self, users: str | Path, output_path: Path) -> dict[str, int]:
        """Write each `user_id` of the table `users` with its group; return the rows per group."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        from offab.sources.tables import read_table

        if output_path.suffix != ".parquet" or output_path.resolve() == Path(users).resolve():
            raise InputError(
                f"The output path {output_path} must end in .parquet and differ from the input "
                f"{users}. Use a new file, such as groups.parquet."
            )
        design = self._load_testable_design()
        row_counts = Counter(dict.fromkeys(design.groups, 0))
        schema = pa.schema({"user_id": pa.string(), "group": pa.string()})
        with open_atomic(output_path) as file, pq.ParquetWriter(file, schema) as writer:
            for table in read_table(str(users), Path(), {"user_id": "id"}, remedy="Rename it."):
                ids = table["user_id"].cast(pa.string())
                groups = list(map(design.group_of, ids.to_pylist()))
                writer.write_table(pa.table([ids, groups], schema=schema))
                row_counts.update(groups)
        return dict(row_counts)

    def export(self) -> Path:
        """Write the groups as a batch for the offline gate, unless it exists; return its path."""
        design = self._load_testable_design()
        batch = f"{to_safe_name(self.name)[:80]}-{design.basis[:6]}"
        if file := find_batch_files(self.project).get(batch):
            return file
        preferences = {name: point.preference for name, point in design.groups.items()}
        model = pareto.load(design.checkpoint)
        return pareto.export(model, self._sessions, preferences, self.project.root, batch)

    def analyse(self, *, run_id: str | None = None) -> StudyResult:
        """Test each metric against each KPI, and store a report with the gate's track record."""
        from offab.study.analysis import analyse_observations
        from offab.study.html import render_study
        from offab.study.observations import load_observations

        source = self.settings.results
        if source is None:
            raise InputError(f"{self.file} has no key `results`. Add results: {{path: FILE}}.")
        design = self._load_testable_design() if self.settings.sessions else None
        design_metrics = design.offline_metrics if design else {}
        result = analyse_observations(
            load_observations(source, self.project.root, self.settings, design_metrics),
            self.settings,
        )
        preferences = (
            {name: point.preference for name, point in design.groups.items()} if design else {}
        )
        best = [
            best_group.model_copy(update={"preference": preferences.get(best_group.group)})
            for best_group in result.best
        ]
        report_directory = get_report_directory(self.project, run_id or _generate_run_id())
        result = result.model_copy(
            update={"best": best, "report": report_directory.get_path(archive.REPORT)}
        )
        record = track_record(self.project) if isinstance(self.project, Project) else None
        page = render_study(self._title, result, design, record)
        report_directory.write(ANALYSIS_FILE, result.model_dump_json(indent=2))
        archive.replace_report(report_directory, page)
        return result

    def _load_testable_design(self) -> Design:
        """Return the stored design, or raise InputError if it has no groups."""
        from offab.study.messages import format_test_size

        design = self.load_design()
        if not design.groups:
            raise InputError(f"{self.file}: {format_test_size(design)}")
        return design

    def _load_reusable_design(self, replace: bool) -> Design | None:
        """Return the stored design if its digest matches; raise on a mismatch unless `replace`."""
        if not self._directory.exists(DESIGN_FILE):
            return None
        design = self.load_design()
        if design.basis == self._design_digest:
            return design
        if design.groups and not replace:
            raise InputError(
                f"{self.file}: the sessions, training, k, groups or salt have changed since the "
                "study was designed, and a test may be running on that design. Copy the file to "
                "start another study, or design again with `replace`."
            )
        return None

    def _select_groups(self, replace: bool) -> tuple[Front, dict[str, Point]]:
        group_count = self.settings.groups
        point_count = min(_POINTS_PER_GROUP * max(group_count, 5) + 1, 200)
        model = self.train(replace=replace)
        front = pareto.evaluate(model, self._split[1], k=self.settings.k, points=point_count)
        if not front.beats_popularity:  # such a front may have too few distinct points
            return front, {}
        return front, {
            f"g{index}": point for index, point in enumerate(spread(front, group_count), start=1)
        }

    def _build_design(self, front: Front, groups: dict[str, Point]) -> Design:
        from offab.study.sample_size import compute_sample_sizes

        traffic = self.settings.traffic
        design = Design(
            study=self.name,
            salt=self._salt,
            groups=groups,
            front=front,
            effect=traffic.effect,
            checkpoint=self._checkpoint,
            basis=self._design_digest,
        )
        if design.is_too_weak:
            return design
        sample_sizes = compute_sample_sizes(design.offline_metrics, self.settings, traffic)
        users = (
            max((sample_size.users_per_group or 0 for sample_size in sample_sizes), default=0)
            or None
        )
        users_per_day = traffic.users_per_day
        days = math.ceil(users * len(groups) / users_per_day) if users and users_per_day else None
        return design.model_copy(
            update={"needs": sample_sizes, "users_per_group": users, "days": days}
        )

    @property
    def _title(self) -> str:
        return f"{self.project.root.name} · {self.name}"

    @property
    def _directory(self) -> Directory:
        return Directory(self.project.store_url) / "studies" / to_safe_name(self.name)

    @property
    def _salt(self) -> str:
        return self.settings.salt or self.name

    @property
    def _session_data(self) -> SessionData:
        if self.settings.sessions is None:
            raise InputError(
                f"{self.file} has no key `sessions` to train on. Add sessions: {{path: FILE}}."
            )
        return self.settings.sessions

    @cached_property
    def _training(self) -> Training:
        return validate_settings(Training, self.settings.training, f"{self.file}, under training")

    @cached_property
    def _model_key(self) -> str:
        """A digest of the data and the training settings, so that no model is overwritten."""
        data = self._session_data
        training_settings: dict[str, Any] = self._training.model_dump(exclude={"device"})
        content_digest = compute_content_digest(data.path, self.project.root)
        return compute_digest(
            content_digest, sorted(data.columns.items()), data.test_share, training_settings
        )

    @property
    def _checkpoint(self) -> str:
        return self._directory.get_path(f"model-{self._model_key}")

    @property
    def _design_digest(self) -> str:
        return compute_digest(self._model_key, self.settings.k, self.settings.groups, self._salt)

    @cached_property
    def _sessions(self) -> Sessions:
        from offab.sessions.reading import read_sessions

        return read_sessions(self._session_data.path, self.project.root, self._session_data.columns)

    @cached_property
    def _split(self) -> tuple[Sessions, Sessions]:
        return self._sessions.split(test_share=self._session_data.test_share)


def _generate_run_id() -> str:
    return f"study-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
