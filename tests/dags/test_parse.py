"""The DAG files as Airflow reads them, in a fresh interpreter."""

import json
import subprocess
import sys

import pytest

from scripts.local_airflow import make_airflow_environment

PARSE = """
import json, os, sys
from airflow.dag_processing.dagbag import DagBag

def parse():
    bag = DagBag()
    dags = {
        dag.dag_id: {
            "doc": dag.doc_md,
            "params": {name: dag.params.get_param(name).dump() for name in dag.params},
            "after": {t.task_id: sorted(t.get_flat_relative_ids(upstream=True)) for t in dag.tasks},
        }
        for dag in bag.dags.values()
    }
    return {"dags": dags, "errors": bag.import_errors}

one = parse()
os.environ["OFFAB_PROJECTS"] += os.pathsep + "music"
report = {"one": one, "two": parse(), "modules": list(sys.modules)}
json.dump(report, open(sys.argv[1], "w"), default=str)
"""


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    env = make_airflow_environment(home, [home / "shop"])
    subprocess.run(
        [sys.executable, "-c", PARSE, home / "parsed.json"], env=env, cwd=home, check=True
    )
    return json.loads((home / "parsed.json").read_text())


def test_every_dag_loads_and_is_documented(parsed):
    assert parsed["one"]["errors"] == parsed["two"]["errors"] == {}
    dags = parsed["one"]["dags"]
    assert {"offline_ab_test", "offab_review", "offab_example_launch"} <= set(dags)
    assert all(dag["doc"] for dag in dags.values())


def test_parsing_loads_none_of_the_numeric_stack(parsed):
    numeric = {"numpy", "pandas", "pyarrow", "scipy", "numba", "sklearn", "duckdb", "torch"}
    assert not (numeric | {"great_expectations", "statsmodels"}) & set(parsed["modules"])


def test_the_gate_comes_after_every_step(parsed):
    upstream_tasks = parsed["one"]["dags"]["offline_ab_test"]["after"]["gate_candidates"]
    assert {task.split(".")[0] for task in upstream_tasks} >= {
        "extract_logs",
        "check_quality",
        "fit_reward_model",
        "simulate_propensities",
        "compute_estimators",
    }


def test_the_form_offers_a_project_only_where_there_are_several(parsed):
    one, two = (parsed[count]["dags"]["offline_ab_test"]["params"] for count in ("one", "two"))
    assert list(one) == ["batch", "date", "dry_run"]
    assert two["project"]["schema"]["enum"] == [None, "shop", "music"]
    assert all(param["description"] for param in two.values())
