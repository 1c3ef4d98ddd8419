import io

import pytest
from rich.console import Console

from offab.report.candidates import group_by_candidate
from offab.report.terminal import print_explanation, print_results
from tests.report.samples import (
    UNSAFE_NAMES,
    make_batch_result,
    make_decision,
    make_full_result,
    make_result,
    make_result_with_name,
)


def capture_results(result, **options):
    console = Console(file=io.StringIO(), width=80, force_terminal=False)
    print_results(result, console, **options)
    return console.file.getvalue()


def test_table_shows_the_true_uplift_beside_the_estimate():
    text = capture_results(make_batch_result(3), truth={"m1": 0.0075})

    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in text.splitlines() if line}
    assert rows["m1"] == "promote +16.0% +12.0% to +20.0% +15.0%"
    assert rows["faulty:"] == "Its table has no column 'score'."
    assert rows["Report:"] == "runs/run-1/sweep/report.html"


def test_output_has_probabilities_assumptions_placements_and_alerts():
    text = " ".join(capture_results(make_full_result()).split())

    for part in "Better", "never randomises", "ana withdrew it.", "Stop it.", "price is positive":
        assert text.count(part) == 1


def test_long_name_wraps_without_truncating_numbers():
    text = capture_results(make_result([make_decision("x" * 200)]))

    assert max(map(len, text.splitlines())) <= 80
    assert "+6.0% to +14.0%" in text


def test_large_batch_is_truncated_with_a_note():
    assert "40 more are in the report." in capture_results(make_batch_result(100, days=1))


@pytest.mark.parametrize("name", [*UNSAFE_NAMES, ":smile:"])
def test_names_are_not_parsed_as_markup(name):
    run, console = (
        make_result_with_name(name),
        Console(file=io.StringIO(), width=200, force_terminal=False),
    )
    print_explanation(run, group_by_candidate(run)[0], console)

    assert f"{name}: promote" in console.file.getvalue()
    assert f"Queued: {name}." in capture_results(run)


def test_escape_codes_are_removed():
    assert "\x1b" not in capture_results(make_result_with_name("\x1b[2Jwiped"))
