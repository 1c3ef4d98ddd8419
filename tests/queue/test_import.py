"""`offab queue import`, and the track record of the imported metrics."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from offab.cli import app
from offab.errors import InputError
from offab.queue import STATES, Queue, import_tests
from offab.queue.errors import ResultExists
from offab.queue.export import format_entries_csv
from offab.study.api import track_record
from tests.queue.builders import apply_decisions, make_decision, make_project

HEADER = "candidate,uplift,uplift_low,uplift_high"


def import_text(project, text, **options):
    file = project.root / "tests.csv"
    file.write_text(text)
    return import_tests(project, file, by="ana", **options)


def test_rows_become_finished_entries_and_a_repeat_changes_nothing(project, queue):
    text = f"""{HEADER},ndcg,control_ndcg,date,broken_guardrails,owner
als,2%,1%,3%,0.31,0.30,2025-04-01,,ana
gru,4%,3%,5%,0.35,,2025-05-01,revenue;order,=1+1
"""
    als, gru = import_text(project, text)
    events = queue.events()

    assert import_text(project, text) == [als, gru]
    assert queue.events() == events
    assert (als.state, als.outcome, als.online.uplift, als.verdict) == (
        "finished",
        "won",
        0.02,
        None,
    )
    assert (als.offline.tags, als.offline.control_tags) == (
        {"ndcg": 0.31, "owner": "ana"},
        {"ndcg": 0.3},
    )
    assert (gru.outcome, gru.broken_guardrails) == ("broken", ["revenue", "order"])
    assert "+2.0%" in als.reason
    assert '"\'=1+1"' in format_entries_csv([gru], "shop")
    with pytest.raises(ResultExists, match="row 1"):
        import_text(project, text.replace("2%,", "2.5%,"))
    assert (
        import_text(project, text.replace("2%,", "2.5%,"), replace=True)[0].online.uplift == 0.025
    )
    with pytest.raises(InputError, match="give percentages"):
        queue.record("als", 0.001, 0, 0.002, by="ana", replace=True)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("candidate,uplift\na,1", "uplift_low"),
        (f"{HEADER}\nok,1,0,2\na,1,,2", "row 2: the column 'uplift_low' is empty"),
        (f"{HEADER}\nok,1,0,2\na,3,0,2", "row 2.*outside its interval"),
        (f"{HEADER}\na,1%,0,2", "all three values as percentages"),
        (f"{HEADER}\na,x,0,2", "isn't a number"),
        (f"{HEADER}\na,1,0,2\na,1,0,2", "column `version`"),
        (f"{HEADER}\nok,1,0,2\na,,,", "no row names it"),
        (f"{HEADER},date\na,1,0,2,March", "column 'date'"),
        (f"{HEADER},baseline\na,2,1,3,0.05", "implausibly large"),
        (f"{HEADER},control,ndcg\na,1,0,2,x,0.3\nb,1,0,2,a,0.4", "control 'x' has no metrics"),
    ],
)
def test_an_invalid_table_imports_nothing(tmp_path, text, expected_message):
    project = make_project(tmp_path)
    with pytest.raises(InputError, match=expected_message):
        import_text(project, text + "\n")
    assert Queue.open(project).entries(STATES) == []


def test_a_spreadsheets_decimal_commas_are_read(tmp_path):
    text = "Candidate;Uplift;uplift_low;uplift_high;ndcg\na;2,5%;-1,5%;6,5%;0,31\n"
    [entry] = import_text(make_project(tmp_path), text)
    assert (entry.online.uplift_low, entry.offline.tags) == (-0.015, {"ndcg": 0.31})


def test_a_spreadsheets_number_formats_are_read(tmp_path):
    text = f"{HEADER.replace(',', ';')};recall;baseline\na;2,5 %;\u22121,5\u00a0%;6,5 %;31,1%;5%\n"
    first, second = import_text(make_project(tmp_path), text + "b;1,5E-03;0;2,0E-03;0,3;0,05\n")
    assert (first.online.uplift_low, second.online.uplift) == pytest.approx((-0.00075, 0.0015))
    assert (first.offline.tags, first.offline.baseline) == ({"recall": 0.311}, 0.05)


def test_control_columns_are_matched_in_any_case(tmp_path):
    text = f"{HEADER},NDCG,Control NDCG,MRR,control_mrr\na,2%,1%,3%,0.4,0.3,0.2,0.1\n"
    [entry] = import_text(make_project(tmp_path), text)
    assert entry.offline.tags == {"NDCG": 0.4, "MRR": 0.2}
    assert entry.offline.control_tags == {"NDCG": 0.3, "MRR": 0.1}


def test_a_placeholder_is_not_a_broken_guardrail(tmp_path):
    cells = ["none", "No", "-", "N/A", "FALSE", "0", "order"]
    rows = "".join(f"m{index},2%,1%,3%,{cell}\n" for index, cell in enumerate(cells))
    entries = import_text(make_project(tmp_path), f"{HEADER},broken_guardrails\n{rows}")
    assert [entry.outcome for entry in entries] == ["won"] * 6 + ["broken"]


def test_an_earlier_test_does_not_finish_a_running_one(project, queue):
    apply_decisions(project, make_decision("a"))
    queue.claim("a", by="platform")
    with pytest.raises(InputError, match="before its running test began"):
        import_text(project, f"{HEADER},date\na,2%,1%,3%,2020-01-01\n")
    import_text(project, f"{HEADER},date,version\na,2%,1%,3%,2020-01-01,old\n")
    assert [entry.candidate for entry in queue.entries(["running"])] == ["a"]


def test_each_test_is_paired_with_its_own_control(tmp_path):
    """Each model is the next one's control, so only the differences in NDCG follow the results."""
    project, gains = make_project(tmp_path), [0.05, 0.04, 0.03, 0.02, 0.01, -0.005]
    table = pd.DataFrame(
        {
            "candidate": [f"m{index}" for index in range(7)],
            "control": [None, *(f"m{index}" for index in range(6))],
            "ndcg": np.cumsum([0.2, *gains]),
            "uplift": [None, *gains],
        }
    )
    table = table.assign(uplift_low=table.uplift - 0.015, uplift_high=table.uplift + 0.015)
    table.assign(loss=1 - table.ndcg).to_parquet(tmp_path / "tests.parquet")

    def run_command(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    assert "Imported 6 tests" in run_command(
        "queue", "import", tmp_path, tmp_path / "tests.parquet"
    )
    record = json.loads(run_command("track-record", tmp_path, "--metric", "ndcg", "--json"))
    [score] = record["metrics"]
    assert (score["trusted"], score["is_paired"]) == (True, True)
    assert (score["correlation"]["value"], score["precision"]["value"]) == pytest.approx((1, 4 / 5))
    assert (record["turned_down"], record["gate"]["tests"]) == (0, 0)
    assert "ndcg predicted the results of 6 online tests" in run_command("track-record", tmp_path)
    assert "metric_inverse" in [notice.code for notice in track_record(project, "loss").notices]
    assert track_record(project, "loss:down").metrics[0].trusted
    with pytest.raises(InputError, match="Did you mean 'ndcg'"):
        track_record(project, "ndgc")


def test_an_evaluated_candidate_keeps_its_estimate_against_its_own_control(project, queue):
    apply_decisions(project, make_decision("old", uplift=0.001), make_decision("new", uplift=0.004))
    text = f"{HEADER},control,ndcg,control_ndcg\nnew,0.002,0.001,0.003,old,0.4,0.3\n"
    for _ in range(2):
        [entry] = import_text(project, text)
        assert (entry.version, entry.verdict, entry.control) == ("1", "promote", "old")
        assert entry.offline.estimates == pytest.approx({"dr": 0.003, "ncis": 0.0015})
    assert queue.entry("old").state == "queued"


def test_importing_again_after_a_run_adds_the_estimate_and_no_second_test(project, queue):
    text = f"{HEADER}\na,2%,1%,3%\n"
    import_text(project, text)
    apply_decisions(project, make_decision("a", "hold"))
    [entry] = import_text(project, text)
    assert queue.entries(["finished"]) == [entry]
    assert (entry.offline.uplift, entry.online.uplift) == pytest.approx((0.004, 0.001))


def test_tags_from_runs_are_scored_beside_the_estimators(project, queue):
    for day, gain in enumerate([0.01, 0.04, -0.02, 0.03, 0.02], 1):
        name, control = f"m{day}", 0.1 * day
        tags = {name: {"ndcg": control + gain}, "production": {"ndcg": control}}
        apply_decisions(project, make_decision(name), day=day, tags=tags)
        queue.record(name, gain / 10, gain / 10 - 0.0005, gain / 10 + 0.0005, by="ana")
    apply_decisions(project, make_decision("m1"), day=9, tags={"m1": {"ndcg": 0.9, "mrr": 0.5}})

    record = track_record(project, "ndcg")
    assert record.metrics[0].correlation.value == pytest.approx(1)
    assert {score.estimator for score in record.estimators} == {"dr", "ncis"}
    assert queue.entry("m1").offline.tags == pytest.approx({"ndcg": 0.11, "mrr": 0.5})
