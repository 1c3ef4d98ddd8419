"""Parses rendered pages, stores results in a project, and invokes commands on it."""

from datetime import date
from html.parser import HTMLParser

from typer.testing import CliRunner

from offab.cli import app
from offab.results import RunFailure
from offab.storage import archive
from tests.report.samples import make_result


class ParsedPage(HTMLParser):
    """A page's elements as (tag, attributes) pairs, and its visible text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._text_nodes = [], []
        self.feed(html)
        self.text = " ".join(" ".join(self._text_nodes).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem not in ("style", "script"):
            self._text_nodes.append(data)

    def get_attribute_values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def store_record(project, record):
    file_name = archive.FAILURE if isinstance(record, RunFailure) else archive.RESULT
    directory = archive.get_run_directory(project, record.run_id, record.batch)
    directory.write(file_name, record.model_dump_json())


def store_daily_result(project, day, *decisions, **changes):
    """Store a result for `day` of March 2026, with the run id "day-DAY"."""
    result = make_result(list(decisions), run_id=f"day-{day}", date=date(2026, 3, day), **changes)
    store_record(project, result)


def run_explain(project, *arguments):
    return _run_command("explain", project, *arguments)


def run_compare(project, *arguments):
    return _run_command("compare", project, *arguments)


def _run_command(name, project, *arguments):
    return CliRunner().invoke(app, [name, str(project.root), *arguments], catch_exceptions=False)
