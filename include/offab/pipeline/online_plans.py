"""Adding an online test's plan to each promotion and review, and a screening test's forecast."""

from functools import partial

import pyarrow as pa

from offab.experiments.planning import plan_tests, select_uplifts_to_test
from offab.experiments.traffic_sampling import sample_traffic
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.metric_definitions import load_metric_definitions
from offab.pipeline.run import Run
from offab.pipeline.screening_forecast import build_forecast
from offab.results import RunResult
from offab.storage.partitioning import WEIGHT_COLUMN, BucketRange, LogLayout
from offab.storage.spill import concat_tables, read_spill

_METRIC_COLUMNS = (
    *("_bucket", "_unit", WEIGHT_COLUMN, "user_id", "request_id"),
    *("timestamp", "day", "position", "item_id"),
)
_UNIT_BY_COLUMN = {"user_id": "user", "request_id": "request", None: "row"}


def add_test_plans(run: Run, result: RunResult) -> RunResult:
    """Return `result` with each pick's `online_test`, and with its `screening_forecast`."""
    goal, layout = run.plan.settings.metrics[result.goal], load_log_layout(run)
    unit, definitions = _UNIT_BY_COLUMN[layout.unit_column], load_metric_definitions(run)
    uplifts = select_uplifts_to_test(result.decisions, goal.sign)
    if not (uplifts or (unit == "user" and layout.days)):
        return result
    settings, numerator_columns = (
        run.plan.settings.online,
        goal.get_response_columns(result.goal)[:1],
    )
    if unit != "user" or any(definitions.levels[name] == "user" for name in numerator_columns):
        settings = settings.model_copy(update={"cuped_days": 0})
    traffic = sample_traffic(
        layout,
        partial(read_metric_columns, run, layout),
        definitions,
        result.goal,
        goal,
        logged_value=result.production[result.goal],
        cap_users=settings.cap_users,
    )
    if not traffic:
        return result
    plans = {
        name: plan.model_copy(update={"unit": unit})
        for name, plan in plan_tests(traffic, uplifts, settings).items()
    }
    decisions = [
        decision.model_copy(update={"online_test": plans.get(decision.candidate)})
        for decision in result.decisions
    ]
    forecast = build_forecast(run, result, traffic)
    return result.model_copy(update={"decisions": decisions, "screening_forecast": forecast})


def read_metric_columns(
    run: Run, layout: LogLayout, shard: BucketRange, *extra_columns: str
) -> pa.Table | None:
    """Read the columns that metrics need, and `extra_columns`. None if `shard` has no rows."""
    names = dict.fromkeys([*_METRIC_COLUMNS, *run.plan.settings.responses, *extra_columns])
    return concat_tables(
        chunk.select([name for name in names if name in chunk.column_names])
        for chunk in read_spill(run.work_directory, layout.files, shard)
    )
