"""Divides the log into partitions that workers read separately. Imports no numeric library."""

from uuid import uuid4

from offab.config.log import ResponseSettings
from offab.errors import InputError, format_suggestion
from offab.log.spec import LogSpec
from offab.sources.base import Partition
from offab.sources.inventory import compute_fingerprint
from offab.storage.files import compute_digest


class LogPartition(Partition, frozen=True):
    """A partition of the log.

    The first partition of a run also lists those of each table under log.responses, by metric.
    Its fingerprint covers them and the custom quality suite.
    """

    source_fingerprint: str = ""  # of its own rows; empty if the source can't detect changes
    event_partitions: dict[str, list[Partition]] = {}


def list_log_partitions(spec: LogSpec) -> list[LogPartition]:
    """Return the partitions of the window, sized for one worker each. There is at least one."""
    settings = spec.settings
    for metric in settings.matched_metrics:
        if metric not in spec.metrics:
            hint = format_suggestion(metric, spec.metrics)
            raise InputError(f"offab.yaml: log names '{metric}', which isn't a metric. {hint}")
    source = spec.create_source(settings)
    partitions = source.list_partitions(spec.window, settings.timezone)
    if not partitions:
        window_days, source_days = spec.days or [], list(filter(None, source.list_days()))
        raise InputError(
            f"The window from {window_days[0]} to {window_days[-1]} is empty: {source.name} has "
            f"files from {min(source_days)} to {max(source_days)}, and none in it. "
            "Pass the window's last day as --date."
        )
    if all(partition.is_empty for partition in partitions):
        raise InputError(f"{partitions[0].name} is empty. Export it again.")
    # A source that can't detect changes gets random fingerprints, so that no rows are reused.
    first, *others = (
        LogPartition(
            **dict(refined) | {"fingerprint": refined.fingerprint or uuid4().hex},
            source_fingerprint=refined.fingerprint,
        )
        for partition in source.coalesce_partitions(partitions)
        for refined in source.refine_partition(partition)
    )
    event_partitions = {
        metric: _list_event_partitions(spec, responses)
        for metric, responses in settings.responses.items()
    }
    fingerprints = [
        partition.fingerprint or uuid4().hex
        for metric_partitions in event_partitions.values()
        for partition in metric_partitions
    ]
    if settings.expectations:
        fingerprints.append(compute_fingerprint(settings.expectations, spec.root))
    fingerprint = compute_digest(first.fingerprint, fingerprints)
    update = {"event_partitions": event_partitions, "fingerprint": fingerprint}
    return [first.model_copy(update=update), *others]


def _list_event_partitions(spec: LogSpec, responses: ResponseSettings) -> list[Partition]:
    source = spec.create_source(responses)
    partitions = source.list_partitions(spec.get_event_range(responses), spec.settings.timezone)
    return source.coalesce_partitions(partitions)
