import numpy as np
import pandas as pd
import pytest

from offab.errors import InputError
from offab.study.api import study
from tests.study.builders import CTR, make_five_groups


@pytest.fixture(scope="module")
def events():
    rng = np.random.default_rng(0)
    users = rng.integers(3_000, size=20_000)
    recall = 0.1 + 0.1 * (users % 5)
    click = rng.random(len(users)) < recall
    units = click * rng.poisson(2, len(users))
    columns = {"user": users, "group": users % 5, "recall": recall, "click": click, "units": units}
    return pd.DataFrame(columns).sort_values("group")


def get_estimates(result):
    return [(pair.slope, pair.wald_p, pair.effect_low, pair.verdict) for pair in result.pairs]


def test_events_give_the_same_result_as_their_totals(events):
    sums = {"clicks": ("click", "sum"), "units": ("units", "sum"), "shown": ("click", "size")}
    totals = events.groupby(["group", "recall"]).agg(**sums, users=("user", "nunique"))

    by_event = study(events, "recall", "click", count="units", user_id="user")
    by_group = study(
        totals.reset_index(), "recall", "clicks/shown", count="units/shown", users="users"
    )

    assert get_estimates(by_event) == get_estimates(by_group)
    assert by_event.sample_ratio == by_group.sample_ratio
    assert by_event.pairs[0].verdict == "predicts"


@pytest.mark.parametrize("dropped_columns", [[], ["group"]])
def test_group_is_summed_across_files(events, tmp_path, dropped_columns):
    events = events.drop(columns=dropped_columns)
    for index in range(3):
        events[index::3].to_csv(tmp_path / f"{index}.csv", index=False)
    assert get_estimates(study(tmp_path, "recall", "click")) == get_estimates(
        study(events, "recall", "click")
    )


def test_daily_rows_of_a_group_are_merged():
    daily = pd.concat([make_five_groups(clicks=[300, 380, 310, 390, 360], impressions=10_000)] * 14)
    result = study(daily.drop(columns="group"), "recall", CTR)
    assert (len(result.groups), result.verdict) == (5, "unproven")
    assert result.notices[0].code == "rows_merged"


def test_users_in_several_groups_produce_a_notice(events):
    overlapping_events = pd.concat([events, events.head(1).assign(user=1)])
    (notice,) = study(overlapping_events, "recall", "click", user_id="user").notices
    assert notice.message.startswith("1 user turned up")


def test_offline_metrics_are_joined_by_group_and_a_control_can_be_excluded(tmp_path):
    table, offline = make_five_groups(), tmp_path / "offline.csv"
    table[["group", "recall"]][::-1].to_csv(offline, index=False)
    online = pd.concat([table, table.head(1).assign(group="control")]).drop(columns="recall")

    with pytest.raises(InputError, match="the group 'control', whose offline recall isn't known"):
        study(online, "recall", CTR, offline=offline)
    joined = study(online, "recall", CTR, offline=offline, leave_out=["control"])
    assert get_estimates(joined) == get_estimates(study(table, "recall", CTR))
    with pytest.raises(InputError, match="no group 'Control' to leave out"):
        study(online, "recall", CTR, offline=offline, leave_out=["Control"])
    assert study(online[:4], "recall", CTR, offline=offline).notices[0].code == "groups_absent"


def test_excluded_group_needs_no_offline_metric():
    control = pd.DataFrame([{"group": "control", "clicks": 300, "impressions": 10_000}])
    table = pd.concat([make_five_groups(), control])
    result = study(table, "recall", CTR, leave_out=["control"])
    assert get_estimates(result) == get_estimates(study(make_five_groups(), "recall", CTR))
    with pytest.raises(InputError, match="'recall' is nan in row 6"):
        study(table, "recall", CTR, leave_out=["a"])


def add_total_row(table):
    total = {"group": "Total", "recall": 0.34, **table[["clicks", "impressions"]].sum()}
    return pd.concat([table, pd.DataFrame([total])])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_five_groups()[:2], "too few groups: 2"),
        (make_five_groups()[:1].drop(columns="group"), "too few groups: 1"),
        (make_five_groups(recall=0.3), "'recall' is constant"),
        (make_five_groups(recall=0).drop(columns="group"), "'recall' is constant"),
        (make_five_groups(recall=[0.3, 0.1 + 0.2, 0.3, 0.3, 0.3]), "'recall' is constant"),
        (make_five_groups(impressions=33_000), "33,800 in row 3, more than 'impressions'"),
        (make_five_groups(clicks=[1, 2, -3, 4, 5]), "-3 in row 3, which isn't a count"),
        (make_five_groups(clicks=0.03), "0.03 in row 1, which isn't a count"),
        (make_five_groups(recall=[1, 2, np.inf, 4, 5]), "'recall' is inf in row 3"),
        (make_five_groups(clicks=[1, None, 3, 4, 5]), "empty in row 2"),
        (make_five_groups(clicks=0, impressions=[9, 0, 9, 9, 9]), "is 0 for the group 'b'"),
        (make_five_groups(group=[*"abcda"]), "'a' has more than one value of 'recall'"),
        (make_five_groups().rename(columns={"recall": "recal"}), "Did you mean 'recal'"),
        (add_total_row(make_five_groups()), "'Total' is the sum"),
        (pd.DataFrame({"recall": range(10_001), "clicks": 1, "impressions": 2}), "over 10,000"),
    ],
)
def test_invalid_results_raise_with_the_cause(table, message):
    with pytest.raises(InputError, match=message):
        study(table, "recall", CTR)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Name a KPI"),
        ({"kpi": "a/b/c"}, "isn't SUCCESSES/TRIALS"),
        ({"kpi": "clicks/recall"}, "'recall' is counted online"),
        ({"kpi": "clicks/"}, "isn't SUCCESSES/TRIALS"),
        ({"kpi": "clicks"}, "more than the one trial"),
        ({"count": "clicks"}, "needs the column that it is counted over"),
        ({"kpi": CTR, "count": CTR}, "as a rate and as a count"),
        ({"kpi": CTR, "share": "recall"}, "give users or user_id"),
        ({"kpi": CTR, "leave_out": [*"abcde"]}, "no group outside leave_out="),
        (
            {"kpi": CTR, "hypotheses": {"H": {"metric": "recal", "kpi": CTR, "direction": "up"}}},
            "Did you mean 'recall'",
        ),
    ],
)
def test_invalid_settings_raise_with_the_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        study(make_five_groups(), "recall", **arguments)


def test_group_column_is_detected_under_an_alias():
    table = make_five_groups().rename(columns={"group": "variant"})
    assert get_estimates(study(table, "recall", kpi=CTR)) == get_estimates(
        study(make_five_groups(), "recall", kpi=CTR)
    )
    days = pd.concat(table.assign(recall=table.recall + day / 1e4) for day in range(14))
    with pytest.raises(InputError, match="more than one value of 'recall'"):
        study(days, "recall", kpi=CTR)
