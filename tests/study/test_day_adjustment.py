"""Groups that ran on different days."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from benchmarks import study_errors
from offab.cli import app
from offab.errors import InputError
from offab.study import messages
from offab.study.api import study
from tests.study.builders import CTR, make_five_groups


def make_daily_table(effect=0.0, seed=0, drift=0.008):
    """Return five groups on 21 days with a drifting base rate, and each row's group and day."""
    group, day = np.indices((5, 21)).reshape(2, -1)
    rates = 0.04 * np.exp(drift * day + effect * group)
    return (
        pd.DataFrame(
            {
                "group": group,
                "date": pd.Timestamp("2026-05-01") + pd.to_timedelta(day, "D"),
                "recall": 0.2 + 0.01 * group,
                "clicks": np.random.default_rng(seed).binomial(200_000, rates),
                "impressions": 200_000,
            }
        ),
        group,
        day,
    )


def make_staggered_table(**options):
    table, group, day = make_daily_table(**options)
    return table[day >= 4 * group]


def test_staggered_start_is_not_an_effect():
    result = study(make_staggered_table(), "recall", CTR)
    assert result.verdict == "unproven"
    assert [notice.code for notice in result.notices] == ["compared_within_days"]
    assert study(make_staggered_table(), "recall", CTR, by_day=False).verdict == "predicts"


def test_true_effect_is_detected_despite_drift():
    pair = study(make_staggered_table(effect=-0.015), "recall", CTR).pairs[0]
    assert pair.verdict == "inverse"
    assert pair.slope == pytest.approx(-1.5 / 0.96, rel=0.15)


@pytest.mark.parametrize(
    ("name", "format_days"),
    [
        ("day", lambda dates: dates.dt.day),
        ("Date", lambda dates: dates.dt.strftime("%d/%m/%Y")),
        ("dt", lambda dates: dates.dt.date),
        ("timestamp", lambda dates: dates + pd.to_timedelta(np.arange(len(dates)), "min")),
        (
            "timestamp",
            lambda dates: dates.astype("datetime64[s]").astype(int) + np.arange(len(dates)),
        ),
    ],
)
@pytest.mark.parametrize("group_column", [[], ["group"]])
def test_day_column_is_detected_in_any_format(name, format_days, group_column):
    table = make_staggered_table()
    reformatted = table.drop(columns=["date", *group_column]).assign(
        **{name: format_days(table["date"])}
    )
    assert study(reformatted, "recall", CTR).slope == pytest.approx(
        study(table, "recall", CTR).slope
    )


def test_command_accepts_the_day_option(tmp_path):
    make_staggered_table().rename(columns={"date": "jour"}).to_csv(file := tmp_path / "results.csv")
    arguments = ["study", str(file), "--metric", "recall", "--kpi", CTR, "--json", "--day", "jour"]
    assert '"verdict": "unproven"' in CliRunner().invoke(app, arguments).stdout
    assert '"verdict": "predicts"' in CliRunner().invoke(app, [*arguments, "--no-by-day"]).stdout
    with pytest.raises(InputError, match="jours"):
        study(file, "recall", CTR, day="jours")


def test_groups_with_the_same_days_keep_their_totals():
    table, _, _ = make_daily_table(effect=0.01)
    result, pooled = (study(table, "recall", CTR, by_day=by_day) for by_day in (True, False))
    assert not result.notices
    for field in ("slope", "slope_low", "wald_p", "group_p"):
        assert getattr(result.pairs[0], field) == pytest.approx(getattr(pooled.pairs[0], field))


def test_groups_with_no_common_days_get_no_verdict():
    table, group, day = make_daily_table()
    result = study(table[day // 4 == group], "recall", CTR)
    assert (result.pairs[0].reason.code, result.slope, result.best) == ("no_common_days", None, [])


def test_sample_ratio_is_checked_on_common_days():
    table = make_staggered_table(effect=0.03).assign(users=20_000)
    assert study(table, "recall", CTR, users="users").verdict == "predicts"
    table.loc[table["group"] == 2, "users"] = 19_000
    assert study(table, "recall", CTR, users="users").sample_ratio.mismatch


def test_user_ids_are_counted_on_common_days():
    group, day, user = np.indices((3, 4, 300)).reshape(3, -1)
    table = pd.DataFrame(
        {"group": group, "day": day, "id": (group * 4 + day) * 300 + user, "recall": group}
    ).assign(click=user % 7 == 0)
    result = study(table[day >= group], "recall", "click", user_id="id")
    assert [group_result.users for group_result in result.groups] == [1200, 900, 600]
    assert not result.sample_ratio.mismatch


@pytest.mark.parametrize(
    "schedule", [study_errors.schedule_staggered, study_errors.schedule_chained]
)
def test_type_i_error_rate_under_drift_is_at_most_5_percent(schedule):
    scenario = replace(study_errors.TYPICAL, schedule=schedule, group_noise=0)
    assert study_errors.simulate_rejection_rates(scenario, 150)[0] <= 0.05


def test_headline_reports_the_hypothesis():
    hypotheses = {"H1": {"metric": "recall", "kpi": CTR, "direction": "down"}}
    headline = messages.format_headline(
        study(make_five_groups(), "recall", CTR, hypotheses=hypotheses)
    )
    assert headline.startswith(f"The test contradicts the hypothesis that {CTR} goes down")


def test_hypothesis_is_decided_exactly_when_its_interval_excludes_zero():
    hypotheses, statuses = {"H1": {"metric": "recall", "kpi": CTR, "direction": "up"}}, set()
    for step in range(-2400, 1600, 100):
        clicks = 30_000 + step * np.arange(5) + np.array([0, 700, -900, 800, -300])
        pair = study(make_five_groups(clicks=clicks), "recall", CTR, hypotheses=hypotheses).pairs[0]
        is_positive, is_negative = pair.effect_low > 0, pair.effect_high < 0
        expected = "supported" if is_positive else "contradicted" if is_negative else "unproven"
        assert pair.hypothesis.status == expected
        statuses.add(expected)
    assert len(statuses) == 3
