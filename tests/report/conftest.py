import pytest

from offab.config.project import Project

SETTINGS = """
log: {path: log.csv}
metrics: {click: {role: goal}}
production: {kind: uniform}
"""


@pytest.fixture
def project(tmp_path):
    """A project with no stored runs."""
    (tmp_path / "offab.yaml").write_text(SETTINGS)
    return Project.load(tmp_path)
