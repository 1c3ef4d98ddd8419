"""The pages and REST, with a fake of Airflow's login. test_in_airflow.py has the real one."""

import html
import os
import re
from dataclasses import replace

import pytest
from fastapi import FastAPI, HTTPException, Request
from fastapi.testclient import TestClient

from offab.queue import Queue, apply_run, record_progress
from offab.results import OnlineTest, QualityCheck, RunFailure
from offab.storage import archive
from tests.plugins.routes import list_routes
from tests.plugins.sample_queue import import_past_tests
from tests.queue.builders import (
    UNSAFE_NAMES,
    apply_decisions,
    get_states,
    make_decision,
    make_progress,
    make_project,
    make_result,
    store_screenable_result,
)

QUEUE = "/api/projects/shop/queue"
BROWSER = {"accept": "text/html", "sec-fetch-site": "same-origin"}


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFAB_PROJECTS", str(tmp_path / "served"))
    make_project(tmp_path / "served" / "video")
    return make_project(tmp_path / "served" / "shop")


@pytest.fixture
def announced():
    return []


@pytest.fixture
def client(shop, tmp_path, announced):
    from offab_pages.app import create_app
    from offab_pages.host import Host, User

    def get_user(request: Request):
        name = request.headers.get("authorization", "")[7:] or request.cookies.get("user")
        if not name:
            raise HTTPException(401)
        return User(name, can_edit=name != "viewer")

    host = Host(
        get_user,
        is_run_active=lambda _, run_id: run_id == "active",
        get_connection_uri=lambda name: f"sqlite:///{tmp_path}/{name}.db",
        announce_promotion=announced.append,
        base_url="https://airflow.example/",
    )
    return TestClient(create_app(host), cookies={"user": "ana"}, headers=BROWSER)


def test_every_route_needs_a_login(client):
    client.cookies.clear()
    assert {client.request(*route).status_code for route in list_routes()} == {401}


def test_a_viewer_reads_and_is_offered_and_allowed_no_change(shop, client):
    apply_decisions(shop, make_decision("a", "review"))
    assert "Approve" in client.get("/queue").text
    client.cookies = {"user": "viewer"}
    assert "<form" not in client.get("/queue").text + client.get("/candidate?name=a").text
    changes = [path for method, path in list_routes() if method == "POST"]
    assert {client.post(path, json={"candidate": "a"}).status_code for path in changes} == {403}


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"sec-fetch-site": "same-origin"}, True),
        ({"sec-fetch-site": "same-site"}, False),
        ({"sec-fetch-site": "cross-site", "origin": "http://testserver"}, False),
        ({"origin": "http://testserver"}, True),
        ({"origin": "https://airflow.example"}, True),
        ({"origin": "http://testserver.other.example"}, False),
        ({"origin": "http://testserver:81"}, False),
        ({"origin": "null"}, False),
        ({"authorization": "Bearer ana"}, True),
        ({}, False),
    ],
)
def test_a_request_from_another_site_changes_nothing(shop, client, headers, allowed):
    apply_decisions(shop, make_decision("a"), make_decision("b"))
    client.headers = headers
    client.post("/queue/withdraw", data={"candidate": "a"})
    client.post(f"{QUEUE}/withdraw", json={"candidate": "b"})
    assert get_states(shop) == dict.fromkeys("ab", "withdrawn" if allowed else "queued")


def test_an_entrys_lifecycle_over_rest(shop, client, announced):
    client.headers = {"authorization": "Bearer platform"}
    apply_decisions(shop, make_decision("a", "review"), make_decision("b", uplift=0.001))
    assert client.get("/api/projects").json() == ["shop", "video"]
    assert [entry["candidate"] for entry in client.get(QUEUE).json()] == ["b"]
    assert [entry["candidate"] for entry in client.get(f"{QUEUE}?state=review").json()] == ["a"]

    client.post(f"{QUEUE}/approve", json={"candidate": "a"})
    client.post(f"{QUEUE}/withdraw", json={"candidate": "b", "reason": "Too slow"})
    assert client.post(f"{QUEUE}/claim").json()["candidate"] == "a"
    assert client.post(f"{QUEUE}/claim").json() is None
    values = {"uplift": 0.001, "low": 0, "high": 0.002}
    entry = client.post(f"{QUEUE}/record", json={"candidate": "a", **values}).json()

    assert (entry["state"], entry["online"]["uplift"]) == ("finished", 0.001)
    assert client.get(f"{QUEUE}/events?limit=1").json()[0]["actor"] == "platform"
    assert client.get(f"{QUEUE}/history?candidate=a").json()[0]["evidence"]["verdict"] == "review"
    assert "Withdrawn: Too slow" in client.get(f"{QUEUE}/export").text
    assert [event["candidates"] for event in announced] == [["a"]]
    assert client.get("/api/projects/video/queue").json() == []


