"""The plugin in a real Airflow, over HTTP and in Chromium.

With OFFAB_SCREENSHOTS=docs/images, these tests also take the screenshots of the docs.
"""

import os
import re
import shutil
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from offab.config.project import Project
from offab.queue import Queue
from offab.results import OnlineTest
from offab.simulator import SCENARIOS, World, write_project
from scripts.local_airflow import MAIN_DAG, LocalAirflow
from tests.plugins.frames import WIDTHS, assert_no_overflow, get_plugin_frame, open_page, open_run
from tests.plugins.routes import list_routes
from tests.plugins.sample_queue import import_past_tests, make_populated_project
from tests.queue.builders import (
    UNSAFE_NAMES,
    apply_decisions,
    get_states,
    make_decision,
    make_project,
)

pytestmark = pytest.mark.services

TIMEOUT_MS = 60_000
QUEUE = "/offab/api/projects/team/queue"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    write_project(SCENARIOS["mixed"], directory / "shop")
    write_project(World(users=200, requests=1_000, candidates=2, days=1), directory / "doubled")
    log = next((directory / "doubled" / "logs").rglob("*.parquet"))
    shutil.copy(log, log.with_stem(f"{log.stem}-again"))
    make_project(directory / "team", capacity=20)
    return directory


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, served):
    env = {"AIRFLOW__SCHEDULER__TRIGGER_TIMEOUT_CHECK_INTERVAL": "1"}
    with LocalAirflow(tmp_path_factory.mktemp("airflow"), [served], env=env) as airflow:
        airflow.wait_for_dag()
        yield airflow


@pytest.fixture
def page(airflow):
    """Logged in. Fails the test on a console error, a dialog, or a request to another host."""
    errors = []

    def block_other_hosts(route):
        if urlsplit(route.request.url).netloc == urlsplit(airflow.url).netloc:
            route.continue_()
        else:
            errors.append(f"request to {route.request.url}")
            route.abort()

    def record_console_error(line):
        is_expected_status = re.search(r"status of (401|409|422)", line.text)
        if line.type == "error" and not is_expected_status:
            errors.append((line.text, line.location))

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        # An emulated colour scheme would override the one that frames take from Airflow's page.
        context = browser.new_context(viewport={"width": 1440, "height": 960}, color_scheme="null")
        context.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        context.route("**", block_other_hosts)
        context.on("console", record_console_error)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        token = airflow.create_client().headers["Authorization"].removeprefix("Bearer ")
        context.add_cookies([{"name": "_token", "value": token, "url": airflow.url}])
        yield context.new_page()
        browser.close()
    assert errors == []


def take_screenshot(page, name):
    if directory := os.environ.get("OFFAB_SCREENSHOTS"):
        page.mouse.move(0, 0)
        page.wait_for_timeout(1_000)
        page.screenshot(path=Path(directory, f"airflow-{name}.png"))


def test_trigger_a_batch_read_its_report_and_approve_a_review(airflow, served, page):
    page.goto(f"{airflow.url}/dags/{MAIN_DAG}")
    page.get_by_role("button", name="Trigger").first.click()
    form = page.get_by_role("dialog")
    form.get_by_role("combobox", name="Project").fill("shop")
    page.keyboard.press("Enter")
    form.locator("[name=element_batch]").fill("sweep")
    form.get_by_role("button", name="Trigger", exact=True).click()

    page.get_by_role("link", name="Report", exact=True).click()
    tab = get_plugin_frame(page)
    expect(tab.get_by_text("The run is in progress")).to_be_visible()
    [started] = airflow.call_api("GET", f"/dags/{MAIN_DAG}/dagRuns")["dag_runs"]
    assert (started["conf"]["project"], started["conf"]["batch"]) == ("shop", "sweep")
    assert airflow.wait(started["dag_run_id"]) == "success"

    queue = Queue.open(Project.load(served / "shop"))
    report = tab.frame_locator("iframe")
    expect(report.get_by_role("heading", level=1)).to_be_visible()
    expect(report.locator("body")).to_contain_text(queue.entries()[0].candidate)
    assert report.locator("body").evaluate("() => origin") == "null"
    tab_url = page.url
    if os.environ.get("OFFAB_SCREENSHOTS"):
        page.reload()  # to show the run as finished
        expect(report.get_by_role("heading", level=1)).to_be_visible()
    take_screenshot(page, "report")

    def get_report_link(task):
        path = f"/dags/{MAIN_DAG}/dagRuns/{quote(started['dag_run_id'])}/taskInstances/{task}"
        return airflow.call_api("GET", f"{path}/links?map_index=0")["extra_links"]["Report"]

    assert get_report_link("extract_logs") is None
    page.goto(airflow.url + get_report_link("gate_candidates"))
    expect(report.get_by_role("heading", level=1)).to_be_visible()
    assert page.url.endswith(tab_url.rpartition("/")[2])

    name = "new-items"
    apply_decisions(queue.project, make_decision(name, "review"), batch="curated")
    page.get_by_role("link", name="Queue").click()
    tab.get_by_role("link", name="shop", exact=True).click()
    row = tab.locator("#review tr", has_text=name)
    row.get_by_text("Approve", exact=True).click()
    row.get_by_label("Reason").first.fill("The new items are curated.")
    row.get_by_role("button", name="Confirm").click()
    expect(tab.get_by_role("status")).to_contain_text(f"'{name}' is queued")
    assert [entry.approved_by for entry in queue.entries(candidate=name)] == ["admin"]
    assert count_promotion_events(airflow, name) == 1


