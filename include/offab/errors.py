"""The errors whose messages are written for users."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_EXAMPLE_LINE = re.compile(r"\n(Example:|    ).*")


class InputError(Exception):
    """The configuration, the log or a model's input is invalid, so a retry can't help.

    The message names the file, the column, an example and the remedy. The CLI exits with 2.
    Ids and rows go on a line of their own that begins with `Example:` or four spaces, which is
    shown but never stored.
    """


def remove_examples(message: str) -> str:
    """Return `message` without the lines that may quote users' rows."""
    return _EXAMPLE_LINE.sub("", message)


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence with the closest match to `name` in `known`, or else a list of them."""
    choices = {choice.casefold(): choice for choice in known}
    matches = get_close_matches(name.casefold(), choices, n=1)
    if matches:
        return f"Did you mean '{choices[matches[0]]}'?"
    choice_list = ", ".join(list(choices.values())[:20]) + (", ..." if len(choices) > 20 else "")
    return f"Known: {choice_list or 'none'}."
