"""offab inside Airflow: the Report tabs, the queue's pages and REST, and a task link.

pyproject.toml registers it as an entry point. Every Airflow process loads this file, tasks too, so
the web code is imported on first use.
"""

from functools import cached_property
from typing import Any
from urllib.parse import quote, urlsplit

from airflow.sdk import BaseOperatorLink, conf
from airflow.sdk.plugins_manager import AirflowPlugin

from offab_pages import MAIN_DAG, PREFIX, REPORTING_DAGS

BASE_PATH = urlsplit(conf.get("api", "base_url", fallback="")).path.rstrip("/")
REPORT_TAB = "offab-report"


class LazyApp:
    """An ASGI application that creates the real one on its first request."""

    @cached_property
    def app(self) -> Any:
        from offab_pages.airflow_host import AIRFLOW
        from offab_pages.app import create_app

        return create_app(AIRFLOW)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self.app(scope, receive, send)


class ReportLink(BaseOperatorLink):
    name = "Report"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        """Airflow calls this for every task, and shows no link for an empty string."""
        if (ti_key.dag_id, ti_key.task_id) != (MAIN_DAG, "gate_candidates"):
            return ""
        return (
            f"{BASE_PATH}/dags/{MAIN_DAG}/runs/{quote(ti_key.run_id, safe='')}/plugin/{REPORT_TAB}"
        )


def make_nav_view(name: str, page: str, svg_path: str) -> dict[str, Any]:
    def make_icon_url(color: str) -> str:
        return "data:image/svg+xml," + quote(
            f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24' fill='none' "
            f"stroke='{color}' stroke-width='2' stroke-linecap='round'><path d='{svg_path}'/></svg>"
        )

    return {
        "name": name,
        "destination": "nav",
        "nav_top_level": True,
        "url_route": f"offab-{page}",
        "href": f"{BASE_PATH}{PREFIX}/{page}",
        "icon": make_icon_url("#6f8dbd"),
        "icon_dark_mode": make_icon_url("#b9c9e4"),
    }


class OffabPlugin(AirflowPlugin):
    name = "offab"
    fastapi_apps: Any = [{"name": "offab", "app": LazyApp(), "url_prefix": PREFIX}]
    global_operator_extra_links: Any = [ReportLink()]
    external_views: Any = [
        {
            "name": "Report",
            "destination": "dag_run",
            "url_route": REPORT_TAB,
            "href": f"{BASE_PATH}{PREFIX}/run?dag_id={{DAG_ID}}&run_id={{RUN_ID}}",
            "applies_to": {"dag_id": list(REPORTING_DAGS)},
        },
        {
            "name": "Report",
            "destination": "task_instance",
            "url_route": "offab-task-report",
            "href": f"{BASE_PATH}{PREFIX}/task-report?dag_id={{DAG_ID}}&run_id={{RUN_ID}}"
            "&task_id={TASK_ID}&map_index={MAP_INDEX}",
            "applies_to": {"operator": ["OffabEvaluateOperator"]},
        },
        make_nav_view("Reports", "reports", "M6 3h12v18H6zM9 8h6M9 12h6M9 16h3"),
        make_nav_view("Queue", "queue", "M9 6h12M9 12h12M9 18h12M3 6h2M3 12h2M3 18h2"),
        make_nav_view(
            "Candidates",
            "candidates",
            "M4 5v2M4 6h10M14 5v2M9 11v2M9 12h12M21 11v2M6 17v2M6 18h10M16 17v2",
        ),
        make_nav_view(
            "Track record", "track-record", "M4 4v16h16M8 16v.1M12 11v.1M15 14v.1M19 7v.1"
        ),
    ]