def count_promotion_events(airflow, candidate):
    events = airflow.call_api("GET", "/assets/events")["asset_events"]
    announced = [event["extra"] for event in events if event["name"] == "offab_promotions"]
    return [extra["candidates"] for extra in announced].count([candidate])


def test_a_run_that_fails_its_quality_checks_shows_which(airflow, page):
    run_id = airflow.trigger({"project": "doubled"})
    assert airflow.wait(run_id) == "failed"
    page.goto(f"{airflow.url}/dags/{MAIN_DAG}/runs/{quote(run_id)}/plugin/offab-report")
    expect(
        get_plugin_frame(page).get_by_role("link", name="doubled / sweep failed")
    ).to_be_visible()
    report = get_plugin_frame(page).frame_locator("iframe")
    expect(report.locator("body")).to_contain_text("duplicate", ignore_case=True)


def test_unsafe_names_go_through_the_pages_in_the_dark_theme(airflow, served, page):
    team = Project.load(served / "team")
    apply_decisions(team, *map(make_decision, UNSAFE_NAMES))
    page.goto(f"{airflow.url}/offab/queue")
    page.evaluate("localStorage.setItem('theme', 'dark')")
    page.goto(f"{airflow.url}/plugin/offab-candidates")
    frame = get_plugin_frame(page)
    frame.get_by_role("link", name="team", exact=True).click()
    frame.get_by_role("link", name=UNSAFE_NAMES[0]).click()
    expect(frame.get_by_role("heading", level=1)).to_contain_text(UNSAFE_NAMES[0])
    expect(frame.locator("body")).to_have_css("color", "rgb(230, 235, 245)")

    frame.get_by_role("button", name="Start test").click()
    frame.get_by_role("button", name="Confirm").click()
    row = frame.locator("#running tr", has_text=UNSAFE_NAMES[0])
    row.get_by_role("button", name="Record result").click()
    for label, value in (("Uplift", "3%"), ("Low", "-1%"), ("High", "7%")):
        row.get_by_label(label, exact=True).fill(value)
    row.get_by_role("button", name="Confirm").click()
    expect(frame.locator("#finished")).to_contain_text("-1.0% to +7.0%")
    with page.expect_download() as download:
        frame.get_by_role("link", name="Export CSV").click()
    assert '"\'=1+1"' in download.value.path().read_text()


def test_each_page_and_form_fits_a_phone_and_a_laptop(airflow, served, page):
    long_name = "two_tower_" * 12
    make_populated_project(served / "wide", long_name)
    paths = ["queue?", "candidates?", "track-record?", f"candidate?name={long_name}&"]
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        for path in paths:
            page.goto(f"{airflow.url}/offab/{path}project=wide")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.get_by_role("button", name="Record an online result").click()
        box = page.locator(":popover-open").bounding_box()
        assert 0 <= box["x"] <= width - box["width"] and 0 <= box["y"] <= 800 - box["height"]


def test_the_navigation_keeps_the_project(airflow, served, page):
    project = make_populated_project(served / "example")
    page.goto(f"{airflow.url}/plugin/offab-queue")
    frame = get_plugin_frame(page)
    frame.get_by_role("link", name="example", exact=True).click()
    expect(frame.get_by_role("alert")).to_contain_text("chance can't explain")
    take_screenshot(page, "queue")
    import_past_tests(project)
    for name in ("Candidates", "Track record"):
        page.get_by_role("link", name=name).click()
        expect(frame.get_by_role("heading", level=1)).to_have_text(f"{name} example")
    take_screenshot(page, "track-record")


