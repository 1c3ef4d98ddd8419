"""Opening the plugin's pages inside Airflow's own frame, at a phone's and a laptop's width."""

from urllib.parse import quote

from scripts.local_airflow import MAIN_DAG

PHONE_WIDTH, LAPTOP_WIDTH = WIDTHS = (390, 1280)


def get_plugin_frame(page):
    return page.frame_locator("iframe[src*='/offab/']")


def open_page(page, airflow, name, width, project=None):
    """Return the frame of one of the pages in Airflow's navigation."""
    page.set_viewport_size({"width": width, "height": 900})
    route = f"/offab/{name}?project={project}" if project else ""
    page.goto(f"{airflow.url}/plugin/offab-{name}{route}")
    return get_plugin_frame(page)


def open_run(page, airflow, run_id, width, dag_id=MAIN_DAG):
    """Return a run's frame and its report's body: from Reports on a phone, or else from its tab."""
    if width == PHONE_WIDTH:
        frame = open_page(page, airflow, "reports", width)
        frame.locator("tr", has_text=run_id).get_by_role("link").click()
    else:
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(f"{airflow.url}/dags/{dag_id}/runs/{quote(run_id)}/plugin/offab-report")
        frame = get_plugin_frame(page)
    return frame, frame.frame_locator("iframe").locator("body")


def assert_no_overflow(frame):
    assert frame.locator("html").evaluate("html => html.scrollWidth <= html.clientWidth")
