"""Reading a screening test's days, with its contenders' lists, and passing them to the analysis."""

import datetime as dt
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.batch import Batch
from offab.config.evaluation import PRODUCTION
from offab.config.metrics import Metric
from offab.config.policies import KeyedPolicy, MultiPolicyProduction, Policy, UnknownPolicy
from offab.errors import InputError
from offab.experiments.arms import PRODUCTION_ARM, get_arm_column
from offab.experiments.routing import get_arms, set_assigned_arms
from offab.experiments.screening.blocks import (
    PRODUCTION_INDEX,
    ResponseColumn,
    RowPolicy,
    ScreeningBlock,
)
from offab.experiments.screening.progress import (
    ScreeningAnalysis,
    complete_progress,
    make_initial_progress,
)
from offab.experiments.screening.spec import ScreeningSpec
from offab.kernels.hashing import search_sorted_exact
from offab.log.impressions import Impressions
from offab.metrics.columns import MetricColumns
from offab.metrics.responses import Response, collect_responses, list_metric_responses
from offab.pipeline import artifacts
from offab.pipeline.block_splitting import read_block_contexts
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.pipeline.fit import select_declared_examination
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.metric_definitions import load_metric_definitions
from offab.pipeline.online_logs import (
    StoredSequence,
    count_attribution_days,
    find_last_complete_day,
    open_checked_days,
)
from offab.pipeline.online_plans import read_metric_columns
from offab.pipeline.online_rows import load_assignments
from offab.pipeline.run import ALL_WORK, Run
from offab.pipeline.screening_policies import BlockPolicies
from offab.pipeline.stage_policies import compute_policy_version, load_inputs, stage_policies
from offab.propensity.contexts import Contexts, encode_day
from offab.results import Reason
from offab.results.screening import ScreeningProgress
from offab.sources.time_range import DAY

_EXCLUDED = -1  # the arm index of a row that neither production nor a contender served


def analyze_screening_tests(run: Run) -> list[ScreeningProgress]:
    """Return the progress of each screening test of the run's batch, oldest first.

    A complete test is left out once production has another version than it was compared with.
    """
    if not run.plan.screening_tests:
        return []
    production = _select_production(run)
    if isinstance(production, UnknownPolicy):
        version = production.version or production.kind
    else:
        version = compute_policy_version(production, run.project.root)
    analyses = (_analyze_test(run, spec, version) for spec in run.plan.screening_tests)
    return [progress for progress in analyses if progress.production_version in (None, version)]


def _select_production(run: Run) -> Policy | UnknownPolicy:
    """Return the policy that the arms are compared with."""
    settings = run.plan.settings
    production = settings.production
    if isinstance(production, MultiPolicyProduction):
        baseline_arm = run.load(artifacts.FITTED_MODELS).traffic.baseline_arm
        production = settings.production_policies[baseline_arm]
    return production if isinstance(production, KeyedPolicy) else UnknownPolicy(kind="unknown")


def _analyze_test(run: Run, spec: ScreeningSpec, production_version: str) -> ScreeningProgress:
    """An input error becomes an alert, and the offline evaluation goes on."""
    progress = make_initial_progress(spec.test, run.day, spec.errors)
    if progress.status == "complete":
        return progress
    changes = {"production_version": production_version}
    try:
        with ExitStack() as stack:
            progress = _update_progress(run, spec, progress, stack).model_copy(update=changes)
    except InputError as error:
        alert = Reason(
            code="test_unreadable",
            message=str(error),
            remedy="Correct the log, or stop this test and start another.",
        )
        return progress.model_copy(update={**changes, "alerts": [*progress.alerts, alert]})
    stop_day = spec.test.last_day
    if stop_day and stop_day <= find_last_complete_day(run):
        return complete_progress(progress, progress.last_day or stop_day)
    return progress


