"""Base classes of the result schema."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable model that is serialised as JSON."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)


class Reason(Record):
    """A stable `code` for programs, with a message and a suggested action for people."""

    code: str
    message: str
    remedy: str | None = None


class Uplift(Record):
    """An uplift with its 95% interval."""

    uplift: float | None = None
    uplift_low: float | None = None
    uplift_high: float | None = None
