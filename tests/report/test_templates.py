"""Static checks of the names in templates, which cover branches that no test renders."""

import dataclasses
import datetime as dt
from pathlib import Path

import pytest
from jinja2 import StrictUndefined, meta, nodes
from jinja2.runtime import LoopContext

from offab import results
from offab.report import candidate_messages, figures, messages, page, screening, terms
from offab.report.candidates import CandidateResult
from offab.report.numbers import UpliftScale
from offab.results import screening as screening_results
from offab.sessions.front import Front, Point
from offab.study import figures as study_figures
from offab.study import messages as study_messages
from offab.study import results as study_results
from offab.study.track_record import TrackRecord

STUDY_TEMPLATES = Path(study_results.__file__).with_name("templates")
TEMPLATE_PATHS = sorted([*page.TEMPLATES.glob("*.html"), *STUDY_TEMPLATES.glob("*.html")])

# By template directory: the modules and the other variables that its renderers pass.
MODULES = {
    page.TEMPLATES: {
        "messages": messages,
        "candidate_messages": candidate_messages,
        "figures": figures,
        "terms": terms,
        "screening_messages": screening,
    },
    STUDY_TEMPLATES: {"messages": study_messages, "figures": study_figures},
}
VARIABLES = {
    page.TEMPLATES: {
        "run",
        "is_airflow_run",
        "headline",
        "candidates",
        "sweep_figures",
        "comparison_data",
        "provenance_sections",
    },
    STUDY_TEMPLATES: {"title", "result", "design", "track_record", "cause"},
}
VALUE_TYPES = [
    *(
        value
        for module in (results, screening_results, study_results)
        for value in vars(module).values()
        if isinstance(value, type)
    ),
    *(CandidateResult, UpliftScale, Front, Point, TrackRecord),
    *(LoopContext, dict, list, str, dt.datetime),
]


def list_attributes(value_type):
    fields = dataclasses.fields(value_type) if dataclasses.is_dataclass(value_type) else []
    return [
        *dir(value_type),
        *getattr(value_type, "model_fields", ()),
        *(field.name for field in fields),
    ]


def parse_template(path):
    environment = page.create_environment(path.parent)
    return environment, environment.parse(path.read_text(encoding="utf-8"))


def iter_attribute_paths(template):
    """Yield the attributes that filters take as strings, such as `selectattr("passed")`."""
    for node in template.find_all(nodes.Filter):
        if node.name in ("selectattr", "rejectattr"):
            yield node.args[0].value
        yield from (keyword.value.value for keyword in node.kwargs if keyword.key == "attribute")


@pytest.fixture(params=TEMPLATE_PATHS, ids=lambda path: f"{path.parents[1].name}/{path.name}")
def path(request):
    return request.param


def test_variables_filters_and_tests_are_defined(path):
    environment, template = parse_template(path)
    assigned = {node.name for node in template.find_all(nodes.Name) if node.ctx == "store"}
    defined = {*MODULES[path.parent], *VARIABLES[path.parent], *environment.globals, "macros"}

    assert environment.undefined is StrictUndefined
    assert meta.find_undeclared_variables(template) - assigned <= defined
    assert {node.name for node in template.find_all(nodes.Filter)} <= set(environment.filters)
    assert {node.name for node in template.find_all(nodes.Test)} <= set(environment.tests)


def test_attributes_exist(path):
    environment, template = parse_template(path)
    namespaces = MODULES[path.parent] | {"macros": environment.get_template("macros.html").module}
    attributes = {name for value_type in VALUE_TYPES for name in list_attributes(value_type)}

    for node in template.find_all(nodes.Getattr):
        if isinstance(node.node, nodes.Name) and node.node.name in namespaces:
            assert hasattr(namespaces[node.node.name], node.attr), f"line {node.lineno}"
        else:
            assert node.attr in attributes, f"line {node.lineno}"
    for attribute_path in iter_attribute_paths(template):
        assert set(attribute_path.split(".")) <= attributes
