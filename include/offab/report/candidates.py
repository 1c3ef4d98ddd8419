"""A run's result, grouped by candidate."""

from collections import defaultdict
from dataclasses import dataclass

from offab.results import Decision, Diagnostics, Estimate, RetrievalEffect, RunResult


@dataclass(frozen=True)
class CandidateResult:
    """One candidate's decision, estimates and diagnostics."""

    decision: Decision
    anchor: str  # its HTML id: built from its index, since a name may contain any character
    estimates: list[Estimate]
    diagnostics: Diagnostics | None
    retrieval: RetrievalEffect | None = None

    @property
    def is_selected(self) -> bool:
        return self.decision.verdict in ("promote", "review")


def group_by_candidate(result: RunResult) -> list[CandidateResult]:
    """Return the candidates in the order of `result.decisions`, which is best first."""
    estimates = defaultdict(list)
    for estimate in result.estimates:
        estimates[estimate.candidate].append(estimate)
    diagnostics = {record.candidate: record for record in result.diagnostics}
    retrieval = {record.candidate: record for record in result.retrieval}
    return [
        CandidateResult(
            decision,
            f"candidate-{index}",
            estimates[decision.candidate],
            diagnostics.get(decision.candidate),
            retrieval.get(decision.candidate),
        )
        for index, decision in enumerate(result.decisions, start=1)
    ]


def select_top_candidates(candidates: list[CandidateResult], count: int) -> list[CandidateResult]:
    """Return the first `count` candidates, and any other with the verdict promote or review."""
    return [
        candidate
        for index, candidate in enumerate(candidates)
        if index < count or candidate.is_selected
    ]