@pytest.mark.parametrize("width", WIDTHS)
def test_the_pages_show_a_broken_guardrail_and_the_metrics(airflow, served, page, width):
    name = f"outcomes-{width}"
    project = make_populated_project(served / name)
    import_past_tests(project)
    plan = OnlineTest(users_per_group=900, days=28, uplift=0.008, is_feasible=False)
    apply_decisions(project, make_decision("tiny", "review", online_test=plan), batch="tiny")

    for page_name in ("candidates", "track-record", "queue"):
        frame = open_page(page, airflow, page_name, width, name)
        row = frame.locator("tr", has_text="clickbait-v2").first
        expect(row).to_contain_text("broke the guardrail order")
        expect(row.locator(".badge.won")).to_have_count(0)
        assert_no_overflow(frame)
    expect(frame.locator("#finished")).to_contain_text("against control")
    expect(frame.locator("#review")).to_contain_text("detect no less than +16.0%")
    assert frame.locator("#review .reason").first.bounding_box()["width"] > 0.7 * width

    frame = open_page(page, airflow, "track-record", width, name)
    expect(frame.locator("#estimators tr", has_text="trusted").first).to_contain_text("ndcg")
    expect(frame.locator("#estimators")).to_contain_text("offab: dr")
    frame.get_by_role("combobox", name="recall").select_option(label="leave out")
    frame.get_by_role("button", name="Compare").click()
    expect(frame.locator("#metrics circle")).to_have_count(12)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_tests_arm_day_and_result_are_validated_and_corrected(airflow, served, page, width):
    name = f"corrections-{width}"
    project = make_project(served / name, arms="arm")
    apply_decisions(project, make_decision("a"))
    queue = Queue.open(make_project(project.root, arms="arm", name=name))
    frame = open_page(page, airflow, "queue", width, name)
    form = frame.locator(":popover-open")

    def submit_form(button, **fields):
        frame.get_by_role("button", name=button).click()
        for field, value in fields.items():
            form.locator(f"[name={field}]").fill(value)
        form.get_by_role("button", name="Confirm").click()

    submit_form("Start test", arm="control")
    expect(frame.get_by_role("alert")).to_contain_text("names the control")
    frame.get_by_role("link", name=f"The queue of {name}").click()
    submit_form("Start test", first_day="0026-12-16")
    expect(form.locator("[name=first_day]:invalid")).to_be_visible()
    form.get_by_role("button", name="Cancel").click()
    submit_form("Start test", first_day="2026-03-02")
    submit_form("Amend", arm="B", first_day="2026-03-04")
    expect(frame.locator("#running")).to_contain_text("since 2026-03-04, as the arm B")
    assert_no_overflow(frame)

    queue.record("a", "3%", "1%", "5%", by="platform")
    frame.get_by_role("link", name="a", exact=True).first.click()
    submit_form("Record an online result", uplift="4%", low="2%", high="6%")
    frame.get_by_label("Replace the recorded result").check()
    frame.get_by_label("order").check()
    frame.get_by_role("button", name="Confirm").click()
    expect(frame.get_by_role("status")).to_contain_text("broke the guardrail order")


@pytest.mark.parametrize("width", WIDTHS)
def test_two_tabs_approve_once_and_a_signed_out_one_signs_in(airflow, served, page, width):
    name = f"tabs-{width}"
    apply_decisions(make_project(served / name), make_decision(name, "review"))
    airflow.wait_for_dag("offab_example_launch")
    frames = [
        open_page(tab, airflow, "queue", width, name) for tab in (page.context.new_page(), page)
    ]
    for frame in frames:
        frame.get_by_role("button", name="Approve").click()
    for frame in frames:
        frame.get_by_role("button", name="Confirm").click()
        expect(frame.get_by_role("status")).to_contain_text("is queued")
    assert count_promotion_events(airflow, name) == 1

    page.context.pages[1].close()
    page.context.clear_cookies()
    frame.get_by_role("link", name="Candidates").click()
    frame.get_by_role("link", name="Sign in").click()
    frame.locator("[name=username]").fill("admin")
    frame.locator("[name=password]").fill(airflow.passwords["admin"])
    frame.locator("button[type=submit]").click()
    expect(frame.get_by_role("heading", level=1)).to_have_text(f"Candidates {name}")


