import json

import pytest

from offab.errors import InputError
from offab.results import RunFailure
from offab.storage import archive
from tests.report.helpers import run_explain, store_daily_result, store_record
from tests.report.samples import RECORD_FIELDS, make_decision, make_invalid_decision


def get_verdict(project, *arguments):
    return json.loads(run_explain(project, *arguments, "--json").stdout)["verdict"]


def test_explain_prints_the_reason_remedy_and_evidence(project):
    store_daily_result(
        project, 9, make_decision("m", "hold", more_days=12), make_invalid_decision("other")
    )

    text = " ".join(run_explain(project, "m").stdout.split())
    for part in "m: hold", "Why m.", "What to do: Log more.", "12 more days", "used by the gate":
        assert part in text
    assert "no column 'score'" in run_explain(project, "other").stdout


def test_json_contains_only_the_requested_candidate(project):
    store_daily_result(project, 9, make_decision("other"), make_decision("m", "hold"))

    output = json.loads(run_explain(project, "m", "--json").stdout)
    assert (output["schema"], output["run_id"], output["uplift"]) == (1, "day-9", 0.005)
    assert {
        part["candidate"] for part in [output, output["diagnostics"], *output["estimates"]]
    } == {"m"}


def test_latest_run_is_used_unless_a_run_or_batch_is_specified(project):
    store_daily_result(project, 10, make_decision("m", "reject"))
    store_daily_result(project, 9, make_decision("m", "promote"))
    store_daily_result(project, 8, make_decision("m", "hold"), batch="other")

    assert get_verdict(project, "m") == "reject"
    assert get_verdict(project, "m", "--run", "day-9") == "promote"
    assert get_verdict(project, "m", "--batch", "other") == "hold"
    assert "choose with --batch" in run_explain(project, "m").stderr


def test_runs_before_the_latest_verdict_are_not_loaded(project):
    for day in 6, 7, 8:
        store_daily_result(project, day, make_decision("m"))
        store_daily_result(project, day, make_decision("other"), batch="other")
    store_daily_result(project, 9, make_decision("other"))

    loaded = [
        (record.batch, record.date.day)
        for record in archive.list_outcomes_since_candidate(project, "m")
    ]
    assert sorted(loaded) == [("other", 8), ("sweep", 8), ("sweep", 9)]


def test_stale_verdict_prints_a_warning(project):
    store_daily_result(project, 8, make_decision("m"))
    assert run_explain(project, "m").stderr == ""
    store_daily_result(project, 9, make_decision("other"))
    assert "no longer has this candidate" in run_explain(project, "m").stderr
    store_record(project, RunFailure(**RECORD_FIELDS, message="bad log"))
    assert "run run-1 stopped" in run_explain(project, "m").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("modle", "Did you mean 'model'"),
        ("model --batch swep", "Did you mean 'sweep'"),
        ("model --run ../..", "no finished run with the id"),
        ("model --run run-1", "run run-1 stopped"),
    ],
)
def test_unknown_candidate_batch_or_run_raises_with_a_suggestion(project, arguments, message):
    store_daily_result(project, 9, make_decision("model"))
    store_record(project, RunFailure(**RECORD_FIELDS, message="bad log"))
    with pytest.raises(InputError, match=message):
        run_explain(project, *arguments.split())
