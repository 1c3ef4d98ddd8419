"""Sampled logs, pinned rows and anonymous users, as the pipeline extracts them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from offab import pipeline
from offab.config.metrics import Metric
from offab.config.project import Project
from offab.errors import InputError
from offab.kernels import hashing
from offab.log.impressions import compute_table_buckets
from tests.log.builders import (
    as_requests,
    extract_log,
    make_log,
    make_log_spec,
    plan_log_run,
    read_tables,
    run_quality_checks,
)


def get_ranks(rows):
    entries = zip(
        rows.get_codes("request_id"), rows.logged_position + 1, rows.position + 1, strict=True
    )
    return {(request_id, logged): rank for request_id, logged, rank in entries}


def test_weights_reach_the_rows_and_lists_may_have_gaps(tmp_path, log):
    kept = log[(log.click == 1) | (np.arange(len(log)) % 4 == 0)]
    kept = kept.assign(w=np.where(kept.click, 1, 4))
    layout, rows = extract_log(tmp_path, kept, weight="w")
    assert (layout.row_count, layout.total_weight) == (len(kept), kept.w.sum())
    assert np.array_equal(rows.sample_weight, np.where(rows.get_values("click"), 1, 4))
    assert not [name for name in layout.columns if name.startswith("_")]


def test_without_weights_each_row_counts_once(tmp_path, log):
    scrolled = log[log.position <= log.request_id % 3 + 1]
    layout, rows = extract_log(tmp_path, scrolled)
    assert layout.total_weight == rows.sample_weight.sum() == len(scrolled)
    assert layout.position_labels == ["1", "2", "3"]


def test_a_request_may_have_one_weight_for_all_its_items(tmp_path, log):
    layout, _ = extract_log(tmp_path, as_requests(log).assign(w=2.5), items="items", weight="w")
    assert layout.total_weight == 2.5 * len(log)


@pytest.mark.parametrize("invalid_weight", [0, -1, np.inf, np.nan])
def test_a_weight_must_be_a_positive_number(tmp_path, log, invalid_weight):
    with pytest.raises(InputError, match=r"The column 'w' is.* in 1 of 360 rows"):
        extract_log(
            tmp_path, log.assign(w=np.where(log.index == 7, invalid_weight, 1.0)), weight="w"
        )


def test_day_with_a_lower_sampling_rate_is_not_low_volume(tmp_path):
    log = make_log(3000)
    is_sampled = log.timestamp.dt.day == 2
    log = log.assign(w=np.where(is_sampled, 20, 1))[~is_sampled | (log.request_id % 20 == 0)]
    log.to_parquet(tmp_path / "log.parquet")
    settings, name = {"path": "log.parquet", "window_days": 3}, "every day of the window has rows"
    assert "2026-03-02" in run_quality_checks(tmp_path, settings)[0][name].message
    assert not run_quality_checks(tmp_path, settings | {"weight": "w"})[0][name].message


@pytest.mark.parametrize("first", [0, 1])
def test_pinned_positions_are_left_out_whatever_they_hold(tmp_path, log, first):
    log.loc[log.position == 2, ["item_id", "click", "p"]] = None
    log["position"] += first - 1
    layout, rows = extract_log(tmp_path, log, pinned_positions=[first + 1], first_position=first)
    assert (layout.row_count, layout.position_count) == (240, 2)
    assert layout.position_labels == [str(first), str(first + 2)]
    assert {(logged, rank) for (_, logged), rank in get_ranks(rows).items()} == {(1, 1), (3, 2)}


@pytest.mark.parametrize("seed", range(3))
def test_pinned_rows_move_later_items_up_in_any_order_of_files(tmp_path, log, seed):
    log["advert"] = np.random.default_rng(seed).random(len(log)) < 0.3
    log.loc[log.advert, "item_id"] = 99
    shuffled = log.sample(frac=1, random_state=seed)
    layout, rows = extract_log(tmp_path, shuffled[:100], shuffled[100:], pinned="advert")
    unpinned = log[~log.advert]
    expected = unpinned.groupby("request_id").cumcount() + 1
    assert get_ranks(rows) == dict(zip(zip(unpinned.request_id, unpinned.position), expected))  # noqa: B905
    assert layout.row_count == layout.total_weight == len(unpinned)


def test_sampled_pinned_rows_are_rejected(tmp_path, log):
    sampled = log.assign(advert=log.item_id == 0, w=2).sample(frac=0.5, random_state=0)
    with pytest.raises(InputError, match="Keep every pinned row"):
        extract_log(tmp_path, sampled, pinned="advert", weight="w")


@pytest.mark.parametrize("write", ["to_parquet", "to_csv"])
def test_a_metric_by_request_may_have_one_value_or_one_for_each_item(tmp_path, log, write):
    getattr(as_requests(log).assign(basket=12.5), write)(tmp_path / "log")
    spec = make_log_spec(tmp_path, {"path": "log", "items": "items"})
    metrics = dict.fromkeys(["basket", "click"], Metric(role="watch", per="request"))
    (rows,) = read_tables(replace(spec, metrics=metrics))
    assert rows["basket"].to_pylist() == [12.5] * len(log)
    assert rows["click"].to_pylist() == log.click.tolist()


def test_a_column_that_always_pins_the_top_shortens_the_lists(tmp_path, log):
    requests = as_requests(log).assign(advert=[[True, False, False]] * 120)
    layout, _ = extract_log(tmp_path, requests, items="items", pinned="advert")
    assert (layout.row_count, layout.position_count) == (240, 2)


@pytest.mark.parametrize("shared", ["guest", None])
def test_each_anonymous_request_is_a_unit(tmp_path, log, shared):
    is_guest = log.request_id % 5 < 3
    log["user_id"] = log.user_id.astype(str).mask(is_guest, shared)
    layout, rows = extract_log(tmp_path, log, anonymous_users=[shared or ""])
    units = log[is_guest].request_id.nunique() + log[~is_guest].user_id.nunique()
    assert len(rows.unit_offsets) - 1 == units
    assert np.array_equal(compute_table_buckets(rows.table, layout), rows.get_values("_bucket"))
    by_user = compute_table_buckets(rows.table.select(["user_id"]), layout)
    assert (by_user == hashing.SHARED_BUCKET).sum() == is_guest.sum()


def test_a_policy_by_user_still_looks_an_anonymous_id_up(tmp_path, monkeypatch):
    monkeypatch.setattr("offab.storage.partitioning._MIN_SHARD_ROWS", 100)
    log = make_log(600)
    log.loc[log.request_id % 5 < 3, "user_id"] = 0
    scores = pd.MultiIndex.from_product(
        [range(200), range(8)], names=["user_id", "item_id"]
    ).to_frame()
    scores.assign(score=np.random.default_rng(0).random(1600)).to_parquet(
        tmp_path / "scores", index=False
    )
    results = []
    for anonymous in ([], ["0"]):
        plan_log_run(tmp_path, log, anonymous_users=anonymous)
        (tmp_path / "batches/b.yaml").write_text(
            "candidates: {b: {kind: scores, path: scores, sampling: softmax}}"
        )
        result = pipeline.run_pipeline(pipeline.plan_run(Project.load(tmp_path), "b", dry_run=True))
        results.append(
            next(estimate for estimate in result.estimates if estimate.estimator == "is")
        )
        codes = {reason.code for reason in result.decisions[0].reasons}
        assert ("few_users" in codes) == (not anonymous)
    assert results[1].value == pytest.approx(results[0].value)
