"""Scores, pools and features in Delta and Iceberg tables, at the snapshots of a run's plan."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from offab import pipeline
from offab.config.project import Project
from offab.config.source import SourceSettings
from offab.errors import InputError
from offab.sources.inventory import compute_content_digest
from offab.sources.tables import read_table
from tests.log.builders import LAST_DAY, make_log
from tests.sources.stores import DeltaStore, IcebergStore, configure_catalog, create_catalog

ITEMS = np.arange(8)


def make_tables():
    log = make_log(600)
    pools = log[["request_id"]].drop_duplicates().merge(pd.DataFrame({"item_id": ITEMS}), "cross")
    return {
        "log": log,
        "pools": pools.assign(affinity=(pools.request_id + pools.item_id) % 8 / 8),
        "items": pd.DataFrame({"item_id": ITEMS, "price": ITEMS % 3 / 2}),
        "scores": pd.DataFrame({"item_id": ITEMS, "score": ITEMS / 4}),
    }


def plan_run(root, paths):
    settings = {
        "log": {"path": paths["log"], "window_days": 3, "pool": {"path": paths["pools"]}},
        "metrics": {"click": {"role": "goal"}},
        "production": {"kind": "uniform"},
        "reward_model": {"item_features": paths["items"]},
    }
    candidates = {
        "table": {"kind": "scores", "path": paths["scores"], "key": [], "sampling": "softmax"},
        "formula": {"kind": "scores", "score": "affinity + price", "sampling": "softmax"},
    }
    (root / "batches").mkdir(exist_ok=True)
    (root / "offab.yaml").write_text(json.dumps(settings))
    (root / "batches/b.yaml").write_text(
        json.dumps({"candidates": candidates, "trained_until": "earlier"})
    )
    return pipeline.plan_run(Project.load(root), "b", LAST_DAY, dry_run=True)


def get_estimates(result):
    return {(row.candidate, row.estimator): row.value for row in result.estimates}


@pytest.fixture(scope="module")
def expected_estimates(tmp_path_factory):
    root, tables = tmp_path_factory.mktemp("parquet"), make_tables()
    for name, table in tables.items():
        table.to_parquet(root / name)
    estimates = get_estimates(
        pipeline.run_pipeline(plan_run(root, {name: name for name in tables}))
    )
    assert {candidate for candidate, _ in estimates} == {"table", "formula"}
    return estimates


@pytest.mark.parametrize("table_format", ["Delta", "Iceberg"])
def test_every_table_is_read_at_one_snapshot(
    tmp_path, monkeypatch, table_format, expected_estimates
):
    catalog, stores, paths = create_catalog(tmp_path), {}, {}
    configure_catalog(tmp_path, monkeypatch)
    for name, table in make_tables().items():
        is_delta = table_format == "Delta"
        stores[name] = store = (
            DeltaStore(tmp_path) if is_delta else IcebergStore(catalog, name=name)
        )
        store.append(pd.concat([table, table[:1].assign(item_id=99)]))
        store.delete("item_id", 99)
        paths[name] = store.settings["path"] if is_delta else f"iceberg://test/recs.{name}"
    run = plan_run(tmp_path, paths)
    version = compute_content_digest(paths["scores"], tmp_path)
    for store in stores.values():
        store.delete("item_id", 3)
    result = pipeline.run_pipeline(run)
    snapshots = [text for text in result.provenance.fingerprints.values() if table_format in text]
    assert len(snapshots) == 4
    assert get_estimates(result) == pytest.approx(expected_estimates, rel=1e-6)
    assert compute_content_digest(paths["scores"], tmp_path) != version


def test_read_table_applies_where(tmp_path):
    make_tables()["items"].to_csv(tmp_path / "items")
    settings = SourceSettings(path="items", where={"price": "0.5"})
    table = pa.concat_tables(read_table(settings, tmp_path, {"item_id": "id"}))
    assert table["item_id"].to_pylist() == ["1", "4", "7"]


def test_read_table_detects_a_change_during_the_read(tmp_path):
    (file := tmp_path / "items").write_text("item_id\n1\n")
    tables = read_table("items", tmp_path, {"item_id": "id"})
    next(tables)
    file.write_text("item_id\n1\n2\n")
    with pytest.raises(InputError, match="items changed after the run began"):
        next(tables)
