import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr, spearmanr

from offab import pareto
from offab.errors import InputError
from offab.sessions.exported import measure_lists
from offab.sessions.front import Front, get_objective_vector, spread


@pytest.fixture(scope="module")
def front(model, split):
    return pareto.evaluate(model, split[1], points=15)


def test_one_model_trades_recall_for_order_density_and_beats_popularity(front):
    assert (
        spearmanr([get_objective_vector(point.metrics, front.axes) for point in front.points])[0]
        <= -0.9
    )
    clicks, orders = front.points[0].metrics, front.points[-1].metrics
    assert clicks["recall"].low > 2 * front.popularity["recall"].high
    assert clicks["recall"].low > orders["recall"].high
    assert orders["od"].low > 2 * clicks["od"].high
    assert Front.model_validate_json(front.model_dump_json()) == front


def test_the_hypotheses_hold_in_a_simulated_online_test(front, model, shop):
    points = {f"g{n}": point for n, point in enumerate(spread(front, 5))}
    groups = {name: model.serving(point.preference) for name, point in points.items()}
    online = shop.online_test(groups, {f"u{n}": f"g{n % 5}" for n in range(40_000)})

    def compute_correlation(metric, kpi):
        return pearsonr([point.metrics[metric].value for point in points.values()], kpi).statistic

    conversion = online["orders"] / online["clicks"]
    assert compute_correlation("recall", online["clicks"] / online["impressions"]) > 0.9
    assert compute_correlation("od", conversion) > 0.9
    assert compute_correlation("product", online["units"] / online["users"]) > 0.9
    assert compute_correlation("recall", conversion) < -0.9


def test_exported_lists_score_as_the_model_does(front, model, split, tmp_path):
    sessions, point = split[1], front.points[7]
    for index, block in enumerate(
        model.iter_top_k(sessions, sessions.next_clicks - 1, point.preference, 20)
    ):
        click = np.repeat(sessions.next_clicks[block.rows], 20)
        session = sessions.session_indices[click]
        columns = {
            "session_id": sessions.ids.take(session),
            "step": click - sessions.starts[session],
            "position": np.tile(np.arange(1, 21), len(block.rows)),
            "item_id": model.catalogue.take(block.items.ravel()),
        }
        pd.DataFrame(columns).to_parquet(tmp_path / f"{index}.parquet")
    assert measure_lists(tmp_path, sessions).metrics.items() <= point.metrics.items()


def test_sessions_that_the_model_has_seen_are_refused(model, split, shop):
    with pytest.raises(InputError, match="overlaps its training data"):
        pareto.evaluate(model, split[0])
    with pytest.raises(InputError, match="Evaluate on later sessions"):
        pareto.evaluate(model, model.select_held_out(split[0]))
    assert model.select_held_out(shop.sessions(16_000)).ids == split[1].ids
