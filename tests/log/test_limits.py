"""Oversized input is rejected quickly, and large input that is allowed takes bounded memory."""

import gzip
import json
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.log.builders import make_log

MAX_BYTES, MAX_SECONDS = 10**9, 10
SETTINGS = "metrics: {click: {role: goal}}\nproduction: {kind: logged, column: p}\n"
EXTRACT_SCRIPT = (
    "import sys; from offab import pipeline; from offab.config.project import Project;"
    "from offab.pipeline.log_layout import load_log_layout;"
    "run = pipeline.plan_run(Project.load(sys.argv[1]), 'a'); pipeline.extract_logs(run);"
    "print(load_log_layout(run).row_count)"
)


def run_with_limits(*arguments, seconds=MAX_SECONDS):
    """Run Python and return its status and output. Fail above MAX_BYTES or `seconds` of CPU."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen([sys.executable, *map(str, arguments)], **options) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                resident_bytes, cpu_seconds = child.memory_info().rss, sum(child.cpu_times()[:2])
                if resident_bytes > MAX_BYTES or cpu_seconds > seconds:
                    child.kill()
                    pytest.fail(f"stopped at {resident_bytes:,} bytes and {cpu_seconds} s")
            time.sleep(0.02)
        return child.returncode, child.stdout.read()


def write_project(directory, log, settings="", source="{path: log}"):
    (directory / "batches").mkdir()
    (directory / "batches/a.yaml").write_text("candidates: {same: {kind: uniform}}")
    (directory / "offab.yaml").write_text(f"log: {source}\n{SETTINGS}{settings}")
    (directory / "log").write_bytes(log.encode() if isinstance(log, str) else log)
    return directory


def make_records(requests=120):
    return make_log(requests).drop(columns="timestamp").to_dict("records")


def make_json_lines(*extra):
    return "".join(f"{line}\n" for line in (*map(json.dumps, make_records()), *extra))


def make_alias_bomb():
    levels = (f"    a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    return "reward_model:\n  parameters:\n    a0: &a0 [1]\n" + "".join(levels)


def make_nested_case(depth):
    return lambda: (make_json_lines('{"click": ' + "[" * depth + "1" + "]" * depth + "}"),)


def make_parameter_case(value):
    return lambda: (make_json_lines(), f"reward_model: {{parameters: {{a: {value}}}}}")


OVERSIZED = {
    "log has a line of over 16 MB": lambda: (
        gzip.compress(make_json_lines().encode() + b'{"a": "') + gzip.compress(b"x" * 10**7) * 300,
    ),
    "log has records nested": make_nested_case(10**5),
    "log has records nested over": make_nested_case(30_000),
    "log has records nested over 500": make_nested_case(501),
    "which isn't a list": lambda: (
        make_log().head(1).assign(shown='[{"a": ' * 15_000 + "1" + "}]" * 15_000).to_csv(),
        "",
        "{path: log, items: shown}",
    ),
    "log has a row of over 2 MB": lambda: (
        make_log().assign(note=[""] * 359 + ["x" * 5_000_000]).to_csv(),
    ),
    "offab.yaml has aliases that expand": lambda: (make_json_lines(), make_alias_bomb()),
    "offab.yaml has aliases": make_parameter_case("&self [*self]"),
    "offab.yaml is nested more than 50": make_parameter_case("[" * 10**4 + "]" * 10**4),
    "offab.yaml is larger than 1 MB": make_parameter_case("x" * 2**21),
}


@pytest.mark.parametrize("cause", OVERSIZED)
def test_oversized_input_is_rejected_quickly(tmp_path, cause):
    directory = write_project(tmp_path, *OVERSIZED[cause]())
    status, output = run_with_limits("-m", "offab", "run", directory, "--batch", "a")
    assert (status, cause in " ".join(output.split()), "Traceback" in output) == (2, True, False), (
        output
    )


def test_unused_json_fields_take_bounded_time_and_memory(tmp_path):
    requests = (
        {
            "request_id": n,
            "user_id": n,
            "debug": {f"key{n}": {f"inner{n}": n}},
            f"top{n}": 1,
            "items": [{"item_id": 1, "click": 0, "p": 0.5, "features": {f"f{n}": 1}}],
        }
        for n in range(10_000)
    )
    text = "\n".join(map(json.dumps, requests))
    directory = write_project(tmp_path, text, source="{path: log, items: items}")
    assert run_with_limits("-c", EXTRACT_SCRIPT, directory, seconds=30) == (0, "10000\n")


@pytest.mark.services
def test_millions_of_events_take_bounded_memory(tmp_path):
    log, rng = make_log(33_000).drop(columns="click"), np.random.default_rng(0)
    source = "{path: log, responses: {click: {path: events, within_hours: 1, complete: true}}}"
    directory = write_project(tmp_path, log.to_parquet(), source=source)
    impressions = pa.Table.from_pandas(log[["timestamp", "request_id", "item_id"]])
    with pq.ParquetWriter(directory / "events", impressions.schema) as writer:
        for _ in range(188):
            delays = pa.array(rng.integers(3 * 10**9, size=len(log)), pa.duration("us"))
            times = pa.compute.add(impressions["timestamp"], delays).cast(
                impressions.schema[0].type
            )
            writer.write_table(impressions.set_column(0, impressions.schema[0], times))
    assert run_with_limits("-c", EXTRACT_SCRIPT, directory, seconds=90) == (0, "99000\n")
