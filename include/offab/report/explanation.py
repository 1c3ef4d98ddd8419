"""Finds the latest stored verdict on a candidate, for `offab explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from offab.errors import InputError, format_suggestion
from offab.report.candidates import CandidateResult, group_by_candidate
from offab.results import RunFailure, RunResult

_RUN_FIELDS = {
    "schema_version",
    "run_id",
    "batch",
    "date",
    "goal",
    "production",
    "baseline",
    "notices",
    "report",
}


@dataclass(frozen=True)
class Explanation:
    """One candidate's result, and the run that it comes from."""

    result: RunResult
    candidate: CandidateResult
    caveats: list[str]  # warnings that the verdict is stale, or that the name is ambiguous

    def to_json_dict(self) -> dict[str, Any]:
        """Return the output of `offab explain --json`, as one flat object."""
        evidence = {
            "estimates": self.candidate.estimates,
            "diagnostics": self.candidate.diagnostics,
        }
        return {
            **self.result.model_dump(mode="json", include=_RUN_FIELDS),
            **to_jsonable_python(self.candidate.decision, inf_nan_mode="null"),
            **to_jsonable_python(evidence, inf_nan_mode="null"),
        }


def find_explanation(
    records: Sequence[RunResult | RunFailure], candidate: str, batch: str | None, run: str | None
) -> Explanation:
    """Return the explanation from the last of `records` that evaluated `candidate`.

    `records` are oldest first. `run` is the run id that selected them, for error messages.
    """
    if not records:
        problem = f"no finished run with the id '{run}'" if run else "no finished run yet"
        raise InputError(f"The project has {problem}. Create one with `offab run`.")
    batches = dict.fromkeys(record.batch for record in records)
    if batch is not None and batch not in batches:
        raise InputError(
            f"No stored run has the batch '{batch}'. {format_suggestion(batch, batches)}"
        )
    records = [record for record in records if batch in (None, record.batch)]
    results = [record for record in records if isinstance(record, RunResult)]
    if not results:
        raise InputError(f"No candidate has a verdict: {_describe_failure(records[-1])}")
    matching_results = [
        result
        for result in results
        if any(decision.candidate == candidate for decision in result.decisions)
    ]
    if not matching_results:
        names = (decision.candidate for result in results[::-1] for decision in result.decisions)
        raise InputError(
            f"No stored run evaluated '{candidate}'. {format_suggestion(candidate, names)}"
        )
    candidate_result = next(
        item
        for item in group_by_candidate(matching_results[-1])
        if item.decision.candidate == candidate
    )
    return Explanation(
        matching_results[-1], candidate_result, list(_iter_caveats(records, matching_results))
    )


def _iter_caveats(
    records: Sequence[RunResult | RunFailure], matching_results: list[RunResult]
) -> Iterator[str]:
    explained_result = matching_results[-1]
    latest = [record for record in records if record.batch == explained_result.batch][-1]
    if isinstance(latest, RunFailure):
        yield f"this verdict is from an earlier run, because {_describe_failure(latest)}"
    elif latest is not explained_result:
        yield f"the batch's latest run, {latest.run_id}, no longer has this candidate."
    if other_batches := sorted(
        {result.batch for result in matching_results} - {explained_result.batch}
    ):
        yield f"other batches have this name too ({', '.join(other_batches)}); choose with --batch."


def _describe_failure(record: RunResult | RunFailure) -> str:
    report = f" See {record.report}" if record.report else ""
    return f"run {record.run_id} stopped on invalid input.{report}"
