from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml

from offab import pareto
from offab.errors import InputError


def test_a_users_scores_follow_their_latest_session(model, split, tmp_path):
    sessions = split[1].select(split[1].session_indices < 4)
    sessions = replace(sessions, users=pa.array(["ann", "bob", "ann", "bob"]))
    latest = sessions.times[sessions.last_clicks].reshape(2, 2).argmax(axis=0) * 2 + [0, 1]

    file = pareto.export(model, sessions, {"a/b": (0.2, 0.8)}, tmp_path, "front", pool=7)

    candidate = yaml.safe_load(file.read_text())["candidates"]["a/b"]
    scores = pd.read_parquet(tmp_path / candidate["path"]).sort_values("score", ascending=False)
    served = np.array(sessions.catalogue)[model.serving((0.2, 0.8), k=7)(sessions)]
    lists = scores.groupby("user_id")["item_id"].agg(list).to_dict()
    assert lists == {"ann": list(served[latest[0]]), "bob": list(served[latest[1]])}
    assert candidate["trained_until"] == f"{pd.Timestamp(sessions.times.max(), unit='ms'):%F}"


def test_the_pool_can_be_limited_to_given_items(model, split, tmp_path):
    pareto.export(model, split[1], {"a": (1, 0)}, tmp_path, "front", items=["5", "17", "unknown"])
    scores = pd.read_parquet(tmp_path / "models/front/a.parquet")
    assert scores["item_id"].value_counts().to_dict() == dict.fromkeys(["5", "17"], len(split[1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch": "taken"}, "exists"),
        ({"batch": "../up"}, "isn't a valid file name"),
        ({"preferences": {"production": (1, 0)}}, "taken by production"),
        ({"preferences": {"a": (1, 0), "b": (1, 1)}}, "isn't a preference"),
        ({"temperature": 0}, "temperature"),
        ({"items": ["unknown"]}, "knows none"),
    ],
)
def test_an_invalid_export_writes_nothing(model, split, tmp_path, change, message):
    (tmp_path / "batches").mkdir()
    (tmp_path / "batches/taken.yaml").touch()
    options = {"preferences": {"a": (1, 0)}, "project": tmp_path, "batch": "front", **change}
    with pytest.raises(InputError, match=message):
        pareto.export(model, split[1], **options)
    assert [path.name for path in tmp_path.rglob("*")] == ["batches", "taken.yaml"]
