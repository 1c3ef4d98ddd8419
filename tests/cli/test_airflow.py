from pathlib import Path

import pytest

from offab.cli.airflow import install
from offab.errors import InputError

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def no_configured_directories(monkeypatch):
    monkeypatch.delenv("AIRFLOW__CORE__DAGS_FOLDER", raising=False)
    monkeypatch.delenv("AIRFLOW__CORE__PLUGINS_FOLDER", raising=False)


def test_copies_the_dags_and_the_plugin_and_can_be_repeated(tmp_path):
    install(tmp_path)
    install(tmp_path)
    for name in ("dags/offline_ab_test.py", "plugins/offab_plugin.py"):
        assert (tmp_path / name).read_bytes() == (CHECKOUT / name).read_bytes()
    assert [path.name for path in (tmp_path / "plugins").iterdir()] == ["offab_plugin.py"]
    assert not list(tmp_path.rglob("*.pyc"))


def test_follows_an_option_then_airflows_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(tmp_path / "unused"))
    monkeypatch.setenv("AIRFLOW__CORE__PLUGINS_FOLDER", str(tmp_path / "extensions"))
    install(tmp_path, dags=tmp_path / "flows")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["extensions", "flows"]


def test_an_edited_file_is_replaced_only_by_force(tmp_path):
    edited = tmp_path / "dags" / "offline_ab_test.py"
    edited.parent.mkdir()
    edited.write_text("mine")
    with pytest.raises(InputError, match=r"offline_ab_test\.py.*--force"):
        install(tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [edited]
    assert edited.read_text() == "mine"
    install(tmp_path, force=True)
    assert "offline_ab_test" in edited.read_text()
