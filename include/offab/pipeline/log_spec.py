"""Derives the columns and the window that a run reads from the settings and the batches."""

from contextlib import suppress
from datetime import date
from importlib.metadata import version

from pydantic import BaseModel
from pydantic_core import to_json

from offab.config.batch import Batch, find_batch_files, load_batch
from offab.config.policies import (
    LoggedPolicy,
    MultiPolicyProduction,
    ProbabilityTablePolicy,
    UniformPolicy,
)
from offab.config.project import Project
from offab.errors import InputError
from offab.log.spec import LogSpec
from offab.storage.files import compute_digest
from offab.version import __version__

# Any other setting may change what is extracted or checked.
_SETTINGS_INDEPENDENT_OF_LOG = {"gate", "queue", "store", "tasks"}


class LogColumns(BaseModel, frozen=True):
    """The log columns that candidates use. An invalid one fails its candidate, and not the run."""

    propensities: tuple[str, ...] = ()  # of `logged` candidates
    keys: tuple[str, ...] = ()  # on which candidates' tables are joined

    @classmethod
    def from_batch(cls, batch: Batch) -> LogColumns:
        policies = batch.candidates.values()
        return cls(
            propensities=[policy.column for policy in policies if isinstance(policy, LoggedPolicy)],
            keys=[column for policy in policies for column in policy.key_columns],
        )

    def __or__(self, other: LogColumns) -> LogColumns:
        return LogColumns(
            propensities=self.propensities + other.propensities, keys=self.keys + other.keys
        )


def build_log_spec(
    project: Project,
    day: date,
    batch: Batch | None = None,
    shared_columns: LogColumns | None = None,
) -> LogSpec:
    """Return what to read for the window that ends on `day`. With no `batch`, for production."""
    settings = project.settings
    production_policies = settings.production_policies.values()
    candidates = batch.candidates.values() if batch else ()
    candidate_columns = LogColumns.from_batch(batch) if batch else LogColumns()
    candidate_columns |= shared_columns or LogColumns()

    label_columns = [column for policy in production_policies for column in policy.key_columns]
    label_columns += settings.unavailable.key if settings.unavailable else []
    propensity_columns = [
        policy.column for policy in production_policies if isinstance(policy, LoggedPolicy)
    ]
    optional_number_columns = set(candidate_columns.propensities)
    if isinstance(settings.production, MultiPolicyProduction):
        # An arm's propensity column may be null on other arms' rows, so it is validated later.
        label_columns.append(settings.production.column)
        optional_number_columns.update(propensity_columns)
        propensity_columns = []

    # Batches share a cache entry if their specs are equal, so omit the keys that every run reads.
    required_keys = {*label_columns, "user_id", "request_id", "item_id"}
    if settings.log.window_days:
        required_keys.add("day")
    optional_label_columns = [
        *sorted(set(candidate_columns.keys) - required_keys),
        *settings.segments,
        settings.estimators.strata,
    ]
    project_columns = {
        *required_keys,
        *(policy.column for policy in production_policies if isinstance(policy, LoggedPolicy)),
        *settings.segments,
        settings.estimators.strata,
        settings.online.column,
    }
    absent_columns = {name for name, column in settings.log.columns if column is None}
    return LogSpec(
        settings.log,
        project.root,
        day,
        settings.responses,
        propensity_columns=propensity_columns,
        optional_number_columns=sorted(optional_number_columns),
        label_columns=[name for name in label_columns if name not in absent_columns],
        optional_label_columns=[
            name for name in optional_label_columns if name and name not in absent_columns
        ],
        candidate_columns=sorted(
            {*candidate_columns.propensities, *candidate_columns.keys} - project_columns
        ),
        feature_columns=settings.reward_model.features,
        is_ranked=not all(
            isinstance(policy, LoggedPolicy | ProbabilityTablePolicy | UniformPolicy)
            for policy in (*production_policies, *candidates)
        ),
    )


def collect_shared_columns(project: Project, batch: Batch) -> LogColumns:
    """Return the active batches' columns, so that `batch`'s cache entry can serve them all."""
    columns, settings = LogColumns(), project.settings
    for name in find_batch_files(project):
        with suppress(InputError):  # an invalid batch is reported when it is run
            if (other_batch := load_batch(project, name)).active:
                columns |= LogColumns.from_batch(other_batch)
    # A column is parsed as one type only, and a column `day` would change how rows are dated.
    all_columns = columns | LogColumns.from_batch(batch)
    conflicting_columns = {
        "day",
        *set(all_columns.propensities).intersection(all_columns.keys),
        *settings.segments,
        *settings.reward_model.features,
        settings.estimators.strata,
    }
    return LogColumns(
        propensities=sorted(set(columns.propensities).difference(conflicting_columns)),
        keys=sorted(set(columns.keys).difference(conflicting_columns)),
    )


def compute_log_spec_digest(
    project: Project, day: date, batch: Batch, shared_columns: LogColumns
) -> str:
    """Return a digest that is equal for batches that can share a cache entry."""
    settings_json = project.settings.model_dump_json(exclude=_SETTINGS_INDEPENDENT_OF_LOG)
    log_spec = build_log_spec(project, day, batch, shared_columns)
    return compute_digest(__version__, version("pyarrow"), settings_json, to_json(log_spec))
