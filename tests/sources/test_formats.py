import gzip
import json

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from offab.errors import InputError
from offab.sources.formats import json_lines
from tests.log.builders import make_log, read_canonical_log

EPOCH = pd.Timestamp(0, tz="UTC")


def to_csv(log, **options):
    return log.to_csv(index=False, **options)


def to_json_lines(log):
    return log.to_json(orient="records", lines=True, date_format="iso")


def make_csv_writer(timestamp_format, zone="UTC"):
    return lambda log: to_csv(
        log.assign(timestamp=log.timestamp.dt.tz_convert(zone).dt.strftime(timestamp_format))
    )


def make_epoch_converter(unit):
    return lambda log: log.assign(timestamp=(log.timestamp - EPOCH) // pd.Timedelta(1, unit))


def to_mixed_type_json(log):
    rows = [json.loads(line) for line in to_json_lines(log).splitlines()]
    rows[1::2] = [
        row | {"item_id": str(row["item_id"]), "click": bool(row["click"])} for row in rows[1::2]
    ]
    return "\n\n".join(map(json.dumps, rows))


FORMS = {
    "csv": to_csv,
    "tsv": lambda log: to_csv(log, sep="\t"),
    "index column": lambda log: log.to_csv(),
    "mark and crlf": lambda log: "\ufeff" + to_csv(log, lineterminator="\r\n"),
    "cr": lambda log: to_csv(log, lineterminator="\r"),
    "decimal commas": lambda log: to_csv(log, sep=";", decimal=","),
    "quoted decimal commas": lambda log: to_csv(log, decimal=","),
    "title": lambda log: "Clicks, by day; exported\n\n" + to_csv(log),
    "padded title": lambda log: "sep=,\nMarch,,,,,,\n,,,,,,\n" + to_csv(log),
    "empty rows": lambda log: "\n" + to_csv(log).replace("\n", "\n\n,,,,,,\n  \n", 5) + ",,\n",
    "joined files": lambda log: to_csv(log[:100]) + "\ufeff" + to_csv(log[100:]),
    "header case": lambda log: to_csv(
        log.rename(columns=lambda c: f" {c.title().replace('_', ' ')}")
    ),
    "spaces": lambda log: to_csv(log).replace(",", ", "),
    "true and false": lambda log: to_csv(log.assign(click=log.click.astype(bool))),
    "float ids": lambda log: to_csv(log.astype({"user_id": float, "position": float})),
    "iso": make_csv_writer("%Y-%m-%dT%H:%M:%SZ"),
    "nanoseconds": make_csv_writer("%Y-%m-%dT%H:%M:%S.000000000Z"),
    "offsets": make_csv_writer("%Y-%m-%dT%H:%M:%S%z", "Asia/Seoul"),
    "no offset": make_csv_writer("%Y-%m-%d %H:%M:%S"),
    "warehouse": make_csv_writer("%Y-%m-%d %H:%M:%S UTC"),
    "slashes": make_csv_writer("%Y/%m/%d %H:%M:%S"),
    "dots": make_csv_writer("%d.%m.%Y %H:%M:%S"),
    "compact": make_csv_writer("%Y%m%d%H%M%S"),
    "month names": make_csv_writer("%d %b %Y %I:%M:%S %p"),
    "epoch seconds": lambda log: to_csv(make_epoch_converter("s")(log)),
    "epoch milliseconds": lambda log: to_csv(make_epoch_converter("ms")(log)),
    "epoch floats": lambda log: to_csv(make_epoch_converter("s")(log).astype({"timestamp": float})),
    "json lines": to_json_lines,
    "json lines, mark and crlf": lambda log: "\ufeff" + to_json_lines(log).replace("\n", "\r\n"),
    "json lines, cr": lambda log: to_json_lines(log).replace("\n", "\r"),
    "json lines, mixed types": to_mixed_type_json,
    "json lines, epoch": lambda log: to_json_lines(make_epoch_converter("ms")(log)),
    "parquet": lambda log: log.to_parquet(),
    "parquet, epoch": lambda log: make_epoch_converter("ns")(log).to_parquet(),
    "parquet, other types": lambda log: (
        log.astype(
            {
                "user_id": float,
                "item_id": str,
                "request_id": "uint16",
                "click": bool,
                "p": "float32",
            }
        )
        .astype({"item_id": "category"})
        .to_parquet()
    ),
    "parquet, spark": lambda log: log.to_parquet(use_deprecated_int96_timestamps=True),
}


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_every_format_gives_the_canonical_log(tmp_path, log, expected_log, form, compress):
    (tmp_path / "log").write_bytes(compress(as_bytes(FORMS[form](log))))
    assert_frame_equal(
        read_canonical_log(tmp_path, {"path": "log", "window_days": 3}), expected_log
    )


@pytest.mark.parametrize("write", [to_csv, to_json_lines, pd.DataFrame.to_parquet])
def test_ids_keep_their_exact_text(tmp_path, write):
    items = ["007", "7", "NA", "null", "주저하는 연인들을 위해", 'a,"b"\nc']
    users = [2**64 - 1, 2**64 - 2, 2**63 - 1, 2**53 + 1, 2**53, 0]
    log = make_log()[:6].assign(item_id=items, user_id=np.array(users, np.uint64))
    (tmp_path / "log").write_bytes(as_bytes(write(log)))
    rows = read_canonical_log(tmp_path, "log")
    assert rows.item_id.tolist() == items
    assert rows.user_id.tolist() == list(map(str, users))


def test_json_lines_are_read_in_blocks(tmp_path, log, expected_log, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 1000)
    (tmp_path / "log").write_text(to_json_lines(log) + "\n" * 3000)
    assert_frame_equal(read_canonical_log(tmp_path, "log"), expected_log)


INVALID_CONTENTS = {
    "is empty": lambda log: "",
    "can't be read": lambda log: log.to_parquet()[:-100],
    "can't be read: ": lambda log: gzip.compress(to_csv(log).encode())[:-100],
    "UTF-16": lambda log: to_csv(log).encode("utf-16"),
    "isn't UTF-8": lambda log: to_csv(log.assign(item_id="é")).encode("latin-1"),
    "one JSON array": lambda log: log.to_json(orient="records", date_format="iso"),
    "isn't a JSON object": lambda log: to_json_lines(log)[:-20],
    "the header has 7 cells": lambda log: to_csv(log)[:-12],
    "2 columns named 'click'": lambda log: to_csv(log).replace(",p\n", ",click\n"),
    "no column 'user_id'. Did you mean 'userid'": lambda log: to_csv(log).replace(
        "user_id", "userid"
    ),
    "'click' holds 'maybe'": lambda log: to_csv(log.assign(click="maybe")),
    "'p' holds percentages": lambda log: to_csv(log.assign(p="12.5%")),
    "'p' holds '1,250', whose comma": lambda log: to_csv(log.assign(p="1,250")),
    "'position' holds 1.5": lambda log: log.assign(position=1.5).to_parquet(),
    "'user_id' .* lost digits": lambda log: log.assign(user_id=2.0**60).to_parquet(),
    "'user_id' .* lost digits.*\nExample: .*E": lambda log: to_csv(
        log.assign(user_id="1.15292E+18")
    ),
    "'timestamp' holds 'noon'": lambda log: to_csv(log.assign(timestamp="noon")),
    "a spreadsheet's count of days": lambda log: to_csv(log.assign(timestamp=46082.5)),
    "the day or the month may come first": make_csv_writer("%d/%m/%Y %H:%M:%S"),
}


@pytest.mark.parametrize("cause", INVALID_CONTENTS)
def test_error_names_the_file_and_the_cause(tmp_path, log, cause):
    (tmp_path / "log.dat").write_bytes(as_bytes(INVALID_CONTENTS[cause](log)))
    with pytest.raises(InputError, match=f"log.dat.*{cause}"):
        read_canonical_log(tmp_path, "log.dat")


def test_timestamp_format_resolves_ambiguous_dates(tmp_path, log, expected_log):
    timestamp_format = "%d/%m/%Y %H:%M:%S"
    (tmp_path / "log").write_text(make_csv_writer(timestamp_format)(log))
    assert_frame_equal(
        read_canonical_log(tmp_path, {"path": "log", "timestamp_format": timestamp_format}),
        expected_log,
    )


@pytest.mark.parametrize("write", [to_csv, to_json_lines])
def test_invalid_row_is_not_in_the_first_line_of_the_error(tmp_path, log, write):
    (tmp_path / "log").write_text(write(log[["user_id"]].assign(user_id="ana").join(log.p))[:-7])
    columns = dict.fromkeys(["request_id", "position"]) | {"item_id": "user_id"}
    with pytest.raises(InputError) as raised:
        read_canonical_log(tmp_path, {"path": "log", "columns": columns}, metrics={"p": None})
    first, row = str(raised.value).splitlines()
    assert "ana" in row and "ana" not in first


@pytest.mark.parametrize("separator", ",\t")
def test_unclosed_quote_in_an_unread_column_is_rejected(tmp_path, log, expected_log, separator):
    free_text = log.assign(title='"Weird", he said,\nand\nthen, then\nagain\nstopped')
    free_text.to_csv(tmp_path / "log", sep=separator, index=False)
    assert_frame_equal(read_canonical_log(tmp_path, "log"), expected_log)
    text = log.assign(title="?").to_csv(sep=separator, index=False)
    (tmp_path / "log").write_text(text.replace("?", '"Weird', 1))
    with pytest.raises(InputError, match="opens a quote"):
        read_canonical_log(tmp_path, "log")


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
def test_ids_that_were_appended_as_floats_are_the_same_ids(tmp_path, log, expected_log, options):
    parts = log[:90], log[90:].astype({"user_id": float, "item_id": float})
    (tmp_path / "log").write_text("".join(part.to_csv(index=False, **options) for part in parts))
    assert_frame_equal(read_canonical_log(tmp_path, "log"), expected_log)


def test_a_format_that_ends_in_z_is_in_utc(tmp_path, log, expected_log):
    timestamp_format = "%d/%m/%Y %H:%M:%SZ"
    (tmp_path / "log").write_text(make_csv_writer(timestamp_format)(log))
    rows = read_canonical_log(
        tmp_path, {"path": "log", "timestamp_format": timestamp_format, "clock": "Asia/Seoul"}
    )
    assert_frame_equal(rows, expected_log)