@pytest.mark.parametrize(
    ("action", "body", "status", "expected_message"),
    [
        ("approve", {"candidate": "a"}, 409, "is queued"),
        ("approve", {"candidate": "zzz"}, 404, "has no candidate"),
        ("claim", {"candidat": "a"}, 422, "Did you mean 'candidate'"),
        ("record", {"candidate": "a", "uplift": 0.1}, 422, "low: Field required"),
        ("withdraw", {"candidate": "a\0"}, 422, "printable"),
        ("withdraw", ["a"], 422, "dictionary"),
    ],
)
def test_a_rejected_request_has_a_status_and_a_message(
    shop, client, action, body, status, expected_message
):
    apply_decisions(shop, make_decision("a"))
    response = client.post(f"{QUEUE}/{action}", json=body, headers={"accept": "*/*"})
    assert response.status_code == status
    assert expected_message in response.json()["detail"]
    assert get_states(shop) == {"a": "queued"}


def test_a_form_changes_the_queue_and_the_page_confirms_it(shop, client):
    apply_decisions(shop, make_decision("a", "review"))
    page = client.post("/queue/approve?project=shop", data={"candidate": "a", "reason": ""})
    assert "'a' is queued. Approved." in html.unescape(page.text)
    assert Queue.open(shop).entries()[0].approved_by == "ana"


def get_form_fields(page, action, candidate):
    """Return the fields that a browser would send."""
    for form in re.findall(rf'action="/queue/{action}\?.*?</form>', page.text, re.S):
        fields = re.findall(r'name="(\w+)"[^>]* value="([^"]*)"', form)
        fields = {name: html.unescape(value) for name, value in fields}
        if fields["candidate"] == candidate:
            return fields
    raise AssertionError(f"The page offers no {action} for {candidate}.")


def get_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", page.text)).split())


def test_a_stale_page_can_not_change_a_modified_entry(shop, client):
    apply_decisions(shop, make_decision("a", "review"), make_decision("b"))
    stale_page = client.get("/queue")
    client.post(f"{QUEUE}/withdraw", json={"candidate": "a"})
    client.post(f"{QUEUE}/claim", json={"experiment": "exp-1"})
    before = Queue.open(shop).events()

    for action, name in (("approve", "a"), ("withdraw", "b"), ("claim", "b")):
        page = client.post(f"/queue/{action}", data=get_form_fields(stale_page, action, name))
        assert (page.status_code, "modified concurrently" in page.text) == (409, True)
    assert Queue.open(shop).events() == before


def test_a_form_that_is_sent_twice_works_once_and_shows_no_error(shop, client, announced):
    apply_decisions(shop, make_decision("a", "review"), make_decision("b"))
    values = {"uplift": "2%", "low": "1%", "high": "3%"}
    steps = [("approve", "a"), ("claim", "a"), ("record", "a"), ("withdraw", "b"), ("approve", "b")]
    for action, name in steps:
        form = get_form_fields(client.get("/queue"), action, name) | (
            values if action == "record" else {}
        )
        assert [client.post(f"/queue/{action}", data=form).status_code for _ in "12"] == [200, 200]
    assert len(Queue.open(shop).events()) == 2 + len(steps)
    assert len(announced) == 1


def test_an_invalid_result_redisplays_its_form(shop, client):
    apply_decisions(shop, make_decision("a"))
    form = get_form_fields(client.post("/queue/claim", data={}), "record", "a")
    page = client.post("/queue/record", data=form | {"uplift": "4,1%", "low": "1%", "high": "7%"})
    assert (page.status_code, "Use a point for decimals" in page.text) == (422, True)
    assert (
        get_form_fields(page, "record", "a")["high"] == "7%" and 'name="confirm"' not in page.text
    )

    page = client.post("/queue/record", data=form | {"uplift": "0.4", "low": "0.1", "high": "0.7"})
    assert "+800.0%" in page.text and get_states(shop) == {"a": "running"}
    client.post(
        "/queue/record", data=get_form_fields(page, "record", "a")
    )  # with `confirm` checked
    assert Queue.open(shop).entry("a").online.uplift == 0.4


