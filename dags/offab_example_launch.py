"""
### Example: hand the winners to an experiment platform

Runs whenever a candidate enters the queue, and logs the online test that each one needs.
It changes nothing. Copy it, and put the call to your platform in `launch_tests`.
"""

import logging
from typing import Any

from airflow.sdk import DAG, Asset, Connection, get_current_context, task

from offab.config.projects import export_connections, load_project

logger = logging.getLogger(__name__)

PROMOTIONS = Asset("offab_promotions")


@task(task_id="launch")
def launch_tests() -> list[str]:
    from offab.queue import Queue
    from offab.queue.messages import format_plan

    events: Any = get_current_context()["triggering_asset_events"][PROMOTIONS]
    ready = []
    for name in sorted({event.extra["project"] for event in events}):
        project = load_project(name)
        export_connections([project.settings.queue], Connection.get)
        queue = Queue.open(project)
        # The event is only a trigger: the queue may have changed since it was emitted.
        for entry in queue.entries(["queued"]):
            # To start the test for real, claim the entry first, so that no other launcher does:
            #   queue.claim(entry.candidate, version=entry.version, by="launcher", experiment=NAME)
            # Then serve `latest.declaration` as planned, and log the claimed entry's `arm`.
            logger.info("%s/%s is ready. %s", name, entry.candidate, format_plan(entry.latest))
            ready.append(f"{name}/{entry.candidate}")
    return ready


with DAG(
    "offab_example_launch",
    description="An example that consumes offab's promotions.",
    doc_md=__doc__,
    schedule=[PROMOTIONS],
    default_args={"owner": "offab"},
    tags={"offab", "example"},
) as dag:
    launch_tests()
