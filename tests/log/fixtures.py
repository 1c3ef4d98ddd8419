"""Fixtures that the conftest modules of several test directories import."""

import pytest

from tests.log.builders import make_log, read_canonical_log


@pytest.fixture
def log():
    return make_log()


@pytest.fixture(scope="session")
def expected_log(tmp_path_factory):
    """The canonical form of `log`, checked against its source."""
    directory, log = tmp_path_factory.mktemp("clean"), make_log()
    log.to_parquet(directory / "log.parquet")
    rows = read_canonical_log(directory, "log.parquet")
    for name in ("timestamp", "position", "click", "p"):
        assert rows[name].tolist() == log[name].tolist()
    for name in ("request_id", "user_id", "item_id"):
        assert rows[name].tolist() == [str(value) for value in log[name]]
    assert rows["day"].tolist() == log.timestamp.dt.date.tolist()
    return rows
