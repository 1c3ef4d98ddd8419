"""What someone who watches a run sees: a live Airflow as `make airflow` starts it, in Chromium."""

import datetime as dt
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from offab.config.project import Project
from offab.queue import Queue, apply_run
from scripts.local_airflow import MAIN_DAG
from scripts.serve_airflow import make_airflow
from tests.dags.builders import (
    edit_yaml,
    install_notification_hook,
    read_notices,
    read_stored_outcome,
    write_small_project,
)
from tests.plugins.frames import LAPTOP_WIDTH, PHONE_WIDTH, WIDTHS, assert_no_overflow, open_run
from tests.queue.builders import make_decision, make_result

pytestmark = pytest.mark.services

TIMEOUT_MS = 180_000


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, s3_url):
    """`s3_url` sets the variables that Airflow inherits."""
    root = tmp_path_factory.mktemp("watching")
    shop = write_small_project(root / "shop")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OFFAB_SCHEDULE", raising=False)
        for name, value in install_notification_hook(root).items():
            patch.setenv(name, value)
        airflow = make_airflow(root / "airflow", [shop], port=0)
    with airflow, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        page.goto(f"{airflow.url}/auth/login")
        page.fill("[name=username]", "admin")
        page.fill("[name=password]", airflow.passwords["admin"])
        page.click("button[type=submit]")
        page.get_by_role("link", name="Queue").wait_for()
        yield SimpleNamespace(root=root, shop=shop, airflow=airflow, page=page)
        browser.close()


def open_tab(deployment, run_id, width=LAPTOP_WIDTH):
    return open_run(deployment.page, deployment.airflow, run_id, width)


def clear_tasks(deployment, run_id, **filters):
    body = {"dag_run_id": run_id, "dry_run": False, **filters}
    deployment.airflow.call_api("POST", f"/dags/{MAIN_DAG}/clearTaskInstances", body)


def test_a_dry_run_fails_is_fixed_and_cleared_and_the_tab_and_the_hook_follow(deployment):
    airflow, shop, page = deployment.airflow, deployment.shop, deployment.page
    duplicate_file = Path(shutil.copy(min(shop.glob("logs/*")), shop / "logs/again.parquet"))
    run_id = airflow.trigger({"dry_run": True})
    tab, report = open_tab(deployment, run_id)
    expect(tab.get_by_role("link", name="shop / sweep failed")).to_be_visible()
    expect(report).to_contain_text("duplicate")
    assert airflow.wait(run_id) == "failed"

    duplicate_file.unlink()
    clear_tasks(deployment, run_id, only_failed=True)
    expect(tab.get_by_role("link", name="shop / sweep in progress")).to_be_visible()
    expect(report).to_contain_text("This was a dry run")
    assert airflow.wait(run_id) == "success"
    first = read_stored_outcome(shop, run_id)

    clear_tasks(
        deployment,
        run_id,
        only_failed=False,
        task_ids=["simulate_propensities"],
        include_downstream=True,
    )
    assert airflow.wait(run_id) == "success"
    assert read_stored_outcome(shop, run_id).started_at > first.started_at

    # Unpausing started no run of its own.
    assert airflow.call_api("GET", f"/dags/{MAIN_DAG}/dagRuns")["total_entries"] == 1
    assert Queue.open(Project.load(shop)).events() == []

    notices = read_notices(deployment.root)
    assert [notice["failed"] for notice in notices] == [True, False, False]
    assert "duplicate" in notices[0]["text"]
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(notices[-1]["link"])
    assert page.get_by_role("heading", level=1).inner_text() in notices[-1]["text"]
    assert page.locator("html").evaluate("html => html.scrollWidth") == 390
    tab, report = open_tab(deployment, run_id, PHONE_WIDTH)
    assert report.bounding_box()["width"] > 300
    assert_no_overflow(tab)
    for width in WIDTHS:
        tab, report = open_tab(deployment, run_id)
        page.set_viewport_size({"width": width, "height": 900})
        tab.get_by_role("link", name="Open the report alone").click()
        expect(tab.locator("iframe:fullscreen")).to_be_visible()
        airflow.wait_until(
            lambda report=report, width=width: report.evaluate("innerWidth") >= width,
            "full screen",
            20,
        )