def _update_progress(
    run: Run, spec: ScreeningSpec, progress: ScreeningProgress, stack: ExitStack
) -> ScreeningProgress:
    settings, test = run.plan.settings, spec.test
    first_day = progress.first_day or test.first_day
    last_day = min(find_last_complete_day(run), test.last_day or dt.date.max)
    if progress.first_day:
        last_day = min(last_day, first_day + (test.max_days - 1) * DAY)
    if first_day > last_day or not spec.policies:
        return progress
    metrics = {
        name: metric
        for role in ("goal", "guardrail")
        for name, metric in settings.metrics.items()
        if metric.role == role and not metric.item_table
    }
    if settings.goal not in metrics:
        raise InputError(f"The goal '{settings.goal}' isn't a response, so no test can measure it.")
    production, label_columns = settings.production, []
    if not settings.online.assignments:
        label_columns.append(get_arm_column(production, settings.online))
    if isinstance(production, MultiPolicyProduction):
        label_columns.append(production.column)
    days_run = stack.enter_context(
        open_checked_days(
            run,
            first_day,
            last_day,
            metrics,
            tuple(dict.fromkeys(filter(None, label_columns))),
            (_select_production(run), Batch.model_construct(candidates=spec.policies)),
        )
    )
    if not (days_run and load_log_layout(days_run).row_count):
        return progress
    stage_policies(days_run, ALL_WORK)
    inputs, definitions = load_inputs(days_run), load_metric_definitions(days_run)
    if errors := inputs.get_staging_errors():
        raise InputError("; ".join(f"{arm}: {error}" for arm, error in errors.items()))
    end_day = test.first_day - count_attribution_days(settings.log, metrics) * DAY
    builder = _BlockBuilder(
        run,
        days_run,
        inputs,
        spec,
        first_day,
        metrics,
        collect_responses(metrics, definitions),
        _open_earlier_days(run, end_day, metrics, stack),
    )
    blocks = StoredSequence(days_run, artifacts.SCREENING_BLOCK, builder.iter_blocks())
    if not len(blocks):
        return progress
    analysis = ScreeningAnalysis(
        test,
        [first_day + index * DAY for index in range((last_day - first_day).days + 1)],
        inputs.log.position_count,
        metrics,
        {name: list_metric_responses(name, metrics[name], definitions) for name in metrics},
        settings.gate.false_discovery_rate,
        select_declared_examination(inputs),
    )
    return analysis.update_progress(progress, blocks)


def _open_earlier_days(
    run: Run, end_day: dt.date, metrics: Mapping[str, Metric], stack: ExitStack
) -> Run | None:
    """Return the days before `end_day` for CUPED. Without them, the intervals are only wider."""
    if not (day_count := run.plan.settings.online.cuped_days):
        return None
    try:
        days = open_checked_days(run, end_day - day_count * DAY, end_day - DAY, metrics, ())
        return stack.enter_context(days)
    except InputError:
        return None


