"""The trigger configurations of the study's DAGs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from offab.config.location import ProjectDirectory
from offab.config.projects import (
    find_project_directories,
    list_project_names,
)
from offab.config.study import list_study_files
from offab.errors import InputError
from offab.orchestration.conf import TriggerConf
from offab.storage import archive
from offab.study.workflow import Study, get_report_directory


class AnalysisConf(TriggerConf):
    study: str | None = None

    @contextmanager
    def open_study(self, run_id: str) -> Iterator[Study]:
        """Yield the study. An InputError is stored as the run's failure page, and raised again.

        An error in choosing the project is stored in the first project, as in the main DAG.
        """
        projects = _list_readable_projects()
        for project in projects:
            if self.project in (None, project.root.name):
                with suppress(InputError, OSError):  # another project's store may be unreachable
                    archive.remove_failure(get_report_directory(project, run_id))
        name = None
        try:
            name = self._select_project_name(projects)
            yield Study.open(find_project_directories()[name], self.study)
        except InputError as error:
            from offab.study.html import render_failure

            selected = [project for project in projects if project.root.name == name]
            for project in (selected or projects)[:1]:
                page = render_failure(name or "no project", str(error))
                get_report_directory(project, run_id).write(archive.FAILURE_REPORT, page)
            raise

    def _select_project_name(self, projects: list[ProjectDirectory]) -> str:
        """Among several projects, select the only one that has the study."""
        names = list_project_names(self.project)
        matches = [
            project.root.name
            for project in projects
            if any(self.study in (None, study) for study in list_study_files(project))
        ]
        if len(names) > 1 and len(matches) != 1:
            study = f"a study '{self.study}'" if self.study else "a study"
            raise InputError(
                f"This Airflow has several projects, and {len(matches)} of them have {study}. "
                f"Trigger the DAG with one of these as Project: {', '.join(matches or names)}."
            )
        return (names if len(names) == 1 else matches)[0]


def _list_readable_projects() -> list[ProjectDirectory]:
    projects = []
    for name in list_project_names():
        with suppress(InputError):
            projects.append(ProjectDirectory.load_served(name))
    return [project for project in projects if project.root.is_dir()]


class DesignConf(AnalysisConf):
    replace: bool = False
    export: bool = False
