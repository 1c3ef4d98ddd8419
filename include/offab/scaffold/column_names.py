"""Common names of a log's columns."""

import re
from collections.abc import Iterable
from itertools import chain

# The likeliest first. Each also matches its plural, and itself followed by "id".
SYNONYMS = {
    "item_id": "item product sku track song video movie article content listing action arm ad "
    "recommendation slate",
    "timestamp": "timestamp ts eventtime eventtimestamp time datetime createdat servedat shownat "
    "impressiontime requesttime date",
    "request_id": "request req query slate list pageview impression",
    "user_id": "user uid customer member visitor listener viewer account client session",
    "position": "position pos rank slot",
}
GOAL_WORDS = ("click", "reward", "play", "conver", "order", "purchase", "bought", "like", "cart")
AMOUNT_WORDS = ("revenue", "sales", "gmv", "dwell", "watch")
SHOWN_WORDS = ("shown", "served", "impress", "inview", "display", "slate", "hits", "result")
POOL_WORDS = ("pool", "candidate", "retriev", "scored", "eligible")
PROBABILITY_PATTERN = re.compile(
    r"propensit|pscore|(^|[\W_])(p|prob|probs|probability)($|[\W_])", re.I
)
PRODUCTION_PATTERN = re.compile(r"propensit|pscore|prod|logg|behavio", re.I)
SCORE_PATTERN = re.compile(r"score|pred|logit|ctr|cvr|model|rank|relevance|prob|(^|_)p(_|$)", re.I)


def find_synonym(canonical_name: str, columns: Iterable[str]) -> str | None:
    """Return the one of `columns` that most likely holds `canonical_name`, if any does."""
    by_normalized_name = {
        re.sub(r"[\W_]", "", column.casefold()): column for column in reversed([*columns])
    }
    variants = chain.from_iterable(
        (f"{word}id", f"{word}ids", word, f"{word}s") for word in SYNONYMS[canonical_name].split()
    )
    return next((by_normalized_name[name] for name in variants if name in by_normalized_name), None)


def find_word_index(column: str, words: tuple[str, ...]) -> int:
    """Return the index of the first of `words` that begins a token of `column`, or len(words)."""
    tokens = re.split(r"[\W_]", column.casefold())
    for index, word in enumerate(words):
        if any(token.startswith(word) for token in tokens):
            return index
    return len(words)


def has_word(column: str, words: tuple[str, ...]) -> bool:
    """Return whether one of `words` begins a token of `column`."""
    return find_word_index(column, words) < len(words)
