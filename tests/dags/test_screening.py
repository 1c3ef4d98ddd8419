"""A screening test of 19 contenders on 5% of the users, analyzed by the DAG."""

import pytest

from offab import Screening
from scripts.serverless import run_dag
from tests.dags.builders import read_stored_outcome
from tests.experiments.screening_shop import make_shop, make_world, run_day


@pytest.mark.services
def test_the_dag_promotes_the_proven_contender_with_no_edit_to_the_project(tmp_path):
    directory = tmp_path / "projects/shop"
    shop = make_shop(["good", "bad", *list(make_world().pools)[1:18]], 24_000, 1_000)
    day = shop.write_project(directory, log={"path": "logs/*.parquet", "window_days": 1}, tasks=2)
    run_day(directory, day)
    screening = Screening.open(directory)
    test = screening.start("sweep", by="ana", top=19)
    assert (len(test.arms), sum(arm.share for arm in test.arms)) == (
        19,
        pytest.approx(0.05, abs=1e-4),
    )
    # Equally active users, since a few heavy ones would leave a small arm few degrees of freedom.
    shop.visit_rates[:] = 24 * shop.visit_rates.mean()
    assignment = shop.assign_users(test)
    day = max(shop.write_day(directory, *assignment) for _ in range(3))

    run = run_dag(tmp_path / "airflow", [tmp_path / "projects"], {"date": str(day)})

    assert run.state == "success"
    result, truth = read_stored_outcome(directory, run.run_id), shop.compute_uplifts()
    promoted = [entry.candidate for entry in result.decisions if entry.verdict == "promote"]
    assert "good" in promoted
    assert all(truth[name] > 0 for name in promoted)
    assert "good" in run.events["offab_promotions"][0]["candidates"]
    assert "screen1-bad" in result.screening.arms_to_drop
    assert screening.get_latest_test().progress == result.screening
