"""The plugin behind Flask-AppBuilder, the auth manager that most production Airflows use."""

import json
import secrets
import shutil
from contextlib import suppress

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from offab.queue import Queue
from scripts.local_airflow import USERS, LocalAirflow
from tests.plugins.routes import list_routes
from tests.queue.builders import apply_decisions, make_decision, make_project

pytestmark = pytest.mark.services

FAB = "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"
QUEUE = "/offab/api/projects/shop/queue"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("served") / "shop")
    apply_decisions(project, make_decision("a", "review"), make_decision("b"))
    return project


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, shop):
    """The API server alone, which is all that the pages need."""
    env = {"AIRFLOW__CORE__AUTH_MANAGER": FAB}
    airflow = LocalAirflow(tmp_path_factory.mktemp("airflow"), [shop.root], env=env)
    airflow.password_file.write_text(json.dumps({user: secrets.token_hex(8) for user in USERS}))
    airflow.run_command("db", "migrate")
    for user, password in airflow.passwords.items():
        user_options = ["-u", user, "-f", "Ana", "-l", user, "-e", f"{user}@example.org"]
        airflow.run_command("users", "create", *user_options, "-r", user.title(), "-p", password)

    def is_up():
        with suppress(httpx.TransportError):
            return airflow.create_client(None).get("/api/v2/version").is_success

    try:
        airflow.spawn("api-server", ["airflow", "api-server"])
        airflow.wait_until(is_up, "the API server")
        yield airflow
    finally:
        airflow.stop()


def test_roles_decide_who_reads_and_who_changes(airflow):
    anonymous, viewer, admin = map(airflow.create_client, (None, "viewer", "admin"))
    statuses = {
        anonymous.request(method, f"/offab{path}").status_code for method, path in list_routes()
    }
    assert statuses == {401}
    assert "<form" not in viewer.get("/offab/queue").raise_for_status().text
    assert viewer.post(f"{QUEUE}/withdraw", json={"candidate": "b"}).status_code == 403
    assert (
        admin.post(f"{QUEUE}/withdraw", json={"candidate": "b"}).json()["withdrawn_by"] == "admin"
    )


def test_a_person_signs_in_and_approves_a_review(airflow, shop):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(60_000)
        page.goto(airflow.url)
        page.fill("[name=username]", "admin")
        page.fill("[name=password]", airflow.passwords["admin"])
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Queue", exact=True).click()
        frame = page.frame_locator("iframe[src*='/offab/']")
        frame.get_by_role("button", name="Approve").click()
        frame.get_by_role("button", name="Confirm").click()
        expect(frame.get_by_role("status")).to_contain_text("'a' is queued", timeout=60_000)
    assert Queue.open(shop).entry("a").approved_by == "admin"
