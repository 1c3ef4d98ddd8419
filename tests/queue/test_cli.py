import csv
import io
import json

import pytest
from typer.testing import CliRunner

from offab.cli import app
from offab.errors import InputError
from tests.queue.builders import UNSAFE_NAMES, apply_decisions, make_decision, make_project


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "shop")


@pytest.fixture
def run_command(project):
    def call(command, *arguments):
        argv = ["queue", command, str(project.root), *map(str, arguments)]
        return CliRunner().invoke(app, argv, catch_exceptions=False, env={"COLUMNS": "160"}).stdout

    return call


def parse_states(text):
    return {entry["candidate"]: entry["state"] for entry in json.loads(text)}


def test_a_project_with_no_queue_lists_nothing_and_gets_no_file(project, run_command):
    assert json.loads(run_command("list", "--json")) == []
    assert run_command("list") == "No entries.\n"
    assert run_command("export").count("\n") == 1
    assert [file.name for file in project.root.iterdir()] == ["offab.yaml"]


def test_the_list_shows_reviews_and_withdrawn_entries_only_on_request(project, run_command):
    apply_decisions(project, make_decision("a"), make_decision("b", "review"), make_decision("c"))
    run_command("withdraw", "c")

    assert parse_states(run_command("list", "--json")) == {"a": "queued"}
    assert parse_states(run_command("list", "--json", "--state", "review")) == {"b": "review"}
    assert len(parse_states(run_command("list", "--json", "--all"))) == 3
    table = run_command("list")
    assert all(text in table for text in ("+8.0%", "12,000 users", "1 awaiting review"))
    with pytest.raises(InputError, match="Did you mean 'queued'"):
        run_command("list", "--state", "queue")


def test_an_entrys_lifecycle_on_the_command_line(project, run_command, tmp_path):
    apply_decisions(project, make_decision("a", "review"))
    assert run_command("claim", "--json") == "null\n"
    assert (
        run_command("approve", "a", "--by", "ana", "--reason", "Fine")
        == "'a' is queued. Approved: Fine\n"
    )
    assert json.loads(run_command("claim", "--json", "--experiment", "exp-1"))["state"] == "running"
    assert "+2.0%" in run_command("record", "a", "--uplift", "2%", "--low", "-1%", "--high", "5%")

    run_command("export", "--audit-log", "--out", tmp_path / "log.json")
    events = json.loads((tmp_path / "log.json").read_text())
    assert [event["to_state"] for event in events] == ["review", "queued", "running", "finished"]
    assert events[1]["actor"] == "ana"
    [row] = csv.DictReader(io.StringIO(run_command("export")))
    assert float(row["online_uplift_low"]) == pytest.approx(-0.0005)
    assert (row["ncis_uplift"], row["experiment"]) == ("0.002", "exp-1")


@pytest.mark.parametrize(
    "name", [*UNSAFE_NAMES, "[bold]:smile:", "@SUM(1)", " +1", "-2", 'a,"b";=1']
)
def test_unsafe_names_are_treated_as_text(project, run_command, name):
    apply_decisions(project, make_decision(name))
    assert name in run_command("list")
    run_command("withdraw", "--by", name, "--", name)
    escaped = f"'{name}" if name.lstrip()[0] in "=+-@" else name
    [entry] = csv.DictReader(io.StringIO(run_command("export")))
    *_, event = csv.DictReader(io.StringIO(run_command("export", "--audit-log")))
    assert entry["candidate"] == entry["withdrawn_by"] == event["actor"] == escaped