def test_a_reason_may_contain_a_url(shop, client):
    apply_decisions(shop, make_decision("a"))
    reason = "See https://wiki.example:8443/people/@ana"
    assert reason in client.post("/queue/withdraw", data={"candidate": "a", "reason": reason}).text


def test_a_claim_under_a_finished_tests_name_is_a_conflict(shop, client):
    apply_decisions(shop, make_decision("a"), make_decision("b", uplift=0.001))
    client.post(f"{QUEUE}/claim", json={"experiment": "exp-1"})
    client.post(f"{QUEUE}/record", json={"candidate": "a", "uplift": 0, "low": 0, "high": 0})
    assert client.post(f"{QUEUE}/claim", json={"experiment": "exp-1"}).status_code == 409


def test_a_browser_always_gets_a_page_with_a_link_to_continue(shop, client):
    assert "Experiment queue" in client.get("/queue/record?project=shop").text
    assert 'href="/queue"' in client.get("/nowhere").text
    client.cookies.clear()
    for page in (client.post("/queue/withdraw", data={"candidate": "a"}), client.get("/report")):
        assert page.status_code == 401
        assert "You are signed out" in page.text and "/auth/login?next=" in page.text
    assert "video" not in client.get("/nowhere").text


def test_the_project_is_kept_from_page_to_page_and_named_in_exports(shop, client):
    from offab.config.projects import load_project

    apply_decisions(load_project("video"), make_decision("clip"))
    client.get("/queue?project=video")
    assert "clip" in client.get("/candidates").text
    for query, name in (("", "video-queue.csv"), ("?audit_log=true", "video-audit-log.csv")):
        export = client.get(f"/api/projects/video/queue/export{query}")
        assert name in export.headers["content-disposition"]
        assert export.text.splitlines()[1].startswith('"video",')


def test_the_approval_form_names_the_entry_that_a_full_queue_will_evict(shop, client):
    make_project(shop.root, capacity=1)
    apply_decisions(
        shop, make_decision("promoted"), make_decision("a", "review"), make_decision("b", "review")
    )
    assert "so promoted will be evicted" in get_text(client.get("/queue"))
    page = client.post("/queue/approve", data={"candidate": "a"})
    assert "Approved, evicting 'promoted'" in get_text(page)
    assert "full of approved entries" in page.text and "/queue/approve?" not in page.text


def test_the_queue_names_the_goal_the_probability_and_a_test_that_is_too_long(shop, client):
    shop = make_project(shop.root, direction="down", approve=["unseen_items"])
    plan = OnlineTest(users_per_group=900, days=56, uplift=0.02, is_feasible=False)
    fields = {"chance_better": 0.87, "online_test": plan, "assumptions": ["unseen_items"]}
    apply_decisions(shop, make_decision("a", "review", -0.004, **fields), direction="down")
    text = get_text(client.get("/queue"))
    assert "-8.0% -12.0% to -4.0% click (lower is better)" in text and "87% likely" in text
    assert (
        "could detect no less than +40.0%" in text and "A review, approved by gate.approve" in text
    )


def test_a_running_test_shows_its_progress_and_its_alerts(shop, client):
    apply_decisions(shop, make_decision("a"))
    entry = Queue.open(shop).claim(by="platform")
    alerts = ["uneven_split", "guardrail_broken"]
    record_progress(shop, [make_progress(entry, 4, alerts=alerts, guardrail="broken")])
    page = client.get("/queue")
    assert page.text.count('role="alert"') == 2
    for part in ("Days 4 of 6", "8,100 of 12,000", "+10.0% better +2.5% to +17.5%", "% broken"):
        assert part in get_text(page)


def test_the_track_record_separates_promotions_and_reviews(shop, client):
    assert "No online test of click has finished" in client.get("/track-record").text
    apply_decisions(
        shop,
        make_decision("p1"),
        make_decision("p2"),
        make_decision("r", "review"),
        make_decision("no", "reject"),
    )
    apply_decisions(shop, make_decision("p2", "hold", 0.002), day=2)
    for name, percent in {"p1": 6, "p2": 0, "r": -4, "no": 5}.items():
        Queue.open(shop).record(name, *(f"{percent + d}%" for d in (0, -1, 1)), by="ana")

    page = client.get("/track-record")
    assert (
        "Promotions 1 of 2 won online 0 lost, 1 inconclusive On average +6.0% offline and +3.0% "
        "online Reviews 0 of 1 won online 1 lost" in get_text(page)
    )
    assert "Turned down 1 of 1 won online" in get_text(page)
    assert page.text.partition('id="agreement"')[2].partition("</section>")[0].count("<circle") == 4


