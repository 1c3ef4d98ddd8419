import builtins
import gc
import importlib
import io
import os

import pytest
from threadpoolctl import threadpool_info

from offab.errors import InputError
from offab.runtime.garbage_collection import pause_gc
from offab.runtime.parallel import get_thread_count, iter_in_threads, map_in_threads


@pytest.fixture
def container(monkeypatch):
    """A quota of 2 cores, on a machine with 16."""
    quota, real_open, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists

    def open_with_quota(path, *arguments, **options):
        if path == quota:
            return io.StringIO("200000 100000")
        return real_open(path, *arguments, **options)

    monkeypatch.delenv("OFFAB_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(builtins, "open", open_with_quota)


def test_a_containers_quota_counts_unless_the_variable_is_set(container, monkeypatch):
    assert get_thread_count() == 2
    monkeypatch.setenv("OFFAB_THREADS", "5")
    assert get_thread_count() == 5


def test_a_variable_that_is_not_a_number_is_refused(monkeypatch):
    monkeypatch.setenv("OFFAB_THREADS", "all")
    with pytest.raises(InputError, match="OFFAB_THREADS is 'all'"):
        get_thread_count()


def test_the_collector_resumes_when_the_last_of_overlapping_pauses_ends():
    first, second = pause_gc(), pause_gc()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled()


@pytest.mark.parametrize(("item_count", "expected_limit"), [(9, 1), (2, 3)])
def test_boosted_trees_get_their_threads_share_of_the_cores(item_count, expected_limit):
    importlib.import_module("sklearn.ensemble")

    def get_openmp_limits(_=None):
        return {
            library["num_threads"]
            for library in threadpool_info()
            if library["user_api"] == "openmp"
        }

    before = get_openmp_limits()
    assert (
        map_in_threads(get_openmp_limits, range(item_count), 6) == [{expected_limit}] * item_count
    )
    assert get_openmp_limits() == before


@pytest.mark.parametrize("thread_count", ["1", "2", "8"])
def test_iter_in_threads_keeps_the_order_and_reads_few_items_ahead(monkeypatch, thread_count):
    monkeypatch.setenv("OFFAB_THREADS", thread_count)
    items = iter(range(100))
    results = iter_in_threads(lambda item: 6 // (3 - item), items, max_threads=2)
    assert [next(results) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert next(items) <= 6
