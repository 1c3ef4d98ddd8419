import pytest

from offab.errors import InputError
from offab.orchestration.studies import DesignConf
from offab.study.workflow import get_report_directory
from tests.queue.builders import make_project


def test_a_trigger_takes_only_names_and_flags():
    assert DesignConf.parse({"study": "", "export": True}) == DesignConf(export=True)
    with pytest.raises(InputError, match="unknown key 'path'"):
        DesignConf.parse({"path": "results.csv"})


def test_invalid_input_is_the_runs_failure_until_it_is_corrected(tmp_path, monkeypatch):
    project = make_project(tmp_path)
    monkeypatch.setenv("OFFAB_PROJECTS", str(tmp_path))
    directory = get_report_directory(project, "run-1")
    directory.write("report.html", "The design")
    with pytest.raises(InputError), DesignConf(study="<b>").open_study("run-1"):
        pass
    assert "has no study &#39;&lt;b&gt;&#39;" in directory.read("failure.html").decode()

    write_study(project, "<b>")
    with DesignConf(study="<b>").open_study("run-1"):
        assert directory.list_names() == ["report.html"]
    assert directory.read("report.html") == b"The design"


def test_among_several_projects_a_study_selects_its_own_or_stores_the_cause(tmp_path, monkeypatch):
    music, video = (make_project(tmp_path / name) for name in ("music", "video"))
    monkeypatch.setenv("OFFAB_PROJECTS", str(tmp_path))
    write_study(video, "front")
    with DesignConf().open_study("run-1") as study:
        assert study.project.root == video.root

    write_study(music, "front")
    with pytest.raises(InputError), DesignConf().open_study("run-2"):
        pass
    assert b"as Project: music, video" in get_report_directory(music, "run-2").read("failure.html")


def write_study(project, name):
    (project.root / "studies").mkdir()
    (project.root / f"studies/{name}.yaml").write_text("{metrics: [a], kpis: {b: {rate: c}}}")
