"""The settings that the DAG files share. A plain DagBag can't import a DAG file's sibling."""

from datetime import timedelta
from typing import Any

from offab.config.projects import find_project_directories
from offab.errors import InputError

TASK_DEFAULTS: dict[str, Any] = {
    "owner": "offab",
    "retries": 3,
    "retry_delay": timedelta(seconds=20),
    "retry_exponential_backoff": 3,
}

# Invalid input and bugs fail on every try. Other errors may be transient: a lost worker, a full
# disk, or an unreachable database.
NON_RETRYABLE_ERRORS: list[Any] = [
    InputError,
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    TypeError,
    ValueError,
]


def build_project_field(
    description: str, null_label: str = "Choose one"
) -> dict[str, dict[str, Any]]:
    """Return {"project": the arguments of its Param}, or {} unless there are several projects."""
    names = list(find_project_directories())
    field = {
        "default": None,
        "type": ["null", "string"],
        "enum": [None, *names],
        "values_display": {"null": null_label},
        "title": "Project",
        "description": description,
    }
    return {"project": field} if len(names) > 1 else {}
