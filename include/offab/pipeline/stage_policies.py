"""The task `load_models`: stages each policy and side table once, in the log's shards."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import cast

from offab.config.base import validate_settings
from offab.config.parameters import list_resolved_settings
from offab.config.policies import (
    ExpressionPolicy,
    KeyedPolicy,
    LoggedPolicy,
    MalformedPolicy,
    ModelPolicy,
    Policy,
    ProcessSettings,
    PythonPolicy,
    TablePolicy,
)
from offab.errors import InputError
from offab.log.pools import PoolSpec
from offab.log.reader import require_unambiguous_column
from offab.pipeline import artifacts
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.pipeline.input_files import list_policy_files
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.run import Run, TaskShare
from offab.policies.code_files import list_code_files
from offab.policies.kinds import list_required_features, stage_policy
from offab.policies.process import WorkerManager, WorkersStoppedError
from offab.policies.scorers.model import list_model_modules, resolve_registry_uri
from offab.policies.side_tables import (
    UnavailableTable,
    require_current_day_column,
    stage_features,
    stage_unavailable_items,
)
from offab.policies.staged import (
    POOL,
    UNAVAILABLE,
    StagedTable,
    get_feature_table_paths,
    get_side_table_paths,
)
from offab.policies.staging import SharedResources, StagingContext
from offab.policies.two_stage.ranking import group_by_ranker
from offab.runtime.parallel import get_thread_count
from offab.runtime.progress import map_with_progress
from offab.sources.inventory import compute_content_digest, compute_fingerprint, require_input
from offab.sources.patterns import has_date_placeholder
from offab.storage.cache import is_retention_enabled
from offab.storage.files import compute_digest
from offab.storage.score_store import ScoreStore

_MAX_EXPRESSIONS_PER_GROUP = 16


def stage_policies(
    run: Run, share: TaskShare, concurrent_task: Callable[[], None] = lambda: None
) -> None:
    """Stage this task's share of the tables, while `concurrent_task` runs in the calling thread.

    An error in `concurrent_task` stops the staging, and takes precedence over a staging error.
    """
    names = [
        name
        for group in share.select(_group_table_names(run))
        for name in group
        if not run.has_artifact(artifacts.STAGED_TABLE[name])
    ]
    stager = _Stager(run, names)
    stage_all = partial(
        map_with_progress, "Loading the models", stager.stage_group, stager.plan_groups()
    )
    # Staging runs in another thread, so that on a signal this one can stop the worker processes.
    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(copy_context().run, stage_all)
            concurrent_task()
            future.result()
        finally:
            stager.shared.workers.stop()


def _list_table_names(run: Run) -> list[str]:
    """Return the names to stage. The logged pools are staged on demand, by their retriever."""
    side_tables = [name for name in get_side_table_paths(run.plan.settings) if name != POOL]
    return [*side_tables, *run.policies]


def _group_table_names(run: Run) -> list[list[str]]:
    """Return the names in groups that one task stages: a shared ranker's policies, or one name."""
    groups = group_by_ranker(run.policies)
    grouped_names = {name for group in groups for name in group}
    return groups + [[name] for name in _list_table_names(run) if name not in grouped_names]


