"""offab's description as an Airflow provider, which pyproject.toml registers as an entry point."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    """Return the metadata that `airflow providers list` and the Providers page show."""
    return {
        "package-name": "offab",
        "name": "offab",
        "description": "Offline A/B testing for recommenders.",
        "integrations": [{"integration-name": "offab", "tags": ["software"]}],
        "operators": [{"integration-name": "offab", "python-modules": ["offab.operators"]}],
        "extra-links": ["offab.operators.TaskReportLink"],
    }
