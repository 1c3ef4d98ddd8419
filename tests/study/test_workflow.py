"""A project's study, from Python, the command line and the DAGs, with a tiny model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from offab.cli import app
from offab.config.batch import load_batch
from offab.errors import InputError
from offab.sessions.shop import Shop
from offab.study.workflow import ANALYSIS_FILE, Study, get_report_directory
from scripts.demo_study import run_online_test, write_project
from scripts.serverless import run_dag

pytestmark = pytest.mark.slow

SHOP = Shop(items=100)


def update_study_settings(project, **settings):
    file = project / "studies" / "front.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | settings))
    return Study.open(project)


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def template_project(tmp_path_factory):
    project = tmp_path_factory.mktemp("study") / "shop"
    write_project(SHOP, project, sessions=8_000)
    study = update_study_settings(project, training={"epochs": 10, "negatives": 32}, k=5, groups=6)
    design = study.design().model_copy(update={"users_per_group": 4_000})
    run_online_test(SHOP, design, project / "online")
    return project


@pytest.fixture
def project(template_project, tmp_path):
    return Path(shutil.copytree(template_project, tmp_path / "shop"))


def test_study_supports_the_true_hypotheses_and_not_a_noise_metric(project):
    study = Study.open(project)

    result = study.analyse()

    statuses = {
        pair.hypothesis.name: pair.hypothesis.status for pair in result.pairs if pair.hypothesis
    }
    assert statuses == dict.fromkeys(["H1", "H2", "H3", "H4"], "supported")
    assert {pair.verdict for pair in result.pairs if pair.metric == "noise"} == {"unproven"}
    best = result.best[0]
    assert best.preference == study.load_design().groups[best.group].preference
    page = Path(result.report).read_text()
    assert "supports 4 of 4" in page
    assert "hypervolume" in page
    assert (
        json.loads(run_command("study-analysis", project, "--json"))["best"][0]["value"]
        == best.value
    )
    assert "H4 (down): supported" in run_command("study-analysis", project)


def test_new_traffic_settings_keep_the_groups(project):
    before = Study.open(project).load_design()
    after = update_study_settings(project, traffic={"effect": before.effect / 2}).design()
    assert after.groups == before.groups
    assert after.users_per_group == pytest.approx(4 * before.users_per_group, abs=4)


def test_changing_the_groups_requires_replace(project):
    study = update_study_settings(project, groups=3)
    with pytest.raises(InputError, match="a test may be running"):
        study.design()
    assert len(study.load_design().groups) == 6

    assert "Test 3 groups" in run_command("study-design", project, "--replace")
    assert len(study.load_design().groups) == 3


def test_export_writes_the_batch_only_once(project):
    study = Study.open(project)
    file = study.export()
    assert list(load_batch(study.project, file.stem).candidates) == list(study.design().groups)
    file.write_text("edited")
    assert study.export().read_text() == "edited"


def test_users_are_assigned_from_a_table(project):
    users, output_path = project / "users.csv", project / "groups.parquet"
    pd.DataFrame({"user_id": range(100)}).to_csv(users, index=False)
    run_command("study-assign", project, users, "--out", output_path)
    design = Study.open(project).load_design()
    assert list(pd.read_parquet(output_path).group) == [
        design.group_of(user) for user in range(100)
    ]


def test_study_without_sessions_needs_no_design(project):
    shutil.rmtree(project / ".offab")
    with pytest.raises(InputError, match="no design yet"):
        Study.open(project).analyse()
    kpis = {"misses": {"rate": "clicks/impressions", "better": "down"}}
    study = update_study_settings(
        project, sessions=None, metrics=["noise"], hypotheses={}, kpis=kpis
    )
    assert study.analyse().best[0].group == "g6"


@pytest.mark.parametrize("name", ["../offab", "/etc/hosts", "frnt"])
def test_study_name_cannot_traverse_paths(project, name):
    with pytest.raises(InputError, match="has no study"):
        Study.open(project, name)


def test_analysis_does_not_import_torch(project):
    code = "import sys, offab.study.workflow as w; w.Study.open(sys.argv[1]).analyse()"
    subprocess.run(
        [sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)", project], check=True
    )


def test_analysis_dag_matches_the_python_api(project, tmp_path):
    study = Study.open(project)
    run = run_dag(
        tmp_path / "airflow", [project], {"study": "front"}, dag_id="offab_study_analysis"
    )
    assert run.state == "success"
    stored = json.loads(get_report_directory(study.project, run.run_id).read(ANALYSIS_FILE))
    assert stored["pairs"] == study.analyse().model_dump(mode="json")["pairs"]


@pytest.mark.services
def test_design_dag_keeps_the_design_and_exports_it(project, tmp_path):
    study = Study.open(project)
    before = study.load_design()
    run = run_dag(tmp_path / "airflow", [project], {"export": True}, dag_id="offab_study_design")
    assert run.state == "success"
    assert study.load_design().groups == before.groups
    assert get_report_directory(study.project, run.run_id).exists("report.html")
    assert len(list(project.glob("batches/front-*.yaml"))) == 1


def test_a_design_needs_only_sessions_and_refuses_to_plan_for_a_weak_model(tmp_path):
    """Clicks follow popularity alone, and the model has one epoch, so popularity is better."""
    rng, row_count = np.random.default_rng(0), 6_000
    events = {
        "session_id": np.arange(row_count) // 4,
        "item_id": rng.zipf(1.3, row_count) % 300,
        "timestamp": 1_700_000_000 + 60 * np.arange(row_count),
    }
    pd.DataFrame(events).to_csv(tmp_path / "views.csv", index=False)
    settings = {
        "sessions": {"path": "views.csv", "columns": {"type": None}},
        "training": {"epochs": 1, "objectives": ["click", "uniform"]},
        "metrics": ["recall"],
        "kpis": {"ctr": {"rate": "clicks/impressions", "baseline": 0.1}},
        "traffic": {"users_per_day": 1_000},
    }
    (tmp_path / "studies").mkdir()
    (tmp_path / "studies/front.yaml").write_text(yaml.safe_dump(settings))

    assert "too weak" in run_command("study-design", tmp_path)
    design = Study.open(tmp_path).load_design()
    assert (design.is_too_weak, design.days, design.needs) == (True, None, [])
    page = Path(design.report).read_text()
    assert "too weak" in page and "The planned test" not in page
