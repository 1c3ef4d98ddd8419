import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab import results as r
from offab.report.html import render_report, render_summary
from tests.report import samples
from tests.report.helpers import ParsedPage
from tests.report.samples import (
    RECORD_FIELDS,
    make_batch_result,
    make_decision,
    make_full_result,
    make_invalid_decision,
    make_result,
)


def parse_report(record):
    return ParsedPage(render_report(record))


def test_report_starts_with_the_headline_and_the_funnel():
    text = parse_report(make_batch_result(50)).text

    summary_text = text[: text.index("Uplift in click")]
    assert "Test 5 of the 50 candidates online: the best, m1," in summary_text
    assert "50 evaluated 49 judged 32 not rejected 5 promoted" in summary_text
    assert "12,345 users in each group for 9 days" in summary_text


def test_every_estimated_candidate_has_all_charts():
    text = parse_report(make_batch_result(4)).text

    titles = "Agreement between estimators", "Sensitivity to the cap", "Weight, up to"
    for title in (*titles, "Uplift by day", "Uplift by position", "Uplift by device"):
        assert text.count(title) == 3
    assert "Not drawn: 1 candidate with no estimate" in text
    assert "The dashed line is the worst change allowed, -5.0%" in text
    assert "AUC 0.710" in text
    assert "gate: {top: 5}" in text


def test_report_of_50_candidates_and_365_days_is_under_5_megabytes():
    assert len(render_report(make_batch_result(50, days=365)).encode()) < 5_000_000


def test_large_batch_lists_all_candidates_and_plots_the_top_and_selected_ones():
    held = [make_decision(f"m{n}", "hold") for n in range(100)]
    html = render_report(
        make_result([*held, make_decision("late", "review")], diagnostics=[], estimates=[])
    )

    forest = ParsedPage(html[html.index('id="uplifts"') : html.index('id="verdicts"')])
    assert forest.get_attribute_values("href") == [f"#candidate-{n}" for n in [*range(1, 61), 101]]
    assert ParsedPage(html).text.count("Why m99.") == 2


def test_links_are_internal_and_no_resource_is_loaded():
    page = parse_report(make_batch_result(8))

    targets = {f"#{name}" for name in page.get_attribute_values("id")}
    assert set(page.get_attribute_values("href")) - targets == {"data:,"}
    assert page.get_attribute_values("src") == page.get_attribute_values("style") == []


@pytest.mark.parametrize("name", samples.UNSAFE_NAMES)
def test_names_are_escaped(name):
    def get_structure(html):
        return [(tag, list(attributes)) for tag, attributes in ParsedPage(html).elements]

    for render in render_report, render_summary:
        html = render(samples.make_result_with_name(name))
        assert get_structure(html) == get_structure(render(samples.make_result_with_name("plain")))
        assert name in ParsedPage(html).text


def test_estimate_without_an_interval_is_labelled():
    decision = make_decision("m", "review", uplift_low=None, uplift_high=None, guardrails=[])
    text = parse_report(make_result([decision], estimates=[], diagnostics=[])).text

    assert "This log gives no valid intervals" in text
    assert "+10.0% (no valid interval)" in text
    assert "luck" not in text


def test_unreliable_estimate_has_a_warning_and_no_p_value():
    text = parse_report(make_result([make_decision("m", "unreliable")])).text

    assert "Trust neither the dot nor the line" in text
    assert "p-value" not in text


def test_promoted_candidates_are_listed_first():
    page = parse_report(
        make_result(
            [make_decision("bait", "reject"), make_decision("new", "review"), make_decision("m")]
        )
    )

    assert page.get_attribute_values("href")[1:3] == ["#candidate-3", "#candidate-2"]
    assert [attributes["id"] for _, attributes in page.elements if "open" in attributes] == [
        "candidate-3"
    ]


def test_zero_baseline_gives_absolute_uplifts():
    text = parse_report(
        make_result([make_decision("m", guardrails=[])], production={"click": 0})
    ).text

    assert "in the metric's own units" in text
    assert "+0.005 (95% interval +0.003 to +0.007)" in text


def test_unseen_items_are_shown_with_their_break_even_rate():
    support = r.Support(unseen_share=0.25, break_even_rate=0.031, uplift_if_worst=-0.01)
    text = parse_report(make_result([make_decision("m", "review", support=support)])).text

    assert "25.0% of its recommendations" in text
    assert "ties production if click on those items is 0.031" in text
    assert "-20.0% at worst." in text


def test_only_the_first_line_of_a_message_is_rendered():
    reason = r.Reason(code="invalid_input", message="A score is missing.\nuser 4711, item 9")
    invalid_decision = make_invalid_decision("m").model_copy(update={"reasons": [reason]})
    run = make_result([invalid_decision], notices=[reason])
    failure = r.RunFailure(**RECORD_FIELDS, message=reason.message)

    for html in render_report(run), render_summary(run), render_report(failure):
        assert "A score is missing." in html
        assert "4711" not in html


