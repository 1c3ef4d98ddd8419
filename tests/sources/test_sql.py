import json
from datetime import date

import pytest
import sqlalchemy as sa
from pandas.testing import assert_frame_equal

from offab.config.database import get_connection_uri
from offab.errors import InputError
from offab.log.partitions import list_log_partitions
from offab.log.readiness import is_log_ready
from tests.log.builders import as_requests, make_log_spec, read_canonical_log

QUERY = "SELECT * FROM shown WHERE timestamp >= :start AND timestamp < :end -- 100% of it\n;"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def url(request, tmp_path, monkeypatch):
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/log.db" if is_sqlite else request.getfixturevalue("postgres_url")
    monkeypatch.setenv("LOG_URL", url)
    return url


def store_table(frame, url, **types):
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    frame.to_sql("shown", engine, if_exists="replace", index=False, dtype=types or None)


def make_settings(query=QUERY, **overrides):
    return {"query": query, "database": {"url": "${LOG_URL}"}, "window_days": 3} | overrides


def test_a_query_gives_the_log_a_day_at_a_time(tmp_path, log, expected_log, url):
    store_table(log, url)
    assert len(list_log_partitions(make_log_spec(tmp_path, make_settings()))) == 3
    assert_frame_equal(read_canonical_log(tmp_path, make_settings()), expected_log)
    assert_frame_equal(
        read_canonical_log(tmp_path, make_settings("SELECT * FROM shown", window_days=None)),
        expected_log,
    )
    assert is_log_ready(make_log_spec(tmp_path, make_settings()))
    assert not is_log_ready(make_log_spec(tmp_path, make_settings(), date(2026, 3, 4)))


@pytest.mark.parametrize("clock", ["UTC", "Asia/Seoul"])
def test_naive_column_uses_the_source_time_zone(tmp_path, log, url, clock):
    store_table(log.assign(timestamp=log.timestamp.dt.tz_convert(clock).dt.tz_localize(None)), url)
    rows = read_canonical_log(
        tmp_path, make_settings(timezone="Asia/Seoul", clock=clock, window_days=1)
    )
    expected = log.timestamp[log.timestamp.dt.tz_convert("Asia/Seoul").dt.day == 3]
    assert rows.timestamp.tolist() == expected.tolist()


def test_between_does_not_give_midnight_twice(tmp_path, log, url):
    midnights = log.timestamp.dt.floor("D").dt.tz_localize(None)
    store_table(
        log.assign(timestamp=midnights.dt.strftime("%F %T") if "sqlite" in url else midnights), url
    )
    query = "SELECT * FROM shown WHERE timestamp BETWEEN :start AND :end"
    assert len(read_canonical_log(tmp_path, make_settings(query))) == len(log)


def test_invalid_query_raises_input_error(tmp_path, log, url):
    store_table(log, url)
    with pytest.raises(InputError, match=r"failed.*absent"):
        read_canonical_log(tmp_path, make_settings(QUERY.replace("shown", "absent")))


def test_a_query_changes_nothing(tmp_path, log, expected_log, url):
    store_table(log, url)
    with pytest.raises(InputError):
        read_canonical_log(
            tmp_path, make_settings("DELETE FROM shown RETURNING *", window_days=None)
        )
    assert_frame_equal(read_canonical_log(tmp_path, make_settings()), expected_log)


def test_text_comparison_that_shifts_the_range_is_rejected(tmp_path, log, monkeypatch):
    monkeypatch.setenv("LOG_URL", url := f"sqlite:///{tmp_path}/log.db")
    store_table(log.assign(timestamp=log.timestamp.dt.strftime("%FT%TZ")), url)
    assert len(read_canonical_log(tmp_path, make_settings())) == len(log)
    seoul = {"timezone": "Asia/Seoul", "window_days": 1}
    with pytest.raises(InputError, match=r"write datetime\(timestamp\)"):
        read_canonical_log(tmp_path, make_settings(**seoul))
    query = QUERY.replace("timestamp", "datetime(timestamp)")
    rows = read_canonical_log(tmp_path, make_settings(query, clock="UTC", **seoul))
    assert len(rows) == (log.timestamp.dt.tz_convert("Asia/Seoul").dt.day == 3).sum()


