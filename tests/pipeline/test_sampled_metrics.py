"""A sampled log gives each metric's value on the full log, or is refused."""

import numpy as np
import pandas as pd
import pytest

from offab import InputError
from tests.pipeline.small_shop import evaluate_batch, make_log

UNIFORM = {"kind": "uniform"}
ITEMS = pd.DataFrame({"item_id": range(10), "category": np.arange(10) % 4})
METRICS = {
    "per_user": {"column": "click", "per": "user"},
    "per_request": {"column": "click", "per": "request"},
    "any": {"any": "click"},
    "distinct": {"distinct": {"path": ITEMS, "column": "category"}},
    "coverage": {"coverage": {"path": ITEMS}},
}
_rng = np.random.default_rng(0)
LOG = make_log(
    _rng.integers(3_000, size=12_000),
    _rng.random((12_000, 10)).argsort()[:, :3],
    _rng.random((12_000, 3)) < 0.22,
)
IS_DRAWN = _rng.random(len(LOG)) < 0.25
SAMPLES = {
    "user": LOG[LOG.user_id % 4 == 0].assign(weight=4),
    "request": LOG[LOG.request_id % 4 == 0].assign(weight=4),
    "row": LOG[IS_DRAWN].assign(weight=4),
    "unclicked": LOG[IS_DRAWN | (LOG.click == 1)].eval("weight = 4 - 3 * click"),
}


def compute_levels(log, names, **settings):
    metrics = {name: METRICS[name] | {"role": "watch"} for name in names}
    metrics["click"] = {"role": "goal"}
    result, _ = evaluate_batch(
        log, UNIFORM, {"a": UNIFORM}, metrics=metrics, weight="weight", **settings
    )
    return result.production


@pytest.mark.parametrize(
    ("sample", "sample_unit", "names"),
    [
        ("user", "user", ["per_user", "per_request", "any", "distinct"]),
        ("request", "request", ["per_request", "any", "distinct"]),
        ("unclicked", "row", ["per_request", "any"]),
    ],
)
def test_a_sample_gives_the_full_logs_values(sample, sample_unit, names):
    expected = compute_levels(LOG.assign(weight=1), names)
    actual = compute_levels(SAMPLES[sample], names, sample_unit=sample_unit)
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("sample", "sample_unit", "name", "message"),
    [
        ("user", "row", "per_user", "set log.sample_unit: user"),
        ("request", "request", "per_user", "set log.sample_unit: user"),
        ("row", "row", "any", "set log.sample_unit: request"),
        ("unclicked", "row", "distinct", "set log.sample_unit: request"),
        ("user", "user", "coverage", "shown at least once"),
        ("unclicked", "request", "any", "'weight' varies within a request"),
    ],
)
def test_a_metric_that_the_sample_cannot_give_is_refused(sample, sample_unit, name, message):
    with pytest.raises(InputError, match=message):
        compute_levels(SAMPLES[sample], [name], sample_unit=sample_unit)
