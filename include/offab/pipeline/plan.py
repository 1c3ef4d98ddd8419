"""`RunPlan`: the settings and inputs of a run, frozen so that all its tasks see the same ones."""

import datetime as dt
from pathlib import Path

from pydantic import BaseModel

from offab.config.batch import Batch
from offab.config.project import ProjectSettings
from offab.experiments.arms import OnlineTestSpec
from offab.experiments.screening.spec import ScreeningSpec
from offab.log.partitions import LogPartition
from offab.pipeline.input_files import RunInput
from offab.pipeline.log_spec import LogColumns
from offab.results import CalibrationTest
from offab.sources.snapshots import Snapshots
from offab.storage.files import compute_digest


class RunHeader(BaseModel, frozen=True):
    """The fields that identify a run, with which its stored result or failure begins."""

    run_id: str
    project: str
    batch: str
    date: dt.date  # the window's last day
    first_day: dt.date | None  # None if the log has no window
    started_at: dt.datetime
    dry_run: bool

    @property
    def identity(self) -> str:
        """A digest that is the same for every attempt at this run id and batch."""
        return compute_digest(self.run_id, self.batch)


class RunPlan(BaseModel, frozen=True):
    """Everything that determines a run's result.

    Attributes:
        root: The project's directory.
        settings: With the arms of `online_tests` added to production.
        partitions: The window's log, in parts that separate workers can read.
        partition_keys: For each partition, a digest of its source and of the settings that convert
            it, which doesn't depend on the window. None if the source can't detect changes.
        inputs: The input files and their fingerprints, by name.
        online_tests: The tests whose rows may be in the log.
        screening_tests: The batch's screening tests whose results may apply, oldest first.
        production_digest: Of production's declaration in offab.yaml.
        calibration_tests: The finished tests that calibrate the estimates.
        shared_columns: The columns that are extracted for the project's other batches.
        cache_entry: The name of the `LogCache` entry that holds the extracted log.
        snapshots: The snapshot of each Delta or Iceberg table, at which every step reads it.
    """

    header: RunHeader
    root: Path
    settings: ProjectSettings
    batch: Batch
    partitions: list[LogPartition]
    partition_keys: list[str | None] = []
    inputs: dict[str, RunInput]
    online_tests: list[OnlineTestSpec] = []
    screening_tests: list[ScreeningSpec] = []
    production_digest: str | None = None
    calibration_tests: list[CalibrationTest] = []
    shared_columns: LogColumns = LogColumns()
    cache_entry: str
    snapshots: Snapshots = {}

    @property
    def fingerprints(self) -> dict[str, str]:
        """Each input's fingerprint by its name, and each table's snapshot by its location."""
        return {name: run_input.fingerprint for name, run_input in self.inputs.items()} | {
            f"table {location.removeprefix(f'{self.root}/')}": snapshot
            for location, snapshot in self.snapshots.items()
            if snapshot
        }
