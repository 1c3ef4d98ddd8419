"""Strict settings, with errors that name the file and the key."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from offab.errors import InputError, format_suggestion

# Settings are stored with each run and shown in its report.
LITERAL_PASSWORD = re.compile(
    r"://[^/@:\s]*:(?!\$\{\w+\}@)[^@\s]+@|://\S*[?&;]\w*(password|pwd|secret\w*)=(?!\$\{)", re.I
)
_PASSWORD_REMEDY = (
    "For a database, write ${DB_PASSWORD} instead and set that variable; "
    "for S3, use the AWS_* variables"
)


class Settings(BaseModel):
    """The base of every section: immutable, with no unknown key and no literal password."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys_and_passwords(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, dict):
            for key, value in raw_value.items():
                if isinstance(value, str) and LITERAL_PASSWORD.search(value):
                    raise ValueError(f"{key} holds a password. {_PASSWORD_REMEDY}")
            reject_unknown_keys(raw_value, cls.model_fields)
        return raw_value

    @field_validator("*", mode="before")
    @classmethod
    def _replace_empty_section_with_default(cls, raw_value: Any, info: ValidationInfo) -> Any:
        """A section whose lines are all commented out parses as null."""
        default = cls.model_fields[str(info.field_name)].get_default(call_default_factory=True)
        return default if raw_value is None and isinstance(default, Settings | dict) else raw_value


def reject_unknown_keys(keys: Iterable[object], known: Collection[str], section: str = "") -> None:
    """Raise ValueError, with a suggestion, for the first of `keys` that isn't in `known`."""
    for key in keys:
        if key not in known:
            location = f" under {section}" if section else ""
            raise ValueError(f"unknown key '{key}'{location}. {format_suggestion(str(key), known)}")


def validate_settings[T](
    target_type: type[T] | TypeAdapter[T], raw_value: Any, source: str, context: Any = None
) -> T:
    """Convert `raw_value`, or raise an InputError that names `source` and each invalid key."""
    adapter = target_type if isinstance(target_type, TypeAdapter) else TypeAdapter(target_type)
    try:
        return adapter.validate_python(raw_value, context=context)
    except ValidationError as error:
        problems = [_format_problem(problem) for problem in error.errors()]
        raise InputError(f"{source}: " + "; ".join(problems)) from None


def _format_problem(problem: Any) -> str:
    location = ".".join(part for part in map(str, problem["loc"]) if not part.startswith("<"))
    message = problem["msg"].removeprefix("Value error, ")
    # A custom validator's input isn't repeated, since it may hold a password.
    if problem["type"] != "value_error" and isinstance(problem["input"], str | int | float):
        message += f", not {problem['input']!r}"
    return f"{location}: {message}" if location else message
