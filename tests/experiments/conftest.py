import shutil

import pytest

from tests.experiments import shop


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("online") / "shop"
    shop.write_project(directory)
    shop.write_log(directory, range(1, 5))
    return directory, shop.run_pipeline(directory, 4)


@pytest.fixture
def queued(first_run, tmp_path):
    """A project whose two candidates were queued on day 4."""
    return shutil.copytree(first_run[0], tmp_path / "shop")


@pytest.fixture
def claimed(queued):
    """The same, with a test of `good` claimed for day 5."""
    shop.open_queue(queued).claim("good", by="platform", first_day=shop.get_date(5))
    return queued
