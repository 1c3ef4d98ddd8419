"""The notification hook: OFFAB_NOTIFY names a function, as MODULE:NAME, that takes a Notice."""

import os
import pkgutil
from dataclasses import dataclass

from offab.errors import InputError
from offab.orchestration.task_planning import NO_BATCH, TaskSpec
from offab.report import messages
from offab.report.headline import format_headline
from offab.results import RunResult
from offab.storage import archive

NOTIFY_VARIABLE = "OFFAB_NOTIFY"
FAILURE_MESSAGE = "Failed. The log of the first failed task says why."


@dataclass(frozen=True)
class Notice:
    """The outcome of one batch."""

    name: str  # PROJECT/BATCH; the DAG's id where the run failed before it had chosen batches
    failed: bool
    text: str  # the decision, or why the batch failed; never rows of the log
    link: str  # the standalone report, or `run_link` if there is none
    run_link: str  # the DAG run's Report tab


def format_decision(result: RunResult) -> str:
    """Return the decision's headline, followed by the results and alerts of online tests."""
    alerts = (messages.get_first_line(alert.message) for alert in messages.list_alerts(result))
    dry_run = [messages.format_queue_changes(result)] if result.dry_run else []
    screening = result.screening
    tests = messages.list_test_results(result)
    tests += [screening.summary] if screening and screening.date == result.date else []
    return " ".join([format_headline(result), *dry_run, *tests, *alerts])


def describe_failure(task_spec: TaskSpec, run_id: str) -> str | None:
    """Return the cause in the batch's stored failure. Only an InputError leaves one."""
    if not task_spec["store_url"]:
        return None
    batch = task_spec["batch"] or NO_BATCH
    directory = archive.get_run_directory_in_store(task_spec["store_url"], run_id, batch)
    if (failure := archive.read_failure(directory)) is None:
        return None
    cause = messages.format_failure_cause(failure)
    return f"Failed. {messages.replace_options_with_form_fields(cause)}"


def send_notice(notice: Notice) -> None:
    """Call the function that OFFAB_NOTIFY names, if it is set."""
    if not (target := os.environ.get(NOTIFY_VARIABLE)):
        return
    try:
        send = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{NOTIFY_VARIABLE} is '{target}', which can't be imported ({error}). "
            "Set it to MODULE:FUNCTION, with the module on the workers' Python path."
        ) from None
    send(notice)
