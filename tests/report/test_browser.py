import shutil

import pytest
from playwright.sync_api import sync_playwright

from offab.report.comparison import find_comparison
from offab.report.html import render_report
from tests.report.samples import (
    UNSAFE_NAMES,
    make_batch_result,
    make_decision,
    make_full_result,
    make_result,
    make_result_with_name,
)

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that opens a report. A console message, error or request fails the test."""
    file, events = tmp_path / "report.html", []
    page = browser.new_page()
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda payload: events.append(payload))
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))

    def load_record(record):
        file.write_text(render_report(record), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield load_record
    page.close()
    assert events == []


def test_table_sorts_numerically_with_unknown_values_last(open_report):
    page = open_report(make_batch_result(12))
    names = page.locator("table.sortable a.name")
    best_first = [f"m{rank}" for rank in range(1, 12)]

    page.get_by_role("button", name="Uplift").click()
    assert names.all_inner_texts() == [*reversed(best_first), "faulty"]
    page.get_by_role("button", name="Uplift").click()
    assert names.all_inner_texts() == [*best_first, "faulty"]
    page.get_by_role("button", name="Candidate").click()
    assert names.all_inner_texts() == ["faulty", *best_first]


def test_forest_plot_label_expands_the_candidates_evidence(open_report):
    page = open_report(make_batch_result(12))
    chart = page.locator("#candidate-7").get_by_text("Sensitivity to the cap")

    assert not chart.is_visible()
    page.locator(".forest").first.get_by_text("m7").click()
    assert chart.is_visible()


@pytest.mark.parametrize("direction", ["up", "down"])
def test_comparison_in_the_page_equals_the_compare_command(open_report, direction):
    run = make_full_result(directions={"click": direction})
    page, names = open_report(run), [decision.candidate for decision in run.decisions]

    for first, second in (names[9], names[2]), (names[0], names[11]):
        for select, name in zip(
            page.locator("#compare select").all(), (first, second), strict=True
        ):
            select.select_option(label=name)
        sentence = find_comparison([run], first, second).format_lines()[0]
        assert sentence.endswith(page.locator("output").inner_text())
    page.locator("#compare select").last.select_option(label=names[0])
    assert page.locator("output").inner_text().startswith("0% (95% interval 0% to 0%). The log can")


@pytest.mark.parametrize(
    "record",
    [
        make_batch_result(50),
        make_full_result(),
        make_result([make_decision("w" * 200)]),
        make_result_with_name(UNSAFE_NAMES[0]),
    ],
    ids=["50", "full", "long", "markup"],
)
def test_page_fits_a_360_pixel_viewport(open_report, record):
    page = open_report(record)
    page.set_viewport_size({"width": 360, "height": 740})

    assert page.locator("html").evaluate("html => html.scrollWidth") == 360
    assert any(
        decision.candidate in page.locator("h1").inner_text() for decision in record.decisions
    )
