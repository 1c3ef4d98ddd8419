"""The `parameters` of users' code: environment variables in them, and secrets."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from offab.config.policies import parse_scalars
from offab.errors import InputError

MASK = "***"
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")  # $${NAME} stands for the text ${NAME}
_SECRET_WORDS = (
    r"(api|access|private|secret|account|subscription|license)[\W_]?key|token|passw(or)?d|pwd"
    r"|passphrase|secret|credentials?|auth(orization)?|signature"
)
_SECRET_NAME = re.compile(rf"({_SECRET_WORDS})$|^secret", re.I)
_URL_SECRET = re.compile(rf"([?&;](\w*({_SECRET_WORDS})|key|sig)=)(?!\$\{{)[^&;\s]+", re.I)
_MIN_MASKED_LENGTH = 6  # a shorter value would also match unrelated parts of a message


def resolve_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return `parameters` with each ${NAME} replaced. Raise InputError if a variable isn't set."""
    return _map_scalars(parameters, _resolve_scalar)


def list_resolved_settings(parameters: Mapping[str, Any]) -> list[Any]:
    """Return the values that variables give to parameters other than secrets, for a version."""
    values: list[Any] = []

    def record_value(value: Any, is_secret: bool) -> None:
        if isinstance(value, str) and not is_secret:
            values.extend(
                os.environ.get(name)
                for escape, name in _VARIABLE.findall(value)
                if not (escape or _SECRET_NAME.search(name))
            )

    _map_scalars(parameters, record_value)
    return values


def mask_secrets(settings: Any) -> Any:
    """Return dumped settings with MASK for secret parameters, and for tokens in URLs."""
    if isinstance(settings, list):
        return list(map(mask_secrets, settings))
    if isinstance(settings, dict):
        return {
            key: _map_scalars(value, _mask_scalar) if key == "parameters" else mask_secrets(value)
            for key, value in settings.items()
        }
    return _mask_scalar(settings, is_secret=False)


@contextmanager
def mask_secrets_in_errors(parameters: Mapping[str, Any]) -> Iterator[None]:
    """Replace the secrets of `parameters` in the message of an InputError."""
    secrets: set[str] = set()

    def record_secrets(value: Any, is_secret: bool) -> None:
        secrets.update(
            os.environ.get(name, "")
            for _, name in _VARIABLE.findall(str(value))
            if is_secret or _SECRET_NAME.search(name)
        )
        if is_secret and not _VARIABLE.search(str(value)):
            secrets.add(str(value))

    try:
        yield
    except InputError as error:
        _map_scalars(parameters, record_secrets)
        message = _mask_scalar(str(error), is_secret=False)
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _MIN_MASKED_LENGTH:
                message = message.replace(secret, MASK)
        raise InputError(message) from None


def _map_scalars(value: Any, convert: Callable[[Any, bool], Any], is_secret: bool = False) -> Any:
    """Apply `convert(scalar, is_secret)`. A scalar is secret if a key above it names a secret."""
    if isinstance(value, Mapping):
        return {
            key: _map_scalars(item, convert, is_secret or bool(_SECRET_NAME.search(str(key))))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_map_scalars(item, convert, is_secret) for item in value]
    return convert(value, is_secret)


def _resolve_scalar(value: Any, is_secret: bool) -> Any:
    """A variable's number or boolean is parsed as one in YAML is, unless it is a secret."""
    if not (isinstance(value, str) and _VARIABLE.search(value)):
        return value

    def get_text(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if match[2] not in os.environ:
            raise InputError(
                f"`parameters` reads the environment variable {match[2]}, which isn't set. Set it "
                f"or, for the literal text, write ${match[0]}."
            )
        return os.environ[match[2]]

    text = _VARIABLE.sub(get_text, value)
    return text if is_secret or "://" in text else parse_scalars(text)


def _mask_scalar(value: Any, is_secret: bool) -> Any:
    if is_secret and not isinstance(value, bool | None) and not _VARIABLE.fullmatch(str(value)):
        return MASK
    if isinstance(value, str) and "://" in value:
        return _URL_SECRET.sub(rf"\g<1>{MASK}", value)
    return value