def test_a_studys_tab_shows_why_it_failed_until_it_is_corrected(airflow, served, page):
    dag_id, study = "offab_study_analysis", "metrics: [recall]\nkpis: {ctr: {rate: clicks/views}}\n"
    for name in ("shop", "team"):
        (served / name / "studies").mkdir()
        (served / name / "studies/ranking.yaml").write_text(study + "results: {path: [")

    def expect_report(run_id, state, text):
        assert airflow.wait(run_id, dag_id) == state
        for width in WIDTHS:
            frame, report = open_run(page, airflow, run_id, width, dag_id)
            expect(report).to_contain_text(text)
            expect(frame.locator(".badge.reject")).to_have_count(int(state == "failed"))

    expect_report(airflow.trigger({}, dag_id), "failed", "as Project: shop, team")
    run_id = airflow.trigger({"project": "team"}, dag_id)
    expect_report(run_id, "failed", "line 3")
    (served / "team/studies/ranking.yaml").write_text(study + "results: {path: results.csv}")
    rows = (f"g{index},0.{30 + index},{3_000 + 100 * index},100000" for index in range(5))
    (served / "team/results.csv").write_text("\n".join(["group,recall,clicks,views", *rows]))
    airflow.call_api(
        "POST", f"/dags/{dag_id}/clearTaskInstances", {"dag_run_id": run_id, "dry_run": False}
    )
    expect_report(run_id, "success", "track record")


def test_a_user_recovers_from_a_stale_page_an_invalid_result_and_a_logout(airflow, served, page):
    project = make_project(served / "errors")
    apply_decisions(project, make_decision("a", "review"), make_decision("b"))
    queue, admin = Queue.open(project), airflow.create_client()

    def click_button(name, **options):
        page.get_by_role("button", name=name).first.click(**options)

    page.goto(f"{airflow.url}/offab/queue?project=errors")
    admin.post("/offab/api/projects/errors/queue/withdraw", json={"candidate": "a"})
    click_button("Approve")
    click_button("Confirm")
    page.get_by_role("alert").wait_for()
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("modified concurrently")
    assert queue.entry("a").withdrawn_by == "admin"

    page.get_by_role("link", name="The queue of errors").click()
    click_button("Start test")
    click_button("Confirm", click_count=2, delay=20)
    expect(page.get_by_role("status")).to_contain_text("'b' is running")

    click_button("Record result")
    for label, value in (("Uplift", "0.4"), ("Low", "0.1"), ("High", "0.7")):
        page.get_by_label(label, exact=True).fill(value)
    click_button("Confirm")
    expect(page.get_by_role("alert")).to_contain_text("implausibly large")
    page.get_by_label("really is this large").check()
    page.context.clear_cookies()
    click_button("Confirm")
    expect(page.get_by_role("heading")).to_have_text("You are signed out")
    assert queue.entry("b").state == "running"
    page.get_by_role("link", name="Sign in").click()
    page.fill("[name=username]", "admin")
    page.fill("[name=password]", airflow.passwords["admin"])
    page.click("button[type=submit]")
    expect(page.get_by_role("heading", level=1)).to_have_text("Experiment queue errors")


def test_every_route_answers_401_without_a_login(airflow):
    client = airflow.create_client(None)
    statuses = {
        client.request(method, f"/offab{path}").status_code for method, path in list_routes()
    }
    assert statuses == {401}
    assert {client.get(f"/offab/{path}").status_code for path in ("docs", "openapi.json")} == {404}


def test_neither_a_viewer_nor_another_site_can_change_the_queue(airflow, served):
    team = Project.load(served / "team")
    apply_decisions(team, make_decision("guarded"), batch="guards")
    body = {"candidate": "guarded"}
    viewer, admin = airflow.create_client("viewer"), airflow.create_client("admin")
    browser = airflow.create_client(None)
    browser.cookies["_token"] = admin.headers["Authorization"].removeprefix("Bearer ")

    for client in (viewer, browser):
        assert "guarded" in client.get("/offab/queue?project=team").text
    attempts = [
        (viewer, {}),
        (viewer, {"Sec-Fetch-Site": "same-origin"}),
        (browser, {"Sec-Fetch-Site": "cross-site"}),
        (browser, {"Origin": "https://other.example"}),
        (browser, {}),
    ]
    for client, headers in attempts:
        for action in ("approve", "claim", "record", "withdraw"):
            form = client.post(f"/offab/queue/{action}?project=team", data=body, headers=headers)
            rest = client.post(f"{QUEUE}/{action}", json=body, headers=headers)
            assert (form.status_code, rest.status_code) == (403, 403)
    assert get_states(team)["guarded"] == "queued"
    assert admin.post(f"{QUEUE}/withdraw", json=body).json()["withdrawn_by"] == "admin"


def make_connection(postgres_url, name):
    url = urlsplit(postgres_url)
    address = {"host": url.hostname, "port": url.port, "schema": url.path[1:]}
    login = {"login": url.username, "password": url.password}
    return {"connection_id": name, "conn_type": "postgres", **address, **login}