class _Stager:
    """Stages the policies and side tables `names` of one task."""

    def __init__(self, run: Run, names: list[str]) -> None:
        self.run, self.names, self.log = run, names, load_log_layout(run)
        self.policies = {name: policy for name, policy in run.policies.items() if name in names}
        self.expression_policies = {
            name: policy
            for name, policy in self.policies.items()
            if isinstance(policy, ExpressionPolicy) and policy.uses_pool
        }
        self.ranker_groups = group_by_ranker(self.policies)
        settings = run.plan.settings
        worker_count = sum(
            isinstance(self.policies.get(group[0]), ProcessSettings) for group in self.plan_groups()
        )
        self.shared = SharedResources(
            timezone=settings.log.clock or settings.log.timezone,
            pool_spec=PoolSpec(
                log=settings.log,
                log_spec=run.log_spec,
                log_partitions=run.plan.partitions,
                response_columns=settings.responses,
                request_features=settings.reward_model.features,
                requested_features=list_required_features(self.policies.values()),
                needs_text=worker_count > 0,
            ),
            feature_table_paths=get_feature_table_paths(settings),
            verify_pool_files=self._verify_pool_files,
            workers=WorkerManager(max(get_thread_count() // max(worker_count, 1), 1)),
            score_store=ScoreStore(run.project) if is_retention_enabled(run.project) else None,
        )

    def plan_groups(self) -> list[list[str]]:
        """Group the policies that share subexpressions or a ranker. Other names stay single."""
        names, thread_count = list(self.expression_policies), get_thread_count()
        groups_per_thread = -(-len(names) // (_MAX_EXPRESSIONS_PER_GROUP * thread_count))
        group_count = min(groups_per_thread * thread_count, len(names))
        offsets = [len(names) * index // max(group_count, 1) for index in range(group_count + 1)]
        groups = [names[start:stop] for start, stop in pairwise(offsets)]
        groups += self.ranker_groups
        grouped_names = {name for group in groups for name in group}
        return groups + [[name] for name in self.names if name not in grouped_names]

    def stage_group(self, group: list[str]) -> None:
        workers = self.shared.workers
        try:
            for name in group:
                if not workers.is_stopped:
                    stage = partial(self._stage_table, name, group)
                    self.run.compute_if_absent(artifacts.STAGED_TABLE[name], stage)
        except WorkersStoppedError:
            return  # another thread raises the error that is ending the run
        except BaseException:
            workers.stop()
            raise

    def _stage_table(self, name: str, group: Sequence[str]) -> StagedTable:
        if name in self.policies:
            return self._stage_policy(name, group)
        run = self.run
        if name == UNAVAILABLE:
            staged = self._stage_unavailable_items()
        else:
            path = self.shared.feature_table_paths[name]
            staged = stage_features(name, path, run.plan.root, run.work_directory, self.log)
        run.require_input_unchanged(name)
        return staged

    def _stage_unavailable_items(self) -> StagedTable:
        setting = self.run.plan.settings.unavailable
        assert setting
        try:
            table = validate_settings(UnavailableTable, setting.model_dump(), "offab.yaml")
            return stage_unavailable_items(self._create_context(UNAVAILABLE, table), table.path)
        except InputError as error:
            raise InputError(f"unavailable: {error}") from None

    def _stage_policy(self, name: str, group: Sequence[str]) -> StagedTable:
        """A candidate's InputError is stored in its record. Production's stops the run."""
        policy, plan, staged = self.policies[name], self.run.plan, StagedTable()
        try:
            self._validate_policy(policy)
            if isinstance(policy, ModelPolicy) and policy.is_movable_uri:
                pin = partial(resolve_registry_uri, policy, plan.root, self.shared.workers)
                uri = self.shared.memo((policy.path, policy.interpreter), pin)
                policy = policy.model_copy(update={"path": uri})
            if isinstance(policy, KeyedPolicy):
                staged = stage_policy(self._create_context(name, policy, group))
            if isinstance(policy, TablePolicy):
                require_current_day_column(policy.path, staged, self.log.days or [])
            version = _compute_version(policy, plan.root, staged.modules)
            self.run.require_input_unchanged(name)
        except InputError as error:
            if name not in plan.batch.candidates:
                raise InputError(f"{name}: {error}") from None
            return StagedTable(version=policy.version or "unknown", error=str(error))
        return staged.model_copy(update={"version": version})

    def _validate_policy(self, policy: Policy) -> None:
        if isinstance(policy, MalformedPolicy):
            raise InputError(policy.error)
        columns = [policy.column] if isinstance(policy, LoggedPolicy) else policy.key_columns
        for column in sorted(set(columns).difference(self.log.columns)):
            require_unambiguous_column(self.run.log_spec, self.run.plan.partitions, column)
        if policy.last_training_day and not self.log.days:
            raise InputError(
                f"trained_until: {policy.last_training_day} needs a log with timestamps. Add "
                "them, or write `earlier`."
            )
        if isinstance(policy, LoggedPolicy) and policy.column in self.run.plan.settings.responses:
            raise InputError(
                f"Column '{policy.column}' is a metric, and holds no probabilities. "
                "Correct the policy's `column`."
            )

    def _create_context(
        self, name: str, policy: KeyedPolicy, group: Sequence[str] = ()
    ) -> StagingContext:
        plan, expressions = self.run.plan, self.expression_policies
        variant = plan.batch.variants.get(name)
        return StagingContext(
            name,
            policy,
            plan.root,
            self.run.work_directory,
            self.log,
            plan.settings.seed,
            is_production=name not in plan.batch.candidates,
            shared=self.shared,
            expression_group={key: expressions[key] for key in group if key in expressions},
            ranker_group={key: cast("KeyedPolicy", self.policies[key]) for key in group},
            grid_keys=tuple(variant.parameters) if variant else (),
        )

    def _verify_pool_files(self) -> None:
        if POOL in self.run.plan.inputs:
            self.run.require_input_unchanged(POOL)


def compute_policy_version(policy: Policy, root: Path) -> str:
    """Return the version that staging `policy` now would give it. This may load its model."""
    modules: list[str] = []
    if isinstance(policy, ModelPolicy) and not policy.version:
        workers = WorkerManager()
        if policy.is_movable_uri:
            policy = policy.model_copy(update={"path": resolve_registry_uri(policy, root, workers)})
        if _has_versioned_modules(policy):
            modules = list_model_modules(policy, root, workers)
    return _compute_version(policy, root, modules)


def _has_versioned_modules(policy: Policy) -> bool:
    """Whether the project's modules that its model imports count towards its version."""
    return any(not has_date_placeholder(path) for path in policy.files)


def _compute_version(policy: Policy, root: Path, model_modules: list[str]) -> str:
    """Return the declared `version`, or else a digest of the settings and the files' content.

    Daily `{date}` files are left out: they are one model, retrained. Raises InputError if a file
    is missing.
    """
    paths = list_policy_files(policy, root)
    if _has_versioned_modules(policy):
        paths = [*paths, *list_code_files(sorted(model_modules), root)]
    for path in paths:
        require_input(path, root)
    if policy.version:
        return policy.version
    settings = policy.model_dump(
        mode="json", exclude_defaults=True, exclude={"trained_until", "tags"}
    )
    content_digests = [
        _get_content_digest(path, root, compute_fingerprint(path, root))
        for path in paths
        if not has_date_placeholder(path)
    ]
    if isinstance(policy, PythonPolicy):
        content_digests += list_resolved_settings(policy.parameters)
    return compute_digest(sorted(settings.items()), content_digests)[:10]


@lru_cache(64)
def _get_content_digest(path: str, root: Path, _fingerprint: str) -> str:
    """Cached by fingerprint, because the points of a grid share their files."""
    return compute_content_digest(path, root)


def load_inputs(run: Run) -> EvaluationInputs:
    """Return the settings, log layout and staged tables that the later steps work on."""
    settings, candidates = run.plan.settings, run.plan.batch.candidates
    staged = {name: run.load(artifacts.STAGED_TABLE[name]) for name in _list_table_names(run)}
    inputs = EvaluationInputs(
        run.plan.root, run.work_directory, settings, candidates, load_log_layout(run), staged
    )
    require_valid_candidate(run, inputs.get_staging_errors())
    return inputs


def require_valid_candidate(run: Run, errors: dict[str, str]) -> None:
    """Raise InputError if `errors`, by candidate name, cover the whole batch."""
    if len(errors) == len(run.plan.batch.candidates):
        causes = [f"{name}: {error}" for name, error in list(errors.items())[:3]]
        raise InputError(f"No candidate of batch '{run.batch_name}' is valid. " + "\n".join(causes))
