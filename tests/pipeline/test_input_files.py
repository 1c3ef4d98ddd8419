"""One list of input files serves planning, `offab check`, change detection and `--out`."""

import pandas as pd
import pytest

from offab import InputError, pipeline
from offab.config.batch import load_batch
from offab.config.project import Project
from offab.pipeline.input_files import list_run_inputs
from offab.storage import archive
from tests.dags.builders import edit_yaml
from tests.pipeline.shop import ITEMS
from tests.pipeline.shop_project import DAY, make_command_runner, write_shop_project

ITEM_GROUPS = {"path": "items.parquet", "column": "shelf"}
ITEM_TABLE_SETTINGS = {
    "metrics.variety": {"metrics": {"variety": {"role": "watch", "distinct": ITEM_GROUPS}}},
    "estimators.item_groups": {"estimators": {"item_groups": ITEM_GROUPS}},
}

SETTINGS_WITH_EVERY_INPUT = """
log:
  path: "log*.parquet"
  responses: {click: {path: clicks.parquet, within_hours: 1}}
  pool: {path: pools.parquet}
  expectations: suite.json
metrics:
  click: {role: goal}
  variety: {role: watch, distinct: {path: items.parquet, column: shelf}}
  reach: {role: watch, coverage: {path: catalogue.parquet}}
  sale: {role: watch, share: {path: prices.parquet, column: band, value: low}}
production: {kind: scores, path: a.parquet, sampling: softmax}
unavailable: {path: stock.parquet}
estimators: {item_groups: {path: groups.parquet, column: shelf}}
reward_model:
  {estimator: "trees:make", user_features: users.parquet, item_features: features.parquet}
"""
TABLE_NAMES = ["clicks", "pools", "items", "catalogue", "prices", "a", "stock", "groups"]
TABLE_NAMES += ["users", "features", "batches/b"]


@pytest.fixture
def run_offab(monkeypatch, capsys):
    return make_command_runner(monkeypatch, capsys)


@pytest.fixture
def project_with_every_input(tmp_path):
    (tmp_path / "batches").mkdir()
    (tmp_path / "offab.yaml").write_text(SETTINGS_WITH_EVERY_INPUT)
    (tmp_path / "trees.py").touch()
    (tmp_path / "batches/invalid.yaml").write_text("candidates: [")
    for name, path in {"b": "batches/b.parquet", "other": "other.parquet"}.items():
        (tmp_path / f"batches/{name}.yaml").write_text(
            f"candidates: {{{name}: {{kind: scores, path: {path}, sampling: softmax}}}}"
        )
    return tmp_path


@pytest.fixture(params=ITEM_TABLE_SETTINGS)
def item_table_setting(request):
    return request.param


@pytest.fixture
def shop(tmp_path, item_table_setting):
    write_shop_project(tmp_path)
    write_item_table(tmp_path, shelf_count=2)
    edit_yaml(tmp_path / "offab.yaml", ITEM_TABLE_SETTINGS[item_table_setting])
    return tmp_path


def write_item_table(directory, shelf_count):
    table = pd.DataFrame({"item_id": range(ITEMS)}).eval(f"shelf = item_id % {shelf_count}")
    table.to_parquet(directory / "items.parquet")


def plan_run(directory):
    return pipeline.plan_run(Project.load(directory), "x", DAY, dry_run=True, run_id="retried")


def test_every_setting_that_names_a_file_is_listed(project_with_every_input):
    project = Project.load(project_with_every_input)
    inputs = list_run_inputs(project, load_batch(project, "b"))
    assert {path for run_input in inputs for path in run_input.paths} == {
        "log*.parquet",
        "suite.json",
        "trees.py",
        *(f"{name}.parquet" for name in TABLE_NAMES),
    }


@pytest.mark.parametrize("name", ["log", "other", *TABLE_NAMES])
def test_the_output_never_replaces_an_input(run_offab, project_with_every_input, name):
    output_path = project_with_every_input / f"{name}.parquet"
    output_path.write_text("original")
    arguments = ["propensities", project_with_every_input, "--batch", "b", "--out", output_path]
    assert "an input of the project" in run_offab(*arguments, status=2)
    assert output_path.read_text() == "original"


def test_a_missing_item_table_fails_check_and_run(run_offab, shop, item_table_setting):
    (shop / "items.parquet").unlink()
    expected = f"{item_table_setting}: items.parquet doesn't exist"
    assert expected in run_offab("check", shop, status=2)
    assert expected in run_offab("run", shop, "--batch", "x", "--date", DAY, status=2)
    assert not (shop / ".offab/extracts").exists()


def test_check_reads_the_item_tables(run_offab, shop):
    assert "2 of 2 candidates are valid" in run_offab("check", shop)
    pd.DataFrame({"item_id": range(ITEMS)}).to_parquet(shop / "items.parquet")
    assert "shelf" in run_offab("check", shop, status=2)


def test_an_item_table_that_changes_during_a_run_stops_it(shop, item_table_setting):
    run = plan_run(shop)
    assert plan_run(shop).url == run.url
    write_item_table(shop, shelf_count=3)
    assert plan_run(shop).url != run.url
    expected = rf"'{item_table_setting}' \(items.parquet\) changed after the run began"
    with pytest.raises(InputError, match=expected):
        pipeline.run_pipeline(run)
    assert "items.parquet" in archive.read_failure(run.result_directory).message


def test_a_feature_table_that_changes_during_a_run_stops_it(tmp_path):
    write_item_table(write_shop_project(tmp_path), shelf_count=2)
    edit_yaml(tmp_path / "offab.yaml", {"reward_model": {"item_features": "items.parquet"}})
    run = plan_run(tmp_path)
    write_item_table(tmp_path, shelf_count=3)
    with pytest.raises(InputError, match=r"'item_features' \(items.parquet\) changed"):
        pipeline.prepare_run(run)