def test_pages_of_a_project_with_no_queue_create_nothing(shop, client):
    assert "Nothing is queued" in client.get("/queue").text
    assert "No run has evaluated" in client.get("/candidates").text
    assert client.get("/candidate?name=a").status_code == 404
    assert [file.name for file in shop.root.iterdir()] == ["offab.yaml"]


def test_pages_show_candidates_that_have_no_estimate(shop, client):
    unknown = dict.fromkeys(
        ["uplift", "uplift_low", "uplift_high", "expected_uplift", "online_test"]
    )
    outcome = make_result(make_decision("a", "review"), make_decision("b", "unreliable"))
    decisions = [decision.model_copy(update=unknown) for decision in outcome.decisions]
    apply_run(shop, outcome.model_copy(update={"decisions": decisions, "production": {"click": 0}}))
    for path in ("/queue", "/candidates", "/candidate?name=a", "/candidate?name=b"):
        page = client.get(path)
        assert page.status_code == 200
        assert "None" not in page.text


@pytest.mark.parametrize("name", UNSAFE_NAMES)
def test_unsafe_names_are_escaped_and_their_links_work(shop, client, store_outcome, name):
    outcome = make_result(make_decision(name, version=name), batch=name, run_id=name)
    apply_run(shop, outcome)
    store_outcome(shop, outcome)
    form = {"candidate": name, "version": name, "experiment": name}
    pages = [
        client.post("/queue/claim", data=form),
        client.get("/candidates", params={"search": name}),
    ]
    links = {
        html.unescape(link)
        for link in re.findall(r'href="(/(?:candidate|run)\?[^"]+)', pages[0].text)
    }
    assert len(links) == 2
    pages += [client.get(link).raise_for_status() for link in links]
    pages.append(client.get("/candidate", params={"name": name + "?"}))

    for page in pages:
        assert name in html.unescape(page.text)
        assert page.text.count("<script") == page.text.count("<script data-url=")
        assert "default-src 'none'" in page.headers["content-security-policy"]
    assert get_states(shop) == {name: "running"}


def test_no_name_reaches_outside_the_project(shop, client, tmp_path):
    outside = make_project(tmp_path / "private")
    apply_decisions(outside, make_decision("secret"))
    for directory in (outside.root, shop.root, shop.root / ".offab"):
        directory.mkdir(exist_ok=True)
        (directory / "report.html").write_text("secret")
    (shop.root / ".offab" / "runs").mkdir()

    for name in (
        "..",
        "../..",
        "../../../../private",
        "../../private",
        str(outside.root),
        ".",
        "\0",
    ):
        for query in ({"run_id": name, "batch": "."}, {"run_id": ".", "batch": name}):
            assert client.get("/report", params=query).status_code == 404
            assert "<iframe" not in client.get("/run", params=query).text
        assert client.get("/queue", params={"project": name}).status_code == 404


def test_the_run_tab_lists_each_batch_of_each_project_in_any_state(shop, client, store_outcome):
    from offab.config.projects import load_project

    done = make_result(make_decision("a"), run_id="active", batch="Big Sweep")
    check = QualityCheck(name="no duplicates", passed=False, failing_rows=7)
    failed = RunFailure(**done.model_dump(exclude={"quality"}), quality=[check], message="Bad log.")
    store_outcome(shop, done)
    store_outcome(load_project("video"), failed)
    archive.get_run_directory(shop, "active", "late").write("plan.json", "{}")
    for project in (shop, make_project(shop.root.parent / "broken")):
        (project.root / "offab.yaml").write_text("log: [")

    def open_tab(**query):
        page = client.get("/run", params={"run_id": "active", **query}).text
        frame = re.search(r'<iframe[^>]* src="([^"]+)', page)
        return page, frame and client.get(html.unescape(frame[1]))

    page, response = open_tab()
    assert all(text in page for text in ("shop / Big Sweep", "in progress", "failed"))
    assert "refresh" not in page
    assert (
        response.text
        == archive.get_run_directory(shop, "active", "Big Sweep").read("report.html").decode()
    )
    policy = response.headers["content-security-policy"]
    assert policy.startswith("sandbox") and "allow-same-origin" not in policy
    assert "no duplicates" in open_tab(project="video", batch="Big Sweep")[1].text.lower()
    page, response = open_tab(project="shop", batch="late")
    assert response is None and "refresh" in page and "valid YAML" not in page
    assert "valid YAML" in client.get("/run?run_id=unknown").text


