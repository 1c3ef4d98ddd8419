from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.sources.parsing import ColumnValueError, to_ids, to_lists, to_numbers
from offab.sources.parsing.timestamps import to_days, to_timestamps

TIMESTAMPS = st.datetimes(datetime(1990, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC))
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def make_column(values):
    return pa.chunked_array([pa.array(values)])


@given(st.lists(st.integers(-(10**15) + 1, 10**15 - 1), min_size=1))
def test_an_id_is_the_same_in_any_type(ids):
    for convert in (int, float, str, Decimal, "{}.0".format):
        assert to_ids(make_column([convert(value) for value in ids])).to_pylist() == list(
            map(str, ids)
        )


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.sampled_from(".,"))
def test_numbers_round_trip_with_either_decimal_mark(numbers, mark):
    text = make_column([repr(number).replace(".", mark) for number in numbers])
    assert to_numbers(text, decimal_comma=mark == ",").to_pylist() == numbers


def test_thousands_separators_are_never_parsed_as_decimal_marks():
    for values in (["1.234,5", "2.000"], ["1,234.5", "2,000"], ["1\xa0234,5", "2 000"]):
        assert to_numbers(make_column(values), decimal_comma=True).to_pylist() == [1234.5, 2000]
    for values in (["1.234", "2,5"], ["1,234.5", "2,5"]):
        with pytest.raises(ColumnValueError, match="mixes"):
            to_numbers(make_column(values), decimal_comma=True)
    for mark in ".,":
        with pytest.raises(ColumnValueError, match="decimals or thousands"):
            to_numbers(make_column(["950", f"1{mark}250"]), decimal_comma=mark == ".")
    assert to_numbers(make_column(["0.950", "1.250"]), decimal_comma=True).to_pylist() == [
        0.95,
        1.25,
    ]


@given(st.lists(st.tuples(TIMESTAMPS, st.integers(-48, 56)), min_size=1))
def test_offsets_may_differ_by_row(pairs):
    zones = [timezone(timedelta(minutes=15 * quarters)) for _, quarters in pairs]
    text = [
        timestamp.astimezone(zone).isoformat()
        for (timestamp, _), zone in zip(pairs, zones, strict=True)
    ]
    assert to_timestamps(make_column(text), "Asia/Seoul").to_pylist() == [
        timestamp for timestamp, _ in pairs
    ]


@given(TIMESTAMPS, st.sampled_from([1, 10**3, 10**6, 10**9]), st.sampled_from([int, str]))
def test_epoch_unit_is_inferred_from_magnitude(timestamp, per_second, convert):
    timestamp = timestamp.replace(microsecond=0)
    count = (timestamp - EPOCH) // timedelta(seconds=1) * per_second
    assert to_timestamps(make_column([convert(count), None])).to_pylist() == [timestamp, None]


@given(
    st.text("0123456789-/.:, TZ+e", max_size=25),
    st.sampled_from([to_timestamps, to_numbers, to_lists, to_ids]),
)
def test_any_text_is_parsed_or_rejected(text, convert):
    try:
        assert len(convert(make_column([text]))) == 1
    except ColumnValueError as error:
        assert str(error).startswith("holds")


def test_naive_timestamp_uses_the_source_time_zone():
    timestamps = to_timestamps(
        make_column(["2026-03-02 08:00:00", "2026-03-01T23:00:00Z"]), "Asia/Seoul"
    )
    assert set(timestamps.to_pylist()) == {datetime(2026, 3, 1, 23, tzinfo=UTC)}
    assert [str(day) for day in to_days(timestamps, "Asia/Seoul").to_pylist()] == ["2026-03-02"] * 2


@pytest.mark.parametrize("values", [["01/03/2026", "13/03/2026"], ["03/01/2026", "03/13/2026"]])
def test_day_above_12_determines_the_field_order(values):
    days = to_days(to_timestamps(make_column(values))).to_pylist()
    assert list(map(str, days)) == ["2026-03-01", "2026-03-13"]


@pytest.mark.parametrize(
    "text", ["[1, 20]", '["1","20"]', "['1', '20']", "{1,20}", "1|20", "[ 1 20]"]
)
def test_lists_in_text(text):
    assert to_ids(to_lists(make_column([text]))[0].values).to_pylist() == ["1", "20"]


def test_commas_in_a_list_beside_decimal_commas():
    for text, values in (("0,1,0", ["0", "1", "0"]), ("0,5 1,5", ["0,5", "1,5"])):
        assert to_lists(make_column([text]), decimal_comma=True).to_pylist() == [values]
