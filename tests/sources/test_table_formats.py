"""Delta and Iceberg tables: their features, their pruning, and what is refused."""

import json
import struct
import sys
from base64 import z85encode
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pandas.testing import assert_frame_equal
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from pyroaring import BitMap64

import offab
from offab.errors import InputError
from offab.log.partitions import list_log_partitions
from offab.log.readiness import is_log_ready
from offab.sources.tables import read_table
from tests.log.builders import (
    make_click_events,
    make_log_spec,
    read_canonical_log,
    run_quality_checks,
    to_nested_records,
)
from tests.sources.stores import DeltaStore, IcebergStore, create_catalog, to_arrow


@pytest.fixture(params=["delta", "iceberg"])
def store(request, tmp_path):
    is_delta = request.param == "delta"
    return DeltaStore(tmp_path) if is_delta else IcebergStore(create_catalog(tmp_path))


def append_days(store, log):
    for _, rows in log.groupby(log.timestamp.dt.date):
        store.append(rows)


def make_single_item_requests(rng, row_count, first_id, click_rates, is_bot):
    item_ids, ids = rng.integers(2, size=row_count), first_id + np.arange(row_count)
    clicks = rng.random(row_count) < np.array(click_rates)[item_ids]
    columns = {"request_id": ids, "user_id": ids, "position": 1, "item_id": item_ids}
    return pd.DataFrame(columns | {"is_bot": is_bot, "click": clicks.astype(int)})


def test_deleted_rows_do_not_promote_a_worse_candidate(store):
    rng = np.random.default_rng(0)
    store.append(live := make_single_item_requests(rng, 8000, 0, [0.12, 0.06], 0))
    store.append(make_single_item_requests(rng, 2000, 10**6, [0.0, 0.9], 1))
    store.delete("is_bot", 1)
    candidates = {"item_1": {"kind": "uniform", "items": [1]}}
    evaluation = offab.evaluate(
        store.settings["path"], production={"kind": "uniform"}, candidates=candidates
    )
    expected_uplift = live[live.item_id == 1].click.mean() - live.click.mean()
    assert (evaluation.result.rows, evaluation.decisions.verdict[0]) == (8000, "reject")
    assert evaluation.decisions.uplift[0] == pytest.approx(expected_uplift, abs=0.002)


def test_files_outside_the_window_are_not_opened(tmp_path, store, log, expected_log):
    store.append(log[log.timestamp.dt.day < 3])
    old_files = list(Path(store.settings["path"]).rglob("*.parquet"))
    store.append(log[log.timestamp.dt.day == 3])
    for file in old_files:
        file.unlink()
    settings = store.settings | {"window_days": 1}
    expected = expected_log[expected_log.day == date(2026, 3, 3)].reset_index(drop=True)
    assert_frame_equal(read_canonical_log(tmp_path, settings), expected)
    with pytest.raises(InputError, match="can't be read exactly"):
        read_canonical_log(tmp_path, store.settings)


def test_a_commit_changes_the_fingerprints_of_only_its_days(tmp_path, log):
    append_days(store := DeltaStore(tmp_path), log)
    spec = make_log_spec(tmp_path, store.settings | {"window_days": 3})
    before = [partition.fingerprint for partition in list_log_partitions(spec)]
    store.delete("request_id", log.request_id.max())
    after = [partition.fingerprint for partition in list_log_partitions(spec)]
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, True, False]


def test_readiness_and_an_empty_window(tmp_path, store, log):
    append_days(store, log)
    settings = store.settings | {"window_days": 1}
    assert is_log_ready(make_log_spec(tmp_path, settings))
    assert not is_log_ready(make_log_spec(tmp_path, settings, date(2026, 3, 4)))
    message = run_quality_checks(tmp_path, settings, date(2026, 4, 1))[1]
    assert "is empty" in message and "2026-03-01 to 2026-03-03" in message


def test_a_null_timestamp_fails_the_checks(tmp_path, store, log):
    append_days(store, log)
    store.append(log[:1].assign(timestamp=lambda rows: rows.timestamp.shift(), request_id=-1))
    rows = read_canonical_log(tmp_path, store.settings | {"window_days": 3})
    assert (len(rows), rows.timestamp.isna().sum()) == (len(log) + 1, 1)


