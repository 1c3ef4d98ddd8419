"""Checks the manual against itself and against the code."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from typer.main import get_command

import offab
import offab.config
from offab.cli import app
from offab.config.base import Settings
from offab.config.batch import Batch
from offab.config.grid import Variant
from offab.config.policies import MalformedPolicy
from offab.estimation.estimators import ESTIMATORS
from offab.results import Decision, RunResult

CHECKOUT = Path(__file__).parents[1]
DOCS = CHECKOUT / "docs"
MANUAL = sorted(DOCS.glob("*.md"))
PAGES = [*MANUAL, *CHECKOUT.glob("*.md"), *CHECKOUT.glob("include/projects/*/README.md")]
FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)


def read_prose(page):
    return FENCED.sub("", page.read_text())


def find_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)) if "://" not in link]


def find_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def extract_code(*pages):
    snippets = []
    for page in pages:
        snippets += FENCED.findall(page.read_text()) + re.findall(r"`([^`]+)`", read_prose(page))
    return "\n".join(snippets)


def find_undocumented(names, *pages):
    return set(names) - set(re.findall(r"\w+", extract_code(*pages)))


def list_subclasses(model):
    return [
        subclass
        for child in model.__subclasses__()
        for subclass in (child, *list_subclasses(child))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_resolve(page):
    for link in find_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in find_anchors(target), link


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(find_links(CHECKOUT / "README.md"))


def test_every_setting_is_documented():
    for module in pkgutil.iter_modules(offab.config.__path__):
        importlib.import_module(f"offab.config.{module.name}")
    settings = {(model, key) for model in list_subclasses(Settings) for key in model.model_fields}
    # offab fills these in itself.
    internal = {(Batch, "variants"), (MalformedPolicy, "error")}
    keys = {key for model, key in settings - internal if model is not Variant}
    assert len(keys) > 100
    assert find_undocumented(keys, *MANUAL) == set()


def test_every_command_is_documented():
    code, reference = extract_code(*MANUAL), extract_code(DOCS / "configuration.md")
    for name, command in get_command(app).commands.items():
        assert f"offab {name}" in reference
        for part in getattr(command, "commands", ()):
            assert re.search(rf"^(offab {name} )?{part}\b", code, re.MULTILINE), (name, part)


def test_the_python_api_is_documented():
    members = [*dir(offab.Evaluation), *inspect.get_annotations(offab.Evaluation)]
    public = [name for name in members if not name.startswith("_")]
    arguments = inspect.signature(offab.evaluate).parameters
    assert find_undocumented([*offab.__all__, *public, *arguments], DOCS / "python.md") == set()


def test_the_results_fields_are_documented():
    fields = RunResult.model_fields | Decision.model_fields
    names = [field.alias or name for name, field in fields.items()]
    assert find_undocumented(names, DOCS / "configuration.md") == set()


def test_every_estimator_is_documented():
    assert find_undocumented(ESTIMATORS, DOCS / "estimators.md") == set()


def test_the_three_rows_give_the_values_in_their_table():
    text, variables = (DOCS / "concepts.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], variables)
    rows = re.findall(r"^\| `(\w+)` \|.*\| ([\d.]+) \|$", text, re.MULTILINE)
    values = variables["result"].estimates.set_index("estimator")["value"]
    assert len(rows) == 4
    assert [(name, f"{values[name]:.6f}") for name, _ in rows] == rows
    assert list(variables["result"].decisions["verdict"]) == ["unreliable"]


def test_the_documented_functions_can_be_inspected():
    """Airflow's @task does that, and it evaluates the annotations."""
    from offab import evaluate
    from offab.study.api import study, track_record

    for function in (evaluate, study, track_record):
        assert inspect.signature(function).parameters