@dataclass(frozen=True)
class _BlockBuilder:
    """Builds the blocks of `days_run`, whose candidates are the test's arms."""

    run: Run
    days_run: Run
    inputs: EvaluationInputs
    spec: ScreeningSpec
    first_day: dt.date
    metrics: Mapping[str, Metric]
    responses: Mapping[str, Response]
    earlier_run: Run | None

    def iter_blocks(self) -> Iterator[ScreeningBlock]:
        for shard in self.inputs.log.shards:
            blocks = map(self._build_block, read_block_contexts(self.inputs, shard))
            yield from filter(None, blocks)

    def _build_block(self, contexts: Contexts) -> ScreeningBlock | None:
        rows, policies = contexts.rows, BlockPolicies(self.inputs, contexts)
        columns = MetricColumns(rows, load_metric_definitions(self.days_run))
        arms, production = self._find_arm_indices(rows), policies.production
        is_kept = arms != _EXCLUDED
        if production:  # elsewhere, there is no baseline to compare with
            is_kept &= (production.policy.pool_indices >= 0)[contexts.index_by_row]
        times = rows.get_codes("day")
        if rows.has_column("timestamp"):
            times = rows.table["timestamp"].cast(pa.int64()).fill_null(0).to_numpy()
        order = np.lexsort((times, columns.user))
        if not len(indices := order[is_kept[order]]):
            return None
        served, references = (
            [RowPolicy.from_propensities(production, indices) if production else None],
            {},
        )
        for index, arm in enumerate(self.spec.test.arms, start=1):
            policy = policies.read_policy(arm.arm)
            served.append(RowPolicy.from_propensities(policy, indices) if policy else None)
            if policy and policies.production_ranking:
                reference = policies.production_ranking.build_reference(policy)
                references[index] = RowPolicy.from_propensities(reference, indices)
        baseline = served[PRODUCTION_INDEX]
        if production and (greedy := production.remove_exploration()) is not production:
            baseline = RowPolicy.from_propensities(greedy, indices)
        ratios = {
            name: columns.compute_ratio_columns(name, metric)
            for name, metric in self.metrics.items()
            if not metric.ratio
        }
        return ScreeningBlock(
            user=columns.user[indices],
            day=rows.get_codes("day")[indices] - encode_day(self.first_day),
            position=rows.position[indices],
            arm=arms[indices],
            sample_weight=rows.sample_weight[indices] if self.inputs.settings.log.weight else None,
            request_shares=columns.compute_unit_shares("request")[indices],
            responses={
                name: ResponseColumn.from_response(response, columns, indices)
                for name, response in self.responses.items()
            },
            counts={name: ratio[1][indices] for name, ratio in ratios.items() if ratio},
            earlier_totals=self._sum_earlier_responses(rows),
            served=served,
            baseline=baseline,
            references=references,
        )

    def _find_arm_indices(self, rows: Impressions) -> np.ndarray:
        """Production's rows are those of no test's arm, and of no other declared policy."""
        settings, table = self.run.plan.settings, rows.table
        production, arm_column = (
            settings.production,
            get_arm_column(settings.production, settings.online),
        )
        assert arm_column
        if assignments := load_assignments(self.run):
            table = set_assigned_arms(table, assignments.lookup_arms(table), production)
        labels = get_arms(table, arm_column)
        tested_arms = pa.array([test.arm for test in self.run.plan.online_tests], pa.string())
        is_production = pc.invert(pc.is_in(labels, tested_arms))
        if (
            isinstance(production, MultiPolicyProduction)
            and PRODUCTION_ARM not in production.policies
        ):
            baseline_arm = self.run.load(artifacts.FITTED_MODELS).traffic.baseline_arm
            baseline = baseline_arm.removeprefix(f"{PRODUCTION}/")
            is_production = pc.and_(
                is_production, pc.equal(get_arms(table, production.column), baseline)
            )
        names = [arm.arm if arm.arm in self.spec.policies else None for arm in self.spec.test.arms]
        indices = pc.index_in(labels, pa.array(names, pa.string())).fill_null(-1).to_numpy() + 1
        is_kept = (indices > 0) | is_production.to_numpy(zero_copy_only=False)
        if anonymous_users := settings.log.anonymous_users:  # a hash puts them all in one arm
            is_anonymous = pc.is_in(table["user_id"].cast(pa.string()), pa.array(anonymous_users))
            is_kept &= ~is_anonymous.to_numpy()
        return np.where(is_kept, indices, _EXCLUDED).astype(np.int64)

    def _sum_earlier_responses(self, rows: Impressions) -> dict[str, np.ndarray]:
        """Return `ScreeningBlock.earlier_totals`. A user's one value may repeat the test's own."""
        if not (earlier_run := self.earlier_run):
            return {}
        units = rows.get_values("_unit")[rows.unit_offsets[:-1]]
        table = read_metric_columns(earlier_run, load_log_layout(earlier_run), rows.bucket_range)
        earlier = Impressions.from_unsorted_table(table) if table else None
        indices, users = np.empty(0, np.int64), np.empty(0, np.int64)
        if earlier:
            order = np.argsort(units)
            matches = search_sorted_exact(earlier.get_values("_unit"), units[order])
            indices = np.flatnonzero(matches >= 0)
            users = order[matches[indices]]
        totals = {}
        for name, response in self.responses.items():
            if response.level != "user":
                totals[name] = np.zeros((2, len(units)))
                if earlier:
                    columns = MetricColumns(earlier, load_metric_definitions(self.days_run))
                    column = ResponseColumn.from_response(response, columns, indices)
                    for total, values in zip(
                        totals[name], (column.values, column.unit_shares), strict=True
                    ):
                        total += np.bincount(
                            users, values * earlier.sample_weight[indices], len(units)
                        )
        return totals
