"""Path patterns: globs, {date} placeholders and Hive partitions. Imports no numeric library."""

import glob
import re
from collections.abc import Mapping
from datetime import date, datetime
from fnmatch import fnmatch
from functools import lru_cache
from urllib.parse import unquote

_DATE_PLACEHOLDER = re.compile(r"\{date(?::([^}]+))?\}")
_HIVE_DAY_KEYS = ("date", "day", "dt", "ds", "event_date", "log_date")
_HIDDEN_PREFIXES = ("_", ".", "~$", "lost+found")
# Control characters that replace a date's fields while a pattern is translated as a glob.
_YEAR_TOKEN, _TWO_DIGIT_TOKEN = "\x01", "\x02"


def has_date_placeholder(path: str) -> bool:
    return bool(_DATE_PLACEHOLDER.search(path))


def to_glob(path: str) -> str:
    """Return `path` with each {date} placeholder replaced by wildcards."""
    return _DATE_PLACEHOLDER.sub(
        lambda placeholder: re.sub("(%.)+", "[0-9]*[0-9]", _get_date_format(placeholder)), path
    )


def is_data_path(name: str, pattern: str) -> bool:
    """Return False for writers' metadata, such as _SUCCESS, unless `pattern` names it."""
    explicit = [segment for segment in pattern.split("/") if segment.startswith(_HIDDEN_PREFIXES)]
    return not name.endswith("_$folder$") and not any(
        segment.startswith(_HIDDEN_PREFIXES)
        and "=" not in segment
        and not any(fnmatch(segment, segment_pattern) for segment_pattern in explicit)
        for segment in name.split("/")
    )


def parse_hive_partitions(name: str) -> dict[str, str]:
    """Return the key=value pairs among the directories of the file `name`.

    pyarrow.dataset parses these too, but listing files must not import Arrow.
    """
    pairs = (segment.split("=", 1) for segment in name.split("/")[:-1] if "=" in segment)
    return {unquote(key): unquote(value) for key, value in pairs}


def parse_file_day(path: str, name: str) -> date | None:
    """Return the date of the file `name`: by the {date} in `path`, or else by Hive partitions."""
    if has_date_placeholder(path):
        return _parse_placeholder_day(path, name)
    return parse_partition_day(parse_hive_partitions(name))


def is_day_partition_key(key: str) -> bool:
    """Return whether `parse_partition_day` reads the partition column `key`."""
    return key.casefold() in (*_HIVE_DAY_KEYS, "year", "month")


def parse_partition_day(partition_values: Mapping[str, object]) -> date | None:
    """Return the date that the values of partition columns, such as dt=2026-03-01, denote."""
    values = {key.casefold(): str(value) for key, value in partition_values.items()}
    texts = [values[key].replace("-", "")[:8] for key in _HIVE_DAY_KEYS if key in values]
    if {"year", "month", "day"} <= values.keys():
        texts.append(values["year"] + values["month"].zfill(2) + values["day"].zfill(2))
    days = (_parse_date(text, "%Y%m%d") for text in texts if len(text) == 8)
    return next(filter(None, days), None)


def _parse_placeholder_day(path: str, name: str) -> date | None:
    """The date may be spread over several placeholders, as in {date:%Y}/{date:%m-%d}.csv."""
    regex, directives = _compile_date_regex(path)
    if not (match := regex.match(f"{name}/")):
        return None
    digits = dict(zip(directives, match.groups(), strict=True))
    return _parse_date(" ".join(digits.values()), " ".join(digits))


@lru_cache
def _compile_date_regex(path: str) -> tuple[re.Pattern[str], list[str]]:
    """Return a regex with a group for each date field, and the fields' strptime directives.

    It matches a name that has a slash appended, whatever follows the last placeholder.
    """
    path = path.removeprefix("./")
    placeholders = list(_DATE_PLACEHOLDER.finditer(path))
    directives = re.findall("%.", " ".join(map(_get_date_format, placeholders)))

    def tokenize(placeholder: re.Match[str]) -> str:
        date_format = _get_date_format(placeholder).replace("%Y", _YEAR_TOKEN)
        return re.sub("%.", _TWO_DIGIT_TOKEN, date_format)

    prefix = _DATE_PLACEHOLDER.sub(tokenize, path[: placeholders[-1].end()])
    regex = glob.translate(f"{prefix}*/**", recursive=True, include_hidden=True, seps="/")
    regex = regex.replace(_YEAR_TOKEN, r"(\d{4})").replace(_TWO_DIGIT_TOKEN, r"(\d{2})")
    return re.compile(regex), directives


def _get_date_format(placeholder: re.Match[str]) -> str:
    return placeholder[1] or "%Y-%m-%d"


def _parse_date(text: str, date_format: str) -> date | None:
    try:
        return datetime.strptime(text, date_format).date()
    except ValueError:
        return None
