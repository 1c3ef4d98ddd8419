"""A queue with synthetic entries in most states, for layout tests and screenshots."""

import datetime as dt

import numpy as np
import pandas as pd

from benchmarks.past_tests import simulate_tests
from offab.queue import Queue, import_tests, record_progress
from offab.results import OnlineTest, Reason
from tests.queue.builders import apply_decisions, make_decision, make_progress, make_project

ASSUMPTION = Reason(
    code="unseen_items",
    message="12% of its recommendations are items that production never shows, so its estimate "
    "relies on the reward model for those.",
)
SPLIT_ALERT = Reason(
    code="uneven_split",
    message="The arm has 8,100 users and the control 9,300, which chance can't explain.",
    remedy="Check how the platform assigns users.",
)


def make_selection(name, percent, verdict="promote", users=12_000, **fields):
    reason = ASSUMPTION if verdict == "review" else Reason(code="x", message="Beats the baseline.")
    defaults = {
        "reasons": [reason],
        "chance_better": 0.93 if verdict == "review" else 0.995,
        "online_test": OnlineTest(users_per_group=users, days=7, traffic_share=users / 150_000),
    }
    return make_decision(name, verdict, 0.05 * percent / 100, **defaults | fields)


def make_broken_result(test):
    """Return a complete test that won on the goal and lost a third of its orders."""
    progress = make_progress(test, 8, "complete", guardrail="broken")
    loss = {"uplift": -0.013, "uplift_low": -0.017, "uplift_high": -0.009}
    effects = [progress.effects[0], progress.effects[1].model_copy(update=loss)]
    return progress.model_copy(
        update={"effects": effects, "days": 7, "users": 12_100, "control_users": 12_200}
    )


def import_past_tests(project):
    """Import 12 simulated tests, whose results follow `ndcg` and not `recall`."""
    rows = [
        {
            "candidate": entry.candidate,
            **{name: f"{value:.2%}" for name, value in entry.online},
            **dict(zip(("ndcg", "recall"), entry.offline.tags.values(), strict=True)),
            **dict.fromkeys(("control_ndcg", "control_recall"), entry.offline.control_tags["ndcg"]),
            "date": dt.date(2025, month, 1),
        }
        for month, entry in enumerate(simulate_tests(np.random.default_rng(0), 12, 0.99), 1)
    ]
    pd.DataFrame(rows).to_csv(project.root / "past.csv", index=False)
    import_tests(project, project.root / "past.csv", by="ana")


def make_populated_project(directory, top_candidate="two-tower-v3"):
    project = make_project(directory, arms="arm")
    queue = Queue.open(project)
    tested = {
        "als-64": (9, 7),
        "session-gru": (12, 8.5),
        "recency-boost": (6, 1),
        "llm-tags": (8, -1),
    }
    for name, (offline, online) in tested.items():
        apply_decisions(
            project,
            make_selection(name, offline, "review" if name == "llm-tags" else "promote"),
            batch=name,
        )
        queue.record(name, *(f"{online + d}%" for d in (0, -2.5, 2.5)), by="ana")

    apply_decisions(project, make_selection("clickbait-v2", 9), batch="clickbait")
    test = queue.claim("clickbait-v2", by="ana", first_day=dt.date(2026, 3, 2))
    record_progress(project, [make_broken_result(test)])

    decisions = [
        make_selection(top_candidate, 11, users=6_400),
        make_selection("ranker-deep", 10),
        make_selection("blend[alpha=0.5]", 8),
    ]
    decisions += [
        make_selection("price-aware", 6, users=21_000),
        make_selection("fresh-items", 7, "review"),
    ]
    apply_decisions(project, *decisions, day=3)
    test = queue.claim("ranker-deep", by="ana", experiment="home-42", first_day=dt.date(2026, 3, 4))
    changes = {
        "alerts": [SPLIT_ALERT],
        "control_users": 9_300,
        "message": "It is too early to decide.",
    }
    record_progress(project, [make_progress(test, 7).model_copy(update=changes)])
    apply_decisions(project, *decisions, day=7)
    return project
