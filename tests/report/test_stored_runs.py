"""Results stored by earlier releases, corrupt results, and `offab compare`."""

import gzip
import json
from datetime import date
from pathlib import Path

import pytest

from offab.errors import InputError
from offab.report.html import render_report
from offab.storage import archive
from tests.report.helpers import (
    ParsedPage,
    run_compare,
    run_explain,
    store_daily_result,
    store_record,
)
from tests.report.samples import make_decision, make_full_result, make_invalid_decision, make_result

# Files that earlier versions wrote for simulated projects. Only their paths were edited.
STORED_DIRECTORY = Path(__file__).with_name("stored")


def read_stored_file(name):
    return gzip.decompress((STORED_DIRECTORY / f"{name}.json.gz").read_bytes())


def test_result_of_version_0_1_0_loads_renders_and_explains(project):
    archive.get_run_directory(project, "old", "sweep").write(
        "result.json", read_stored_file("result-0.1.0")
    )
    [result] = archive.list_outcomes(project)

    text = ParsedPage(render_report(result)).text
    assert "Test model-03 online, and review 1 more" in text
    assert "+11.3% (95% interval +9.0% to +13.7%)" in text  # as that release printed it
    for decision in result.decisions:
        assert (
            f"{decision.candidate}: {decision.verdict}"
            in run_explain(project, decision.candidate).stdout
        )
    assert "dr_tuned (doubly robust" in run_explain(project, "model-03").stdout
    with pytest.raises(InputError, match="Run the batch 'sweep' again"):
        run_compare(project, "model-03", "model-01")


@pytest.mark.parametrize("kind", ["result", "failure"])
def test_stored_record_loads_with_every_field_and_value(project, kind):
    content = read_stored_file(f"{kind}-0.2.0")
    archive.get_run_directory(project, "old", "sweep").write(f"{kind}.json", content)

    [record] = archive.list_outcomes(project)

    assert json.loads(record.model_dump_json(exclude_unset=True)) == json.loads(content)


def test_stored_result_renders_explains_and_compares(project):
    content = read_stored_file("result-0.2.0")
    archive.get_run_directory(project, "old", "sweep").write("result.json", content)
    [result] = archive.list_outcomes(project)

    text = ParsedPage(render_report(result)).text
    assert "model-04 is expected to raise click by 11.8%" in text  # as that version printed it
    assert "-10.3% (95% interval -12.4% to -8.0%)" in text
    for decision in result.decisions:
        stdout = run_explain(project, decision.candidate).stdout
        assert f"{decision.candidate}: {decision.verdict}" in stdout
    output = json.loads(run_compare(project, "model-03", "model-04", "--json").stdout)
    assert output["better"] == "model-04"


def test_stored_failure_renders(project):
    content = read_stored_file("failure-0.2.0")
    archive.get_run_directory(project, "old", "sweep").write("failure.json", content)
    [failure] = archive.list_outcomes(project)

    assert "the log failed 2 quality checks." in ParsedPage(render_report(failure)).text


@pytest.mark.parametrize("byte_count", [0, 30, 5_000])
def test_corrupt_result_is_logged_and_other_runs_still_load(project, caplog, byte_count):
    for day in (8, 9):
        store_daily_result(project, day, make_decision("m"))
    corrupt_path = Path(
        archive.get_run_directory(project, "day-9", "sweep").get_path(archive.RESULT)
    )
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:byte_count])

    assert json.loads(run_explain(project, "m", "--json").stdout)["run_id"] == "day-8"
    assert f"{corrupt_path} is damaged" in caplog.text
    assert [record.run_id for record in archive.list_outcomes(project)] == ["day-8"]


def test_compare_uses_the_latest_run_that_evaluated_both_candidates(project):
    run = make_full_result()
    best, worst = run.decisions[0], run.decisions[-1]
    store_record(project, make_full_result(run_id="earlier", date=date(2026, 3, 1)))
    store_record(project, run)
    store_daily_result(project, 20, make_decision(worst.candidate))

    def get_difference(first, second):
        return json.loads(run_compare(project, first.candidate, second.candidate, "--json").stdout)

    output, reversed_output = get_difference(best, worst), get_difference(worst, best)
    assert (output["run_id"], output["better"], reversed_output["better"]) == (
        "run-1",
        *[best.candidate] * 2,
    )
    assert output["uplift"] == pytest.approx(best.uplift - worst.uplift)
    assert output["uplift_high"] - output["uplift"] == pytest.approx(0.0004)
    assert reversed_output["uplift_low"] == -output["uplift_high"]
    assert (get_difference(best, best)["uplift_high"], get_difference(best, best)["better"]) == (
        0,
        None,
    )
    stdout = run_compare(project, best.candidate, worst.candidate).stdout
    assert f"{best.candidate} is better." in " ".join(stdout.split())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("alpha", "alpah"), "Did you mean 'alpha'"),
        (("alpha", "elsewhere"), "Put them in one batch"),
        (("alpha", "faulty"), "no estimate of 'faulty'. Its table has no column"),
    ],
)
def test_compare_raises_with_the_cause(project, names, message):
    store_record(project, make_result([make_decision("alpha"), make_invalid_decision("faulty")]))
    store_record(project, make_result([make_decision("elsewhere")], batch="other"))
    with pytest.raises(InputError, match=message):
        run_compare(project, *names)