@pytest.mark.parametrize("table_format", ["delta", "iceberg"])
@pytest.mark.parametrize("to_partition", [pd.Timestamp.date, lambda time: f"{time:%Y%m%d}"])
def test_partitions_give_the_day_of_a_log_with_no_timestamp(
    tmp_path, log, table_format, to_partition
):
    table = to_arrow(log.assign(dt=log.timestamp.map(to_partition)).drop(columns="timestamp"))
    if table_format == "delta":
        write_deltalake(tmp_path / "recs/shown", table, partition_by="dt")
    else:
        iceberg_table = create_catalog(tmp_path).create_table("recs.shown", table.schema)
        with iceberg_table.update_spec() as spec:
            spec.add_identity("dt")
        iceberg_table.append(table)
    settings = {"path": "recs/shown", "window_days": 2, "columns": {"timestamp": None}}
    rows = read_canonical_log(tmp_path, settings)
    assert sorted(rows.day) == log.timestamp[log.timestamp.dt.day > 1].dt.date.tolist()
    assert not is_log_ready(make_log_spec(tmp_path, settings, date(2026, 3, 4)))


def test_impressions_and_responses_in_one_table(tmp_path, store, log, expected_log):
    impressions = log.drop(columns="click").assign(action="impression")
    store.append(pd.concat([impressions, make_click_events(log).assign(action="click")]))
    clicks = store.settings | {"where": {"action": "click"}, "within_hours": 1, "complete": True}
    settings = {"window_days": 3, "where": {"action": "impression"}, "responses": {"click": clicks}}
    assert_frame_equal(read_canonical_log(tmp_path, store.settings | settings), expected_log)


def test_lists_of_records(tmp_path, store, log, expected_log):
    store.append(pd.DataFrame(to_nested_records(log)))
    columns = {"request_id": "id", "user_id": "context.user.id", "item_id": "shown.id"}
    settings = store.settings | {"items": "shown", "columns": columns, "window_days": 3}
    rows = read_canonical_log(tmp_path, settings, propensities=["model.p"])
    assert_frame_equal(rows.rename(columns={"model.p": "p"}), expected_log, check_like=True)


def test_delta_column_mapping_and_an_added_column(tmp_path, log, expected_log):
    log = log.assign(dt=log.timestamp.dt.date)
    options = {"partition_by": "dt", "configuration": {"delta.columnMapping.mode": "name"}}
    write_deltalake(tmp_path / "mapped", to_arrow(log), **options)
    settings = {"path": "mapped", "window_days": 3}
    assert len(list_log_partitions(make_log_spec(tmp_path, settings))) == 3
    assert_frame_equal(read_canonical_log(tmp_path, settings), expected_log)
    write_deltalake(tmp_path / "items", pa.table({"item_id": [1]}))
    added = pa.table({"item_id": [2], "price": [3.0]})
    write_deltalake(tmp_path / "items", added, mode="append", schema_mode="merge")
    tables = read_table("items", tmp_path, {"item_id": "id", "price": "feature"})
    assert pa.concat_tables(tables).sort_by("item_id")["price"].to_pylist() == [None, 3]


def commit_delta_actions(directory, *actions):
    name = f"{DeltaTable(directory).version() + 1:020}.json"
    (directory / "_delta_log" / name).write_text("\n".join(map(json.dumps, actions)))


def test_delta_deletion_vectors_are_applied(tmp_path):
    """deltalake writes none, so the commit follows the Delta protocol by hand."""
    configuration = {"delta.enableDeletionVectors": "true"}
    write_deltalake(tmp_path / "t", pa.table({"item_id": range(6)}), configuration=configuration)
    lines = (tmp_path / f"t/_delta_log/{0:020}.json").read_text().splitlines()
    (add,) = (action["add"] for action in map(json.loads, lines) if "add" in action)
    bitmap = struct.pack("<I", 1681511377) + BitMap64([1, 4]).serialize()
    inline = z85encode(bitmap + bytes(-len(bitmap) % 4)).decode()
    vector = {"storageType": "i", "pathOrInlineDv": inline}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 2}
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit_delta_actions(
        tmp_path / "t", {"remove": remove}, {"add": add | {"deletionVector": vector}}
    )
    (table,) = read_table("t", tmp_path, {"item_id": "id"})
    assert table["item_id"].to_pylist() == [0, 2, 3, 5]


