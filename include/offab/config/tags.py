"""A policy's `tags`: offline metrics and labels that describe it, and change no estimate."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from offab.config.base import LITERAL_PASSWORD

MAX_TAGS, MAX_TAG_LENGTH = 200, 2_000
# Narrower than JSON's numbers, so that an id such as 007 or 1234e5 stays text.
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,14})")
_DECIMAL = re.compile(r"[+-]?(\d{0,15}\.\d+([eE][+-]?\d{1,2})?|\d{1,15}[eE]-\d{1,2})")

TagValue = int | float | str


def parse_tag_value(value: Any) -> TagValue:
    """Return a number or a string, and parse a string that is a number. Raise ValueError."""
    if isinstance(value, dict | list | tuple) or value is None:
        raise ValueError("a tag's value is a number or a string, as in {ndcg: 0.31}")
    text = str(value)
    if len(text) > MAX_TAG_LENGTH:
        raise ValueError(f"a tag's value has at most {MAX_TAG_LENGTH:,} characters")
    if LITERAL_PASSWORD.search(text):
        raise ValueError("a tag holds a password, and tags are stored and shown; remove it")
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else text


Tags = Annotated[
    dict[str, Annotated[TagValue, BeforeValidator(parse_tag_value)]], Field(max_length=MAX_TAGS)
]
