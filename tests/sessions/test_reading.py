import gzip
import json
from datetime import UTC, datetime

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.errors import InputError
from offab.sessions.reading import read_sessions

START = 1_700_000_000_000
EVENTS = [  # session, item, seconds, type
    (1, 10, 0, "clicks"),
    (1, 11, 1, "clicks"),
    (1, 11, 2, "carts"),
    (1, 11, 30, "orders"),
    (1, 11, 31, "clicks"),
    (2, 12, 20, "clicks"),
    (2, 11, 21, "clicks"),
    (2, 12, 22, "orders"),
    (3, 10, 23, "orders"),
]
EXPECTED = {"1": [("10", False), ("11", True), ("11", False)], "2": [("12", True), ("11", False)]}


def make_event_table(events):
    table = pd.DataFrame(events, columns=["session_id", "item_id", "timestamp", "type"])
    return table.assign(timestamp=START + 1000 * table["timestamp"])


def read(table, directory, **options):
    table.to_csv(directory / "events.csv", index=False)
    return read_sessions("events.csv", directory, **options)


def to_click_lists(sessions):
    items = sessions.catalogue.take(sessions.items).to_pylist()
    clicks = list(zip(items, sessions.is_ordered.tolist(), strict=True))
    spans = zip(sessions.ids.to_pylist(), sessions.starts, sessions.lengths, strict=True)
    return {name: clicks[start : start + length] for name, start, length in spans}


def test_a_click_is_ordered_only_if_its_own_session_orders_the_item_later(tmp_path):
    assert to_click_lists(read(make_event_table(EVENTS), tmp_path)) == EXPECTED


def test_ottos_json_lines_in_several_files(tmp_path):
    for session, events in make_event_table(EVENTS).groupby("session_id"):
        records = events.rename(columns={"item_id": "aid", "timestamp": "ts"}).iloc[:, 1:]
        line = json.dumps({"session": session, "events": records.to_dict("records")})
        (tmp_path / f"{session}.jsonl.gz").write_bytes(gzip.compress(line.encode()))
    assert to_click_lists(read_sessions(tmp_path)) == EXPECTED


def test_row_order_repeated_rows_and_spelling_change_nothing(tmp_path):
    table = make_event_table(EVENTS * 2).sample(frac=1, random_state=0)
    table["timestamp"] = pd.to_datetime(table["timestamp"], unit="ms")
    table["type"] = table["type"].map({"clicks": "View", "carts": "cart", "orders": "Purchase"})
    table.columns = ["Session", "sku", "TS", "Type"]
    assert to_click_lists(read(table, tmp_path, columns={"item_id": "sku"})) == EXPECTED


def test_a_table_without_types_requires_type_none(tmp_path):
    table = make_event_table(EVENTS[:2]).drop(columns="type")
    with pytest.raises(InputError, match="no column 'type'"):
        read(table, tmp_path)
    assert read(table, tmp_path, columns={"type": None}).lengths.tolist() == [2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "wish"}, "'type' holds 'wish'"),
        ({"type": "carts"}, "no clicks"),
        ({"type": "orders"}, "no clicks"),
        ({"user_id": list("aaaabcccc")}, "session '1' has the users"),
    ],
)
def test_invalid_tables_are_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read(make_event_table(EVENTS).assign(**change), tmp_path)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ("[1, 2]", "isn't a list of records"),
        ('[{"aid": 1, "type": "clicks"}]', "no column 'ts'"),
        ('[{"aid": 1, "ts": 5, "type": "clicks"}, {"ts": 6, "type": "clicks"}]', "'aid' is empty"),
        ('[{"aid": 1, "ts', "isn't a JSON object"),
    ],
)
def test_invalid_json_lines_are_refused(tmp_path, events, message):
    (tmp_path / "s.jsonl").write_text(f'{{"session": 1, "events": {events}}}')
    with pytest.raises(InputError, match=rf"s\.jsonl.*{message}"):
        read_sessions(tmp_path / "s.jsonl")


def test_the_split_hides_later_clicks_and_later_orders(tmp_path):
    sessions = read(make_event_table(EVENTS), tmp_path)
    cutoff = datetime.fromtimestamp(START / 1000 + 10, UTC)
    for past, held_out in (sessions.split(0.5), sessions.split(test_from=cutoff)):
        assert to_click_lists(past) == {"1": [("10", False), ("11", False)]}
        assert to_click_lists(held_out) == {"2": EXPECTED["2"]}
    with pytest.raises(InputError, match="No session from 2030"):
        sessions.split(test_from=datetime(2030, 1, 1))


event = st.tuples(*[st.integers(0, 3)] * 3, st.sampled_from(["clicks", "orders"]))


@given(st.lists(event, unique=True, max_size=25))
def test_reading_agrees_with_a_reference_loop(tmp_path_factory, events):
    events = [(0, 9, 0, "clicks"), *events]
    expected = {}
    for session, item, time, kind in sorted(events, key=lambda event: event[2]):
        if kind == "clicks":
            ordered = any((session, item, later, "orders") in events for later in range(time, 4))
            expected.setdefault(str(session), []).append((str(item), ordered))
    assert (
        to_click_lists(read(make_event_table(events), tmp_path_factory.getbasetemp())) == expected
    )


@pytest.mark.reference
def test_ottos_sample_loads_as_it_is(reference):
    path = reference / "data/otto/sessions.jsonl"
    expected = {}
    for line in map(json.loads, path.read_text().splitlines()):
        events = line["events"]
        expected[str(line["session"])] = [
            (
                str(click["aid"]),
                any((e["aid"], e["type"]) == (click["aid"], "orders") for e in events[index:]),
            )
            for index, click in enumerate(events)
            if click["type"] == "clicks"
        ]
    sessions = read_sessions(path)
    assert to_click_lists(sessions) == expected
    assert len(sessions) == 20 and sessions.is_ordered.any()
