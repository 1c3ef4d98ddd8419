import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

from offab import pipeline
from offab.cli import app
from offab.config.batch import load_batch
from offab.config.project import Project
from offab.errors import InputError
from tests.log.builders import as_requests, read_canonical_log, to_nested_records


def run_init(directory, *options):
    result = CliRunner().invoke(
        app, ["init", str(directory), *map(str, options)], catch_exceptions=False
    )
    project = Project.load(directory)
    return project.settings, load_batch(project, "first"), result.output


def test_default_project_is_valid_and_overwrites_nothing(tmp_path):
    settings, batch, _ = run_init(tmp_path / "new")
    assert (settings.goal, list(batch.candidates)) == ("click", ["random"])
    (tmp_path / "new/offab.yaml").unlink()
    with pytest.raises(InputError, match="exists already"):
        run_init(tmp_path / "new")
    assert not (tmp_path / "new/offab.yaml").exists()


def test_a_draft_reads_the_log_it_came_from(tmp_path, log, expected_log):
    names = {
        "timestamp": "Event Time",
        "user_id": "customerId",
        "item_id": "SKU",
        "position": "rank",
    }
    renamed = log.assign(position=log.position - 1, is_mobile=1, ordered=0).rename(columns=names)
    renamed = renamed.assign(**{"p: {new}": 0.25, "propensity": log.p}).drop(columns="p")
    (tmp_path / "my log.csv").write_text(
        "March\n" + renamed.to_csv(sep=";", decimal=",", index=False)
    )
    settings, batch, output = run_init(tmp_path, "--from", tmp_path / "my log.csv")
    assert settings.log.path == "my log.csv"
    assert (list(settings.metrics), settings.goal) == (["click", "ordered"], "click")
    assert settings.production.column == "propensity"
    assert [policy.column for policy in batch.candidates.values()] == ["p: {new}"]
    assert "'customerId' is taken for user_id" in output
    rows = read_canonical_log(tmp_path, settings.log.model_dump(), propensities=["propensity"])
    assert_frame_equal(rows.rename(columns={"propensity": "p"}), expected_log, check_like=True)


@pytest.mark.parametrize("write", ["to_parquet", "to_csv"])
@pytest.mark.parametrize("name", ["items", "shown"])
def test_a_draft_finds_lists(tmp_path, log, expected_log, write, name):
    getattr(as_requests(log).rename(columns={"items": name}), write)(tmp_path / "log")
    settings, _, _ = run_init(tmp_path, "--from", tmp_path / "log")
    assert settings.production.column == "p"
    assert_frame_equal(read_canonical_log(tmp_path, settings.log.model_dump()), expected_log)


def test_draft_warns_of_missing_columns(tmp_path):
    (tmp_path / "log").write_text("a,b\nx,2\n")
    settings, _, output = run_init(tmp_path, "--from", tmp_path / "log")
    assert settings.log.columns.user_id is None
    for warning in ("Set log.columns.item_id", "No user_id", "No propensities", "No response"):
        assert warning in output
        assert warning in (tmp_path / "offab.yaml").read_text()


def make_two_stage_log(shape, requests=200):
    """Each request shows the top 3 of a pool of 10, by `score`."""
    rng = np.random.default_rng(0)
    pools = rng.random((requests, 30)).argsort()[:, :10]
    score, p_buy, price = rng.random((3, requests, 10))
    shown = np.take_along_axis(pools, (-score).argsort()[:, :3], 1)
    log = {"request_id": range(requests), "user_id": np.arange(requests) % 50}
    if shape == "records":
        columns = {"id": pools, "score": score, "p_buy": p_buy, "price": price}
        log["pool"] = [
            [{name: values[row, index] for name, values in columns.items()} for index in range(10)]
            for row in range(requests)
        ]
    else:
        log |= {"pool": list(pools), "price": list(price), "p_buy": list(p_buy)}
        log |= {"score": list(score)} if shape == "lists" else {}
    return pd.DataFrame(
        log | {"shown": list(shown), "click": list(1 * (rng.random(shown.shape) < 0.2))}
    )


