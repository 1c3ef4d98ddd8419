"""The results of the log's quality checks, and of its joins with other tables."""

from typing import Literal, Self

from offab.results.base import Record


class QualityCheck(Record):
    """One check's result. Example rows appear only in the error message, never here."""

    name: str
    passed: bool
    failing_rows: int = 0
    message: str = ""
    is_warning: bool = False  # a failure doesn't stop the run


type JoinUnit = Literal["responses", "rows", "ids"]


class JoinMatch(Record):
    """How much of one join matched.

    Attributes:
        setting: The setting that declares the table, such as `reward_model.item_features`.
        source: The table's path, or the column under `log.chosen`.
        unit: What `matched` and `total` count: the table's responses that have an impression, the
            log's rows whose id the table has, or the table's ids that the log or a pool has.
        matched_share: `matched` over `total`; None if that is 0.
    """

    setting: str
    source: str
    key: list[str]
    matched: int
    total: int
    unit: JoinUnit
    matched_share: float | None

    @classmethod
    def from_counts(
        cls, setting: str, source: str, key: list[str], matched: int, total: int, unit: JoinUnit
    ) -> Self:
        return cls(
            setting=setting,
            source=source,
            key=key,
            matched=matched,
            total=total,
            unit=unit,
            matched_share=matched / total if total else None,
        )