def test_the_pages_reach_a_postgresql_queue_through_a_connection(
    airflow, served, postgres_url, monkeypatch
):
    monkeypatch.setenv("QUEUE_URL", postgres_url)
    apply_decisions(make_project(served / "remote", url="${QUEUE_URL}"), make_decision("a"))
    make_project(served / "remote", connection="queue")
    admin, path = airflow.create_client(), "/offab/api/projects/remote/queue"
    assert "no connection 'queue'" in admin.get(path).json()["detail"]

    connection = make_connection(postgres_url, "queue")
    airflow.call_api("POST", "/connections", connection | {"password": "mistyped"})
    refused = admin.get(path)
    assert (refused.status_code, "mistyped" in refused.text) == (503, False)

    airflow.call_api("PATCH", "/connections/queue", connection)
    assert admin.post(f"{path}/claim").json()["candidate"] == "a"


def test_review_questions_follow_a_postgresql_queue(
    airflow, served, page, postgres_url, monkeypatch
):
    monkeypatch.setenv("QUEUE_URL", postgres_url)
    project = make_project(served / "asked", url="${QUEUE_URL}")
    names = ["late", "pending", "settled"]
    apply_decisions(project, *(make_decision(name, "review") for name in names))
    make_project(project.root, connection="asked")
    connection, queue = make_connection(postgres_url, "asked"), Queue.open(project)
    airflow.call_api("POST", "/connections", connection)
    airflow.wait_for_dag("offab_review")
    [asset] = airflow.call_api("GET", "/assets?name_pattern=offab_reviews")["assets"]
    extra = {"project": "asked", "candidates": names}
    airflow.call_api("POST", "/assets/events", {"asset_id": asset["id"], "extra": extra})

    def wait_for_question(name, state="awaiting_input", body_text=""):
        def find_questions():
            details = airflow.call_api("GET", "/dags/offab_review/dagRuns/~/hitlDetails")[
                "hitl_details"
            ]
            matching = [
                item for item in details if item["subject"] == f"Test {name} online in asked?"
            ]
            return [
                item
                for item in matching
                if item["task_instance"]["state"] == state and body_text in item["body"]
            ]

        return airflow.wait_until(find_questions, f"the question on {name} to be {state}")[0]

    def submit_answer(name, choice):
        task = wait_for_question(name)["task_instance"]
        path = f"/dags/offab_review/dagRuns/{quote(task['dag_run_id'])}/taskInstances/ask"
        airflow.call_api(
            "PATCH", f"{path}/{task['map_index']}/hitlDetails", {"chosen_options": [choice]}
        )

    for name in names:
        wait_for_question(name)
    admin, rest = airflow.create_client(), "/offab/api/projects/asked/queue"
    admin.post(f"{rest}/withdraw", json={"candidate": "settled"}).raise_for_status()
    wait_for_question("settled", "skipped")

    # A change to another version expires the timeout early, and the question stays open.
    apply_decisions(project, make_decision("pending", "review", code="news"), day=2)
    apply_decisions(project, make_decision("pending", version="2"), batch="other")
    admin.post(f"{rest}/withdraw", json={"candidate": "pending", "version": "2"}).raise_for_status()
    wait_for_question("pending", body_text="news")

    queue.approve("late", by="bo")
    queue.claim("late", by="platform")
    submit_answer("late", "Withdraw")
    wait_for_question("late", "failed")
    for width in WIDTHS:
        audit_log = open_page(page, airflow, "queue", width, "asked").locator("#audit-log")
        expect(audit_log).to_contain_text("The answer Withdraw wasn't applied. 'late' is running")

    # An approval that fills the queue adds a warning to the open questions.
    make_project(project.root, connection="asked", capacity=1)
    apply_decisions(project, make_decision("filler", "review"), batch="filler")
    admin.post(f"{rest}/approve", json={"candidate": "filler"}).raise_for_status()
    wait_for_question("pending", body_text="Warning")
    queue.withdraw("filler", by="bo")

    airflow.call_api("PATCH", "/connections/asked", connection | {"password": "mistyped"})
    submit_answer("pending", "Approve")
    airflow.wait_until(
        lambda: list_retrying_tasks(airflow), "the task to fail on the database connection"
    )
    airflow.call_api("PATCH", "/connections/asked", connection)
    airflow.wait_until(lambda: queue.entry("pending", "1").approved_by == "admin", "the retry")
    assert queue.entry("late").state == "running"


def list_retrying_tasks(airflow):
    path = "/dags/offab_review/dagRuns/~/taskInstances?state=up_for_retry"
    return airflow.call_api("GET", path)["task_instances"]