def test_a_missing_sqlite_file_is_not_created(tmp_path):
    with pytest.raises(InputError, match="doesn't exist"):
        read_canonical_log(tmp_path, make_settings(database={"url": "sqlite:///absent.db"}))
    assert not list(tmp_path.iterdir())


@pytest.mark.services
def test_arrays_numerics_and_uuids_through_a_connection(
    tmp_path, log, expected_log, postgres_url, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", postgres_url.replace("ql+psycopg", ""))
    integers, decimals = sa.ARRAY(sa.BigInteger), sa.ARRAY(sa.Numeric)
    store_table(as_requests(log), postgres_url, items=integers, click=integers, p=decimals)
    query = QUERY.replace("*", "*, md5(user_id::text)::uuid AS visitor")
    config = make_settings(query, items="items", database={"connection": "warehouse"})
    rows = read_canonical_log(tmp_path, config, label_columns=["visitor"])
    assert set(rows.pop("visitor").str.len()) == {36}
    assert_frame_equal(rows, expected_log)


@pytest.mark.services
def test_a_wrong_password_is_not_shown(tmp_path, postgres_url, monkeypatch):
    wrong_url = sa.make_url(postgres_url).set(password="hunter2")
    monkeypatch.setenv("LOG_URL", wrong_url.render_as_string(hide_password=False))
    with pytest.raises(InputError, match="authentication failed") as raised:
        read_canonical_log(tmp_path, make_settings())
    assert "hunter2" not in str(raised.value)


def make_airflow_connection(**fields):
    from airflow.sdk import Connection

    return Connection(conn_id="warehouse", **fields)


@pytest.mark.services
@pytest.mark.parametrize("kind", ["postgres", "redshift"])
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"iam": False},
        {"keepalives_idle": 30, "cursor": "dictcursor", "application_name": "ours"},
        {"sqlalchemy_query": {"application_name": "ours"}},
    ],
)
def test_a_connection_with_extras(tmp_path, log, postgres_url, monkeypatch, kind, extra):
    store_table(log, postgres_url)
    url = sa.make_url(postgres_url)
    fields = {"login": url.username, "password": url.password, "host": url.host, "port": url.port}
    fields |= {"conn_type": kind, "schema": url.database, "extra": json.dumps(extra)}
    query = QUERY.replace("*", "*, current_setting('application_name') = 'ours' AS named")
    for address in (get_connection_uri(make_airflow_connection(**fields)), json.dumps(fields)):
        monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", address)
        config = make_settings(query, database={"connection": "warehouse"}, window_days=1)
        rows = read_canonical_log(tmp_path, config, optional_number_columns=["named"])
        assert rows.named.tolist() == ["ours" in str(extra)] * (log.timestamp.dt.day == 3).sum()


@pytest.mark.services
def test_a_sqlite_connection_names_its_file_as_the_host(tmp_path, log, expected_log, monkeypatch):
    store_table(log, f"sqlite:///{tmp_path}/log.db")
    connection = make_airflow_connection(conn_type="sqlite", host=f"{tmp_path}/log.db", extra="{}")
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", get_connection_uri(connection))
    assert_frame_equal(
        read_canonical_log(tmp_path, make_settings(database={"connection": "warehouse"})),
        expected_log,
    )


@pytest.mark.services
@pytest.mark.parametrize("fault", [{"query": {"keepalive": "1"}}, {"database": "absent"}])
def test_invalid_connection_raises_in_the_readiness_check(
    tmp_path, postgres_url, monkeypatch, fault
):
    url = sa.make_url(postgres_url).set(**fault)
    monkeypatch.setenv("LOG_URL", url.render_as_string(hide_password=False))
    with pytest.raises(InputError, match="Correct the database's url or connection"):
        is_log_ready(make_log_spec(tmp_path, make_settings()))


def test_a_query_that_is_only_partly_loaded_is_not_ready(tmp_path, log, url):
    store_table(log[log.timestamp < "2026-03-03 06:00Z"], url)
    assert not is_log_ready(make_log_spec(tmp_path, make_settings()))