def test_a_stored_report_outlives_a_withdrawal_a_failed_attempt_and_a_typo(deployment):
    airflow, shop = deployment.airflow, deployment.shop
    run_id = airflow.trigger()
    assert airflow.wait(run_id) == "success"
    name = read_stored_outcome(shop, run_id).queue.queued[0]
    Queue.open(Project.load(shop)).withdraw(name, by="ana")
    clear_tasks(deployment, run_id, only_failed=False, task_ids=["gate_candidates"])
    assert airflow.wait(run_id) == "success"
    assert name not in read_stored_outcome(shop, run_id).queue.queued

    batch, settings = shop / "batches/sweep.yaml", shop / "offab.yaml"
    originals = {file: file.read_text() for file in (batch, settings)}
    try:
        batch.write_text("candidate: {}")
        clear_tasks(deployment, run_id, only_failed=False)
        assert airflow.wait(run_id) == "failed"
        assert (
            "unknown key"
            in airflow.create_client().get(read_notices(deployment.root)[-1]["link"]).text
        )
        settings.write_text("log: [")
        for width in WIDTHS:
            tab, report = open_tab(deployment, run_id, width)
            expect(tab.get_by_role("status")).to_contain_text("The latest attempt failed")
            expect(report).to_contain_text("ana withdrew this version")
            tab.get_by_role("link", name="Why it failed").click()
            expect(report).to_contain_text("unknown key 'candidate'")
            tab.get_by_role("link", name="Earlier report 1").click()
            expect(report).to_contain_text(f"Queued: {name}")
            assert_no_overflow(tab)
    finally:
        for file, text in originals.items():
            file.write_text(text)


def test_an_online_tests_alert_reaches_the_hook_and_the_pages_read_s3(deployment, s3_url):
    airflow, shop = deployment.airflow, deployment.shop
    for file in shop.glob("logs/*"):  # a fifth of the users, where half are planned
        log = pd.read_parquet(file)
        is_tested = pd.util.hash_array(log.user_id.to_numpy()) % 5 == 0
        log.assign(arm=np.where(is_tested, "tested", "control")).to_parquet(file)
    original = (shop / "offab.yaml").read_text()
    changes = {
        "store": {"url": f"{s3_url}/watching"},
        "online": {"column": "arm", "shares": {"tested": 1, "control": 1}},
    }
    try:
        edit_yaml(shop / "offab.yaml", changes)
        project = Project.load(shop)
        # The simulated log ends yesterday. Earlier tests' runs would override an older `sweep`.
        first_day = dt.date.fromisoformat(min(shop.glob("logs/*")).stem)
        result = make_result(make_decision("tested", uplift=1), batch="online")
        result = result.model_copy(update={"date": first_day - dt.timedelta(days=1)})
        result.provenance.settings["metrics"] = {"click": {"role": "goal"}}
        apply_run(project, result)
        Queue.open(project).claim("tested", by="ana", first_day=first_day)
        run_id = airflow.trigger()
        assert airflow.wait(run_id) == "success"

        notice = read_notices(deployment.root)[-1]
        assert "Online test of tested: The users aren't split as planned" in notice["text"]
        assert read_stored_outcome(shop, run_id).report.startswith("s3://")
        for width in WIDTHS:
            tab, report = open_tab(deployment, run_id, width)
            expect(report).to_contain_text("aren't split as planned")
            tab.get_by_role("link", name="Queue").click()
            expect(tab.get_by_role("alert").first).to_contain_text("aren't split as planned")
    finally:
        (shop / "offab.yaml").write_text(original)


def test_a_batch_with_a_typo_has_a_failed_tab_and_a_slow_one_delays_no_other(deployment):
    airflow, shop = deployment.airflow, deployment.shop
    (shop / "batches/typo.yaml").write_text("candidate: {}")
    (shop / "slow.py").write_text(SLOW_POLICY_SOURCE)
    slow = {"kind": "python", "callable": "slow:recommend", "key": [], "draws": 100}
    (shop / "batches/a-slow.yaml").write_text(json.dumps({"candidates": {"slow": slow}}))
    run_id = airflow.trigger({"dry_run": True})
    try:
        tab, report = open_tab(deployment, run_id)
        airflow.wait_until(
            lambda: any(
                notice["name"] == "shop/sweep" and quote(run_id) in notice["run_link"]
                for notice in read_notices(deployment.root)
            ),
            "the quick batch's notification",
            timeout=600,
        )
        expect(tab.get_by_role("link", name="shop / sweep", exact=True)).to_be_visible()
        expect(tab.get_by_role("link", name="shop / a-slow in progress")).to_be_visible()
        tab.get_by_role("link", name="shop / typo failed").click()
        expect(report).to_contain_text("unknown key 'candidate'")
    finally:
        (shop / "go-on").touch()


SLOW_POLICY_SOURCE = """
import pathlib, time
import numpy as np

def recommend(contexts, positions, rng):
    while not pathlib.Path(__file__).with_name("go-on").exists():
        time.sleep(0.2)
    return np.tile(np.arange(positions), (len(contexts), 1))
"""