def test_an_unknown_delta_feature_is_refused(tmp_path):
    write_deltalake(tmp_path / "t", pa.table({"item_id": [1]}))
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    commit_delta_actions(tmp_path / "t", {"protocol": protocol})
    with pytest.raises(InputError, match=r"Delta table t can't be read exactly.*futureFeature"):
        list(read_table("t", tmp_path, {"item_id": "id"}))


def commit_iceberg_deletes(table, content, rows):
    """PyIceberg writes no delete files of its own, but commits any file that it is given."""
    pq.write_table(rows, file := f"{table.location()}/data/deletes.parquet".removeprefix("file://"))
    delete_file = DataFile.from_args(
        content=content,
        file_path=file,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=len(rows),
        file_size_in_bytes=Path(file).stat().st_size,
    )
    delete_file.spec_id = 0
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(delete_file)


def test_iceberg_position_deletes_are_applied_and_equality_deletes_refused(tmp_path):
    (store := IcebergStore(create_catalog(tmp_path))).append(pd.DataFrame({"item_id": range(4)}))
    (task,) = store.table.scan().plan_files()
    positions = pa.table({"file_path": [task.file.file_path], "pos": [2]})
    commit_iceberg_deletes(store.table, DataFileContent.POSITION_DELETES, positions)
    (table,) = read_table("recs/shown", tmp_path, {"item_id": "id"})
    assert table["item_id"].to_pylist() == [0, 1, 3]
    commit_iceberg_deletes(
        store.table, DataFileContent.EQUALITY_DELETES, pa.table({"item_id": [1]})
    )
    with pytest.raises(InputError, match=r"can't be read exactly.*equality deletes"):
        list(read_table("recs/shown", tmp_path, {"item_id": "id"}))


def test_iceberg_columns_have_their_current_names(tmp_path):
    (store := IcebergStore(create_catalog(tmp_path))).append(pd.DataFrame({"sku": [5]}))
    with store.table.update_schema() as schema:
        schema.rename_column("sku", "item_id")
    (table,) = read_table("recs/shown", tmp_path, {"item_id": "id"})
    assert table["item_id"].to_pylist() == [5]


def test_an_iceberg_directory_with_two_histories_is_refused(tmp_path):
    catalog = create_catalog(tmp_path)
    for item_ids in ([1, 2, 3], [4]):
        store = IcebergStore(catalog)
        for item_id in item_ids:
            store.append(pd.DataFrame({"item_id": [item_id]}))
        catalog.drop_table("recs.shown")
    with pytest.raises(InputError, match="only its catalog knows which is current"):
        list(read_table("recs/shown", tmp_path, {"item_id": "id"}))
    metadata_file = store.table.metadata_location.removeprefix("file://")
    (table,) = read_table(metadata_file, tmp_path, {"item_id": "id"})
    assert table["item_id"].to_pylist() == [4]


def test_an_unknown_catalog_is_named(tmp_path):
    with pytest.raises(InputError, match="PYICEBERG_CATALOG__ABSENT__"):
        read_canonical_log(tmp_path, {"table": {"catalog": "absent", "name": "recs.shown"}})


@pytest.mark.parametrize("pattern", ["{table}/**/*.parquet", "{parent}", "{parent}/*"])
def test_a_path_to_the_data_files_of_a_table_is_refused(tmp_path, store, log, pattern):
    store.append(log)
    table = Path(store.settings["path"])
    with pytest.raises(InputError, match=f"Give the table's own directory as the path: {table}"):
        read_canonical_log(tmp_path, pattern.format(table=table, parent=table.parent))


@pytest.mark.parametrize("path", ["t", "t/*.parquet"])
def test_hudi_is_refused_by_name(tmp_path, log, path):
    (tmp_path / "t/.hoodie").mkdir(parents=True)
    log.to_parquet(tmp_path / "t/0.parquet")
    with pytest.raises(InputError, match="t is a Hudi table"):
        read_canonical_log(tmp_path, path)


def test_a_missing_extra_is_named(tmp_path, store, log, monkeypatch):
    store.append(log)
    extra = "delta" if isinstance(store, DeltaStore) else "iceberg"
    monkeypatch.delitem(sys.modules, f"offab.sources.{extra}", raising=False)
    for module in ("deltalake", "pyiceberg.catalog"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"needs offab's extra '{extra}'"):
        read_canonical_log(tmp_path, store.settings)
