"""A small shop that logs which arm served each user, and whose true rates are known."""

import datetime as dt

import numpy as np
import pandas as pd
import yaml

from offab import pipeline
from offab.config.project import Project
from offab.pipeline.online_results import analyze_online_tests
from offab.queue import STATES, Queue

USERS, ITEMS, POSITIONS = 3_000, 6, 2
START = dt.date(2026, 3, 1)
_random = np.random.default_rng(0)
RELEVANCE = _random.normal(size=(USERS, ITEMS))
CLICK_PROBABILITY = 1 / (1 + np.exp(1.8 - 0.8 * RELEVANCE))
SCORES = {
    "production": 0.4 * _random.normal(size=RELEVANCE.shape),
    "good": 0.8 * RELEVANCE,
    "fair": 0.65 * RELEVANCE + 0.3 * _random.normal(size=RELEVANCE.shape),
}
ASSIGNMENT_HASH = _random.random(USERS)  # simulates the hash that assigns users to arms


def get_date(day_number):
    return START + dt.timedelta(day_number - 1)


def make_declaration(name, sampling="softmax"):
    return {"kind": "scores", "path": f"models/{name}.parquet", "sampling": sampling}


def write_project(directory, sampling="softmax"):
    for name in ("models", "logs", "batches"):
        (directory / name).mkdir(parents=True)
    user, item = np.indices(RELEVANCE.shape).reshape(2, -1)
    for name, scores in SCORES.items():
        table = pd.DataFrame({"user_id": user, "item_id": item, "score": scores.ravel()})
        table.to_parquet(directory / "models" / f"{name}.parquet")
    candidates = {name: make_declaration(name, sampling) for name in ("good", "fair")}
    batch = {"trained_until": "earlier", "candidates": candidates}
    (directory / "batches" / "sweep.yaml").write_text(yaml.safe_dump(batch))
    settings = {
        "log": {"path": "logs/*.parquet", "window_days": 4},
        "metrics": {"click": {"role": "goal"}, "order": {"role": "guardrail", "margin": 0.2}},
        "production": make_declaration("production"),
        "online": {"column": "arm"},
    }
    (directory / "offab.yaml").write_text(yaml.safe_dump(settings))


def update_settings(directory, **changes):
    file = directory / "offab.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | changes))


def simulate_day(day_number, shares=None, served_by=None, top_k=False, visits=0.5):
    """Return one day's rows. `shares` gives each arm's share of users; the rest have no arm."""
    random = np.random.default_rng(day_number)
    users = np.repeat(np.arange(USERS), random.poisson(visits, USERS))
    shares = shares or {}
    arms = np.array([*shares, None])[
        np.searchsorted(np.cumsum([*shares.values()]), ASSIGNMENT_HASH[users])
    ]
    scores = SCORES["production"][users] + random.gumbel(size=(len(users), ITEMS))
    for arm in shares:
        if (model := (served_by or {}).get(arm, arm)) in ("good", "fair"):
            arm_users = users[arms == arm]
            gumbel_noise = 0 if top_k else random.gumbel(size=(len(arm_users), ITEMS))
            scores[arms == arm] = SCORES[model][arm_users] + gumbel_noise
    seconds = pd.to_timedelta(random.integers(86_400, size=len(users)), "s")
    table = pd.DataFrame(
        {
            "timestamp": (pd.Timestamp(get_date(day_number), tz="UTC") + seconds).repeat(POSITIONS),
            "request_id": (day_number * 10**6 + np.arange(len(users))).repeat(POSITIONS),
            "user_id": users.repeat(POSITIONS),
            "position": np.tile(np.arange(1, POSITIONS + 1), len(users)),
            "item_id": np.argsort(-scores)[:, :POSITIONS].ravel(),
        }
    )
    table["click"] = 1 * (
        random.random(len(table)) < CLICK_PROBABILITY[table.user_id, table.item_id]
    )
    table["order"] = table["click"] * (random.random(len(table)) < 0.5)
    return table.assign(arm=pd.array(arms.repeat(POSITIONS), "string")) if shares else table


def write_log(directory, day_numbers, shares=None, transform=None, **options):
    tables = []
    for day_number in day_numbers:
        table = simulate_day(day_number, shares, **options)
        tables.append(transform(table) if transform else table)
        tables[-1].to_parquet(directory / "logs" / f"{get_date(day_number)}.parquet")
    return pd.concat(tables)


def delete_first_days(directory):
    for day_number in range(1, 5):
        (directory / "logs" / f"{get_date(day_number)}.parquet").unlink()


def compute_true_uplift(model):
    def compute_click_rate(name):
        gumbel_noise = np.random.default_rng(1).gumbel(size=(40, USERS, ITEMS))
        lists = np.argsort(-(SCORES[name] + gumbel_noise))[..., :POSITIONS]
        return CLICK_PROBABILITY[np.arange(USERS)[:, None], lists].mean()

    return compute_click_rate(model) - compute_click_rate("production")


def plan_run(directory, day_number, **options):
    return pipeline.plan_run(Project.load(directory), "sweep", get_date(day_number), **options)


def run_pipeline(directory, day_number, **options):
    return pipeline.run_pipeline(plan_run(directory, day_number, **options))


def analyze_first_test(directory, day_number):
    """Return the first test's progress, without the offline evaluation."""
    return analyze_online_tests(plan_run(directory, day_number, dry_run=True)).tests[0]


def open_queue(directory):
    return Queue.open(Project.load(directory))


def get_entry(directory, candidate):
    return next(
        entry for entry in open_queue(directory).entries(STATES) if entry.candidate == candidate
    )
