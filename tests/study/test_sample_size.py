import numpy as np
import pytest

from benchmarks.study_errors import Scenario, make_equal_sizes, simulate_rejection_rates
from offab.config.study import AnalysisSettings, Traffic
from offab.study.sample_size import compute_sample_sizes

METRICS = {"metric": dict(zip("abcde", np.linspace(0.3, 0.5, 5), strict=True))}
HYPOTHESES = {"H1": {"metric": "metric", "kpi": "kpi", "direction": "up"}}


def compute_sample_size(hypotheses=None, kpi=None, **traffic):
    kpis = {"kpi": {"rate": "kpi", "baseline": 0.05, "dispersion": 1} | (kpi or {})}
    settings = AnalysisSettings(metrics=["metric"], kpis=kpis, hypotheses=hypotheses or {})
    (sample_size,) = compute_sample_sizes(METRICS, settings, Traffic(**traffic))
    return sample_size


@pytest.mark.parametrize(("hypotheses", "group_noise"), [({}, 0), (HYPOTHESES, 0.015)])
def test_planned_sample_size_has_80_percent_power(hypotheses, group_noise):
    users = compute_sample_size(hypotheses, effect=0.2, group_noise=group_noise).users_per_group
    scenario = Scenario(sizes=make_equal_sizes(users), effect=0.2, group_noise=group_noise)
    assert simulate_rejection_rates(scenario, 400, hypotheses=hypotheses)[0] == pytest.approx(
        0.8, abs=0.06
    )


def test_sample_size_scales_with_trials_per_user_and_dispersion():
    multi_trial_size = compute_sample_size(kpi={"trials_per_user": 8, "dispersion": 2})
    assert multi_trial_size.users_per_group == pytest.approx(
        compute_sample_size().users_per_group / 4, abs=1
    )


def test_unplannable_sample_size_has_a_reason():
    assert "add groups" in compute_sample_size(group_noise=0.05).obstacle
    assert compute_sample_size(kpi={"baseline": None}).obstacle == "set kpis.kpi.baseline"


def test_three_groups_and_many_pairs_have_a_finite_sample_size():
    metrics = {f"m{n}": {"a": 0.3, "b": 0.4, "c": 0.5} for n in range(40)}
    settings = AnalysisSettings(
        metrics=list(metrics), kpis={"kpi": {"rate": "kpi", "baseline": 0.05}}
    )
    assert compute_sample_sizes(metrics, settings, Traffic())[0].users_per_group > 1e9
