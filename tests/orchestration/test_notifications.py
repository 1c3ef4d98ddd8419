import re

import pytest

from offab.errors import InputError
from offab.orchestration.notifications import Notice, format_decision, send_notice
from offab.queue import Entry, Queue, VerdictRecord, apply_run
from offab.report.html import render_report
from offab.results.online import OnlineFindings
from tests.queue.builders import make_decision, make_progress, make_project, make_result

NOTICE = Notice("shop/sweep", False, "5 promoted.", "/offab/report", "/dags/offline_ab_test")


def test_the_named_function_gets_the_notice(monkeypatch, capsys):
    monkeypatch.setenv("OFFAB_NOTIFY", "builtins:print")
    send_notice(NOTICE)
    assert capsys.readouterr().out == f"{NOTICE}\n"


@pytest.mark.parametrize("target", ["no_such_module:send", "json:send", "not a name"])
def test_a_hook_that_cannot_be_imported_is_named(monkeypatch, target):
    monkeypatch.setenv("OFFAB_NOTIFY", target)
    with pytest.raises(InputError, match=f"OFFAB_NOTIFY is '{target}'"):
        send_notice(NOTICE)


@pytest.mark.parametrize(
    ("guardrail", "phrase", "badge"),
    [("kept", "it won", "won"), ("broken", "it broke a guardrail", "broken")],
)
def test_a_complete_tests_outcome_is_in_the_notice_and_the_report(guardrail, phrase, badge):
    [record] = VerdictRecord.list_from_result(make_result(make_decision("a")))
    entry = Entry.from_verdict(record, "running").replace(arm="a")
    tests = [make_progress(entry, 9, "complete", guardrail=guardrail)]
    result = make_result(make_decision("a"), online=OnlineFindings(tests=tests))
    assert f"is complete, and {phrase}: click changed by +10.0%" in format_decision(result)
    assert re.search(r"<h3>a <span[^>]*>(\w+)", render_report(result))[1] == badge


def test_the_headline_accounts_for_every_promotion(tmp_path):
    project, result = make_project(tmp_path), make_result(*map(make_decision, "abc"))
    apply_run(project, result)
    Queue.open(project).claim("a", by="ana")
    text = format_decision(result.model_copy(update={"queue": apply_run(project, result)}))
    assert text.startswith("Test 2 of the 3 candidates online")
    assert text.endswith("Also promoted: 1 already being tested.")
