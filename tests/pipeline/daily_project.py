"""The system of `tests.policies.ranking` as a project with daily files, and changes to it."""

import json
import logging
import os
import tempfile
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.ensemble import GradientBoostingRegressor

from offab import pipeline
from offab.config.project import Project, StoreSettings
from tests.policies.ranking import (
    IMPRESSIONS,
    ITEM_FEATURES,
    JOINED,
    KEYS,
    POOLS,
    PRODUCTION,
    REQUESTS,
    USER_FEATURES,
)
from tests.result_comparison import find_differences

FIRST_DAY, DAY_COUNT, WINDOW_DAYS = date(2026, 3, 1), 9, 4
FEATURES = ["thrift", "price", "p_click", "p_buy"]
MODELS = ("first.joblib", "second.joblib")


def make_timestamps(request_ids):
    seconds = request_ids * (DAY_COUNT * 86_400 // REQUESTS)
    return pd.Timestamp(FIRST_DAY, tz="UTC") + pd.to_timedelta(seconds, "s")


def train_model(seed):
    model = GradientBoostingRegressor(n_estimators=5, subsample=0.1, random_state=seed)
    return model.fit(JOINED[FEATURES], JOINED.clicked)


@dataclass
class DailyProject:
    """Each `change_` method alters one input of the window that ends on `day`."""

    root: Path
    caplog: pytest.LogCaptureFixture
    rng: np.random.Generator
    store_url: str = ".offab"
    day: date = FIRST_DAY + timedelta(days=WINDOW_DAYS - 1)
    log_settings: dict = field(default_factory=dict)
    model_settings: dict = field(default_factory=dict)

    def write_files(self):
        log = IMPRESSIONS.assign(timestamp=make_timestamps(IMPRESSIONS.request_id))
        clicks = log.query("click == 1")[["timestamp", *KEYS, "item_id"]]
        tables = {
            "logs": log.drop(columns="click"),
            "pools": POOLS.assign(timestamp=make_timestamps(POOLS.request_id)),
            "clicks": clicks.assign(timestamp=clicks.timestamp + pd.Timedelta(minutes=1)),
        }
        for name, table in tables.items():
            (self.root / name).mkdir()
            for day, rows in table.groupby(table.timestamp.dt.date):
                rows.to_parquet(self.root / f"{name}/{day}.parquet", index=False)
        USER_FEATURES.to_parquet(self.root / "users.parquet")
        ITEM_FEATURES.to_parquet(self.root / "items.parquet")
        for seed, name in enumerate(MODELS):
            joblib.dump(train_model(seed), self.root / name)
        (self.root / "batches").mkdir()
        return self

    def run(self, store_url=None):
        """Return the result's JSON, and the reused share of the log and of each model's scores."""
        self.write_settings()
        store = store_url and StoreSettings(url=store_url)
        run = pipeline.plan_run(Project.load(self.root), "x", self.day, dry_run=True, store=store)
        self.caplog.clear()
        try:
            with self.caplog.at_level(logging.INFO, "offab"):
                pipeline.prepare_run(run)
                result = pipeline.estimate_run(run)
        finally:
            run.close()
        assert {estimate.candidate for estimate in result.estimates} >= set(MODELS)
        shares = {"log": 1.0}  # a run that shares the whole checked log has no such record
        for record in self.caplog.records:
            if "reused" in record.msg:
                *name, reused_count, total_count = record.args
                shares[name[0] if name else "log"] = reused_count / total_count
        return json.loads(result.model_dump_json()), shares

    def run_and_compare(self):
        """As `run`, and assert that a run with an empty store has the same result."""
        result, shares = self.run()
        with tempfile.TemporaryDirectory() as directory:
            expected, expected_shares = self.run(directory)
        assert not any(expected_shares.values())
        assert find_differences(result, expected) == {}
        return result, shares

    def write_settings(self):
        responses = {"path": "clicks/{date}.parquet", "within_hours": 30, "complete": True}
        log = {
            "path": "logs/{date}.parquet",
            "window_days": WINDOW_DAYS,
            "pool": {"path": "pools/{date}.parquet"},
            "responses": {"click": responses},
        }
        settings = {
            "log": log | self.log_settings,
            "metrics": {"click": {"role": "goal"}},
            "production": PRODUCTION,
            "reward_model": {"user_features": "users.parquet", "item_features": "items.parquet"},
            "store": {"url": self.store_url},
        }
        model = {"kind": "model", "sampling": "softmax", "temperature": 0.05}
        candidates = {name: model | {"path": name} for name in MODELS}
        candidates[MODELS[0]] |= self.model_settings
        batch = {"trained_until": "earlier", "candidates": candidates}
        (self.root / "offab.yaml").write_text(yaml.safe_dump(settings))
        (self.root / "batches/x.yaml").write_text(yaml.safe_dump(batch))

    def _choose_day(self):
        return self.day - timedelta(days=int(self.rng.integers(WINDOW_DAYS)))

    def _edit_table(self, name, edit):
        edit(pd.read_parquet(self.root / name)).to_parquet(self.root / name, index=False)

    def change_window(self):
        self.day += timedelta(days=1)

    def change_logged_day(self):
        """Swap the top two items of each request."""
        self._edit_table(
            f"logs/{self._choose_day()}.parquet",
            lambda rows: rows.assign(position=rows.position.replace({1: 2, 2: 1})),
        )

    def change_pools(self):
        self._edit_table(
            f"pools/{self._choose_day()}.parquet",
            lambda rows: rows.assign(p_click=self.rng.permutation(rows.p_click)),
        )

    def change_responses(self):
        """Add clicks on one day's impressions, which arrive in the next day's file."""
        day = self._choose_day()
        rows = pd.read_parquet(self.root / f"logs/{day}.parquet").sample(20, random_state=self.rng)
        late_clicks = rows.assign(timestamp=rows.timestamp + timedelta(days=1))
        self._edit_table(
            f"clicks/{day + timedelta(days=1)}.parquet",
            lambda clicks: pd.concat([clicks, late_clicks[clicks.columns]]),
        )

    def change_model(self):
        """The file keeps its modification time."""
        path = self.root / MODELS[0]
        status = path.stat()
        joblib.dump(train_model(int(self.rng.integers(2, 2**31))), path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def change_item_features(self):
        """Three items get another price."""

        def edit(items):
            items.loc[self.rng.choice(len(items), 3, replace=False), "price"] *= 10
            return items

        self._edit_table("items.parquet", edit)

    def change_log_setting(self):
        is_changed = self.log_settings.pop("anonymous_users", None)
        self.log_settings |= {} if is_changed else {"anonymous_users": ["1", "2", "3"]}

    def change_model_setting(self):
        self.model_settings = {"missing": float(self.rng.random())}

    def damage_cache(self):
        """Flip a byte in each file of scores, and in one file of each checked log."""
        extracts = self.root / self.store_url / "extracts"
        paths = sorted(extracts.glob("scores/*/*"))
        for directory in sorted(extracts.glob("*/log")):
            paths.append(self.rng.choice(sorted(directory.iterdir())))
        for path in paths:
            content, status = bytearray(path.read_bytes()), path.stat()
            content[int(self.rng.uniform(0.3, 0.9) * len(content))] ^= 0x40
            path.write_bytes(content)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
