"""Decides whether a side table matches the log well enough for the run to continue."""

from dataclasses import dataclass, field
from typing import Literal

from offab.quality.id_matching import IdMatcher
from offab.results.quality import JoinMatch

_MIN_RESPELLED_SHARE = 0.01  # of the matching ids, or of the log's rows
_MAX_SHORT_LIST_IDS = 20  # so few unavailable items may all be absent from the log and the pools
_MIN_GROUP_ROWS, _MIN_GROUP_SHARE = 100, 0.01  # a smaller day or arm isn't judged
_MIN_OTHER_GROUPS_SHARE = 0.5  # a table that covers less is expected to be uneven


@dataclass(frozen=True)
class SideTableJoin:
    """The join of one id column of a side table with the log's column of that name.

    Attributes:
        kind: A `lookup` describes every id. A `subset` lists some, and so matches few rows. An
            `exclusion` lists ids that may be absent from the log for that very reason.
        column_mapping: The table's own column names, by canonical name.
    """

    setting: str
    path: str
    column: str
    kind: Literal["lookup", "subset", "exclusion"]
    column_mapping: dict[str, str] = field(default_factory=dict)

    def summarize_match(self, matcher: IdMatcher) -> JoinMatch:
        names = self.setting, self.path, [self.column]
        if self.kind == "lookup":
            return JoinMatch.from_counts(
                *names, matcher.matched_rows[None], matcher.rows[None], "rows"
            )
        return JoinMatch.from_counts(
            *names, int(matcher.is_matched.sum()), len(matcher.is_matched), "ids"
        )

    def detect_failure(self, matcher: IdMatcher, min_matched: float) -> str | None:
        """Return an error message if the match is poor or lopsided. `min_matched` 0 accepts any."""
        if not (min_matched and len(matcher.is_matched) and matcher.rows[None]):
            return None
        problem = _detect_respelled_ids(matcher) or self._detect_poor_match(matcher, min_matched)
        if not problem and self.kind == "lookup":
            problem = _detect_lopsided_match(matcher, min_matched)
        if not problem:
            return None
        examples = (f"the {side} has {value[:60]!r}" for side, value in matcher.example.items())
        return (
            f"{self.setting}: {self.path} doesn't match the log on '{self.column}': {problem}. "
            "Ids are compared as text, so 007 isn't 7. Correct the table or, if it is right, set "
            f"log.min_matched to 0.\nExample: {', and '.join(examples)}"
        )

    def _detect_poor_match(self, matcher: IdMatcher, min_matched: float) -> str | None:
        """A large catalogue matches few of its ids, and a short list few rows: both are valid."""
        id_count, id_share = len(matcher.is_matched), matcher.is_matched.mean()
        row_share = matcher.matched_rows[None] / matcher.rows[None]
        if self.kind == "lookup":
            is_poor = max(row_share, id_share) < min_matched
        else:
            has_same_type = len(set(matcher.has_integer_ids.values())) == 1
            may_be_absent = (
                self.kind == "exclusion" and id_count <= _MAX_SHORT_LIST_IDS and has_same_type
            )
            is_poor = not (id_share or may_be_absent)
        if not is_poor:
            return None
        return (
            f"it has the id of {row_share:.1%} of the log's rows, and {id_share:.1%} of its "
            f"{id_count:,} ids occur in the log or a pool"
        )


def _detect_respelled_ids(matcher: IdMatcher) -> str | None:
    is_respelled = matcher.is_respelled & ~matcher.is_matched
    id_count, row_count = is_respelled.sum(), matcher.respelled_rows[is_respelled].sum()
    id_share = id_count / max(id_count + matcher.is_matched.sum(), 1)
    if max(id_share, row_count / matcher.rows[None]) < _MIN_RESPELLED_SHARE:
        return None
    # Where letter case is significant, as in base 62, distinct ids also collide by chance.
    expected_row_count = matcher.collision_share * (matcher.rows[None] - matcher.matched_rows[None])
    if matcher.collision_share >= _MIN_RESPELLED_SHARE and row_count < 2 * expected_row_count:
        return None
    return (
        f"{id_count:,} of its {len(is_respelled):,} ids would match but for letter case, leading "
        "zeros or a decimal point"
    )


def _detect_lopsided_match(matcher: IdMatcher, min_matched: float) -> str | None:
    total, matched_total = matcher.rows[None], matcher.matched_rows[None]
    for group in sorted(filter(None, matcher.rows)):
        row_count, matched = matcher.rows[group], matcher.matched_rows[group]
        other_share = (matched_total - matched) / max(total - row_count, 1)
        if (
            row_count >= max(_MIN_GROUP_ROWS, _MIN_GROUP_SHARE * total)
            and matched < min_matched * other_share * row_count
            and other_share >= _MIN_OTHER_GROUPS_SHARE
        ):
            return (
                f"it has the id of {matched / row_count:.1%} of the rows of the {group[0]} "
                f"'{group[1]}', and of {other_share:.1%} of the others"
            )
    return None