def test_the_run_tab_shows_a_study_and_explains_a_missing_report(shop, client):
    archive.get_run_directory(shop, "design", "study").write("report.html", "<p>The front</p>")
    assert "batch=study" in client.get("/run?run_id=design&dag_id=offab_study_design").text
    assert client.get("/report?run_id=design&batch=study").text == "<p>The front</p>"
    page = client.get("/run?run_id=crashed").text
    assert "There is no report" in page and "refresh" not in page


def test_links_work_where_airflow_is_served_below_a_path(shop, client):
    apply_decisions(shop, make_decision("a"))
    airflow = FastAPI()
    airflow.mount("/offab", client.app)
    browser = TestClient(airflow, cookies=client.cookies, root_path="/team")
    links = re.findall(r'href="(/[^"]+)', browser.get("/team/offab/queue").text)
    assert {link.startswith("/team/offab/") for link in links} == {True}
    assert {browser.get(html.unescape(link)).status_code for link in links} == {200}


def test_a_queue_behind_an_airflow_connection(shop, client, tmp_path):
    apply_decisions(
        make_project(shop.root, url=f"sqlite:///{tmp_path}/team.db"), make_decision("a")
    )
    make_project(shop.root, connection="team")
    assert len(client.get(QUEUE).json()) == 1
    assert "AIRFLOW_CONN_TEAM" not in os.environ


def test_a_connection_of_the_wrong_type_does_not_leak_its_password(shop, client):
    make_project(shop.root, connection="team")
    state = client.app.state
    state.host = replace(
        state.host, get_connection_uri=lambda _: "hive-cli://ana:hunter2@127.0.0.1/db"
    )
    response = client.get("/queue")
    assert response.status_code == 422 and "hunter2" not in response.text


def test_an_unavailable_database_gives_503(shop, client):
    (shop.root / ".offab" / "queue.db").mkdir(parents=True)
    assert client.get("/queue").status_code == 503


def test_the_track_record_scores_the_selected_metrics(shop, client):
    import_past_tests(shop)
    assert "ndcg predicted the results of 12 online tests." in get_text(client.get("/track-record"))
    page = client.get("/track-record?metric=ndcg:up&metric=")
    assert page.text.partition('id="metrics"')[2].partition("</section>")[0].count("<circle") == 12
    for path in ("/queue", "/candidate?name=model-0"):
        assert "Not evaluated" in client.get(path).text


@pytest.fixture
def screenable(shop):
    project = make_project(shop.root, arms="arm")
    (shop.root / "batches").mkdir()
    (shop.root / "batches/sweep.yaml").touch()
    store_screenable_result(project, *(make_decision(name, "review") for name in UNSAFE_NAMES))


@pytest.mark.usefixtures("screenable")
def test_a_screening_test_is_started_and_stopped_over_rest(client):
    url, client.headers["accept"] = "/api/projects/shop/screening", "application/json"
    assert client.get(f"{url}/preview?batch=sweep&top=2").json()["state"] == "preview"
    assert client.post(f"{url}/stop").status_code == 404
    assert client.post(f"{url}/start", json={"batch": "sweep", "share": 1}).status_code == 422
    test = client.post(f"{url}/start", json={"batch": "sweep", "top": 2}).json()
    assert [arm["share"] for arm in test["arms"]] == [0.025, 0.025]
    assert client.get(url).json() == [test]
    assert client.post(f"{url}/start", json={"batch": "sweep"}).status_code == 409
    assert client.post(f"{url}/stop", json={"reason": "done"}).json()["state"] == "stopped"
    assert [event["actor"] for event in client.get(f"{url}/events").json()] == ["ana", "ana"]


@pytest.mark.usefixtures("screenable")
def test_a_screening_test_is_planned_started_and_stopped_on_the_queue_page(client):
    assert "Plan a test" in client.get("/queue?project=shop").text
    plan = client.get("/screening?project=shop&batch=sweep&traffic=0.1&top=").text
    assert "4 contenders on 10% of the users" in plan
    fields = dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', plan))
    page = client.post("/screening/start?project=shop", data=fields).text
    assert "Stop the test" in page
    assert "2.500%" in page
    assert "<script>" not in page + plan
    assert "was stopped" in client.post("/screening/stop?project=shop", data={"number": 1}).text
