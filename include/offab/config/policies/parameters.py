"""The types of a policy's formula and of its `parameters`."""

import json
import math
import re
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
)

from offab.config.base import LITERAL_PASSWORD

MAX_EXPRESSION_LENGTH = 10_000  # characters
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d{0,99})(\.\d+)?(e[+-]?\d+)?")


def parse_scalars(value: Any) -> Any:
    """Return `value` with its numbers and booleans parsed, which the YAML reader leaves as text.

    Raises ValueError on a password, since parameters are stored and shown in reports.
    """
    if isinstance(value, dict):
        return {key: parse_scalars(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return list(map(parse_scalars, value))
    if not isinstance(value, str):
        return value
    if LITERAL_PASSWORD.search(value):
        raise ValueError(
            "a value holds a password. Write ${NAME} in its place, and set that variable"
        )
    normalized = re.sub(r"^(-?)\.", r"\g<1>0.", value.lower())
    if _JSON_SCALAR.fullmatch(normalized) and math.isfinite(parsed := json.loads(normalized)):
        return parsed
    return value


ExpressionText = Annotated[str, Field(min_length=1, max_length=MAX_EXPRESSION_LENGTH)]
ExpressionParameters = Annotated[
    dict[str, bool | int | float | str], BeforeValidator(parse_scalars)
]
