import os
import shutil
from datetime import date
from graphlib import TopologicalSorter

import grimp
import pytest

from offab.sources.files import find_files
from offab.sources.inventory import compute_content_digest, compute_fingerprint, sum_file_sizes


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("abc")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("logs/{date}.csv", "logs/2026-03-01.csv"),
        ("./logs/*_{date}*.csv", "logs/eu_2026-03-01_a.csv"),
        ("logs/{date:%Y%m%d}.csv", "logs/20260301.csv"),
        ("logs/{date:%Y/%m/%d}", "logs/2026/03/01/part-0.parquet"),
        ("logs/{date:%Y}/{date}.csv", "logs/2026/2026-03-01.csv"),
        ("y={date:%Y}/m={date:%m}/d={date:%d}", "y=2026/m=03/d=01/part-0.parquet"),
        ("**/{date}/*", "a/b/2026-03-01/part-0.parquet"),
        ("logs", "logs/region=eu/dt=2026-03-01/part-0.parquet"),
        ("logs/", "logs/year=2026/month=3/day=1/part-0.parquet"),
    ],
)
def test_file_day_is_parsed_from_its_path(tmp_path, path, name):
    root = tmp_path / "odd [name]"
    create_files(root, name)
    assert [(file.name, file.day) for file in find_files(path, root)] == [(name, date(2026, 3, 1))]


def test_writer_metadata_files_are_skipped(tmp_path):
    create_files(tmp_path, "a/part-0", "a/_SUCCESS", "a/.part-0.crc", "a/_temporary/part-1")
    assert [file.name for file in find_files("a", tmp_path)] == ["a/part-0"]
    assert [file.name for file in find_files("a/_SUCCESS", tmp_path)] == ["a/_SUCCESS"]
    assert [file.name for file in find_files("a/_temp*/*", tmp_path)] == ["a/_temporary/part-1"]


def test_digest_depends_on_content_and_fingerprint_on_metadata(tmp_path):
    create_files(tmp_path, "a/2026-03-01", "a/2026-03-02")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    before = compute_fingerprint("a/{date}", tmp_path)
    os.utime(tmp_path / "a/2026-03-01", (0, 0))
    assert compute_fingerprint("a/{date}", tmp_path) != before
    assert compute_content_digest("a/{date}", tmp_path) == compute_content_digest("b/*", tmp_path)
    (tmp_path / "b/2026-03-01").write_text("abd")
    assert compute_content_digest("a/{date}", tmp_path) != compute_content_digest("b/*", tmp_path)
    assert (sum_file_sizes("a", tmp_path), sum_file_sizes("absent", tmp_path)) == (6, 0)
    assert compute_fingerprint("absent", tmp_path) != before


def test_sources_and_log_have_no_import_cycle():
    graph = grimp.build_graph("offab", cache_dir=None)
    modules = graph.find_descendants("offab.sources") | graph.find_descendants("offab.log")
    imports = {
        module: graph.find_modules_directly_imported_by(module) & modules for module in modules
    }
    assert set(TopologicalSorter(imports).static_order()) == modules
