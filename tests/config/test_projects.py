import os
from types import SimpleNamespace

import pytest

from offab.config.database import Database
from offab.config.projects import export_connections, find_project_directories, load_project
from offab.errors import InputError

SETTINGS = "log: {path: log.csv}\nmetrics: {click: {role: goal}}\nproduction: {kind: uniform}\n"


@pytest.fixture
def set_projects(tmp_path, monkeypatch):
    for name in ("team/shop", "team/music", "other/shop", "news"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "offab.yaml").write_text(SETTINGS)
    return lambda *entries: monkeypatch.setenv(
        "OFFAB_PROJECTS", os.pathsep.join(str(tmp_path / entry) for entry in entries)
    )


def test_an_entry_is_a_project_or_a_directory_of_them(set_projects):
    set_projects("team", "news", "team/shop")
    assert list(find_project_directories()) == ["music", "shop", "news"]


def test_the_only_project_needs_no_name(set_projects, tmp_path):
    set_projects("news")
    assert load_project().root == tmp_path / "news"


@pytest.mark.parametrize(
    ("entries", "name", "message"),
    [
        ((), None, "Set OFFAB_PROJECTS"),
        (("team",), None, "Name one of: music, shop"),
        (("team",), "shopp", "Did you mean 'shop'"),
        (("team",), "../news", "no project '../news'"),
        (("team", "other"), "music", "two projects named 'shop'"),
        (("nwes",), None, "nwes has no offab.yaml"),
    ],
)
def test_an_invalid_project_selection_is_rejected(set_projects, entries, name, message):
    set_projects(*entries)
    with pytest.raises(InputError, match=message):
        load_project(name)


def test_a_connection_reaches_the_database_that_names_it(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", '{"conn_type": "postgres"}')
    monkeypatch.setenv("OFFAB_CONN_WAREHOUSE", "")
    connections = {
        "warehouse": SimpleNamespace(
            conn_type="postgres", extra_dejson={}, get_uri=lambda: "postgres://me:p%40ss@db/logs"
        )
    }
    database = Database(connection="warehouse")
    export_connections([Database(), database], connections.__getitem__)
    url = database.resolve_url(tmp_path)
    assert (url.drivername, url.password, url.database) == ("postgresql+psycopg", "p@ss", "logs")
    assert os.environ["AIRFLOW_CONN_WAREHOUSE"] == '{"conn_type": "postgres"}'
