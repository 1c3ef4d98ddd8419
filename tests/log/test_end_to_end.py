"""One dataset through `offab run`, from every source and in every shape."""

import json
import sys

import fsspec
import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
import yaml

from offab.cli import main
from tests.log.builders import as_requests, make_log, write_days

QUERY = "SELECT * FROM {} WHERE timestamp >= :start AND timestamp < :end"
ITEMS = pd.DataFrame({"item_id": range(8), "score": np.arange(8) / 4})


def make_dataset():
    log = make_log(600)
    return log.assign(click=np.random.default_rng(1).random(len(log)) < log.item_id / 8).astype(
        {"click": int}
    )


def make_click_events(log):
    events = log.loc[log.click == 1, ["timestamp", "request_id", "item_id"]]
    next_day = pd.DataFrame(
        {
            "timestamp": pd.date_range("2026-03-04", freq="min", periods=90, tz="UTC"),
            "request_id": -1,
            "item_id": 0,
        }
    )
    return pd.concat(
        [events, events.assign(timestamp=events.timestamp + pd.Timedelta("9min")), next_day]
    )


def write_daily_files(log, directory, _):
    write_days(log, directory, "logs/{date}.parquet")
    return {"path": "logs/{date}.parquet"}


def write_hive_partitions(log, directory, _):
    write_days(log, directory, "logs/date={date}/part-0.parquet")
    return {"path": "logs"}


def write_spreadsheet(log, directory, _):
    text = log.rename(columns=str.upper).to_csv(sep=";", decimal=",", lineterminator="\r\n")
    (directory / "log.csv").write_text("\ufeffMarch\r\n\r\n" + text, newline="")
    return {"path": "log.csv"}


def write_tsv_gzip(log, directory, _):
    log.to_csv(directory / "log.tsv.gz", sep="\t")
    return {"path": "log.tsv.gz"}


def write_json_requests(log, directory, _):
    as_requests(log).to_json(
        directory / "log.jsonl.gz", orient="records", lines=True, date_format="iso"
    )
    return {"path": "log.jsonl.gz", "items": "items"}


def write_two_tables(log, directory, _):
    make_click_events(log).to_csv(directory / "clicks.csv")
    responses = {"click": {"path": "clicks.csv", "within_hours": 1}}
    return write_daily_files(log.drop(columns="click"), directory, _) | {"responses": responses}


def write_database(log, url, request):
    request.getfixturevalue("monkeypatch").setenv("LOG_URL", url)
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    log.drop(columns="click").to_sql("impressions", engine, if_exists="replace")
    make_click_events(log).to_sql("clicks", engine, if_exists="replace")
    source = {"database": {"url": "${LOG_URL}"}}
    responses = source | {"query": QUERY.format("clicks"), "within_hours": 1}
    return source | {"query": QUERY.format("impressions"), "responses": {"click": responses}}


def write_sqlite(log, directory, request):
    return write_database(log, f"sqlite:///{directory}/log.db", request)


def write_postgres(log, _, request):
    return write_database(log, request.getfixturevalue("postgres_url"), request)


def write_s3_hive(log, directory, request):
    url = f"{request.getfixturevalue('s3_url')}/{directory.name}"
    write_hive_partitions(log, directory, request)
    fsspec.filesystem("s3").put(f"{directory}/logs/", url, recursive=True)
    return {"path": url}


def write_s3_gzip(log, directory, request):
    url = f"{request.getfixturevalue('s3_url')}/{directory.name}/{{date}}.csv.gz"
    for day, rows in log.groupby(log.timestamp.dt.date):
        rows.to_csv(url.format(date=day))
    return {"path": url}


