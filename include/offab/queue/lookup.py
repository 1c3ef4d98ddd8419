"""Finding the entry that an action names, and the checks that every action makes."""

import datetime as dt
import re
from collections.abc import Sequence

from offab.errors import InputError, format_suggestion
from offab.queue.errors import UnknownEntry, WrongState
from offab.queue.messages import format_status
from offab.queue.records import Entry, State
from offab.queue.repository import QueueRepository

MAX_TEXT_LENGTH = 2_000
_MAX_LISTED_VERSIONS = 20
# PostgreSQL rejects NUL, both databases reject a lone surrogate, and terminals interpret the rest.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def find_entry(
    repository: QueueRepository,
    candidate: str,
    version: str | None,
    preferred_states: list[tuple[State, ...]],
) -> Entry:
    """Among several versions, use those in the first group of `preferred_states` that has any."""
    entries = repository.list_entries(candidate=candidate, version=version)
    if not entries:
        known_names = [entry.candidate for entry in repository.list_entries()]
        raise make_unknown_entry_error(candidate, version, known_names)
    groups = ([entry for entry in entries if entry.state in states] for states in preferred_states)
    return get_single_entry(next(filter(None, groups), entries))


def get_single_entry(entries: list[Entry]) -> Entry:
    if len(entries) > 1:
        versions = ", ".join(
            f"{entry.version} (evaluated for {entry.latest.date})"
            for entry in entries[:_MAX_LISTED_VERSIONS]
        )
        raise InputError(
            f"'{entries[0].candidate}' has several versions: {versions}. Specify `version`."
        )
    return entries[0]


def check_unmodified(entry: Entry, seen: dt.datetime | None) -> None:
    if seen and seen != entry.changed_at:
        raise make_state_error(
            entry,
            f"it was modified concurrently (seen={seen.isoformat()}, "
            f"changed_at={entry.changed_at.isoformat()}), so reload it and retry",
        )


def check_text(values: Sequence[str | None]) -> None:
    for text in filter(None, values):
        if len(text) > MAX_TEXT_LENGTH or _CONTROL_CHARACTERS.search(text):
            raise InputError(
                f"{text[:40]!r} isn't printable text of up to {MAX_TEXT_LENGTH:,} characters."
            )


def make_unknown_entry_error(
    candidate: str, version: str | None, known_names: list[str]
) -> UnknownEntry:
    if version is not None and candidate in known_names:
        return UnknownEntry(f"The queue has no version '{version}' of '{candidate}'.")
    return UnknownEntry(
        f"The queue has no candidate '{candidate}'. {format_suggestion(candidate, known_names)}"
    )


def make_state_error(entry: Entry, cause: str) -> WrongState:
    return WrongState(f"{format_status(entry)}; {cause}. Its last change: {entry.reason}")
