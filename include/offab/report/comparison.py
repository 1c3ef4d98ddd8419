"""The paired difference of two candidates, for `offab compare` and for the report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from offab.errors import InputError, format_suggestion
from offab.report import messages
from offab.report.numbers import is_finite
from offab.results import Decision, RunFailure, RunResult, Uplift

_RUN_FIELDS = {"schema_version", "run_id", "batch", "date", "goal", "report"}


@dataclass(frozen=True)
class Comparison:
    """The uplift on the goal of `first` minus that of `second`, in one run."""

    result: RunResult
    first: str
    second: str
    difference: Uplift

    @property
    def decisions(self) -> list[Decision]:
        """Those of `first` and `second`, in that order."""
        by_candidate = {decision.candidate: decision for decision in self.result.decisions}
        return [by_candidate[self.first], by_candidate[self.second]]

    @property
    def leader(self) -> Decision | None:
        """The candidate that is ahead on the goal; None unless the interval excludes 0."""
        low, high = self.difference.uplift_low, self.difference.uplift_high
        if not (is_finite(low) and is_finite(high)) or low <= 0 <= high:
            return None
        first, second = self.decisions
        return first if (low > 0) != messages.is_lower_better(self.result) else second

    @property
    def better_candidate(self) -> str | None:
        """The leader's name, unless it breaks a guardrail or either estimate is unreliable."""
        if not self.leader or _breaks_guardrail(self.leader) or self._find_unreliable():
            return None
        return self.leader.candidate

    def _find_unreliable(self) -> Decision | None:
        return next(
            (decision for decision in self.decisions if decision.verdict == "unreliable"), None
        )

    def _format_conclusion(self) -> str:
        if unreliable := self._find_unreliable():
            return f"The estimate of {unreliable.candidate} is unreliable, so there is no winner."
        return _format_lead(self.leader) if self.leader else "The log can't tell them apart."

    def format_lines(self) -> list[str]:
        """Return three lines: the difference and verdicts, its definition, the run's summary."""
        result = self.result
        difference = messages.get_uplift_scale(result).format_estimate(self.difference)
        verdicts = " ".join(map(_format_verdict, self.decisions))
        return [
            f"{self.first} against {self.second}, on {result.goal}: {difference}. "
            f"{self._format_conclusion()} {verdicts}",
            messages.format_difference_caption(result),
            f"Batch {result.batch}, run {result.run_id}. {messages.format_run_summary(result)}",
        ]

    def to_json_dict(self) -> dict[str, Any]:
        """Return the output of `offab compare --json`."""
        return {
            **self.result.model_dump(mode="json", include=_RUN_FIELDS),
            "first": self.first,
            "second": self.second,
            **self.difference.model_dump(mode="json"),
            "baseline": self.result.get_baseline_value(self.result.goal),
            "better": self.better_candidate,
            "verdicts": {decision.candidate: decision.verdict for decision in self.decisions},
        }


def _breaks_guardrail(decision: Decision) -> bool:
    return any(guardrail.status == "broken" for guardrail in decision.guardrails)


def _format_lead(decision: Decision) -> str:
    """Return the conclusion for a candidate that is significantly ahead on the goal."""
    if _breaks_guardrail(decision):
        return f"{decision.candidate} is ahead on the goal, but it breaks a guardrail."
    return f"{decision.candidate} is better."


def _format_verdict(decision: Decision) -> str:
    has_cause = decision.reasons and decision.verdict in ("reject", "unreliable")
    cause = f" ({decision.reasons[0].code})" if has_cause else ""
    return f"The verdict on {decision.candidate} is {decision.verdict}{cause}."


def find_comparison(
    newest_first: Iterable[RunResult | RunFailure], first: str, second: str
) -> Comparison:
    """Return the comparison from the latest result that evaluated both `first` and `second`."""
    candidate_names: dict[str, None] = {}
    for result in (record for record in newest_first if isinstance(record, RunResult)):
        decisions = {decision.candidate: decision for decision in result.decisions}
        candidate_names |= dict.fromkeys(decisions)
        if first not in decisions or second not in decisions:
            continue
        for decision in (decisions[first], decisions[second]):
            if not is_finite(decision.uplift):
                raise InputError(
                    f"Run {result.run_id} has no estimate of '{decision.candidate}'. "
                    + messages.format_primary_reason(decision)
                )
        if result.pairs is None:
            raise InputError(
                f"Run {result.run_id} was stored without the differences between its candidates. "
                f"Run the batch '{result.batch}' again."
            )
        return Comparison(result, first, second, result.compare(first, second))
    if not candidate_names:
        raise InputError(
            "No finished run matches the project, --batch and --run. Create one with `offab run`."
        )
    for name in (first, second):
        if name not in candidate_names:
            raise InputError(
                f"No stored run evaluated '{name}'. {format_suggestion(name, candidate_names)}"
            )
    raise InputError(
        f"No stored run evaluated both '{first}' and '{second}'. Put them in one batch, and run it."
    )


def build_script_data(result: RunResult) -> dict[str, Any] | None:
    """Return the input of page.js's comparison, on the report's scale; None without a pair."""
    pairs, scale = result.pairs, messages.get_uplift_scale(result)
    if pairs is None or len(pairs.candidates) < 2:
        return None

    def scale_and_round(value: float, digits: int) -> float | None:
        scaled = scale.scale_uplift(value)
        return float(f"{scaled:.{digits}g}") if is_finite(scaled) else None

    decisions = {decision.candidate: decision for decision in result.decisions}
    return {
        "candidates": [
            {
                "isUnreliable": decision.verdict == "unreliable",
                "name": decision.candidate,
                "leadText": _format_lead(decision),
                "verdictText": _format_verdict(decision),
            }
            for decision in map(decisions.__getitem__, pairs.candidates)
        ],
        "uplifts": [scale_and_round(uplift, 9) for uplift in pairs.uplifts],
        "margins": [[scale_and_round(margin, 4) for margin in row] for row in pairs.margins],
        "isRelative": scale.is_relative,
        "lowerIsBetter": messages.is_lower_better(result),
    }