def write_project(directory, log_settings):
    settings = {
        "log": log_settings | {"window_days": 3},
        "metrics": {"click": {"role": "goal"}},
        "production": {"kind": "logged", "column": "p"},
    }
    (directory / "offab.yaml").write_text(yaml.safe_dump(settings))
    (directory / "batches").mkdir(exist_ok=True)
    ITEMS.to_csv(directory / "scores.csv")  # ids as text, where most of the logs have integers
    candidate = {"kind": "scores", "path": "scores.csv", "sampling": "softmax", "key": []}
    (directory / "batches/a.yaml").write_text(
        yaml.safe_dump({"trained_until": "earlier", "candidates": {"b": candidate}})
    )


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["offab", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, *capsys.readouterr()

    return run_command


def run_batch(run_cli, directory, day="2026-03-03"):
    return run_cli("run", directory, "--batch", "a", "--date", day, "--json")


def compute_estimates(run_cli, directory, source, request):
    directory.mkdir()
    write_project(directory, source(make_dataset(), directory, request))
    status, output, errors = run_batch(run_cli, directory)
    assert status == 0, errors
    estimates = json.loads(output)["estimates"]
    return {
        (e["estimator"], k): e[k] for e in estimates for k in ("value", "uplift_low", "uplift_high")
    }


_EXPECTED = {}
SERVICE_WRITERS = [
    pytest.param(writer, marks=pytest.mark.services)
    for writer in (write_postgres, write_s3_hive, write_s3_gzip)
]


@pytest.mark.parametrize(
    "source",
    [
        write_hive_partitions,
        write_spreadsheet,
        write_tsv_gzip,
        write_json_requests,
        write_two_tables,
        write_sqlite,
        *SERVICE_WRITERS,
    ],
)
def test_every_source_gives_the_same_estimates(tmp_path, run_cli, request, source):
    if not _EXPECTED:
        _EXPECTED.update(compute_estimates(run_cli, tmp_path / "daily", write_daily_files, request))
    assert _EXPECTED["is", "uplift_low"] > 0
    assert compute_estimates(run_cli, tmp_path / source.__name__, source, request) == pytest.approx(
        _EXPECTED, rel=1e-9
    )


FAULTS = {
    ("'p'", "log-probabilities"): lambda log: log.assign(p=np.log(log.p)),
    ("'p'", "percentages"): lambda log: log.assign(p=log.p * 100),
    ("no column 'p'",): lambda log: log.rename(columns={"p": "pscore"}),
    ("no column 'user_id'",): lambda log: log.rename(columns={"user_id": "user"}),
    ("'p'", "stop", "2026-03-02"): lambda log: log.assign(p=log.p[: len(log) // 2]),
    ("'p'", "probability was 0"): lambda log: log.assign(p=log.p * (log.index != 9)),
    ("'position'", "first_position"): lambda log: log.assign(position=log.position - 1),
    ("loaded twice",): lambda log: pd.concat([log, log[log.timestamp.dt.day == 1]]),
    ("no rows for 2026-03-02",): lambda log: log[log.timestamp.dt.day != 2],
    ("2026-03-03 is empty",): lambda log: log.assign(
        timestamp=log.timestamp + pd.Timedelta(days=9)
    ),
}


def test_invalid_log_exits_with_status_2_and_changes_nothing(tmp_path, run_cli):
    make_dataset().to_parquet(tmp_path / "log.parquet")
    write_project(tmp_path, {"path": "log.parquet"})
    assert run_batch(run_cli, tmp_path)[0] == 0
    queue = run_cli("queue", "list", tmp_path, "--json")
    assert [entry["candidate"] for entry in json.loads(queue[1])] == ["b"]
    stored = {
        path: path.read_bytes() for path in tmp_path.glob(".offab/runs/**/*") if path.is_file()
    }
    assert stored
    for fragments, fault in FAULTS.items():
        fault(make_dataset()).to_parquet(tmp_path / "log.parquet")
        status, _, errors = run_batch(run_cli, tmp_path)
        assert status == 2, errors
        assert all(fragment in errors for fragment in fragments), errors
        assert run_cli("queue", "list", tmp_path, "--json") == queue
        assert all(path.read_bytes() == content for path, content in stored.items())
