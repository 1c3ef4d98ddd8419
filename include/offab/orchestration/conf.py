"""The configuration that a trigger may pass. It holds only names, never a path or code."""

from collections.abc import Mapping
from typing import Any, Self

from offab.config.base import Settings, validate_settings


class TriggerConf(Settings):
    """The base of each DAG's `dag_run.conf`."""

    project: str | None = None

    @classmethod
    def parse(cls, raw_conf: Mapping[str, Any] | None) -> Self:
        # The trigger form sends an emptied field as "".
        values = {key: None if value == "" else value for key, value in (raw_conf or {}).items()}
        return validate_settings(cls, values, "The run's configuration")
