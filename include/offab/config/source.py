"""The settings that locate a table, shared by the log and its tables of responses."""

import re
from typing import Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import Field, field_validator, model_validator

from offab.config.base import Settings
from offab.config.database import Database
from offab.errors import format_suggestion

CATALOG_SCHEME = "iceberg://"  # iceberg://CATALOG/NAME names a catalog's table in any `path`


class CatalogTable(Settings):
    """An Iceberg table in a catalog that PyIceberg's configuration defines."""

    catalog: str = Field("default", pattern=r"^[^/]+$")
    name: str = Field(min_length=1)  # with its namespace, as in recs.impressions


class SourceSettings(Settings):
    """The location of a table: a `path`, a catalog's `table`, or a `query` to a `database`."""

    path: str | None = None
    table: CatalogTable | None = None
    query: str | None = None
    database: Database | None = None
    where: dict[str, str | bool] = Field(default_factory=dict)  # column: value, of the rows to read
    timestamp_format: str | None = None  # for ambiguous text, such as %d/%m/%Y %H:%M
    clock: str | None = None  # the time zone of timestamps with no offset; default log.timezone

    @field_validator("clock", "timezone", check_fields=False)
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        try:
            return name if name is None else ZoneInfo(name).key
        except KeyError, ValueError, OSError:
            hint = format_suggestion(str(name), ["UTC", *sorted(available_timezones())])
            raise ValueError(f"'{name}' isn't a time zone such as Asia/Seoul. {hint}") from None

    @model_validator(mode="after")
    def _validate_path_or_query(self) -> Self:
        if sum(map(bool, (self.path, self.table, self.query))) != 1:
            raise ValueError(
                "give either path, for files, or query and database, for SQL, or table, for an "
                "Iceberg catalog"
            )
        if bool(self.query) != bool(self.database and self.database != Database()):
            raise ValueError("query requires database: {url: ...} or database: {connection: ...}")
        return self

    @property
    def location(self) -> str | None:
        """`path`, or `table` written as a path. None for a query."""
        return (
            f"{CATALOG_SCHEME}{self.table.catalog}/{self.table.name}" if self.table else self.path
        )

    @property
    def statement(self) -> str:
        return (self.query or "").strip().rstrip(";")

    @property
    def bound_parameters(self) -> set[str]:
        """Those of `start` and `end` that the query uses as bound parameters."""
        return set(re.findall(r"(?<![:\w]):(start|end)\b(?!:)", self.query or ""))