@pytest.mark.parametrize("shape", ["records", "lists", "without production's score"])
def test_a_draft_finds_the_pool_and_its_scores_and_runs(tmp_path, shape):
    (log := make_two_stage_log(shape)).to_parquet(tmp_path / "log")
    settings, batch, _ = run_init(tmp_path, "--from", tmp_path / "log")
    assert (settings.log.items, settings.log.pool.items, settings.log.chosen) == (
        "shown",
        "pool",
        {},
    )
    assert getattr(settings.production, "score", None) == (None if "without" in shape else "score")
    assert [policy.score for policy in batch.candidates.values()] == ["p_buy"]
    assert "\ntrained_until:" in (tmp_path / "batches/first.yaml").read_text()
    result = pipeline.run_pipeline(pipeline.plan_run(Project.load(tmp_path), "first", dry_run=True))
    assert result.production["click"] == pytest.approx(np.mean(list(log.click)))
    assert any(estimate.uplift is not None for estimate in result.estimates)


def test_list_lengths_identify_the_shown_list_when_names_do_not(tmp_path):
    make_two_stage_log("lists").rename(columns={"pool": "items", "shown": "b"}).to_parquet(
        tmp_path / "log"
    )
    settings, _, _ = run_init(tmp_path, "--from", tmp_path / "log")
    assert (settings.log.items, settings.log.pool.items) == ("b", "items")


def test_draft_with_an_ambiguous_shown_list_is_rejected(tmp_path):
    log = make_two_stage_log("lists").rename(columns={"pool": "a", "shown": "b"})
    log.assign(click=log.b.str[:1]).to_parquet(tmp_path / "log")
    with pytest.raises(InputError, match="items is still CHECK"):
        run_init(tmp_path, "--from", tmp_path / "log")
    assert "one of a, b" in (tmp_path / "offab.yaml").read_text()


def test_draft_distinguishes_request_id_from_item_id(tmp_path, log, expected_log):
    pd.DataFrame(to_nested_records(log)).assign(user_id=as_requests(log).user_id).to_parquet(
        tmp_path / "log"
    )
    settings, _, _ = run_init(tmp_path, "--from", tmp_path / "log")
    assert settings.production.kind == "unknown"
    rows = read_canonical_log(tmp_path, settings.log.model_dump(), propensities=())
    assert_frame_equal(rows, expected_log.drop(columns="p"))


@pytest.mark.parametrize("write", ["to_parquet", "to_csv"])
def test_draft_reads_ebnerd_columns(tmp_path, log, expected_log, write):
    requests = as_requests(log)
    clicked = log[log.click == 1].groupby("request_id").item_id.agg(list)
    behaviors = pd.DataFrame(
        {
            "impression_id": requests.request_id,
            "article_id": np.where(requests.index % 3, np.nan, 9),  # of the page
            "impression_time": requests.timestamp,
            "article_ids_inview": requests["items"],
            "article_ids_clicked": [clicked.get(request, []) for request in requests.request_id],
            "user_id": requests.user_id,
            "is_sso_user": requests.user_id % 2 == 0,
        }
    )
    getattr(behaviors, write)(tmp_path / "log")
    settings, _, _ = run_init(tmp_path, "--from", tmp_path / "log")
    assert list(settings.metrics) == ["article_ids_clicked"]
    rows = read_canonical_log(
        tmp_path, settings.log.model_dump(), metrics={settings.goal: None}, propensities=()
    )
    assert_frame_equal(
        rows.rename(columns={settings.goal: "click"}),
        expected_log.drop(columns="p"),
        check_like=True,
    )


def test_item_column_beside_a_list_of_earlier_impressions_is_the_item(tmp_path, log):
    log.assign(history=[[20, 21]] * len(log)).to_parquet(tmp_path / "log")
    assert run_init(tmp_path, "--from", tmp_path / "log")[0].log.items is None