def test_failed_quality_check_is_shown_without_the_error_message():
    check = r.QualityCheck(name="click is 0 or 1", passed=False, failing_rows=1200)
    quality = [*RECORD_FIELDS["quality"], check]
    text = parse_report(
        r.RunFailure(**RECORD_FIELDS | {"quality": quality}, message="user 4711")
    ).text

    assert "the log failed 1 quality check." in text
    assert "click is 0 or 1 failed 1,200" in text
    assert "4711" not in text


def test_uplifts_are_relative_to_the_baseline_which_is_named_only_if_it_differs():
    text = parse_report(make_result([make_decision("m")], baseline={"click": 0.0625})).text

    assert "+8.0% (95% interval +4.8% to +11.2%)" in text
    assert "Production's click is 0.05 per item shown. Uplifts are against the baseline" in text
    assert (
        "baseline"
        not in parse_report(make_result([make_decision("m")], baseline={"click": 0.05})).text
    )


def test_summary_shows_queue_placements_assumptions_and_alerts():
    run = make_full_result()
    summary_text = parse_report(run).text.partition("Uplift in click")[0]

    assert f"Test {run.decisions[1].candidate} online, and review 2 more" in summary_text
    assert summary_text.count("The test needs") == 3  # not for the one that was withdrawn
    for part in (
        "ana withdrew it.",
        "It is number 2 in the queue.",
        "Before you approve any review: Production never randomises",
        "Online test of ranker: It lowers order. What to do: Stop it.",
        "-10.0% broken",
        "Warning: the check 'price is positive' failed on 12 rows.",
    ):
        assert part in summary_text


def test_evidence_shows_the_estimator_biases_and_charts():
    text = parse_report(make_full_result()).text

    for part in (
        "dr_pooled (doubly robust, with weights pooled over positions)",
        "The reward model's error: -1.6% to +0.8%.",
        "that it truly beats the baseline",
        "Position 3: 50%",
        "blend: alpha The best variant has alpha = 1.",
        "blend: boost",
    ):
        assert part in text


@pytest.mark.parametrize("code", ["worse_than_production", "breaks_guardrail", "another"])
def test_rejected_candidate_has_a_remedy(code):
    rejected = make_decision("m", "reject", reasons=[r.Reason(code=code, message="It is bad.")])
    assert (
        "It is bad. What to do: Don't test it as it is."
        in parse_report(make_result([rejected])).text
    )


@pytest.mark.parametrize(
    ("run_id", "name"), [("cli-1", "--date"), ("manual__1", 'the form\'s "Last day" field')]
)
def test_remedy_names_the_option_or_the_airflow_field_without_backticks(run_id, name):
    message = "Change --date or `log.window_days`, and see `offab check --date 2026-03-01`."
    text = parse_report(r.RunFailure(**RECORD_FIELDS | {"run_id": run_id}, message=message)).text

    assert f"Change {name} or log.window_days , and see offab check --date 2026-03-01" in text


def test_quality_warning_is_not_reported_as_the_cause_of_a_failure():
    quality = [r.QualityCheck(name="price is positive", passed=False, is_warning=True)]
    text = parse_report(
        r.RunFailure(**RECORD_FIELDS | {"quality": quality}, message="A file is gone.")
    ).text

    assert "an input is invalid. A file is gone." in text


numbers = st.none() | st.floats()
uplifts = dict.fromkeys(["uplift", "uplift_low", "uplift_high"], numbers)
names = st.sampled_from(["a", "b"])
counts = st.integers(0, 10**9)
decisions = st.builds(
    r.Decision,
    candidate=names,
    version=names,
    reasons=st.just([]),
    expected_uplift=numbers,
    p_value=numbers,
    chance_better=numbers,
    biases=st.lists(st.builds(r.Bias, name=names), max_size=1),
    sweep=st.none() | names,
    parameters=st.fixed_dictionaries({"a": st.floats(-1e9, 1e9) | names}),
    guardrails=st.lists(st.builds(r.Guardrail, metric=names, **uplifts), max_size=1),
    support=st.none() | st.builds(r.Support, break_even_rate=numbers, uplift_if_best=numbers),
    **uplifts,
)
slices = st.builds(r.Slice, dimension=st.sampled_from(["day", "a"]), label=names, **uplifts)
diagnostics = st.builds(
    r.Diagnostics,
    candidate=names,
    weights=st.lists(st.builds(r.WeightBin, rows=counts), max_size=2),
    by_cap=st.lists(st.builds(r.CapPoint, **uplifts), max_size=2),
    slices=st.lists(slices, max_size=3),
)


@given(st.lists(decisions, min_size=1, max_size=3), st.lists(diagnostics, max_size=2), st.floats())
def test_missing_and_extreme_values_render_as_a_number_or_a_dash(
    drawn_decisions, drawn_diagnostics, production
):
    changes = {
        "decisions": drawn_decisions,
        "diagnostics": drawn_diagnostics,
        "production": {"click": production},
    }
    run = make_result([]).model_copy(update=changes)

    body = render_report(run).partition("<main>")[2].partition("</main>")[0]
    assert not re.findall(r"\b(?:None|nan|inf)\b", body + render_summary(run))


def test_rendering_imports_no_numeric_library():
    code = (
        "import sys, offab.report.html, offab.report.terminal, offab.simulator;"
        "print(*{'numpy', 'pandas', 'pyarrow', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
